"""scikit-learn's contract, which all the estimators share."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from typing import Any, Self

import numpy as np
from sklearn.callback import CallbackSupportMixin, with_callbacks
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils import check_random_state
from sklearn.utils.validation import validate_data

from onnxcustom.data.arrays import check_length, read_sample_weight
from onnxcustom.data.inputs import Inputs, is_by_name, matrix_features
from onnxcustom.data.rows import WEIGHT, Arrays, Rows
from onnxcustom.data.splitting import hold_out
from onnxcustom.data.stream import Stream
from onnxcustom.estimators.batches import parts, streams_of
from onnxcustom.estimators.callbacks import Callbacks
from onnxcustom.estimators.conversion import ConvertibleMixin
from onnxcustom.estimators.parameters import Parameters
from onnxcustom.estimators.results import ResultsMixin
from onnxcustom.fitting.course import Course, Observer
from onnxcustom.fitting.exchange import portable_step, with_state
from onnxcustom.fitting.lbfgs import Lbfgs
from onnxcustom.fitting.loop import Loop
from onnxcustom.fitting.progress import ProgressBar
from onnxcustom.fitting.run import Run
from onnxcustom.fitting.sessions import Engine
from onnxcustom.fitting.stream_loop import StreamLoop
from onnxcustom.models import MLP
from onnxcustom.models.recipe import LastLayer, Problem, source_of
from onnxcustom.runtime import resolve_device
from onnxcustom.step.network import Network
from onnxcustom.step.settings import check_setting
from onnxcustom.stored import pickling, resuming
from onnxcustom.stored.folder import Folder
from onnxcustom.training.base import settings_of
from onnxcustom.training.portable import TrainingStep

logger = logging.getLogger("onnxcustom")
_UNCONVERGED = {
    "out of epochs": "The loss was still falling after max_iter={} epochs. Raise max_iter",
    "stalled": "L-BFGS found no lower loss, though the gradient is not small. Scale the features",
}


class OnnxEstimator(ResultsMixin, ConvertibleMixin, CallbackSupportMixin, Parameters):
    """A subclass says what y is, and what is predicted. `OnnxClassifier` lists the parameters."""

    _engine: Engine

    # What a subclass provides.

    def _read_target(self, y: Any) -> Any:
        """y as arrays, checked as far as that is possible without the model."""
        raise NotImplementedError

    def _last_layer(self, y: Any, classes: Any, rank: int) -> LastLayer:
        """How a recipe's model is to end."""
        raise NotImplementedError

    def _new_task(self, network: Network, y: Any, classes: Any) -> Any:
        """A `Task` that also has ``loss``, and ``encode(y)``, which gives the target columns."""
        raise NotImplementedError

    def _loss(self) -> Any:
        """What the ``loss`` parameter stands for."""
        raise NotImplementedError

    def _class_weights(self, targets: Arrays, weights: np.ndarray | None) -> np.ndarray | None:
        return None

    def _strata(self, rows: Rows) -> np.ndarray | None:
        return None

    def _classes_in(self, stream: Stream) -> Any:
        """The classes of all the batches, where the first one may not show them."""
        return None

    # Training.

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
    ) -> Self:
        """Train from the weights in the model, or with ``warm_start`` from the last ones.

        If it raises, the estimator is as it was. Ctrl-C ends it with a warning, and keeps what
        has been learned.

        Parameters
        ----------
        X : array, sparse matrix, DataFrame, dict of arrays by input name, or batches
            An array may be memory-mapped, or a Dask array. Batches are an iterable of ``(X, y)``
            or ``(X, y, sample_weight)``, which is read once in each epoch; each is one step.
        y : array, or None with batches
            The target of each row.
        sample_weight : array of shape (n_samples,), optional
            How much each row counts in the mean loss.
        X_val, y_val : optional
            Data on which the loss is measured after each epoch. ``X_val`` may be batches too.

        Returns
        -------
        self
        """
        return self._fit(X, y, sample_weight, X_val, y_val)

    def _fit(
        self, X: Any, y: Any, sample_weight: Any, X_val: Any, y_val: Any, classes: Any = None
    ) -> Self:
        data = {"X": X, "y": y, "sample_weight": sample_weight, "X_val": X_val, "y_val": y_val}
        data |= {} if classes is None else {"classes": classes}
        epochs = self.max_iter
        with (
            self._all_or_nothing(),
            streams_of(self, data, epochs) as streams,
            self._keeper(data) as keeper,
        ):
            seed = None if keeper is None else keeper.seed
            first = (X, y, sample_weight)
            if (stream := streams.get("X")) is not None:
                if classes is None and not (self.warm_start and self.__sklearn_is_fitted__()):
                    classes = self._classes_in(stream)
                first = parts(stream.peek())
            rows, balance = self._prepare(
                *first, resume=self.warm_start, classes=classes, seed=seed
            )
            if not stream and WEIGHT in rows.columns and not rows.columns[WEIGHT].any():
                raise ValueError("every sample weight is zero, so there is nothing to learn from.")
            validation: Rows | Stream | None = streams.get("X_val")
            if validation is None:
                rows, validation = self._split(rows, X_val, y_val, balance)
            if keeper is not None:
                self._run, epochs = keeper.resume(self._run, rows)
            ending = self._train(stream or rows, validation, epochs, data, keeper, method="fit")
        if keeper is not None and keeper.stopped:
            ending = "stopped"
        logger.info("%s ended after %d epochs: %s", type(self).__name__, self.n_iter_, ending)
        if ending in _UNCONVERGED and self.tol is not None:
            message = _UNCONVERGED[ending].format(self.max_iter)
            warnings.warn(f"{message}, or set tol=None.", ConvergenceWarning, 3)
        return self

    def _partial_fit(self, X: Any, y: Any, sample_weight: Any, classes: Any = None) -> Self:
        if self.early_stopping:
            raise ValueError("partial_fit cannot be combined with early_stopping: it is one epoch.")
        if self.checkpoint is not None:
            raise ValueError(
                "partial_fit cannot be combined with checkpoint, which holds a run on one set of "
                "data. Set checkpoint=None, and pickle the estimator between calls."
            )
        self._refuse_lbfgs("partial_fit")
        data = {"X": X, "y": y, "sample_weight": sample_weight}
        with self._all_or_nothing(), streams_of(self, data, 1) as streams:
            stream = streams.get("X")
            first = parts(stream.peek()) if stream else (X, y, sample_weight)
            rows, _ = self._prepare(*first, resume=True, classes=classes)
            self._train(stream or rows, None, 1, data, method="partial_fit")
        return self

    def _keeper(self, data: dict[str, Any]) -> AbstractContextManager[resuming.Keeper | None]:
        return resuming.keeper_of(self, data)

    def _course(self, rows: Rows | Stream, validation: Rows | Stream | None) -> Course:
        if isinstance(rows, Stream):
            return StreamLoop(self._run, self._engine, self._settings, rows, validation)
        kind = Lbfgs if self._settings.lbfgs else Loop
        return kind(self._run, self._engine, self._settings, rows, validation)

    @with_callbacks
    def _train(
        self,
        rows: Rows | Stream,
        validation: Rows | Stream | None,
        epochs: int,
        data: dict[str, Any],
        keeper: Observer | None = None,
        *,
        method: str,
    ) -> str:
        """Train for `method`, which was called with `data`. Returns how it has ended."""
        course = self._course(rows, validation)
        bar = ProgressBar() if self.verbose else None
        callbacks = Callbacks.of(self, method, epochs, data)
        observers = [observer for observer in (keeper, bar, callbacks) if observer is not None]
        ending = course.train(epochs, observers, may_stop=method == "fit")
        if method == "fit" and not self.warm_start:
            self._engine.release_training()  # before the state is copied out, to lower the peak
        self._run = course.finish(restore_best=ending != "interrupted")
        if callbacks is not None:
            callbacks.on_fitted()
        if ending == "interrupted":
            warnings.warn("Training was interrupted. The weights so far are kept.", stacklevel=5)
        return ending

    def load_checkpoint(self, checkpoint: Any = None, *, epoch: int | None = None) -> Self:
        """Become fitted from a checkpoint, with no need for the data. The parameters are kept.

        Parameters
        ----------
        checkpoint : path or Checkpoint, optional
            By default the estimator's own. A run may be writing to it.
        epoch : int, optional
            By default the latest, with the best weights restored if the run has early stopping.

        Returns
        -------
        self
        """
        folder = Folder(self.checkpoint if checkpoint is None else checkpoint)
        attributes = resuming.load(self, folder, epoch)
        for name in [name for name in vars(self) if name.endswith("_") or name == "_settings_key"]:
            delattr(self, name)
        self._origin = settings_of((self.model, self.output))
        self._restore(attributes)
        return self

    @contextmanager
    def _all_or_nothing(self) -> Iterator[None]:
        before = dict(vars(self))
        history = self._run.history if self.__sklearn_is_fitted__() else []
        epochs = len(history)
        try:
            yield
        except BaseException:
            del history[epochs:]  # the one part of a run that grows in place
            self.__dict__.clear()
            self.__dict__.update(before)
            raise

    def _prepare(
        self,
        X: Any,
        y: Any,
        sample_weight: Any,
        *,
        resume: bool,
        classes: Any = None,
        seed: int | None = None,
    ) -> tuple[Rows, np.ndarray | None]:
        """Make the run ready to train. Gives the rows, and the weight of each class, if any."""
        changed = self._configure()
        y = self._read_target(y)
        if not (resume and self.__sklearn_is_fitted__()):
            rows = self._start(X, y, classes, seed)
        elif self._origin != settings_of((self.model, self.output)):
            raise ValueError(
                "model or output has changed since the last fit, so training cannot go on from "
                "it. Call fit with warm_start=False."
            )
        else:
            rows = self._read(X)
            if changed:
                self._run = replace(self._run, task=replace(self._task, loss=self._loss()))
        targets = self._task.encode(y)
        weights = read_sample_weight(sample_weight, len(rows))
        balance = self._class_weights(targets, weights)
        return self._labelled(rows, targets, weights, balance), balance

    def _start(self, X: Any, y: Any, classes: Any, seed: int | None) -> Rows:
        if seed is None:
            seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        problem = Problem(
            lambda: matrix_features(X),
            lambda rank: self._last_layer(y, classes, rank),
            np.random.default_rng(seed),
        )
        source = source_of(MLP() if self.model is None else self.model, problem)
        self._inputs = Inputs(source, type(self).__name__)
        self._check_names(X, reset=True)
        rows, has_nan = self._inputs.read(X)
        network = Network(source, rows.fields, rows)
        self._run = Run(source, self._new_task(network, y, classes), seed, {})
        self._engine, self._origin = Engine(network), settings_of((self.model, self.output))
        if has_nan:
            self._engine.check_imputed(self._run, rows)
        return rows

    def _check_names(self, X: Any, *, reset: bool) -> None:
        if reset:
            self.__dict__.pop("n_features_in_", None)
            self.__dict__.pop("feature_names_in_", None)
        if is_by_name(X):
            return
        if type(X) is not np.ndarray or "feature_names_in_" in vars(self):
            validate_data(self, X, reset=reset, skip_check_array=True, ensure_2d=False)
        if reset and len(shape := X.shape if hasattr(X, "shape") else np.asarray(X).shape) > 1:
            self.n_features_in_ = shape[1]

    def _read(self, X: Any) -> Rows:
        self._check_names(X, reset=False)
        rows, has_nan = self._inputs.read(X)
        if has_nan:
            self._engine.check_imputed(self._run, rows)
        return rows

    def _labelled(
        self, rows: Rows, targets: Arrays, weights: np.ndarray | None, balance: np.ndarray | None
    ) -> Rows:
        for target in targets.values():
            check_length(target, len(rows), "y")
        if balance is not None:
            labels = next(iter(targets.values()))
            weights = (balance[np.maximum(labels, 0)].T * (1 if weights is None else weights)).T
        return rows | targets | ({} if weights is None else {WEIGHT: weights})

    def _split(
        self, rows: Rows, X_val: Any, y_val: Any, balance: np.ndarray | None
    ) -> tuple[Rows, Rows | None]:
        if X_val is not None:
            targets = self._task.encode(self._read_target(y_val))
            return rows, self._labelled(self._read(X_val), targets, None, balance)
        if y_val is not None:
            raise ValueError("y_val was given without X_val.")
        if not self.early_stopping:
            return rows, None
        return hold_out(rows, self.validation_fraction, self._run.seed, self._strata(rows))

    # Results.

    def _predict(self, X: Any, name: str | None = None) -> Arrays:
        """The task's predictions, or just the one with this name."""
        run, device = self._require_fit(), resolve_device(self.device)
        check_setting("n_threads", self.n_threads)  # it may have been set since the fit
        return self._engine.predict(run, self._read(X), name, device, self.n_threads)

    def training_step(self, X: Any, y: Any) -> TrainingStep:
        """One whole step as a plain ONNX model, with the state that it starts from.

        That is the state after the last fit, if there was one. The estimator does not change.

        Parameters
        ----------
        X, y
            Rows as for `fit`. They only set the types, sizes and classes.

        Returns
        -------
        TrainingStep
        """
        self._refuse_lbfgs("training_step")
        twin = object.__new__(type(self))
        twin.__dict__.update(vars(self))
        rows, _ = twin._prepare(X, y, None, resume=True)
        return portable_step(twin._run, twin._settings, rows, getattr(twin, "classes_", None))

    def load_state(self, step: Any, X: Any, y: Any = None) -> Self:
        """Become fitted with the state of a step that was trained elsewhere.

        Parameters
        ----------
        step : TrainingStep or path
            From `training_step`; or the folder that one is saved in.
        X, y
            Rows as for `fit`. They only set the types, sizes and classes.

        Returns
        -------
        self
        """
        self._refuse_lbfgs("load_state")
        with self._all_or_nothing():
            rows, _ = self._prepare(X, y, None, resume=True)
            classes = getattr(self, "classes_", None)
            self._run = with_state(step, self._run, self._settings, rows, classes)
        return self

    # The rest of the contract.

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        return pickling.to_state(vars(self))

    def __setstate__(self, state: dict[str, Any]) -> None:
        self._restore(pickling.from_state(state, type(self).__name__))

    def _restore(self, attributes: dict[str, Any]) -> None:
        self.__dict__.update(attributes)
        if self.__sklearn_is_fitted__():
            self._inputs, self._engine = Inputs(self._run.source, type(self).__name__), Engine()
