"""Pools, local and global, and MaxUnpool."""

from __future__ import annotations

import math
from functools import reduce

import numpy as np

from onnxcustom.autodiff.registry import NoGradient, lowering, rule
from onnxcustom.autodiff.rules.arithmetic import nonzero
from onnxcustom.autodiff.rules.convolution import spread
from onnxcustom.autodiff.rules.shapes import flat_positions, scatter_sum
from onnxcustom.autodiff.rules.windows import (
    Axis,
    Window,
    along,
    from_reach,
    is_dilated,
    is_same,
    numbers,
    smaller,
    to_reach,
    window_of,
)
from onnxcustom.graph import Node, Value, constant, op
from onnxcustom.graph.builder import apply
from onnxcustom.graph.tensors import assume, cast, expand_like, mask, reshape, sizes, total, vector
from onnxcustom.graph.types import Symbol

_GAPS = "the runtime and ONNX differ on auto_pad for windows with gaps; give pads"
_SHORT = 8
"""Pixels. Up to this length, a window that overhangs the image wastes little memory."""


def _window(node: Node) -> Window:
    kernel = node["kernel_shape"]
    has_gaps = is_dilated(node) or any(k < step for k, step in zip(kernel, node["strides"] or ()))
    if is_same(node) and has_gaps:
        raise NoGradient(_GAPS)
    return window_of(node, sizes(node.input)[2:], sizes(node.output)[2:], kernel)


def _is_tiling(node: Node) -> bool:
    """Whether each window begins where the last one ends."""
    return not is_dilated(node) and tuple(node["strides"] or ()) == tuple(node["kernel_shape"])


def _repeated(y: Value, node: Node) -> Value:
    """Each result of a tiling pool, over its whole tile. Expand would take many times as long."""
    scales = np.array([1, 1, *node["kernel_shape"]], np.float32)
    return op.Resize(
        y, None, scales, coordinate_transformation_mode="asymmetric", nearest_mode="floor"
    )


def _may_overhang(axis: Axis) -> bool:
    """Tell whether a window is long, and could be longer than the image."""
    assert isinstance(axis.span, int)
    return axis.span > _SHORT and not (isinstance(axis.length, int) and axis.span <= axis.length)


def _handed_back(g: Value, node: Node) -> Value:
    """For each element of the input, the sum of `g` over the windows that hold it."""
    x, window = node.input, list(_window(node))
    if _is_tiling(node) and not any(map(_may_overhang, window)):
        return assume(from_reach(_repeated(g, node), window), x.shape)
    for i, axis in enumerate(window):
        if _may_overhang(axis) and axis.stride > _SHORT:
            g, window[i] = _looked_up(g, 2 + i, axis), Axis(axis.length, axis.length, 1, 1, 1, 0, 0)
        elif _may_overhang(axis):
            window[i] = axis.clipped()
    kernel = [axis.kernel for axis in window]
    if numbers([*kernel, *(axis.stride for axis in window)]) == [1, 1] * len(window):
        return assume(from_reach(g, window), x.shape)
    if known := numbers(kernel):
        box = constant(np.ones((1, 1, *known), g.dtype))
    else:
        ones = op.Expand(np.ones((), g.dtype), vector(1, 1, *kernel))
        box = assume(ones, (1, 1, *(Symbol.fresh() for _ in kernel)))
    planes = spread(reshape(g, -1, 1, *sizes(g)[2:]), box, window, 1)
    return assume(reshape(planes, *sizes(x)), x.shape)


def _looked_up(g: Value, position: int, axis: Axis) -> Value:
    """Hand `g` back along one axis, where each pixel looks up the few stops that may hold it."""
    assert isinstance(axis.span, int)
    count = smaller(math.ceil(axis.span / axis.stride), axis.stops)
    places = along(0, 2, axis.length) + axis.before
    stops = op.Min(places / axis.stride, axis.stops - 1) - along(1, 2, count)
    offsets = places - stops * axis.stride
    holds = (stops >= 0) & (offsets < axis.span) & op.Equal(op.Mod(offsets, axis.dilation), 0)
    weights = reshape(mask(holds, g), axis.length, count, *[1] * (g.rank - position - 1))
    return total(op.Gather(g, op.Max(stops, 0), axis=position) * weights, [position + 1])


@rule("AveragePool")
def average_pool(node: Node, g: Value) -> Value:
    # The divisor varies along the border. Pooling ones shows which one the runtime takes.
    ones = op.Expand(np.ones((), g.dtype), vector(1, 1, *sizes(node.input)[2:]))
    window = _window(node)
    counts = (axis.taps_inside(i, len(window)) for i, axis in enumerate(window))
    inside = cast(reduce(op.Mul, counts), g.dtype)
    (means,) = apply(node.operator, [ones], node.attributes)
    return _handed_back(g * (means / nonzero(inside)), node)


@rule("LpPool")
def lp_pool(node: Node, g: Value) -> Value:
    p = node["p"]
    return _signed_power(node.input, p - 1) * _handed_back(
        g / nonzero(node.output) ** (p - 1), node
    )


def _signed_power(x: Value, exponent: int) -> Value:
    return x if exponent == 1 else op.Sign(x) * abs(x) ** exponent


def _needs_indices(node: Node) -> bool:
    """The runtime is much slower when asked where the maxima are; on tiles, a comparison tells."""
    is_padded = any(node["pads"] or ()) or node["ceil_mode"] or is_same(node)
    if is_padded or not _is_tiling(node) or node.input.dtype != np.float32:
        return True
    return any(map(_may_overhang, _window(node)))


def _with_indices(node: Node) -> tuple[Value, ...]:
    return apply(node.operator, node.operands, {**node.attributes, "storage_order": 0}, 2)


@rule("MaxPool")
def max_pool(node: Node, g: Value, _: None = None) -> Value:
    x = node.input
    if is_same(node) and is_dilated(node):
        raise NoGradient(_GAPS)
    if len(node.outputs) == 2:
        indices = _with_indices(node)[1] if node["storage_order"] else node.outputs[1]
        # A window with nothing but -inf has no winner, and its index means nothing.
        found = node.output > np.finfo(x.dtype).min
        return scatter_sum(x, indices * cast(found, np.int64), g * mask(found, g))
    window, kernel = _window(node), node["kernel_shape"]
    winners = mask(op.Equal(to_reach(x, window), _repeated(node.output, node)), g)
    ties = op.AveragePool(winners, kernel_shape=kernel, strides=kernel) * math.prod(kernel)
    return assume(from_reach(winners * _repeated(g / op.Max(ties, 1), node), window), x.shape)


@lowering("MaxPool")
def max_pool_with_indices(node: Node) -> Value | None:
    return _with_indices(node)[0] if len(node.outputs) == 1 and _needs_indices(node) else None


@rule("MaxUnpool")
def max_unpool(node: Node, g: Value) -> Value:
    x, indices = node.inputs[:2]
    # Overlapping windows may share a winner. Then only the last element to be written counts.
    order = flat_positions(x)
    blank = op.ConstantOfShape(reshape(op.Size(g), 1), value=np.zeros(1, np.int64))
    last = op.ScatterElements(blank, reshape(indices, -1), reshape(order, -1), reduction="max")
    is_kept = op.Equal(op.Gather(last, indices), order)
    return assume(op.Gather(reshape(g, -1), indices) * mask(is_kept, g), x.shape)


@rule("GlobalAveragePool")
def global_average_pool(node: Node, g: Value) -> Value:
    area = vector(math.prod(sizes(node.input)[2:]))
    return expand_like(g / cast(area, g.dtype), node.input)


@lowering("GlobalMaxPool")
def global_max_pool(node: Node) -> Value:
    return op.ReduceMax(node.input, list(range(2, node.input.rank)))


@rule("GlobalLpPool")
def global_lp_pool(node: Node, g: Value) -> Value:
    return g * _signed_power(node.input / nonzero(node.output), node["p"] - 1)
