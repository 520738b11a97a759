"""The tokens at which each value matters, found from the results backwards."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from onnxcustom.analysis.tokens.grids import TokenGrid, operand_grids
from onnxcustom.analysis.tokens.masks import Mask, Masks
from onnxcustom.graph.builder import Node, Value, nodes_of
from onnxcustom.graph.traits import SHAPE_READERS

Need = dict[TokenGrid, frozenset[Mask]]
"""An element matters only if, on each of these grids, one of the masks is true at its token.

At the others, any finite number gives the same results, and the gradient is zero.
"""
EVERYWHERE: Need = {}


def needs(outputs: Sequence[Value], masks: Masks) -> dict[Value, Need]:
    """Of every value whose elements the outputs depend on."""
    found = dict.fromkeys(outputs, EVERYWHERE)
    for node in reversed(nodes_of(outputs)):
        wanted = [(i, found[y]) for i, y in enumerate(node.outputs) if y in found]
        if not wanted or node.kind in SHAPE_READERS:
            continue
        passed = [_passed(node, output, need) for output, need in wanted]
        for position, x in enumerate([*node.operands, *node.captures]):
            if x is None:
                continue
            need = reduce(_either, [by_operand.get(position, EVERYWHERE) for by_operand in passed])
            if reading := masks.readings.get((node, position)):
                need = {reading[0]: frozenset([reading[1]])} | need
            found[x] = _either(found.get(x, need), need)
    return found


def _passed(node: Node, output: int, need: Need) -> dict[int, Need]:
    passed: dict[int, Need] = {}
    for grid, masks in need.items():
        for position, own in (operand_grids(node, output, grid) or {}).items():
            if isinstance(own, TokenGrid):
                passed.setdefault(position, {})[own] = masks
    return passed


def _either(a: Need, b: Need) -> Need:
    return {grid: masks | b[grid] for grid, masks in a.items() if grid in b}
