"""The parameters that all the estimators have, and the settings that they stand for."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

from onnxcustom.configurable import Configurable, snapshot_of
from onnxcustom.models import MLP
from onnxcustom.step.settings import is_auto
from onnxcustom.training import (
    Adam,
    BaseLearningAverage,
    BaseLearningLoss,
    BaseLearningPenalty,
    BaseLearningUpdate,
)
from onnxcustom.training.names import choose

Init = TypeVar("Init", bound=Callable[..., None])
_NAMED: dict[str, Any] = {
    "loss": BaseLearningLoss,
    "optimizer": BaseLearningUpdate,
    "penalty": BaseLearningPenalty,
    "average": BaseLearningAverage,
}
_NOT_COMPILED = (
    "model",
    "max_iter",
    "warm_start",
    "verbose",
    "random_state",
    "checkpoint",
    "constants",
    "tokenizer",
    "max_length",
    "scoring",
)


class Parameters(Configurable):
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

    def __init__(
        self,
        model: Any = None,
        *,
        output: Any = None,
        trainable: Any = None,
        frozen: Any = None,
        loss: Any = "auto",
        penalty: Any = None,
        optimizer: Any = "auto",
        learning_rate: Any = "auto",
        clip_norm: float | str | None = "auto",
        average: Any = None,
        precision: str = "full",
        max_iter: int | str = "auto",
        batch_size: int | str | None = "auto",
        accumulate: int = 1,
        shuffle: bool = True,
        tol: float | None = 1e-4,
        n_iter_no_change: int = 10,
        early_stopping: bool | str = "auto",
        validation_fraction: float = 0.1,
        checkpoint: Any = None,
        warm_start: bool = False,
        device: Any = "cpu",
        n_threads: int | None = None,
        random_state: Any = None,
        verbose: int = 0,
        constants: Any = None,
        tokenizer: Any = None,
        max_length: int | None = None,
        scoring: Any = None,
        recompute: bool = False,
        relative_steps: bool | float = False,
        precondition: bool | str = "auto",
    ) -> None:
        self.model = model
        self.output = output
        self.trainable = trainable
        self.frozen = frozen
        self.loss = loss
        self.penalty = penalty
        self.optimizer = optimizer
        self.learning_rate = learning_rate
        self.clip_norm = clip_norm
        self.average = average
        self.precision = precision
        self.max_iter = max_iter
        self.batch_size = batch_size
        self.accumulate = accumulate
        self.shuffle = shuffle
        self.tol = tol
        self.n_iter_no_change = n_iter_no_change
        self.early_stopping = early_stopping
        self.validation_fraction = validation_fraction
        self.checkpoint = checkpoint
        self.warm_start = warm_start
        self.device = device
        self.n_threads = n_threads
        self.random_state = random_state
        self.verbose = verbose
        self.constants = constants
        self.tokenizer = tokenizer
        self.max_length = max_length
        self.scoring = scoring
        self.recompute = recompute
        self.relative_steps = relative_steps
        self.precondition = precondition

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
            elif owner in _NAMED and isinstance(value, str) and value != "auto":
                params[owner] = choose(owner, value, _NAMED[owner])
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
        return snapshot_of({k: v for k, v in self._params().items() if k not in _NOT_COMPILED})


def with_shared_parameters(init: Init) -> Init:
    """Has the signature of an ``__init__`` list the shared parameters in place of its ``**shared``.

    scikit-learn reads an estimator's parameters from there.
    """
    own = inspect.signature(init)
    shared = inspect.signature(Parameters.__init__).parameters.values()
    listed = [*own.parameters.values()][:-1] + [p for p in shared if p.name not in own.parameters]
    vars(init)["__signature__"] = own.replace(parameters=listed)
    return init
