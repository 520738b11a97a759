"""Lookups in which each row picks from itself, as in ``x[arange(len(x)), last]``.

Exporters write them as a Gather from all the rows flattened, or as a GatherND by coordinates.
"""

from __future__ import annotations

from dataclasses import replace

from onnxcustom.analysis.rows.facts import FREE, Along, Fact, Facts, Positions, counts_rows
from onnxcustom.analysis.rows.sizes import elements
from onnxcustom.graph.builder import Node, Value
from onnxcustom.graph.traits import VIEWS
from onnxcustom.graph.types import Dim


def is_move(node: Node) -> bool:
    is_wide = node.kind == "Cast" and node.output.dtype in ("int32", "int64")
    return is_wide or node.kind in VIEWS


def span(x: Value, facts: Facts) -> Dim | None:
    """A size that every element of an integer tensor is below, if none is negative."""
    while x.const is None and x.node is not None and is_move(x.node):
        x = x.node.input
    if x.const is not None:
        is_natural = x.dtype.kind in "iu" and x.const.size and x.const.min() >= 0
        return int(x.const.max()) + 1 if is_natural else None
    if node := x.made_by("ArgMax", "ArgMin"):
        return node.input.shape[node["axis"]]
    if node := x.made_by("Range"):
        start, limit, step = (elements(bound, facts) or (None,) for bound in node.inputs)
        return limit[0] if start == (0,) and step == (1,) else None
    if node := x.made_by("Add"):
        terms = [term for term in node.inputs if span(term, facts) != 1]  # the others are zero
        return span(terms[0], facts) if len(terms) == 1 else None
    return None


def shifted(node: Node, facts: Facts, along: Along) -> Fact | None:
    """What a node makes of the `Positions` that it reads, given where it puts the rows."""
    numbered = [(x, fact) for x in node.inputs if isinstance(fact := facts[x], Positions)]
    (x, positions), *more = numbered
    if more:
        return None
    if is_move(node):
        return replace(positions, along=along) if x is node.input else None
    if node.kind not in ("Add", "Mul") or positions.span != 1:
        return None
    (other,) = (value for value in node.inputs if value is not x)
    if node.kind == "Add":
        reach = span(other, facts)
        return None if reach is None else Positions(along, positions.step, reach)
    match elements(other, facts):
        case (factor,) if factor is not None and not counts_rows(factor):
            return Positions(along, positions.step * factor)
    return None


def own_rows(node: Node, facts: Facts) -> Fact | None:
    """The fact about a lookup or a scatter, if each row's indices stay within that row."""
    along = facts[node.input]
    if not isinstance(along, Along) or along.outer != 1:
        return None
    if node.kind == "Gather":
        picks = facts[node.inputs[1]]
        if not isinstance(picks, Positions) or node["axis"] % node.input.rank != along.axis:
            return None
        return picks.along.on(picks.along.axis + along.axis) if _stays(picks, along) else None
    if node["batch_dims"] or (coordinates := _coordinates(node.inputs[1])) is None:
        return None
    if along.axis >= len(coordinates):
        return None
    picks = facts[coordinates.pop(along.axis)]
    if not isinstance(picks, Positions) or not _stays(picks, along):
        return None
    if any(facts[x] != picks.along for x in (*coordinates, *node.inputs[2:])):
        return None
    return picks.along if node.kind == "GatherND" else along


def _stays(picks: Positions, along: Along) -> bool:
    if picks.step != along.inner:
        return False
    if isinstance(picks.span, int) and isinstance(picks.step, int):
        return picks.span <= picks.step
    return picks.span in (1, picks.step)


def _coordinates(indices: Value) -> list[Value] | None:
    """The tensor of each coordinate, where the indices are stacked from those."""
    while (cast := indices.made_by("Cast")) and is_move(cast):
        indices = cast.input
    stack = indices.made_by("Concat")
    is_stack = stack is not None and stack["axis"] % indices.rank == indices.rank - 1
    parts = list(stack.inputs) if stack and is_stack else [indices]
    return parts if all(part.shape[-1] == 1 for part in parts) else None


def counted_words(node: Node, facts: Facts) -> Fact | None:
    """The fact about a TfIdfVectorizer.

    A Tokenizer pads each row to the longest one. That does no harm if the padding is not counted.
    """
    tokens = node.input
    if tokens.rank != 2:  # a vector is one row
        return None
    while (move := tokens.made_by("Flatten", "Identity")) and move["axis"] in (None, 1):
        tokens = move.input
    tokenizer = tokens.made_by("com.microsoft.Tokenizer")
    if tokenizer and tokenizer.input.shape[1:] in ((), (1,)):
        is_counted = tokenizer["pad_value"] in (node["pool_strings"] or ())
        fact = FREE if is_counted else facts[tokenizer.input]
    else:
        fact = facts[node.input]
    return fact if isinstance(fact, Along) and fact.axis == 0 else None
