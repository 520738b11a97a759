"""Conv, ConvTranspose and Col2Im.

A convolution is bilinear in an image and its filters. `collect`, `spread` and `correlate` are
its three faces: each gives one of the result, the image and the filters from the other two.
"""

from __future__ import annotations

import math

from onnxcustom.autodiff.registry import Gradients, NoGradient, rule
from onnxcustom.autodiff.rules.windows import (
    Axis,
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
    Size,
    assume,
    ranked,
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


def _operands(node: Node, g: Value) -> tuple[Value, Value, Value]:
    x, w = node.inputs[:2]
    g = ranked(g, x.rank)  # inference gives up on a kernel of symbolic size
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
    return reshape(_mirrored(swap_axes(taps, 1, 2), 3), groups * channels, -1, *kernel)


def _mirrored(x: Value, axis: int) -> Value:
    return op.Slice(x, [-1], [-(2**62)], [axis], [-1])


def correlate(image: Value, response: Value, like: Value, window: Window, groups: int) -> Value:
    """The filters that add up the image's patches, weighted by the response to each."""
    # One wide product: a narrow one for each tap gains nothing from a second thread, and a Conv
    # takes twice as long. With the batch last, Gather copies long runs however few channels a
    # group has.
    image, response = (transpose(x, [*range(1, x.rank), 0]) for x in (image, response))
    filters, channels, *kernel = sizes(like)
    if not _is_cheaper_by_rows(like, window, groups):
        seen = patches(image, window, 1)
        return reshape_like(_products(response, seen, groups, channels * math.prod(kernel)), like)
    # Moving the image up is moving the response down: a 3 x 3 kernel takes 3 + 3 copies, not 9.
    rows, *others = window
    seen = patches(image, [Axis(rows.length, rows.length, 1, 1, 1, 0, 0), *others], 1)
    margins = rows.span - 1 - rows.before, rows.span - 1 - rows.after
    back = Axis(rows.stops, rows.length, rows.kernel, 1, rows.dilation, *margins)
    found = _products(patches(response, [back], 1), seen, groups, channels * math.prod(kernel[1:]))
    by_row = reshape(found, filters, rows.kernel, channels, -1)
    return reshape_like(swap_axes(_mirrored(by_row, 1), 1, 2), like)


def _is_cheaper_by_rows(w: Value, window: Window, groups: int) -> bool:
    """Whether the first axis's taps are best taken from the response instead of the image."""
    rows, known = window[0], numbers([*sizes(w), window[0].before, window[0].after])
    if known is None or rows.stride > 1:
        return False
    filters, channels, height, *widths, before, after = known
    keeps_height = before + after >= (height - 1) * rows.dilation - 2  # so products hardly grow
    return keeps_height and height > 1 and filters < groups * channels * math.prod(widths)


def _products(left: Value, right: Value, groups: int, count: Size) -> Value:
    """In each group, every row of `left` times each of the `count` rows of `right`."""
    if groups == 1:
        right = reshape(right, count, -1)
        return op.Gemm(reshape(left, -1, size(right, 1)), right, transB=1)
    right = reshape(right, groups, count, -1)
    return reshape(left, groups, -1, size(right, 2)) @ swap_axes(right)
