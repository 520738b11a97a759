"""A compiled step, with the state in the device's memory and its bindings made once."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from onnxcustom.compiler.compiling import compile_graph, threads_for
from onnxcustom.compiler.trunk import find_trunk
from onnxcustom.data.rows import BATCH, Arrays, Rows
from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.cost import seconds
from onnxcustom.graph.rewriting import consumers
from onnxcustom.graph.tensors import cast, reshape, total
from onnxcustom.passes.batch_last import MIN_BATCH, with_batch_last
from onnxcustom.passes.hoisting import hoisted_scan
from onnxcustom.passes.kernels import with_quick_kernels
from onnxcustom.passes.precision import with_explicit_rounding
from onnxcustom.passes.simplify import simplify
from onnxcustom.passes.sparse import with_sparse_inputs
from onnxcustom.runtime import Binding, OrtValue
from onnxcustom.runtime.buffers import allocate, download, overwrite, peek
from onnxcustom.step.graph import APPLY, STEP, Step, Values

_RUN_SECONDS, _RUN_BYTES = 0.02, 1 << 20
"""A run takes as many steps as fit in these, which saves Python's overhead on small models."""
_QUICK_SECONDS, _SLOW_SECONDS = 1e-3, 0.1
_LARGE = 1 << 16
_ARITHMETIC = ("Add", "Sub", "Mul", "Div")


class Stepper:
    """Takes steps on stacks of batches.

    There are two sets of state buffers, each with its own binding, and runs alternate between
    them, since the runtime may write a result before all have read what it replaces. So a run that
    fails or is interrupted also leaves the weights whole. To save memory, both sets share the
    large buffers that `_can_overwrite` allows, which such a run may leave a step ahead.
    """

    def __init__(self, step: Step, rows: Rows) -> None:
        self.step, settings = step, step.settings
        data, results = self._feed(step.data, [*step.next.values(), *step.metrics.values()], rows)
        batch = min(settings.batch_size, len(rows))
        self._seconds = seconds(results, {str(BATCH): batch})
        if settings.device.is_host:
            results = with_quick_kernels(results)
            results = with_batch_last(results) if batch >= MIN_BATCH else results
        inputs, outputs, self._totals = _scanned(step, data, results)
        threads = threads_for(self._seconds, settings.n_threads)
        is_quick = self._seconds < _QUICK_SECONDS
        session = compile_graph(inputs, outputs, settings.device, threads, plan_memory=is_quick)
        self._data = list(data)
        self._summary = allocate([len(self._totals)], np.float64, settings.device)
        self._buffers = _two_sets(step, results)
        self._bindings = [Binding(session), Binding(session)]
        for binding, read, written in zip(self._bindings, self._buffers, self._buffers[::-1]):
            binding.bind(
                {f"state.{name}": buffer for name, buffer in read.items()},
                {f"next.{name}": buffer for name, buffer in written.items()}
                | {"summary": self._summary},
            )
        self._turn = 0
        self.holds: Arrays | None = None
        """The arrays that the state is known to equal, which spares writing them again."""

    def _feed(self, data: Values, results: list[Value], rows: Rows) -> tuple[Values, list[Value]]:
        """Choose what `prepared` makes of the rows. Gives its columns, and the results on them."""
        settings = self.step.settings
        results = simplify(results)
        if settings.mixed_precision and settings.device.is_host:
            results = with_explicit_rounding(results)
        flags = {key: value for key, value in data.items() if key == APPLY}
        self.trunk = find_trunk(
            results,
            {k: data[k] for k in data if k != APPLY},
            rows,
            settings.device,
            settings.n_threads,
        )
        if self.trunk is None:
            data, results, self._packings = with_sparse_inputs(data, results, rows.sparse_keys)
            return data, results
        data, results = self.trunk.cut(results)
        return data | flags, results

    def prepared(self, rows: Rows) -> Rows:
        """The rows as the step reads them."""
        if self.trunk is not None:
            return self.trunk(rows)
        return replace(rows, packings=self._packings) if self._packings else rows

    def steps_per_run(self, rows: Rows) -> int:
        batch_bytes = rows.row_bytes * self.step.settings.batch_size
        return max(1, int(min(_RUN_SECONDS / self._seconds, _RUN_BYTES / max(batch_bytes, 1))))

    def run(self, batches: Arrays) -> dict[str, float]:
        """Take a step on each batch of a stack. Gives the totals that `_scanned` describes."""
        binding = self._bindings[self._turn]
        binding.bind({key: batches[key] for key in self._data})
        binding.run(interruptible=self._seconds > _SLOW_SECONDS)
        self._turn = 1 - self._turn
        return dict(zip(self._totals, peek(self._summary).tolist()))

    def read(self, names: Iterable[str] | None = None) -> Arrays:
        """A copy of the state by tensor; or at least of the tensors with these names."""
        wanted = None if names is None else set(names)
        arrays: Arrays = {}
        for name, group in self.step.groups.items():
            if wanted is None or not wanted.isdisjoint(group.shapes):
                arrays |= group.unpack(download(self._state[name]))
        return arrays

    def write(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Overwrite the buffers that these tensors make up."""
        for name, group in self.step.groups.items():
            if name in arrays:
                overwrite(self._state[name], group.pack(arrays))

    def retire(self) -> None:
        """Free the session and the spare buffers. The state can still be read."""
        self._bindings.clear()
        self._buffers[1 - self._turn].clear()

    def is_finite(self) -> bool:
        return all(np.isfinite(peek(buffer)).all() for buffer in self._state.values())

    @property
    def _state(self) -> dict[str, OrtValue]:
        return self._buffers[self._turn]


def _two_sets(step: Step, results: list[Value]) -> list[dict[str, OrtValue]]:
    """The state's buffers. The `results` begin with the next state."""
    readers, device = consumers(results), step.settings.device
    first: dict[str, OrtValue] = {}
    second: dict[str, OrtValue] = {}
    for (name, old), new in zip(step.state.items(), results):
        shape, dtype = step.groups[name].shape, old.dtype
        first[name] = allocate(shape, dtype, device)
        is_shared = math.prod(shape) >= _LARGE and _can_overwrite(old, new, readers, results)
        second[name] = first[name] if is_shared else allocate(shape, dtype, device)
    return [first, second]


def _can_overwrite(
    old: Value, new: Value, readers: Mapping[Value, list[Node]], results: list[Value]
) -> bool:
    """Whether `old` only goes into `new`, by a chain of arithmetic, as Adam's sums do."""
    while old is not new:
        nodes = readers.get(old, [])
        if len(nodes) != 1 or nodes[0].op_type not in _ARITHMETIC or old in results:
            return False
        old = nodes[0].output
    return new.node is not None


def _scanned(step: Step, data: Values, results: list[Value]) -> tuple[Values, Values, list[str]]:
    """The inputs and outputs of a Scan over steps, and the names of the numbers in its summary.

    Those are the sums over the steps of each mass, and of each loss times its mass; the
    "first loss"; and the "learning_rate" of the last update.
    """
    state = {name: Value(value.type) for name, value in step.state.items()}
    stacks = {key: Value(v.type.with_shape(["steps", *v.shape])) for key, v in data.items()}
    lasts, stacked = hoisted_scan(
        dict(zip(step.state.values(), state.values())),
        dict(zip(data.values(), stacks.values())),
        results[: len(state)],
        results[len(state) :],
    )
    following = dict(zip(state, lasts))
    series = {name: cast(value, float) for name, value in zip(step.metrics, stacked)}
    masses = {name: v for name, v in series.items() if name.startswith("mass.")}
    totals = {name: total(mass) for name, mass in masses.items()}
    for name, mass in masses.items():
        mean = name.replace("mass.", "mean.", 1)
        totals[mean] = total(series[mean] * mass)
    totals["loss"] = total(series["loss"] * next(iter(masses.values())))
    totals["first loss"] = op.Gather(series["loss"], 0)
    totals["learning_rate"] = step.rate(following | {STEP: op.Max(following[STEP] - 1, 0)})
    summary = op.Concat(*(reshape(value, 1) for value in totals.values()), axis=0)
    inputs = {f"state.{name}": value for name, value in state.items()} | stacks
    outputs = {f"next.{name}": value for name, value in following.items()} | {"summary": summary}
    return inputs, outputs, list(totals)
