"""What is minimised, on one batch: the task's losses and the penalty, and their gradient."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Protocol

import numpy as np

from onnxcustom.analysis.weights import find_weights, select
from onnxcustom.autodiff.sweep import Blocked, backward, lower
from onnxcustom.data.rows import BATCH, WEIGHT, Field
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.graph import Value, constant, op, placeholder
from onnxcustom.graph.builder import values_of
from onnxcustom.graph.rewriting import substitute
from onnxcustom.graph.tensors import cast, mean
from onnxcustom.passes.modes import for_training, running_statistics
from onnxcustom.passes.precision import with_half_products
from onnxcustom.passes.recognition import recognise_layers
from onnxcustom.step.network import Network
from onnxcustom.step.settings import Settings
from onnxcustom.training.base_loss import weighted_mean


@dataclass(frozen=True)
class Term:
    """One named loss."""

    prediction: Value
    """The tensor of the model that it judges."""
    losses: Value
    """One or more for each row, or a scalar for the whole batch."""
    share: float = 1.0
    mask: Value | None = None
    """Ones and zeros in the shape of `losses`, where some elements are to be ignored."""


class Task(Protocol):
    """What an estimator wants of a model. It is stored in pickles, so it holds only plain data."""

    def predictions(self, network: Network) -> dict[str, Value]:
        """What is computed for the user, each with the rows as its first axis."""

    def terms(self, network: Network, data: Mapping[str, Value]) -> dict[str, Term]:
        """The losses, from the model and the columns of the data."""


class Objective:
    """A task's losses on a network, as a function of the columns and the stored tensors."""

    def __init__(self, network: Network, task: Task, fields: Mapping[str, Field]) -> None:
        self.network = network
        self.data = {key: field.placeholder() for key, field in fields.items()} | network.data
        self.terms = task.terms(network, self.data)
        self.losses: dict[str, Value] = {}
        """The weighted mean of each term."""
        self.masses: dict[str, Value] = {}
        """The total weight behind each mean."""
        for name, term in self.terms.items():
            self.losses[name], self.masses[name] = self._mean(name, term)

    def _mean(self, name: str, term: Term) -> tuple[Value, Value]:
        losses, weights = term.losses, self.data.get(WEIGHT)
        if weights is not None and BATCH not in losses.shape[:1]:
            raise ValueError(
                f"the loss {name!r} is one number for the whole batch, so rows cannot be "
                "weighted. Give it one value for each row, or leave out the weights."
            )
        if term.mask is not None and weights is not None:
            spread = op.Unsqueeze(weights, list(range(weights.rank, term.mask.rank)))
            weights = term.mask * cast(spread, term.mask.dtype)
        weights = term.mask if weights is None else weights
        if weights is not None:
            return weighted_mean(losses, weights)
        rows = op.Squeeze(op.Shape(list(self.data.values())[-1], end=1))
        return mean(losses), cast(rows, losses.dtype)

    def total(self, losses: Mapping[str, Value]) -> Value:
        return add_up(loss * self.terms[name].share for name, loss in losses.items())


def add_up(values: Iterable[Value]) -> Value:
    """The sum, in the type of the first."""
    return reduce(lambda a, b: a + cast(b, a.dtype), values)


class Gradient:
    """An objective in training mode, differentiated by the weights that the settings choose."""

    def __init__(self, objective: Objective, settings: Settings) -> None:
        self.objective, self.settings = objective, settings
        stored = objective.network.graph.stored
        chosen, self.biases = _choose_weights(objective, settings)
        running = set(running_statistics(objective.losses.values()))
        self.statistics = {name: Value(v.type) for name, v in stored.items() if v in running}
        weights = {name: Value(stored[name].type) for name in chosen if stored[name] not in running}
        self.key = placeholder(np.int64)
        """Seeds the dropout masks."""
        self.scale = placeholder(np.float32) if settings.mixed_precision else None
        """Multiplies the loss, so that small float16 gradients survive; it is divided out again."""
        opened = {stored[name]: value for name, value in (weights | self.statistics).items()}
        losses = recognise_layers(substitute(objective.losses.values(), opened))
        losses, updated = for_training(losses, self.key)
        forward = [*losses, *(updated[value] for value in self.statistics.values())]
        if self.scale is not None:
            forward = with_half_products(forward)
        forward = lower(forward, weights.values())
        self.losses = dict(zip(objective.losses, forward))
        self.next_statistics = dict(zip(self.statistics, forward[len(losses) :]))
        self.loss = objective.total(self.losses)
        self.gradients = self._differentiate(weights)
        self.weights = {name: weights[name] for name in self.gradients}
        self.closed = {w: stored[name] for name, w in weights.items() if name not in self.weights}
        """The weights that turned out to get no gradient, with the constants to put back."""
        self.is_random = self.key in values_of([self.loss])

    def _differentiate(self, weights: Mapping[str, Value]) -> dict[str, Value]:
        scale = self.scale
        seed = constant(1, self.loss.dtype) if scale is None else cast(scale, self.loss.dtype)
        try:
            found = backward([(self.loss, seed)], list(weights.values()))
        except Blocked as blocked:
            advice = "Pass frozen={} to train only what comes after, or register a rule."
            raise blocked.explained(weights, advice) from None
        gradients = {name: g for name, g in zip(weights, found) if g is not None}
        if not gradients:
            raise UnsupportedModelError(f"no gradient reaches the weights {list(weights)}.")
        if scale is None:
            return gradients
        return {name: g * cast(1 / scale, g.dtype) for name, g in gradients.items()}

    def penalty(self) -> tuple[Value | None, dict[str, Value]]:
        """The penalty, if there is one, and its gradient by the weights that it applies to."""
        penalty = self.settings.penalty
        if penalty is None:
            return None, {}
        penalised = {name: w for name, w in self.weights.items() if name not in self.biases}
        parts = {name: penalty.graph(weight=w) for name, w in penalised.items()}
        value = add_up(part["penalty"] for part in parts.values()) if parts else None
        return value, {name: part["gradient"] for name, part in parts.items()}


def _choose_weights(objective: Objective, settings: Settings) -> tuple[list[str], set[str]]:
    network = objective.network
    predictions = [term.prediction for term in objective.terms.values()]
    found = find_weights(network.graph, predictions, network.producer)
    chosen = select(found, settings.trainable, settings.frozen)
    if settings.trainable is None:
        chosen = [name for name in chosen if name not in network.source.frozen]
    if not chosen and (settings.frozen or settings.trainable is not None):
        raise ValueError("trainable and frozen leave no weight to train.")
    if not chosen:
        last = ", ".join(str(value.node) for value in predictions if value.node is not None)
        raise UnsupportedModelError(
            f"the model has no weights that a gradient could reach from {last or 'its output'}. "
            "Trees, kernel machines and integer layers cannot be trained by gradient descent"
            + (
                f"; to train other stored tensors, name them in trainable: {list(found)}."
                if found
                else "."
            )
        )
    return chosen, {name for name in chosen if found[name].is_bias}
