"""A step in two sessions, with an all-reduce between them: the gradient, and then the update."""

from __future__ import annotations

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from onnxcustom.autodiff.rules.arithmetic import nonzero
from onnxcustom.compiler.compiling import compile_graph
from onnxcustom.data.rows import Arrays, Rows
from onnxcustom.graph import Value, op, placeholder
from onnxcustom.graph.rewriting import substitute
from onnxcustom.graph.tensors import cast
from onnxcustom.integrations.mpi._ranks import Ranks
from onnxcustom.runtime import Binding
from onnxcustom.runtime.buffers import allocate, peek, share
from onnxcustom.step.buffers import Group
from onnxcustom.step.graph import APPLY, Step, Values
from onnxcustom.step.objective import Gradient
from onnxcustom.step.stepper import Stepper

IDLE = "idle"
"""The only column in the batch of a rank whose rows have run out, and which adds zeros."""


class SplitStep(Step):
    """The update, as a step whose data is the sum of every rank's `parts`.

    A part is a mean over a rank's batch times the weight behind it, or is such a weight.
    """

    def __init__(self, local: Gradient, seed: int, ranks: Ranks) -> None:
        objective = local.objective
        if len(objective.terms) > 1 and any(t.mask is not None for t in objective.terms.values()):
            raise ValueError(
                "DataParallel cannot be combined with several losses that ignore labels."
            )
        self.columns, self._ranks = objective.data, ranks
        self.dtype = np.result_type(np.float32, *(w.dtype for w in local.weights.values()))
        self.parts: Values = {}
        """What this rank adds to the sums, from the state and its `columns`."""
        self._sums: Values = {}
        super().__init__(self._joined(local), seed, packed=True)

    def _joined(self, local: Gradient) -> Gradient:
        """The gradient on all the ranks' batches together."""
        objective = local.objective
        mass = next(iter(objective.masses.values()))
        rows = op.Squeeze(op.Shape(list(objective.data.values())[-1], end=1))
        joined = copy(local)
        joined.objective = copy(objective)
        joined.objective.data = self._sums
        joined.gradients = self._means(local.gradients, mass, like=local.weights)
        joined.next_statistics = self._means(local.next_statistics, rows, like=local.statistics)
        joined.losses = self._means(local.losses, mass, like=local.losses)
        joined.objective.masses = {name: self._sum(m, ()) for name, m in objective.masses.items()}
        joined.loss = objective.total(joined.losses)
        return joined

    def _sum(self, value: Value, shape: Sequence[Any]) -> Value:
        name = f"sum.{len(self.parts)}"
        self.parts[name] = cast(value, self.dtype)
        self._sums[name] = placeholder(self.dtype, shape)
        return self._sums[name]

    def _means(self, values: Values, weight: Value, like: Values) -> Values:
        weight = cast(weight, self.dtype)
        inverse = 1 / nonzero(self._sum(weight, ()))
        means = {}
        for name, value in values.items():
            total = self._sum(cast(value, self.dtype) * weight, like[name].shape)
            means[name] = cast(total * inverse, value.dtype)
        return means

    def _declare(self, seed: int) -> dict[Value, Value]:
        bound = super()._declare(seed)
        own, key = dict(bound), self.gradient.key
        if key in own:  # each rank draws its dropout masks from a stream of its own
            own[key] += self._ranks.rank * (2**31 // self._ranks.size)
        self.parts = dict(zip(self.parts, substitute(self.parts.values(), own)))
        return bound


class SplitStepper(Stepper):
    """Takes one step a run, together with the other ranks."""

    def __init__(self, step: SplitStep, rows: Rows, ranks: Ranks) -> None:
        super().__init__(step, replace(rows, fields={}))  # the update reads no column
        self._ranks, settings = ranks, step.settings
        device = settings.device
        data, parts = self._feed(step.columns, list(step.parts.values()), rows)
        inputs = {f"state.{name}": value for name, value in step.state.items()} | data
        session = compile_graph(
            inputs, dict(zip(step.parts, parts)), device, settings.n_threads or 1
        )
        self._columns = list(data)

        shapes: Any = {name: step.data[name].shape for name in step.parts}
        layout = Group(shapes, step.dtype)
        self._flat = np.zeros(layout.shape, layout.dtype)
        self._sums = layout.unpack(self._flat)
        # On the host the session writes straight into the buffer that MPI adds up.
        self._parts = {
            name: share(view, device)
            if device.is_host
            else allocate(view.shape, view.dtype, device)
            for name, view in self._sums.items()
        }
        self._gradient = Binding(session)
        self._gradient.bind({}, self._parts)

    def steps_per_run(self, rows: Rows) -> int:
        return 1

    def run(self, batches: Arrays) -> dict[str, float]:
        if IDLE in batches:
            self._flat.fill(0)
        else:
            self._differentiate({key: batches[key][0] for key in self._columns})
        self._ranks.add_up(self._flat)
        sums = {name: view[None] for name, view in self._sums.items()}
        return super().run(sums | {key: array for key, array in batches.items() if key == APPLY})

    def _differentiate(self, batch: Arrays) -> None:
        state = {f"state.{name}": buffer for name, buffer in self._state.items()}
        self._gradient.bind(state | batch)
        self._gradient.run()
        if not self.step.settings.device.is_host:
            for name, part in self._parts.items():
                self._sums[name][...] = peek(part)
