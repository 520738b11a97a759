"""The one table of the parameters that all estimators share."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from copy import copy
from dataclasses import KW_ONLY, dataclass, field, fields
from numbers import Integral, Real
from typing import Any, TypeVar, dataclass_transform

import numpy as np

from onnxcustom.runtime import resolve_device
from onnxcustom.training.averages import BaseLearningAverage
from onnxcustom.training.base import check_number, check_patterns
from onnxcustom.training.base_loss import BaseLearningLoss
from onnxcustom.training.names import choose
from onnxcustom.training.penalties import BaseLearningPenalty
from onnxcustom.training.schedules import as_schedule
from onnxcustom.training.updates import BaseLearningUpdate

GUARD = "guard"
ONE_RATE = ""
"""Stands for a pattern where all the weights have the same learning rate."""
FILTER_SIZE = 0.2
"""What ``relative_steps=True`` stands for: about that of timm's ResNets. A larger one is safer."""

Read = Callable[[str, Any], Any]
Class = TypeVar("Class", bound=type)


@dataclass(frozen=True)
class Parameter:
    """A row of the table. An estimator's own parameters, which its task checks, have this one."""

    read: Read = lambda name, value: value
    """Checks a value, and gives it in the form that `Settings` holds."""
    stand_in: Any = ...
    """Marks one that `resolve` chooses. Until then "auto" is this, which conflicts with nothing."""
    component: Any = None
    """The base class of the components that it may name."""
    recompiles: bool = True
    """Whether a change calls for a new step. Only these are in `Settings`."""
    builds_model: bool = False
    """Whether a change makes another model, so that training cannot go on."""
    identifies_run: bool = True
    """Whether a checkpoint refuses to resume after a change."""
    same_on_ranks: bool = True
    """Whether the processes of a data-parallel fit must agree on it."""


def parameter(default: Any, read: Read = Parameter.read, **facts: Any) -> Any:
    """Declare a parameter with its default, its constraint and the other fields of `Parameter`."""
    return field(default=default, metadata={"row": Parameter(read, **facts)})


@dataclass_transform(kw_only_default=True, eq_default=False)
def with_parameters(cls: Class) -> Class:
    """Give an estimator a constructor that takes its base's parameters and its annotated ones.

    Parameters
    ----------
    cls : type
        A subclass of `OnnxEstimator`. Its task finds the new parameters in ``configured``.

    Examples
    --------
    >>> from onnxcustom.extending import OnnxEstimator, with_parameters
    >>> @with_parameters
    ... class Ranker(OnnxEstimator):
    ...     margin: float = 1.0
    >>> Ranker(margin=2.0, max_iter=5)
    Ranker(margin=2.0, max_iter=5)
    """
    dataclass(cls, repr=False, eq=False, kw_only=True)
    return cls


def is_auto(value: Any) -> bool:
    return isinstance(value, str) and value == "auto"


def is_lbfgs(optimizer: Any) -> bool:
    return isinstance(optimizer, str) and optimizer.lower() == "lbfgs"


def _number(interval: str, kind: type = Integral, *others: Any) -> Read:
    def read(name: str, value: Any) -> Any:
        if not any(isinstance(value, type(other)) and value == other for other in others):
            check_number(name, value, interval, kind)
        return value

    return read


def _flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise ValueError(f"{name} must be True or False, not {value!r}.")
    return bool(value)


def _stopping(name: str, value: Any) -> bool | str:
    if not isinstance(value, bool | np.bool_) and value != GUARD:
        raise ValueError(f"{name} must be True, False, 'guard' or 'auto', not {value!r}.")
    return value if isinstance(value, str) else bool(value)


def _precision(name: str, value: Any) -> str:
    if value not in ("full", "mixed", "int8"):
        raise ValueError(f"{name} must be 'full', 'mixed' or 'int8', not {value!r}.")
    return str(value)


def _patterns(name: str, value: Any) -> Any:
    check_patterns(name, value)
    return copy(value)


def _component(name: str, value: Any) -> Any:
    return None if value is None else copy(choose(name, value, TABLE[name].component))


def _optimizer(name: str, value: Any) -> Any:
    return "lbfgs" if is_lbfgs(value) else copy(choose(name, value, BaseLearningUpdate))


def _rates(name: str, rates: Any) -> dict[str, Any]:
    """Return a schedule for each pattern of weights."""
    if not isinstance(rates, Mapping):
        return {ONE_RATE: copy(as_schedule(name, rates))}
    if not rates or not all(isinstance(pattern, str) and pattern for pattern in rates):
        raise ValueError(
            f"a dict as {name} must have names or patterns of weights as its keys, such as "
            f"{{'head.*': 1e-3, '*': 1e-4}}, not {list(rates)}."
        )
    return {k: copy(as_schedule(f"{name}[{k!r}]", rate)) for k, rate in rates.items()}


def _filter_size(name: str, value: Any) -> float | None:
    """Return the root mean square that the update is to see each filter start at."""
    if isinstance(value, bool | np.bool_):
        return FILTER_SIZE if value else None
    check_number(f"{name}, unless it is True or False,", value, "(0, inf)")
    return float(value)


_COUNT = "[1, inf)"
_OF_A_PROCESS: Any = {"identifies_run": False, "same_on_ranks": False}


@dataclass(repr=False, eq=False)
class Parameters:
    """The docstring of `OnnxClassifier` says what each means."""

    # The ranks compare their models once those are built.
    model: Any = parameter(None, recompiles=False, builds_model=True, same_on_ranks=False)
    _: KW_ONLY
    output: Any = parameter(None, builds_model=True)
    trainable: Any = parameter(None, _patterns)
    frozen: Any = parameter(None, _patterns)
    loss: Any = parameter("auto", component=BaseLearningLoss)
    penalty: Any = parameter(None, _component, component=BaseLearningPenalty)
    optimizer: Any = parameter("auto", _optimizer, stand_in="adam", component=BaseLearningUpdate)
    learning_rate: Any = parameter("auto", _rates, stand_in=1e-3)
    clip_norm: float | str | None = parameter(
        "auto", _number("(0, inf)", Real, None), stand_in=None
    )
    average: Any = parameter(None, _component, component=BaseLearningAverage)
    precision: str = parameter("full", _precision)
    max_iter: int | str = parameter(
        "auto", _number("[0, inf)"), stand_in=1, recompiles=False, identifies_run=False
    )
    batch_size: int | str | None = parameter("auto", _number(_COUNT, Integral, None), stand_in=200)
    accumulate: int = parameter(1, _number(_COUNT))
    shuffle: bool = parameter(True, _flag)
    tol: float | None = parameter(1e-4, _number("[0, inf)", Real, None))
    n_iter_no_change: int = parameter(10, _number(_COUNT, Integral, np.inf))
    early_stopping: bool | str = parameter("auto", _stopping, stand_in=False)
    validation_fraction: float = parameter(0.1, _number("(0, 1)", Real))
    checkpoint: Any = parameter(None, recompiles=False, **_OF_A_PROCESS)
    warm_start: bool = parameter(False, _flag, recompiles=False)
    device: Any = parameter("cpu", lambda _, device: resolve_device(device), **_OF_A_PROCESS)
    n_threads: int | None = parameter(None, _number(_COUNT, Integral, None), **_OF_A_PROCESS)
    # A run is known by the seed that was drawn from it.
    random_state: Any = parameter(None, recompiles=False, **_OF_A_PROCESS)
    verbose: int = parameter(0, recompiles=False, **_OF_A_PROCESS)
    constants: Any = parameter(None, recompiles=False)
    tokenizer: Any = parameter(None, recompiles=False, builds_model=True)
    max_length: int | None = parameter(None, recompiles=False)
    scoring: Any = parameter(None, recompiles=False)
    recompute: bool = parameter(False, _flag, identifies_run=False)
    relative_steps: bool | float = parameter(False, _filter_size)
    precondition: bool | str = parameter("auto", _flag, stand_in=False)


TABLE: dict[str, Parameter] = {row.name: row.metadata["row"] for row in fields(Parameters)}
STAND_INS = {name: row.stand_in for name, row in TABLE.items() if row.stand_in is not ...}
"""The parameters that `resolve` chooses, each with its stand-in."""


def read(name: str, value: Any) -> Any:
    """Check a shared parameter, and return it as `Settings` holds it."""
    return TABLE[name].read(name, STAND_INS.get(name, value) if is_auto(value) else value)
