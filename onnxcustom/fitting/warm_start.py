"""What a step takes over from the state of an earlier one, whose settings may have been others.

As in ``torch.optim``, a frozen weight keeps its slots, and each weight counts its own updates.
Schedules start again with each new set of weights, which is a new phase of training.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

import numpy as np

from onnxcustom.step.graph import StepGraph
from onnxcustom.step.settings import Settings
from onnxcustom.step.state import (
    AVERAGE,
    AVERAGE_COUNT,
    MASK_KEY,
    SCHEDULE,
    START,
    UPDATES,
    Key,
    State,
)

_EARLIER = "optimizer.earlier."
"""Followed by the name of a weight: its updates in earlier phases, if it had any."""


@dataclass(frozen=True)
class Optimizer:
    """What a state was made for: the kinds of update and of average, and the weights."""

    update: str = ""
    average: str = ""
    weights: tuple[str, ...] = ()

    @classmethod
    def of(cls, settings: Settings, weights: Iterable[Key]) -> Optimizer:
        update = type(settings.optimizer).__name__
        if settings.relative_steps is not None:  # its slots are in other units
            update += f" on filters of size {settings.relative_steps}"
        update += ", preconditioned" * settings.precondition
        return cls(
            update, type(settings.average).__name__, tuple(sorted(k.weight for k in weights))
        )


def earlier_updates(state: State, old: Optimizer, new: Optimizer) -> dict[str, int]:
    """Count the updates that each weight had before the phase that `new` is for, if any."""
    if new.update != old.update:
        return {}
    noted = (key for key in state if not key.weight and key.role.startswith(_EARLIER))
    counts = Counter({key.role.removeprefix(_EARLIER): int(state[key]) for key in noted})
    if new.weights != old.weights:
        counts += Counter(dict.fromkeys(old.weights, int(state.get(UPDATES, 0))))
    return counts


def warm_state(state: State, old: Optimizer, step: StepGraph) -> State:
    """Build a step's whole state from an earlier one, keeping the slots of frozen weights."""
    settings = step.settings
    new = Optimizer.of(settings, step.gradient.weights)
    if new.update != old.update:
        state = {k: a for k, a in state.items() if k.role in ("", START) or k == MASK_KEY}
        old = Optimizer(new.update)
    if new.average != old.average or not {*old.weights} <= {*new.weights}:
        state = {k: a for k, a in state.items() if k.role != AVERAGE and k != AVERAGE_COUNT}
    elif state.get(AVERAGE_COUNT):  # the average of a weight that was frozen is that weight
        state = {Key(k.weight, AVERAGE): w for k, w in step.gradient.weights.items()} | state
    earlier = earlier_updates(state, old, new)
    if new.weights != old.weights:
        state = {k: a for k, a in state.items() if k != UPDATES and not _is_of_a_schedule(k)}
    slots = settings.optimizer.slots
    aside = {key: array for key, array in state.items() if key.weight and key.role in slots}
    whole = aside | step.start(state)
    whole |= {Key("", _EARLIER + name): np.array(n, np.int64) for name, n in earlier.items()}
    return whole | _converted_slots(state, settings, aside)


def _is_of_a_schedule(key: Key) -> bool:
    return not key.weight and key.role.startswith(SCHEDULE)


def _converted_slots(state: State, settings: Settings, slots: Collection[Key]) -> State:
    """Convert the slots whose units a change of settings has changed, and note the new units."""
    converted = {}
    for slot, unit in settings.optimizer.slot_units().items():
        note = Key("", f"optimizer.unit.{slot}")
        converted[note] = np.array(unit, float)
        if (ratio := float(state.get(note, unit)) / unit) != 1:
            for key in (key for key in slots if key.role == slot):
                converted[key] = np.asarray(state[key] * ratio, state[key].dtype)
    return converted
