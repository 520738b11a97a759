"""What each quantized operator means, in floats between DequantizeLinear and QuantizeLinear.

A traced graph keeps the operators themselves, so that predictions come from the kernels that the
deployed file runs on. Their meaning gives them their types, their gradients and their weights.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

import numpy as np

from onnxcustom.frontend.lowerings import Attributes, Inputs, padded
from onnxcustom.frontend.lowerings.packed import MATRICES, block_table
from onnxcustom.frontend.lowerings.transformer import LAYERS
from onnxcustom.frontend.lowerings.upgrades import upgraded
from onnxcustom.graph import op
from onnxcustom.graph.builder import (
    Existing,
    Node,
    UnknownShapeError,
    Value,
    apply,
    constant,
    nodes_of,
)
from onnxcustom.graph.rewriting import rewrite
from onnxcustom.graph.schemas import MICROSOFT, Operator
from onnxcustom.graph.tensors import cast, reshape, swap_axes, transpose
from onnxcustom.graph.traits import INTEGER_PRODUCTS

PACKED = ("GatherBlockQuantized", *MATRICES)
Meaning = Callable[[Inputs, Attributes], Value]


def _real(codes: Value, scale: Value, zero: Value | None = None, axis: int = -1) -> Value:
    return op.DequantizeLinear(codes, scale, zero, axis=axis)


def _coded(y: Value, scale: Value, zero: Value | None, like: Value) -> Value:
    return op.QuantizeLinear(y, scale, constant(0, like.dtype) if zero is None else zero)


def _bias(codes: Value | None, a_scale: Value, b_scale: Value, alpha: float = 1) -> Value | None:
    """An int32 bias counts in the units of the product that it is added to."""
    if codes is None:
        return None
    if a_scale.const is None or b_scale.const is None:
        return _real(codes, a_scale * b_scale * alpha)
    return _real(codes, constant(a_scale.const * b_scale.const * alpha, np.float32))


def _channels_first(function: Callable[[Value], Value], x: Value, attributes: Attributes) -> Value:
    if not attributes.get("channels_last"):
        return function(x)
    y = function(transpose(x, [0, x.rank - 1, *range(1, x.rank - 1)]))
    return transpose(y, [0, *range(2, y.rank), 1])


def _plain(attributes: Attributes) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if key != "channels_last"}


def _elementwise(op_type: str, inputs: Inputs, attributes: Attributes) -> Value:
    """An operator of one tensor, which comes with its scale and its zero point."""
    x, scale, zero, y_scale, y_zero = padded(inputs, 5)
    function = partial(getattr(op, op_type), **_plain(attributes))
    return _coded(_channels_first(function, _real(x, scale, zero), attributes), y_scale, y_zero, x)


def _binary(op_type: str, inputs: Inputs, attributes: Attributes) -> Value:
    inputs = padded(inputs, 8)
    y = getattr(op, op_type)(_real(*inputs[:3]), _real(*inputs[3:6]))
    return _coded(y, inputs[6], inputs[7], inputs[0])


def _softmax(inputs: Inputs, attributes: Attributes) -> Value:
    x, scale, zero, y_scale, y_zero = padded(inputs, 5)
    axis = {"axis": attributes.get("axis", -1)}
    (y,) = upgraded("Softmax", attributes["opset"], [_real(x, scale, zero)], axis, 1, "")
    return _coded(y, y_scale, y_zero, x)


def _concat(inputs: Inputs, attributes: Attributes) -> Value:
    parts = [_real(*inputs[i : i + 3]) for i in range(2, len(inputs), 3)]
    return _coded(op.Concat(*parts, axis=attributes["axis"]), inputs[0], inputs[1], inputs[2])


def _where(inputs: Inputs, attributes: Attributes) -> Value:
    y = op.Where(inputs[0], _real(*inputs[1:4]), _real(*inputs[4:7]))
    return _coded(y, inputs[7], inputs[8], inputs[1])


def _conv(inputs: Inputs, attributes: Attributes) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, y_scale, y_zero, bias = padded(inputs, 9)
    w, bias = _real(w, w_scale, w_zero, axis=0), _bias(bias, x_scale, w_scale)
    y = _channels_first(
        lambda x: op.Conv(x, w, bias, **_plain(attributes)), _real(x, x_scale, x_zero), attributes
    )
    return _coded(y, y_scale, y_zero, x)


def _gemm(inputs: Inputs, attributes: Attributes) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, bias, y_scale, y_zero = padded(inputs, 9)
    y = op.Gemm(
        _real(a, a_scale, a_zero),
        _real(b, b_scale, b_zero, axis=0 if attributes.get("transB") else 1),
        _bias(bias, a_scale, b_scale, attributes.get("alpha", 1)),
        **attributes,
    )
    return y if y_scale is None else _coded(y, y_scale, y_zero, a)


def _packed(op_type: str, inputs: Inputs, attributes: Attributes) -> Value:
    y, bias = inputs[0] @ swap_axes(MATRICES[op_type](inputs, attributes)), padded(inputs, 6)[5]
    return y if bias is None else y + bias


def _gather(inputs: Inputs, attributes: Attributes) -> Value:
    table = block_table(inputs, attributes)
    return op.Gather(table, inputs[1], axis=attributes.get("gather_axis", 0))


def integer_product(op_type: str, inputs: Inputs, attributes: Attributes) -> Value:
    """What a MatMulInteger or a ConvInteger gives, as the output of a float MatMul or Conv."""

    def centred(codes: Value, zero: Value | None, trailing: int) -> Value:
        if zero is None:
            return cast(codes, np.float32)
        if zero.rank == 1:
            zero = reshape(zero, -1, *[1] * trailing) if zero.shape != (1,) else reshape(zero)
        return cast(codes, np.float32) - cast(zero, np.float32)

    a, b, a_zero, b_zero = padded(inputs, 4)
    a, b = centred(a, a_zero, 1), centred(b, b_zero, b.rank - 1 if op_type == "Conv" else 0)
    y: Value = getattr(op, op_type)(a, b, **attributes)
    return y


def _counted(op_type: str, inputs: Inputs, attributes: Attributes) -> Value:
    return cast(integer_product(op_type, inputs, attributes), np.int32)


MEANINGS: dict[tuple[str, str], Meaning] = {
    **{("", name): partial(_counted, name.removesuffix("Integer")) for name in INTEGER_PRODUCTS},
    **{(MICROSOFT, f"QLinear{name}"): partial(_binary, name) for name in ("Add", "Mul")},
    **{
        (MICROSOFT, f"QLinear{name}"): partial(_elementwise, name)
        for name in ("AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid")
    },
    **{(MICROSOFT, name): partial(_packed, name) for name in MATRICES},
    ("", "QLinearConv"): _conv,
    ("", "QLinearMatMul"): partial(_binary, "MatMul"),
    (MICROSOFT, "GatherBlockQuantized"): _gather,
    (MICROSOFT, "QGemm"): _gemm,
    (MICROSOFT, "QLinearConcat"): _concat,
    (MICROSOFT, "QLinearConv"): _conv,
    (MICROSOFT, "QLinearSoftmax"): _softmax,
    (MICROSOFT, "QLinearWhere"): _where,
}


def in_floats(node: Node) -> Value | None:
    """The output of a quantized operator from standard ones; None for any other node."""
    if (meaning := MEANINGS.get((node.operator.domain, node.op_type))) is None:
        return None
    older = Existing()
    return _named(meaning(node.operands, node.attributes), older, node.name)


def with_floats(outputs: Iterable[Value], *, packed: bool = True) -> list[Value]:
    """The outputs, with each quantized operator replaced by its meaning, where that is known.

    Without `packed`, those that take and give floats stay, and their scales with them.
    """

    def restated(node: Node) -> Value | None:
        try:
            return in_floats(node) if packed or node.op_type not in PACKED else None
        except UnknownShapeError:
            return None

    return rewrite(rewrite(outputs, _scaled_product), restated)


def _named(y: Value, older: Existing, name: str) -> Value:
    for node in nodes_of([y], stop=older):
        node.name = name
    return y


def _scaled_product(node: Node) -> Value | None:
    """``Cast(MatMulInteger(a, b)) * (a_scale * b_scale)``, as a product of real numbers."""
    if node.kind != "Mul":
        return None
    for counts, units in (node.inputs, node.inputs[::-1]):
        converted, scales = counts.made_by("Cast"), units.made_by("Mul")
        product = converted and converted.input.made_by(*INTEGER_PRODUCTS)
        if product is None or scales is None:
            continue
        a, b, a_zero, b_zero = padded(product.operands, 4)
        a_scale, b_scale = scales.inputs
        if a_scale.const is not None and b_scale.const is None:
            a_scale, b_scale = b_scale, a_scale
        is_conv, shape = product.kind == "ConvInteger", b_scale.type.shape
        is_per_column = not is_conv and shape is not None and len(shape) == 1
        if a_scale.type.shape not in ((), (1,)) or not (shape in ((), (1,)) or is_per_column):
            continue
        older = Existing()
        plain = getattr(op, product.kind.removesuffix("Integer"))
        y = plain(_real(a, a_scale, a_zero), _real(b, b_scale, b_zero), **product.attributes)
        return _named(y, older, product.name)
    return None


def _typed(key: tuple[str, str], inputs: Inputs, attributes: Attributes) -> Sequence[Value]:
    """One of the runtime's own operators, which ``onnx`` cannot type, typed by its meaning."""
    known = MEANINGS[key](inputs, attributes).type
    return apply(Operator(key[1], key[0], 1), inputs, attributes, [known])


def _integer_to_float(inputs: Inputs, attributes: Attributes) -> list[Value]:
    a, b, a_scale, b_scale, a_zero, b_zero, bias = padded(inputs, 7)
    y = cast(op.MatMulInteger(a, b, a_zero, b_zero), a_scale.dtype) * (a_scale * b_scale)
    return [y if bias is None else y + bias]


def _dynamic_matmul(inputs: Inputs, attributes: Attributes) -> list[Value]:
    x, b, b_scale, b_zero, bias = padded(inputs, 5)
    a, a_scale, a_zero = op.DynamicQuantizeLinear.many(3, x)
    return _integer_to_float([a, b, a_scale, b_scale, a_zero, b_zero, bias], attributes)


def _attention(inputs: Inputs, attributes: Attributes) -> list[Value] | None:
    """QAttention is an integer projection, and then attention in floats."""
    x, w, bias, scale, w_scale, mask, zero, w_zero, past = padded(inputs, 9)
    (projected,) = _integer_to_float([x, w, scale, w_scale, zero, w_zero, bias], {})
    return LAYERS["Attention"]([projected, None, None, mask, past], attributes)


def _standard(op_type: str, inputs: Inputs, attributes: Attributes) -> list[Value]:
    return [getattr(op, op_type)(*inputs, **attributes)]


LOWERINGS: dict[tuple[str, str], Callable[[Inputs, Attributes], Sequence[Value] | None]] = {
    **{key: partial(_typed, key) for key in MEANINGS if key[0]},
    # The runtime fuses these two again, into the same kernels.
    (MICROSOFT, "DynamicQuantizeMatMul"): _dynamic_matmul,
    (MICROSOFT, "MatMulIntegerToFloat"): _integer_to_float,
    (MICROSOFT, "QAttention"): _attention,
    (MICROSOFT, "DequantizeLinear"): partial(_standard, "DequantizeLinear"),
    (MICROSOFT, "QuantizeLinear"): partial(_standard, "QuantizeLinear"),
}
