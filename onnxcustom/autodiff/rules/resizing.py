"""Resize. It has too many modes to restate, so the runtime's own Resize shows what they do."""

from __future__ import annotations

import math

import numpy as np

from onnxcustom.autodiff.registry import NoGradient, rule
from onnxcustom.autodiff.rules.shapes import flat_positions, scatter_sum
from onnxcustom.autodiff.rules.windows import along
from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.tensors import assume, cast, mask, reshape, size, swap_axes, vector

# The coordinate transforms and roundings under which a whole scale repeats each pixel.
_REPEATING = {
    ("asymmetric", "floor"),
    *(
        (transform, rounding)
        for transform in ("half_pixel", "pytorch_half_pixel")
        for rounding in ("round_prefer_floor", "round_prefer_ceil")
    ),
}


@rule("Resize")
def resize(node: Node, g: Value) -> Value:
    x = node.input
    axes = [axis % x.rank for axis in node["axes"] or range(x.rank)]
    if node["mode"] == "nearest":
        if tile := _tile(node, axes):
            means = op.AveragePool(g, kernel_shape=tile, strides=tile)
            return assume(means * math.prod(tile), x.shape)
        return _by_positions(node, g)
    if node["keep_aspect_ratio_policy"] != "stretch":
        raise NoGradient("keep_aspect_ratio_policy needs mode 'nearest'; give the exact sizes")
    for i, axis in enumerate(axes):
        if _is_kept(node, i, axis):
            continue
        matrix = _matrix(node, i, axis)
        if axis == x.rank - 2:
            g = matrix @ g
        else:
            g = swap_axes(swap_axes(g, axis, -1) @ swap_axes(matrix), axis, -1)
    return assume(g, x.shape)


def _crops(node: Node) -> bool:
    return node["coordinate_transformation_mode"] == "tf_crop_and_resize"


def _scale(node: Node, i: int, axis: int) -> float | None:
    """The scale of the `i`-th resized axis, if it is known before the graph runs."""
    scales, sizes, length = node.optional(2), node.optional(3), node.input.shape[axis]
    if sizes is None:
        return None if scales is None or scales.const is None else float(scales.const[i])
    if sizes.type.content is None or node["keep_aspect_ratio_policy"] != "stretch":
        return None
    target = sizes.type.content[i]
    if isinstance(target, int) and isinstance(length, int):
        return target / length
    return 1 if target == length else None


def _is_kept(node: Node, i: int, axis: int) -> bool:
    return _scale(node, i, axis) == 1 and not _crops(node)


def _tile(node: Node, axes: list[int]) -> list[int] | None:
    """The block that each pixel of an image becomes, if the node only repeats pixels."""
    known = {axis: _scale(node, i, axis) or 0.0 for i, axis in enumerate(axes)}
    scales = [float(known.get(axis, 1)) for axis in range(node.input.rank)]
    repeats = (node["coordinate_transformation_mode"], node["nearest_mode"]) in _REPEATING
    is_image = 3 <= len(scales) <= 5 and scales[:2] == [1, 1]
    if repeats and is_image and all(scale >= 1 and scale.is_integer() for scale in scales):
        return [int(scale) for scale in scales[2:]]
    return None


def _by_positions(node: Node, g: Value) -> Value:
    """Resize the position of each element, to see where it goes."""
    positions = cast(flat_positions(node.input), np.int32)
    attributes = {**node.attributes, "extrapolation_value": -1.0}
    sources = op.Resize(positions, *node.operands[1:], **attributes)
    return scatter_sum(node.input, sources, g * mask(sources >= 0, g) if _crops(node) else g)


def _matrix(node: Node, i: int, axis: int) -> Value:
    """What the node does along one axis, as an (old, new) matrix: it resizes the identity."""
    x, y = node.input, node.output
    roi, scales, sizes = (node.optional(position) for position in (1, 2, 3))
    length = size(x, axis)
    identity = mask(op.Equal(along(1, 4, length), along(3, 4, length)), x)
    # Whatever the scales, the runtime only copies a tensor whose shape stays the same. So the
    # probe has a spare axis, which grows exactly when the node changes the shape.
    rows = 1 + op.ReduceMax(cast(~op.Equal(op.Shape(x), op.Shape(y)), np.int64))
    if sizes is not None:
        scales, sizes = None, vector(1, length, rows, op.Gather(sizes, [i]))
    else:
        spare = cast(vector(1, 1, rows), np.float32)
        scales = op.Concat(spare, op.Gather(scales, [i]), axis=0)
    if roi is not None and _crops(node):
        own = op.Gather(reshape(roi, 2, -1), [i], axis=1)
        roi = reshape(op.Concat([[0, 0, 0], [1, 1, 1]], own, axis=1), -1)
    attributes = {**node.attributes, "axes": None, "extrapolation_value": 0.0}
    probed = op.Resize(identity, roi if _crops(node) else None, scales, sizes, **attributes)
    return reshape(op.Gather(probed, 0, axis=2), length, -1)
