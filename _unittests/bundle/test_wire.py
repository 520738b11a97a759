"""A file's large weights are read past protobuf, and the model is the one that protobuf gives."""

import tracemalloc
from random import Random

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.duplicates import Duplicates

from support import normal, parse

W = normal(64, 128)


def model():
    made = parse("g (float[N, 64] x) => (float[N, 128] y) { y = MatMul(x, w) }", w=W)
    tensors = [
        numpy_helper.from_array(normal(3), "small"),
        numpy_helper.from_array(np.arange(5000), "integers"),
        helper.make_tensor("listed", onnx.TensorProto.FLOAT, W.shape, W.ravel().tolist()),
        helper.make_tensor("brain", onnx.TensorProto.BFLOAT16, [16384], b"\1?" * 16384, raw=True),
        numpy_helper.from_array(normal(2), "with a long note"),
        numpy_helper.from_array(W.astype("f2"), "half"),
    ]
    tensors[4].doc_string = "note " * 5000
    made.graph.initializer.extend(tensors)
    return made


def outcome(given):
    try:
        bundle = Bundle.load(given)
    except ValueError:
        return None
    return bundle.skeleton, [(k, a.dtype, a.shape, a.tobytes()) for k, a in bundle.arrays.items()]


def test_a_file_is_loaded_as_its_bytes_are_even_if_it_is_damaged(tmp_path):
    path, data = tmp_path / "model.onnx", model().SerializeToString()
    more = onnx.ModelProto()  # protobuf joins messages that follow each other
    more.graph.initializer.append(numpy_helper.from_array(-W, "appended"))
    for sound in (data, data + more.SerializeToString()):
        path.write_bytes(sound)
        assert outcome(path) == outcome(sound) is not None
    for seed in range(100):
        random, damaged = Random(seed), bytearray(data)
        damaged[random.randrange(data.index(W.tobytes()))] = random.randrange(256)
        path.write_bytes(damaged := bytes(damaged[: None if seed % 10 else seed * 1000]))
        assert outcome(path) == outcome(damaged)


@pytest.mark.parametrize("dims", [[64, 127], [-64, -128], [-1, 128]])
def test_a_large_tensor_must_fill_its_shape(dims, tmp_path):
    (damaged := model()).graph.initializer[0].dims[:] = dims
    onnx.save(damaged, tmp_path / "model.onnx")
    with pytest.raises(ValueError, match="'w' is missing or damaged"):
        Bundle.load(tmp_path / "model.onnx")


def test_a_weight_is_in_memory_once(tmp_path):
    w, earlier = normal(1024, 1024), Duplicates()
    for name in "ab":
        layer = parse("g (float[N, 1024] x) => (float[N, 1024] y) { y = MatMul(x, w) }", w=w)
        onnx.save(layer, tmp_path / f"{name}.onnx")
    tracemalloc.start()
    try:
        first = Bundle.load(tmp_path / "a.onnx", earlier=earlier)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 1.2 * w.nbytes
    assert Bundle.load(tmp_path / "b.onnx", earlier=earlier).arrays["w"] is first.arrays["w"]
