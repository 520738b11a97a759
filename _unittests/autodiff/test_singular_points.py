"""Ties, zeros and masked rows, where finite differences say nothing and PyTorch is the oracle."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from onnxcustom import gradient
from onnxcustom.testing import check_gradient

from support import normal, parse, run, zoo

SETTINGS = [(1, False), (2, False), (1, True), (2, True)]
POINT = np.array([[0, 0, 0], [2, 2, 2], [0, -1, 3], [0.5, 4, 4]], np.float32)


class Formula(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def compare(model, function, x):
    leaf = torch.tensor(x, requires_grad=True)
    y = function(leaf)
    seed = normal(*y.shape)
    y.backward(torch.from_numpy(seed))
    assert leaf.grad.isfinite().all()
    backward = gradient(model, "x")
    for threads, optimize in SETTINGS:
        found = run(backward, {"x": x, "y_grad": seed}, threads, optimize)
        np.testing.assert_allclose(found["y"], y.detach(), atol=1e-5)
        np.testing.assert_allclose(found["x_grad"], leaf.grad, atol=1e-5, rtol=1e-4)


FORMULAS = {
    "max_of_itself": lambda x: torch.maximum(x, x),
    "min_with_ties": lambda x: torch.minimum(x, x.flip(1)),
    "reduce_max": lambda x: x.amax(1),
    "reduce_min": lambda x: x.amin(0),
    "product": lambda x: x.prod(1),
    "abs": torch.abs,
    "relu": torch.relu,
    "norm": lambda x: x.norm(dim=1),
    "norm_of_order_3": lambda x: x.norm(3, dim=1),
    "normalize": lambda x: F.normalize(x, eps=1e-3),
    "std": lambda x: x.std(1),
    "square": lambda x: x**2,
    "power": lambda x: x.abs() ** 1.5,
    "power_of_0": lambda x: x**0.0 + x,
    "exponent_of_0": lambda x: x.abs() ** (x + 3),
    "root_of_relu": lambda x: x.relu().sqrt(),
    "power_of_relu": lambda x: x.relu() ** 0.3,
    "root_of_clamp": lambda x: (x - 0.1).clamp(min=0).sqrt(),
    "angle_of_clamp": lambda x: x.clamp(-0.9, 1).acos(),
    "discarded_log": lambda x: torch.where(x > 0.2, (x - 0.1).log(), x),
    "guarded_log": lambda x: torch.where(x > 0, torch.where(x > 0, x, 1).log(), x),
}


@pytest.mark.parametrize("name", FORMULAS)
def test_formula(name):
    function = FORMULAS[name]
    compare(zoo.to_onnx(Formula(function), {"x": POINT}, dynamo=False), function, POINT)


def test_discarded_log_of_zero():
    """PyTorch itself has NaN here, so the oracle takes the logarithm of a safe number."""
    body = "c = Greater(x, z) l = Log(x) y = Where(c, l, x)"
    model = parse(f"g (float[N, 3] x) => (float[N, 3] y) {{ {body} }}", z=np.float32(0))
    compare(model, FORMULAS["guarded_log"], POINT)


@pytest.mark.parametrize(("dynamo", "opset"), [(False, 17), (True, 23)])
def test_fully_masked_attention_row(dynamo, opset):
    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, torch.ones(4, 4).tril(-1) > 0)

    x = normal(2, 2, 4, 3)
    compare(zoo.to_onnx(Formula(attend), {"x": x}, dynamo, opset_version=opset), attend, x)


def test_masked_row_cleared_by_hand():
    def attend(x):
        hidden = torch.ones(4, 3).triu() > 0
        return x.masked_fill(hidden, -torch.inf).softmax(1).masked_fill(hidden, 0)

    compare(zoo.to_onnx(Formula(attend), {"x": POINT}, dynamo=False), attend, POINT)


@pytest.mark.parametrize(("reduction", "name"), [("max", "amax"), ("mul", "prod")])
def test_scatter_with_ties_and_zeros(reduction, name):
    indices = np.array([[0, 0, 1], [0, 0, 1], [2, 0, 0], [1, 1, 2]])
    node = f'y = ScatterElements<axis=1, reduction="{reduction}">(x, i, x)'
    model = parse(f"g (float[N, 3] x) => (float[N, 3] y) {{ {node} }}", i=indices)
    compare(model, lambda x: x.scatter_reduce(1, torch.from_numpy(indices), x, name), POINT)


def test_determinant_of_a_singular_matrix():
    model = parse("g (float[2, 2] x) => (float y) { y = Det(x) }")
    check_gradient(model, {"x": np.array([[1, 2], [2, 4]], np.float32)})


@pytest.mark.parametrize("name", ["mlp", "experts", "factorization_machine", "bert", "llama"])
def test_gradient_of_a_gradient(name):
    feeds = zoo.inputs(name, 3)
    model = zoo.export(name, dynamo=False)
    feeds["y_grad"] = normal(*run(model, feeds)["y"].shape)
    check_gradient(gradient(model), feeds, step=1e-3, tolerance=2e-2)
