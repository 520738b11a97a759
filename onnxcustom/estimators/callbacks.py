"""Telling scikit-learn's callbacks how training goes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from sklearn import get_config

from onnxcustom.fitting.monitor import Monitor, Observer
from onnxcustom.fitting.run import Record
from onnxcustom.fitting.sessions import SessionCache


def callbacks_of(estimator: Any) -> list[Any]:
    """Return what ``set_callbacks`` was given. scikit-learn has no getter."""
    return list(vars(estimator).get("_skl_callbacks", ()))


def _metadata(estimator: Any, data: Mapping[str, Any], hook: str) -> dict[str, Any] | None:
    """Gather a hook's metadata. From 1.10 on, scikit-learn can route it on request."""
    callbacks, names = vars(estimator)["_skl_callbacks"], ["sample_weight"]
    if hasattr(callbacks, "get_metadata_routing") and get_config()["enable_metadata_routing"]:
        names = callbacks.get_metadata_routing().consumes(hook, [*names, "X_val", "y_val"])
    return {name: data[name] for name in names if data[name] is not None} or None


class Callbacks(Observer):
    """A call of ``fit`` is a task, with a subtask for each epoch.

    Steps are not tasks, because every callback hears of every task: a ScoringMonitor would score
    all the data after each batch as soon as some other callback wanted steps.
    """

    def __init__(self, estimator: Any, method: str, data: Mapping[str, Any], epochs: int) -> None:
        self._estimator = estimator
        self._fit = estimator._init_callback_context(task_name=method, max_subtasks=epochs)
        self._sessions = SessionCache()  # for the callbacks' copies, which leave training's alone
        given = {"estimator": estimator, "X": data["X"], "y": data["y"]}
        self._at_begin = given | {"metadata": _metadata(estimator, data, "on_fit_task_begin")}
        self._at_end = given | {"metadata": _metadata(estimator, data, "on_fit_task_end")}
        self._stepwise = [
            callback
            for callback in callbacks_of(estimator)
            if hasattr(callback, "on_step_end") and getattr(callback, "per_step", True)
        ]
        self.per_step = bool(self._stepwise)

    def _fitted(self, monitor: Monitor | None) -> dict[str, Any]:
        def fitted() -> dict[str, Any]:
            estimator, trainer = self._estimator, self._estimator._trainer
            run = (
                monitor.snapshot() if monitor else replace(trainer.run, history=estimator.history_)
            )
            return {"_trainer": replace(trainer, run=run, sessions=self._sessions)}

        return {"reconstruction_attributes": fitted}

    def on_start(self, monitor: Monitor, epochs: int) -> None:
        self._fit.call_on_fit_task_begin(**self._at_begin, **self._fitted(monitor))

    def on_epoch_start(self, monitor: Monitor) -> None:
        self._epoch = self._fit.subcontext(task_name="epoch")
        self._epoch.call_on_fit_task_begin(**self._at_begin, **self._fitted(monitor))

    def on_steps(self, monitor: Monitor, count: int, record: Record) -> bool:
        votes = [c.on_step_end(self._estimator, self._epoch, dict(record)) for c in self._stepwise]
        return any(votes)

    def on_epoch(self, monitor: Monitor, record: Record) -> bool:
        self._epoch.record = dict(record)
        return bool(self._epoch.call_on_fit_task_end(**self._at_end, **self._fitted(monitor)))

    def on_fitted(self) -> None:
        """End the task, once the estimator has its final weights."""
        self._fit.call_on_fit_task_end(**self._at_end, **self._fitted(None))
