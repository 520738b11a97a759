"""Running a function over any number of rows, a chunk at a time."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnxcustom.compiler.pipeline import Stage, Target, run_passes
from onnxcustom.compiler.program import Program
from onnxcustom.data.rows import BATCH, Arrays, Rows
from onnxcustom.graph import Function
from onnxcustom.graph.builder import values_of
from onnxcustom.graph.cost import elements, seconds
from onnxcustom.graph.types import Symbol
from onnxcustom.passes.sparse import with_sparse_inputs
from onnxcustom.runtime import OrtValue
from onnxcustom.runtime.buffers import share

CHUNK_ELEMENTS, CHUNK_SECONDS = 1 << 20, 0.3
"""A chunk's widest tensor and its run time keep within these."""
MEETING_ELEMENTS = 1 << 26
"""Rows that meet are run all at once, unless their widest tensor would be larger than this."""


class _ChunkProgram:
    """A program for rows that are sparse in these columns, and the rows in its chunks."""

    def __init__(
        self, function: Function, sparse_keys: tuple[str, ...], target: Target, group: int | None
    ) -> None:
        if sparse_keys:  # what stands between a matrix and its product has to go first
            function = run_passes(Stage.WHOLE, function, target)
        function, self.packings = with_sparse_inputs(function, sparse_keys)
        results = function.outputs.values()
        others = {symbol: 0 for packing in self.packings.values() for symbol in packing.symbols}

        def sizes(rows: int) -> dict[str, int]:
            return {str(BATCH): rows, **others}

        widest = max(elements(v, sizes(1)) - elements(v, sizes(0)) for v in values_of(results))
        per_row = seconds(results, sizes(1)) - seconds(results, sizes(0))
        by_time = CHUNK_SECONDS / max(per_row, 1e-9)
        self.chunk = max(1, int(min(CHUNK_ELEMENTS / max(widest, 1), by_time)))
        if group is None:
            self.chunk = max(1, MEETING_ELEMENTS // max(widest, 1))
        else:
            self.chunk = max(1, self.chunk // group) * group
        cost = seconds(results, sizes(min(self.chunk, 200)))
        self.program = Program(run_passes(Stage.CHUNK, function.pruned(), target), target, cost)


class Evaluator:
    """Runs a function of the columns and of other tensors, such as weights. Threads may share it.

    A chunk holds whole groups of `group` rows. With None, any rows may meet, so all are one chunk.
    Sparse rows get a session of their own. Waveforms are never padded, unless the function
    `compares_rows`, and so needs them together.
    """

    def __init__(
        self, function: Function, target: Target, group: int | None = 1, compares_rows: bool = False
    ) -> None:
        self._compares_rows = compares_rows
        self._function, self._target, self._group = function.pruned(), target, group
        self._programs: dict[tuple[str, ...], _ChunkProgram] = {}
        self._shared: tuple[object, dict[Any, OrtValue]] = None, {}

    def __call__(self, rows: Rows, tensors: Mapping[Any, np.ndarray]) -> Iterator[Arrays]:
        """The outputs for one chunk of the rows after another."""
        return (outputs for _, outputs in self._located(rows, tensors))

    def concatenated(
        self, rows: Rows, tensors: Mapping[Any, np.ndarray], only: str | None = None
    ) -> Arrays:
        """The outputs for all the rows; or, to save memory, at least the `only` one wanted."""
        if (lengths := rows.lengths()) is not None:
            return self._by_length(rows, lengths, tensors, only)
        whole: Arrays = {}
        for part, chunk in self._located(rows, tensors):
            if part.stop - part.start == len(rows):
                return chunk
            for name in [only] if only else chunk:
                array = chunk[name]
                if part.start == 0:
                    whole[name] = np.empty((len(rows), *array.shape[1:]), array.dtype)
                whole[name][part] = array
        return whole

    def _by_length(
        self, rows: Rows, lengths: np.ndarray, tensors: Mapping[Any, np.ndarray], only: str | None
    ) -> Arrays:
        """`concatenated` for rows that are padded. An output of each token is 0 at the padding.

        Rows of like length run together, the longest first, which sizes the results. Where rows
        would meet, each runs alone: no one chose which texts are side by side. So it does where
        its padding would be on the left, which not every model hides.
        """
        order, outputs = np.argsort(-lengths, kind="stable"), self._function.outputs
        whole: Arrays = {}
        is_shifted = any(c.pads_left and c.width is None for c in rows.ragged.values())
        alone = self._group is None or is_shifted
        for part, chunk in self._located(rows.select(order), tensors, alone=alone):
            for name in [only] if only else chunk:
                array = chunk[name]
                if part.start == 0:
                    whole[name] = np.zeros((len(rows), *array.shape[1:]), array.dtype)
                dims = (outputs[name].type.shape or ())[1:2]
                if (
                    dims
                    and isinstance(dims[0], Symbol)
                    and array.shape[1] == lengths[order[part.start]]
                ):
                    array[np.arange(array.shape[1]) >= lengths[order[part], None]] = 0
                corner: Any = order[part], *map(slice, array.shape[1:])
                whole[name][corner] = array
        return whole

    def _located(
        self, rows: Rows, tensors: Mapping[Any, np.ndarray], *, alone: bool = False
    ) -> Iterator[tuple[slice, Arrays]]:
        sparse_keys = rows.sparse_keys
        if sparse_keys not in self._programs:
            self._programs[sparse_keys] = _ChunkProgram(
                self._function, sparse_keys, self._target, self._group
            )
        compiled, shared = self._programs[sparse_keys], self._on_device(tensors)
        if compiled.packings:
            rows = replace(rows, packings=compiled.packings)
        if unread := {*sparse_keys} - {*compiled.program.inputs, *compiled.packings}:
            # They would be made dense for nothing, in chunks that were sized without them.
            rows = replace(rows, fields={k: f for k, f in rows.fields.items() if k not in unread})
        is_unpadded = rows.has_signals and not self._compares_rows
        alone |= is_unpadded and self._group is None
        if self._group is None and len(rows) > compiled.chunk and not alone:
            warnings.warn(
                f"The model's result for a row may depend on the rows beside it. These "
                f"{len(rows):,} are too many to run at once, so they are run {compiled.chunk:,} at "
                "a time. To choose which rows are together, pass them as batches.",
                stacklevel=2,
            )
        size = 1 if alone else compiled.chunk
        most = CHUNK_ELEMENTS if self._group == 1 else None
        for part in rows.unpadded_chunks(size) if is_unpadded else rows.chunks(size, most):
            yield part, compiled.program(rows.take(part) | shared)

    def _on_device(self, tensors: Mapping[Any, np.ndarray]) -> dict[Any, OrtValue]:
        source, shared = self._shared
        if source is not tensors:
            device, read = self._target.device, self._function.inputs
            shared = {name: share(array, device) for name, array in tensors.items() if name in read}
            self._shared = tensors, shared
        return shared
