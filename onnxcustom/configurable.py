"""Objects that are made of their parameters: estimators, recipes and components."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping
from typing import Any, ClassVar, Self, TypeGuard

import numpy as np
from sklearn.base import BaseEstimator

from onnxcustom.printing import HoldsModels

MODELS = ("model", "teachers")
"""The parameters that hold models. A string in one of them is a path."""
_SCALARS = frozenset({type(None), bool, int, float, str})


class Configurable(HoldsModels):
    """A pickle of one opens in later releases, in which it may have more parameters."""

    _earlier_defaults: ClassVar[dict[str, Any]] = {}
    """What the parameters that are "auto" by default were in version 0.1, which stored none."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        for name, parameter in inspect.signature(type(self)).parameters.items():
            if parameter.default is not parameter.empty:
                self.__dict__.setdefault(name, self._earlier_defaults.get(name, parameter.default))

    def __sklearn_clone__(self) -> Self:
        """A learner that stands for a model stays fitted, as a file would keep its weights."""
        twin: Self = super().__sklearn_clone__()
        for name in vars(self).keys() & MODELS:
            setattr(twin, name, _still_fitted(vars(self)[name], vars(twin)[name]))
        return twin


def with_earlier_defaults(value: Any) -> Any:
    """Copy a parameter, with each "auto" in its recipes and components as version 0.1 had it."""
    if isinstance(value, dict):
        return {key: with_earlier_defaults(item) for key, item in value.items()}
    if not isinstance(value, Configurable) or is_learner(value):
        return value
    twin = object.__new__(type(value))
    for name, item in value.get_params(deep=False).items():
        is_auto = isinstance(item, str) and item == "auto"
        earlier = (
            value._earlier_defaults.get(name, item) if is_auto else with_earlier_defaults(item)
        )
        setattr(twin, name, earlier)
    return twin


def is_learner(value: Any) -> TypeGuard[Any]:
    """Whether it is one of our estimators, fitted or not, or a ``FrozenEstimator`` of one."""
    return hasattr(value, "_as_bundle") and not isinstance(value, type)


def _still_fitted(given: Any, cloned: Any) -> Any:
    if type(given) in (list, tuple):
        return type(given)(map(_still_fitted, given, cloned))
    # A copy shares the arrays, which are never written to.
    return copy.copy(given) if isinstance(given, Configurable) and is_learner(given) else cloned


def snapshot_of(value: Any) -> Any:
    """Plain data that compares equal for as long as a parameter, however nested, is unchanged."""
    if type(value) in _SCALARS:  # most are, and each call of partial_fit takes several snapshots
        return value
    if isinstance(value, BaseEstimator):
        return type(value).__name__, tuple((k, snapshot_of(v)) for k, v in _parts(value).items())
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
            return all(is_snapshot_of(_parts(value).get(name), old) for name, old in pairs)
    return False


def _parts(estimator: BaseEstimator) -> dict[str, Any]:
    """Its public attributes; and for a learner, what tells its fit from others."""
    public = {name: value for name, value in vars(estimator).items() if not name.startswith("_")}
    if is_learner(estimator) and estimator.__sklearn_is_fitted__():
        run = estimator._require_fit()
        public["fit"] = run.seed, len(run.history), [r["loss"] for r in run.history[-1:]]
    return public
