"""The two calls that train: ``fit`` and ``partial_fit``."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any

from sklearn.callback import with_callbacks
from sklearn.exceptions import ConvergenceWarning

from onnxcustom.configurable import with_defaults
from onnxcustom.data.batches import Batches, InMemory, Stream, read_ahead
from onnxcustom.data.containers import unwrapped
from onnxcustom.data.rows import WEIGHT, Rows
from onnxcustom.data.splitting import hold_out
from onnxcustom.estimators import conflicts, shards
from onnxcustom.estimators.batches import Batch, circumstances, parts, streamed, streams_of
from onnxcustom.estimators.callbacks import Callbacks, callbacks_of
from onnxcustom.estimators.resolving import resolve_for_fit, resolve_for_steps
from onnxcustom.estimators.route import NO_WEIGHT, Route
from onnxcustom.estimators.scoring import score_of_run
from onnxcustom.exceptions import CheckpointError
from onnxcustom.fitting.monitor import Observer, Outcome
from onnxcustom.fitting.progress import ProgressBar
from onnxcustom.fitting.validation import Validation
from onnxcustom.messages import warn
from onnxcustom.models import MLP
from onnxcustom.processors.reader import Processors
from onnxcustom.runtime.memory import memory_advice
from onnxcustom.step.parameters import is_auto
from onnxcustom.step.reducer import Reducer
from onnxcustom.stored import rebuilding
from onnxcustom.stored.folder import Folder
from onnxcustom.stored.resuming import Beginning, Checkpointer, read_model

logger = logging.getLogger("onnxcustom")
Data = dict[str, Any]
"""The arguments of a call, by name."""
_UNCONVERGED = {
    "out of epochs": "The loss was still falling after max_iter={} epochs. Raise max_iter",
    "stalled": "L-BFGS found no lower loss, though the gradient is not small. Scale the features",
}


def fit(estimator: Any, data: Data, reducer: Reducer) -> None:
    """Train on the data of all the reducer's processes."""
    params, given, data = estimator._params(), data, unwrapped(data)
    is_free, stopping = is_auto(limit := params["max_iter"]), params["early_stopping"]
    names = streamed(data, int(limit) if isinstance(limit, Integral) else 1)
    sets_aside = (is_free and not names) if is_auto(stopping) else stopping
    if (stopping or is_free) and "X_val" in names and isinstance(data["X_val"], Iterator):
        data = data | {"X_val": list(read_ahead(data["X_val"]))}  # the start is validated too
    how = [
        *circumstances(names, data),
        *["a checkpoint"] * (params["checkpoint"] is not None),
        *["fit without validation data"]
        * (limit != 0 and data["X_val"] is None and not sets_aside),
        *["DataParallel"] * (not reducer.is_alone),
    ]
    route = Route(estimator, params, *how, resume=params["warm_start"], reducer=reducer)
    if not reducer.is_alone:
        shards.agree_on_call(reducer, estimator, data)
    with (
        memory_advice(),
        route.all_or_nothing(),
        streams_of(data, names) as streams,
        _checkpointer(route, given | {k: data[k] for k in names}) as checkpointer,
    ):
        stream = streams.get("X")
        saved = reducer.first(checkpointer.beginning if checkpointer else None)
        if saved is None:
            rows = route.begin(_first(data, stream), _classes(route, data, stream), stream)
        else:
            rows = _begin_again(route, saved, data, stream)
        if not stream and WEIGHT in rows.columns and not rows.columns[WEIGHT][:].any():
            raise ValueError(NO_WEIGHT)
        resolve_for_fit(
            route, rows, stream, data["X_val"] is not None, saved.choices if saved else None
        )
        del saved  # it holds a copy of the model
        rows, validation = _validation(route, rows, data, streams.get("X_val"))
        trainer = route.trainer
        run, epochs = trainer.run, trainer.chosen["max_iter"]
        if checkpointer is not None:
            run, epochs = checkpointer.resume(run, rows, epochs)
        if not reducer.is_alone:
            run, epochs = shards.common_start(reducer, estimator, run, epochs)
        trainer.continue_from(run)
        batches = _batches(route, rows, stream)
        outcome = _train(estimator, route, "fit", data, batches, epochs, validation, checkpointer)
    outcome = "stopped" if checkpointer is not None and checkpointer.stopped else outcome
    logger.info(
        "%s ended after %d epochs: %s", type(estimator).__name__, estimator.n_iter_, outcome
    )
    # Epochs that we chose, or that the user's schedule spans, are all that was meant to be run.
    is_planned = not trainer.settings.lbfgs and (is_free or route.given.spans_fit)
    if outcome in _UNCONVERGED and params["tol"] is not None and limit and not is_planned:
        message = _UNCONVERGED[outcome].format(trainer.chosen["max_iter"])
        warn(f"{message}, or set tol=None.", ConvergenceWarning)


def partial_fit(estimator: Any, data: Data) -> None:
    names = streamed(data := unwrapped(data), 1)
    route = Route(estimator, estimator._params(), "partial_fit", *circumstances(names, data))
    with memory_advice(), route.all_or_nothing(), streams_of(data, names) as streams:
        rows = route.begin(_first(data, stream := streams.get("X")), data["classes"], stream)
        resolve_for_steps(route, "partial_fit", rows, is_stream=stream is not None)
        _train(estimator, route, "partial_fit", data, _batches(route, rows, stream), 1)


def _first(data: Data, stream: Stream[Any] | None) -> Batch:
    return parts(stream.first()) if stream else (data["X"], data["y"], data["sample_weight"])


def _classes(route: Route, data: Data, stream: Stream[Any] | None) -> Any:
    """Return the declared classes; or find them, where the first rows may not show them all."""
    is_repeatable = stream is not None and stream.reader.is_repeatable
    is_all = route.reducer.is_alone and not is_repeatable
    if data["classes"] is not None or is_all or not route.is_new:
        return data["classes"]
    y = _first(data, stream)[1]
    targets = stream.map(lambda batch: parts(batch)[1]) if stream and is_repeatable else [y]
    return route.task.plain.classes_in(y, targets, route.reducer)


def _begin_again(route: Route, saved: Beginning, data: Data, stream: Stream[Any] | None) -> Rows:
    """Start as a checkpointed run did: from its model, or if that is lost, from the recipe."""
    params, seed = route.params, route.seed(saved.seed)
    route.params = params | {"learning_rate": with_defaults(params["learning_rate"], saved.rates)}
    if saved.model is not None:
        _, run = read_model(saved.model, route.estimator, "the checkpoint")
        route.adopt(replace(run, seed=seed))
        return route.rows(*_first(data, stream), is_first=True)
    classes = _classes(route, data, stream)

    def attempt(model: Any) -> Rows:
        rows = route.build(model, _first(data, stream), classes, seed, stream)
        arrays = route.trainer.run.bundle.arrays
        if odd := [
            k for k, shape in saved.shapes.items() if k not in arrays or arrays[k].shape != shape
        ]:
            raise CheckpointError(f"the checkpoint's tensor {odd[0]!r} does not fit the model.")
        return rows

    models = rebuilding.candidates(params["model"], saved.shapes, saved.defaults, saved.is_tied)
    return rebuilding.first_that_fits(models, attempt)


@contextmanager
def _checkpointer(route: Route, data: Data) -> Iterator[Checkpointer | None]:
    """Open the checkpoint on rank 0, which alone writes it, but knows it by the data of all."""
    checkpoint, reducer, estimator = route.params["checkpoint"], route.reducer, route.estimator
    if reducer.first(checkpoint is not None) and not reducer.is_alone:
        data = shards.digests(reducer, data)
    if checkpoint is None or reducer.rank:
        yield None
        return
    with (folder := Folder(checkpoint)).locked():
        yield Checkpointer(folder, estimator, data, has_callbacks=bool(callbacks_of(estimator)))


def _validation(
    route: Route, rows: Rows, data: Data, stream: Batches[Any] | None
) -> tuple[Rows, Validation | None]:
    """Return the rows to train on, and how to validate. `stream` is ``X_val``, if it is batches."""
    params, run = route.params, route.trainer.run
    start_competes = bool(run.raw) or not isinstance(params["model"], MLP | None)
    if stream is not None:
        return rows, Validation(route.batches(stream), None, start_competes)
    if data["X_val"] is not None:
        held = route.rows(data["X_val"], data["y_val"], None)
    elif data["y_val"] is not None:
        raise ValueError("y_val was given without X_val.")
    elif route.trainer.settings.restores:
        strata = route.task.plain.strata(rows)
        rows, held = hold_out(rows, params["validation_fraction"], run.seed, strata)
    else:
        if params["max_iter"] != 0:  # there may have been too few rows to set any aside
            conflicts.check(params, route.given, "fit without validation data")
        return rows, None
    scoring = params["scoring"]
    score = None if scoring is None else score_of_run(route.estimator, scoring, data, held)
    return rows, Validation(InMemory(held, len(held)), score, start_competes)


def _batches(route: Route, rows: Rows, stream: Stream[Any] | None) -> Batches[Rows]:
    if stream is not None:
        return route.batches(stream)
    if route.params["max_iter"] != 0:
        route.task.check(rows, route.trainer.settings.batch_size)
    return InMemory(rows, route.trainer.settings.batch_size)


@with_callbacks
def _train(
    estimator: Any,
    route: Route,
    method: str,
    data: Data,
    batches: Batches[Rows],
    epochs: int,
    validation: Validation | None = None,
    checkpointer: Observer | None = None,
) -> Outcome:
    """Run the epochs of `method`, which was called with `data`."""
    trainer, is_fit = route.trainer, method == "fit"
    if not epochs and not route.task.has_loss(rows := batches.first()):
        trainer.take_weights(rows)
        return "out of epochs"
    observers = [checkpointer] if checkpointer else []
    if route.params["verbose"] and route.reducer.rank == 0:
        observers.append(ProgressBar(trainer.chosen if is_fit else {}))
    callbacks = [Callbacks(estimator, method, data, epochs)] if callbacks_of(estimator) else []
    outcome, messages = trainer.train(
        batches,
        epochs,
        validation,
        [*observers, *callbacks],
        route.reducer,
        may_stop=is_fit,
        keep_sessions=not is_fit or route.params["warm_start"],
    )
    if (bundle := route.task.plain.revised(trainer.processors)) is not trainer.processors.bundle:
        trainer.run = replace(trainer.run, bundle=bundle)
        trainer.processors = Processors(bundle, type(estimator).__name__)
    for observer in callbacks:
        observer.on_fitted()
    if outcome == "interrupted":
        warn("Training was interrupted. The weights so far are kept.")
    for message in messages:
        warn(message, ConvergenceWarning)
    return outcome
