"""The part of a step that depends on the data alone, computed ahead of it.

A frozen trunk then runs once for all epochs. It is also how strings get into a step, since the
runtime cannot bind them.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from onnxcustom.compiler.evaluator import Evaluator
from onnxcustom.data.rows import BATCH, Arrays, Rows, fields_of
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.graph import Value
from onnxcustom.graph.builder import nodes_of, values_of
from onnxcustom.graph.cost import PRODUCTS
from onnxcustom.graph.rewriting import dependents, substitute
from onnxcustom.passes.simplify import is_random
from onnxcustom.runtime import Device

MAX_CACHE = 1 << 29
"""Bytes. Beyond this the trunk's results are not kept, and it is run again in each epoch."""


class Trunk:
    """Turns the columns of the data into the ones that a step reads, which are `outputs`."""

    def __init__(
        self,
        data: Mapping[str, Value],
        outputs: Mapping[str, Value],
        device: Device,
        n_threads: int | None,
    ) -> None:
        self.outputs = dict(outputs)
        self._computed = {key: value for key, value in outputs.items() if key not in data}
        self._evaluator = Evaluator(data, {}, self._computed, device, n_threads)

    def __call__(self, rows: Rows) -> Rows:
        """The rows as the step reads them."""
        kept = replace(rows, fields={k: f for k, f in rows.fields.items() if k in self.outputs})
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

    def cut(self, results: Iterable[Value]) -> tuple[dict[str, Value], list[Value]]:
        """Inputs for the columns that this gives, and the results as computed from those."""
        inputs = {key: Value(value.type) for key, value in self.outputs.items()}
        return inputs, substitute(results, dict(zip(self.outputs.values(), inputs.values())))

    def treats_rows_alone(self, rows: Rows) -> bool:
        """Whether a row's results are the same whichever rows are beside it."""
        together, first, rest = (
            self._evaluator.concatenated(rows.select(picks % len(rows)), {})
            for picks in (np.arange(4), np.arange(1), np.arange(1, 4))
        )
        for key, array in together.items():
            if not array.shape[1:] == first[key].shape[1:] == rest[key].shape[1:]:
                return False
            apart = np.concatenate([first[key], rest[key]]).astype(float)
            if not np.allclose(array, apart, 0, 1e-4 * np.abs(apart).max(initial=0), True):
                return False
        return True


def find_trunk(
    results: Iterable[Value],
    data: Mapping[str, Value],
    rows: Rows,
    device: Device,
    n_threads: int | None,
) -> Trunk | None:
    """The trunk behind some results, if they have one that is worth running apart."""
    results, columns = list(results), set(data.values())
    nodes, values = nodes_of(results), values_of(results)
    changing = [v for v in values if v.node is None and v.const is None and v not in columns]
    changing += [v for node in nodes if is_random(node) for v in node.outputs]
    fixed = dependents(results, columns) - dependents(results, changing)
    text = [value for value in columns if value.dtype == object]
    heavy = [
        v for n in nodes if n.op_type.endswith(PRODUCTS) or n.operator.domain for v in n.outputs
    ]
    for reasons in ([*text, *fixed.intersection(heavy)], text):
        worthwhile = dependents(results, reasons) & fixed
        cuts = {v for v in worthwhile if BATCH in (v.type.shape or ())[:1] and v.dtype != object}
        read = set(values_of(results, stop=cuts))
        if not read.isdisjoint(text):
            raise UnsupportedModelError(
                "a string input has to become numbers, row by row, before it meets a weight."
            )
        if read.isdisjoint(cuts):
            return None
        outputs = {key: value for key, value in data.items() if value in read}
        outputs |= {f"trunk.{i}": v for i, v in enumerate(v for v in values if v in read & cuts)}
        trunk = Trunk(
            {k: v for k, v in data.items() if k in rows.fields}, outputs, device, n_threads
        )
        if reasons is text or trunk.treats_rows_alone(rows):
            return trunk
    return None
