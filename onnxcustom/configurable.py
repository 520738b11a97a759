"""Objects that are made of their parameters: estimators, recipes and components."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from onnxcustom.printing import HoldsModels


class Configurable(HoldsModels):
    """A pickle of one opens in later releases, in which it may have more parameters."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        for name, parameter in inspect.signature(type(self)).parameters.items():
            if parameter.default is not parameter.empty:
                self.__dict__.setdefault(name, parameter.default)


def snapshot_of(value: Any) -> Any:
    """Plain data that compares equal for as long as a parameter, however nested, is unchanged."""
    if isinstance(value, BaseEstimator):
        public = ((k, snapshot_of(v)) for k, v in vars(value).items() if not k.startswith("_"))
        return type(value).__name__, tuple(public)
    if isinstance(value, Mapping):
        return tuple((key, snapshot_of(item)) for key, item in value.items())
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, set):
        return frozenset(value)
    return tuple(map(snapshot_of, value)) if isinstance(value, list | tuple) else value


def is_snapshot_of(value: Any, snapshot: Any) -> bool:
    """Whether a stored snapshot still holds. It need not know of parameters that came later."""
    if not isinstance(value, BaseEstimator):
        return value is snapshot or bool(snapshot_of(value) == snapshot)
    match snapshot:
        case (str(kind), tuple(pairs)) if kind == type(value).__name__:
            return all(is_snapshot_of(vars(value).get(name), old) for name, old in pairs)
    return False
