"""The estimator for embeddings."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin

from onnxcustom.estimators.base import OnnxEstimator
from onnxcustom.estimators.prediction import Predictor
from onnxcustom.step.parameters import with_parameters
from onnxcustom.tasks.embedding import EMBEDDING, Embedding
from onnxcustom.tasks.prompts import read_prompt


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
        beside the model, and is otherwise the mean, or a causal language model's last token. An
        output that is one vector stays as it is.
    normalize : bool or "auto", default="auto"
        Whether vectors are scaled to length 1. "auto" follows those modules, and is otherwise True.
    n_components : int, default=64
        The length of the vectors, where the model is a recipe that adds a last layer.
    prompt : str, pair of str or None, default="auto"
        The name of the model's prompt that goes before each text. Of a pair, such as
        ``("query", "document")``, the first is for a row's first item and the second for its
        others. "auto" is the model's ``default_prompt_name``, if it has one.
    loss : str or loss, default="auto"
        "auto" is `InfoNCE` with no y, `CoSENT` for similarities and `SupervisedContrastive` for
        labels. `Triplet` takes the rows of `InfoNCE`.
    accumulate : int, default=1
        The number of batches that make one update. The loss sees them as one batch, with all its
        negatives, in the memory of a small one. That costs a second forward pass.

    Notes
    -----
    The attributes are those of `OnnxClassifier`, without ``classes_``. The pooling is no part of
    the exported model: a folder gets sentence-transformers' configuration for it, and a file has
    that in its metadata.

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
    prompt: str | tuple[str, str] | None = "auto"

    def transform(self, X: Any, *, prompt: str | None = "auto") -> np.ndarray:
        """Compute a vector for each item: (rows, features), or for pairs (rows, 2, features).

        `prompt` names another of the model's prompts than that of the fit, or with None none.
        """
        predictor = Predictor(self)
        if prompt != "auto":
            predictor.task = replace(predictor.task, prompt=read_prompt(prompt))
            if not predictor.run.bundle.config.pools_prompt:  # its length is part of the graph
                predictor.run = replace(predictor.run, task=predictor.task)
        return predictor.outputs(X, EMBEDDING)[EMBEDDING]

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
