"""``gradient(gradient(m))`` against PyTorch's double backward."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from onnxcustom import gradient

from support import normal, parse, run

# What is done to h, which is x @ w.
CASES = {
    "y = Tanh(h)": torch.tanh,
    "y = Sigmoid(h)": torch.sigmoid,
    "y = Relu(h)": torch.relu,
    "y = LeakyRelu(h)": F.leaky_relu,
    "y = Elu(h)": F.elu,
    "y = Selu(h)": F.selu,
    "y = Gelu(h)": F.gelu,
    'y = Gelu<approximate="tanh">(h)': lambda h: F.gelu(h, approximate="tanh"),
    "y = Softplus(h)": F.softplus,
    "y = Softsign(h)": F.softsign,
    "y = Mish(h)": F.mish,
    "y = Erf(h)": torch.erf,
    "y = Sin(h)": torch.sin,
    "y = Softmax(h)": lambda h: h.softmax(-1),
    "y = LogSoftmax<axis=0>(h)": lambda h: h.log_softmax(0),
    "e = Exp(h)  p = Add(e, e)  l = Log(p)  y = Mul(l, h)": lambda h: (2 * h.exp()).log() * h,
    "e = Exp(h)  r = Sqrt(e)  y = Div(h, r)": lambda h: h / h.exp().sqrt(),
    "e = Exp(h)  y = Pow(e, h)": lambda h: h.exp() ** h,
    "y = Pow(h, three)": lambda h: h**3,
    "a = Abs(h)  y = Reciprocal(a)": lambda h: 1 / h.abs(),
    "s = Sin(h)  y = Max(s, h)": lambda h: torch.maximum(h.sin(), h),
    "s = Sin(h)  c = Less(s, h)  y = Where(c, s, h)": lambda h: h.sin().where(h.sin() < h, h),
    "m = ReduceMean(h, zero)  d = Sub(h, m)  y = Mul(d, d)": lambda h: (h - h.mean(0)) ** 2,
    "m = ReduceMax(h, one)  y = Mul(h, m)": lambda h: h * h.amax(1, keepdim=True),
    "y = ReduceProd<keepdims=0>(h, one)": lambda h: h.prod(1),
    "y = ReduceL2<keepdims=0>(h, one)": lambda h: h.norm(dim=1),
    "y = ReduceLogSumExp<keepdims=0>(h, one)": lambda h: h.logsumexp(1),
    "y = Gemm<transA=1, alpha=0.5>(h, h)": lambda h: 0.5 * h.T @ h,
    "t = Transpose(h)  y = MatMul(h, t)": lambda h: h @ h.T,
    'y = Einsum<equation="ij,ik->jk">(h, h)': lambda h: h.T @ h,
    "c = Concat<axis=0>(h, h)  y = Tanh(c)": lambda h: torch.cat([h, h]).tanh(),
    "a, b = Split<axis=1, num_outputs=2>(h)  y = Mul(a, b)": lambda h: h[:, :2] * h[:, 2:],
    "s = Slice(h, zero, one, one)  y = Mul(s, h)": lambda h: h[:, :1] * h,
    "s = Gather<axis=1>(h, one)  y = Mul(s, h)": lambda h: h[:, 1:2] * h,
    "y = LayerNormalization(h, scale)": lambda h: 2 * F.layer_norm(h, (4,)),
}


@pytest.mark.parametrize("body", CASES)
def test_against_double_backward(body):
    constants = {"zero": [0], "one": [1], "three": np.float32(3), "scale": np.full(4, 2, "f")}
    arrays = {"x": normal(5, 3), "w": 0.5 * normal(3, 4)}
    text = f"g (float[N, 3] x) => (float[] y) {{ h = MatMul(x, w)  {body} }}"
    once = gradient(parse(text, w=arrays["w"], **constants), ["x", "w"])
    twice = gradient(once, ["x", "w", "y_grad"], ["x_grad", "w_grad"])

    x, w = (torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in arrays.values())
    y = CASES[body](x @ w)
    feeds = [arrays["x"], normal(*y.shape, seed=1), normal(5, 3, seed=2), normal(3, 4, seed=2)]
    g, *second = (torch.tensor(a, dtype=torch.float64, requires_grad=True) for a in feeds[1:])
    first = torch.autograd.grad(y, (x, w), g, create_graph=True)
    expected = torch.autograd.grad(first, (x, w, g), second)

    found = run(twice, dict(zip((i.name for i in twice.graph.input), feeds)))
    assert list(found)[3:] == ["x_grad2", "w_grad2", "y_grad_grad"]
    for actual, wanted in zip(list(found.values())[3:], expected):
        np.testing.assert_allclose(actual, wanted, rtol=1e-3, atol=1e-4)
