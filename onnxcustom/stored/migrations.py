"""Reading what earlier formats stored."""

from __future__ import annotations

from collections.abc import Container, Mapping
from typing import Any

import numpy as np

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.fitting.run import Choices
from onnxcustom.step.state import Key, State

_GENERAL = (
    "optimizer.step", "optimizer.unit.", "schedule.", "average.count", "accumulated.weight",
    "dropout.key", "loss_scale.value", "loss_scale.good_steps",
)  # fmt: skip
"""How the names of the numbers that belong to no tensor start."""


def earlier_choices(options: Any) -> Choices:
    """Return what an estimator's "auto" stood for in formats 1 and 2, which stored no choices."""
    values = {"batch_size": options._earlier_batch_size, "precondition": False}
    return Choices(options._earlier_defaults | values)


def bundle_of(stored: Mapping[str, Any]) -> Bundle:
    """Rebuild a stored bundle. Its field ``kept`` has given way to the run's verdicts."""
    return Bundle(**{name: value for name, value in stored.items() if name != "kept"})


def state_of(stored: Mapping[Any, np.ndarray], tensors: Container[str]) -> State:
    """A stored state by key. `tensors` are the names in the model."""
    return {
        _parsed(name, array, tensors) if isinstance(name, str) else Key(*name): array
        for name, array in stored.items()
    }


def _parsed(name: str, array: np.ndarray, tensors: Container[str]) -> Key:
    """Format 1 joined a tensor's name and a role with a dot. The longest such name is meant."""
    weight = name
    while weight and weight not in tensors:
        weight = weight.rpartition(".")[0]
    is_general = name.startswith(_GENERAL) and weight != name and array.shape == ()
    return Key("", name) if is_general or not weight else Key(weight, name[len(weight) + 1 :])
