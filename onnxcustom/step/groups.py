"""Dividing the trained weights by their learning rate and their update."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from itertools import product

from onnxcustom.analysis.weights import Weight
from onnxcustom.messages import few, hint
from onnxcustom.step.gradient import Gradient
from onnxcustom.step.parameters import ONE_RATE
from onnxcustom.step.state import Key
from onnxcustom.training import AdamW, BaseLearningRate, BaseLearningUpdate


@dataclass(frozen=True)
class WeightGroup:
    """Weights that share a learning rate and an update, as in one of PyTorch's parameter groups."""

    name: str
    """The pattern of its rate. Groups of one name share their schedule's state."""
    weights: tuple[Key, ...]
    schedule: BaseLearningRate
    update: BaseLearningUpdate
    earlier: int = 0
    """The updates that these weights had before the set of trained weights last changed."""


def weight_groups(gradient: Gradient, earlier: Mapping[str, int]) -> list[WeightGroup]:
    """Make the groups, in the order of their patterns."""
    schedules = gradient.settings.learning_rate
    by_rate, by_update = _by_rate(gradient), _by_update(gradient)
    counts = sorted({0, *earlier.values()})
    groups = []
    for (pattern, rated), (update, ruled), count in product(by_rate.items(), by_update, counts):
        names = {name for name in rated & ruled if earlier.get(name, 0) == count}
        if keys := tuple(key for key in gradient.weights if key.weight in names):
            groups.append(WeightGroup(pattern, keys, schedules[pattern], update, count))
    return groups


def _by_rate(gradient: Gradient) -> dict[str, set[str]]:
    """Find the weights that each pattern is the first to match, frozen ones too."""
    known, patterns = gradient.choice.weights, gradient.settings.learning_rate
    if ONE_RATE in patterns:
        return {ONE_RATE: set(known)}
    left, found = set(known), {}
    for pattern in patterns:
        found[pattern] = _matching("learning_rate", pattern, known) & left
        if not found[pattern] and pattern != "*":
            raise ValueError(
                f"learning_rate: earlier patterns take all the weights that {pattern!r} matches. "
                "The first that matches counts, so put it before them."
            )
        left -= found[pattern]
    if unrated := [key.weight for key in gradient.weights if key.weight in left]:
        raise ValueError(
            f"learning_rate: no pattern matches {few(unrated)}. End it with '*', or freeze them."
        )
    return found


def _by_update(gradient: Gradient) -> list[tuple[BaseLearningUpdate, set[str]]]:
    known, update = gradient.choice.weights, gradient.settings.optimizer
    if not isinstance(update, AdamW) or not update.exclude:
        return [(update, set(known))]
    patterns = [update.exclude] if isinstance(update.exclude, str) else update.exclude
    spared = {name for pattern in patterns for name in _matching("exclude", pattern, known)}
    return [(update, known.keys() - spared), (copy(update).set_params(weight_decay=0), spared)]


def _matching(setting: str, pattern: str, known: Mapping[str, Weight]) -> set[str]:
    if pattern in known:
        return {pattern}
    if names := {name for name, weight in known.items() if weight.matches(pattern)}:
        return names
    near = [name for w in known.values() if w.is_parameter for name in (w.name, *w.readers)]
    raise ValueError(f"{setting}: no weight matches {pattern!r}. {hint(pattern, near)}")
