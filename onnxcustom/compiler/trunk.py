"""The part of a step that depends on the data alone, computed ahead of it.

A frozen trunk then runs once for all epochs. It is also how strings get into a step, since the
runtime cannot bind them.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from onnxcustom.analysis.rows import Along, RowAnalysis
from onnxcustom.compiler.evaluator import Evaluator
from onnxcustom.compiler.pipeline import Target
from onnxcustom.data.rows import BATCH, Arrays, Rows, fields_of
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.graph import Function, Node, Value
from onnxcustom.graph.builder import nodes_of, values_of
from onnxcustom.graph.rewriting import dependents
from onnxcustom.graph.traits import PRODUCTS, may_be_random

MAX_CACHE = 1 << 29
"""Bytes. Beyond this the trunk's results are not kept, and it is run again in each epoch."""


class Trunk:
    """Gives the columns that a step reads: a function's outputs, and those that are `passed` on."""

    def __init__(self, function: Function, passed: Iterable[str], target: Target) -> None:
        self._function, self._passed = function, set(passed)
        self._evaluator = Evaluator(function, target)

    def __call__(self, rows: Rows) -> Rows:
        """The rows as the step reads them."""
        kept = replace(rows, fields={k: f for k, f in rows.fields.items() if k in self._passed})
        first = self._evaluator.concatenated(rows.select(np.arange(1)), {})
        fields = {**kept.fields, **fields_of(first)}

        def compute(picks: slice | np.ndarray) -> Arrays:
            numbers = np.arange(*picks.indices(len(rows))) if isinstance(picks, slice) else picks
            chosen = rows.select(numbers)
            return kept.take(picks) | self._evaluator.concatenated(chosen, {})

        derived = Rows(rows.columns, fields, rows.subset, compute)
        if len(rows) * derived.row_bytes > MAX_CACHE:
            return derived
        return Rows(compute(slice(None)), fields)

    def cut(self, whole: Function) -> Function:
        """The rest of the function that this is the trunk of."""
        rest, spent = (
            whole.opened(self._function.outputs),
            self._function.inputs.keys() - self._passed,
        )
        return Function({k: v for k, v in rest.inputs.items() if k not in spent}, rest.outputs)


def find_trunk(function: Function, rows: Rows, target: Target) -> Trunk | None:
    """The function's trunk, if it has one that is worth running apart.

    It ends where rows may meet, since what follows depends on which rows share a batch.
    """
    data = {key: value for key, value in function.inputs.items() if key in rows.fields}
    results, columns = list(function.outputs.values()), set(data.values())
    nodes, values = nodes_of(results), values_of(results)
    changing = [v for v in values if v.is_input and v not in columns]
    changing += [v for node in nodes if may_be_random(node.kind) for v in node.outputs]
    fixed = dependents(results, columns) - dependents(results, changing)
    text = [value for value in columns if value.dtype == object]
    heavy = [v for node in nodes if _is_heavy(node) for v in node.outputs]
    worthwhile = dependents(results, [*text, *fixed.intersection(heavy)]) & fixed
    analysis = RowAnalysis(columns)
    cuts = {v for v in worthwhile if _is_column(v) and analysis[v] == Along()}
    if rows.ragged:  # what is kept for all batches cannot have the length of one
        cuts = {v for v in cuts if all(isinstance(d, int) for d in v.shape[1:])}
    read = set(values_of(results, stop=cuts))
    if not read.isdisjoint(text):
        raise UnsupportedModelError(
            "a string input has to become numbers, row by row, before it meets a weight."
        )
    if read.isdisjoint(cuts):
        return None
    outputs = {f"trunk.{i}": v for i, v in enumerate(v for v in values if v in read & cuts)}
    passed = [key for key, value in data.items() if value in read]
    if any(
        isinstance(d, str) for key in rows.ragged.keys() & passed for d in rows.fields[key].shape
    ):
        return None
    return Trunk(Function(data, outputs), passed, target)


def _is_heavy(node: Node) -> bool:
    return node.kind in (*PRODUCTS, "DeformConv") or bool(node.operator.domain or node.bodies)


def _is_column(value: Value) -> bool:
    return BATCH in (value.type.shape or ())[:1] and value.dtype != object
