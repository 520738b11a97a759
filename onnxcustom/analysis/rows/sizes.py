"""Following the number of rows through shape arithmetic."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxcustom.analysis.rows.facts import FREE, Fact, Facts, Meeting, Sizes, counts_rows
from onnxcustom.graph.builder import Node, Value
from onnxcustom.graph.folding import MAX_CONTENT, content_of
from onnxcustom.graph.traits import BROADCASTING, MOVES
from onnxcustom.graph.types import Dim, Symbol, Type, product, quotient

Elements = tuple[Dim | None, ...]
_KEEP_A_COUNT = ("Abs", "Cast", "Ceil", "Floor", "Round")


def elements(value: Value | None, facts: Facts) -> Elements | None:
    """The elements of a small tensor of sizes. One that is free but not known is a symbol."""
    if value is None:
        return None
    fact = facts[value]
    if isinstance(fact, Sizes):
        return fact.elements
    if fact is not FREE or (count := _count(value)) is None:
        return None
    if value.const is not None and value.dtype.kind in "fiub":
        return tuple(int(e) if float(e).is_integer() else Symbol.fresh() for e in value.const.flat)
    if not value.type.content and (joined := value.made_by("Concat")) and value.rank == 1:
        parts = [elements(part, facts) for part in joined.inputs]
        if None not in parts:
            return tuple(e for part in parts for e in part or ())
    return tuple(Symbol.fresh() if e is None else e for e in value.type.content or [None] * count)


def integers(value: Value | None, facts: Facts) -> list[int] | None:
    """The elements of a small tensor, if all are known."""
    found: Any = elements(value, facts)
    return list(found) if found is not None and all(isinstance(e, int) for e in found) else None


def measured(node: Node, facts: Facts) -> Fact | None:
    """The fact about a Shape or a Size, which may be harmless though rows meet in its input."""
    x = node.input
    dims: Sequence[Any] = facts.shape(x)
    if isinstance(facts[x], Meeting):
        dims = [dim if facts.is_understood(dim) else None for dim in dims]
    if node.kind == "Size":
        return _fact([None if None in dims else product(dims)])
    return _fact(dims[node["start"] or 0 : node["end"]])


def computed(node: Node, facts: Facts) -> Fact | None:
    """The fact about a node that computes sizes from sizes; None if it does anything else."""
    found: list[Any] = [elements(x, facts) for x in node.inputs]
    if len(node.outputs) > 1 or None in found:
        return None
    if _count(node.output) is None:
        return None
    if node.kind in MOVES or node.kind == "Concat":
        whole, known = np.dtype(np.int64), iter(found)
        types = [None if x is None else Type(whole, x.shape, next(known)) for x in node.operands]
        moved = content_of(node.kind, types, node.attributes, Type(whole, node.output.shape))
        return None if moved is None else _fact(moved)
    if node.kind == "ReduceProd" and _count(node.output) == 1 and None not in found[0]:
        return _fact([product(found[0])])
    if node.kind not in (*BROADCASTING, *_KEEP_A_COUNT):
        return None
    arrays = [np.array(e, object).reshape(x.shape) for e, x in zip(found, node.inputs)]  # type: ignore[arg-type]
    columns = zip(*(array.flat for array in np.broadcast_arrays(*arrays)))
    known_already = node.output.type.content or [None] * MAX_CONTENT
    return _fact([_element(node, column, e) for column, e in zip(columns, known_already)])


def _count(value: Value) -> int | None:
    count = None if value.type.shape is None else product(value.shape)
    is_fixed = isinstance(count, int) and all(isinstance(dim, int) for dim in value.shape)
    return count if is_fixed and count <= MAX_CONTENT else None  # type: ignore[operator,return-value]


def _fact(found: Sequence[Dim | None]) -> Fact:
    return Sizes(tuple(found)) if any(map(counts_rows, found)) else FREE


def _element(node: Node, operands: Sequence[Any], inferred: Dim | None) -> Dim | None:
    """One element of the result of an elementwise node."""
    if isinstance(inferred, int):
        return inferred
    if not any(map(counts_rows, operands)):
        return Symbol.fresh() if inferred is None else inferred
    if node.kind == "Where" and isinstance(operands[0], int):
        return operands[1] if operands[0] else operands[2]
    if None in operands:
        return None
    count, *others = sorted(operands, key=counts_rows, reverse=True)
    dtype = node.output.dtype
    match node.kind, others:
        case kind, [] if kind in _KEEP_A_COUNT and dtype.itemsize >= 4:
            return count
        case ("Add", [0]) | ("Max", [0 | 1]):
            return count
        case "Mul", [int(factor)] if factor > 0:
            return count * factor
        case "Mul", [Symbol() as factor] if dtype.kind == "i":
            return count * factor
        case "Div", [other] if isinstance(other, Symbol) or other > 0:
            return quotient(*operands)
        case "Equal", [other] if other == count or (isinstance(other, int) and other < 1):
            return int(other == count)
    return None
