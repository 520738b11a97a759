"""Conv, ConvTranspose and Col2Im.

A convolution is bilinear in an image and its filters. `collect`, `spread` and `correlate` are
its three faces: each gives one of the result, the image and the filters from the other two.
"""

from __future__ import annotations

import itertools
import math

from onnxcustom.autodiff.registry import Gradients, NoGradient, rule
from onnxcustom.autodiff.rules.windows import (
    Window,
    from_reach,
    is_dilated,
    is_same,
    numbers,
    patches,
    to_reach,
    window_of,
)
from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.tensors import (
    assume,
    reshape,
    reshape_like,
    size,
    sizes,
    swap_axes,
    total,
    transpose,
    vector,
)

_FEW_FILTERS = 64
"""Up to here, ConvTranspose spends much of its time adding up patches, on one thread."""
_FEW_CHANNELS = 8
_FEW_TAPS = 27


def _operands(node: Node, g: Value) -> tuple[Value, Value, Value]:
    x, w = node.inputs[:2]
    if g.type.shape is None:  # inference gives up on a kernel of symbolic size
        g = assume(g, g.type.with_shape([None] * x.rank).shape)
    if g.rank != x.rank:
        raise NoGradient("ONNX does not allow an output_shape smaller than the input; give pads")
    return x, w, g


@rule("Conv")
def conv(node: Node, g: Value) -> Gradients:
    x, w, g = _operands(node, g)
    window, groups = window_of(node, sizes(x)[2:], sizes(g)[2:], sizes(w)[2:]), node["group"]
    by_x = assume(spread(g, w, window, groups), x.shape)
    return by_x, correlate(x, g, w, window, groups), total(g, [0, *range(2, g.rank)])


@rule("ConvTranspose")
def conv_transpose(node: Node, g: Value) -> Gradients:
    if is_same(node) and not node["output_shape"] and any(node["output_padding"] or ()):
        raise NoGradient("the runtime and ONNX differ on auto_pad with output_padding; give pads")
    x, w, g = _operands(node, g)
    window, groups = window_of(node, sizes(g)[2:], sizes(x)[2:], sizes(w)[2:]), node["group"]
    by_x = assume(collect(g, w, window, groups), x.shape)
    return by_x, correlate(g, x, w, window, groups), total(g, [0, *range(2, g.rank)])


@rule("Col2Im")
def col2im(node: Node, g: Value) -> Value:
    x, _, block = node.inputs
    if g.rank != 4 and is_dilated(node):
        raise NoGradient("the runtime computes it wrongly with dilations, except on 2-D images")
    kernel = [op.Gather(block, [i]) for i in range(g.rank - 2)]
    unplaced = window_of(node, sizes(g)[2:], [0] * len(kernel), kernel)
    stops = [vector(a.length + a.before + a.after - a.span) / a.stride + 1 for a in unplaced]
    return reshape_like(patches(g, window_of(node, sizes(g)[2:], stops, kernel), 2), x)


def _steps(window: Window) -> dict[str, list[int]]:
    return {"strides": [a.stride for a in window], "dilations": [a.dilation for a in window]}


def collect(image: Value, w: Value, window: Window, groups: int) -> Value:
    """The response of the filters at each stop."""
    pads = numbers([a.before for a in window] + [a.overhang for a in window])
    image = image if pads else to_reach(image, window)
    return op.Conv(image, w, group=groups, pads=pads, **_steps(window))


def spread(response: Value, w: Value, window: Window, groups: int) -> Value:
    """The image that adds up the filters at each stop, weighted by the response there."""
    margins = [a.span - 1 - a.before for a in window] + [a.span - 1 - a.overhang for a in window]
    has_few_filters = isinstance(w.shape[0], int) and w.shape[0] <= _FEW_FILTERS * groups
    if has_few_filters and all(a.stride == 1 for a in window) and (pads := numbers(margins)):
        return op.Conv(response, _turned(w, groups), group=groups, pads=pads, **_steps(window))
    if pads := numbers([a.before for a in window] + [a.overhang for a in window]):
        return op.ConvTranspose(response, w, group=groups, pads=pads, **_steps(window))
    return from_reach(op.ConvTranspose(response, w, group=groups, **_steps(window)), window)


def _turned(w: Value, groups: int) -> Value:
    """The filters mirrored, with the input and output channels of each group exchanged."""
    _, channels, *kernel = sizes(w)
    taps = reshape(w, groups, -1, channels, math.prod(kernel))
    mirrored = op.Slice(swap_axes(taps, 1, 2), [-1], [-(2**62)], [3], [-1])
    return reshape(mirrored, groups * channels, -1, *kernel)


def correlate(image: Value, response: Value, like: Value, window: Window, groups: int) -> Value:
    """The filters that add up the image's patches, weighted by the response to each."""
    known = numbers(sizes(like)[1:])
    if groups == 1 and known and known[0] >= _FEW_CHANNELS and math.prod(known[1:]) <= _FEW_TAPS:
        return reshape_like(_tap_by_tap(image, response, window, known), like)
    # With the batch last, Gather copies long runs however few channels a group has.
    filters, *per_filter = sizes(like)
    batch_last = [*range(1, image.rank), 0]
    seen = patches(transpose(image, batch_last), window, 1)
    response = transpose(response, batch_last)
    if groups == 1:
        left, right = reshape(response, filters, -1), reshape(seen, math.prod(per_filter), -1)
        return reshape_like(op.Gemm(left, right, transB=1), like)
    right = reshape(seen, groups, math.prod(per_filter), -1)
    return reshape_like(reshape(response, groups, -1, size(right, 2)) @ swap_axes(right), like)


def _tap_by_tap(image: Value, response: Value, window: Window, filter_shape: list[int]) -> Value:
    """One product for each tap, which never holds more than one shifted copy of the image."""
    channels, *kernel = filter_shape
    axes = list(range(1, image.rank - 1))
    covered = to_reach(transpose(image, [0, *range(2, image.rank), 1]), window, 1)
    response = reshape(swap_axes(response, 0, 1), size(response, 1), -1)
    products = []
    for tap in itertools.product(*map(range, kernel)):
        starts = [i * a.dilation for i, a in zip(tap, window)]
        ends = [start + a.reach - a.span + 1 for start, a in zip(starts, window)]
        shifted = op.Slice(covered, starts, vector(*ends), axes, [a.stride for a in window])
        products.append(op.Unsqueeze(op.Gemm(response, reshape(shifted, -1, channels)), [0]))
    return transpose(op.Concat(*products, axis=0), [1, 2, 0])
