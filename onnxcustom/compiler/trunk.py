"""The part of a step that depends on the data alone, computed ahead of it.

A frozen trunk then runs once for all epochs. It is also how strings get into a step, since the
runtime cannot bind them.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from onnxcustom.analysis.rows import Along, RowAnalysis
from onnxcustom.compiler.evaluator import Evaluator
from onnxcustom.compiler.pipeline import Target
from onnxcustom.data.columns import TOKENS, Padded
from onnxcustom.data.rows import BATCH, Arrays, Field, Rows, fields_of, input_key
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.graph import Function, Node, Value
from onnxcustom.graph.builder import nodes_of, values_of
from onnxcustom.graph.cost import elements
from onnxcustom.graph.rewriting import dependents
from onnxcustom.graph.traits import PRODUCTS, may_be_random

MAX_CACHE = 1 << 29
"""Bytes. Beyond this the trunk's results are not kept, and it is run again in each epoch."""
_AT_ONCE = 64


class Evaluates(Protocol):
    def concatenated(self, rows: Rows, tensors: Mapping[Any, np.ndarray]) -> Arrays: ...


class Trunk:
    """Gives the columns that a step reads: a function's outputs, and those that are `passed` on."""

    def __init__(self, function: Function, passed: Iterable[str], evaluator: Evaluates) -> None:
        self.function, self.passed, self._evaluator = function, set(passed), evaluator

    def described(self, rows: Rows) -> Rows:
        """The rows with the fields that the step reads, of a fixed size, but nothing computed."""
        own = {k: Field(v.dtype.str, tuple(v.shape[1:])) for k, v in self.function.outputs.items()}  # type: ignore[arg-type]
        return replace(
            rows, fields={k: f for k, f in rows.fields.items() if k in self.passed} | own
        )

    def __call__(self, rows: Rows) -> Rows:
        """The rows as the step reads them."""
        whole = replace(rows, subset=None)
        kept = replace(whole, fields={k: f for k, f in rows.fields.items() if k in self.passed})
        if any(map(_is_by_token, self.function.outputs.values())):
            return self._by_token(rows, kept)
        first = self._evaluator.concatenated(rows.select(np.arange(1)), {})
        fields = {**kept.fields, **fields_of(first)}

        def compute(picks: slice | np.ndarray) -> Arrays:
            numbers = np.arange(*picks.indices(len(whole))) if isinstance(picks, slice) else picks
            return kept.take(picks) | self._evaluator.concatenated(whole.select(numbers), {})

        derived = Rows(rows.columns, fields, rows.subset, compute)
        if len(rows) * derived.row_bytes > MAX_CACHE:
            return derived
        return Rows(derived.take(slice(None)), fields)

    def _by_token(self, rows: Rows, kept: Rows) -> Rows:
        """Keep each row's results without their padding."""
        numbers = np.arange(len(rows)) if rows.subset is None else rows.subset
        lengths, found = rows.lengths(), dict[str, list[np.ndarray]]()
        assert lengths is not None
        for part in np.split(np.argsort(lengths), range(_AT_ONCE, len(rows), _AT_ONCE)):
            for key, array in self._evaluator.concatenated(rows.select(part), {}).items():
                own = found.setdefault(key, [array[0, :0].copy()] * len(kept))
                for row, results in zip(part, array):
                    own[numbers[row]] = results[: lengths[row]].copy()
        columns = {key: Padded(own, TOKENS) for key, own in found.items()}
        return Rows({**kept.columns, **columns}, {**kept.fields, **fields_of(columns)}, rows.subset)

    def cut(self, whole: Function) -> Function:
        """The rest of the function that this is the trunk of."""
        rest, spent = (
            whole.opened(self.function.outputs),
            self.function.inputs.keys() - self.passed,
        )
        return Function({k: v for k, v in rest.inputs.items() if k not in spent}, rest.outputs)


def find_trunk(
    function: Function, rows: Rows, target: Target, analysis: RowAnalysis | None = None
) -> Trunk | None:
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
    if not (sources := [*text, *fixed.intersection(heavy)]):
        return None
    worthwhile = dependents(results, sources) & fixed
    analysis = analysis or RowAnalysis(columns)
    cuts = {v for v in worthwhile if _is_column(v) and analysis[v] == Along()}
    is_by_token = _feeds_a_decoder(rows)
    if is_by_token:
        cuts = set(filter(_is_by_token, cuts))
    elif rows.ragged:  # what is kept for all batches cannot have the length of one
        cuts = {v for v in cuts if all(isinstance(d, int) for d in v.shape[1:])}
    read = set(values_of(results, stop=cuts))
    if not read.isdisjoint(text):
        raise UnsupportedModelError(
            "a string input has to become numbers, row by row, before it meets a weight."
        )
    if read.isdisjoint(cuts):
        return None
    # The columns may be the results of a trunk themselves.
    keys = (key for i in itertools.count() if (key := f"trunk.{i}") not in function.inputs)
    outputs = dict(zip(keys, (v for v in values if v in read & cuts)))
    passed = [key for key, value in data.items() if value in read]
    if is_by_token and (lengths := rows.lengths()) is not None:
        sizes = {str(BATCH): 1, TOKENS: int(lengths.sum())}
        if sum(elements(v, sizes) * v.dtype.itemsize for v in outputs.values()) > MAX_CACHE:
            return None
    elif not rows.ragged.keys().isdisjoint({*passed} & {*rows.varying}):
        return None
    trunk = Function(data, outputs)
    return Trunk(trunk, passed, Evaluator(trunk, target))


def _feeds_a_decoder(rows: Rows) -> bool:
    """Tell whether X's tokens are only attended to, by tokens that have a length of their own.

    Such attention is masked, so it does not matter what stands at the padding.
    """
    ragged = rows.ragged
    has_own_length = any(k.startswith(input_key("")) and k not in ragged for k in rows.varying)
    is_plain = all(c.width is None and not c.pads_left for c in ragged.values())
    return bool(ragged) and has_own_length and is_plain


def _is_by_token(value: Value) -> bool:
    _, *sizes = value.shape
    return len(sizes) > 1 and str(sizes[0]) == TOKENS and all(type(n) is int for n in sizes[1:])


def _is_heavy(node: Node) -> bool:
    return node.kind in (*PRODUCTS, "DeformConv") or bool(node.operator.domain or node.bodies)


def _is_column(value: Value) -> bool:
    return BATCH in (value.type.shape or ())[:1] and value.dtype != object
