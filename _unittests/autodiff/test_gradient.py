"""`gradient` on the many ways to write one model."""

import sys

import numpy as np
import onnx
import pytest
from onnx import helper

from onnxcustom import gradient
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.testing import check_gradient

from support import normal, parse, run

W, B = normal(4, 3), normal(3)
LAYER = "m = MatMul(x, w)  y = Add(m, b)"


def names(declarations):
    return [declared.name for declared in declarations]


def mlp(opset):
    """The same network, in each opset's own words for axes and bounds."""
    clip = "Clip<min=-1.0, max=1.0>(a)" if opset < 11 else "Clip(a, low, high)"
    lift = "Unsqueeze<axes=[1]>(c)" if opset < 13 else "Unsqueeze(c, one)"
    mean = "ReduceMean<axes=[1], keepdims=0>(u)" if opset < 18 else "ReduceMean<keepdims=0>(u, one)"
    text = f"""g (float[N, 4] x) => (float[N, 2] y)
        <float low = {{-1}}, float high = {{1}}> {{
        a = Gemm(x, w, b)  c = {clip}  u = {lift}  m = {mean}
        z = MatMul(m, v)  y = Softmax(z) }}"""
    return parse(text, opset, w=W, b=B, v=normal(3, 2), one=[1])


def newest_opset():
    for opset in range(onnx.defs.onnx_opset_version(), 21, -1):
        try:
            run(mlp(opset), {"x": normal(1, 4)})
        except Exception:
            continue
        return opset
    return 21


def test_every_opset_gives_the_same_gradients():
    feeds = {"x": normal(5, 4), "y_grad": normal(5, 2)}
    check_gradient(mlp(9), {"x": feeds["x"]})
    expected = run(gradient(mlp(9)), feeds)
    assert list(expected) == ["y", "w_grad", "b_grad", "v_grad"]
    for opset in (11, 13, 18, newest_opset()):
        backward = gradient(mlp(opset))
        onnx.checker.check_model(backward, full_check=True)
        np.testing.assert_equal(run(backward, feeds), expected)


def test_one_gradient_model_serves_all_sizes():
    backward = gradient(
        parse(f"g (float[B, T, 4] x) => (float[B, T, 3] y) {{ {LAYER} }}", w=W, b=B)
    )
    onnx.checker.check_model(backward, full_check=True)
    assert [d.dim_param for d in backward.graph.input[1].type.tensor_type.shape.dim] == [
        "B",
        "T",
        "",
    ]
    for shape in ((1, 1), (3, 5)):
        x, g = normal(*shape, 4), normal(*shape, 3)
        found = run(backward, {"x": x, "y_grad": g})
        np.testing.assert_allclose(found["w_grad"], np.einsum("bti,btj->ij", x, g), atol=1e-5)
        np.testing.assert_allclose(found["b_grad"], g.sum((0, 1)), atol=1e-5)


def test_a_declared_output_shape_is_not_trusted():
    backward = gradient(parse(f"g (float[N, 4] x) => (float[N, 1] y) {{ {LAYER} }}", w=W, b=B))
    onnx.checker.check_model(backward, full_check=True)
    found = run(backward, {"x": normal(5, 4), "y_grad": normal(5, 3)})
    np.testing.assert_allclose(found["b_grad"], normal(5, 3).sum(0), atol=1e-5)


FUNCTIONS = """g (float[N, 4] x) => (float[N, 3] y) {
        h = local.Layer<slope=0.5>(x, w, b)  k = local.Block(h)  y = local.Block(k) }
    <domain: "local", opset_import: ["": 21]>
    Layer <slope: float = 0.1> (x, w, b) => (y) {
        z = Gemm(x, w, b)  y = LeakyRelu<alpha: float = @slope>(z) }
    <domain: "local", opset_import: ["": 21, "local": 1]>
    Block (x) => (y) {
        inner = Constant<value = float[3, 3] {1, -2, 0.5, 0.3, 0.2, -1, 0.7, 0.1, 0.4}>()
        y = local.Layer(x, inner) }"""


def test_local_functions_with_attributes_defaults_and_weights():
    model, x = parse(FUNCTIONS, w=W, b=B), normal(5, 4)
    backward = gradient(model)
    onnx.checker.check_model(backward, full_check=True)
    assert names(backward.graph.output) == ["y", "w_grad", "b_grad", "inner_grad"]
    found = run(backward, {"x": x, "y_grad": normal(5, 3)})
    np.testing.assert_allclose(found["y"], run(model, {"x": x})["y"], atol=1e-5)
    check_gradient(model, {"x": x})


def test_weights_in_constant_nodes_and_among_the_inputs():
    text = f"""g (float[N, 4] x, float[4, 3] w) => (float[N, 3] y) {{
        b = Constant<value_floats = [0.5, 1.5, -1.0]>()  {LAYER} }}"""
    model = parse(text, w=W)
    backward = gradient(model)
    assert names(backward.graph.input) == ["x", "y_grad"]
    assert names(backward.graph.output) == ["y", "w_grad", "b_grad"]
    check_gradient(model, {"x": normal(2, 4)})


def test_outputs_that_are_inputs_weights_or_each_other():
    text = """g (float[3] x, float[2] unused) => (float[3] y, float[3] z, float[3] v) {
        y = Identity(x)  z = Identity(x)  v = Identity(b) }"""
    model = parse(text, b=B)
    check_gradient(model, {"x": normal(3), "unused": normal(2)}, ["x", "unused", "b"])
    onnx.checker.check_model(gradient(model, ["x", "unused", "b"]), full_check=True)


def test_the_model_is_not_changed():
    model = mlp(9)
    before = model.SerializeToString()
    gradient(model)
    assert model.SerializeToString() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"wrt": "ww"}, "no 'ww'. The nearest names are 'w'"),
        ({"wrt": "one"}, "only floats have gradients"),
        ({"wrt": []}, "wrt: there is no float tensor"),
        ({"outputs": "yy"}, "outputs: the model has no 'yy'"),
    ],
)
def test_wrong_names(arguments, message):
    with pytest.raises(ValueError, match=message):
        gradient(mlp(18), **arguments)


def test_a_model_without_weights():
    with pytest.raises(ValueError, match="no weights"):
        gradient(parse("g (float[3] x) => (float[3] y) { y = Tanh(x) }"))


def test_all_blocking_nodes_are_listed_with_what_to_leave_out():
    text = """g (float[N, 4] x) => (float[N, 3] y) {
        a = MatMul(x, w)  [first] c = com.microsoft.Unheard(a)  d = Add(c, b)
        [second] e = com.microsoft.Unseen(d)  y = Mul(e, v) }"""
    with pytest.raises(UnsupportedModelError, match=r"(?s)'first'.*'second'.*\['w', 'b'\] out"):
        gradient(parse(text, w=W, b=B, v=B))


def test_a_node_that_onnx_accepts_but_nothing_could_run_is_named():
    text = "g (float[2, 3, 4, 4] x) => (float[] y) { [odd] y = Conv(x, two_channels) }"
    with pytest.raises(UnsupportedModelError, match=r"Conv \(node 'odd'\)"):
        gradient(parse(text, two_channels=normal(2, 2, 1, 1)), "x")


def chain(length):
    kinds = ("Sin", "Neg")
    nodes = [helper.make_node(kinds[i % 2], [f"t{i}"], [f"t{i + 1}"]) for i in range(length)]
    model = parse(f"g (double[2] t0) => (double[2] t{length}) {{ }}")
    model.graph.node.extend(nodes[::-1])
    return model


def count_calls(function, *arguments):
    calls = 0

    def profile(frame, event, argument):
        nonlocal calls
        calls += 1

    sys.setprofile(profile)
    try:
        function(*arguments)
    finally:
        sys.setprofile(None)
    return calls


def test_work_grows_linearly_with_the_nodes():
    short, long = (count_calls(gradient, chain(length), "t0") for length in (100, 800))
    assert long < 8.5 * short


def test_a_chain_of_ten_thousand_nodes():
    x, slope = np.array([0.3, 1.0]), np.ones(2)
    found = run(gradient(chain(10_000), "t0"), {"t0": x, "t10000_grad": slope}, optimize=False)
    for _ in range(5_000):
        x, slope = -np.sin(x), -slope * np.cos(x)
    np.testing.assert_allclose(found["t0_grad"], slope, rtol=1e-9)
