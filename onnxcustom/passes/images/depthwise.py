"""Depthwise convolutions, on the kernel that the runtime keeps for its own layout in blocks.

The runtime only chooses that kernel for constant filters, but it reads them as it runs.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from onnxcustom.graph import op
from onnxcustom.graph.builder import Node, Value, apply, constant
from onnxcustom.graph.control import scan
from onnxcustom.graph.custom_gradient import with_gradient
from onnxcustom.graph.schemas import BLOCKED, Operator
from onnxcustom.graph.tensors import reshape, reshape_like, swap_axes
from onnxcustom.passes.images.layout import BATCH_FIRST, Current, arranged, dimensions, layer_pass
from onnxcustom.passes.images.patches import result
from onnxcustom.passes.images.windows import Slide, Window, trained_window


@layer_pass
def with_blocked_depthwise(
    node: Node, current: Current, block_size: Callable[[], int | None]
) -> Value | None:
    """Use that kernel for each trained depthwise layer.

    `block_size` asks the runtime, which only a model with such layers should wait for.
    """
    if (window := trained_window(node)) is None or not suits_blocks(node):
        return None
    if not (block := block_size()):
        return None
    x, w = map(current, node.inputs[:2])
    y = _depthwise(arranged(x, BATCH_FIRST), w, window, block)
    return result(y, BATCH_FIRST, node, current)


def suits_blocks(node: Node) -> bool:
    """Whether a Conv is trained and depthwise, in a shape that the kernels take."""
    window, channels = trained_window(node), node["group"]
    if window is None or channels % 4 or node.inputs[1].shape[:2] != (channels, 1):
        return False
    return all(max(slide.before, slide.overhang) < slide.span for slide in window.slides)


def _depthwise(x: Value, w: Value, window: Window, block: int) -> Value:
    channels = dimensions(w)[0]

    def backward(g: Value, x: Value, taps: Value, blocks: Value) -> tuple[Value, Value]:
        g = _to_blocks(g, block)
        by_taps = reshape_like(_correlated(blocks, g, window, block), taps)
        return _from_blocks(_spread(g, taps, window, block), channels), by_taps

    if missing := -channels % block:
        w = op.Concat(w, np.zeros((missing, *dimensions(w)[1:]), np.float32), axis=0)
    blocks = _to_blocks(x, block)
    taps = swap_axes(reshape(w, -1, block, window.taps))
    y = _from_blocks(_convolved(blocks, taps, window, block), channels)
    return with_gradient(y, backward, x, taps, blocks)


def _spread(g: Value, taps: Value, window: Window, block: int) -> Value:
    """The image's gradient: the mirrored filters, on `g` with zeros between the stops."""
    down, across = strides = [slide.stride for slide in window.slides]
    if window.is_strided:
        shape = (*g.shape[:2], window.down.stops * down, window.across.stops * across)
        is_stop = np.zeros(
            (window.down.stops * down, window.across.stops * across, block), np.float32
        )
        is_stop[::down, ::across] = 1
        repeated = _kernel("Upsample", [g], shape, scales=[1, 1, *strides])
        g = reshape_like(reshape(repeated, -1, is_stop.size) * is_stop.ravel(), repeated)
    dense = (replace(s, stops=s.stops * s.stride, stride=1) for s in window.slides)
    mirrored = op.Gather(taps, np.arange(window.taps)[::-1].copy(), axis=1)
    return _convolved(g, mirrored, Window(*dense).back(), block)


def _correlated(blocks: Value, g: Value, window: Window, block: int) -> Value:
    """The filters' gradient: each image, convolved with its own `g` as the filters."""
    exchanged = Window(*(
        Slide(s.length, s.kernel, s.stops, s.dilation, s.stride, s.before) for s in window.slides
    ))  # fmt: skip

    def add(sums: Value, image: Value, own: Value) -> list[Value]:
        return [sums + _convolved(op.Unsqueeze(image, [0]), own, exchanged, block)]

    shape = 1, dimensions(g)[-3], window.down.kernel, window.across.kernel
    return scan(add, [constant(np.zeros(shape, np.float32))], [blocks, g])[0]


def _convolved(blocks: Value, taps: Value, window: Window, block: int) -> Value:
    """`taps` has the axes (block, tap, channel in the block), whatever its shape says."""
    channels, slides = dimensions(blocks)[-3], window.slides
    extra = [max(-s.overhang, 0) // s.stride for s in slides]
    y = _kernel(
        "Conv",
        [blocks, reshape(taps, channels, 1, *(s.kernel for s in slides))],
        (*blocks.shape[:2], *(s.stops + more for s, more in zip(slides, extra))),
        group=channels,
        strides=[s.stride for s in slides],
        dilations=[s.dilation for s in slides],
        pads=[s.before for s in slides] + [max(s.overhang, 0) for s in slides],
    )
    if not any(extra):
        return y
    # The kernel takes no negative padding, so it has stopped more often than is wanted.
    stops = [s.stops for s in slides]
    cropped = op.Slice(reshape(y, -1, *dimensions(y)[-2:], block), [0, 0], stops, [1, 2])
    return reshape(cropped, -1, channels, *stops)


def _to_blocks(x: Value, block: int) -> Value:
    """The last block is filled up with zeros."""
    batch, height, width, _ = x.shape
    channels = -(-dimensions(x)[-1] // block) * block
    return _kernel("ReorderInput", [x], (batch, channels, height, width), channels_last=1)


def _from_blocks(blocks: Value, channels: int) -> Value:
    batch, _, height, width = blocks.shape
    shape = batch, height, width, channels
    return _kernel("ReorderOutput", [blocks], shape, channels_last=1, channels=channels)


def _kernel(op_type: str, operands: list[Value], shape: Any, **attributes: Any) -> Value:
    known = operands[0].type.with_shape(shape)
    return apply(Operator(op_type, BLOCKED, 1), operands, attributes, [known])[0]
