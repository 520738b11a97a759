"""An estimator's parameters, checked and turned into components."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from onnxcustom.analysis.weights import Patterns
from onnxcustom.compiler.pipeline import Mode, Target
from onnxcustom.runtime import Device, resolve_device
from onnxcustom.training.averages import BaseLearningAverage
from onnxcustom.training.base import check_number, check_patterns
from onnxcustom.training.names import choose
from onnxcustom.training.penalties import BaseLearningPenalty
from onnxcustom.training.schedules import BaseLearningRate, as_schedule
from onnxcustom.training.updates import BaseLearningUpdate

AUTOMATIC = {
    "optimizer": "adam",
    "learning_rate": 1e-3,
    "max_iter": 1,
    "batch_size": 200,
    "clip_norm": None,
    "early_stopping": False,
    "precondition": False,
}
"""The parameters that may be "auto", each with a stand-in for until the data is known.

No stand-in conflicts with anything, so only what the user gave can be refused.
"""
GUARD = "guard"
ALL_ROWS = 2**31
"""What ``batch_size=None`` stands for."""
FILTER_SIZE = 0.2
"""What ``relative_steps=True`` stands for: about that of timm's ResNets. A larger one is safer."""
ONE_RATE = ""
"""Stands for a pattern where all the weights have the same learning rate."""
_AS_GIVEN = (
    "trainable", "frozen", "clip_norm", "accumulate", "shuffle", "tol", "n_iter_no_change",
    "n_threads", "precondition", "recompute",
)  # fmt: skip
# parameter: (its interval, its type, the one other value that it may have)
_NUMBERS: dict[str, tuple[str, type, Any]] = {
    "clip_norm": ("(0, inf)", Real, None),
    "max_iter": ("[0, inf)", Integral, ...),
    "batch_size": ("[1, inf)", Integral, None),
    "accumulate": ("[1, inf)", Integral, ...),
    "tol": ("[0, inf)", Real, None),
    "n_iter_no_change": ("[1, inf)", Integral, np.inf),
    "validation_fraction": ("(0, 1)", Real, ...),
    "n_threads": ("[1, inf)", Integral, None),
}


@dataclass(frozen=True)
class Settings:
    """How to train. The components are private copies."""

    trainable: Patterns
    frozen: Patterns
    penalty: BaseLearningPenalty | None
    lbfgs: bool
    """If set, there is no step, and `update` and `schedules` are not used."""
    update: BaseLearningUpdate
    schedules: dict[str, BaseLearningRate]
    """By the pattern of their weights."""
    clip_norm: float | None
    average: BaseLearningAverage | None
    mixed_precision: bool
    batch_size: int
    accumulate: int
    shuffle: bool
    tol: float | None
    n_iter_no_change: float
    early_stopping: bool
    guard: bool
    precondition: bool
    device: Device
    n_threads: int | None
    recompute: bool
    filter_size: float | None
    """With relative steps, the root mean square that the update sees each filter start at."""

    @classmethod
    def from_params(cls, params: Mapping[str, Any]) -> Settings:
        params = {**params, **{k: x for k, x in AUTOMATIC.items() if is_auto(params[k])}}
        _check(params)
        lbfgs = is_lbfgs(params["optimizer"])
        rates = 0 if lbfgs and params["learning_rate"] is None else params["learning_rate"]
        update = "sgd" if lbfgs else params["optimizer"]

        def optional(name: str, base: Any) -> Any:
            return None if params[name] is None else copy(choose(name, params[name], base))

        return cls(
            penalty=optional("penalty", BaseLearningPenalty),
            average=optional("average", BaseLearningAverage),
            lbfgs=lbfgs,
            update=copy(choose("optimizer", update, BaseLearningUpdate)),
            schedules=_schedules(rates),
            mixed_precision=params["precision"] == "mixed",
            batch_size=int(params["batch_size"] or ALL_ROWS),
            early_stopping=params["early_stopping"] not in (False, GUARD),
            guard=params["early_stopping"] == GUARD,
            filter_size=_filter_size(params["relative_steps"]),
            device=resolve_device(params["device"]),
            **{name: copy(params[name]) for name in _AS_GIVEN},
        )

    @property
    def restores(self) -> bool:
        """Whether validation decides which epoch's weights a fit ends with."""
        return self.early_stopping or self.guard

    @property
    def spans_fit(self) -> bool:
        """Whether a schedule has to know how many updates the fit takes."""
        return any(schedule.spans_fit for schedule in self.schedules.values())

    def target(self, mode: Mode = "inference", batch_size: int = 1) -> Target:
        """What to compile for. Only training has mixed precision, or computes anything again."""
        mixed = self.mixed_precision and mode == "training"
        again = bool(self.recompute) and mode == "training"
        return Target(self.device, self.n_threads, mode, mixed, batch_size, again)


def _schedules(rates: Any) -> dict[str, BaseLearningRate]:
    if not isinstance(rates, Mapping):
        return {ONE_RATE: copy(as_schedule("learning_rate", rates))}
    if not rates or not all(isinstance(pattern, str) and pattern for pattern in rates):
        raise ValueError(
            "a dict as learning_rate must have names or patterns of weights as its keys, such as "
            f"{{'head.*': 1e-3, '*': 1e-4}}, not {list(rates)}."
        )
    return {k: copy(as_schedule(f"learning_rate[{k!r}]", rate)) for k, rate in rates.items()}


def _filter_size(given: Any) -> float | None:
    if isinstance(given, bool | np.bool_):
        return FILTER_SIZE if given else None
    check_number("relative_steps, unless it is True or False,", given, "(0, inf)")
    return float(given)


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def is_lbfgs(optimizer: Any) -> bool:
    return isinstance(optimizer, str) and optimizer.lower() == "lbfgs"


def check_setting(name: str, value: Any) -> None:
    """Raise unless a numeric parameter may have this value."""
    interval, kind, other = _NUMBERS[name]
    if not (isinstance(value, type(other)) and value == other):
        check_number(name, value, interval, kind)


def _check(params: Mapping[str, Any]) -> None:
    for name in _NUMBERS:
        check_setting(name, params[name])
    if not isinstance(given := params["early_stopping"], bool | np.bool_) and given != GUARD:
        raise ValueError(f"early_stopping must be True, False, 'guard' or 'auto', not {given!r}.")
    for name in ("shuffle", "precondition", "warm_start", "recompute"):
        if not isinstance(params[name], bool | np.bool_):
            raise ValueError(f"{name} must be True or False, not {params[name]!r}.")
    for name in ("trainable", "frozen"):
        check_patterns(name, params[name])
    if params["precision"] not in ("full", "mixed"):
        raise ValueError(f"precision must be 'full' or 'mixed', not {params['precision']!r}.")
