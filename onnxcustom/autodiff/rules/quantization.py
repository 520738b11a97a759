"""Quantization, by the straight-through rule: rounding has slope 1, and saturation slope 0."""

from __future__ import annotations

import re

from onnxcustom.autodiff.broadcasting import unbroadcast
from onnxcustom.autodiff.registry import Gradients, NoGradient, lowering, rule
from onnxcustom.autodiff.sweep import backward
from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.tensors import assume, cast, mask, reshape


def _spread(node: Node, setting: Value) -> Value:
    """A scale or a zero point, in a shape that broadcasts to the node's input."""
    x, axis, block = node.input, node["axis"], node["block_size"]
    if block:
        blocks = op.Range(0, op.Gather(op.Shape(x), axis), 1) / block
        return assume(op.Gather(setting, blocks, axis=axis), x.type.shape)
    if setting.shape in ((), (1,)):
        return reshape(setting)
    return reshape(setting, -1, *[1] * (-axis - 1 if axis < 0 else x.rank - axis - 1))


def _zero_point(node: Node, like: Value) -> Value | int:
    given = node.optional(2)
    return 0 if given is None else _spread(node, cast(given, like.dtype))


def _limits(codes: Value) -> tuple[int, int]:
    if (kind := re.fullmatch(r"(u?)int(\d+)", codes.dtype.name)) is None:
        raise NoGradient(f"only integers are passed straight through, not {codes.dtype}")
    count = 1 << int(kind[2])
    return (0, count - 1) if kind[1] else (-count // 2, count // 2 - 1)


@rule("QuantizeLinear")
def quantize(node: Node, g: Value) -> Gradients:
    x, scale = node.inputs[:2]
    low, high = _limits(node.output)
    step = _spread(node, cast(scale, x.dtype))
    steps = x / step
    code = op.Round(steps) + _zero_point(node, x)
    by_x = cast(g, x.dtype) * mask((code >= low) & (code <= high), x) / step
    return by_x, *backward([(step, unbroadcast(-by_x * steps, step))], [scale])


@lowering("DequantizeLinear")
def dequantize(node: Node) -> Value:
    scale = node.inputs[1]
    codes = cast(node.input, scale.dtype)
    return cast((codes - _zero_point(node, scale)) * _spread(node, scale), node.output.dtype)
