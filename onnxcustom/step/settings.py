"""An estimator's parameters, checked and turned into components."""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from onnxcustom.analysis.weights import Patterns
from onnxcustom.runtime import Device, resolve_device
from onnxcustom.training.averages import BaseLearningAverage
from onnxcustom.training.base import check_number, choose
from onnxcustom.training.penalties import L1, BaseLearningPenalty, ElasticNet
from onnxcustom.training.schedules import BaseLearningRate, as_schedule
from onnxcustom.training.updates import BaseLearningUpdate

AUTO_BATCH = 200
_AS_GIVEN = (
    "trainable", "frozen", "clip_norm", "accumulate", "shuffle", "tol", "n_iter_no_change",
    "early_stopping", "n_threads",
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
    """If set, there is no step, and `update` and `schedule` are not used."""
    update: BaseLearningUpdate
    schedule: BaseLearningRate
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

    @classmethod
    def from_params(cls, params: Mapping[str, Any]) -> Settings:
        _check(params)
        lbfgs = is_lbfgs(params["optimizer"])
        update = "sgd" if lbfgs else params["optimizer"]

        def optional(name: str, base: Any) -> Any:
            return None if params[name] is None else copy(choose(name, params[name], base))

        settings = cls(
            penalty=optional("penalty", BaseLearningPenalty),
            average=optional("average", BaseLearningAverage),
            lbfgs=lbfgs,
            update=copy(choose("optimizer", update, BaseLearningUpdate)),
            schedule=copy(as_schedule("learning_rate", params["learning_rate"])),
            mixed_precision=params["precision"] == "mixed",
            batch_size=AUTO_BATCH if params["batch_size"] == "auto" else int(params["batch_size"]),
            device=resolve_device(params["device"]),
            **{name: params[name] for name in _AS_GIVEN},
        )
        if lbfgs:
            _check_lbfgs(params, settings.penalty)
        return settings


def is_lbfgs(optimizer: Any) -> bool:
    return isinstance(optimizer, str) and optimizer.lower() == "lbfgs"


def _check_lbfgs(params: Mapping[str, Any], penalty: BaseLearningPenalty | None) -> None:
    kinked = isinstance(penalty, L1) or (isinstance(penalty, ElasticNet) and penalty.l1_ratio > 0)
    conflicts = {
        "penalty": kinked and "needs a smooth penalty, such as L2",
        "learning_rate": not isinstance(params["learning_rate"], Real) and "sizes its own steps",
        "clip_norm": params["clip_norm"] is not None and "needs the exact gradient",
        "precision": params["precision"] != "full" and "needs the exact gradient",
        "average": params["average"] is not None and "leaves no noise to average out",
        "accumulate": params["accumulate"] > 1 and "takes all the rows at once already",
    }
    for name, reason in conflicts.items():
        if reason:
            raise ValueError(
                f"optimizer='lbfgs' cannot be combined with {name}={params[name]!r}: it {reason}."
            )


def check_setting(name: str, value: Any) -> None:
    """Raise unless a numeric parameter may have this value."""
    interval, kind, other = _NUMBERS[name]
    if not (isinstance(value, type(other)) and value == other):
        check_number(name, value, interval, kind)


def _check(params: Mapping[str, Any]) -> None:
    for name in _NUMBERS:
        check_setting(name, params[name])
    for name in ("shuffle", "early_stopping", "warm_start"):
        if not isinstance(params[name], bool | np.bool_):
            raise ValueError(f"{name} must be True or False, not {params[name]!r}.")
    for name in ("trainable", "frozen"):
        patterns = params[name]
        listed = isinstance(patterns, list | tuple | set) and all(
            isinstance(p, str) for p in patterns
        )
        if not (listed or patterns is None or isinstance(patterns, str)):
            raise ValueError(f"{name} must be a list of names or patterns, not {patterns!r}.")
    if params["precision"] not in ("full", "mixed"):
        raise ValueError(f"precision must be 'full' or 'mixed', not {params['precision']!r}.")
