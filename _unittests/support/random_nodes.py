"""The steps by which a `Sketch` grows. Each adds a node or a few, and gives the float results."""

import numpy as np
from onnx import TensorProto, helper

from support.sketches import Unfit, code, is_fixed

STEPS = []
UNARY = {
    **{name: {} for name in ("Tanh", "Neg", "Abs", "Relu", "Sigmoid", "Exp", "Sin", "Cos", "Erf")},
    **{name: {} for name in ("Atan", "Sinh", "Cosh", "Asinh", "Softplus", "Softsign", "Selu")},
    **{name: {} for name in ("Identity", "HardSwish", "Mish", "Gelu", "Dropout", "HardSigmoid")},
    **{name: {"alpha": 0.25} for name in ("LeakyRelu", "Elu", "Celu")},
}
REDUCTIONS = ("Sum", "Mean", "Max", "Min", "Prod", "SumSquare", "L1", "L2", "LogSumExp")


def step(weight=1):
    return lambda function: STEPS.extend([function] * weight) or function


def positive(g, x):
    """`x`, moved well above 0."""
    return g.node("Add", x, 1.0 - min(float(array.min(initial=0)) for array in x.arrays))


def indices(g, size, shape):
    low = -min(size) if g.opset >= 11 else 0
    if not min(size):
        raise Unfit
    return g.constant(g.rng.integers(low, min(size), shape), g.choice([np.int64, np.int32]))


def filled(g, x):
    """The runtime divides by the sizes of some operands, or leaves their results unwritten."""
    if not all(array.size for array in x.arrays):
        raise Unfit
    return x


@step(6)
def binary(g):
    op_type = g.choice(["Mul", "Add", "Sub", "Mul", "Add", "Div", "Pow", "Max", "Min"])
    a, b = g.shuffled([x := g.pick(), g.partner(x)])
    a = positive(g, a) if op_type == "Pow" else a
    return g.node(op_type, a, positive(g, b) if op_type == "Div" else b)


@step(3)
def unary(g):
    op_type = g.choice(list(UNARY))
    if op_type == "Dropout" and g.trains:  # `fit` would switch it on
        raise Unfit
    return g.node(op_type, g.pick(), **UNARY[op_type])


@step()
def on_a_domain(g):
    op_type = g.choice(["Log", "Sqrt", "Reciprocal", "ReduceLogSum", "Tan", "Asin", "Atanh"])
    if op_type in ("Tan", "Asin", "Atanh"):
        return g.node(op_type, g.node("Mul", g.node("Tanh", g.pick()), 0.75))
    return g.node(op_type, positive(g, g.pick()))


@step()
def with_a_number(g):
    """The numbers that a simplifier takes for nothing, in shapes that may add axes."""
    op_type = g.choice(["Mul", "Add", "Div", "Sub", "Pow"])
    number = np.full([1] * g.integer(0, 3), g.choice([1.0, 0.0, 2.0, 3.0, -1.0]))
    x = positive(g, g.pick()) if op_type in ("Div", "Pow") else g.pick()
    return g.node(op_type, *g.shuffled([x, g.constant(number)]))


@step()
def variadic(g):
    x = g.pick()
    others = [g.partner(x) for _ in range(g.integer(0, 2))]
    return g.node(g.choice(["Sum", "Mean", "Max", "Min"]), x, *others)


@step()
def where(g):
    x = g.pick()
    shape = [size[0] if is_fixed(size) else 1 for size in g.broadcasting(x.shape)]
    if g.flag():
        condition = g.constant(g.rng.random(shape) < 0.5)
    else:
        condition = g.node("Less", x, g.constant(g.rng.uniform(-1, 1, shape)))
    return g.node("Where", condition, *g.shuffled([x, g.partner(x)]))


@step()
def rectifier(g):
    x = g.pick()
    if g.flag():
        return g.node("PRelu", x, g.like(g.broadcasting(x.shape, widens=False)))
    low, high = (g.choice([n, None, g.like([])][: 2 + (g.opset >= 11)]) for n in (-0.55, 0.7))
    return g.node("Clip", x, min=low, max=high)


@step()
def cast(g):
    x = g.pick()
    wide = g.node("Neg", g.node("Cast", x, to=TensorProto.DOUBLE))
    return g.node("CastLike", wide, x) if g.flag() else g.node("Cast", wide, to=code(g.dtype))


@step(4)
def reduction(g):
    x, op_type = g.pick(), "Reduce" + g.choice(REDUCTIONS)
    axes = g.choice([g.axes(x.rank, 0), None])
    skips = g.choice([None, 1]) if not axes and op_type == "ReduceSum" else None
    return g.node(op_type, x, axes=axes, keepdims=g.flag(), noop_with_empty_axes=skips)


@step(2)
def along_an_axis(g):
    x = g.pick(1)
    axis = g.axis(x.rank)
    match g.choice(["Softmax", "LogSoftmax", "CumSum", "TopK", "LpNormalization"]):
        case "CumSum":
            return g.node("CumSum", x, axis, exclusive=g.flag(), reverse=g.flag())
        case "TopK":
            k = g.integer(1, min(filled(g, x).shape[axis]))
            return g.node("TopK", x, outputs=2, axis=axis, K=[k], largest=g.flag())[0]
        case "LpNormalization":
            return g.node("LpNormalization", positive(g, filled(g, x)), axis=axis, p=1 + g.flag())
        case op_type:
            return g.node(op_type, x, axis=axis)


@step(3)
def matmul(g):
    x, is_left = g.pick(1), g.flag()
    inner = x.shape[-1 if is_left else -min(2, x.rank)]
    matrix = [inner, g.size()][:: 1 if is_left else -1]
    y = g.like(g.choice([matrix, [inner], g.broadcasting(x.shape[:-2]) + matrix]))
    return g.node("MatMul", *[filled(g, x), filled(g, y)][:: 1 if is_left else -1])


@step()
def gemm(g):
    a, flip_a, flip_b, columns = filled(g, g.pick(2, 2)), g.flag(), g.flag(), g.size()
    b = filled(g, g.like([a.shape[1 - flip_a], columns][:: 1 - 2 * flip_b]))
    c = [g.like(g.broadcasting([a.shape[flip_a], columns], widens=False))] if g.flag() else []
    alpha, beta = (g.choice([1.0, -0.5]) for _ in range(2))
    return g.node("Gemm", a, b, *c, transA=flip_a, transB=flip_b, alpha=alpha, beta=beta)


@step()
def einsum(g):
    x = filled(g, g.pick(1, 3))
    sizes = dict(zip("abc", x.shape))
    terms = ["".join(sizes)]
    sizes["d"] = g.size()
    for _ in range(g.integer(0, 2)):
        terms.append("".join(g.shuffled(list(sizes))[: g.integer(1, len(sizes))]))
    others = [filled(g, g.like([sizes[letter] for letter in term])) for term in terms[1:]]
    letters = sorted(set("".join(terms)))
    result = "->" + "".join(g.shuffled(letters)[: g.integer(0, len(letters))])
    return g.node("Einsum", x, *others, equation=",".join(terms) + g.choice([result, result, ""]))


@step(2)
def transpose(g):
    x = g.pick(1)
    return g.node("Transpose", x, perm=g.choice([g.shuffled(range(x.rank)), None]))


@step(4)
def between_transposes(g):
    """The runtime's optimizer moves one Transpose towards the other, in the gradient too."""
    x = g.pick(2)
    perm, pool = g.shuffled(range(x.rank)), g.pool
    g.pool = [g.node("Transpose", x, perm=perm)]
    try:
        y = g.choice(STEPS)(g)
    finally:
        g.pool = pool
    y = y[0] if isinstance(y, list) else y
    return g.node("Transpose", y, perm=np.argsort(perm).tolist())


@step(2)
def add_or_drop_axes(g):
    x = g.pick()
    match g.choice(["Unsqueeze", "Squeeze", "Flatten"]):
        case "Unsqueeze":
            rank = x.rank + (count := g.integer(1, 2))
            return g.node("Unsqueeze", x, axes=g.axes(rank, count)[:count])
        case "Squeeze":
            ones = [axis for axis in g.axes(x.rank, x.rank) if x.shape[axis] == g.fixed(1)]
            return g.node("Squeeze", x, axes=ones[: g.integer(0, 2)] or None)
    return g.node("Flatten", x, axis=g.choice([g.axis(x.rank), x.rank]) if x.rank else 0)


def measured(g, x, axis):
    """The size of an axis as a vector, in one of the ways that exporters compute it."""
    if g.opset >= 15 and g.flag():
        return g.node("Shape", x, start=axis, end=axis + 1)
    if g.flag():
        return g.node("Slice", g.node("Shape", x), starts=[axis], ends=[axis + 1])
    return g.node("Unsqueeze", g.node("Gather", g.node("Shape", x), axis), axes=[0])


@step(3)
def reshape(g):
    x = g.pick()
    if g.flag():
        target = [g.choice([0, *size[:1] * is_fixed(size)]) for size in x.shape]
        rest = g.choice([[-1], [-1, 1], [1, -1], [2, -1], [-1, 2], []])
        return g.node("Reshape", x, target[: g.integer(0, x.rank)] + rest)
    parts = [measured(g, filled(g, x), axis) for axis in g.shuffled(range(x.rank))]
    if len(parts) > 1 and g.flag():
        parts[:2] = [g.node("Mul", *parts[:2])]
    parts = g.shuffled([*parts[g.flag() :], g.constant([g.choice([-1, 1])])])
    return g.node("Reshape", x, g.node("Concat", *parts, axis=0))


@step(2)
def expand(g):
    x = g.pick()
    if g.flag():
        return g.node("Expand", x, g.node("Shape", g.partner(x)))
    if g.flag():
        return g.node("Tile", filled(g, x), [g.choice([1, 2, 1, 3]) for _ in x.shape])
    return g.node("Expand", x, [min(size) for size in g.broadcasting(x.shape)])


@step()
def from_sizes(g):
    """Sizes as numbers, as in a mean by hand or a table of positions."""
    x = g.pick(1)
    length = g.node("Gather", g.node("Shape", x), x.rank - 1)
    number = g.choice([length, g.node("Size", x)])
    number = g.node(g.choice(["Add", "Sub", "Mul", "Div"]), number, g.choice([1, 2, -2]))
    number = g.node("Range", 0, length, 1) if g.flag() else number
    return g.node("Mul", x, g.node("Cast", number, to=code(g.dtype)))


@step(2)
def concat(g):
    x = g.pick(1)
    axis, parts = g.axis(x.rank), [x]
    for _ in range(g.integer(0, 2)):
        shape = x.shape
        shape[axis] = g.choice([shape[axis], g.size()])
        parts.append(g.like(shape))
    return g.node("Concat", *g.shuffled(parts), axis=axis)


@step()
def split(g):
    x = g.pick(1)
    axis = g.axis(x.rank)
    if g.flag():
        first = g.integer(0, length := x.shape[axis][0])
        parts = g.node("Split", x, outputs=2, axis=axis, split=[first, length - first])
    else:
        parts = g.node("Split", x, outputs=2, axis=axis, num_outputs=2 if g.opset >= 18 else None)
    return g.shuffled(parts)[g.flag() :]


@step(3)
def slicing(g):
    x = g.pick(1)
    axes, bounds = g.axes(x.rank), [0, 1, -1, 2, -2, -9, 9, 2**63 - 1, -(2**63)]
    if g.opset > 9 and g.integer(0, 3) == 3:
        other = g.pick(1)
        end = measured(g, other, g.integer(0, other.rank - 1))
        return g.node("Slice", x, [g.choice([0, 0, 1])], end, axes[:1])
    steps = [g.choice([1, 1, 2, -1, -2]) for _ in axes] if g.flag() else None
    starts, ends = [], []
    for stride in steps or [1] * len(axes):
        starts.append(g.choice([0, 1, -2] * 2 + bounds if stride > 0 else [-1] * 6 + bounds))
        ends.append(g.choice([9, -1, 2] * 3 + bounds if stride > 0 else [-9] * 6 + bounds[:7]))
    return g.node("Slice", x, starts=starts, ends=ends, axes=g.choice([axes, None]), steps=steps)


@step()
def pad(g):
    x, mode = filled(g, g.pick(1)), g.choice(["constant", "constant", "edge", "reflect", "wrap"])
    axes = g.axes(x.rank) if g.opset >= 18 and g.flag() else None
    room = [min(x.shape[axis]) - 1 for axis in axes or range(x.rank)]
    if mode == "constant":
        pads = [g.integer(-(n // 2), 1) for n in room * 2]
        fill = g.choice([None, g.like([])])
        return g.node("Pad", x, pads=pads, axes=axes, constant_value=fill)
    return g.node("Pad", x, pads=[g.integer(0, min(n, 1)) for n in room * 2], axes=axes, mode=mode)


@step(3)
def gather(g):
    x = g.pick(1)
    axis = g.axis(x.rank)
    shape = g.choice([(), (1,), (3,), (2, 2), (0,)])
    return g.node("Gather", x, indices(g, x.shape[axis], shape), axis=axis)


@step(2)
def by_element(g):
    x = filled(g, g.pick(1))
    axis = g.axis(x.rank)
    shape = [g.choice([min(size), 1]) for size in x.shape]
    shape[axis] = g.integer(1, 3)
    places = indices(g, x.shape[axis], shape)
    if g.flag():
        return g.node("GatherElements", x, places, axis=axis)
    how = g.choice([None, "add", "mul", "max", "min"])
    return g.node("ScatterElements", x, places, g.like(places.shape), axis=axis, reduction=how)


@step()
def by_coordinates(g):
    x = filled(g, g.pick(1))
    depth, outer = g.integer(1, x.rank), g.choice([(), (1,), (3,), (2, 1)])
    places = np.stack([g.rng.integers(-min(n), min(n), outer) for n in x.shape[:depth]], -1)
    if g.flag():
        return g.node("GatherND", x, places)
    updates = g.like([*map(g.fixed, outer), *x.shape[depth:]])
    how = g.choice(["add", "mul", *[None] * (3 not in outer and 2 not in outer)])
    return g.node("ScatterND", x, places, updates, reduction=how)


@step()
def selection(g):
    x = g.pick(1)
    if x.rank > 1 and g.flag():
        return g.node("Trilu", x, k=g.choice([None, 1, -1]), upper=g.flag())
    axis = g.axis(x.rank)
    return g.node("Compress", x, g.rng.random(min(x.shape[axis])) < 0.7, axis=axis)


@step(2)
def normalization(g):
    x = filled(g, g.pick(2))
    match g.choice(["Layer", "Layer", "RMS", "Instance", "Batch"]):
        case "Instance":
            scale, bias = g.like(x.shape[1:2]), g.like(x.shape[1:2])
            return g.node("InstanceNormalization", x, scale, bias, epsilon=0.25)
        case "Batch" if not g.trains:  # `fit` would use the statistics of the batch
            scale, bias, mean, variance = (g.like(x.shape[1:2]) for _ in range(4))
            return g.node("BatchNormalization", x, scale, bias, mean, positive(g, variance))
        case kind:
            axis = g.axis(x.rank)
            operands = [g.like(x.shape[axis:]) for _ in range(1 + (kind != "RMS" and g.flag()))]
            return g.node(f"{kind}Normalization", x, *operands, axis=axis, epsilon=0.25)


@step(2)
def spelt_out_layer(g):
    """What `fit` puts back together, and near misses that it must leave alone."""
    x = filled(g, g.pick(1))

    def offset(shape):
        return g.like(g.choice([shape[-1:], shape[-1:], g.broadcasting(shape)]))

    match g.choice(["dense", "gelu", "layer norm"]):
        case "dense":
            w, flips = [x.shape[-1], g.size()], g.flag()
            w = g.node("Transpose", g.like(w[::-1])) if flips else g.like(w)
            y = g.node("MatMul", x, filled(g, w))
            return g.node("Add", *g.shuffled([y, offset(y.shape)]))
        case "gelu":
            root = np.full([1] * g.integer(0, 2), g.choice([2**0.5, 2**0.5, 1.5]))
            doubled = g.node("Add", g.node("Erf", g.node("Div", x, root)), 1.0)
            return g.node("Mul", g.node("Mul", x, doubled), 0.5)
    first, second = ([g.choice([-1, -1, g.axis(x.rank)])] for _ in range(2))
    centred = g.node("Sub", x, g.node("ReduceMean", x, axes=first))
    variance = g.node("ReduceMean", g.node("Pow", centred, 2.0), axes=second)
    y = g.node("Div", centred, g.node("Sqrt", g.node("Add", variance, 0.25)))
    return g.node("Add", g.node("Mul", y, offset(y.shape)), offset(y.shape))


@step(2)
def window(g):
    x = filled(g, g.pick(3, 4))
    kernel = [g.integer(1, min(*size, 3)) for size in x.shape[2:]]
    pads = [g.integer(0, k - 1) for k in kernel * 2]
    layout = {"kernel_shape": kernel, "pads": pads, "strides": [g.integer(1, 2) for _ in kernel]}
    match g.choice(["Conv", "ConvTranspose", "MaxPool", "AveragePool", "Global"]):
        case "Conv" | "ConvTranspose" as op_type:
            filters = g.fixed(g.integer(1, 2))
            channels = [filters, x.shape[1]][:: 1 if op_type == "Conv" else -1]
            w = g.like([*channels, *map(g.fixed, kernel)])
            return g.node(op_type, x, w, *[g.like([filters]) for _ in range(g.flag())], **layout)
        case "Global":
            return g.node(g.choice(["GlobalAveragePool", "GlobalMaxPool"]), x)
        case op_type:
            return g.node(op_type, x, **layout)


@step()
def resize(g):
    x = filled(g, g.pick(4, 4) if g.flag() else g.pick(2, 2))
    scales = [1.0] * (x.rank - 2) + [g.choice([2.0, 1.0, 1.5]) for _ in range(2)]
    scales, mode = g.constant(scales, np.float32), g.choice(["nearest", "linear"])
    if g.opset < 11:
        return g.node("Upsample", x, scales, mode=mode)
    return g.node("Resize", x, scales=scales, mode=mode)


@step()
def sequence(g):
    x = filled(g, g.pick(1))
    axis = g.axis(x.rank)
    if g.flag():
        parts = g.node("SplitToSequence", x, axis=axis, keepdims=g.flag())
    else:
        parts = g.node("SequenceConstruct", x, g.like(x.shape))
    if g.flag():
        return g.node("SequenceAt", parts, g.choice([0, -1]))
    return g.node("ConcatFromSequence", parts, axis=g.choice([0, -1]), new_axis=g.flag())


def body(g, name, inputs, nodes, outputs):
    """A subgraph from lines such as ``("Add", "a", "b", "sum")``. Tensors are read from outside."""
    prefix, kinds = g.tensor([]).name, {"i": TensorProto.INT64, "go": TensorProto.BOOL}

    def named(x):
        return f"{prefix}_{x}" if isinstance(x, str) else x.name

    def declared(x):
        kind = kinds.get(x.removesuffix("_on"))
        return helper.make_tensor_value_info(named(x), kind or code(g.dtype), kind and [])

    made = [helper.make_node(op, list(map(named, xs)), [named(y)]) for op, *xs, y in nodes]
    return helper.make_graph(made, name, list(map(declared, inputs)), list(map(declared, outputs)))


@step()
def branch(g):
    other = g.partner(x := g.pick())
    total = g.node("ReduceSum", g.pick(), keepdims=0)
    condition = g.node("Less", total, 0.123) if g.flag() else g.constant(bool(g.flag()))
    then = body(g, "then", [], [("Mul", x, other, "y")], ["y"])
    lines = g.choice([[("Sub", other, x, "y")], [("Tanh", x, "y")], [("Identity", x, "y")]])
    otherwise = body(g, "else", [], lines, ["y"])
    return g.node("If", condition, captures=[x, other], then_branch=then, else_branch=otherwise)


@step()
def recurrence(g):
    x = filled(g, g.pick(1))
    axis, shape = g.axis(x.rank), x.shape
    del shape[axis]
    start, outer = g.like(shape), g.like(g.broadcasting(shape, widens=False))
    lines = [("Mul", "state", outer, "a"), ("Tanh", "a", "b"), ("Sub", "b", "slice", "next")]
    lines.append((g.choice(["Mul", "Add"]), "slice", g.choice(["next", "state", outer]), "y"))
    if g.flag():
        graph = body(g, "step", ["state", "slice"], lines, ["next", "y"])
        layout = {"scan_input_axes": [axis], "scan_input_directions": [g.flag()]}
        layout |= {"scan_output_axes": [g.axis(x.rank)], "num_scan_inputs": 1}
        results = g.node("Scan", start, x, outputs=2, captures=[outer], body=graph, **layout)
    else:
        each = g.like(shape)
        lines = [("Identity", "go", "go_on"), ("Sin", each, "slice"), *lines]
        graph = body(g, "step", ["i", "go", "state"], lines, ["go_on", "next", "y"])
        count, captures = g.integer(1, 3), [outer, each]
        results = g.node("Loop", count, True, start, outputs=2, captures=captures, body=graph)
    return g.shuffled(results)[g.flag() :]
