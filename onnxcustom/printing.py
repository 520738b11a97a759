"""Keeping whole models out of what scikit-learn prints.

A ``__repr__`` would not do: a Pipeline prints its steps from their ``get_params``, which must give
the very objects, and spends minutes on the bytes of a large model. scikit-learn has no hook for
that, so its printer is given a stand-in for each of our estimators. Others print as they would.
"""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import onnx
from sklearn.base import BaseEstimator


class HoldsModels(BaseEstimator):
    """An estimator whose parameters may be models, each of which is shown in a few words."""

    def _get_params_html(self, *args: Any, **kwargs: Any) -> Any:
        return BaseEstimator._get_params_html(_stand_in(self), *args, **kwargs)


@dataclass(frozen=True, repr=False)
class _Summary:
    text: str

    def __repr__(self) -> str:
        return f"<{self.text}>"


@dataclass(frozen=True, repr=False)
class InFull:
    """Shows a setting on one line, with the parameters that are at their defaults too."""

    value: Any

    def __repr__(self) -> str:
        if isinstance(self.value, dict):
            return repr({key: InFull(item) for key, item in self.value.items()})
        if not isinstance(self.value, BaseEstimator):
            return repr(self.value)
        params = self.value.get_params(deep=False).items()
        return f"{type(self.value).__name__}({', '.join(f'{k}={InFull(v)!r}' for k, v in params)})"


def _abridged(value: Any) -> Any:
    if isinstance(value, onnx.ModelProto):
        count = len(value.graph.node)
        return _Summary(f"ModelProto, {count:,} {'node' if count == 1 else 'nodes'}")
    if isinstance(value, bytes):
        return _Summary(f"{len(value):,} bytes")
    return type(value)(map(_abridged, value)) if type(value) in (list, tuple) else _stand_in(value)


def _stand_in(thing: Any) -> Any:
    if not isinstance(thing, HoldsModels):
        return thing
    twin = object.__new__(type(thing))
    twin.__dict__.update({name: _abridged(value) for name, value in vars(thing).items()})
    return twin


def _extend_printer() -> None:
    """It has one way for what fits on a line, and another for what has to be wrapped."""
    from sklearn.utils import _pprint

    on_a_line, ways = _pprint._safe_repr, _pprint._EstimatorPrettyPrinter._dispatch
    wrapped = ways[BaseEstimator.__repr__]
    _pprint._safe_repr = lambda thing, *args, **kwargs: on_a_line(_stand_in(thing), *args, **kwargs)
    ways[BaseEstimator.__repr__] = lambda self, thing, *args: wrapped(self, _stand_in(thing), *args)


with suppress(ImportError, AttributeError, KeyError):  # another printer only prints at length
    _extend_printer()
