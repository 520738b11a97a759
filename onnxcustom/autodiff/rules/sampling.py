"""Operators that read an image at computed places, restated as gathers and arithmetic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce

import numpy as np

from onnxcustom.autodiff.registry import lowering, rule
from onnxcustom.autodiff.rules.windows import along, window_of
from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.tensors import (
    Size,
    assume,
    cast,
    mask,
    reshape,
    size,
    sizes,
    swap_axes,
    total,
    transpose,
    vector,
    wide,
)

Taps = list[tuple[Value, Value]]
"""Along one axis, the pixels that a sample mixes, each with its weight."""


def _in_full_precision(restate: Callable[[Node], Value]) -> Callable[[Node], Value]:
    """A lowering that works in float32 at least, since half floats cannot number the pixels."""

    def restate_widened(node: Node) -> Value:
        operands = tuple(None if x is None else wide(x) for x in node.operands)
        return cast(restate(replace(node, operands=operands)), node.output.dtype)

    return restate_widened


def _float(n: Size, like: Value) -> Value:
    return cast(vector(n), like.dtype)


def _cubic(distance: Value, *, is_near: bool) -> Value:
    """Keys' kernel, with a = -3/4."""
    if is_near:
        return (1.25 * distance - 2.25) * distance * distance + 1
    return ((3.75 - 0.75 * distance) * distance - 6) * distance + 3


def _taps(place: Value, length: Size, mode: str, padding: str, corners: bool = False) -> Taps:
    low = op.Round(place) if mode == "nearest" else op.Floor(place)
    t = place - low
    if mode == "nearest":
        weights = {0: op.Expand(np.ones((), place.dtype), op.Shape(place))}
    elif mode == "linear":
        weights = {0: 1 - t, 1: t}
    else:
        distances = {-1: 1 + t, 0: t, 1: 1 - t, 2: 2 - t}
        weights = {step: _cubic(d, is_near=step in (0, 1)) for step, d in distances.items()}
    taps = []
    for step, weight in weights.items():
        pixel = cast(low, np.int64) + step
        if padding == "reflection":  # about the outer pixels' centres, or about their edges
            period = op.Max(vector(2 * (length - corners)), 1)
            pixel = op.Mod(pixel, period)
            pixel = op.Min(pixel, period - pixel - int(not corners))
        inside = _clamped(pixel, length)
        if padding == "zeros":
            weight = weight * mask(op.Equal(inside, pixel), weight)
        taps.append((inside, weight))
    return taps


def _clamped(pixel: Value, length: Size) -> Value:
    return op.Min(op.Max(pixel, 0), length - 1)


def _read(x: Value, image: Value, pixels: Sequence[Value]) -> Value:
    """All channels of `x`, on a last axis, at an image's number and a pixel on each axis."""
    row = image
    for pixel, length in zip(pixels, sizes(x)[2:]):
        row = row * length + pixel
    return op.Gather(reshape(transpose(x, [0, *range(2, x.rank), 1]), -1, size(x, 1)), row)


def _corners(x: Value, image: Value, taps: Sequence[Taps]) -> Iterator[Value]:
    """The weighted pixels that add up to the samples."""
    for corner in itertools.product(*taps):
        pixels, weights = zip(*corner)
        yield _read(x, image, pixels) * op.Unsqueeze(reduce(op.Mul, weights), [-1])


def _channels_first(y: Value) -> Value:
    return transpose(y, [0, y.rank - 1, *range(1, y.rank - 1)])


@lowering("GridSample")
@_in_full_precision
def grid_sample(node: Node) -> Value:
    x, grid = node.inputs
    corners, taps = bool(node["align_corners"]), []
    for i, length in enumerate(sizes(x)[2:]):
        relative = op.Gather(grid, x.rank - 3 - i, axis=-1) + 1
        if corners:
            place = relative / 2 * _float(length - 1, x)
        else:
            place = (relative * _float(length, x) - 1) / 2
        taps.append(_taps(place, length, node["mode"], node["padding_mode"], corners))
    image = along(0, x.rank - 1, size(x, 0))
    return _channels_first(reduce(op.Add, _corners(x, image, taps)))


@rule("AffineGrid")
def affine_grid(node: Node, g: Value) -> Value:
    theta, shape = node.inputs
    rank = g.rank - 2
    identity = np.eye(rank, rank + 1, dtype=g.dtype)[None]
    one_image = vector(1, op.Slice(shape, [1], [rank + 2]))
    places = reshape(op.AffineGrid(identity, one_image, **node.attributes), -1, rank)
    by_theta = swap_axes(reshape(g, size(g, 0), -1, rank)) @ op.Pad(places, [0, 0, 0, 1], 1)
    return assume(by_theta, theta.shape)


@lowering("DeformConv")
@_in_full_precision
def deform_conv(node: Node) -> Value:
    x, w, offset = node.inputs[:3]
    bias, modulation = node.optional(3), node.optional(4)
    filters, _, *kernel = sizes(w)
    stops, rank, shares = sizes(offset)[2:], x.rank - 2, node["offset_group"]
    # Each group of channels that shares its offsets is sampled as an image of its own.
    images = reshape(x, size(x, 0) * shares, -1, *sizes(x)[2:])
    offset = reshape(offset, -1, *kernel, rank, *stops)
    taps = []
    for i, axis in enumerate(window_of(node, sizes(x)[2:], stops, kernel)):
        regular = cast(axis.positions(i, rank) - axis.before, x.dtype)
        place = op.Gather(offset, i, axis=1 + rank) + regular
        taps.append(_taps(place, axis.length, "linear", "zeros"))
    image = along(0, 1 + 2 * rank, size(images, 0))
    seen = _channels_first(reduce(op.Add, _corners(images, image, taps)))
    if modulation is not None:
        seen *= reshape(modulation, -1, 1, *kernel, *stops)
    columns = reshape(seen, size(x, 0), node["group"], -1, math.prod(stops))
    y = reshape(reshape(w, node["group"], -1, size(columns, 2)) @ columns, -1, filters, *stops)
    return y if bias is None else y + reshape(bias, -1, *[1] * rank)


def _by_region(values: Value) -> Value:
    """Samples have five axes: the region, the row and column of a bin, and those within it."""
    return reshape(values, -1, 1, 1, 1, 1)


def _within_bins(i: int, counts: Value) -> tuple[Value, Value]:
    """The steps within bins of unequal counts: short ones repeat their last. And which are real."""
    steps = along(3 + i, 5, op.Max(reshape(op.ReduceMax(counts), 1), 1))
    return op.Min(steps, counts - 1), steps < counts


@lowering("RoiAlign")
@_in_full_precision
def roi_align(node: Node) -> Value:
    x, rois, image = node.inputs
    is_centred = node["coordinate_transformation_mode"] == "half_pixel"
    rois = rois * node["spatial_scale"] - 0.5 * is_centred
    taps, is_mean = [], node["mode"] == "avg"
    for i, bins in enumerate((node["output_height"], node["output_width"])):
        start, end = (_by_region(op.Gather(rois, j - i, axis=1)) for j in (1, 3))
        width = (end - start if is_centred else op.Max(end - start, 1)) / bins
        counts = vector(node["sampling_ratio"] or cast(op.Ceil(width), np.int64))
        steps, is_real = _within_bins(i, counts)
        divisor, length = cast(op.Max(counts, 1), x.dtype), size(x, 2 + i)
        offset = cast(along(1 + i, 5, bins), x.dtype) + (cast(steps, x.dtype) + 0.5) / divisor
        place = start + offset * width
        is_seen = (place >= -1) & (place <= _float(length, x)) & (counts > 0)
        share = mask(is_seen & is_real, x) / divisor if is_mean else mask(is_seen, x)
        place = op.Min(op.Max(place, 0), _float(length - 1, x))
        taps.append([(pixel, w * share) for pixel, w in _taps(place, length, "linear", "border")])
    corners = _corners(x, _by_region(image), taps)
    if is_mean:
        return _channels_first(total(reduce(op.Add, corners), [3, 4]))
    return _channels_first(op.ReduceMax(op.Max(*corners), [3, 4], keepdims=0))


@lowering("MaxRoiPool")
@_in_full_precision
def max_roi_pool(node: Node) -> Value:
    x, rois = node.inputs
    scaled = rois * node["spatial_scale"]
    edges = op.Sign(scaled) * op.Floor(abs(scaled) + 0.5)
    pixels, filled = [], []
    for i, bins in enumerate(node["pooled_shape"]):
        start, end = (_by_region(op.Gather(edges, j - i, axis=1)) for j in (2, 4))
        width, number = op.Max(end - start + 1, 1) / bins, cast(along(1 + i, 5, bins), x.dtype)
        length = size(x, 2 + i)
        low, high = (
            _clamped(cast(start + edge, np.int64), length + 1)
            for edge in (op.Floor(number * width), op.Ceil((number + 1) * width))
        )
        pixels.append(_clamped(low + _within_bins(i, high - low)[0], length))
        filled.append(high > low)
    image = _by_region(cast(op.Gather(rois, 0, axis=1), np.int64))
    seen = _read(x, image, pixels) * op.Unsqueeze(mask(op.And(*filled), x), [-1])
    return _channels_first(op.ReduceMax(seen, [3, 4], keepdims=0))
