"""Seeded random networks on images and on tokens, with rare attributes and operands left out.

Between their layers stand the steps of `random_nodes`, which bring in every other operator.
"""

import numpy as np
from onnx import TensorProto
from onnxruntime.capi.onnxruntime_pybind11_state import Fail

from onnxcustom import OnnxRegressor

from support import session, untraced
from support.differential.comparison import BATCH, FIXED_ROWS
from support.random_nodes import STEPS, UNARY
from support.sketches import Sketch, Unfit, is_fixed

FREE_ROWS = (BATCH, 3)
"""A full batch and a short one."""


class Network(Sketch):
    """A sketch for batches of these numbers of rows, whose choices all follow from a seed."""

    most_elements = 1 << 19

    def __init__(self, seed, rows):
        self.dice = np.random.default_rng(seed)
        super().__init__(None, runs=len(rows), trains=True)
        self.opset, self.dtype = self.choice([13, 17, 18, 21, 21, 23]), np.float32
        self.rows, self.is_quantized = rows, False
        self.batch = rows[0] if is_fixed(rows) else "N"

    def choice(self, options):
        return options[self.dice.integers(len(options))]

    def integer(self, low, high):
        if high < low:
            raise Unfit
        return int(self.dice.integers(low, high + 1))

    def shuffled(self, items):
        return [items[i] for i in self.dice.permutation(len(items))]

    def _is_tame(self, array):
        """A mask may be far below zero."""
        is_masked = array.dtype.kind == "f" and array < -5000
        return super()._is_tame(np.where(is_masked, np.zeros_like(array), array))

    def sometimes(self, value):
        return self.choice([value, None])

    def given(self, name, arrays, dims):
        x = self.tensor(arrays)
        x.name, self.inputs[x] = name, dims
        return x

    def weight(self, *shape, scale=1.0):
        w = self.variable([self.fixed(n) for n in shape])
        w.arrays = [np.asarray(scale * w.arrays[0], self.dtype)] * self.runs
        return w

    def last(self, rank):
        """The newest tensor of this rank that has the rows first, or now and then an older one."""
        found = [x for x in self.pool if x.rank == rank and x.shape[0] == self.rows]
        found = [x for x in found if all(map(min, x.shape))]
        return self.choice(found[-1:] * 6 + found[-3:])


def width(x, axis):
    if not is_fixed(x.shape[axis]):
        raise Unfit
    return x.shape[axis][0]


def activation(g, x):
    match g.choice(["relu", "relu", "clip", "clip", "prelu", "rare", "any", "scaled"]):
        case "relu":
            return g.node("Relu", x)
        case "clip":
            return g.node("Clip", x, min=g.sometimes(-0.4), max=g.sometimes(0.3))
        case "prelu":
            return g.node("PRelu", x, g.like(g.broadcasting(x.shape, widens=False)))
        case "rare":
            op_type, settings = g.choice([
                ("Gelu", {"approximate": "tanh"}), ("HardSigmoid", {"alpha": 0.4, "beta": 0.3}),
                ("Selu", {"alpha": 0.5, "gamma": 2.0}), ("ThresholdedRelu", {"alpha": -0.3}),
            ])  # fmt: skip
            return g.node(op_type, x, **settings)
        case "scaled":
            other = g.like(g.broadcasting(x.shape, widens=False))
            return g.node(g.choice(["Add", "Mul", "Sub", "Max"]), *g.shuffled([x, other]))
    op_type = g.choice([name for name in UNARY if name != "Dropout"])
    return g.node(op_type, x, **UNARY[op_type])


def dropout(g, x):
    if is_fixed(g.rows):  # groups of rows draw other masks than a whole batch
        raise Unfit
    return g.node("Dropout", x, ratio=g.sometimes(0.25))


def residual(g, x):
    others = [y for y in g.pool if y.shape == x.shape and y is not x] or [x]
    return g.node(g.choice(["Add", "Add", "Sum", "Mul"]), x, g.choice(others))


def anything(g, x):
    """Any operator at all, as long as its result still has a row for each row."""
    pool, g.pool = g.pool, [x]
    try:
        made = g.choice(STEPS)(g)
    finally:
        g.pool = pool
    y = made[0] if isinstance(made, list) else made
    if y.shape[:1] != [g.rows] or not all(map(min, y.shape)):
        raise Unfit
    return y


def window(g, kernel, *, dilates=True):
    layout = {"strides": g.choice([None, None, [2, 2], [g.integer(1, 3), g.integer(1, 2)]])}
    if g.integer(0, 4) == 0:
        # Runtimes differ on windows with gaps between them, so those are refused.
        layout = {"strides": np.minimum(layout["strides"] or 1, kernel).tolist()}
        return layout | {"auto_pad": g.choice(["SAME_UPPER", "SAME_LOWER", "VALID"])}
    pads = g.choice(
        [[k // 2 for k in kernel * 2]] * 2 + [[g.integer(0, k - 1) for k in kernel * 2]]
    )
    dilations = g.choice([None] * 4 + [[g.integer(1, 2), 2]] * dilates)
    return layout | {"pads": g.choice([pads, pads, None]), "dilations": dilations}


def convolution(g, x):
    channels = width(x, 1)
    kernel = g.choice([[3, 3], [3, 3], [1, 1], [1, 1], [g.integer(1, 4), g.integer(1, 5)]])
    groups = g.choice([1] * 8 + [channels] * 3 + [2] * (channels % 2 == 0))
    filters = groups * (g.choice([4, 8, 12, 40]) if groups == 1 else g.choice([1, 1, 1, 2]))
    scale = (channels // groups * np.prod(kernel)) ** -0.5
    w = g.weight(filters, channels // groups, *kernel, scale=scale)
    bias = [g.weight(filters, scale=0.2)] if g.flag() else []
    layout = window(g, kernel) | {"group": groups, "kernel_shape": g.sometimes(kernel)}
    y = g.node("Conv", x, w, *bias, **layout)
    return batch_normalization(g, y) if g.integer(0, 2) == 0 else y


def batch_normalization(g, x):
    n = width(x, 1)
    running = g.constant(g.rng.uniform(-0.2, 0.2, n)), g.constant(g.rng.uniform(0.5, 2, n))
    operands, epsilon = (x, g.weight(n), g.weight(n), *running), g.sometimes(0.1)
    if g.flag() and g.opset >= 15 and not is_fixed(g.rows):
        settings = {"epsilon": epsilon or 0.01, "momentum": g.sometimes(0.5), "training_mode": 1}
        return g.node("BatchNormalization", *operands, outputs=3, **settings)[0]
    return g.node("BatchNormalization", *operands, epsilon=epsilon)


def pool(g, x):
    kernel = g.choice([[2, 2], [3, 3], [g.integer(1, 3), g.integer(1, 4)]])
    if min(np.subtract([width(x, 2), width(x, 3)], kernel)) < 0:
        raise Unfit
    op_type = g.choice(["MaxPool", "MaxPool", "AveragePool"])
    layout = window(g, kernel, dilates=False) | {"ceil_mode": g.choice([None, None, 1])}
    rare = {"storage_order" if op_type == "MaxPool" else "count_include_pad": g.sometimes(1)}
    x = g.node("Relu", x) if g.flag() else x
    return g.node(op_type, x, kernel_shape=kernel, **layout, **rare)


def gate(g, x):
    over_pixels = g.choice([[2, 3], [-1, -2], [1], [3]])
    pooled = g.node(g.choice(["ReduceMean", "ReduceSum", "ReduceMax"]), x, axes=over_pixels)
    return g.node("Mul", x, g.node("Sigmoid", g.choice([pooled, g.node("GlobalAveragePool", x)])))


def joined(g, x):
    return g.node("Concat", x, activation(g, x), axis=g.choice([1, 1, -3, 2, -1]))


def images(g):
    shape = g.choice([1, 3, 8, 12]), g.integer(6, 12), g.integer(6, 12)
    g.pool.append(g.given("x", g.random([g.rows, *map(g.fixed, shape)]), [g.batch, *shape]))
    layers = [convolution] * 6 + [activation] * 4 + [pool, pool, batch_normalization, residual]
    layers += [gate, joined, dropout, anything, anything]
    for layer in [convolution, *(g.choice(layers) for _ in range(g.integer(3, 9)))]:
        g.grow(lambda g, layer=layer: layer(g, g.last(4)))
    x = g.last(4)
    if g.flag():
        return g.node("Flatten", g.node("GlobalAveragePool", x) if g.flag() else x)
    return g.node("ReduceMean", x, axes=[2, 3], keepdims=0)


def dense(g, x, outputs=None):
    inputs, outputs = width(x, -1), outputs or g.choice([8, 8, 12])
    if g.is_quantized and g.flag():
        return integer_product(g, x, inputs, outputs)
    if g.flag():
        w = g.node("Transpose", g.weight(outputs, inputs, scale=inputs**-0.5))
    else:
        w = g.weight(inputs, outputs, scale=inputs**-0.5)
    y = g.node("MatMul", x, w)
    return g.node("Add", y, g.weight(outputs, scale=0.2)) if g.flag() else y


def integer_product(g, x, inputs, outputs):
    codes = g.constant(g.rng.integers(-60, 60, (inputs, outputs)), np.int8)
    step = 0.02 * inputs**-0.5
    if g.flag():
        a, scale, zero = g.node("DynamicQuantizeLinear", x, outputs=3)
        counts = g.node("Cast", g.node("MatMulInteger", a, codes, zero), to=TensorProto.FLOAT)
        return g.node("Mul", counts, g.node("Mul", scale, step))
    zero = g.choice([np.uint8(128), np.int8(3) if g.opset < 21 else np.uint8(120)])
    x = g.node("DequantizeLinear", g.node("QuantizeLinear", x, 0.03, zero), 0.03, zero)
    return g.node("MatMul", x, g.node("DequantizeLinear", codes, step))


def layer_normalization(g, x):
    operands = [g.weight(width(x, -1)) for _ in range(1 + g.flag())]
    op_type = g.choice(["LayerNormalization"] * 2 + ["RMSNormalization"] * (len(operands) == 1))
    return g.node(op_type, x, *operands, epsilon=0.1)


def across_tokens(g, x):
    """These read the padding, so it must not be skipped."""
    if g.flag():
        return g.node("Tanh", g.node("CumSum", x, 1, reverse=g.flag(), exclusive=g.flag()))
    return g.node("Sub", x, g.node("ReduceMean", x, axes=[1]))


def attention(g, x):
    heads, mask = g.choice([1, 2]), g.node("Unsqueeze", g.mask, axes=[1, 2])
    parts = (g.node("Reshape", dense(g, x, 8), [0, 0, heads, 8 // heads]) for _ in "qkv")
    q, k, v = (g.node("Transpose", part, perm=[0, 2, 1, 3]) for part in parts)
    is_seen = g.node("Cast", mask, to=TensorProto.BOOL)
    if g.opset >= 23 and g.flag():
        length = g.node("Shape", x, start=1, end=2)
        pairs = g.node("Expand", is_seen, g.node("Concat", length, length, axis=0))
        settings = {"scale": g.sometimes(0.3), "softcap": g.sometimes(2.0), "is_causal": g.flag()}
        y = g.node("Attention", q, k, v, attn_mask=g.choice([pairs, pairs, None]), **settings)
    else:
        scores = g.node("MatMul", q, g.node("Transpose", k, perm=[0, 1, 3, 2]))
        scores = g.choice([scores, g.node("Mul", scores, 0.5), activation(g, scores)])
        y = g.node("MatMul", attention_weights(g, scores, is_seen), v)
    return g.node("Reshape", g.node("Transpose", y, perm=[0, 2, 1, 3]), [0, 0, 8])


def attention_weights(g, scores, is_seen):
    low = g.choice([-1e4, -1e9, -np.inf, -2.0])
    if g.flag():
        masked = g.node("Where", is_seen, scores, low)
    else:
        masked = g.node("Add", *g.shuffled([scores, g.node("Where", is_seen, 0.0, low)]))
    weights = g.node("Softmax", masked, axis=g.choice([-1, 3]))
    return g.choice([lambda g, x: x] * 3 + [dropout, activation])(g, weights)


def tokens(g):
    g.is_quantized, length = g.integer(0, 3) == 0, g.integer(5, 9)
    lengths = g.choice([g.fixed(length), (length, *g.fixed(length - 1)[1:])])
    dims = [g.batch, length if is_fixed(lengths) else "T"]
    shapes = list(zip(g.rows, lengths))
    ids = g.given("ids", [g.rng.integers(1, 20, shape) for shape in shapes], dims)
    masks = [np.arange(n) < g.rng.integers(1, n + 1, (rows, 1)) for rows, n in shapes]
    masks = [np.int64(mask[:, :: g.choice([1, 1, -1])]) for mask in masks]
    g.mask = g.given("attention_mask", masks, dims)
    g.pool.append(g.node("Gather", g.weight(40, 8), ids))
    layers = [dense] * 4 + [attention] * 4 + [activation] * 3 + [layer_normalization] * 2
    layers += [residual, residual, dropout, across_tokens, anything]
    for layer in [dense, *(g.choice(layers) for _ in range(g.integer(2, 8)))]:
        g.grow(lambda g, layer=layer: layer(g, g.last(3)))
    x = g.last(3)
    if x.shape[1] != lengths or g.integer(0, 3) == 0:
        return g.node("Gather", x, g.choice([0, -1]), axis=1)
    column = g.node("Unsqueeze", g.mask, axes=[-1])
    if g.flag():
        kept = g.node("Where", g.node("Cast", column, to=TensorProto.BOOL), x, 0.0)
    else:
        kept = g.node("Mul", x, g.node("Cast", column, to=TensorProto.FLOAT))
    return g.node("ReduceMean", kept, axes=[1], keepdims=0)


KINDS = {"images": images, "tokens": tokens}


def job(kind, seed, has_fixed_batch):
    """An estimator, X and y, and whether the network quantizes its activations."""
    rows = (FIXED_ROWS,) * 3 if has_fixed_batch else FREE_ROWS
    for attempt in range(100):
        g = Network([seed, attempt, has_fixed_batch], rows)
        try:
            with untraced():
                features = KINDS[kind](g)
                g.is_quantized, is_quantized = False, g.is_quantized
                y = dense(g, g.node("Tanh", features), 2)
            session(model := g.model([y]))
        except (Unfit, Fail):  # the runtime infers other sizes for some pools than it computes
            continue
        count = BATCH + rows[-1]
        X = {x.name: _stacked(x.arrays, count) for x in g.inputs}
        return OnnxRegressor(model), X, g.rng.standard_normal((count, 2)), is_quantized
    raise AssertionError("no network can be built")


def _stacked(batches, count):
    """So many rows of the batches, which are padded to one length and repeated as needed."""
    shape = batches[0].shape[1:]
    rows = [
        np.pad(row, [(0, m - n) for m, n in zip(shape, row.shape)]) for x in batches for row in x
    ]
    return np.resize(rows, (count, *shape))
