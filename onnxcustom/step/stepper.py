"""A compiled step, with the state in the device's memory and its bindings made once."""

from __future__ import annotations

import gc
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnxcustom.compiler.feeding import Feed
from onnxcustom.compiler.gpu.float32 import round_to_float32
from onnxcustom.compiler.pipeline import Stage, run_passes
from onnxcustom.compiler.program import Program
from onnxcustom.data.rows import BATCH, Arrays, Rows
from onnxcustom.graph import Function, Next, Values, op
from onnxcustom.graph.cost import seconds
from onnxcustom.graph.rewriting import consumers
from onnxcustom.graph.tensors import cast, reshape, total
from onnxcustom.graph.traits import BINARY_ARITHMETIC
from onnxcustom.runtime import Device, OrtValue
from onnxcustom.runtime.buffers import allocate, download, dtype_of, overwrite, peek
from onnxcustom.step.buffers import Buffer
from onnxcustom.step.gradient import Gradient
from onnxcustom.step.graph import IS_LAST, StepGraph
from onnxcustom.step.objective import LOSS, mass_of, mean_of
from onnxcustom.step.parameters import ONE_RATE
from onnxcustom.step.reducer import Reducer, Summation, split
from onnxcustom.step.state import FIT_ORIGIN, UPDATES, Key, State
from onnxcustom.step.tables import Reach, Tables

FIRST_LOSS = "first loss"
_SUMMARY = "summary"

_RUN_SECONDS, _RUN_BYTES = 0.02, 1 << 20
"""A run takes as many steps as fit in these, which saves Python's overhead on small models.

Four times the bytes would gain about 5% on an MLP for MNIST, in four times the memory.
"""
_QUICK_SECONDS, _SLOW_SECONDS = 1e-3, 0.1
_LARGE = 1 << 16


def rate_of(pattern: str) -> str:
    """Name the learning rate of the weights of a pattern, in a summary and in the history."""
    return "learning_rate" if pattern == ONE_RATE else f"learning_rate_{pattern}"


class Stepper:
    """Takes steps on stacks of batches.

    There are two sets of state buffers, each with its own binding, and runs alternate between
    them, since the runtime may write a result before all have read what it replaces. So a run that
    fails or is interrupted also leaves the weights whole. To save memory, both sets share the
    large buffers that `overwritable` finds, which such a run may leave a step ahead.
    """

    def __init__(
        self,
        gradient: Gradient,
        seed: int,
        earlier: Mapping[str, int],
        rows: Rows,
        reducer: Reducer,
        reach: Reach | None,
    ) -> None:
        batch = min(gradient.settings.batch_size, len(rows))
        target = gradient.settings.target("training", batch)
        own, gradient = (None, gradient) if reducer.is_alone else split(gradient, reducer)
        self.step = step = StepGraph(gradient, seed, earlier, pack=True)
        self.tables = tables = Tables(step, reach if own is None else None)
        on_batch = tables.function if own is None else step.on_state(own)
        feed = Feed(run_passes(Stage.WHOLE, on_batch, target), rows, target)
        self.prepared = feed.prepare
        """Gives rows as `run` reads them."""
        self._seconds = seconds(feed.function.outputs.values(), {str(BATCH): batch})
        target = replace(target, is_slow=self._seconds > _SLOW_SECONDS)
        function = run_passes(Stage.KERNELS, feed.function, target)
        self._summation = None
        if own is not None:
            function = run_passes(Stage.RUN, function, target)
            self._summation = Summation(function, gradient.function, reducer, target)
            function = run_passes(Stage.WHOLE, step.function, target)

        steps, self._totals = _summarised(run_passes(Stage.STEPS, function, target), step)
        steps = run_passes(Stage.RUN, steps, target)
        gc.collect(0)  # the graphs of the passes, which make room for the session
        program = Program(steps, target, self._seconds, plan_memory=self._seconds < _QUICK_SECONDS)
        self._data = {k: (own, steps.inputs[k].dtype) for k, own in program.inputs.items()}
        self._data = {name: item for name, item in self._data.items() if name not in tables.buffers}
        self._summary = allocate([len(self._totals)], steps.outputs[_SUMMARY].dtype, Device())
        self._on_host = target.device.is_host
        # WebGPU refuses a kernel that reads and writes one buffer.
        may_share = overwritable(function) if self._on_host else set()
        self._buffers = _two_sets(tables.buffers, steps, program.places(), may_share)
        self._bindings = [
            program.bound(read, {_SUMMARY: self._summary} | {Next(k): v for k, v in other.items()})
            for read, other in zip(self._buffers, self._buffers[::-1])
        ]
        self._turn = 0
        self.holds: State | None = None
        """A state that the buffers are known to equal, which spares writing it again."""

    def steps_per_run(self, rows: Rows) -> int:
        if self._summation is not None or not self._on_host:
            return 1
        batch_bytes = rows.row_bytes * self.step.settings.batch_size
        return max(1, int(min(_RUN_SECONDS / self._seconds, _RUN_BYTES / max(batch_bytes, 1))))

    def run(self, stack: Arrays | None, is_last: np.ndarray | None = None) -> dict[str, float]:
        """Take a step on each batch of a stack. Return the totals that `_summarised` describes.

        A process whose rows have run out passes None, and takes one step with the others.
        `is_last` is for gradient accumulation, and has a flag for each batch.
        """
        self.holds = None
        data: Any = stack if self._summation is None else self._summation(self._state, stack)
        data = data if is_last is None else data | {IS_LAST: is_last}
        binding = self._bindings[self._turn]
        binding.bind({own: np.asarray(data[k], dtype) for k, (own, dtype) in self._data.items()})
        binding.run(interruptible=self._seconds > _SLOW_SECONDS)
        self._turn = 1 - self._turn
        return dict(zip(self._totals, peek(self._summary).tolist()))

    def read(self, keys: Iterable[Key] | None = None) -> State:
        """Copy out the state by tensor; or at least the tensors with these keys."""
        wanted = None if keys is None else self.tables.buffer_keys(keys)
        state: State = {}
        for key, buffer in self.tables.buffers.items():
            if wanted is None or not wanted.isdisjoint(buffer.shapes):
                state |= buffer.unpack(download(self._state[key]).astype(buffer.dtype, copy=False))
        return self.tables.joined(state)

    def write(self, state: State) -> None:
        """Overwrite the buffers that these tensors make up."""
        self.holds, state = None, self.tables.divided(state)
        for key, buffer in self.tables.buffers.items():
            if key in state:
                array, value = buffer.pack(state), self._state[key]
                is_narrowed = dtype_of(value) != buffer.dtype
                overwrite(value, round_to_float32(array) if is_narrowed else array)

    def retire(self) -> None:
        """Free the sessions and the spare buffers. The state can still be read."""
        self._bindings.clear()
        self._buffers[1 - self._turn].clear()
        self._summation = None

    def is_finite(self) -> bool:
        return all(np.isfinite(peek(buffer)).all() for buffer in self._state.values())

    @property
    def _state(self) -> dict[Key, OrtValue]:
        return self._buffers[self._turn]


def overwritable(step: Function) -> set[Key]:
    """Find the buffers that go only into their next value, by arithmetic, as Adam's do."""
    results = set(step.outputs.values())
    readers = consumers(results)

    def is_chain(key: Key) -> bool:
        old, new = step.inputs[key], step.outputs[Next(key)]
        while old is not new:
            nodes = readers.get(old, [])
            if len(nodes) != 1 or nodes[0].kind not in BINARY_ARITHMETIC or old in results:
                return False
            old = nodes[0].output
        return new.node is not None

    return {key for key in step.inputs if Next(key) in step.outputs and is_chain(key)}


def _two_sets(
    buffers: Mapping[Key, Buffer],
    steps: Function,
    places: Mapping[Key, Device],
    may_share: set[Key],
) -> list[dict[Key, OrtValue]]:
    """Allocate two sets of buffers, in the types and the places in which `steps` reads them."""
    first: dict[Key, OrtValue] = {}
    second: dict[Key, OrtValue] = {}
    for key, buffer in buffers.items():
        layout = buffer.shape, steps.inputs[key].dtype, places[key]
        first[key] = allocate(*layout)
        is_shared = key in may_share and math.prod(buffer.shape) >= _LARGE
        second[key] = first[key] if is_shared else allocate(*layout)
    return [first, second]


def _summarised(steps: Function, step: StepGraph) -> tuple[Function, list[str]]:
    """Put one vector in place of several steps' metrics, and name its numbers.

    Those are the sums over the steps of each mass, and of each loss times its mass; the
    `FIRST_LOSS`; and the `rate_of` each pattern in the last update.
    """
    state: Values = {
        key.name: value for key, value in steps.outputs.items() if isinstance(key, Next)
    }
    series = {k: cast(v, float) for k, v in steps.outputs.items() if not isinstance(k, Next)}
    terms, totals = list(step.gradient.objective.terms), {}
    for name in terms:
        totals[mass_of(name)] = total(series[mass_of(name)])
        totals[mean_of(name)] = total(series[mean_of(name)] * series[mass_of(name)])
    totals[LOSS] = total(series[LOSS] * series[mass_of(terms[0])])
    totals[FIRST_LOSS] = op.Gather(series[LOSS], 0)
    last = state | {UPDATES: op.Max(state[UPDATES] - 1, state.get(FIT_ORIGIN, 0))}
    totals |= {rate_of(update.group.name): update.rate(last) for update in step.updates}
    outputs: Values = {Next(key): value for key, value in state.items()}
    outputs[_SUMMARY] = op.Concat(*(reshape(value, 1) for value in totals.values()), axis=0)
    return Function(steps.inputs, outputs), list(totals)
