import numpy as np
import pytest

from onnxcustom.graph import Function, constant, op, placeholder
from onnxcustom.graph.export import to_model

from support import normal, run

W, A, B = normal(3, 2), normal(4, 3), normal(4, 3, seed=1)
X, WEIGHT = placeholder("f", ["N", 3]), constant(W)
PRODUCT = X @ WEIGHT
LAYER = Function({"x": X}, {"y": op.Tanh(PRODUCT)})


def test_two_calls_share_their_weights():
    a, b = placeholder("f", ["N", 3]), placeholder("f", ["N", 3])
    model = to_model({"a": a, "b": b}, {"d": LAYER({"x": a})["y"] - LAYER({"x": b})["y"]})
    assert len(model.graph.initializer) == 1
    found = run(model, {"a": A, "b": B})["d"]
    np.testing.assert_allclose(found, np.tanh(A @ W) - np.tanh(B @ W), atol=1e-6)


@pytest.mark.parametrize("other", [placeholder("f", ["M", 3]), placeholder("d", ["N", 3])])
def test_an_argument_of_another_type_is_refused(other):
    with pytest.raises(TypeError, match="cannot take"):
        LAYER({"x": other})


def test_a_constant_becomes_an_input():
    opened = LAYER.opened({"w": WEIGHT})
    found = run(to_model(opened.inputs, opened.outputs), {"x": A, "w": 2 * W})["y"]
    np.testing.assert_allclose(found, np.tanh(A @ (2 * W)), atol=1e-6)
    assert list(LAYER.inputs) == ["x"]


def test_what_lies_behind_an_opened_value_is_pruned():
    assert list(LAYER.opened({"product": PRODUCT}).pruned().inputs) == ["product"]
