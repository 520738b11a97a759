"""The two engines compared. ``.ci/oldest`` runs this where onnxruntime-training is."""

import gc
import pickle
import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

from onnxcustom import ForwardBackward
from onnxcustom.compiler.ort_training_operators import CHECKED
from onnxcustom.exceptions import UnsupportedModelError

from support import normal, parse

ENGINES = ("onnx", "ort-training")
ROWS, TEXT, IMAGE = {"x": (5, 4)}, {"x": (2, 3, 4)}, {"x": (2, 4, 5, 6)}
POSITIVE = "e = Exp(x) "
F = np.float32
RUNNING = {"m": normal(4), "v": np.ones(4, F)}

# A tuple is the shape of an input to differentiate by; anything else is a constant.
TAKEN = [
    *((f"y = {name}(x)", ROWS) for name in (
        "Abs", "Cos", "Erf", "Exp", "Gelu", "Identity", "LeakyRelu<alpha=0.2>", "Neg", "Relu",
        "Sigmoid", "Sin", "Tanh",
    )),
    *((f"{POSITIVE} y = {name}(e)", ROWS) for name in ("Log", "Reciprocal", "Sqrt")),
    *((f"y = {name}(x, w)", {"x": a, "w": b})
      for name in ("Add", "Sub", "Mul", "Div", "Max", "Min")
      for a, b in [((2, 3, 4), (3, 1)), ((3,), (2, 3)), ((2, 3), ())]),
    *((f"y = {name}<axis={axis}>(x)", TEXT) for name in ("Softmax", "LogSoftmax", "Flatten")
      for axis in (0, 1, -1)),
    *((f"y = {name}<keepdims={keep}>(x{axes})", TEXT | {"axes": [0, -1]})
      for name in ("ReduceSum", "ReduceMean") for keep in (0, 1) for axes in ("", ", axes")),
    *(("y = MatMul(x, w)", {"x": a, "w": b}) for a, b in [
        ((5, 4), (4, 3)), ((2, 3, 4), (4, 5)), ((2, 3, 4), (2, 4, 5)), ((3, 4), (2, 4, 5)),
        ((2, 1, 3, 4), (3, 4, 5))]),
    ("y = Gemm(x, w, b)", ROWS | {"w": (4, 3), "b": (3,)}),
    ("y = Gemm<transB=1>(x, w)", ROWS | {"w": (3, 4)}),
    ("y = Gemm<transA=1>(x, w, b)", ROWS | {"w": (5, 3), "b": (4, 1)}),
    ("y = Gemm<alpha=0.5>(x, w, b)", ROWS | {"w": (4, 3), "b": (1, 3)}),
    ("y = Gemm<beta=2.0>(x, w, b)", ROWS | {"w": (4, 3), "b": (1, 3)}),
    ("y = Pow(x, p)", ROWS | {"p": F(3)}),
    ("e = Sin(x) c = Greater(x, e) y = Where(c, x, e)", ROWS),
    ("y = Clip(x, a, b)", ROWS | {"a": F(-0.5), "b": F(0.5)}),
    ("d = Cast<to=11>(x) y = Cast<to=1>(d)", ROWS),
    ("y = Transpose<perm=[1,2,0]>(x)", TEXT),
    ("y = Transpose(x)", TEXT),
    ("y = Reshape(x, s)", TEXT | {"s": [-1, 6]}),
    ("u = Unsqueeze(x, a) e = Exp(u) y = Squeeze(e, a)", TEXT | {"a": [1]}),
    ("y = Expand(x, s)", {"x": (3, 1), "s": [2, 3, 4]}),
    ("y = Concat<axis=-1>(x, w)", TEXT | {"w": (2, 3, 2)}),
    ("a, b = Split<axis=1, num_outputs=2>(x) y = Mul(a, b)", ROWS),
    ("y = Slice(x, a, b, c, d)", TEXT | {"a": [1], "b": [9], "c": [-1], "d": [2]}),
    ("y = Slice(x, a, b, c, d)", TEXT | {"a": [-1], "b": [-9], "c": [1], "d": [-1]}),
    ("y = Gather(x, i)", ROWS | {"i": [[0, 4], [4, -1]]}),
    ("y = Gather<axis=1>(x, i)", TEXT | {"i": 1}),
    ("y = Gather<axis=-1>(x, i)", TEXT | {"i": [1, 1]}),
    ("y = LayerNormalization(x, w, b)", TEXT | {"w": (4,), "b": (4,)}),
    ("y = LayerNormalization(x, w)", TEXT | {"w": (4,)}),
    ("y = LayerNormalization<axis=1, epsilon=0.1>(x, w, b)",
     TEXT | {"w": (3, 4), "b": (3, 4)}),
    ("y = BatchNormalization(x, w, b, m, v)", IMAGE | {"w": (4,), "b": (4,)} | RUNNING),
    ("y, a, c = BatchNormalization<training_mode=1>(x, w, b, m, v)",
     IMAGE | {"w": (4,), "b": (4,)} | RUNNING),
    ("y = Dropout(x, r, t)", ROWS | {"r": F(0.5), "t": True}),
    ("y = Conv(x, w)", IMAGE | {"w": (3, 4, 2, 2)}),
    ("y = Conv<pads=[1,0,1,2], strides=[2,1]>(x, w, b)", IMAGE | {"w": (3, 4, 3, 2), "b": (3,)}),
    ("y = Conv<group=2, dilations=[2,1]>(x, w, b)", IMAGE | {"w": (6, 2, 2, 2), "b": (6,)}),
    ("y = Conv<strides=[2,2]>(x, w)", IMAGE | {"w": (3, 4, 1, 1)}),
    ("y = Conv<pads=[1,1]>(x, w, b)", TEXT | {"w": (2, 3, 2), "b": (2,)}),
    ("y = MaxPool<kernel_shape=[2,2], strides=[2,2]>(x)", IMAGE),
    ("y = MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", IMAGE),
    ("y = MaxPool<kernel_shape=[2]>(x)", TEXT),
    ("y = GlobalAveragePool(x)", IMAGE),
    ("y = GlobalAveragePool(x)", TEXT),
]  # fmt: skip
TAKEN_AT_FIXED_SIZES = [
    ("y = AveragePool<kernel_shape=[2,2], strides=[2,2]>(x)", IMAGE),
    ("y = AveragePool<kernel_shape=[2,2], strides=[2,2], ceil_mode=1>(x)", IMAGE),
    ("y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(x)", IMAGE),
    ("y = AveragePool<kernel_shape=[2]>(x)", TEXT),
]
REFUSED = [
    (POSITIVE + "y = Pow(e, p)", ROWS | {"p": (4,)}),
    ("c = Greater(x, w) y = Where(c, x, w)", ROWS | {"w": (4,)}),
    ("y, b = Split<axis=1, num_outputs=2>(x)", ROWS),
    ('y = Conv<auto_pad="SAME_UPPER">(x, w)', IMAGE | {"w": (3, 4, 3, 3)}),
    ("y = Conv(x, w)", {"x": (1, 2, 4, 4, 4), "w": (3, 2, 2, 2, 2)}),
    ("y = AveragePool<kernel_shape=[2,2], dilations=[2,2]>(x)", IMAGE),
    ("s = Sign(x) y = Mul(s, x)", ROWS),
    ("y = Concat<axis=0>(x, w, x)", TEXT | {"w": (1, 3, 4)}),
    ("y = MaxPool<kernel_shape=[2,2,2]>(x)", {"x": (1, 2, 4, 4, 4)}),
    ('y = Gelu<approximate="tanh">(x)', ROWS),
    ("y = MatMul(x, w)", ROWS | {"w": (4,)}),
    ("y = Softplus(x)", ROWS),
    *TAKEN_AT_FIXED_SIZES,
]


def build(body, operands, symbolic=True):
    """A model of a few nodes, with a symbolic first axis for `x`, and inputs for it."""
    feeds = {
        name: normal(*shape, seed=i)
        for i, (name, shape) in enumerate(operands.items())
        if isinstance(shape, tuple)
    }
    inputs = []
    for name, array in feeds.items():
        dims = [str(n) for n in array.shape]
        if symbolic and name == "x":
            dims[0] = "N"
        inputs.append(f"float[{','.join(dims)}] {name}" if dims else f"float {name}")
    constants = {name: value for name, value in operands.items() if name not in feeds}
    return parse(f"g ({','.join(inputs)}) => (float[] y) {{ {body} }}", **constants), feeds


def assert_same(found, expected):
    assert list(found) == list(expected)
    for name, value in expected.items():
        assert (found[name].shape(), found[name].data_type()) == (value.shape(), value.data_type())
        assert_allclose(found[name].numpy(), value.numpy(), 1e-3, 1e-4, err_msg=name)


@pytest.mark.parametrize(
    ("body", "operands", "symbolic"),
    [
        *((*case, True) for case in TAKEN),
        *((*case, False) for case in TAKEN + TAKEN_AT_FIXED_SIZES),
    ],
)
def test_the_engines_agree(body, operands, symbolic):
    model, feeds = build(body, operands, symbolic)
    results = []
    for engine in ENGINES:
        passes = ForwardBackward(model, list(feeds), engine=engine, random_state=0)
        y = passes.forward(feeds)["y"]
        results.append({"y": y} | passes.backward({"y": normal(*y.shape(), seed=9)}))
    assert_same(*results)


def test_every_operator_that_is_taken_is_compared():
    bodies = " ".join(body for body, _ in TAKEN + TAKEN_AT_FIXED_SIZES)
    assert set(re.findall(r"= ([A-Z]\w+)", bodies)) >= CHECKED


@pytest.mark.parametrize(("body", "operands"), REFUSED)
def test_what_it_would_get_wrong_is_refused(body, operands):
    model, feeds = build(body, operands)
    with pytest.raises(UnsupportedModelError, match="engine='onnx'"):
        ForwardBackward(model, list(feeds), engine="ort-training")


def test_a_network_with_several_outputs_pending_passes_and_a_pickle():
    text = """g (float[N,2,6,6] x)
        => (float[N,3] y, int64[N,1] label, float[N,16] h, float[N,3] p) {
        c = Conv(x, kernel)  r = Relu(c)  m = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r)
        f = Flatten(m)  h = Tanh(f)  y = Gemm(h, w, b)
        label = ArgMax<axis=1>(y)  p = Softmax(y) }"""
    weights = {"kernel": normal(4, 2, 3, 3) / 4, "w": normal(16, 3), "b": normal(3)}
    model = parse(text, **weights, unused=normal(2))
    results = []
    for engine in ENGINES:
        passes = ForwardBackward(model, ["unused", *weights, "x"], engine=engine)
        passes.set_weights({"w": weights["w"] / 2})
        passes = pickle.loads(pickle.dumps(passes))
        first, second = (passes.forward({"x": normal(rows, 2, 6, 6)}) for rows in (3, 5))
        first["h"].update_inplace(np.zeros((3, 16), F))
        gc.collect()
        by_first = passes.backward({"y": normal(3, 3), "h": normal(3, 16)}, of=first)
        results.append([second, by_first, passes.backward({"p": normal(5, 3)})])
    for ours, theirs in zip(*results):
        assert_same(theirs, ours)


def test_out_is_refused():
    model, feeds = build("y = Tanh(x)", ROWS)
    passes = ForwardBackward(model, "x", engine="ort-training")
    with pytest.raises(ValueError, match="leave out `out`"):
        passes.forward(feeds, out=passes.predict(feeds))
