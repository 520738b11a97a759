"""How long a sequence may be, going by the model's tables of positions."""

from __future__ import annotations

from collections.abc import Iterable

from onnxcustom.analysis.rows.indexing import is_move
from onnxcustom.graph.builder import Value, nodes_of
from onnxcustom.graph.types import Symbol


def longest_rows(outputs: Iterable[Value], length: Symbol) -> int | None:
    """The most that a length can be before a table is too short for it; None if none is seen."""
    limits = []
    for node in nodes_of(outputs):
        if node.kind not in ("Gather", "Slice") or not (table := node.input.type.shape):
            continue
        if node.kind == "Slice":
            cuts = zip(table, node.output.type.shape or ())
            limits += [n for n, cut in cuts if isinstance(cut, Symbol) and cut.is_cap_of(length)]
        elif isinstance(count := table[node["axis"]], int):
            first = _first_position(node.inputs[1], length)
            limits += [] if first is None else [count - first]
    return min((limit for limit in limits if isinstance(limit, int)), default=None)


def _first_position(indices: Value, length: Symbol) -> int | None:
    """Where indices start, if they count along the length. RoBERTa's start at 2."""
    offset = 0
    while (node := indices.node) is not None:
        if node.kind in ("CumSum", "Range"):
            counts = length in (indices.type.shape or ())
            return offset + (node.kind == "CumSum") if counts else None
        if node.kind == "Add":
            offset += int(sum(x.number or 0 for x in node.inputs))
        elif not is_move(node) and node.kind not in ("Max", "Mul", "Sub"):
            return None
        indices = next((x for x in node.inputs if x.const is None), node.input)
    return None
