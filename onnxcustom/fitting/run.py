"""All that training has produced so far, as plain data. Pickles and checkpoints hold this."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from onnxcustom.data.rows import Arrays, Field
from onnxcustom.frontend.source import Source
from onnxcustom.passes.modes import switch_to_inference
from onnxcustom.step.graph import AVERAGE, AVERAGE_COUNT, RANDOM_KEY, Step
from onnxcustom.step.objective import Task
from onnxcustom.training.updates import slot_units

Record = dict[str, Any]


@dataclass(frozen=True)
class Patience:
    """The progress of the loss that decides when to stop, within one call of ``fit``."""

    best_loss: float = math.inf
    stale_epochs: int = 0
    best_state: Arrays | None = None
    """With early stopping, the learned tensors and their averages at the best epoch."""


@dataclass(frozen=True)
class Run:
    """A moment in a training run. Its arrays are never written to."""

    source: Source
    task: Task
    seed: int
    fields: dict[str, Field]
    state: Arrays = field(default_factory=dict)
    """The step's state by tensor. Learned tensors have the model's own names."""
    weights: tuple[str, ...] = ()
    """The names of the weights that have been trained."""
    optimizer: tuple[Any, ...] = ()
    """The kind of update, the kind of average, and the weights that the state was made for.

    Another average starts afresh by itself. With any other change, all but the weights does.
    """
    history: list[Record] = field(default_factory=list)
    patience: Patience = Patience()

    @cached_property
    def raw(self) -> Arrays:
        """The model's tensors that training has changed: weights and running statistics."""
        return {name: array for name, array in self.state.items() if name in self.source.arrays}

    @cached_property
    def learned(self) -> Arrays:
        """Those tensors as predictions use them: averaged, once an average has started."""
        if not self.state.get(AVERAGE_COUNT):
            return self.raw
        return {name: self.state.get(f"{name}.{AVERAGE}", a) for name, a in self.raw.items()}

    def prepared_for(self, step: Step) -> Run:
        """The run with the whole of a step's state."""
        settings, weights = step.settings, tuple(step.gradient.weights)
        update, average = type(settings.update).__name__, type(settings.average).__name__
        optimizer, kept = (update, average, *sorted(weights)), self.state
        if (update, *optimizer[2:]) != self.optimizer[:1] + self.optimizer[2:]:
            kept = self.raw | {name: array for name, array in kept.items() if name == RANDOM_KEY}
        elif average != self.optimizer[1]:
            averages = {AVERAGE_COUNT, *(f"{name}.{AVERAGE}" for name in self.raw)}
            kept = {name: array for name, array in kept.items() if name not in averages}
        trained = tuple(dict.fromkeys(self.weights + weights))
        state = self.raw | step.start(kept) | _converted_slots(kept, step)
        return replace(self, state=state, weights=trained, optimizer=optimizer)

    def ended(self, best: Arrays | None) -> Run:
        """The run as ``fit`` leaves it, with the `best` tensors put back if there are any."""
        return replace(self, state=self.state | best if best else self.state, patience=Patience())

    def to_onnx(self) -> onnx.ModelProto:
        model = self.source.to_onnx(self.learned)
        switch_to_inference(model)
        return model


def _converted_slots(state: Arrays, step: Step) -> Arrays:
    """The slots whose units a change of settings has changed, and a note of the new units."""
    converted = {}
    for slot, unit in slot_units(step.settings.update).items():
        key = f"optimizer.unit.{slot}"
        converted[key] = np.array(unit, float)
        if (ratio := float(state.get(key, unit)) / unit) != 1:
            for name in (f"{weight}.{slot}" for weight in step.gradient.weights):
                converted[name] = np.asarray(state[name] * ratio, state[name].dtype)
    return converted
