"""What a step carries from one batch to the next, and what each part of it is called."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Key(NamedTuple):
    """Names a tensor of the state. It is a pair, so no name in a model can clash with a role."""

    weight: str
    """One of the model's tensors; or "", for a number that belongs to the whole step."""
    role: str = ""
    """What is kept for it, such as a slot of the update; or "", for the tensor itself."""

    def __str__(self) -> str:
        return ".".join(filter(None, self))


State = dict[Key, np.ndarray]

# Roles. An update may not have a slot of one of these names.
AVERAGE, ACCUMULATED, GRADIENT = "average", "accumulated", "gradient"
START = "penalty.start"
"""What a penalty measures a weight from. Where a state lacks it, that is the weight as it is."""
SENSITIVITY = "sensitivity"
"""With ``precondition``, the mean square of the outputs' derivatives by a weight."""
SCHEDULE = "schedule"
"""What the roles of a schedule's own state begin with."""

UPDATES = Key("", "optimizer.step")
"""The updates since training began on the present set of weights."""
FIT_ORIGIN, FIT_SPAN = Key("", "fit.origin"), Key("", "fit.span")
"""For a schedule that spans a fit: the updates before that fit, and those in it."""
AVERAGE_COUNT = Key("", "average.count")
ACCUMULATED_MASS = Key("", "accumulated.weight")
MASK_KEY = Key("", "dropout.key")
LOSS_SCALE = Key("", "loss_scale.value")
GOOD_STEPS = Key("", "loss_scale.good_steps")
MEASURED = tuple(Key("", f"{SENSITIVITY}.{name}") for name in ("rows", "mean", "variance"))
"""How many rows the sensitivities were measured on, and the moments of their target."""
