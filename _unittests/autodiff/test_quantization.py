"""The straight-through rule, against PyTorch's fake quantization."""

import numpy as np
import onnx
import pytest
import torch

from onnxcustom import gradient
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.testing import check_gradient

from support import normal, parse, run

X, G = 2 * normal(6, 4), normal(6, 4, seed=1)
SCALE, SCALES = np.float32(0.013), np.array([0.01, 0.02, 0.005, 0.1], np.float32)


def pair(scale, zero, settings="", between="r = Identity(q)", **constants):
    text = f"""g (float[N, 4] x) => (float[N, 4] y) {{
        q = QuantizeLinear{settings}(x, s, z)  {between}
        y = DequantizeLinear{settings}(r, s, z) }}"""
    return parse(text, s=scale, z=zero, **constants)


def compare(model, function):
    x = torch.tensor(X, requires_grad=True)
    (y := function(x)).backward(torch.tensor(G))
    assert 0 < np.count_nonzero(x.grad) < X.size
    backward = gradient(model, "x")
    onnx.checker.check_model(backward, full_check=True)
    for optimize in (False, True):
        found = run(backward, {"x": X, "y_grad": G}, optimize=optimize)
        np.testing.assert_allclose(found["y"], y.detach(), atol=1e-6)
        np.testing.assert_allclose(found["x_grad"], x.grad, atol=1e-6)


@pytest.mark.parametrize(
    ("zero", "scale"), [(np.uint8(100), SCALE), (np.int8(-5), SCALE), (np.int16(7), 2.0**-14)]
)
def test_per_tensor(zero, scale):
    info = np.iinfo(zero.dtype)
    settings = float(scale), int(zero), info.min, info.max
    model = pair(np.float32(scale), zero)
    compare(model, lambda x: torch.fake_quantize_per_tensor_affine(x, *settings))


@pytest.mark.parametrize("axis", [1, -1])
def test_per_axis(axis):
    zeros = np.array([0, 3, -9, 1], np.int8)
    settings = torch.tensor(SCALES), torch.tensor(zeros).int(), 1, -128, 127
    model = pair(SCALES, zeros, f"<axis={axis}>")
    compare(model, lambda x: torch.fake_quantize_per_channel_affine(x, *settings))


def test_by_blocks():
    scales = np.linspace(0.005, 0.03, 12, dtype=np.float32)
    settings = torch.tensor(scales), torch.zeros(12).int(), 0, -128, 127
    model = pair(scales.reshape(6, 2), np.zeros((6, 2), np.int8), "<axis=1, block_size=2>")
    fake = torch.fake_quantize_per_channel_affine
    compare(model, lambda x: fake(x.reshape(12, 2), *settings).reshape(6, 4))


@pytest.mark.parametrize(
    ("between", "high"),
    [("t = Transpose(q)  r = Transpose(t)", 255), ('r = Clip(q, "", high)', 127)],
)
def test_operators_between_the_pair(between, high):
    model = pair(SCALE, np.uint8(60), between=between, high=np.uint8(high))
    compare(model, lambda x: torch.fake_quantize_per_tensor_affine(x, float(SCALE), 60, 0, high))


def test_a_pair_that_ends_inside_a_subgraph():
    text = """g (float[N, 4] x) => (float[N, 4] y) {
        q = QuantizeLinear(x, s, z)  top = ReduceMax<keepdims=0>(x)  c = Greater(top, s)
        y = If(c) <then_branch = t () => (float[N, 4] a) { a = DequantizeLinear(q, s, z) },
                   else_branch = e () => (float[N, 4] b) { b = Neg(x) }> }"""
    model = parse(text, s=SCALE, z=np.uint8(60))
    compare(model, lambda x: torch.fake_quantize_per_tensor_affine(x, float(SCALE), 60, 0, 255))


def test_the_scale_learns_as_in_pytorch():
    scales = torch.tensor(SCALES, requires_grad=True)
    fake = torch._fake_quantize_learnable_per_channel_affine
    fake(torch.tensor(X), scales, torch.zeros(4), 1, -128, 127).backward(torch.tensor(G))
    found = run(gradient(pair(SCALES, np.zeros(4, np.int8)), "s"), {"x": X, "y_grad": G})
    np.testing.assert_allclose(found["s_grad"], scales.grad, atol=1e-3)


def test_a_weight_behind_a_pair_is_trained_and_its_scale_is_not():
    text = """g (float[N, 6] x) => (float[N, 4] y) {
        q = QuantizeLinear(w, s, z)  d = DequantizeLinear(q, s, z)  y = MatMul(x, d) }"""
    backward = gradient(parse(text, w=X, s=np.float32(0.1), z=np.int8(0)))
    found = run(backward, {"x": normal(6, 6), "y_grad": G})
    assert list(found) == ["y", "w_grad"]
    np.testing.assert_allclose(found["w_grad"], normal(6, 6).T @ G, atol=1e-5)


TRUNKS = {
    "dynamic": """q, a, b = DynamicQuantizeLinear(x)  m = MatMulInteger(q, k, b)
        f = Cast<to=1>(m)  c = Mul(a, s)  h = Mul(f, c)""",
    "static": """q = QuantizeLinear(x, s, z)  [trunk] m = QLinearMatMul(q, s, z, k, s, z, s, z)
        h = DequantizeLinear(m, s, z)""",
}


def int8_model(kind):
    text = f"g (float[N, 4] x) => (float[N, 2] y) {{ {TRUNKS[kind]}  y = MatMul(h, w) }}"
    codes = np.arange(120, 136, dtype=np.uint8).reshape(4, 4)
    return parse(text, k=codes, s=np.float32(0.05), z=np.uint8(128), w=normal(4, 2))


@pytest.mark.parametrize("kind", TRUNKS)
def test_a_float_head_on_an_int8_trunk(kind):
    assert [o.name for o in gradient(int8_model(kind)).graph.output] == ["y", "w_grad"]
    check_gradient(int8_model(kind), {"x": X}, ["w"])


def test_a_gradient_across_integer_arithmetic_is_refused():
    model = pair(SCALE, np.uint8(60), between="[trunk] r = Add(q, q)")
    with pytest.raises(UnsupportedModelError, match=r"'trunk'.*quantized integers"):
        gradient(model, "x")
