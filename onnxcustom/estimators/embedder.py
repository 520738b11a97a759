"""The estimator for embeddings."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from onnxcustom.estimators.base import OnnxEstimator
from onnxcustom.step.parameters import with_parameters
from onnxcustom.tasks.embedding import EMBEDDING, Embedding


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
    The attributes are those of `OnnxClassifier`, without ``classes_``. The pooling is no part of
    the exported model: a folder gets sentence-transformers' configuration for any ``pooling`` or
    ``normalize`` that you set.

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

    task = Embedding
    pooling: str = "auto"
    normalize: bool | str = "auto"
    n_components: int = 64

    def transform(self, X: Any) -> np.ndarray:
        """Compute a vector for each item: (rows, features), or for pairs (rows, 2, features)."""
        return self.outputs(X, EMBEDDING)[EMBEDDING]

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Measure how well cosines rank these rows, in one of the forms of `fit`. 1 is the best.

        With no y, it is nDCG@10 as each anchor searches all the positives and negatives in X. With
        labels, it is nDCG@10 as each item searches the others for its class. With similarities, it
        is Spearman's correlation.
        """
        return super().score(X, y, sample_weight)

    @property
    def _n_features_out(self) -> int:
        return int(self._task.width)
