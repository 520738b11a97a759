"""scikit-learn's contract, which all the estimators share."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, Self

from sklearn.callback import CallbackSupportMixin, with_callbacks
from sklearn.exceptions import ConvergenceWarning

from onnxcustom.configurable import is_snapshot_of, with_earlier_defaults
from onnxcustom.data.batches import Batches, InMemory, Stream, read_ahead
from onnxcustom.data.classes import reordered
from onnxcustom.data.rows import WEIGHT, Rows
from onnxcustom.estimators import shards
from onnxcustom.estimators.batches import circumstances, parts, streamed, streams_of
from onnxcustom.estimators.callbacks import Callbacks, callbacks_of
from onnxcustom.estimators.conversion import ConvertibleMixin
from onnxcustom.estimators.prediction import Prediction
from onnxcustom.exceptions import CheckpointError, UnsupportedModelError
from onnxcustom.fitting.exchange import (
    choices_of,
    classes_by_output,
    portable_step,
    read_step,
    with_state,
    with_statistics,
)
from onnxcustom.fitting.monitor import Observer, Outcome
from onnxcustom.fitting.progress import ProgressBar
from onnxcustom.fitting.run import Run
from onnxcustom.fitting.sessions import SessionCache
from onnxcustom.fitting.trainer import Trainer
from onnxcustom.fitting.validation import Validation
from onnxcustom.messages import warn
from onnxcustom.processors.table import Inputs
from onnxcustom.runtime.memory import memory_advice
from onnxcustom.step.parameters import is_auto
from onnxcustom.step.reducer import ALONE, Reducer
from onnxcustom.stored import pickling, resuming
from onnxcustom.stored.folder import Folder
from onnxcustom.stored.migrations import earlier_choices
from onnxcustom.training import TrainingStep

logger = logging.getLogger("onnxcustom")
_NOT_PICKLED = ("_trainer", "_callback_fit_ctx", "_skl_callbacks_to_teardown")
_UNCONVERGED = {
    "out of epochs": "The loss was still falling after max_iter={} epochs. Raise max_iter",
    "stalled": "L-BFGS found no lower loss, though the gradient is not small. Scale the features",
}


class OnnxEstimator(Prediction, ConvertibleMixin, CallbackSupportMixin):
    """`Preparation` has what a subclass provides. `OnnxClassifier` lists the parameters."""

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
            Data on which the loss and ``scoring`` are measured after each epoch. ``X_val`` may be
            batches too.

        Returns
        -------
        self
        """
        return self._fit(arguments(X, y, sample_weight, X_val, y_val))

    def _fit(self, data: dict[str, Any], reducer: Reducer = ALONE) -> Self:
        options = self._options
        least = 1 if is_auto(options.max_iter) else options.max_iter
        names = streamed(data, int(least) if isinstance(least, Integral) else 1)
        may_guard = is_auto(options.max_iter) and not names
        sets_aside = may_guard if is_auto(options.early_stopping) else options.early_stopping
        is_validated = data["X_val"] is not None or bool(sets_aside)
        may_repeat = options.early_stopping or is_auto(options.max_iter)
        if may_repeat and "X_val" in names and isinstance(data["X_val"], Iterator):
            data = data | {"X_val": list(read_ahead(data["X_val"]))}  # the start is validated too
        how = [
            *circumstances(names, data),
            *["a checkpoint"] * (options.checkpoint is not None),
            *["fit without validation data"] * (least != 0 and not is_validated),
            *["DataParallel"] * (not reducer.is_alone),
        ]
        settings = self._checked_settings(*how)
        if not reducer.is_alone:
            shards.agree_on_call(reducer, self, data)
        with (
            memory_advice(),
            self._all_or_nothing(),
            streams_of(data, names) as streams,
            self._checkpointer(data, reducer) as checkpointer,
        ):
            stream, classes = streams.get("X"), data["classes"]
            if classes is None and not (options.warm_start and self.__sklearn_is_fitted__()):
                classes = self._classes_in(stream, data["y"], reducer)
            saved = reducer.first(checkpointer.origin if checkpointer else resuming.Origin())
            prepare = partial(
                self._prepare,
                settings,
                *_first_batch(data, stream),
                resume=options.warm_start,
                seed=checkpointer.seed if checkpointer and options.random_state is None else None,
                kept=saved.weights,
                is_merged=saved.is_merged,
                has_earlier_defaults=saved.has_earlier_defaults,
                reducer=reducer,
                stream=stream,
            )
            rows, balance = prepare(classes=classes)
            stored = reducer.first(checkpointer and checkpointer.classes())
            if (settled := reordered(self._column_classes(), stored)) is not None:
                rows, balance = prepare(classes=settled, seed=self._trainer.run.seed)
            if not stream and WEIGHT in rows.columns and not rows.columns[WEIGHT][:].any():
                raise ValueError("every sample weight is zero, so there is nothing to learn from.")
            has_val = data["X_val"] is not None
            self._resolve_for_fit(rows, stream, how, has_val, reducer, saved.choices, saved.rates)
            rows, validation = self._validation(rows, data, streams.get("X_val"), balance)
            run, epochs = self._trainer.run, self._chosen["max_iter"]
            if checkpointer is not None:
                run, epochs = checkpointer.resume(run, rows, vars(self), epochs)
            if not reducer.is_alone:
                run, epochs = shards.common_start(reducer, self, run, epochs)
            self._trainer.continue_from(run)
            batches = self._batches(rows, stream)
            outcome = self._train("fit", data, batches, epochs, validation, checkpointer, reducer)
        if checkpointer is not None and checkpointer.stopped:
            outcome = "stopped"
        logger.info("%s ended after %d epochs: %s", type(self).__name__, self.n_iter_, outcome)
        # Epochs that we chose, or that the user's schedule spans, are all that was meant to be run.
        is_planned = not self._trainer.settings.lbfgs and (
            is_auto(options.max_iter) or settings.spans_fit
        )
        if outcome in _UNCONVERGED and options.tol is not None and least and not is_planned:
            message = _UNCONVERGED[outcome].format(self._chosen["max_iter"])
            warn(f"{message}, or set tol=None.", ConvergenceWarning)
        return self

    def _partial_fit(self, data: dict[str, Any]) -> Self:
        names = streamed(data, 1)
        settings = self._checked_settings("partial_fit", *circumstances(names, data))
        with memory_advice(), self._all_or_nothing(), streams_of(data, names) as streams:
            first = _first_batch(data, stream := streams.get("X"))
            classes = data["classes"]
            rows, _ = self._prepare(settings, *first, resume=True, classes=classes, stream=stream)
            self._resolve_for_steps("partial_fit", rows, is_stream=stream is not None)
            self._train("partial_fit", data, self._batches(rows, stream), 1)
        return self

    def _classes_in(self, stream: Stream[Any] | None, y: Any, reducer: Reducer) -> Any:
        """The classes of all the batches and processes, where the first rows may not show them."""
        if reducer.is_alone:
            return None
        return shards.all_classes(reducer, y if stream is None else parts(stream.first())[1])

    def _column_classes(self) -> Any:
        """The class of each of the model's columns, if any; by output if it has several."""
        return getattr(self, "classes_", None)

    def _batches(self, rows: Rows, stream: Stream[Any] | None) -> Batches[Rows]:
        if stream is None:
            return InMemory(rows, self._trainer.settings.batch_size)
        return self._read_batches(stream)

    @contextmanager
    def _checkpointer(
        self, data: dict[str, Any], reducer: Reducer
    ) -> Iterator[resuming.Checkpointer | None]:
        """Only rank 0 keeps checkpoints, but it knows the run by the data of all."""
        checkpoint = self._options.checkpoint
        if reducer.first(checkpoint is not None) and not reducer.is_alone:
            data = shards.digests(reducer, data)
        if checkpoint is None or reducer.rank:
            yield None
            return
        folder = Folder(checkpoint)
        with folder.locked():
            yield resuming.Checkpointer(folder, self, data, has_callbacks=bool(callbacks_of(self)))

    @with_callbacks
    def _train(
        self,
        method: str,
        data: dict[str, Any],
        batches: Batches[Rows],
        epochs: int,
        validation: Validation | None = None,
        checkpointer: Observer | None = None,
        reducer: Reducer = ALONE,
    ) -> Outcome:
        """Train for `method`, which was called with `data`."""
        bar = (
            ProgressBar(self._chosen if method == "fit" else {})
            if self._options.verbose and reducer.rank == 0
            else None
        )
        callbacks = self._callbacks(method, data, epochs) if callbacks_of(self) else None
        outcome, concerns = self._trainer.train(
            batches,
            epochs,
            validation,
            [observer for observer in (checkpointer, bar, callbacks) if observer is not None],
            reducer,
            may_stop=method == "fit",
            keep_sessions=method != "fit" or self._options.warm_start,
        )
        if callbacks is not None:
            callbacks.on_fitted()
        if outcome == "interrupted":
            warn("Training was interrupted. The weights so far are kept.")
        for concern in concerns:
            warn(concern, ConvergenceWarning)
        return outcome

    def _callbacks(self, method: str, data: dict[str, Any], epochs: int) -> Callbacks:
        sessions = SessionCache()  # the callbacks' copies share these, and leave training's alone

        def attributes_at(run: Run | None) -> dict[str, Any]:
            run = run or replace(self._trainer.run, history=self.history_)
            return {"_trainer": replace(self._trainer, run=run, sessions=sessions)}

        context = self._init_callback_context(task_name=method, max_subtasks=epochs)
        return Callbacks(self, context, data, attributes_at)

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
        folder = Folder(self._options.checkpoint if checkpoint is None else checkpoint)
        attributes, run = resuming.load(folder, epoch, self)
        for name in [name for name in vars(self) if name.endswith("_")]:
            delattr(self, name)
        self.__dict__.update(attributes)
        self._adopt(run, self._origin())
        self._show(run.choices)
        return self

    def _adopt(self, run: Run, origin: Any) -> None:
        """Become fitted with a run that was stored."""
        self._trainer = Trainer(run, Inputs(run.bundle, type(self).__name__), origin)

    def training_step(self, X: Any, y: Any, *, target: str = "cpu") -> TrainingStep:
        """One whole step as a plain ONNX model, with the state that it starts from.

        That is the state after the last fit, if there was one. The estimator does not change.

        Parameters
        ----------
        X, y
            Rows as for `fit`. They only set the types, sizes and classes, and the statistics of a
            new ``MLP(standardize=True)``.
        target : {"cpu", "gpu"}, default="cpu"
            A step for "gpu" has no float64 and avoids the operators that WebGPU lacks, so its
            tensors stay on the device. A CPU runs it too.

        Returns
        -------
        TrainingStep
        """
        settings, twin = self._checked_settings("training_step"), object.__new__(type(self))
        twin.__dict__.update(vars(self))
        if self.__sklearn_is_fitted__():
            twin._trainer = replace(self._trainer)
        rows, _ = twin._prepare(settings, X, y, None, resume=True)
        twin._resolve_for_steps("training_step", rows)
        (trainer := twin._trainer).measure(rows)
        return portable_step(trainer.run, trainer.settings, rows, twin._column_classes(), target)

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
        step, options = read_step(step), self._options
        rate = options.learning_rate
        if choices_of(step) is None:  # its schedule had the defaults of its time
            options.learning_rate = with_earlier_defaults(rate)
        try:
            return self._load_step(step, X, y)
        finally:
            options.learning_rate = rate

    def _load_step(self, step: TrainingStep, X: Any, y: Any) -> Self:
        settings = self._checked_settings("load_state", "training_step")
        choices, is_new = choices_of(step), not self.__sklearn_is_fitted__()
        facts: Any = {"kept": tuple(step.state), "has_earlier_defaults": choices is None}
        prepare = partial(self._prepare, settings, X, y, None, **facts)

        def load(rows: Rows) -> None:
            run = replace(self._trainer.run, choices=choices or earlier_choices(self._options))
            run = with_statistics(step, run)
            self._trainer = replace(
                self._trainer, run=run, resolved_for=None, sessions=SessionCache()
            )
            self._resolve_for_steps("training_step", rows)
            (trainer := self._trainer).measure(rows)
            classes = self._column_classes()
            trainer.continue_from(with_state(step, trainer.run, trainer.settings, rows, classes))

        with self._all_or_nothing():
            rows, _ = prepare(resume=True)
            own, seed = self._column_classes(), self._trainer.run.seed
            settled = reordered(own, classes_by_output(step, own)) if is_new else None
            if settled is not None:
                rows, _ = prepare(resume=False, classes=settled, seed=seed)
            try:
                load(rows)
            except (CheckpointError, UnsupportedModelError) as error:
                # A step does not hold its model, which an earlier release may have built otherwise.
                for fact in ("only_kept", "is_merged") if is_new else ():
                    with suppress(CheckpointError, ValueError):
                        again: Any = {"classes": settled, "seed": seed, fact: True}
                        load(prepare(resume=False, **again)[0])
                        break
                else:
                    raise error from None
        return self

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def __getstate__(self) -> dict[str, Any]:
        attributes = {k: v for k, v in vars(self).items() if k not in _NOT_PICKLED}
        if not self.__sklearn_is_fitted__():
            return pickling.to_state(attributes, None)
        return pickling.to_state(attributes | {"_origin": self._trainer.origin}, self._trainer.run)

    def __setstate__(self, state: dict[str, Any]) -> None:
        attributes, run = pickling.from_state(state, type(self).__name__)
        origin = attributes.pop("_origin", None)
        super().__setstate__(attributes)
        if run is not None:
            self._adopt(run, self._refreshed(origin))
        if run is not None and "_chosen" not in attributes:  # it is from before "auto"
            with suppress(ValueError):  # the student was replaced by something invalid
                self._trainer.continue_from(replace(run, choices=earlier_choices(self._options)))
                self._show(self._trainer.run.choices)

    def _refreshed(self, origin: Any) -> Any:
        """A stored origin. A recipe that has only gained parameters since is the same model."""
        try:
            given = self._options.model, self._options.output, self._options.tokenizer
        except ValueError:  # the student was replaced by something invalid, which fit will report
            return origin
        return self._origin() if all(map(is_snapshot_of, given, origin)) else origin


def arguments(
    X: Any, y: Any, sample_weight: Any, X_val: Any = None, y_val: Any = None, classes: Any = None
) -> dict[str, Any]:
    """The data of a call, by name."""
    given = {"X": X, "y": y, "sample_weight": sample_weight}
    return given | {"X_val": X_val, "y_val": y_val, "classes": classes}


def fit_together(learner: OnnxEstimator, reducer: Reducer, data: dict[str, Any]) -> None:
    """Fit one model on the `arguments` of all the reducer's processes."""
    learner._fit(data, reducer)


def _first_batch(data: dict[str, Any], stream: Stream[Any] | None) -> tuple[Any, Any, Any]:
    return (
        (data["X"], data["y"], data["sample_weight"]) if stream is None else parts(stream.first())
    )
