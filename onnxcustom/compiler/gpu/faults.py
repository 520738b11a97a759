"""Ways round the kernels that WebGPU has, but gets wrong or fails in."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

import numpy as np

from onnxcustom.autodiff.rules.windows import is_same, window_of
from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.builder import apply
from onnxcustom.graph.padding import pad
from onnxcustom.graph.rewriting import node_pass
from onnxcustom.graph.tensors import Size, arange, assume, cast, reshape, size, sizes, total, vector

_BUFFERS = 8
"""The tensors that one shader may read and write, on every adapter."""


@node_pass()
def without_faulty_kernels(node: Node) -> Sequence[Value] | None:
    way = _WAYS_ROUND.get(node.kind)
    if way is None or node.input.type.shape is None or (found := way(node)) is None:
        return None
    results = [found] if isinstance(found, Value) else found
    return [assume(y, old.type.shape) for y, old in zip(results, node.outputs)]


def _split(node: Node) -> Sequence[Value] | None:
    """The kernel writes all parts in one shader, and fails if they are too many."""
    x, axis, count = node.input, node["axis"], len(node.outputs)
    if count < _BUFFERS:
        return None
    if (given := node.optional(1)) is None:
        lengths: list[Size] = [(vector(size(x, axis)) + (count - 1)) / count] * count
    elif given.const is not None:
        lengths = given.const.tolist()
    else:
        lengths = [op.Gather(given, [i]) for i in range(count)]
    edges = [vector(edge) for edge in accumulate(lengths, initial=0)]
    return [op.Slice(x, start, end, [axis]) for start, end in pairwise(edges)]


def _where(node: Node) -> Value | None:
    """The kernel fails to broadcast a choice between truths."""
    condition, a, b = node.inputs
    return (condition & a) | (~condition & b) if a.type.dtype == bool else None


def _empty_product(node: Node) -> Value | None:
    """The kernel crashes on a sum of no terms."""
    a, b = node.inputs
    if a.shape[-1] != 0 or a.rank < 2 or len(b.type.shape or ()) < 2:
        return None
    return total(a, [-1], keepdims=True) * total(b, [-2], keepdims=True)


def _scalar_bias(node: Node) -> Value | None:
    """Give Gemm's bias an axis. Without one, the kernel aborts the process on a long sum."""
    if (bias := node.optional(2)) is None or bias.type.shape != ():
        return None
    return node.rebuilt(*node.inputs[:2], reshape(bias, 1))[0]


def _backward_slice(node: Node) -> Value | None:
    """Cut off what follows the start of a negative step. The kernel starts at the axis's end."""
    x, steps = node.input, node.optional(4)
    if steps is None:
        return None
    first = node.inputs[1].const
    if steps.const is not None and np.all((steps.const > 0) | (first == -1)):
        return None
    starts, ends, steps = (cast(index, np.int64) for index in (*node.inputs[1:3], steps))
    given = node.optional(3)
    axes = arange(size(starts, 0)) if given is None else cast(given, np.int64)
    lengths, is_backward = op.Gather(op.Shape(x), axes), steps < 0
    starts, ends = (index + lengths * cast(index < 0, np.int64) for index in (starts, ends))
    starts = op.Max(op.Min(starts, lengths), 0)
    kept = op.Slice(x, lengths * 0, op.Where(is_backward, starts + 1, lengths), axes)
    ends = op.Where(ends < 0, -1 - lengths, ends)  # still before the first element
    return op.Slice(kept, starts, ends, axes, steps)


def _convolution(node: Node) -> Value | None:
    if node.inputs[1].type.shape is None:
        return None
    if node["group"] != 1:
        return _with_groups_in_fours(node)
    padded = _with_padding_apart(node)
    widened = _with_inputs_in_fours(padded)
    return padded.output if widened is None and padded is not node else widened


def _with_padding_apart(node: Node) -> Node:
    """Move padding that is only at the end into a Pad.

    The kernel overlooks it when it takes a filter of one pixel, or of the image's size, for a
    matrix product. Automatic padding comes to that only with a filter of length 2.
    """
    x, w, *bias = node.inputs
    if is_same(node) and all(isinstance(n, int) and n != 2 for n in w.shape[2:]):
        return node
    lengths, strides = sizes(x)[2:], node["strides"] or [1] * (x.rank - 2)
    stops = [(vector(length) + (stride - 1)) / stride for length, stride in zip(lengths, strides)]
    window = window_of(node, lengths, stops, sizes(w)[2:])
    before, after = [axis.before for axis in window], [axis.after for axis in window]
    if not is_same(node) and (any(before) or not any(after)):
        return node
    x = pad(x, vector(*before, *after), list(range(2, x.rank)))
    (y,) = node.rebuilt(x, w, *bias, auto_pad=None, pads=None)
    assert y.node is not None
    return y.node


def _with_inputs_in_fours(node: Node) -> Value | None:
    """With 6, 9, 15... input channels the kernel gives wrong numbers. So zeros are added."""
    x, w, *bias = node.inputs
    channels = size(w, 1)
    if isinstance(channels, int) and (channels == 3 or channels % 3 or channels % 4 == 0):
        return None
    x, w = (pad(tensor, vector(0, _to_fours(channels)), [1]) for tensor in (x, w))
    return node.rebuilt(x, w, *bias)[0]


def _with_groups_in_fours(node: Node) -> Value | None:
    """The kernel computes up to four outputs at once, even from two groups."""
    w, groups = node.inputs[1], node["group"]
    filters, *rest = sizes(w)
    width = filters // groups if isinstance(filters, int) else filters / groups
    if isinstance(width, int) and (width < 4 or width % 4 == 0):
        return None
    spare = _to_fours(width)
    wider = pad(reshape(w, groups, width, -1), vector(0, spare), [1])
    return _without_spare_outputs(node, reshape(wider, -1, *rest), width, spare)


def _transposed_convolution(node: Node) -> Value | None:
    """Groups of several inputs and one output come out wrong. So each output is made twice."""
    w, groups = node.inputs[1], node["group"]
    if groups == 1 or w.type.shape is None or w.shape[0] == groups:
        return None
    if isinstance(width := size(w, 1), int) and width != 1:
        return None
    return _without_spare_outputs(node, op.Concat(w, w, axis=1), width, width)


def _to_fours(count: Size) -> Size:
    return -count % 4 if isinstance(count, int) else op.Mod(-count, 4)


def _without_spare_outputs(node: Node, w: Value, width: Size, spare: Size) -> Value:
    """A convolution's result, from filters that have `spare` outputs after each group's own."""
    x, _, *bias = node.inputs
    (wide,) = apply(node.operator, [x, w], node.attributes, 1, node.name)
    channels = arange(node["group"] * width)
    y = op.Gather(wide, channels + channels / width * spare, axis=1)
    return y + reshape(bias[0], -1, *[1] * (x.rank - 2)) if bias else y


_WAYS_ROUND: dict[str, Callable[[Node], Value | Sequence[Value] | None]] = {
    "Conv": _convolution,
    "ConvTranspose": _transposed_convolution,
    "Gemm": _scalar_bias,
    "MatMul": _empty_product,
    "Slice": _backward_slice,
    "Split": _split,
    "Where": _where,
}
