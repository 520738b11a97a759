"""Running a graph in inference mode over any number of rows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxcustom.compiler.compiling import compile_graph, threads_for
from onnxcustom.data.rows import BATCH, Arrays, Rows
from onnxcustom.graph import Value
from onnxcustom.graph.builder import values_of
from onnxcustom.graph.cost import elements, seconds
from onnxcustom.graph.rewriting import substitute
from onnxcustom.passes.modes import for_inference
from onnxcustom.passes.simplify import simplify
from onnxcustom.passes.sparse import with_sparse_inputs
from onnxcustom.runtime import Device, OrtValue
from onnxcustom.runtime.buffers import share

_CHUNK_ELEMENTS, _CHUNK_SECONDS = 1 << 20, 0.3


class _Program:
    """A session, and the chunks that it is best given."""

    def __init__(
        self,
        inputs: Mapping[str, Value],
        results: Sequence[Value],
        sparse_keys: Sequence[str],
        device: Device,
        n_threads: int | None,
    ) -> None:
        inputs, results, self.packings = with_sparse_inputs(
            inputs, simplify(results) if sparse_keys else results, sparse_keys
        )
        used = set(values_of(results))
        self.inputs = {key: value for key, value in inputs.items() if value in used}
        others = {symbol: 0 for packing in self.packings.values() for symbol in packing.symbols}

        def sizes(rows: int) -> dict[str, int]:
            return {str(BATCH): rows, **others}

        widest = max(elements(value, sizes(1)) - elements(value, sizes(0)) for value in used)
        per_row = seconds(results, sizes(1)) - seconds(results, sizes(0))
        by_time = _CHUNK_SECONDS / max(per_row, 1e-9)
        self.chunk = max(1, int(min(_CHUNK_ELEMENTS / max(widest, 1), by_time)))
        threads = threads_for(seconds(results, sizes(min(self.chunk, 200))), n_threads)
        self.session = compile_graph(
            self.inputs, {f"result.{i}": v for i, v in enumerate(results)}, device, threads
        )


class Evaluator:
    """One session for whatever values the `stored` tensors take. Threads may share it.

    Sparse rows get a session of their own.
    """

    def __init__(
        self,
        data: Mapping[str, Value],
        stored: Mapping[str, Value],
        outputs: Mapping[str, Value],
        device: Device,
        n_threads: int | None,
    ) -> None:
        free = {name: Value(value.type) for name, value in stored.items()}
        self._results = for_inference(
            substitute(outputs.values(), dict(zip(stored.values(), free.values())))
        )
        used = set(values_of(self._results))
        self._stored = [name for name, value in free.items() if value in used]
        self._inputs = {**data, **{f"stored.{name}": free[name] for name in self._stored}}
        self._names, self._device, self._n_threads = list(outputs), device, n_threads
        self._programs: dict[tuple[str, ...], _Program] = {}
        self._shared: tuple[object, dict[str, OrtValue]] = None, {}

    def _program(self, sparse_keys: tuple[str, ...]) -> _Program:
        if sparse_keys not in self._programs:
            self._programs[sparse_keys] = _Program(
                self._inputs, self._results, sparse_keys, self._device, self._n_threads
            )
        return self._programs[sparse_keys]

    def __call__(self, rows: Rows, arrays: Mapping[str, np.ndarray]) -> Iterator[Arrays]:
        """The outputs for one chunk of the rows after another."""
        return (outputs for _, outputs in self._located(rows, arrays))

    def _located(
        self, rows: Rows, arrays: Mapping[str, np.ndarray]
    ) -> Iterator[tuple[slice, Arrays]]:
        sparse_keys = rows.sparse_keys
        program = self._program(sparse_keys)
        source, stored = self._shared
        if source is not arrays:
            stored = {f"stored.{name}": share(arrays[name], self._device) for name in self._stored}
            self._shared = arrays, stored
        if program.packings:
            rows = replace(rows, packings=program.packings)
        unread = [key for key in sparse_keys if key not in program.inputs | program.packings]
        if unread:  # they would be made dense for nothing, in chunks sized without them
            rows = replace(rows, fields={k: f for k, f in rows.fields.items() if k not in unread})
        for part in rows.chunks(program.chunk, _CHUNK_ELEMENTS):
            chunk = rows.take(part) | stored
            results = program.session.run({key: chunk[key] for key in program.inputs})
            yield part, dict(zip(self._names, results.values()))

    def concatenated(
        self, rows: Rows, arrays: Mapping[str, np.ndarray], only: str | None = None
    ) -> Arrays:
        """The outputs for all the rows; or, to save memory, at least the `only` one wanted."""
        whole: Arrays = {}
        for part, chunk in self._located(rows, arrays):
            if part.stop - part.start == len(rows):
                return chunk
            for name in [only] if only else chunk:
                array = chunk[name]
                if part.start == 0:
                    whole[name] = np.empty((len(rows), *array.shape[1:]), array.dtype)
                whole[name][part] = array
        return whole
