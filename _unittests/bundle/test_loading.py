"""Models from protos, bytes and files; damaged ones; and giving them back with other weights."""

import pickle
import shutil

import numpy as np
import onnx
import pytest
from onnx import external_data_helper, helper, numpy_helper

from onnxcustom import gradient
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.tracing import trace
from onnxcustom.testing import check_gradient

from support import normal, parse, run

W = normal(4, 100)
STEADY = """l (int64 i, bool go, float[N, 4] s) => (bool on, float[N, 4] t)
    { on = Identity(go)  t = Tanh(s) }"""


def layer(body="y = MatMul(x, w)", opset=21, functions=""):
    return parse(f"g (float[N, 4] x) => (float[N, 100] y) {{ {body} }} {functions}", opset, w=W)


def endless():
    model = layer(f"h = Loop(count, go, x) <body = {STEADY}>  y = MatMul(h, w)")
    model.graph.node[0].input[:2] = "", ""
    return model


def saved_apart(folder):
    folder.mkdir()
    onnx.save(layer(), folder / "model.onnx", save_as_external_data=True, location="weights.bin")
    return folder / "model.onnx"


def test_a_proto_its_bytes_and_its_path_are_one_model(tmp_path):
    onnx.save(layer(), path := tmp_path / "model.onnx")
    for given in (layer(), layer().SerializeToString(), path, str(path)):
        assert Bundle.load(given).to_onnx({}) == layer()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (layer().SerializeToString()[:700], "truncated"),
        (b"<!DOCTYPE html><html>Not found</html>", "not an ONNX model"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
        (onnx.ModelProto(ir_version=10).SerializeToString(), "no graph"),
        (onnx.ModelProto(graph=layer().graph).SerializeToString(), "no opset"),
    ],
    ids=["empty", "truncated", "page", "pointer", "no graph", "no opset"],
)
def test_files_that_are_no_model(tmp_path, content, message):
    (path := tmp_path / "broken.onnx").write_bytes(content)
    with pytest.raises(ValueError, match=f"broken.onnx.*{message}"):
        gradient(path)


def test_a_folder_a_missing_file_and_another_object(tmp_path):
    with pytest.raises(ValueError, match="is a folder"):
        gradient(tmp_path)
    with pytest.raises(FileNotFoundError, match="absent"):
        gradient(tmp_path / "absent.onnx")
    with pytest.raises(TypeError, match="not dict"):
        gradient({})


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (layer("a = Add(x, b)  b = Neg(a)  y = MatMul(b, w)"), "has a cycle"),
        (layer("y = MatMul(x, lost)"), "reads 'lost', which nothing computes"),
        (layer("z = MatMul(x, w)"), "reads 'y', which nothing computes"),
        (layer("y = MatMul(w, w)"), "node 'y'.*cannot be read"),
        (layer("y = MatMul(x)"), "node 'y'.*cannot be read"),
        (layer(opset=6), "too old"),
        (layer(opset=999), "opset 999, and onnx .* knows opsets up to"),
        (layer("y = MatMul(x, w)  y = Neg(w)"), "2 tensors are called 'y'"),
        (layer("y = ReduceSum <keepdims = 2> (w)"), "node ''.* has keepdims=2"),
        (layer().SerializeToString().replace(b"MatMul", b"MatMu\xff"), "is not text"),
        (layer(f"h = Tanh <body = {STEADY}> (x)  y = MatMul(h, w)"), "subgraphs are only"),
        (endless(), "never ends"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_damaged_graphs(model, message):
    with pytest.raises(ValueError, match=message):
        gradient(model)


def test_nodes_may_come_in_any_order():
    graph = trace(Bundle.load(layer("y = MatMul(h, w)  h = Tanh(x)")))
    assert graph.outputs["y"].node.input is graph.tensors["h"]


def test_any_number_but_zero_transposes():
    model = parse("g (float[N,4] x) => (float[N,4] y) { y = Gemm <transB = 2> (x, w) }", w=W[:, :4])
    check_gradient(model, {"x": normal(4, 4)}, ["x", "w"])


def test_an_unknown_element_type():
    model = layer()
    model.graph.output[0].type.tensor_type.elem_type = 100
    with pytest.raises(ValueError, match="'y' has an unknown element type"):
        gradient(model)


def test_sparse_initializers_are_refused():
    model = layer()
    model.graph.sparse_initializer.add()
    with pytest.raises(UnsupportedModelError, match="store them dense"):
        gradient(model)


@pytest.mark.parametrize("dims", [[4, 101], [4, 99], [4, -1], [1 << 40, 1 << 40]])
def test_a_tensor_whose_size_does_not_fit_its_data(dims):
    model = layer()
    model.graph.initializer[0].dims[:] = dims
    with pytest.raises(ValueError, match="'w' is missing or damaged"):
        gradient(model)


def test_external_data_is_found_from_another_folder_and_then_not_needed(tmp_path, monkeypatch):
    saved_apart(tmp_path / "there")
    monkeypatch.chdir(tmp_path)
    source = Bundle.load("there/model.onnx")
    shutil.rmtree(tmp_path / "there")
    model = pickle.loads(pickle.dumps(source)).to_onnx({})
    np.testing.assert_allclose(run(model, {"x": normal(2, 4)})["y"], normal(2, 4) @ W, atol=1e-5)


def test_external_data_without_its_folder(tmp_path):
    with pytest.raises(ValueError, match="Pass the path of the model"):
        gradient(saved_apart(tmp_path / "there").read_bytes())


@pytest.mark.parametrize("damage", ["removed", "truncated"])
def test_damaged_external_data(tmp_path, damage):
    data = saved_apart(tmp_path / "there").with_name("weights.bin")
    if damage == "removed":
        data.unlink()
    else:
        data.write_bytes(data.read_bytes()[:100])
    with pytest.raises(ValueError, match="'w' is missing or damaged"):
        gradient(data.with_name("model.onnx"))


def test_external_data_in_an_attribute_and_in_a_linked_folder(tmp_path):
    fill = "s = Shape(x)  c = ConstantOfShape <value = float[1] {3}> (s)  h = Add(x, c)"
    model, options = layer(f"{fill}  y = MatMul(h, w)"), {"size_threshold": 0, "location": "data"}
    model.graph.node[1].attribute[0].t.CopyFrom(numpy_helper.from_array(np.float32([3])))
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    external_data_helper.convert_model_to_external_data(model, convert_attribute=True, **options)
    onnx.save(model, tmp_path / "real" / "model.onnx")
    loaded = Bundle.load(tmp_path / "link" / "model.onnx").to_onnx({})
    found = run(loaded, {"x": normal(2, 4)})["y"]
    np.testing.assert_allclose(found, (normal(2, 4) + 3) @ W, atol=1e-4)


def test_a_model_and_its_data_may_be_links_into_one_folder_as_in_a_hubs_cache(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshot"
    for folder in (blobs, snapshot):
        folder.mkdir()
    options = {"save_as_external_data": True, "size_threshold": 0, "location": "data"}
    onnx.save(layer("y = MatMul(x, w)"), blobs / "model.onnx", **options)
    for name, digest in (("model.onnx", "1a"), ("data", "2b")):
        (snapshot / name).symlink_to((blobs / name).rename(blobs / digest))
    np.testing.assert_array_equal(Bundle.load(snapshot / "model.onnx").arrays["w"], W)


EVERYWHERE = """g (float[2] x, bool c, float[2] listed) => (float[2] y)
    <float[2] plain = {1, 2}, float[2] listed = {3, 4}> {
    tensor = Constant<value = float[2] {5, 6}>()  floats = Constant<value_floats = [7.0, 8.0]>()
    number = Constant<value_float = 9.0>()  called = local.F(x)
    chosen = If(c) <
        then_branch = t () => (float[2] a) <float[2] twin = {1, 1}> { a = Identity(twin) },
        else_branch = e () => (float[2] b) <float[2] twin = {2, 2}> { b = Identity(twin) }>
    y = Sum(plain, listed, tensor, floats, number, called, chosen) }
    <domain: "local", opset_import: ["": 21]>
    F (a) => (b) { inner = Constant<value = float[2] {1, 3}>()  b = Add(a, inner) }"""


def test_weights_are_written_back_where_they_were():
    model = parse(EVERYWHERE)
    helper.set_model_props(model, {"author": "someone"})
    source = Bundle.load(model)
    assert {*source.arrays} == {
        *("plain", "listed", "tensor", "floats", "number", "inner", "twin", "twin#2")
    }
    changed = source.to_onnx({name: -2 * array for name, array in source.arrays.items()})
    onnx.checker.check_model(changed, full_check=True)
    for c in (True, False):
        feeds = {"x": np.zeros(2, np.float32), "c": np.array(c)}
        np.testing.assert_equal(run(changed, feeds)["y"], -2 * run(model, feeds)["y"])
    restored = Bundle.load(changed).to_onnx(source.arrays)
    assert onnx.printer.to_text(restored) == onnx.printer.to_text(model)
    assert source.to_onnx({}) == model
