"""Layers that an exporter spelt out, put back together before they are differentiated.

One operator has a quicker kernel than its parts, and a shorter gradient than the sum of theirs.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from onnxcustom.graph import op
from onnxcustom.graph.builder import Node, Value
from onnxcustom.graph.rewriting import node_pass
from onnxcustom.graph.tensors import assume, reshape, reshape_like, size
from onnxcustom.graph.traits import COMMUTATIVE

# A pattern is (operator, *operands); or a number, for a constant; or a name, for any one value.
_CENTRED = ("Sub", "x", ("ReduceMean", "x", "axes"))
_LAYER_NORMS = [
    ("Add", ("Mul", ("Div", _CENTRED, ("Sqrt", ("Add", variance, "epsilon"))), "scale"), "bias")
    for square in (("Pow", _CENTRED, 2), ("Mul", _CENTRED, _CENTRED))
    for variance in [("ReduceMean", square, "axes again")]
]
_GELUS = [
    pattern
    for scaled in (("Div", "x", math.sqrt(2)), ("Mul", "x", math.sqrt(0.5)))
    for doubled in [("Add", ("Erf", scaled), 1)]
    for pattern in (
        ("Mul", ("Mul", "x", doubled), 0.5),
        ("Mul", ("Mul", "x", 0.5), doubled),
        ("Mul", "x", ("Mul", doubled, 0.5)),
    )
]


@node_pass()
def recognise_layers(node: Node) -> Value | None:
    """Put LayerNormalization, Gelu and Gemm wherever those were spelt out."""
    if node.kind not in ("Add", "Mul") or node.output.type.shape is None:
        return None
    for layer in (_layer_norm, _gelu, _dense):
        if (found := layer(node.output)) is not None:
            return assume(found, node.output.shape)
    return None


def _match(pattern: Any, value: Value, named: dict[str, Value]) -> dict[str, Value] | None:
    if isinstance(pattern, str):
        fits = value.type.shape is not None and named.get(pattern, value) is value
        return named | {pattern: value} if fits else None
    if not isinstance(pattern, tuple):
        number = value.number
        return named if number is not None and math.isclose(number, pattern, rel_tol=1e-6) else None
    op_type, *operands = pattern
    node = value.made_by(op_type)
    if node is None or len(node.inputs) != len(operands) or node["keepdims"] == 0:
        return None
    for inputs in (node.inputs, node.inputs[::-1])[: 2 if op_type in COMMUTATIVE else 1]:
        found: dict[str, Value] | None = named
        for operand, x in zip(operands, inputs):
            found = None if found is None else _match(operand, x, found)
        if found is not None:
            return found
    return None


def _first(patterns: Iterable[Any], value: Value) -> dict[str, Value] | None:
    return next(filter(None, (_match(pattern, value, {}) for pattern in patterns)), None)


def _layer_norm(y: Value) -> Value | None:
    if y.type.dtype != np.float32 or (named := _first(_LAYER_NORMS, y)) is None:
        return None
    x, scale, bias, epsilon = named["x"], named["scale"], named["bias"], named["epsilon"].number
    on_last_axis = all(named[k].number in (-1, x.rank - 1) for k in ("axes", "axes again"))
    fits = scale.shape == bias.shape == x.shape[-1:] and x.shape == y.shape
    if not (on_last_axis and fits) or epsilon is None:
        return None
    return op.LayerNormalization(x, scale, bias, epsilon=epsilon)


def _gelu(y: Value) -> Value | None:
    named = _first(_GELUS, y) if y.type.dtype == np.float32 else None
    return op.Gelu(named["x"]) if named and named["x"].shape == y.shape else None


def _dense(y: Value) -> Value | None:
    named = _first([("Add", ("MatMul", "x", "w"), "bias")], y) if y.type.is_float else None
    if named is None:
        return None
    x, w, bias = named["x"], named["w"], named["bias"]
    # With more than one symbolic size, undoing the reshape would need the shape of `y` itself.
    if w.rank != 2 or x.rank < 2 or sum(not isinstance(dim, int) for dim in y.shape) > 1:
        return None
    if bias.shape not in (w.shape[1:], (1, w.shape[1])):
        return None
    flipped = w.made_by("Transpose")
    flip = flipped is not None and flipped["perm"] != (0, 1)
    matrix = flipped.input if flipped and flip else w
    return reshape_like(op.Gemm(reshape(x, -1, size(w, 0)), matrix, bias, transB=int(flip)), y)
