"""The files that checkpoints are made of."""

import numpy as np
import onnx
import pytest

from onnxcustom.exceptions import CheckpointError
from onnxcustom.stored import archive

ARRAYS = [
    np.arange(6.0).reshape(2, 3).T,
    np.array(3),
    np.zeros((0, 2), np.float16),
    np.array([True, False]),
    np.array([1, 2], ">i4"),
    np.array(["a", "été"]),
    np.array([["a", b"\xff"], [None, 1]], object),
    np.array(["2020-01-01"], "datetime64[D]"),
    np.array([1.5, -2], onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)),
]


def test_plain_data_comes_back(tmp_path):
    document = {"a\n": [1, 0.1, None, (True, "x", ())], 2: {"tuple": b"\0\n"}, "best": np.inf}
    archive.write(tmp_path / "file", document)
    assert archive.read(tmp_path / "file") == document


def test_arrays_come_back(tmp_path):
    archive.write(tmp_path / "file", ARRAYS)
    for found, expected in zip(archive.read(tmp_path / "file"), ARRAYS, strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


def test_an_object_is_refused_and_not_pickled(tmp_path):
    with pytest.raises(CheckpointError, match="numbers, strings and arrays"):
        archive.write(tmp_path / "file", [np.array([object()])])
    assert not list(tmp_path.iterdir())


def test_every_flipped_byte_and_every_truncation_is_noticed(tmp_path):
    path = tmp_path / "file"
    archive.write(path, {"w": np.ones(2)})
    whole = path.read_bytes()
    for i in range(len(whole)):
        for damaged in (whole[:i], whole[:i] + bytes([whole[i] ^ 2]) + whole[i + 1 :]):
            path.write_bytes(damaged)
            with pytest.raises(archive.Damaged):
                archive.read(path)
