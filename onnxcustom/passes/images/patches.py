"""A convolution as one product of its filters with the image's patches, which Gather cuts out."""

from __future__ import annotations

import numpy as np

from onnxcustom.graph import op
from onnxcustom.graph.builder import Node, Value, apply
from onnxcustom.graph.custom_gradient import stop_gradient, with_gradient
from onnxcustom.graph.tensors import (
    arange,
    reshape,
    reshape_like,
    size,
    swap_axes,
    transpose,
    vector,
)
from onnxcustom.passes.images.layout import (
    BATCH_FIRST,
    PIXELS_FIRST,
    Current,
    Order,
    Strips,
    arranged,
    dimensions,
    layer_pass,
    order_of,
    restored,
)
from onnxcustom.passes.images.windows import (
    COPY,
    Window,
    added_up,
    gathered,
    trained_window,
    with_zeros,
)

_FEW_CHANNELS = 8
"""Below this, the channels of a pixel are too short a run to copy."""
_WIDENING = 4
"""From this many filters for each channel, a copy of the input costs less than adding a bias."""
_MAX_GROWTH, _SMALL = 9, 1 << 23
"""Patches may be so many times the size of the larger image, or else have so many elements."""


@layer_pass
def with_patch_products(node: Node, current: Current, batch: int) -> Value | None:
    """Make a product of each trained convolution that has no groups."""
    if (window := trained_window(node)) is None or node["group"] != 1:
        return None
    x, w = map(current, node.inputs[:2])
    filters, channels = dimensions(w)[:2]
    if window.is_pointwise:
        order, bias = order_of(x) or BATCH_FIRST, node.optional(2)
        rows, w = reshape(arranged(x, order), -1, channels), reshape(w, filters, -1)
        if bias is not None and filters >= _WIDENING * channels:
            return restored(_widened(rows, w, current(bias)), order, node.output)
        return result(op.Gemm(rows, w, transB=1), order, node, current)
    images = max(window.pixels * channels, window.stops * filters)
    depth = channels if window.is_strided or _is_thin(channels) else max(channels, filters)
    if window.taps * window.stops * depth > max(_MAX_GROWTH * images, _SMALL / batch):
        return None
    if _is_thin(channels):
        return result(_on_few_channels(x, w, window, node), PIXELS_FIRST, node, current)
    return result(_on_many_channels(x, w, window), PIXELS_FIRST, node, current)


def cost(window: Window, batch: int, channels: int, filters: int) -> float:
    """Of a layer with a stride of 1 and both its gradients, in multiplications."""
    matrix, copied = channels * filters, channels if _is_thin(channels) else channels + filters
    rows = batch * window.stops
    return window.taps * (rows * (3 * matrix + 2 * COPY * copied) + 3 * COPY * matrix)


def result(y: Value, order: Order, node: Node, current: Current) -> Value:
    """The output of a Conv, from its elements in this order and without the bias."""
    if (bias := node.optional(2)) is not None:
        strips = Strips(node.output)
        y = strips.of(y) + strips.repeated(current(bias))
    return restored(y, order, node.output)


def _is_thin(channels: int) -> bool:
    return channels < _FEW_CHANNELS


def _widened(rows: Value, w: Value, bias: Value) -> Value:
    """A 1 x 1 layer with its bias as the weights of a channel of ones, which spares two passes."""
    channels = dimensions(w)[1]

    def backward(g: Value, _: Value, w: Value, __: Value, longer: Value) -> list[Value]:
        by_w, by_bias = op.Split.many(2, op.Gemm(longer, g, transA=1), [channels, 1])
        return [g @ w, swap_axes(by_w), reshape(by_bias, -1)]

    ones = op.ConstantOfShape(vector(size(rows, 0), 1), value=np.ones(1, np.float32))
    longer = op.Concat(rows, ones, axis=1)
    y = op.Gemm(longer, op.Concat(w, reshape(bias, -1, 1), axis=1), transB=1)
    return with_gradient(y, backward, rows, w, bias, longer)


def _on_few_channels(x: Value, w: Value, window: Window, node: Node) -> Value:
    """The patches are cut from one channel at a time: first across, and then as whole rows."""
    filters, channels = dimensions(w)[:2]
    down, across = window.slides
    after = [max(slide.overhang, 0) for slide in window.slides]
    image = op.Pad(arranged(x, (1, 2, 3, 0)), [0, down.before, across.before, 0, 0, *after, 0])
    lines = op.Gather(image, across.places() + across.before, axis=2)
    lines = reshape(lines, channels, (down.before + down.length + after[0]) * across.kernel, -1)
    rows = (down.places()[:, None] + down.before) * across.kernel + np.arange(across.kernel)[
        :, None
    ]
    seen = reshape(op.Gather(lines, rows, axis=1), channels * window.taps, -1)
    matrix = reshape(w, filters, -1)
    # A product is slow to transpose its first factor, so the smaller of two matrices is turned.
    is_deep = channels * window.taps > filters
    y = swap_axes(matrix @ seen) if is_deep else op.Gemm(seen, matrix, transA=1, transB=1)

    def backward(g: Value, plain: Value, _: Value, seen: Value) -> tuple[Value, Value]:
        return reshape_like(g, plain), swap_axes(seen @ g)

    # The image seldom needs a gradient. It has it from a plain layer, which itself is never run.
    (plain,) = apply(node.operator, [x, stop_gradient(w)], node.attributes, [node.output.type])
    return with_gradient(y, backward, arranged(plain, PIXELS_FIRST), matrix, seen)


def _on_many_channels(x: Value, w: Value, window: Window) -> Value:
    filters, channels = dimensions(w)[:2]

    def by_tap(w: Value) -> Value:
        return reshape(swap_axes(reshape(w, -1, window.taps)), window.taps, filters, channels)

    def from_patches_of_g(g: Value, x: Value, w: Value) -> tuple[Value, Value]:
        """Both products share these patches, so that those of `x` need not be kept."""
        seen = _patches(reshape(g, window.stops, -1), window.back().table()[::-1], filters)
        by_x = seen @ reshape(by_tap(w), -1, channels)
        by_w = reshape(op.Gemm(seen, reshape(x, -1, channels), transA=1), window.taps, -1)
        return reshape_like(by_x, x), reshape_like(swap_axes(by_w), w)

    def from_patches_of_x(g: Value, x: Value, w: Value, seen: Value) -> tuple[Value, Value]:
        parts = reshape(with_zeros(reshape(g, window.stops, -1)), -1, filters) @ by_tap(w)
        places = np.pad(window.table(), [(0, 0), (0, 1)], constant_values=window.pixels)
        by_x = added_up(reshape(parts, places.size, -1), places, window.pixels, window.stops)
        by_w = reshape(op.Gemm(g, seen, transA=1), filters, window.taps, channels)
        return reshape_like(by_x, x), reshape_like(swap_axes(by_w), w)

    x = reshape(arranged(x, PIXELS_FIRST), window.pixels, -1)
    seen = _patches(x, window.table(), channels)
    matrix = reshape(transpose(reshape(w, filters, channels, -1), [0, 2, 1]), filters, -1)
    y = op.Gemm(seen, matrix, transB=1)
    if window.is_strided:
        return with_gradient(y, from_patches_of_x, x, w, seen)
    return with_gradient(y, from_patches_of_g, x, w)


def _patches(image: Value, table: np.ndarray, channels: int) -> Value:
    """A matrix with a row for each stop in each image, which holds the channels at each tap."""
    if len(table) == 1:
        return reshape(gathered(image, table), -1, channels)
    batch = size(reshape(image, size(image, 0), -1, channels), 1)
    image = with_zeros(image) if table.max() == image.shape[0] else image
    places = op.Mul(table.T[:, None, :].copy(), batch) + reshape(arange(batch), -1, 1)
    return reshape(op.Gather(reshape(image, -1, channels), places), -1, len(table) * channels)
