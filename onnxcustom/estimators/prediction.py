"""Running a fitted estimator on rows, or on batches of them."""

from __future__ import annotations

from typing import Any

from onnxcustom.compiler.pipeline import Target
from onnxcustom.data.batches import Batches, InMemory
from onnxcustom.data.containers import unwrapped
from onnxcustom.data.rows import Arrays, Rows, joined
from onnxcustom.estimators.batches import (
    features_of,
    is_batches_to_predict,
    parts,
    streamed,
    streams_of,
)
from onnxcustom.estimators.route import Route
from onnxcustom.processors.reader import Reader
from onnxcustom.runtime.memory import memory_advice
from onnxcustom.step.settings import target_of


def only(found: Arrays, name: str | None) -> Arrays:
    """Keep the prediction with this name, or all of them."""
    if name is not None and name not in found:
        raise ValueError(f"there is no prediction called {name!r}. Choose from {list(found)}.")
    return found if name is None else {name: found[name]}


class Predictor:
    """One call of ``predict``, ``transform`` or ``score``."""

    def __init__(self, estimator: Any) -> None:
        self.run, self.trainer = estimator._require_fit(), estimator._trainer
        self._estimator, self.params = estimator, estimator._params()
        self.task = self.run.task.plain
        self.reader = Reader.of(self.trainer.processors, self.params, estimator)
        self.reader.fields = self.run.fields

    @property
    def target(self) -> Target:
        return target_of(self.params)

    def outputs(self, X: Any, name: str | None = None) -> Arrays:
        """Compute the task's predictions, or just the one with this name."""
        target = self.target

        def run(rows: Rows) -> Arrays:
            self.trainer.check_imputed(self.reader)
            found: Arrays = self.trainer.sessions.predict(self.run, rows, name, target)
            return only(found, name)

        def predict(X: Any) -> Arrays:
            with memory_advice():
                return dict(self.task.predict(self.reader, X, run))

        X = self.task.as_rows(unwrapped(X))
        if not is_batches_to_predict(X, self.reader.ranks().values()):
            return predict(X)
        with streams_of({"X": X}, ["X"]) as streams:
            return joined([predict(features_of(batch)) for batch in streams["X"]])

    def loss(self, batches: Batches[Any]) -> float:
        """Compute the mean loss over batches of ``(X, y, sample_weight)``."""
        (route := Route(self._estimator, self.params)).configure()
        return route.trainer.loss(route.batches(batches))

    def score(self, X: Any, y: Any, sample_weight: Any) -> float:
        X, y, sample_weight = map(unwrapped, (X, y, sample_weight))
        data = {"X": (X := self.task.as_rows(X)), "y": y, "sample_weight": sample_weight}
        with streams_of(data, streamed(data, 1)) as streams:
            batches = streams["X"].map(parts) if streams else InMemory((X, y, sample_weight), 0)
            return float(self.task.score(self, batches))
