"""The estimator for embeddings."""

from __future__ import annotations

import os
from collections.abc import Mapping
from copy import copy
from numbers import Integral
from typing import Any, Self

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.data.arrays import check_length, read_sample_weight
from onnxcustom.data.batches import Batches, Stream
from onnxcustom.data.rows import Arrays, Rows, joined, target_key
from onnxcustom.estimators.base import OnnxEstimator, arguments
from onnxcustom.estimators.batches import features_of, is_batches, streams_of
from onnxcustom.fitting.job import Job
from onnxcustom.fitting.monitor import Outcome
from onnxcustom.frontend.tracing import declared_inputs
from onnxcustom.graph import Value
from onnxcustom.models.recipe import LastLayer
from onnxcustom.processors import items
from onnxcustom.runtime.memory import memory_advice
from onnxcustom.step.network import Network
from onnxcustom.step.parameters import is_auto, with_parameters
from onnxcustom.step.reducer import ALONE, Reducer
from onnxcustom.step.settings import Settings
from onnxcustom.tasks import retrieval
from onnxcustom.tasks.embedding import (
    EMBEDDING,
    Embedding,
    check_contrast,
    read_target,
    supervision,
)
from onnxcustom.tasks.pooling import check_pooling
from onnxcustom.training import BaseLearningLoss, TrainingStep
from onnxcustom.training.base import check_number
from onnxcustom.training.contrastive import EmbeddingLoss
from onnxcustom.training.names import choose


@with_parameters
class OnnxEmbedder(ClassNamePrefixFeaturesOutMixin, TransformerMixin, OnnxEstimator):
    """Train an ONNX model to give near vectors to items that belong together.

    An item is a text, or whatever else is one row for the model. `fit` takes rows of
    ``(anchor, positive, negatives...)`` with no y; pairs with a similarity in y; or single items
    with a class label in y. An array has a row's items along its second axis.

    The parameters are those of `OnnxClassifier`, without ``class_weight``, and with these:

    Parameters
    ----------
    pooling : str, default="auto"
        How the tokens become one vector: "mean", "first" or "cls", "last" or "lasttoken", "max",
        "weightedmean" or "mean_sqrt_len_tokens". "auto" follows the sentence-transformers modules
        beside the model, and is otherwise the mean. An output that is one vector stays as it is.
    normalize : bool or "auto", default="auto"
        Whether vectors are scaled to length 1. "auto" follows those modules, and is otherwise True.
    n_components : int, default=64
        The length of the vectors, where the model is a recipe that adds a last layer.
    loss : str or loss, default="auto"
        "auto" is `InfoNCE` with no y, `CoSENT` for similarities and `SupervisedContrastive` for
        labels. `Triplet` takes the rows of `InfoNCE`.
    accumulate : int, default=1
        The number of batches that make one update. The loss sees them as one batch, with all its
        negatives, in the memory of a small one. That costs a second forward pass.

    Notes
    -----
    The attributes are those of `OnnxClassifier`, without ``classes_``.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from onnxcustom import MLP, OnnxEmbedder
    >>> X, y = load_digits(return_X_y=True)
    >>> embedder = OnnxEmbedder(MLP(), n_components=8, max_iter=30, tol=None, random_state=0)
    >>> embedder.fit(X, y).transform(X).shape
    (1797, 8)
    >>> embedder.score(X, y) > 0.95
    True
    """

    pooling: str = "auto"
    normalize: bool | str = "auto"
    n_components: int = 64

    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Train for one more epoch, on these rows. The optimizer and the schedule carry on.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.

        Returns
        -------
        self
        """
        return self._partial_fit(arguments(items.as_table(X), y, sample_weight))

    def training_step(self, X: Any, y: Any = None, *, target: str = "cpu") -> TrainingStep:
        """One whole step as a plain ONNX model. A second item's inputs are ``item1.<input>``."""
        return super().training_step(X, y, target=target)

    def transform(self, X: Any) -> np.ndarray:
        """A vector for each item: (rows, features), or for pairs (rows, 2, features)."""
        self._require_fit()
        if not is_batches(X := items.as_table(X)):
            return self._vectors(X)[0]
        with streams_of({"X": X}, ["X"]) as streams:
            found = (self._vectors(features_of(batch))[0] for batch in streams["X"])
            return joined([{EMBEDDING: vectors} for vectors in found])[EMBEDDING]

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """How well cosines rank these rows, which have one of the forms of `fit`. 1 is the best.

        With no y, it is nDCG@10 as each anchor searches all the positives and negatives in X. With
        labels, it is nDCG@10 as each item searches the others for its class. With similarities, it
        is Spearman's correlation.
        """
        with self._scored(items.as_table(X), y, sample_weight) as batches:
            whole = joined([self._beside_truth(*batch) for batch in batches])
        vectors, truth, weights = whole[EMBEDDING], whole["truth"], whole["weight"]
        if vectors.ndim == 2:
            return retrieval.score_labels(vectors, _numbered(truth), weights)
        items.check_orientation(*vectors.shape[:2])
        measure = retrieval.score_matches if truth.ndim == 2 else retrieval.score_similarities
        return measure(vectors, truth, weights)

    def export(self, path: str | os.PathLike[str], adapters: str = "auto") -> None:
        """Write the model as `OnnxClassifier.export` does, with its own inputs and outputs.

        The pooling is no part of it. A folder gets sentence-transformers' configuration for any
        ``pooling`` or ``normalize`` that you set.
        """
        super().export(path, adapters)

    def _described(self) -> Bundle:
        described: Bundle = self._task.described_in(super()._described())
        return described

    def _vectors(self, X: Any) -> tuple[np.ndarray, Rows]:
        """The vectors of X, and the rows that it was read as."""
        given, target = items.split(X, self._trainer.inputs.types), self._target()
        with memory_advice():
            parts = list(map(super()._read, given))
            vectors = [self._trainer.predict(rows, EMBEDDING, target)[EMBEDDING] for rows in parts]
        stacked = np.stack(vectors, axis=1) if len(vectors) > 1 else vectors[0]
        return stacked, items.joined_items(parts, given)

    def _beside_truth(self, X: Any, y: Any, sample_weight: Any) -> Arrays:
        vectors, rows = self._vectors(X)
        count = items.count_items(rows)
        is_matches = supervision(count, has_target=y is not None) == "matches"
        truth = rows.columns[items.IDENTITIES][:] if is_matches else read_target(y, count)
        check_length(truth, len(vectors), "y")
        weights = read_sample_weight(sample_weight, len(vectors))
        weights = np.ones(len(vectors)) if weights is None else weights
        return {EMBEDDING: vectors, "truth": truth, "weight": weights}

    @property
    def _n_features_out(self) -> int:
        return int(self._task.width)

    def _fit(self, data: dict[str, Any], reducer: Reducer = ALONE) -> Self:
        return super()._fit(data | {k: items.as_table(data[k]) for k in ("X", "X_val")}, reducer)

    def _checked_settings(self, *circumstances: str) -> Settings:
        check_pooling(self.pooling, self.normalize)
        check_number("n_components", self.n_components, "[1, inf)", Integral)
        if not self._compares_rows():
            return super()._checked_settings(*circumstances)
        negatives = ["in-batch negatives"]
        negatives += ["in-batch negatives of a stream"] * ("batches" in circumstances)
        return super()._checked_settings(*circumstances, *negatives)

    def _settings_of(self, params: Mapping[str, Any]) -> Settings:
        settings = super()._settings_of(params)
        if not self._compares_rows():
            return settings
        # The loop takes the large batch as one, and the task runs it a part at a time.
        return settings.replace(batch_size=settings.batch_size * settings.accumulate, accumulate=1)

    def _compares_rows(self) -> bool:
        return (loss := self._loss()) is None or loss.compares_rows

    def _loss(self) -> EmbeddingLoss | None:
        if self.loss == "auto":
            return None
        if not isinstance(loss := choose("loss", self.loss, BaseLearningLoss), EmbeddingLoss):
            raise ValueError(
                f"loss must be InfoNCE, CoSENT, Triplet or SupervisedContrastive, not {loss!r}."
            )
        return copy(loss)

    def _task_settings(self) -> dict[str, Any]:
        is_large = self.accumulate > 1 and self._compares_rows()
        size = self.batch_size
        size = vars(self).get("_chosen", {}).get("batch_size") if is_auto(size) else size
        return {
            "loss": self._loss(),
            "pooling": self.pooling,
            "normalize": "auto" if self.normalize == "auto" else bool(self.normalize),
            "at_once": size if is_large else None,
        }

    def _bundle_for(self, X: Any, y: Any, classes: Any, seed: int, **facts: Any) -> Bundle:
        return super()._bundle_for(items.first_vectors(X), y, classes, seed, **facts)

    def _quantities(self, X: Any, y: Any) -> tuple[Any, None]:
        return items.first_vectors(X), None

    def _has_positions(self, X: Any, y: Any, sizes: tuple[Any, ...]) -> bool:
        return True  # the embedder pools for itself

    def _last_layer(self, y: Any, classes: Any, rank: int) -> LastLayer:
        return LastLayer(int(self.n_components))

    def _start(
        self, settings: Settings, bundle: Bundle, X: Any, y: Any, classes: Any, seed: int
    ) -> Rows:
        given = items.split(X, declared_inputs(bundle.structure()))
        first = super()._start(settings, bundle, given[0], y, classes, seed)
        items.check_orientation(len(first), len(given))
        return items.joined_items([first, *map(super()._read, given[1:])], given)

    def _read(self, X: Any) -> Rows:
        given = items.split(X, self._trainer.inputs.types)
        return items.joined_items(list(map(super()._read, given)), given)

    def _new_task(self, network: Network, y: Any, classes: Any) -> Embedding:
        return Embedding.of(network, self.output, **self._task_settings())

    def _read_target(self, y: Any) -> Any:
        return y  # only the number of items in a row tells labels from similarities

    def _targets(self, rows: Rows, y: Any) -> Arrays:
        count = items.count_items(rows)
        if self.max_iter or y is not None:
            self._task.loss_for(count, has_target=y is not None)
        if y is None:
            return {}
        target = read_target(y, count)
        return {target_key(): _numbered(target) if count == 1 else target}

    def _classes_in(self, stream: Stream[Any] | None, y: Any, reducer: Reducer) -> None:
        return None

    def _strata(self, rows: Rows) -> np.ndarray | None:
        labels = rows.columns.get(target_key())
        return labels[:] if labels is not None and items.count_items(rows) == 1 else None

    def _batches(self, rows: Rows, stream: Stream[Any] | None) -> Batches[Rows]:
        if stream is None and self.max_iter and self._compares_rows():
            check_contrast(rows, self._trainer.settings.batch_size)
        return super()._batches(rows, stream)

    def _job(self, rows: Rows, *how: Any) -> Job | None:
        return super()._job(rows, *how) if _has_loss(rows) else None

    def _train(
        self, method: str, data: dict[str, Any], batches: Batches[Rows], epochs: int, *rest: Any
    ) -> Outcome:
        if epochs or _has_loss(rows := batches.first()):
            return super()._train(method, data, batches, epochs, *rest)
        self._trainer.take_weights(rows)  # items alone have no loss to compile
        return "out of epochs"

    def _converted(self, predictions: Mapping[str, Value]) -> dict[str, Value]:
        return {"variable": predictions[EMBEDDING]}


def _has_loss(rows: Rows) -> bool:
    return not rows.fields.keys().isdisjoint([target_key(), items.IDENTITIES])


def _numbered(labels: np.ndarray) -> np.ndarray:
    return np.unique(labels, return_inverse=True)[1].astype(np.int64)
