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

AUTO_BATCH = 200
FILTER_SIZE = 0.2
"""What ``relative_steps=True`` stands for: about that of timm's ResNets. A larger one is safer."""
ONE_RATE = ""
"""Stands for a pattern where all the weights have the same learning rate."""
_AS_GIVEN = (
    "trainable", "frozen", "clip_norm", "accumulate", "shuffle", "tol", "n_iter_no_change",
    "early_stopping", "n_threads", "recompute",
)  # fmt: skip
# parameter: (its interval, its type, the one other value that it may have)
_NUMBERS: dict[str, tuple[str, type, Any]] = {
    "clip_norm": ("(0, inf)", Real, None),
    "batch_size": ("[1, inf)", Integral, "auto"),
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
    device: Device
    n_threads: int | None
    recompute: bool
    filter_size: float | None
    """With relative steps, the root mean square that the update sees each filter start at."""

    @classmethod
    def from_params(cls, params: Mapping[str, Any]) -> Settings:
        _check(params)
        lbfgs = is_lbfgs(params["optimizer"])
        update = "sgd" if lbfgs else params["optimizer"]

        def optional(name: str, base: Any) -> Any:
            return None if params[name] is None else copy(choose(name, params[name], base))

        return cls(
            penalty=optional("penalty", BaseLearningPenalty),
            average=optional("average", BaseLearningAverage),
            lbfgs=lbfgs,
            update=copy(choose("optimizer", update, BaseLearningUpdate)),
            schedules=_schedules(params["learning_rate"]),
            mixed_precision=params["precision"] == "mixed",
            batch_size=AUTO_BATCH if params["batch_size"] == "auto" else int(params["batch_size"]),
            filter_size=_filter_size(params["relative_steps"]),
            device=resolve_device(params["device"]),
            **{name: copy(params[name]) for name in _AS_GIVEN},
        )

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
    for name in ("shuffle", "early_stopping", "warm_start", "recompute"):
        if not isinstance(params[name], bool | np.bool_):
            raise ValueError(f"{name} must be True or False, not {params[name]!r}.")
    for name in ("trainable", "frozen"):
        check_patterns(name, params[name])
    if params["precision"] not in ("full", "mixed"):
        raise ValueError(f"precision must be 'full' or 'mixed', not {params['precision']!r}.")
