"""What counts as the same data, and as the same parameters."""

import dask.array
import numpy as np
import onnx
import pandas as pd
import pytest
from scipy import sparse

from onnxcustom import MLP, OnnxRegressor
from onnxcustom.stored import fingerprint
from onnxcustom.stored.fingerprint import of_data
from onnxcustom.training import SGD, Warmup

from support import normal, parse

X = normal(6, 3, dtype=float)


def of_parameters(*args, **params):
    return fingerprint.of_parameters(OnnxRegressor(*args, **params))


def linear(w=X, node="MatMul"):
    return parse(f"g (double[N,6] X) => (double[N,3] y) {{ y = {node}(X, w) }}", w=w)


def test_layout_and_chunks_do_not_count(monkeypatch):
    expected = of_data(X)
    monkeypatch.setattr(fingerprint, "_CHUNK_ELEMENTS", 7)
    for same in (X, X.tolist(), np.asfortranarray(X), X.repeat(2, 0)[::2], X.astype(">f8")):
        assert of_data(same) == expected
    assert of_data(dask.array.from_array(X, (4, 2))) == expected
    assert of_data(sparse.coo_array(X)) == of_data(sparse.csc_matrix(X))
    assert of_data(np.int32([1, 2])) == of_data(pd.Series([1, 2]))
    assert of_data(["a", "b"]) == of_data(pd.Series(["a", "b"], dtype="category"))
    assert of_data(np.array([("a", 1.5)], "O,d")) == of_data({"f0": ["a"], "f1": [1.5]})
    assert of_data({"a": X, "b": -X}) == of_data({"b": -X, "a": X})


def test_other_data_differs():
    frame = pd.DataFrame(X, columns=[*"abc"])
    all_data = [X, X[::-1], X.reshape(3, 6), np.nextafter(X, 9), X.astype("f"), {"a": X}, {"b": X}]
    all_data += [frame, -frame, frame.rename(columns={"a": "z"}), ["a", "bc"], ["ab", "c"]]
    all_data += [sparse.csr_array(np.eye(2)), sparse.csr_array(np.eye(2)[::-1])]
    assert len({of_data(data) for data in all_data}) == len(all_data)


def test_a_model_is_known_by_its_content(tmp_path):
    exported_again, path = linear(), tmp_path / "model.onnx"
    exported_again.graph.name, exported_again.producer_version = "other", "2"
    exported_again.graph.node[0].doc_string = "line 12"
    exported_again.opset_import.reverse()
    onnx.save(linear(), path, save_as_external_data=True, location="weights", size_threshold=0)
    for same in (exported_again, linear().SerializeToString(), path, str(path)):
        assert of_parameters(same) == of_parameters(linear())
    (tmp_path / "weights").write_bytes((-X).tobytes())
    for other in (path, linear(X + 1), linear(node="Gemm")):
        assert of_parameters(other) != of_parameters(linear())


def test_defaults_are_left_out():
    assert of_parameters() == {}
    assert of_parameters(MLP([100]), clip_norm=1) == of_parameters(MLP(), clip_norm=np.float32(1))


@pytest.mark.parametrize(
    ("name", "one", "other"),
    [
        ("model", MLP((3,)), MLP((4,))),
        ("optimizer", SGD(), SGD(momentum=0.5)),
        ("learning_rate", Warmup(0.1), Warmup(0.2)),
        ("frozen", {"a"}, {"a", "b"}),
    ],
)
def test_nested_parameters_count(name, one, other):
    assert of_parameters(**{name: one})[name] != of_parameters(**{name: other})[name]
