"""Operators that move elements about without changing them."""

from __future__ import annotations

import numpy as np

from onnxcustom.autodiff.registry import Gradients, rule
from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.padding import pad
from onnxcustom.graph.tensors import (
    Size,
    assume,
    cast,
    reshape,
    reshape_like,
    size,
    sizes,
    total,
    vector,
    zeros_like,
)


def reshape_exactly(x: Value, *shape: Size) -> Value:
    """`x` in a shape that is spelt out in full, so that it may be empty."""
    result = op.Reshape(x, vector(*shape), allowzero=1)
    return x if x.type.shape is not None and result.type.shape == x.shape else result


def add_at(base: Value, indices: Value, items: Value, axis: int = 0) -> Value:
    """`base`, with each item added at its index along an axis. Indices may repeat.

    ScatterND would need fewer indices, but it loses updates when it runs on two threads.
    """
    wide = np.float32 if base.dtype.itemsize < 4 else base.dtype  # the kernel adds no float16
    summed = op.ScatterElements(
        cast(base, wide), indices, cast(items, wide), axis=axis, reduction="add"
    )
    return cast(summed, base.dtype)


def scatter_sum(like: Value, positions: Value, g: Value) -> Value:
    """Zeros in the shape of `like`, with `g` added at flat `positions`, which may repeat."""
    zeros = reshape(zeros_like(like), -1)
    return reshape_like(add_at(zeros, reshape(positions, -1), reshape(g, -1)), like)


def flat_positions(x: Value) -> Value:
    """In the shape of `x`, the position of each of its elements."""
    return reshape_like(op.Range(0, op.Size(x), 1), x)


@rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def reshaping(node: Node, g: Value) -> Value:
    return reshape_like(g, node.input)


@rule("Transpose")
def transpose(node: Node, g: Value) -> Value:
    perm = node["perm"]
    return op.Transpose(g, perm=perm and np.argsort(perm).tolist())


@rule("Concat")
def concat(node: Node, g: Value) -> Gradients:
    axis = node["axis"]
    lengths = vector(*(size(x, axis) for x in node.inputs))
    parts = op.Split.many(len(node.inputs), g, lengths, axis=axis)
    return [assume(part, x.type.shape) for part, x in zip(parts, node.inputs)]


@rule("Split")
def split(node: Node, *gs: Value | None) -> Value:
    parts = [zeros_like(y) if g is None else g for y, g in zip(node.outputs, gs)]
    return assume(op.Concat(*parts, axis=node["axis"]), node.input.type.shape)


@rule("Slice")
def slicing(node: Node, g: Value) -> Value:
    x, starts, axes, steps = node.input, node.inputs[1], node.optional(3), node.optional(4)
    if steps is not None and (steps.const is None or (steps.const != 1).any()):
        return scatter_sum(x, op.Slice(flat_positions(x), *node.operands[1:]), g)
    starts = cast(starts, np.int64)
    axes = op.Range(0, op.Size(starts), 1) if axes is None else cast(axes, np.int64)
    whole, part = op.Gather(op.Shape(x), axes), op.Gather(op.Shape(g), axes)
    before = op.Min(op.Max(op.Where(starts < 0, starts + whole, starts), 0), whole)
    pads = op.Concat(before, whole - part - before, axis=0)
    return assume(pad(g, pads, axes), x.type.shape)


@rule("Tile")
def tile(node: Node, g: Value) -> Value:
    x, repeats = node.inputs
    counts = [op.Gather(repeats, [axis]) for axis in range(x.rank)]
    pairs = [length for pair in zip(counts, sizes(x)) for length in pair]
    return assume(total(reshape(g, *pairs), range(0, 2 * x.rank, 2)), x.shape)
