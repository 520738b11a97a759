"""Running a fitted estimator on rows, or on batches of them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from onnxcustom.compiler.pipeline import Target
from onnxcustom.data.batches import Batches, InMemory
from onnxcustom.data.rows import Arrays, input_key, joined
from onnxcustom.estimators.batches import (
    features_of,
    is_batches_to_predict,
    parts,
    streamed,
    streams_of,
)
from onnxcustom.estimators.resolving import Resolving
from onnxcustom.runtime.memory import memory_advice
from onnxcustom.step.settings import target_of


class Prediction(Resolving):
    """The part of an estimator behind ``predict``, ``transform`` and ``score``."""

    def _completed(self, X: Any) -> Any:
        """X with whatever the model needs that a prediction does not."""
        return X

    def _input_ranks(self) -> dict[str, int | None]:
        """The inputs that X filled in training. A loaded checkpoint has only the model to go by."""
        fields, inputs = self._require_fit().fields, self._trainer.inputs
        seen = {name: fields[key] for name in inputs.types if (key := input_key(name)) in fields}
        if seen:
            return {name: 1 + len(field.shape) for name, field in seen.items()}
        return inputs.required_ranks(self._options.constants or ())

    def _predict(self, X: Any, name: str | None = None) -> Arrays:
        """The task's predictions, or just the one with this name."""
        if not is_batches_to_predict(X, self._input_ranks().values()):
            return self._predict_rows(X, name)
        with streams_of({"X": X}, ["X"]) as streams:
            return joined([self._predict_rows(features_of(b), name) for b in streams["X"]])

    def _predict_rows(self, X: Any, name: str | None) -> Arrays:
        target = self._target()
        with memory_advice():
            found = self._trainer.predict(self._read(self._completed(X)), name, target)
        return found if name is None else {name: found[name]}

    @contextmanager
    def _scored(self, X: Any, y: Any, sample_weight: Any) -> Iterator[Batches[Any]]:
        """The arguments of ``score`` as batches of ``(X, y, sample_weight)``."""
        self._require_fit()
        data = {"X": X, "y": y, "sample_weight": sample_weight}
        with streams_of(data, streamed(data, 1)) as streams:
            yield streams["X"].map(parts) if streams else InMemory((X, y, sample_weight), 0)

    def _target(self) -> Target:
        """Where to predict. The parameters may have been set since the fit."""
        return target_of(self._params())
