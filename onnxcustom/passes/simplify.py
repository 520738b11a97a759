"""Passes that make a finished graph cheaper and leave its results as they were."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from onnxcustom.graph import op
from onnxcustom.graph.builder import Node, Value, apply, nodes_of
from onnxcustom.graph.rewriting import rebuild, rewrite
from onnxcustom.graph.tensors import assume, unwrapped
from onnxcustom.graph.traits import PRIMITIVES, RESHAPES, may_be_random

_SMALL = 8
"""Elements. Larger constants are not compared."""
_VIEWS = RESHAPES - {"Identity"}
_SHORTENED = PRIMITIVES | {
    *_VIEWS, "Expand", "Cast", "Mul", "Add", "Div", "QuantizeLinear", "Clip", "Neg", "ReduceSum",
    "Transpose",
}  # fmt: skip


def simplify(outputs: Iterable[Value]) -> list[Value]:
    """Drop the nodes that do nothing, and compute each repeated one once."""
    return _merge_repeats(rewrite(outputs, _shortcut))


def _shortcut(node: Node) -> Value | None:
    if node.kind not in _SHORTENED or not node.inputs or node.outputs[0].type.shape is None:
        return None
    x, y = node.inputs[0], node.outputs[0]
    if node.kind in PRIMITIVES and (moved := _before_expanding(node)) is not None:
        return moved
    same = [v for v in node.inputs if v.type.shape == y.type.shape]
    match node.kind:
        case kind if kind in _VIEWS:
            return _reshaped_once(node)
        case "Expand" if x in same:
            return x
        case "Cast" if x.type.dtype == y.type.dtype:
            return x
        case "Mul" | "Add" if same:
            neutral = 1 if node.kind == "Mul" else 0
            if any(v.number == neutral for v in node.inputs if v is not same[0]):
                return same[0]
        case "Div" if x in same and node.inputs[1].number == 1:
            return x
        case "QuantizeLinear":
            return _stored_codes(node)
        case "Clip" if x.const is not None and x.const.dtype.kind in "iu" and x.const.size:
            low, high = (v if v is None else v.number for v in map(node.optional, (1, 2)))
            if None not in (low, high) and low <= x.const.min() <= x.const.max() <= high:
                return x
        case "Neg" if inner := x.made_by("Neg"):
            return inner.input
        case "ReduceSum" if inner := x.made_by("Neg"):
            return -apply(
                node.operator, [inner.input, node.optional(1)], node.attributes, [y.type]
            )[0]
        case "Transpose" if (inner := x.made_by("Transpose")) and node["perm"] and inner["perm"]:
            perm = [inner["perm"][axis] for axis in node["perm"]]
            return inner.input if perm == sorted(perm) else op.Transpose(inner.input, perm=perm)
    return None


def _reshaped_once(node: Node) -> Value | None:
    """Shorten a chain of reshapes. One whose shape is computed stays: it may check it, or wait."""
    x, y = node.input, node.output
    while x.type.shape != y.shape and (inner := x.made_by(*RESHAPES)) and _is_plain(inner):
        x = inner.input
    if x.type.shape == y.shape and (x is node.input or _is_plain(node)):
        return x
    shape = node.inputs[1].const if node.kind == "Reshape" else None
    if shape is None or not shape.all() or x is unwrapped(node.input):  # a 0 copies a size
        return None
    return node.twin((x, *node.operands[1:]))[0]


def _is_plain(node: Node) -> bool:
    return all(x.const is not None for x in node.inputs[1:])


def _stored_codes(node: Node) -> Value | None:
    """Return the codes behind a float copy that is not trained, since it rounds back to them."""
    inner = node.input.made_by("DequantizeLinear")
    is_undone = inner and inner.operands[1:] == node.operands[1:] and inner["axis"] == node["axis"]
    if inner and is_undone and inner.input.const is not None and len(node.inputs) == 3:
        return inner.input
    return None


def _before_expanding(node: Node) -> Value | None:
    """An elementwise node on what its inputs were expanded from, since it broadcasts anyway."""
    expansions: dict[Value, Node] = {}
    for x in node.inputs:
        if x.node is not None and x.node.kind in ("Expand", "Identity"):
            expansions |= {x: inner} if (inner := unwrapped(x).made_by("Expand")) else {}
    if (
        not expansions
        or node.kind in ("Identity", "PRelu")
        or any(x.type.shape is None for x in node.inputs)
    ):
        return None
    (y,) = node.with_operands(lambda x: expansions[x].input if x in expansions else x)
    if y.type.shape != node.output.shape:
        for expansion in expansions.values():
            y = op.Expand(y, expansion.inputs[1])
    return assume(y, node.output.shape)


def _merge_repeats(outputs: Sequence[Value]) -> list[Value]:
    """Common subexpressions. Bodies are left alone: their values belong to another scope."""
    new: dict[Value, Value] = {}
    seen: dict[Hashable, Any] = {}
    current: Any = new.get
    for node in nodes_of(outputs):
        for value in node.operands:
            if value is not None and value.const is not None and value not in new:
                is_small = value.const.size <= _SMALL
                new[value] = seen.setdefault(_key(value.const), value) if is_small else value
        if node.bodies or may_be_random(node.kind):
            results = rebuild(node, new)
        else:
            operands = tuple(map(current, node.operands, node.operands))
            key = _operation(node), operands
            if not (results := seen.get(key, ())):
                is_changed = operands != node.operands
                results = seen[key] = node.twin(operands) if is_changed else node.outputs
        if results is not node.outputs:
            new.update(zip(node.outputs, results))
    return [new.get(value, value) for value in outputs]


def _operation(node: Node) -> Hashable:
    """All that decides a node's results, but for its operands."""
    if node.kind == "Identity":
        return node.operator, node.output.type.shape
    if not node.attributes:
        return node.operator, len(node.outputs)
    attributes = [(name, _key(v)) for name, v in sorted(node.attributes.items())]
    return node.operator, len(node.outputs), *attributes


def _key(attribute: Any) -> Hashable:
    if isinstance(attribute, np.ndarray):
        return attribute.dtype, attribute.shape, repr(attribute.tolist())
    return tuple(attribute) if isinstance(attribute, list | tuple) else attribute
