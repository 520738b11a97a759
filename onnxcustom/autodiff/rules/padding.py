"""Padding, cropping, and moving pixels between space and channels."""

from __future__ import annotations

from onnxcustom.autodiff.registry import Gradients, rule
from onnxcustom.autodiff.rules.shapes import flat_positions, scatter_sum
from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.padding import pad
from onnxcustom.graph.tensors import (
    assume,
    reshape,
    reshape_like,
    size,
    sizes,
    total,
    transpose,
    zeros_like,
)


@rule("Pad")
def padding(node: Node, g: Value) -> Gradients:
    x, pads, fill, axes = node.input, node.inputs[1], node.optional(2), node.optional(3)
    if node["mode"] != "constant":
        return scatter_sum(x, pad(flat_positions(x), pads, axes, mode=node["mode"]), g)
    by_x = assume(pad(g, -pads, axes), x.type.shape)
    if fill is None:
        return by_x
    return by_x, None, reshape_like(total(g * pad(zeros_like(x), pads, axes, 1)), fill)


@rule("CenterCropPad")
def center_crop_pad(node: Node, g: Value) -> Value:
    x = node.input
    return assume(op.CenterCropPad(g, op.Shape(x)), x.type.shape)


@rule("SpaceToDepth")
def space_to_depth(node: Node, g: Value) -> Value:
    return assume(op.DepthToSpace(g, **node.attributes), node.input.type.shape)


@rule("DepthToSpace")
def depth_to_space(node: Node, g: Value) -> Value:
    x, block = node.input, node["blocksize"]
    height, width = sizes(x)[2:]
    blocks = reshape(g, size(x, 0), -1, height, block, width, block)
    channels = [3, 5, 1] if node["mode"] == "DCR" else [1, 3, 5]
    return reshape_like(transpose(blocks, [0, *channels, 2, 4]), x)
