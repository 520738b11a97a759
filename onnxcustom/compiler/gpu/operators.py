"""Formulas for the operators that WebGPU lacks. The runtime would give those to the CPU.

Only tensors of the types that a GPU holds are touched. Sizes and other int64 stay as they are.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce

import numpy as np

from onnxcustom.autodiff.rules.windows import patches, window_of
from onnxcustom.graph import Node, Value, constant, op
from onnxcustom.graph.builder import apply
from onnxcustom.graph.rewriting import rewrite
from onnxcustom.graph.tensors import Size, assume, cast, mask, reshape, size, sizes, total, vector

Formula = Callable[[Node], Value | Sequence[Value] | None]
_FLOATS = (np.float32, np.float16)
_SIGN_BIT = -(2**31)
_XOR = constant(np.bitwise_xor.outer(*[np.arange(256, dtype=np.int32)] * 2).ravel())
_FORMULAS: dict[str, tuple[Formula, tuple[type, ...]]] = {}


def without_missing_operators(outputs: Iterable[Value]) -> list[Value]:
    """Put a formula in place of each node that has one, and of the nodes of the formulas."""

    def replaced(node: Node) -> Sequence[Value] | None:
        if node.kind not in _FORMULAS or node.input.type.shape is None:
            return None
        build, dtypes = _FORMULAS[node.kind]
        known = (node.output if node.kind == "ConstantOfShape" else node.input).type
        is_on_device = known.dtype in dtypes and known.content is None
        if not is_on_device or (found := build(node)) is None:
            return None
        found = [found] if isinstance(found, Value) else found
        found = rewrite(found, replaced, {x: x for x in node.inputs})
        return [assume(y, old.type.shape) for y, old in zip(found, node.outputs)]

    return rewrite(outputs, replaced)


def _formula(*op_types: str, dtypes: tuple[type, ...] = _FLOATS) -> Callable[[Formula], Formula]:
    """Registers a formula, for a first input of these types."""

    def register(build: Formula) -> Formula:
        _FORMULAS.update(dict.fromkeys(op_types, (build, dtypes)))
        return build

    return register


def _count(length: Size, dtype: type = np.int32) -> Value:
    """The numbers below a length, made on the device."""
    return op.Range(dtype(0), cast(reshape(vector(length)), dtype), dtype(1))


@_formula("Size", dtypes=(*_FLOATS, np.int32, np.bool_))
def _size(node: Node) -> Value:
    return op.ReduceProd(op.Shape(node.input), keepdims=0)


@_formula("Cast")
def _awaited_zero(node: Node) -> Value | None:
    """Passes wait for a tensor by a sum of none of it. Waiting for its size needs no copy."""
    is_count = node.output.type.dtype == np.int64 and node.output.type.shape == ()
    events = (_awaited(node.input) if is_count else None) or []
    # The runtime would fold a size that never changes, and so not wait.
    counts = [
        op.Size(x) for x in events if not all(isinstance(n, int) for n in x.type.shape or [""])
    ]
    return reduce(op.Min, counts, constant(0, np.int64)) if counts else None


def _awaited(x: Value) -> list[Value] | None:
    """The tensors whose empty slices `x` adds up, if that is all that it does."""
    if cut := x.made_by("Slice"):
        is_empty = all(
            end.const is not None and end.const.tolist() == [0] for end in cut.inputs[1:3]
        )
        return [cut.input] if is_empty else None
    if (node := x.made_by("Add", "Sum", "Concat", "Cast", "Identity", "ReduceSum")) is None:
        return None
    events = []
    for part in node.inputs[:1] if node.kind == "ReduceSum" else node.inputs:
        if (found := _awaited(part)) is None:
            return None
        events += found
    return events


@_formula("ConstantOfShape", dtypes=(*_FLOATS, np.int32, np.bool_))
def _filled(node: Node) -> Value:
    fill = np.zeros(1, np.float32) if node["value"] is None else node["value"]
    return op.Expand(fill.reshape(()), node.input)


@_formula("LogSoftmax")
def _log_softmax(node: Node) -> Value:
    shifted = node.input - op.ReduceMax(node.input, [node["axis"]])
    return shifted - op.Log(total(op.Exp(shifted), [node["axis"]], keepdims=True))


@_formula("Sum", "Mean")
def _sum(node: Node) -> Value:
    whole = reduce(op.Add, node.inputs)
    return whole / len(node.inputs) if node.kind == "Mean" else whole


@_formula("Sign", dtypes=(*_FLOATS, np.int32))
def _sign(node: Node) -> Value:
    x = node.input
    return op.Where(x > 0, constant(1, x.dtype), op.Where(x < 0, constant(-1, x.dtype), x))


@_formula("Round")
def _round(node: Node) -> Value:
    """Halves go to the even neighbour."""
    low = op.Floor(node.input)
    part, is_odd = node.input - low, op.Floor(low * 0.5) * 2 < low
    return low + mask(op.Where(is_odd, part >= 0.5, part > 0.5), low)


@_formula("Neg", "Abs", dtypes=(np.int32,))
def _negative(node: Node) -> Value:
    negative = 0 - node.input
    return negative if node.kind == "Neg" else op.Max(node.input, negative)


@_formula("Or", "Xor", "Equal", dtypes=(np.bool_,))
def _logic(node: Node) -> Value:
    a, b = node.inputs
    if node.kind == "Or":
        return ~(~a & ~b)
    return (a & b) | (~a & ~b) if node.kind == "Equal" else (a & ~b) | (~a & b)


@_formula("Concat", "Pad", "Shape", "Slice", "Split", "Squeeze", "Tile", "Transpose", "Trilu",
          dtypes=(np.bool_,))  # fmt: skip
def _moved_as_floats(node: Node) -> Sequence[Value]:
    operands = [cast(x, np.float32) if x is not None and x.type.dtype == bool else x
                for x in node.operands]  # fmt: skip
    results = apply(node.operator, operands, node.attributes, len(node.outputs), node.name)
    return [cast(y, old.dtype) for y, old in zip(results, node.outputs)]


def _sign_bit(x: Value) -> Value:
    return cast(x < 0, np.int32) * _SIGN_BIT


@_formula("BitwiseAnd", dtypes=(np.int32,))
def _without_sign_bit(node: Node) -> Value | None:
    x, bits = node.inputs
    return x - _sign_bit(x) if bits.type.shape == () and bits.const == ~_SIGN_BIT else None


@_formula("BitwiseXor", dtypes=(np.int32,))
def _xor(node: Node) -> Value:
    """A byte at a time, from a table. So dropout draws the very masks that it does on a CPU."""
    signs = [_sign_bit(x) for x in node.inputs]
    a, b = (x - sign for x, sign in zip(node.inputs, signs))
    result, above = signs[0] + signs[1], None
    for unit in (1 << 24, 1 << 16, 1 << 8, 1):
        pair = a / unit * 256 + b / unit  # it may wrap round, and then so does what is taken off
        result = result + op.Gather(_XOR, pair if above is None else pair - above * 256) * unit
        above = pair
    return result


@_formula("ArgMax", "ArgMin")
def _arg_extreme(node: Node) -> Value:
    """The provider's own kernel gives int64, which nothing on the device can read."""
    x, axis = node.input, node["axis"] % node.input.rank
    best = (op.ReduceMax if node.kind == "ArgMax" else op.ReduceMin)(x, [axis])
    places = reshape(_count(size(x, axis)), -1, *[1] * (x.rank - axis - 1))
    last = cast(reshape(vector(size(x, axis))), np.int32) - 1
    scores = cast(op.Equal(x, best), np.int32)
    scores = scores * (places if node["select_last_index"] else last - places)
    found = op.ReduceMax(scores, [axis], keepdims=node["keepdims"])
    return cast(found if node["select_last_index"] else last - found, np.int64)


@_formula("MaxPool")
def _max_pool_with_indices(node: Node) -> Sequence[Value] | None:
    """Of the elements of a window that equal its maximum, the one that is furthest from the end."""
    if len(node.outputs) == 1:
        return None
    x, attributes = node.input, {**node.attributes, "storage_order": None}
    (y,) = apply(node.operator, [x], attributes, [node.output.type], node.name)
    batch, channels, *lengths = sizes(x)
    window = window_of(node, lengths, sizes(y)[2:], node["kernel_shape"])
    area = cast(reshape(vector(math.prod(lengths))), np.int32)
    positions = _count(math.prod(lengths))
    to_end = patches(reshape(area - positions, 1, 1, *lengths), window, 2)  # 0 in the padding
    is_best = op.Equal(patches(x, window, 2), reshape(y, batch, channels, 1, -1))
    found = area - op.Max(op.ReduceMax(cast(is_best, np.int32) * to_end, [2]), 1)
    if node["storage_order"]:
        found = op.Gather(reshape(op.Transpose(reshape(positions, *lengths[::-1])), -1), found)
    planes = reshape(_count(batch * channels), batch, channels, 1, 1) * area
    return y, cast(reshape(found + planes, *sizes(y)), np.int64)
