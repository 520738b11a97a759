"""The parameters that all the estimators have, and the settings that they stand for."""

from __future__ import annotations

from typing import Any, ClassVar, Self

from onnxcustom.configurable import Configurable
from onnxcustom.models import MLP
from onnxcustom.step import parameters as table
from onnxcustom.step.parameters import TABLE, is_auto
from onnxcustom.step.settings import step_snapshot
from onnxcustom.training import (
    Adam,
)
from onnxcustom.training.names import choose


class Parameters(table.Parameters, Configurable):
    """`OnnxClassifier` says what each means."""

    _earlier_defaults: ClassVar[dict[str, Any]] = {
        "optimizer": "adam",
        "learning_rate": 1e-3,
        "max_iter": 200,
        "clip_norm": None,
        "early_stopping": False,
    }
    _earlier_batch_size = 200
    """What ``batch_size="auto"`` was then."""

    def set_params(self, **params: Any) -> Self:
        """Set parameters, as in scikit-learn.

        A nested one turns a name into its component: with ``optimizer="sgd"``, setting
        ``optimizer__momentum`` makes the optimizer an ``SGD``.
        """
        for owner in {key.partition("__")[0] for key in params if "__" in key}:
            value = params.get(owner, vars(self).get(owner))
            if owner == "model" and value is None:
                params[owner] = MLP()
            elif owner == "optimizer" and is_auto(value):
                params[owner] = Adam()
            elif (
                owner in TABLE
                and TABLE[owner].component
                and isinstance(value, str)
                and value != "auto"
            ):
                params[owner] = choose(owner, value, TABLE[owner].component)
        super().set_params(**params)
        return self

    @property
    def _options(self) -> Any:
        """The estimator whose parameters say how to train. In distillation it is the student."""
        return self

    def _params(self) -> dict[str, Any]:
        """Those parameters. ``get_params`` is slow enough for ``partial_fit`` to show it."""
        return {k: v for k, v in vars(self._options).items() if k[0] != "_" and k[-1] != "_"}

    def _snapshot(self) -> Any:
        """What is equal for as long as the compiled step still serves."""
        return step_snapshot(self._params())
