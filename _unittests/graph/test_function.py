import numpy as np
import pytest

from onnxcustom.graph import Function, constant, op, placeholder
from onnxcustom.graph.control import scan
from onnxcustom.graph.export import to_model
from onnxcustom.graph.tensors import swap_axes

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


def test_a_resized_call_forgets_what_followed_from_the_old_sizes():
    x = placeholder("f", ["N", "L"])
    (sums,) = scan(lambda column: [op.Reshape(column, op.Shape(x, end=1)) * 2], [], [swap_axes(x)])
    table = op.Slice(np.arange(9, dtype="f"), [0], op.Shape(x, start=1))
    function = Function({"x": x}, {"y": swap_axes(sums) + table, "size": op.Size(x)})
    a, b = placeholder("f", ["M", "K"]), placeholder("f", [2, 5])
    outputs = {"y": function.resized({"x": a})["y"], "z": function.resized({"x": b})["y"]}
    assert str(outputs["y"].shape) == "(M, K)" and function.resized({"x": b})["size"].const == 10
    found = run(to_model({"a": a, "b": b}, outputs), {"a": A, "b": normal(2, 5)})
    np.testing.assert_allclose(found["y"], 2 * A + np.arange(3), atol=1e-6)
    np.testing.assert_allclose(found["z"], 2 * normal(2, 5) + np.arange(5), atol=1e-6)


def test_a_fixed_size_cannot_be_resized():
    with pytest.raises(TypeError, match="cannot take"):
        LAYER.resized({"x": placeholder("f", ["N", 4])})
