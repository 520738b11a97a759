"""Graphs of the kinds that random ones showed to go wrong, each at its smallest."""

import numpy as np
import pytest

from onnxcustom import OnnxRegressor, gradient

from support import check, normal, parse, run


@pytest.mark.parametrize(
    ("starts", "ends", "axes"), [([1], [3], [1]), ([1, 0, 0], [3, 2, 2], [1, 0, 2])]
)
def test_a_slice_between_transposes(starts, ends, axes):
    """The gradient pads between transposes, which the runtime's optimizer tries to cancel."""
    body = "t = Transpose<perm=[1, 2, 0]>(x) c = Slice(t, s, e, a) y = Transpose<perm=[2, 0, 1]>(c)"
    check(body, x=(3, 3, 3), s=starts, e=ends, a=axes)


def test_a_step_through_a_convolution_that_skips_the_last_pixels():
    """Its gradient crops a transposed image: another Pad for the optimizer to get wrong."""
    text = """g (float[N, 1] x) => (float[N, 1] y) {
        c = Conv<strides=[2, 2]>(image, w) s = ReduceSum<keepdims=0>(c) y = Add(x, s) }"""
    image, w, x = normal(3, 4, 2, 2), normal(2, 4, 1, 1), normal(4, 1)
    learner = OnnxRegressor(parse(text, image=image, w=w), trainable=["image", "w"], max_iter=1)
    learner.set_params(optimizer="sgd", learning_rate=0.01, tol=None).fit(x, x[:, 0])
    seen = image[:, :, :1, :1].sum(0)
    expected = w - 0.01 * 2 * (w * seen).sum() * seen
    np.testing.assert_allclose(learner.weights_["w"], expected, atol=1e-5)


def test_a_backward_slice_that_starts_before_the_first_element():
    check("y = Slice(x, s, e, a, t)", x=(3, 2), s=[-9], e=[-9], a=[1], t=[-1])


@pytest.mark.parametrize(
    ("shape", "axis", "indices"), [((2, 0), 0, [[1, 1]]), ((1, 2, 0), 1, []), ((0, 2), 1, [1, 0])]
)
@pytest.mark.parametrize("is_symbolic", [False, True])
def test_gather_from_an_empty_tensor(shape, axis, indices, is_symbolic):
    dims = ", ".join("?" if is_symbolic else str(n) for n in shape)
    text = f"g (float[{dims}] x) => (float[] y) {{ y = Gather<axis={axis}>(x, i) }}"
    indices, x = np.array(indices, np.int64), normal(*shape)
    found = run(gradient(parse(text, i=indices), "x"), {"x": x, "y_grad": x.take(indices, axis)})
    assert found["x_grad"].shape == shape


@pytest.mark.parametrize(
    ("kind", "nodes"),
    [
        ("float", "d = Cast<to=11>(x) y = Neg(d)"),
        ("double", "s = SplitToSequence(x) d = ConcatFromSequence<axis=0>(s) y = Neg(d)"),
    ],
)
def test_a_float64_tensor_of_unknown_rank_keeps_its_type(kind, nodes):
    backward = gradient(parse(f"g ({kind}[] x) => (double[] y) {{ {nodes} }}"), "x")
    x, g = normal(3, dtype=kind[0]), normal(3, dtype=float, seed=1)
    np.testing.assert_allclose(run(backward, {"x": x, "y_grad": g})["x_grad"], -g, rtol=1e-6)


def test_a_mask_with_an_empty_axis_and_a_symbolic_one():
    model = parse("g (float[0, N] x) => (float[] y) { y = HardSigmoid(x) }")
    found = run(gradient(model, "x"), {"x": normal(0, 2), "y_grad": normal(0, 2)})
    assert found["x_grad"].shape == (0, 2)
