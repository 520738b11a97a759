"""Telling scikit-learn's callbacks what a course does."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self

from onnxcustom.fitting.course import Course, Observer
from onnxcustom.fitting.run import Record
from onnxcustom.fitting.sessions import Engine


class Callbacks(Observer):
    """A call of ``fit`` is a task, with a subtask for each epoch.

    Steps are not tasks, because every callback hears of every task: a ScoringMonitor would score
    all the data after each batch as soon as some other callback wanted steps.
    """

    def __init__(self, estimator: Any, method: str, epochs: int, data: Mapping[str, Any]) -> None:
        self._estimator = estimator
        weights = data["sample_weight"]
        metadata = None if weights is None else {"sample_weight": weights}
        self._given = {"estimator": estimator, "X": data["X"], "y": data["y"], "metadata": metadata}
        self._stepwise = [
            callback
            for callback in estimator._skl_callbacks
            if hasattr(callback, "on_step_end") and getattr(callback, "per_step", True)
        ]
        self.per_step = bool(self._stepwise)
        # The callbacks' copies of the estimator share sessions, but not those of the course.
        self._engine = Engine()
        self._fit = estimator._init_callback_context(task_name=method, max_subtasks=epochs)

    @classmethod
    def of(cls, estimator: Any, method: str, epochs: int, data: Mapping[str, Any]) -> Self | None:
        """None if the estimator has no callbacks."""
        return cls(estimator, method, epochs, data) if "_skl_callbacks" in vars(estimator) else None

    def _arguments(self, course: Course | None) -> dict[str, Any]:
        def fitted() -> dict[str, Any]:
            return {"_engine": self._engine} | ({"_run": course.snapshot()} if course else {})

        return {**self._given, "reconstruction_attributes": fitted}

    def on_start(self, course: Course, epochs: int) -> None:
        self._fit.call_on_fit_task_begin(**self._arguments(course))

    def on_epoch_start(self, course: Course) -> None:
        self._epoch = self._fit.subcontext(task_name="epoch")
        self._epoch.call_on_fit_task_begin(**self._arguments(course))

    def on_steps(self, course: Course, count: int, record: Record) -> bool:
        votes = [c.on_step_end(self._estimator, self._epoch, dict(record)) for c in self._stepwise]
        return any(votes)

    def on_epoch(self, course: Course, record: Record) -> bool:
        self._epoch.record = dict(record)
        return bool(self._epoch.call_on_fit_task_end(**self._arguments(course)))

    def on_fitted(self) -> None:
        """Once the estimator has its final weights."""
        self._fit.call_on_fit_task_end(**self._arguments(None))
