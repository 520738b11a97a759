"""The Gather and Scatter families, and the other operators that pick elements."""

from __future__ import annotations

import numpy as np

from onnxcustom.autodiff.registry import Gradients, NoGradient, lowering, rule
from onnxcustom.autodiff.rules.shapes import add_at, flat_positions, reshape_exactly, scatter_sum
from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.padding import pad
from onnxcustom.graph.tensors import (
    arange,
    assume,
    cast,
    expand_like,
    mask,
    reshape,
    reshape_like,
    size,
    sizes,
    total,
    vector,
    zeros_like,
)

_SHORT_TABLE = 64
"""Up to this many rows, a product with one-hot vectors is less work than a scatter."""


def ungather(x: Value, indices: Value, g: Value, axis: int = 0) -> Value:
    """The gradient of `x` in ``Gather(x, indices, axis)``."""
    axis %= x.rank
    length, indices = size(x, axis), cast(indices, np.int64)
    if indices.type.shape == ():  # one slice, such as a class token
        before = op.Mod(reshape(indices, 1), vector(length))
        pads = vector(before, vector(length) - before - 1)
        return assume(pad(op.Unsqueeze(g, [axis]), pads, [axis]), x.shape)
    indices = reshape(indices, -1)
    g = reshape_exactly(g, *sizes(x)[:axis], size(indices, 0), *sizes(x)[axis + 1 :])
    if axis == 0 and x.rank == 2 and isinstance(length, int) and 0 < length <= _SHORT_TABLE:
        hits = op.Equal(op.Mod(indices, length), np.arange(length)[:, None])
        return assume(mask(hits, g) @ g, x.shape)
    along = reshape(indices, -1, *[1] * (x.rank - axis - 1))
    return assume(add_at(zeros_like(x), expand_like(along, g), g, axis), x.shape)


@rule("Gather")
def gather(node: Node, g: Value) -> Value:
    return ungather(node.input, node.inputs[1], g, node["axis"])


@rule("GatherElements")
def gather_elements(node: Node, g: Value) -> Value:
    x, indices = node.inputs
    return add_at(zeros_like(x), indices, g, node["axis"])


@rule("GatherND", "Compress")
def picking(node: Node, g: Value) -> Value:
    x, selection = node.inputs
    positions = getattr(op, node.kind)(flat_positions(x), selection, **node.attributes)
    return scatter_sum(x, positions, g)


@rule("TopK")
def top_k(node: Node, g: Value, _: None) -> Value:
    return op.ScatterElements(zeros_like(node.input), node.outputs[1], g, axis=node["axis"])


@rule("ScatterElements", "ScatterND")
def scatter(node: Node, g: Value) -> Gradients:
    """A ScatterND with a reduction has been lowered to ScatterElements by now."""
    x, indices, updates = node.inputs
    kind = "Elements" if node.kind == "ScatterElements" else "ND"
    axis = node["axis"]

    def put(base: Value, items: Value, reduction: str = "none") -> Value:
        return getattr(op, f"Scatter{kind}")(base, indices, items, axis=axis, reduction=reduction)

    def take(base: Value) -> Value:
        taken = getattr(op, f"Gather{kind}")(base, indices, axis=axis)
        return assume(taken, updates.type.shape)

    match node["reduction"]:
        case "none":  # of several updates to one place, only the one that stays counts
            order = flat_positions(updates)
            stays = op.Equal(take(put(expand_like(op.Size(x), x), order)), order)
            return put(g, zeros_like(updates)), None, take(g) * mask(stays, g)
        case "add":
            return g, None, take(g)
        case "mul":  # the product of the other factors, which is no quotient where one is 0
            x_zero, update_zero = (mask(op.Equal(v, 0), g) for v in (x, updates))
            x, updates = x + x_zero, updates + update_zero
            zeros, rest = add_at(x_zero, indices, update_zero, axis), g * put(x, updates, "mul")
            by_updates = take(rest) / updates * mask(op.Equal(take(zeros), update_zero), g)
            return rest / x * mask(op.Equal(zeros, x_zero), g), None, by_updates
        case "max" | "min":
            x_won = mask(op.Equal(x, node.output), g)
            update_won = mask(op.Equal(updates, take(node.output)), g)
            share = g / add_at(x_won, indices, update_won, axis)
            return share * x_won, None, take(share) * update_won
    raise NoGradient(f"reduction={node['reduction']!r}")


@lowering("ScatterND")
def scatter_nd(node: Node) -> Value | None:
    """With a reduction, the runtime's kernel loses updates on two threads."""
    if node["reduction"] == "none":
        return None
    x, indices, updates = node.inputs
    positions = op.GatherND(flat_positions(x), indices)
    vectors = [reshape(v, -1) for v in (x, positions, updates)]
    return reshape_like(op.ScatterElements(*vectors, reduction=node["reduction"]), x)


@rule("TensorScatter")
def tensor_scatter(node: Node, g: Value) -> Gradients:
    update, starts = node.inputs[1], node.optional(2)
    axis = node["axis"] % update.rank
    places = reshape(arange(size(update, axis)), -1, *[1] * (update.rank - axis - 1))
    if starts is not None:
        places = op.Mod(places + reshape(starts, -1, *[1] * (update.rank - 1)), size(g, axis))
    by_update = op.GatherElements(g, expand_like(places, update), axis=axis)
    return op.TensorScatter(g, zeros_like(update), starts, **node.attributes), by_update


@rule("Trilu", "ReverseSequence")
def self_adjoint(node: Node, g: Value) -> Value:
    return getattr(op, node.kind)(g, *node.operands[1:], **node.attributes)


@rule("OneHot")
def one_hot(node: Node, g: Value) -> Gradients:
    indices, depth, _ = node.inputs
    hot = op.OneHot(indices, depth, np.array([0, 1], g.dtype), axis=node["axis"])
    off, on = (reshape(total(g * share), 1) for share in (1 - hot, hot))
    return None, None, op.Concat(off, on, axis=0)


@rule("Range")
def progression(node: Node, g: Value) -> Gradients:
    return g, None, g * cast(flat_positions(g), g.dtype)
