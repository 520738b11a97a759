"""All that training has produced so far, as plain data. Pickles and checkpoints hold this."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import onnx

from onnxcustom.adapters import to_onnx
from onnxcustom.analysis.verdicts import Verdicts
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.data.rows import Arrays, Field
from onnxcustom.fitting.warm_start import Optimizer, earlier_updates, warm_state
from onnxcustom.frontend.copies import rounded_back
from onnxcustom.passes.modes import switch_to_inference
from onnxcustom.step.gradient import Gradient
from onnxcustom.step.graph import StepGraph
from onnxcustom.step.state import AVERAGE, AVERAGE_COUNT, SENSITIVITY, START, Key, State

Record = dict[str, Any]


@dataclass(frozen=True)
class Patience:
    """The progress of the loss that decides when to stop, within one call of ``fit``."""

    best_loss: float = math.inf
    """With early stopping by a score, minus the best score."""
    stale_epochs: int = 0
    best_state: State | None = None
    """With early stopping, the learned tensors and their averages at the best epoch."""
    epochs: int = 0
    """Those that the call has run, with those before the checkpoint that it has resumed."""
    best_epoch: int | None = None
    """That of `best_state`."""
    start: Record | None = None
    """The validation before the first epoch, if there was one."""
    best_parts: np.ndarray | None = None
    """For the guard, the validation loss of the best epoch, part by part."""


@dataclass(frozen=True)
class Choices:
    """What the parameters that are "auto" have become, as plain data."""

    values: dict[str, Any] = field(default_factory=dict)
    purpose: str = ""
    """The kind of call that they were made for. Without one, they stand for every later call."""


@dataclass(frozen=True)
class Run:
    """A moment in a training run. Its arrays are never written to."""

    bundle: Bundle
    task: Any
    """A ``tasks.base.Task``."""
    seed: int
    fields: dict[str, Field]
    state: State = field(default_factory=dict)
    weights: tuple[str, ...] = ()
    """The names of the weights that have been trained."""
    optimizer: Optimizer = field(default_factory=Optimizer)
    history: list[Record] = field(default_factory=list)
    choices: Choices = field(default_factory=Choices)
    patience: Patience = Patience()
    start: Record | None = None
    """The `Patience.start` of the last call."""
    best_epoch: int | None = None
    """The epoch whose tensors the last call has put back, if it has."""
    verdicts: Verdicts = field(default_factory=Verdicts)

    @cached_property
    def raw(self) -> Arrays:
        """The model's tensors that training has changed: weights and running statistics."""
        return {key.weight: array for key, array in self.state.items() if not key.role}

    @cached_property
    def learned(self) -> Arrays:
        """Those tensors as predictions use them: averaged, once an average has started."""
        if not self.state.get(AVERAGE_COUNT):
            return self.raw
        return {name: self.state.get(Key(name, AVERAGE), a) for name, a in self.raw.items()}

    @cached_property
    def served(self) -> State:
        """`learned` by key."""
        return {Key(name): array for name, array in self.learned.items()}

    @cached_property
    def deployed(self) -> Run | None:
        """If the export rounds what was learned, to integers or half floats, a run of that export.

        Its weights are constants. The runtime picks its integer kernels by which operands are
        constants, and they differ in how they round and overflow.
        """
        bundle, merged = self.bundle, self.bundle.mergeable
        changed = {*self.raw, *(bundle.place_of(name)[0] for name in merged)}
        if all(bundle.arrays[name].dtype in (np.float32, np.float64) for name in changed):
            return None
        arrays = bundle.as_stored(rounded_back(bundle, self.learned))
        branches = {name: scale for name, scale in bundle.adapted.items() if name not in merged}
        bundle = replace(bundle, arrays={**bundle.arrays, **arrays}, adapted=branches)
        return replace(self, bundle=bundle, state={})

    @cached_property
    def identity(self) -> object:
        """Equal only to itself, which tells a cache that the weights are the same."""
        return object()

    @property
    def initial(self) -> Arrays:
        """The tensors of `raw`, as the model had them before training."""
        return {name: self.bundle.arrays[name] for name in self.raw}

    def earlier_updates(self, gradient: Gradient) -> dict[str, int]:
        """Count the updates that each weight had before training began on this gradient's."""
        new = Optimizer.of(gradient.settings, gradient.weights)
        return earlier_updates(self.state, self.optimizer, new)

    def prepared_for(self, step: StepGraph) -> Run:
        """Give the run the whole of a step's state."""
        optimizer = Optimizer.of(step.settings, step.gradient.weights)
        state = warm_state(self.state, self.optimizer, step)
        return self.with_optimizer(optimizer, step.gradient, state)

    def with_optimizer(self, optimizer: Optimizer, gradient: Gradient, state: State) -> Run:
        """Put an optimizer's `state` in place of the last one's, to train a gradient's weights.

        The tensors and their sensitivities stay, and so do their starts if the penalty reads them.
        """
        penalty = gradient.settings.penalty
        roles = ("", START) if penalty is not None and penalty.from_start else ("",)
        kept = {
            k: a for k, a in self.state.items() if k.role in roles or k.role.startswith(SENSITIVITY)
        }
        trained = tuple(dict.fromkeys((*self.weights, *(key.weight for key in gradient.weights))))
        run = replace(self, state=kept | state, weights=trained, optimizer=optimizer)
        return replace(run, verdicts=gradient.choice.verdicts)

    def ended(self, patience: Patience, *, restore_best: bool) -> Run:
        """Return the run as ``fit`` leaves it."""
        best = patience.best_state if restore_best else None
        return replace(
            self,
            state=self.state | best if best else self.state,
            patience=Patience(),
            start=patience.start,
            best_epoch=patience.best_epoch if best else None,
        )

    def to_onnx(self, adapters: str = "auto", external: Arrays | None = None) -> onnx.ModelProto:
        model = to_onnx(self.bundle, self.learned, adapters, external)
        switch_to_inference(model)
        return model
