"""Normalisation layers: one line for each case, against finite differences."""

import numpy as np
import pytest

from onnxcustom import gradient
from onnxcustom.testing import check_gradient

from support import check, normal, parse, run

C = (4,)


@pytest.mark.parametrize(
    "body",
    [
        "y = LayerNormalization(x, s, b)",
        "z = LayerNormalization<epsilon=0.5>(x, s) y = Mul(z, b)",
        'z = LayerNormalization(x, s, "") y = Mul(z, b)',
        "z, m = LayerNormalization(x, s, b) y = Mul(z, m)",
        "z, m, i = LayerNormalization(x, s, b) y = Sum(z, m, i)",
        "z, m, y = LayerNormalization(x, s, b)",
    ],
)
def test_layer_normalization(body):
    check(body, "float", x=(2, 3, 4), s=C, b=C)


@pytest.mark.parametrize(("axis", "scale"), [(0, (2, 3, 4)), (1, (3, 4)), (-2, C)])
def test_normalization_over_several_axes(axis, scale):
    check(f"y = LayerNormalization<axis={axis}>(x, s, b)", x=(2, 3, 4), s=scale, b=scale)
    check(f"y = RMSNormalization<axis={axis}>(x, s)", "float", opset=23, x=(2, 3, 4), s=scale)


@pytest.mark.parametrize(
    "name",
    [
        "InstanceNormalization<epsilon=0.1>",
        "GroupNormalization<num_groups=1>",
        "GroupNormalization<num_groups=2>",
    ],
)
@pytest.mark.parametrize("x", [(2, 4, 5), (2, 4, 3, 2)])
def test_normalization_within_an_image(name, x):
    check(f"y = {name}(x, s, b)", "float", x=x, s=C, b=C)


@pytest.mark.parametrize("x", [(5, 4), (2, 4, 3), (2, 4, 3, 2)])
def test_batch_normalization(x):
    check("y = BatchNormalization(x, s, b, m, v)", low=0.5, x=x, s=C, b=C, m=C, v=C)


@pytest.mark.parametrize("x", [(5, 4), (2, 4, 3, 2)])
@pytest.mark.parametrize("outputs", ["y, p, q", "z, y, q", "z, p, y"])
def test_batch_normalization_in_training(x, outputs):
    body = f"{outputs} = BatchNormalization<training_mode=1, momentum=0.7>(x, s, b, m, v)"
    check(body, low=0.5, x=x, s=C, b=C, m=C, v=C)


def test_running_statistics_are_not_weights():
    text = "g (float[N,4,3] x) => (float[] y) { y = BatchNormalization(x, s, b, m, v) }"
    model = parse(text, s=normal(4), b=normal(4), m=normal(4), v=normal(4) ** 2)
    assert [output.name for output in gradient(model).graph.output] == ["y", "s_grad", "b_grad"]
    check_gradient(model, {"x": normal(2, 4, 3)})


@pytest.mark.parametrize(
    "name",
    [
        "LpNormalization",
        "LpNormalization<p=1, axis=1>",
        "MeanVarianceNormalization",
        "MeanVarianceNormalization<axes=[1,3]>",
        "LRN<size=3, alpha=0.9, beta=0.6, bias=2.0>",
    ],
)
def test_normalization_without_weights(name):
    check(f"y = {name}(x)", "float", low=0.2, x=(2, 4, 2, 3))


@pytest.mark.parametrize(
    "node",
    [
        "LpNormalization(x)",
        "LayerNormalization(x, s)",
        "InstanceNormalization(x, s, s)",
    ],
)
def test_a_blank_input_gives_no_nan(node):
    model = parse(f"g (float[N,4,2,4] x) => (float[] y) {{ y = {node} }}", s=normal(4))
    feeds = {"x": np.zeros((2, 4, 2, 4), np.float32), "y_grad": normal(2, 4, 2, 4)}
    assert np.isfinite(run(gradient(model, "x"), feeds)["x_grad"]).all()


def test_half_precision_does_not_overflow():
    def found(kind, dtype):
        text = f"g ({kind}[N,4] x) => ({kind}[] y) {{ y = LayerNormalization(x, s) }}"
        model = gradient(parse(text, s=np.ones(4, dtype)), "x")
        feeds = {"x": 1000 * normal(3, 4), "y_grad": 1000 * normal(3, 4, seed=1)}
        return run(model, {name: v.astype(dtype) for name, v in feeds.items()})["x_grad"]

    np.testing.assert_allclose(found("float16", np.float16), found("float", np.float32), atol=1e-2)
