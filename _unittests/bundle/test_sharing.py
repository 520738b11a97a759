"""An encoder, a decoder and a cached decoder, as one bundle with each weight once."""

import pickle
from dataclasses import fields
from typing import get_type_hints

import numpy as np
import onnx
import pytest

from onnxcustom import OnnxRegressor
from onnxcustom.bundle import exporting
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.sharing import join, load_graphs
from onnxcustom.frontend.tracing import trace
from onnxcustom.graph.export import to_model
from onnxcustom.stored.schema import conforms

from support import normal, parse, run

WIDTH, FILES = 20, ["onnx/encoder.onnx", "onnx/decoder.onnx", "onnx/cached.onnx"]
FEEDS = {"ids": np.array([3, 0, 5]), "memory": normal(3, WIDTH), "past": normal(2, WIDTH)}
# Every bias is the same zeros and every gain the same ones, as before any training.
WEIGHTS = {
    "table": normal(30, WIDTH),
    **{k: normal(WIDTH, WIDTH, seed=i) / 4 for i, k in enumerate(("enc", "cross", "one", "two"))},
    **{f"{k}_bias": np.zeros(WIDTH, "f") for k in ("enc", "cross", "one", "two")},
    **{f"{k}_gain": np.ones(WIDTH, "f") for k in ("enc", "one")},
}


def dense(layer, x, y):
    return f"{y}_ = MatMul({x}, ${layer}) {y} = Add({y}_, ${layer}_bias) "


def graphs(weights):
    """Each file numbers its tensors anew, so one name stands for several weights."""
    start = "e = Gather($table, ids) x = Mul(e, ${}_gain) ".format
    rest = dense("one", "x", "a") + "b = Add(a, keys) " + dense("two", "b", "c")
    rest += "y = MatMul(c, $head)"
    pooled = "keys = ReduceMean({}, $axes) ".format
    bodies = [
        ("", start("enc") + dense("enc", "x", "y")),
        (
            ", float[M, 20] memory",
            dense("cross", "memory", "k") + pooled("k") + start("one") + rest,
        ),
        (", float[P, 20] past", start("one") + pooled("past") + rest),
    ]
    weights = weights | {"head": weights["table"].T, "axes": np.array([0])}
    for inputs, body in bodies:
        own = [name for name in sorted(weights, key=len, reverse=True) if f"${name}" in body]
        for i, name in enumerate(own):
            body = body.replace(f"${name}", f"w{i}")
        text = f"g (int64[N] ids{inputs}) => (float[N, K] y) {{ {body} }}"
        yield parse(text, **{f"w{i}": weights[name] for i, name in enumerate(own)})


def predict(model):
    return run(model, {x.name: FEEDS[x.name] for x in model.graph.input})["y"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "given/onnx").mkdir(parents=True)
    (tmp_path / "given/config.json").write_text('{"model_type": "t5"}')
    for path, model in zip(FILES, graphs(WEIGHTS)):
        is_apart = path == FILES[1]
        onnx.save(model, tmp_path / "given" / path, save_as_external_data=is_apart, location="data")
    return tmp_path / "given"


def names_in(bundle):
    """The bundle's name for each of the `WEIGHTS`, found by what is stored in its place."""
    marked = {name: np.full_like(w, i) for i, (name, w) in enumerate(WEIGHTS.items())}
    found = {name: set() for name in WEIGHTS}
    for path, model in zip(FILES, graphs(marked)):
        for tensor in (t for t in model.graph.initializer if t.data_type == t.FLOAT):
            name = list(WEIGHTS)[int(onnx.numpy_helper.to_array(tensor).flat[0])]
            found[name].add(bundle.find_array(tensor.name, path)[0])
    return {name: only for name, (only,) in found.items()}


@pytest.mark.parametrize("paths", [FILES, FILES[::-1], ()])
def test_each_weight_is_one_array_and_is_written_into_every_copy(folder, tmp_path, paths):
    loaded = join(load_graphs(folder, paths))
    plain = pickle.loads(pickle.dumps({f.name: getattr(loaded, f.name) for f in fields(Bundle)}))
    assert conforms(plain, get_type_hints(Bundle))
    (bundle := Bundle(**plain)).check()
    names = names_in(bundle)
    assert len({*names.values()}) == len(WEIGHTS)
    assert sum(array.dtype.kind == "f" for array in bundle.arrays.values()) == len(WEIGHTS)
    new = {name: w + normal(*w.shape, seed=i) / 8 for i, (name, w) in enumerate(WEIGHTS.items())}
    weights = {names[name]: w for name, w in new.items()}
    for _ in range(2):  # the second replaces the first
        models = {path: bundle.to_onnx(weights, path=path) for path in bundle.files}
        exporting.export_folder(models, bundle.with_config(labels=["a"]), tmp_path / "new")
    for path, expected in zip(FILES, graphs(new)):
        exported = onnx.load(tmp_path / "new" / path)
        np.testing.assert_array_equal(predict(exported), predict(expected))
    again = join(load_graphs(tmp_path / "new"))
    assert (again.config.model_type, again.config.labels) == ("t5", ["a"])


def test_each_graph_is_traced_on_the_same_weights(folder):
    bundle = join(load_graphs(folder, FILES))
    stored = trace(bundle).stored
    for path, expected in zip(FILES, graphs(WEIGHTS)):
        graph = trace(bundle, path=path, stored=stored)
        assert graph.tensors["e"].node.input is stored[names_in(bundle)["table"]]
        traced = to_model(graph.inputs, graph.outputs)
        np.testing.assert_allclose(predict(traced), predict(expected), atol=1e-4)


def test_several_graphs_are_not_taken_for_one(folder, tmp_path):
    with pytest.raises(ValueError, match="a folder with 3 models"):
        OnnxRegressor(folder).fit(FEEDS["ids"], normal(3, WIDTH))
    bundle = join(load_graphs(folder))
    with pytest.raises(ValueError, match="Export them all"):
        exporting.export(bundle.to_onnx({}), bundle, tmp_path / "new")
