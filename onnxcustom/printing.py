"""Keeping whole models out of what scikit-learn prints."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from typing import Any

import onnx
from sklearn.base import BaseEstimator


class HoldsModels(BaseEstimator):
    """An estimator whose parameters may be models, each of which is shown in a few words.

    A ``__repr__`` would not do: a Pipeline prints its steps from their ``get_params``, and spends
    minutes on the bytes of a large model. But ``clone`` needs the very objects that were given, so
    the answer depends on who asks.
    """

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The parameters by name; with `deep`, also those of the estimators among them."""
        params: dict[str, Any] = super().get_params(deep)
        caller = sys._getframe(1)
        is_for_text = caller.f_globals.get("__name__") == "sklearn.utils._pprint"
        if is_for_text or caller.f_code.co_name == "_get_params_html":
            return {name: _abridged(value) for name, value in params.items()}
        return params


@dataclass(frozen=True, repr=False)
class _Summary:
    text: str

    def __repr__(self) -> str:
        return f"<{self.text}>"


def _abridged(value: Any) -> Any:
    if isinstance(value, onnx.ModelProto):
        count = len(value.graph.node)
        return _Summary(f"ModelProto, {count:,} {'node' if count == 1 else 'nodes'}")
    if isinstance(value, bytes):
        return _Summary(f"{len(value):,} bytes")
    return type(value)(map(_abridged, value)) if type(value) in (list, tuple) else value
