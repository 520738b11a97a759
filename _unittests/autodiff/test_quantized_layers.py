"""Gradients through what onnxruntime's quantizers write, against its kernels and PyTorch."""

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.quantization import QuantType
from torch.nn import functional as F

from onnxcustom import gradient
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.lowerings.quantized import MEANINGS, with_floats
from onnxcustom.frontend.tracing import trace
from onnxcustom.graph.export import to_model
from onnxcustom.testing import check_gradient

from support import normal, parse, quantized, run
from support.fitting import close, stored
from support.quantized import IMAGES, ROWS, operators

RNG = np.random.default_rng(0)


def by_x(model, x, g):
    return run(gradient(model, "x"), {"x": x, "y_grad": g})["x_grad"]


def meaning(model, feeds):
    """The output with every quantized operator in floats."""
    graph = trace(Bundle.load(model))
    plain = to_model(graph.inputs, {"y": with_floats([graph.outputs["y"]])[0]})
    assert operators(plain).isdisjoint(op_type for _, op_type in MEANINGS)
    return run(plain, feeds, optimize=False)["y"]


def nbits_layer(bits=4, zeros=None, inputs=40, grouped=False, more=""):
    """Five outputs, with a bias. Forty inputs leave the last block half empty."""
    blocks = -(-inputs // 16)
    arrays = {
        "b": RNG.integers(0, 256, (5, blocks, 2 * bits), np.uint8),
        "s": RNG.uniform(0.01, 0.1, (5, blocks)).astype("f"),
        "c": normal(5),
    }
    if zeros == "packed":
        arrays["z"] = RNG.integers(0, 256, (5, -(-blocks * bits // 8)), np.uint8)
    elif zeros == "float":
        arrays["z"] = RNG.uniform(0, 1 << bits, (5, blocks)).astype("f")
    if grouped:
        arrays["i"] = RNG.integers(0, blocks, inputs, np.int32)
    z, i = (name if name in arrays else '""' for name in "zi")
    text = f"""g (float[N, T, {inputs}] x) => (float[N, T, 5] y) {{
        y = com.microsoft.MatMulNBits <K = {inputs}, N = 5, bits = {bits}, block_size = 16 {more}>
            (x, b, s, {z}, {i}, c) }}"""
    return parse(text, **arrays)


@pytest.mark.parametrize(
    "settings",
    [
        *({"bits": bits, "zeros": zeros} for bits in (2, 4, 8) for zeros in (None, "packed")),
        {"zeros": "float"},
        {"zeros": "float", "inputs": 48, "grouped": True},
    ],
    ids=str,
)
def test_nbits_has_the_gradient_of_the_matrix_that_the_kernel_applies(settings):
    model, width = nbits_layer(**settings), settings.get("inputs", 40)
    matrix = run(model, {"x": np.eye(width, dtype="f")[None]})["y"][0] - normal(5)
    x, g = normal(2, 3, width), normal(2, 3, 5)
    close(by_x(model, x, g), g @ matrix.T, 1e-3)
    close(meaning(model, {"x": x}), run(model, {"x": x})["y"], 1e-3)


@pytest.mark.parametrize("quant_type", [0, 1])
@pytest.mark.parametrize("width", [32, 21])
def test_so_has_bnb4(quant_type, width):
    text = f"g (float[N, {width}] x) => (float[N, 5] y) {{ [n] y = MatMul(x, w) }}"
    model = quantized.bnb4(parse(text, w=normal(width, 5)), quant_type)
    assert operators(model) == {"MatMulBnb4"}
    matrix = run(model, {"x": np.eye(width, dtype="f")})["y"]
    close(by_x(model, normal(3, width), normal(3, 5)), normal(3, 5) @ matrix.T)


def test_the_floats_of_nbits_have_gradients_too():
    check_gradient(nbits_layer(zeros="float"), {"x": normal(2, 3, 40)}, ["s", "z", "c"])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bits": 3}, "bits is 3"),
        ({"more": ", weight_prepacked = 1"}, "weight_prepacked"),
        ({"zeros": "packed", "inputs": 48, "grouped": True}, "g_idx"),
    ],
)
def test_a_layout_that_is_not_covered_is_refused_by_name(settings, message):
    with pytest.raises(UnsupportedModelError, match=message):
        gradient(nbits_layer(**settings), "x")


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("has_zeros", [False, True])
def test_a_packed_table(bits, has_zeros):
    arrays = {"t": RNG.integers(0, 256, (7, 6 * bits), np.uint8), "s": normal(7, 3)}
    if has_zeros:
        arrays["z"] = RNG.integers(0, 256, (7, -(-3 * bits // 8)), np.uint8)
    text = f"""g (int64[N, T] i) => (float[N, T, 48] y) {{
        y = com.microsoft.GatherBlockQuantized <bits = {bits}, block_size = 16>
            (t, i, s {", z" * has_zeros}) }}"""
    model, feeds = parse(text, **arrays), {"i": np.array([[0, 6, 2], [2, -1, 3]])}
    close(meaning(model, feeds), run(model, feeds)["y"])
    check_gradient(model, feeds, ["s"])


@pytest.mark.parametrize("symmetric", [False, True])
def test_a_table_from_the_quantizer(symmetric):
    text = "g (int64[N] i) => (float[N, 32] y) { [lookup] y = Gather(t, i) }"
    options = {"op_types_to_quantize": ("Gather",), "is_symmetric": symmetric}
    model, feeds = quantized.nbits(parse(text, t=normal(9, 32)), **options), {"i": np.arange(9)}
    assert operators(model) == {"GatherBlockQuantized"}
    close(meaning(model, feeds), run(model, feeds)["y"])


@pytest.mark.parametrize("symmetric", [False, True])
def test_four_bits_behind_dequantize_linear_are_as_in_nbits(symmetric):
    blocked, packed = (
        quantized.nbits(quantized.mlp(), form, is_symmetric=symmetric)
        for form in ("QDQ", "QOperator")
    )
    assert "DequantizeLinear" in operators(blocked)
    close(by_x(blocked, ROWS, normal(24, 3)), by_x(packed, ROWS, normal(24, 3)), 2e-2)


def rounded_dynamically(x):
    """As DynamicQuantizeLinear and back, with the gradient of the identity."""
    low, high = x.detach().min().clamp(max=0), x.detach().max().clamp(min=0)
    scale = (high - low) / 255
    zero = (-low / scale).round()
    return x + ((((x / scale).round() + zero).clamp(0, 255) - zero) * scale - x).detach()


def real(model, name):
    arrays = stored(model)
    codes = arrays[f"{name}_quantized"].astype("f") - arrays[f"{name}_zero_point"]
    return torch.from_numpy(codes * arrays[f"{name}_scale"])


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("options", [{"per_channel": True}, {"weight_type": QuantType.QUInt8}])
def test_dynamic_products_are_straight_through_as_in_pytorch(options, fused):
    text = """g (float[N, T, 8] x) => (float[N, T, 4] y) {
        a = MatMul(x, u)  b = MatMul(x, v)  t = Tanh(a)  h = Mul(t, b)
        m = MatMul(h, w)  y = Add(m, c) }"""
    weights = {"u": normal(8, 6), "v": normal(8, 6, seed=1), "w": normal(6, 4), "c": normal(4)}
    model = quantized.dynamic(parse(text, **weights), **options)
    u, v, w = (real(model, name) for name in "uvw")
    x, g = torch.tensor(normal(3, 5, 8), requires_grad=True), normal(3, 5, 4)
    q = rounded_dynamically(x)
    (rounded_dynamically(torch.tanh(q @ u) * (q @ v)) @ w).backward(torch.from_numpy(g))
    if fused:
        model = quantized.optimized(model)
        assert operators(model) >= {"DynamicQuantizeMatMul", "MatMulIntegerToFloat"}
    close(by_x(model, normal(3, 5, 8), g), x.grad, 1e-3)


def test_a_dynamic_convolution_is_straight_through_as_in_pytorch():
    text = """g (float[N, 2, 8, 8] x) => (float[N, 4, 4, 4] y) {
        y = Conv <pads = [1, 1, 1, 1], strides = [2, 2], group = 2> (x, k, b) }"""
    plain = parse(text, k=normal(4, 1, 3, 3), b=normal(4))
    model = quantized.dynamic(plain, weight_type=QuantType.QUInt8)
    x, g = torch.tensor(IMAGES, requires_grad=True), normal(24, 4, 4, 4)
    F.conv2d(x, real(model, "k"), None, 2, 1, groups=2).backward(torch.from_numpy(g))
    close(by_x(model, IMAGES, g), x.grad)
    close(meaning(model, {"x": IMAGES}), run(model, {"x": IMAGES})["y"], 1e-3)


def choosing():
    text = """g (float[N, 32] x) => (float[N, 3] y) {
        m = MatMul(x, w)  n = MatMul(x, v)  c = Less(m, n)  p = Where(c, m, n)  y = Softmax(p) }"""
    return parse(text, w=normal(32, 3) / 6, v=normal(32, 3, seed=1) / 6)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize(
    ("make", "x", "expected"),
    [
        (quantized.mlp, ROWS, "QLinearMatMul QLinearAdd QGemm QLinearSigmoid"),
        (choosing, ROWS, "QLinearWhere QLinearSoftmax"),
        (
            *(quantized.cnn, IMAGES),
            """QLinearConv QLinearLeakyRelu QLinearMul QLinearConcat QLinearAveragePool
            QLinearGlobalAveragePool MaxPool""",
        ),
    ],
)
def test_static_operators_mean_what_their_kernels_do(make, x, expected, per_channel):
    always = {"ForceQuantizeNoInputCheck": True}
    model = quantized.static(make(), x, "QOperator", per_channel=per_channel, extra_options=always)
    assert operators(model) >= {*expected.split()}
    y, step = run(model, {"x": x})["y"], stored(model)["y_scale"]
    errors = abs(meaning(model, {"x": x}) - y) / step
    assert errors.max() < 1.5 and errors.mean() < 0.1
    g = normal(*y.shape)
    found, exact = by_x(model, x, g), by_x(make(), x, g)
    assert np.linalg.norm(found - exact) < 0.25 * np.linalg.norm(exact)


def test_a_static_layer_passes_no_gradient_where_it_saturates():
    text = """g (float[N, 4] x) => (float[N, 4] y) {
        q = QuantizeLinear(x, s, z)  m = QLinearMatMul(q, s, z, k, t, z, s, z)
        r = Max(m, z)  y = DequantizeLinear(r, s, z) }"""
    codes, s, t = RNG.integers(100, 156, (4, 4), np.uint8), 0.012, 0.05
    model = parse(text, k=codes, s=np.float32(s), t=np.float32(t), z=np.uint8(128))
    x, g = torch.tensor(normal(16, 4), requires_grad=True), normal(16, 4, seed=1)

    def fake(x):
        return torch.fake_quantize_per_tensor_affine(x, s, 128, 0, 255)

    y = fake(fake(x) @ torch.tensor((codes - np.float32(128)) * t))
    torch.maximum(y, torch.zeros(())).backward(torch.tensor(g))
    close(by_x(model, normal(16, 4), g), x.grad)
    onnx.checker.check_model(gradient(model, "x"), full_check=True)
