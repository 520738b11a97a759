"""The analysis of rows. What it proves is checked by running rows apart on plain onnxruntime."""

import numpy as np
import onnx
import pytest

from onnxcustom.analysis.rows import BATCH, FREE, Along, Meeting, RowAnalysis
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.frontend.tracing import trace
from onnxcustom.graph import op, placeholder
from onnxcustom.graph.builder import apply
from onnxcustom.graph.schemas import Operator
from onnxcustom.graph.types import Type

from support import normal, parse, run
from support.apart import check_facts

X = normal(4, 4, 6)  # as many rows as positions, so that a mix-up of the two would run
NUMBERS = {
    **{name: np.array([n]) for n, name in enumerate(["zero", "one", "two", "three", "four"])},
    **{f"s{n}": np.array(n) for n in range(5)},
    "minus": np.array([-1]),
    "six": np.array([6]),
    "end": np.array([2**63 - 1]),
    "w": normal(6, 6),
    "square": normal(4, 4),
    "token": normal(1, 1, 6),
    "scale": np.float32(0.1),
    "point": np.uint8(128),
    "codes": np.arange(36, dtype=np.uint8).reshape(6, 6),
}
ROWS = "n = Shape<end=1>(x) count = Squeeze(n)"
NUMBERED = f"{ROWS} r = Range(s0, count, s1) f = Flatten<axis=2>(x)"
BEST = "m = ReduceMax<keepdims=0>(x, two) best = ArgMax<axis=1, keepdims=0>(m)"
STEPS = "t = Transpose<perm=[1,0,2]>(x)"
CODES = "q = QuantizeLinear(x, scale, point)"


def reshaped(*dims, of="x"):
    return f"shape = Concat<axis=0>({', '.join(dims)}) y = Reshape({of}, shape)"


def branches(condition, then, otherwise):
    return f"""y = If({condition}) <then_branch = a () => (float[] p) {{ p = {then} }},
                                    else_branch = b () => (float[] q) {{ q = {otherwise} }}>"""


def loop(count, step):
    return f"""y = Loop({count}, , x)
        <body = b (int64 i, bool c, float[] s) => (bool d, float[] t)
        {{ d = Identity(c) {step} }}>"""


def scan(axis, step):
    return f"""y = Scan(x) <num_scan_inputs=1, scan_input_axes=[{axis}],
               body = b (float[] s) => (float[] t) {{ {step} }}>"""


APART = {
    "product": ("y = MatMul(x, w)", Along()),
    "scores": ("t = Transpose<perm=[0,2,1]>(x) y = MatMul(x, t)", Along()),
    "time first": ("y = Transpose<perm=[1,0,2]>(x)", Along(1)),
    "tokens folded": (reshaped("minus", "six"), Along(0, 1, 4)),
    "steps folded": (f"{STEPS} {reshaped('minus', 'six', of='t')}", Along(0, 4)),
    "heads folded": (
        f"{ROWS} k = Mul(n, two) {STEPS} {reshaped('four', 'k', 'three', of='t')}",
        Along(1, 1, 2),
    ),
    "all in a line": (reshaped("one", "minus"), Along(1, 1, 24)),
    "class token": (
        f"{ROWS} s = Concat<axis=0>(n, one, one) e = Expand(token, s) y = Concat<axis=1>(e, x)",
        Along(),
    ),
    "whole slice": ("y = Slice(x, zero, end, zero)", Along()),
    "einsum": ('y = Einsum<equation="btd,bsd->tbs">(x, x)', Along(1)),
    "own best": (f"{NUMBERED} {BEST} k = Mul(r, s4) i = Add(k, best) y = Gather(f, i)", Along()),
    "own coordinates": (
        f"""{NUMBERED} {BEST} a = Unsqueeze(r, one) b = Unsqueeze(best, one)
        i = Concat<axis=-1>(a, b) y = GatherND(x, i)""",
        Along(),
    ),
    "free branch": (f"c = Less(scale, scale) {branches('c', 'Relu(x)', 'Neg(x)')}", Along()),
    "loop": (loop("s3", "t = MatMul(s, w)"), Along()),
    "scan of steps": (scan(1, "t = Relu(s)"), Along(1)),
    "scan of rows": (scan(0, "t = Softmax<axis=0>(s)"), Along()),
    "sequence": (
        "s = SplitToSequence<axis=1, keepdims=0>(x) y = ConcatFromSequence<axis=0, new_axis=1>(s)",
        Along(1),
    ),
    "integers": (f"{CODES} i = MatMulInteger(q, codes, point) y = Cast<to=1>(i)", Along()),
    "quantized sum": (
        f"""{CODES} s = com.microsoft.QLinearAdd(q, scale, point, q, scale, point, scale, point)
        y = DequantizeLinear(s, scale, point)""",
        Along(),
    ),
    "other sizes": ("s = Shape<start=1>(x) y = Cast<to=1>(s)", FREE),
}  # fmt: skip
MEETING = {
    "Softmax": "y = Softmax<axis=0>(x)",
    "ReduceMax": "m = ReduceMax(x) y = Div(x, m)",
    "CumSum": "y = CumSum(x, s0)",
    "Add": "t = Transpose<perm=[1,0,2]>(x) y = Add(x, t)",
    "Mul": "u = Unsqueeze(square, two) y = Mul(x, u)",
    "MatMul": "m = ReduceSum<keepdims=0>(x, two) y = MatMul(square, m)",
    "Einsum": 'y = Einsum<equation="btd,ctd->bt">(x, x)',
    "Reshape": "shape = Concat<axis=0>(two, minus) y = Reshape(x, shape)",
    "Slice": "y = Slice(x, minus, zero, zero, minus)",
    "Pad": 'p = Concat<axis=0>(one, minus) y = Pad(x, p, , zero)',
    "Div": f"{ROWS} k = Cast<to=1>(n) y = Div(x, k)",
    "Cast": f"{NUMBERED} y = Cast<to=1>(r)",
    "Gather": f"{NUMBERED} {BEST} k = Mul(r, s3) i = Add(k, best) y = Gather(f, i)",
    "GatherElements": "i = ArgMax<axis=1>(x) y = GatherElements<axis=0>(x, i)",
    "If": f"{ROWS} c = Greater(count, s2) {branches('c', 'Relu(x)', 'Neg(x)')}",
    "Loop": f"{ROWS} {loop('count', 't = MatMul(s, w)')}",
    "LogSoftmax": loop("s2", "t = LogSoftmax<axis=0>(s)"),
    "LayerNormalization": "y = LayerNormalization<axis=0>(x, x)",
    "DynamicQuantizeLinear": "q, s, z = DynamicQuantizeLinear(x) y = Cast<to=1>(q)",
    "NonZero": "i = NonZero(x) y = Cast<to=1>(i)",
}  # fmt: skip


def analysed(nodes):
    model = parse(f"g (float[N,4,6] x) => (float[] y) {{ {nodes} }}", **NUMBERS)
    x = placeholder(np.float32, [BATCH, 4, 6])
    return model, RowAnalysis([x])[trace(Bundle.load(model), {"x": x}).outputs["y"]]


@pytest.mark.parametrize("name", APART)
def test_rows_that_stay_apart(name):
    nodes, expected = APART[name]
    model, fact = analysed(nodes)
    assert fact == expected
    assert check_facts(model, {"x": X}) == ["y"]


@pytest.mark.parametrize("culprit", MEETING)
def test_rows_that_meet(culprit):
    model, fact = analysed(MEETING[culprit])
    assert isinstance(fact, Meeting) and fact.node.op_type == culprit
    run(model, {"x": X})


def test_an_unknown_operator_makes_rows_meet():
    x = placeholder(np.float32, [BATCH, 3])
    (y,) = apply(Operator("Relu", "elsewhere", 1), [x], {}, [Type(x.dtype, x.shape)])
    analysis = RowAnalysis([x])
    assert analysis.meeting([op.Tanh(y)]) is y.node
    assert analysis.layout(op.Transpose(y)) == Along(1)


def test_a_state_that_takes_in_the_rows_only_on_a_later_run():
    nodes = """first = Sub(x, x) y, z = Loop(s3, , first, first)
        <body = b (int64 i, bool c, float[] s, float[] u) => (bool d, float[] t, float[] v)
        { d = Identity(c) t = Add(s, u) v = Softmax<axis=0>(x) }>"""
    assert isinstance(analysed(nodes)[1], Meeting)


@pytest.mark.parametrize(("pool", "is_apart"), [(["a", "b"], True), (["a", "#"], False)])
def test_the_padding_of_a_tokenizer_must_not_be_counted(pool, is_apart):
    text = placeholder(object, [BATCH])
    settings = {"mark": 0, "mincharnum": 1, "pad_value": "#", "separators": [" "]}
    types = [Type(text.dtype).with_shape([BATCH, None])]
    (tokens,) = apply(Operator("Tokenizer", "com.microsoft", 1), [text], settings, types)
    lengths = {"min_gram_length": 1, "max_gram_length": 1, "max_skip_count": 0}
    counts = op.TfIdfVectorizer(
        op.Flatten(tokens), mode="TF", ngram_counts=[0], ngram_indexes=[0, 1], pool_strings=pool,
        **lengths,
    )  # fmt: skip
    assert (RowAnalysis([text])[counts] == Along()) == is_apart


def test_a_forest():
    trees = onnx.helper.make_node(
        "TreeEnsembleRegressor", ["x"], ["y"], domain="ai.onnx.ml", n_targets=1,
        nodes_treeids=[0] * 3, nodes_nodeids=[0, 1, 2], nodes_featureids=[0] * 3,
        nodes_modes=["BRANCH_LEQ", "LEAF", "LEAF"], nodes_values=[0.0] * 3,
        nodes_truenodeids=[1, 0, 0], nodes_falsenodeids=[2, 0, 0], target_treeids=[0, 0],
        target_nodeids=[1, 2], target_ids=[0, 0], target_weights=[1.0, 2.0],
    )  # fmt: skip
    model = parse("g (float[N,6] x) => (float[N,1] y) { y = Identity(x) }")
    model.graph.node[0].CopyFrom(trees)
    assert check_facts(model, {"x": X[:, 0]}) == ["y"]
