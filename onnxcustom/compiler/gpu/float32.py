"""A step in float32, since WebGPU has no float64 and most GPUs are slow at it.

Schedules and Adam's correction are float64 formulas. What would lose its digits in float32 is
first put into a form that does not.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxcustom.data.rows import WEIGHT
from onnxcustom.graph import Function, Node, Value, constant, op
from onnxcustom.graph.builder import Body, apply, nodes_of, values_of, with_bodies
from onnxcustom.graph.rewriting import dependents, rewrite
from onnxcustom.graph.tensors import mask
from onnxcustom.graph.types import Symbol, Type, onnx_dtype

_FOLDED: dict[str, Callable[..., Any]] = {
    "Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": np.divide, "Cast": np.asarray,
}  # fmt: skip
_SERIES_BELOW = 0.1


def in_float32(function: Function) -> Function:
    """Replace float64 by float32 throughout a function, in its inputs and outputs too.

    It is left as it is if a float64 tensor meets an operator that may need that very type.
    """
    nodes = list(with_bodies(nodes_of(function.outputs.values())))
    if any(map(_needs_float64, nodes)):
        return function
    # The weights of rows are float64 whatever the model is.
    own = [x for name, x in function.inputs.items() if name != WEIGHT]
    weighted = dependents(function.outputs.values(), set(function.inputs.values()) - set(own))
    unweighted = (node for node in nodes if node.output not in weighted)
    if any(_is_float64(x) and x.type.shape != () for x in own) or any(
        map(_has_float64_rows, unweighted)
    ):
        warnings.warn(
            "The model or its data is float64, and a GPU trains it in float32. Make them float32 "
            "to say that this is enough (an MLP is float32 when X is), or use device='cpu'.",
            stacklevel=2,
        )
    outputs = rewrite(function.outputs.values(), _stabilize)
    inputs = {name: Value(_narrow_type(x.type)) for name, x in function.inputs.items()}
    known = dict(zip(function.inputs.values(), inputs.values()))
    known |= {x: _narrow_constant(x) for x in values_of(outputs) if x.const is not None}
    outputs = rewrite(outputs, _narrow_node, known, copy=True, retype=_narrow_type)
    return Function(inputs, dict(zip(function.outputs, outputs)))


def _is_float64(x: Value) -> bool:
    return x.type.dtype is not None and x.dtype == np.float64


def _needs_float64(node: Node) -> bool:
    values = (*node.inputs, *node.outputs)
    is_opaque = node.operator.domain or node.kind == "BitCast"
    is_opaque = is_opaque or any(x.type.dtype is None for x in values)
    return bool(is_opaque) and any(map(_is_float64, values))


def _has_float64_rows(node: Node) -> bool:
    shape = node.output.type.shape or ()
    return _is_float64(node.output) and any(isinstance(dim, Symbol) for dim in shape)


def _stabilize(node: Node) -> Value | None:
    """Restate a float64 node that would lose its digits in float32."""
    if not any(map(_is_float64, (*node.inputs, *node.outputs))):
        return None
    numbers = [x.const for x in node.inputs if x.const is not None and x.const.size == 1]
    if node.kind in _FOLDED and len(numbers) == len(node.inputs):
        with np.errstate(all="ignore"):
            return constant(np.asarray(_FOLDED[node.kind](*numbers)).astype(node.output.dtype))
    first = node.input.const if node.inputs and node.input.type.shape == () else None
    match node.kind:
        case "Pow" if first is not None and first >= 0 and _is_float64(node.inputs[1]):
            # Rounding a base such as 0.999 would change its distance from 1.
            x = node.inputs[1]
            return op.Exp(x * math.log(first)) if first else _power_of_zero(x)
        case "Sub" if first == 1 and (power := node.inputs[1].made_by("Exp")):
            z = power.input
            series = -z * (1 + z * (1 / 2 + z * (1 / 6 + z * (1 / 24))))
            return op.Where(abs(z) < _SERIES_BELOW, series, node.output)
        case "Floor" | "Ceil" if quotient := node.input.made_by("Div"):
            return apply(node.operator, [_snap_to_integer(quotient)])[0]
        case "Cast" if node.output.dtype.kind in "iu" and (quotient := node.input.made_by("Div")):
            return op.Cast(_snap_to_integer(quotient), to=node["to"])
        case "Cast" if (inner := node.input.made_by("Cast")) and node.input.dtype == np.int64:
            x = inner.input  # rounding towards zero, which int64 would take to the host
            return op.Where(x < 0, op.Ceil(x), op.Floor(x)) if _is_float64(x) else None
    return None


def _power_of_zero(x: Value) -> Value:
    return mask(op.Equal(x, 0), x) / mask(x >= 0, x)


def _snap_to_integer(quotient: Node) -> Value:
    """Make a whole quotient exact. On a GPU, 41 / 41 is 41 * (1 / 41), which may be below 1."""
    a, b = quotient.inputs
    whole = op.Floor(quotient.output + 0.5)
    return op.Where(op.Equal(whole * b, a), whole, quotient.output)


def _narrow_type(known: Type) -> Type:
    return replace(known, dtype=np.dtype("f")) if _is_float64(Value(known)) else known


def round_to_float32(array: np.ndarray) -> np.ndarray:
    """Round an array so that an epsilon does not underflow, nor a finite bound overflow."""
    limits = np.finfo(np.float32)
    bounded = np.sign(array) * np.clip(np.abs(array), limits.tiny, limits.max)
    return np.where(np.isfinite(array), bounded, array).astype(np.float32)


def _narrow_constant(x: Value) -> Value:
    return constant(round_to_float32(x.const)) if x.const is not None and _is_float64(x) else x


def _narrow_node(node: Node) -> Sequence[Value]:
    """Narrow the constants and attributes of a node whose computed inputs are float32 already."""

    def narrow(name: str, attribute: Any) -> Any:
        if isinstance(attribute, Body):
            return replace(attribute, results=tuple(map(_narrow_constant, attribute.results)))
        if isinstance(attribute, np.ndarray):
            return round_to_float32(attribute) if attribute.dtype == np.float64 else attribute
        names_type = name in ("to", "dtype", "output_dtype", "stash_type", "softmax_precision")
        return onnx_dtype("f") if names_type and attribute == onnx_dtype("d") else attribute

    operands = [None if x is None else _narrow_constant(x) for x in node.operands]
    attributes = {name: narrow(name, value) for name, value in node.attributes.items()}
    return node.rebuilt(*operands, **attributes)
