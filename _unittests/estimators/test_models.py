"""The ways in which exporters write a model, each trained through ``fit``."""

import pickle
import shutil

import numpy as np
import onnx
import pytest
import torch
from onnx import helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic

from onnxcustom import Head, LoRA

from support import normal, parse, run, zoo
from support.fitting import classifier, close, labels, same_weights, stored, torch_fit

X, Y = normal(10, 6), labels(10)
WEIGHTS = {"a": normal(6, 4), "c": normal(4), "b": normal(4, 3)}
FIRST = "m = MatMul(x, a) z = Add(m, c)"
PLAIN = f"{FIRST} h = Tanh(z) y = MatMul(h, b)"


def network(nodes=PLAIN, opset=21, rows="N", declared="float[N,3]", more="", **extra):
    text = f"g (float[{rows},6] x) => ({declared} y) {{ {nodes} }} {more}"
    return parse(text, opset, **WEIGHTS, **extra)


def by_pytorch(activation=torch.tanh):
    weights = {name: torch.tensor(w, requires_grad=True) for name, w in WEIGHTS.items()}
    a, c, b = weights.values()
    torch_fit(lambda x: activation(x @ a + c) @ b, torch.optim.SGD([a, c, b], 0.1), X, Y)
    return weights


def with_constant_nodes(model):
    constants = [
        helper.make_node("Constant", [], [t.name], value=t) for t in model.graph.initializer
    ]
    nodes = [*constants, *model.graph.node]
    del model.graph.initializer[:], model.graph.node[:]
    model.graph.node.extend(nodes)
    return model


def with_weights_as_inputs(model):
    for tensor in model.graph.initializer:
        model.graph.input.append(helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
    return model


SAME = {
    **{f"opset {n}": network(f"{FIRST} h = Tanh(z) l = MatMul(h, b) y = Softmax(l)", n)
       for n in (9, 11, 13, 18, 25)},
    "function": network(
        f"{FIRST} y = local.Layer(z, b)",
        more="""<domain: "local", opset_import: ["": 21]>
                Layer (u, w) => (v) { t = Tanh(u) v = MatMul(t, w) }""",
    ),
    "squeeze in a branch": network(
        f"""{FIRST} u = Unsqueeze(z, one) n = Size(x) yes = Greater(n, one)
        s = If(yes) <then_branch = p () => (float[N,4] t) {{ t = Squeeze(u, one) }},
                     else_branch = q () => (float[N,4] e) {{ e = Flatten(u) }}>
        h = Tanh(s) y = MatMul(h, b)""",
        one=[1],
    ),
    "empty optional input": network(
        f'{FIRST} k = Clip(z, "", top) h = Tanh(k) y = Gemm(h, b, "")', top=np.float32(99)
    ),
    "constant nodes": with_constant_nodes(network()),
    "weights as inputs": with_weights_as_inputs(network()),
    "fixed batch": network(rows=1, declared="float[1,3]"),
    "fixed at four": network(
        f"{FIRST} r = Reshape(z, shape) h = Tanh(r) y = MatMul(h, b)",
        **{"rows": 4, "declared": "float[4,3]", "shape": [4, 4]},
    ),
    **{f"reshape to {shape}": network(
        f"{FIRST} r = Reshape(z, shape) h = Tanh(r) y = MatMul(h, b)", rows=1, shape=shape
    ) for shape in ([1, 4], [1, -1])},
    "wrong declaration": network(declared="float[N,1]"),
}  # fmt: skip


@pytest.mark.parametrize("name", SAME)
def test_one_network_however_it_is_written(name):
    model = SAME[name]
    before = model.SerializeToString()
    fitted = classifier(model).fit(X, Y)
    same_weights(fitted.weights_, by_pytorch())
    assert fitted.predict_proba(X[:7]).shape == (7, 3)
    assert model.SerializeToString() == before
    exported = fitted.to_onnx()
    tensors = [n.attribute[0].t for n in exported.graph.node if n.op_type == "Constant"]
    for tensor in (*tensors, *exported.graph.initializer):
        if tensor.name in WEIGHTS:
            close(numpy_helper.to_array(tensor), fitted.weights_[tensor.name])
            tensor.raw_data = WEIGHTS[tensor.name].tobytes()
    assert exported.SerializeToString() == before


def test_layer_normalization_with_only_its_first_output():
    nodes = f"{FIRST} h = LayerNormalization(z, gain) y = MatMul(h, b)"
    fitted = classifier(network(nodes, gain=normal(4, seed=1)), frozen="gain").fit(X, Y)
    gain = torch.from_numpy(normal(4, seed=1))
    same_weights(fitted.weights_, by_pytorch(lambda z: torch.layer_norm(z, [4], gain)))


@pytest.mark.parametrize("dynamo", [False, True], ids=["torchscript", "dynamo"])
@pytest.mark.parametrize("name", ["vit", "transformer", "bilstm", "experts"])
def test_an_export_for_one_row_trains_as_a_dynamic_one(name, dynamo, tmp_path):
    one, feeds = zoo.inputs(name, 1), zoo.inputs(name, 10)
    arguments, path = tuple(map(torch.from_numpy, one.values())), tmp_path / "model.onnx"
    torch.onnx.export(zoo.module(name), arguments, path, input_names=list(one), dynamo=dynamo)
    expected = classifier(zoo.export(name, dynamo)).fit(feeds, Y).predict_proba(feeds)
    close(classifier(path).fit(feeds, Y).predict_proba(feeds), expected, 1e-3)


@pytest.mark.parametrize("node", ["Gather(z, zero)", "Squeeze(z, zero)"])
def test_a_model_that_drops_the_axis_of_its_one_row(node):
    nodes = f"{FIRST} h = {node} u = MatMul(h, b) y = Reshape(u, shape)"
    fitted = classifier(network(nodes, rows=1, zero=[0], shape=[1, 3])).fit(X, Y)
    same_weights(fitted.weights_, by_pytorch(lambda z: z))


@pytest.mark.parametrize("recipe", [lambda path: path, LoRA, Head], ids=["plain", "lora", "head"])
def test_external_data_is_needed_only_until_fit_returns(recipe, tmp_path, monkeypatch):
    text = "g (float[N,6] x) => (float[N,3] y) { h = MatMul(x, a) t = Tanh(h) y = MatMul(t, b) }"
    arrays = {"a": normal(6, 4000), "b": normal(4000, 3) / 100}
    inline = classifier(recipe(parse(text, **arrays)), learning_rate=1e-3, max_iter=4).fit(X, Y)
    (folder := tmp_path / "source").mkdir()
    onnx.save(parse(text, **arrays), folder / "m.onnx", save_as_external_data=True, location="data")
    files = {path: path.read_bytes() for path in folder.iterdir()}
    monkeypatch.chdir(tmp_path)
    fitted = classifier(recipe("source/m.onnx"), learning_rate=1e-3, warm_start=True).fit(X, Y)
    assert {path: path.read_bytes() for path in folder.iterdir()} == files
    shutil.rmtree(folder)
    restored = pickle.loads(pickle.dumps(fitted)).fit(X, Y)
    same_weights(restored.weights_, inline.weights_)
    onnx.save(restored.to_onnx(), "tuned.onnx", save_as_external_data=True)
    same_weights(stored(onnx.load("tuned.onnx")), stored(inline.to_onnx()))


def test_external_data_that_is_missing_or_not_loaded(tmp_path):
    onnx.save(network(), path := tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    with pytest.raises(ValueError, match="Pass the path"):
        classifier(onnx.load(path, load_external_data=False)).fit(X, Y)
    next(file for file in tmp_path.iterdir() if file != path).unlink()
    with pytest.raises(ValueError, match="missing or damaged"):
        classifier(path).fit(X, Y)


def int8_trunk(folder):
    quantize_dynamic(network(), folder / "int8.onnx")
    return onnx.load(folder / "int8.onnx")


def fused_trunk(_):
    nodes = "m = com.microsoft.FusedMatMul(x, a) h = com.microsoft.QuickGelu(m) y = MatMul(h, b)"
    return network(nodes)


@pytest.mark.parametrize(("make", "trainable"), [(int8_trunk, None), (fused_trunk, "head.*")])
def test_a_head_trains_on_a_trunk_that_no_gradient_crosses(make, trainable, tmp_path):
    trunk = make(tmp_path)
    fitted = classifier(Head(trunk, replace=False), trainable=trainable, batch_size=10).fit(X, Y)
    features = run(trunk, {"x": X})["y"]
    alone = Head(parse("g (float[N,3] x) => (float[N,3] y) { y = Identity(x) }"))
    same_weights(fitted.weights_, classifier(alone, batch_size=10).fit(features, Y).weights_, 1e-3)


@pytest.mark.parametrize("setting", ["trainable", "frozen", "output"])
def test_a_misspelt_name_gets_the_nearest_ones(setting):
    learner = classifier(zoo.export("bilstm", dynamo=False), **{setting: "head.wieght"})
    with pytest.raises(ValueError, match=r"The nearest names are 'head\.weight'"):
        learner.fit(zoo.inputs("bilstm", 10), Y)
