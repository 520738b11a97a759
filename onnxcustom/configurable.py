"""Objects that are made of their parameters: estimators, recipes and components."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping
from typing import Any, Self, TypeGuard

import numpy as np
from sklearn.base import BaseEstimator

from onnxcustom.printing import HoldsModels

MODELS = ("model", "teachers")
"""The parameters that hold models. A string in one of them is a path."""
_SCALARS = frozenset({type(None), bool, int, float, str})
Defaults = dict[str, dict[str, Any]]
"""Values of parameters, by the name of the class that has them."""
WHEN_ABSENT: Defaults = {}
"""What a parameter that a pickle lacks is, where not its default. The migrations fill this in."""


class Configurable(HoldsModels):
    """A pickle of one still opens once its class has more parameters."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        parameters = inspect.signature(type(self)).parameters
        absent = {k: p.default for k, p in parameters.items() if p.default is not p.empty}
        absent |= {k: value for k, value in defaults_of(self, WHEN_ABSENT).items() if k in absent}
        self.__dict__.update(absent | state)

    def __sklearn_clone__(self) -> Self:
        """A learner that stands for a model stays fitted, as a file would keep its weights."""
        twin: Self = super().__sklearn_clone__()
        for name in vars(self).keys() & MODELS:
            setattr(twin, name, _still_fitted(vars(self)[name], vars(twin)[name]))
        return twin


def defaults_of(owner: Any, defaults: Defaults) -> dict[str, Any]:
    """Gather the entries for an object's class and for its bases."""
    entries = (defaults.get(kind.__name__, {}) for kind in reversed(type(owner).__mro__))
    return {name: value for entry in entries for name, value in entry.items()}


def with_defaults(value: Any, defaults: Defaults) -> Any:
    """Copy a parameter, with these defaults for each "auto" in its recipes and components."""
    if isinstance(value, dict):
        return {key: with_defaults(item, defaults) for key, item in value.items()}
    if not (defaults and isinstance(value, Configurable)) or is_learner(value):
        return value
    twin, own = object.__new__(type(value)), defaults_of(value, defaults)
    for name, item in value.get_params(deep=False).items():
        is_auto = isinstance(item, str) and item == "auto"
        setattr(twin, name, own.get(name, item) if is_auto else with_defaults(item, defaults))
    return twin


def is_learner(value: Any) -> TypeGuard[Any]:
    """Tell whether it is one of our estimators, fitted or not, or a ``FrozenEstimator`` of one."""
    return hasattr(value, "_as_bundle") and not isinstance(value, type)


def _still_fitted(given: Any, cloned: Any) -> Any:
    if type(given) in (list, tuple):
        return type(given)(map(_still_fitted, given, cloned))
    # A copy shares the arrays, which are never written to.
    return copy.copy(given) if isinstance(given, Configurable) and is_learner(given) else cloned


def snapshot_of(value: Any) -> Any:
    """Return plain data that compares equal while a parameter, however nested, is unchanged."""
    if type(value) in _SCALARS:  # most are, and each call of partial_fit takes several snapshots
        return value
    if isinstance(value, BaseEstimator):
        return type(value).__name__, tuple((k, snapshot_of(v)) for k, v in parts_of(value).items())
    if isinstance(value, Mapping):
        return tuple((key, snapshot_of(item)) for key, item in value.items())
    if isinstance(value, np.ndarray):
        return value.tolist()
    if isinstance(value, set):
        return frozenset(value)
    return tuple(map(snapshot_of, value)) if isinstance(value, list | tuple) else value


def parts_of(estimator: BaseEstimator) -> dict[str, Any]:
    """Return its public attributes; and for a learner, what tells its fit from others."""
    public = {name: value for name, value in vars(estimator).items() if not name.startswith("_")}
    if is_learner(estimator) and estimator.__sklearn_is_fitted__():
        run = estimator._require_fit()
        public["fit"] = run.seed, len(run.history), [r["loss"] for r in run.history[-1:]]
    return public
