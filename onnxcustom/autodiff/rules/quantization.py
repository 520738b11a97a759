"""Quantization, by the straight-through rule: rounding has slope 1, and saturation slope 0."""

from __future__ import annotations

import re
from typing import Any

from onnxcustom.autodiff.broadcasting import unbroadcast
from onnxcustom.autodiff.registry import RULES, Gradients, NoGradient, lowering, rule
from onnxcustom.autodiff.rules.arithmetic import nonzero
from onnxcustom.autodiff.rules.convolution import conv
from onnxcustom.autodiff.rules.products import matmul
from onnxcustom.autodiff.sweep import backward
from onnxcustom.frontend.lowerings.packed import MATRICES
from onnxcustom.frontend.lowerings.quantized import MEANINGS, in_floats, integer_product
from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.schemas import MICROSOFT
from onnxcustom.graph.tensors import assume, cast, mask, reshape, reshape_like, total
from onnxcustom.graph.traits import INTEGER_PRODUCTS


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


@rule("DynamicQuantizeLinear")
def dynamic_quantize(node: Node, by_codes: Value | None, g: Value, zero_point: None) -> Value:
    if by_codes is not None:  # the scale is then a constant: dequantizing multiplies it back in
        return by_codes / node.outputs[1]
    # The scale alone is the range of the input, widened to hold 0, over 255.
    top, bottom = (
        mask(op.Equal(x, op.ReduceMax(x)) & (x > 0), g) for x in (node.input, -node.input)
    )
    return g / 255 * (top / nonzero(total(top)) - bottom / nonzero(total(bottom)))


# The next two rules leave the forward pass on its compressed kernel.


@rule(*INTEGER_PRODUCTS)
def product_of_codes(node: Node, g: Value) -> Gradients:
    plain = node.kind.removesuffix("Integer")
    product = integer_product(plain, node.operands, node.attributes).node
    assert product is not None
    gradients: Any = (conv if plain == "Conv" else matmul)(product, g)
    return tuple(gradients[:2])


@rule(*MATRICES, domain=MICROSOFT)
def packed_matmul(node: Node, g: Value) -> Gradients:
    x, rows = node.input, op.Flatten(g, axis=-1)
    w = MATRICES[node.op_type](node.operands, node.attributes)
    by_w = op.Gemm(rows, op.Flatten(x, axis=-1), transA=1)
    by_scales, by_zeros = (
        backward([(w, by_w)], [v])[0] if v is not None and v.const is None else None
        for v in (node.optional(2), node.optional(3))
    )
    return reshape_like(op.Gemm(rows, w), x), None, by_scales, by_zeros, None, g


for domain, op_type in MEANINGS.keys() - RULES.keys():
    lowering(op_type, domain=domain)(in_floats)
