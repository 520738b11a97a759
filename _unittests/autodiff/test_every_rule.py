"""Each rule gives one gradient however the runtime is set, on tensors that threads would share."""

import re
from unittest.mock import Mock

import numpy as np
import pytest

from onnxcustom import gradient
from onnxcustom.autodiff import registry
from onnxcustom.frontend.lowerings.quantized import MEANINGS
from onnxcustom.frontend.lowerings.transformer import LAYERS

from support import parse, run

IMAGE, ROWS = (8, 16, 24, 24), (16, 64, 64)
RNG = np.random.default_rng(0)
PLACES = RNG.integers(0, 8, 64)  # they repeat
REGIONS = np.sort(RNG.uniform(0, 23, (32, 4))).astype(np.float32)
TRUE = "low = ReduceMin(x) high = ReduceMax(x) c = Less(low, high) "  # known only at run time


def case(nodes, opset=21, **operands):
    """`x` and `z` are images, unless a keyword gives another shape or the array of a constant."""
    images = {name: IMAGE for name in "xz" if re.search(rf"\b{name}\b", nodes)}
    return nodes, opset, images | operands


def each(op_types, nodes, opset=21, **operands):
    return {name: case(nodes.replace("OP", name), opset, **operands) for name in op_types.split()}


CASES = {
    **each(
        """Abs Acos Asin Asinh Atan Atanh Celu Cos Cosh Elu Erf Exp Flatten Gelu
        GlobalAveragePool GlobalLpPool GlobalMaxPool HardSigmoid HardSwish LeakyRelu LogSoftmax
        LpNormalization MeanVarianceNormalization Neg Relu Selu Sigmoid Sin Sinh Softmax Softplus
        Softsign Tan Tanh Transpose Trilu""",
        "y = OP(x)",
    ),
    **each("Acosh Log Reciprocal Sqrt", "p = Add(x, two) y = OP(p)", two=np.float32(2)),
    **each("Add Max Mean Min Mul PRelu Sub Sum", "y = OP(x, z)", z=(16, 1, 24)),
    **each("Div Pow", "p = Exp(x) q = Exp(z) y = OP(p, q)"),
    **each(
        """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
        ReduceSum ReduceSumSquare""",
        "p = Exp(x) y = OP(p, axes)",
        axes=[0],
    ),
    **each("CumProd CumSum", "y = OP(x, axis)", 26, axis=1),
    **each("Cast CastLike Identity", "d = Cast<to=11>(x) e = Identity(d) y = CastLike(e, x)"),
    **each("Squeeze Unsqueeze", "u = Unsqueeze(x, a) t = Tanh(u) y = Squeeze(t, a)", a=[1]),
    **each("DepthToSpace SpaceToDepth", "y = OP<blocksize=2>(x)"),
    **each("AveragePool LpPool MaxPool", "y = OP<kernel_shape=[3, 3], strides=[2, 2]>(x)"),
    **each("Conv ConvTranspose", "y = OP(x, w, b)", w=(16, 16, 3, 3), b=(16,)),
    **each("LayerNormalization RMSNormalization", "y = OP(x, s)", 23, s=(24,)),
    **each(
        "Optional OptionalGetElement",
        TRUE
        + """o = If(c) <then_branch = t () => (optional(float[]) a) { a = Optional(x) },
                           else_branch = e () => (optional(float[]) b) { b = Optional(x) }>
        y = OptionalGetElement(o)""",
    ),
    **each(
        "DequantizeLinear QuantizeLinear",
        "q = QuantizeLinear(x, s) y = DequantizeLinear(q, s)",
        s=np.float32(2**-9),
    ),
    **each(
        "SequenceAt SequenceConstruct SequenceErase SequenceInsert",
        """a = SequenceConstruct(x, z) b = SequenceInsert(a, x, i) c = SequenceErase(b, i)
        d = SequenceAt(c, i) y = Mul(d, x)""",
        i=1,
    ),
    **each(
        "ConcatFromSequence SplitToSequence",
        "s = SplitToSequence(x) y = ConcatFromSequence<axis=1>(s)",
    ),
    **{
        name: case(f"y = {name}<hidden_size=32>(x, w, r)", x=(4, 64, 32), w=shape, r=shape)
        for name, shape in {"RNN": (1, 32, 32), "GRU": (1, 96, 32), "LSTM": (1, 128, 32)}.items()
    },
    "AffineGrid": case("y = AffineGrid(t, s)", t=(8, 2, 3), s=[8, 1, 64, 64]),
    "Attention": case("y = Attention<is_causal=1>(x, z, z)", 23),
    "BatchNormalization": case("v = Exp(s) y = BatchNormalization(x, s, s, s, v)", s=(16,)),
    "CenterCropPad": case("y = CenterCropPad(x, s)", s=[8, 16, 20, 28]),
    "Clip": case("h = Abs(b) l = Neg(h) y = Clip(x, l, h)", b=()),
    "Col2Im": case("y = Col2Im(x, image, block)", x=ROWS, image=[9, 9], block=[2, 2]),
    "Compress": case("y = Compress<axis=1>(x, c)", c=PLACES[:16] > 1),
    "Concat": case("y = Concat<axis=1>(x, z, x)"),
    "DeformConv": case("y = DeformConv(x, w, z)", w=(4, 16, 2, 2), z=(8, 8, 23, 23)),
    "Det": case("y = Det(x)", x=(1024, 3, 3)),
    "DFT": case("y = DFT(x)", x=(512, 64, 2)),
    "Dropout": case("y = Dropout(x, ratio, on)", ratio=np.float32(0), on=np.True_),
    "DynamicQuantizeLinear": case("q, y, p = DynamicQuantizeLinear(x)"),
    "Einsum": case('y = Einsum<equation="abij,abkj->aik">(x, z)'),
    "Expand": case("y = Expand(x, s)", s=[2, 1, 1, 1, 1]),
    "Gather": case("y = Gather<axis=1>(x, i)", i=PLACES),
    "GatherElements": case("y = GatherElements(x, i)", i=RNG.integers(0, 8, IMAGE)),
    "GatherND": case("y = GatherND(x, i)", i=PLACES[:, None]),
    "Gemm": case("y = Gemm<alpha=0.5>(x, z, b)", x=(256, 256), z=(256, 256), b=(256,)),
    "GridSample": case("y = GridSample(x, z)", z=(8, 24, 24, 2)),
    "GroupNormalization": case("y = GroupNormalization<num_groups=4>(x, s, s)", s=(16,)),
    "If": case(
        TRUE
        + """y = If(c) <then_branch = t () => (float[] a) { a = Mul(x, z) },
                           else_branch = e () => (float[] b) { b = Neg(x) }>"""
    ),
    "InstanceNormalization": case("y = InstanceNormalization(x, s, s)", s=(16,)),
    "Loop": case(
        """y = Loop(n, "", x) <body = b (int64 i, bool go, float[] h) => (bool on, float[] k) {
            on = Identity(go) k = Mul(h, z) }>""",
        n=3,
    ),
    "LRN": case("y = LRN<size=3>(x)"),
    "MatMul": case("y = MatMul(x, z)"),
    "MaxRoiPool": case(
        "y = MaxRoiPool<pooled_shape=[4, 4]>(x, r)", r=np.insert(REGIONS, 0, PLACES[:32], axis=1)
    ),
    "MaxUnpool": case(
        "p, i = MaxPool<kernel_shape=[2, 2]>(x) y = MaxUnpool<kernel_shape=[2, 2]>(p, i)"
    ),
    "Mod": case("p = Exp(z) y = Mod<fmod=1>(x, p)"),
    "OneHot": case("y = OneHot(i, n, v)", i=RNG.integers(0, 8, (128, 64)), n=8, v=(2,)),
    "Pad": case('y = Pad<mode="reflect">(x, p)', p=[0, 0, 2, 2, 0, 0, 2, 2]),
    "Range": case("y = Range(x, end, step)", x=(), end=np.float32(2**16), step=np.float32(1)),
    "Reshape": case("y = Reshape(x, s)", s=[0, -1]),
    "Resize": case('y = Resize<mode="linear">(x, , s)', s=np.float32([1, 1, 1.5, 2])),
    "ReverseSequence": case("y = ReverseSequence(x, n)", n=PLACES[:16] + 1),
    "RoiAlign": case(
        "y = RoiAlign<output_height=4, output_width=4>(x, r, i)", r=REGIONS, i=PLACES[:32]
    ),
    "RotaryEmbedding": case("y = RotaryEmbedding(x, c, s)", 23, c=(8, 24, 12), s=(8, 24, 12)),
    "Scan": case(
        """y = Scan(z, x) <num_scan_inputs=1, body = b (float[] h, float[] s) => (float[] k) {
            k = Mul(h, s) }>""",
        x=(3, *IMAGE),
    ),
    "ScatterElements": case(
        'y = ScatterElements<reduction="add">(x, i, z)', i=RNG.integers(0, 8, IMAGE)
    ),
    "ScatterND": case(
        'a = ScatterND<reduction="max">(x, i, z) y = ScatterND(a, j, u)',
        **{"i": PLACES[:8, None], "j": [[3], [1]], "u": (2, *IMAGE[1:])},
    ),
    "Slice": case("y = Slice(x, s, e, a, t)", s=[-1], e=[2], a=[2], t=[-2]),
    "Split": case("y, rest = Split<axis=1, num_outputs=2>(x)"),
    "STFT": case("y = STFT(x, s, w)", x=(8, 2048, 1), s=16, w=(64,)),
    "Swish": case("y = Swish(x)", 24),
    "TensorScatter": case("y = TensorScatter(x, z, s)", 24, z=(8, 16, 12, 24), s=PLACES[:8]),
    "ThresholdedRelu": case("y = ThresholdedRelu<alpha=0.3>(x)"),
    "Tile": case("y = Tile(x, r)", r=[2, 1, 1, 2]),
    "TopK": case("y, i = TopK(x, k)", k=[12]),
    "Where": case("c = Less(x, z) y = Where(c, x, z)"),
}


def test_no_rule_is_left_out():
    covered = {("", op_type) for op_type in CASES} | MEANINGS.keys()  # test_quantized_layers.py
    covered |= {("com.microsoft", op_type) for op_type in LAYERS}  # test_transformer.py
    assert covered == {*registry.RULES, *registry.LOWERINGS}


@pytest.mark.parametrize("op_type", CASES)
def test_optimizations_and_threads_change_nothing(op_type):
    nodes, opset, operands = CASES[op_type]
    rng = np.random.default_rng(0)
    shapes = {name: shape for name, shape in operands.items() if isinstance(shape, tuple)}
    feeds = {k: rng.uniform(-0.9, 0.9, shape).astype(np.float32) for k, shape in shapes.items()}
    inputs = ", ".join(f"float{list(shape) or ''} {name}" for name, shape in shapes.items())
    stored = {name: array for name, array in operands.items() if name not in shapes}
    model = parse(f"g ({inputs}) => (float[] y) {{ {nodes} }}", opset, **stored)
    feeds["y_grad"] = rng.uniform(0.5, 1, run(model, feeds)["y"].shape).astype(np.float32)
    table = registry.RULES if ("", op_type) in registry.RULES else registry.LOWERINGS
    function = table["", op_type]
    spy = Mock(wraps=function)
    table.update({key: spy for key in table if table[key] is function})  # conftest.py undoes this
    backward = gradient(model, list(shapes))
    assert spy.called
    expected = run(backward, feeds, threads=1, optimize=False)
    assert all(np.isfinite(array).all() and array.any() for array in expected.values())
    for threads, optimize in ((2, False), (1, True), (2, True)):
        for name, found in run(backward, feeds, threads, optimize).items():
            assert found.shape == expected[name].shape
            error = abs(found - expected[name]).max() / abs(expected[name]).max()
            assert error < 1e-4, f"{name} with {threads=}, {optimize=}"
