"""Models that would take all the memory or time are refused at once. Those within limits train."""

import os
import re

import numpy as np
import onnx
import pytest
from onnx import helper

from onnxcustom import OnnxRegressor, describe, gradient
from onnxcustom.bundle.validation import MAX_CALLS, MAX_SUBGRAPHS
from onnxcustom.exceptions import UnsupportedModelError

from support import damage, normal, parse, run, untraced

X, W = normal(6, 4), normal(4, 4)
ONE_STEP = {"optimizer": "sgd", "learning_rate": 0.1, "max_iter": 1, "tol": None}
TOO_DEEP = f"subgraphs more than {MAX_SUBGRAPHS} deep"
TOO_MANY_CALLS = f"functions more than {MAX_CALLS} deep"
FUNCTION = '<domain: "local", opset_import: ["": 21, "local": 1]> F{} (a) => (b) {{ {} }}'


def layer(nodes="y = Tanh(h)", functions="", x="float[N,4]", opset=21, **arrays):
    text = f"g ({x} x) => (float[N,4] y) {{ h = MatMul(x, w)  {nodes} }} {functions}"
    return parse(text, opset, w=W, **arrays)


def in_functions(depth, calls="b = local.F{0}(a)", last="b = Tanh(a)"):
    bodies = [*(calls.format(i + 1) for i in range(depth - 1)), last]
    return layer("y = local.F0(h)", " ".join(map(FUNCTION.format, range(depth), bodies)))


def in_branches(depth):
    """Built in place, since protobuf parses no deep message."""
    model = layer("n = Size(x)  yes = Greater(n, zero)", zero=0)
    graph, name = model.graph, "y"
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["yes"], output=[name])
        name, branches = (
            f"then{level}",
            {"else_branch": f"else{level}", "then_branch": f"then{level}"},
        )
        for key, result in branches.items():
            graph = node.attribute.add(name=key, type=onnx.AttributeProto.GRAPH).g
            graph.output.append(helper.make_tensor_value_info(result, 1, ["N", 4]))
        node.attribute[0].g.node.add(op_type="Neg", input=["h"], output=[f"else{level}"])
    graph.node.add(op_type="Tanh", input=["h"], output=[name])
    return model


def declaring(dims, data_type=onnx.TensorProto.FLOAT):
    model = layer()
    model.graph.initializer[0].dims[:] = dims
    model.graph.initializer[0].data_type = data_type
    return model


def kept_apart(folder, **entries):
    """A model in a folder of its own. Its data is beside it, and again outside the folder."""
    (inner := folder / "model").mkdir(exist_ok=True)
    for place in (folder, inner):
        (place / "data").write_bytes(W.tobytes())
    model = layer()
    tensor = model.graph.initializer[0]
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in ({"location": "data"} | entries).items():
        tensor.external_data.add(key=key, value=str(value))
    (inner / "model.onnx").write_bytes(model.SerializeToString())
    return inner / "model.onnx"


def beside(folder, name, make):
    path = kept_apart(folder, location=name)
    make(path.parent / name.partition("/")[0])
    return path


OUTSIDE = "leads out of the model's folder"
REFUSED = {
    "cycle": (lambda _: layer("a = Add(h, y)  y = Tanh(a)"), "has a cycle"),
    "a terabyte": (lambda _: declaring([1 << 19, 1 << 19]), "'w' is missing or damaged"),
    "packed": (lambda _: declaring([1 << 32], onnx.TensorProto.INT4), "does not fill the shape"),
    "length": (lambda folder: kept_apart(folder, length=1 << 40), "has 64 bytes"),
    "offset": (lambda folder: kept_apart(folder, offset=-1), "has 64 bytes"),
    "parent": (lambda folder: kept_apart(folder, location="../data"), OUTSIDE),
    "absolute": (lambda folder: kept_apart(folder, location=folder / "data"), OUTSIDE),
    "link": (lambda folder: beside(folder, "link", lambda p: p.symlink_to("../data")), OUTSIDE),
    "linked folder": (lambda at: beside(at, "up/data", lambda p: p.symlink_to("..")), OUTSIDE),
    "pipe": (lambda folder: beside(folder, "pipe", os.mkfifo), "there is no file"),
    "branches": (lambda _: in_branches(MAX_SUBGRAPHS + 1), TOO_DEEP),
    "many branches": (lambda _: in_branches(5000), TOO_DEEP),
    "branches as bytes": (lambda _: in_branches(32).SerializeToString(), f"{TOO_DEEP}|damaged"),
    "functions": (lambda _: in_functions(MAX_CALLS + 1), TOO_MANY_CALLS),
    "recursion": (lambda _: in_functions(1, last="b = local.F0(a)"), TOO_MANY_CALLS),
    "mutual recursion": (lambda _: in_functions(3, last="b = local.F0(a)"), TOO_MANY_CALLS),
    "doubling": (
        lambda _: in_functions(MAX_CALLS, "c = local.F{0}(a)  b = local.F{0}(c)"),
        "nodes once its local functions are written out",
    ),
}  # fmt: skip


def fit(model, **params):
    return OnnxRegressor(model, **ONE_STEP | params).fit(X, X)


@damage.linux
@pytest.mark.parametrize("use", ["fit", "checkpoint", "gradient", "describe"])
def test_refused_at_once_in_little_memory(use, tmp_path):
    uses = {"fit": fit, "gradient": gradient, "describe": describe}
    call = uses.get(use, lambda model: fit(model, checkpoint=tmp_path / "run"))
    found = damage.outcomes(lambda name: call(REFUSED[name][0](tmp_path)), REFUSED)
    for name, (_, message) in REFUSED.items():
        assert re.match(f"refused.*({message})", found[name]), name


@damage.linux
def test_a_fixed_batch_of_billions():
    def train(nodes):
        fit(layer(nodes, x=f"float[{1 << 31},4]"))

    lifted, in_groups = damage.outcomes(train, ["y = Tanh(h)", "y = Softmax<axis=0>(h)"]).values()
    assert lifted == "success"
    assert re.match("refused.*batches of 2,147,483,648 rows", in_groups)


def assert_takes_the_step_of_one_tanh(model):
    y = np.tanh(X @ W)
    expected = W - 0.1 * X.T @ (2 * (y - X) * (1 - y * y)) / X.size
    np.testing.assert_allclose(fit(model, trainable="w").weights_["w"], expected, atol=1e-5)


def test_nesting_up_to_the_limits_trains():
    assert_takes_the_step_of_one_tanh(in_branches(MAX_SUBGRAPHS))
    assert_takes_the_step_of_one_tanh(in_functions(MAX_CALLS))


def test_external_data_in_the_folder_trains(tmp_path):
    assert_takes_the_step_of_one_tanh(kept_apart(tmp_path, location="../model/data"))


def test_a_chain_of_ten_thousand_nodes_trains():
    chain = " ".join(f"h{i + 1} = {'Sub' if i % 2 else 'Add'}(h{i}, shift)" for i in range(10_000))
    model = layer(f"h0 = Tanh(h)  {chain}  y = Identity(h10000)", shift=np.float32(0.25))
    with untraced():
        assert_takes_the_step_of_one_tanh(model)


def test_every_opset_trains_or_is_beyond_the_runtime():
    for opset in range(21, onnx.defs.onnx_opset_version() + 2):
        try:
            run(layer(opset=opset), {"x": X})
        except Exception:
            with pytest.raises(UnsupportedModelError, match=f"in opset {opset}, .* up to"):
                fit(layer(opset=opset))
        else:
            assert_takes_the_step_of_one_tanh(layer(opset=opset))


def test_an_input_in_bfloat16_trains_and_one_in_complex_numbers_is_refused():
    model = layer()
    model.graph.node.insert(0, helper.make_node("Cast", ["narrow"], ["x"], to=1))
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("narrow", 16, ["N", 4]))
    assert_takes_the_step_of_one_tanh(model)
    with pytest.raises(ValueError, match=r"complex64.*X cannot be cast to"):
        fit(layer(x="complex64[N,4]"))
