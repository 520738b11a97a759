"""Telling scikit-learn's callbacks how training goes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from onnxcustom.fitting.monitor import Monitor, Observer
from onnxcustom.fitting.run import Record, Run


def callbacks_of(estimator: Any) -> list[Any]:
    """What ``set_callbacks`` was given. scikit-learn has no getter."""
    return list(vars(estimator).get("_skl_callbacks", ()))


class Callbacks(Observer):
    """A call of ``fit`` is a task, with a subtask for each epoch.

    Steps are not tasks, because every callback hears of every task: a ScoringMonitor would score
    all the data after each batch as soon as some other callback wanted steps.
    """

    def __init__(
        self,
        estimator: Any,
        context: Any,
        data: Mapping[str, Any],
        attributes_at: Callable[[Run | None], dict[str, Any]],
    ) -> None:
        """`attributes_at` makes a copy of the estimator fitted: with a run, or with its own."""
        self._estimator, self._fit, self._attributes_at = estimator, context, attributes_at
        weights = data["sample_weight"]
        metadata = None if weights is None else {"sample_weight": weights}
        self._given = {"estimator": estimator, "X": data["X"], "y": data["y"], "metadata": metadata}
        self._stepwise = [
            callback
            for callback in callbacks_of(estimator)
            if hasattr(callback, "on_step_end") and getattr(callback, "per_step", True)
        ]
        self.per_step = bool(self._stepwise)

    def _arguments(self, monitor: Monitor | None) -> dict[str, Any]:
        def fitted() -> dict[str, Any]:
            return self._attributes_at(monitor.snapshot() if monitor else None)

        return {**self._given, "reconstruction_attributes": fitted}

    def on_start(self, monitor: Monitor, epochs: int) -> None:
        self._fit.call_on_fit_task_begin(**self._arguments(monitor))

    def on_epoch_start(self, monitor: Monitor) -> None:
        self._epoch = self._fit.subcontext(task_name="epoch")
        self._epoch.call_on_fit_task_begin(**self._arguments(monitor))

    def on_steps(self, monitor: Monitor, count: int, record: Record) -> bool:
        votes = [c.on_step_end(self._estimator, self._epoch, dict(record)) for c in self._stepwise]
        return any(votes)

    def on_epoch(self, monitor: Monitor, record: Record) -> bool:
        self._epoch.record = dict(record)
        return bool(self._epoch.call_on_fit_task_end(**self._arguments(monitor)))

    def on_fitted(self) -> None:
        """Once the estimator has its final weights."""
        self._fit.call_on_fit_task_end(**self._arguments(None))
