"""Whether a converted model gives what the estimator does."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import numpy as np
import onnx
from sklearn.base import is_classifier
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import SimpleImputer
from sklearn.pipeline import Pipeline

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.data.rows import input_key
from onnxcustom.integrations.skl2onnx._parts import parts_of
from onnxcustom.messages import brief
from onnxcustom.processors.reader import Processors, Reader
from onnxcustom.runtime import Session

_TOLERANCE = 1e-3
"""Of a probability, and of a prediction or a score as a share of their spread."""


def difference(estimator: Any, model: onnx.ModelProto, session: Session, sample: Any) -> str | None:
    """How the model differs from the estimator, as the end of a sentence; None if it does not."""
    try:
        rows = Reader(Processors(Bundle.load(model), "the converted model")).read(sample)
        columns = rows.take(slice(None))
        first, *others = session.run(
            {k: columns[input_key(k)] for k in session.input_names}
        ).values()
        if is_classifier(estimator):
            found = _of_classifier(estimator, sample, first, others[0])
        else:
            expected = np.asarray(estimator.predict(sample), float)
            found = _of_numbers("predictions", expected, first, _allowance(expected))
    except (ValueError, TypeError) as error:
        return f"they cannot be compared on X_sample: {brief(str(error), 300).rstrip('.')}"
    return found or _foreseen(estimator)


def _of_classifier(estimator: Any, sample: Any, labels: np.ndarray, scores: Any) -> str | None:
    margins = np.full(len(labels), np.inf)  # a label that is a near tie may go either way
    if hasattr(estimator, "predict_proba"):
        expected = _matrix(estimator.predict_proba(sample))
        if found := _of_numbers("probabilities", expected, _matrix(scores), _TOLERANCE):
            return found
        margins = _margins(expected, middle=0.5, are_exclusive=labels.size == len(labels))
    elif hasattr(estimator, "decision_function"):
        expected = _matrix(estimator.decision_function(sample))
        margins = _margins(expected, middle=0, are_exclusive=labels.size == len(labels))
    truth = np.reshape(estimator.predict(sample), (len(labels), -1))
    is_wrong = (truth != labels.reshape(truth.shape)).any(axis=1) & (margins > 2 * _TOLERANCE)
    return f"their labels differ in {_share(is_wrong)}" if is_wrong.any() else None


def _of_numbers(what: str, expected: np.ndarray, found: np.ndarray, allowed: Any) -> str | None:
    if found.size != expected.size:
        return f"their {what} have the shapes {found.shape} and {expected.shape}"
    gaps = np.abs(found.reshape(expected.shape) - expected)
    is_wrong = ~(gaps <= allowed).reshape(len(gaps), -1).all(axis=1)
    if not is_wrong.any():
        return None
    return f"their {what} differ by up to {gaps.max():.3g}, in {_share(is_wrong)}"


def _allowance(expected: np.ndarray) -> np.ndarray:
    """A sample of one row has no spread, and float32 rounds by the size."""
    return np.asarray(
        _TOLERANCE * (expected.std(axis=0) + np.abs(expected).max(axis=0) / 10) + 1e-6
    )


def _margins(scores: np.ndarray, middle: float, are_exclusive: bool) -> np.ndarray:
    if are_exclusive and scores.shape[1] > 1:
        return np.asarray(np.diff(np.sort(scores)[:, -2:]).ravel())
    return np.asarray(np.abs(scores - middle).min(axis=1))


def _matrix(scores: Any) -> np.ndarray:
    """Scores as a matrix, from a ZipMap's dicts or from a list with a matrix for each target."""
    if isinstance(scores, list) and isinstance(scores[0], dict):
        return np.array([[row[label] for label in sorted(row)] for row in scores])
    matrix = np.hstack(scores) if isinstance(scores, list) else np.asarray(scores)
    return matrix.reshape(len(matrix), -1)


def _share(is_wrong: np.ndarray) -> str:
    return (
        f"{is_wrong.sum()} of the {len(is_wrong)} row(s) compared, first in row {is_wrong.argmax()}"
    )


def _foreseen(estimator: Any) -> str | None:
    """Differences that are known, and that a sample may well not show."""
    for part in parts_of(estimator):
        if isinstance(part, CountVectorizer) and part.analyzer != "word":
            return "the runtime cuts characters into n-grams in another way"
        if isinstance(part, CountVectorizer) and part.stop_words and part.ngram_range[1] > 1:
            return "the runtime does not drop stop words before it forms n-grams"
        if isinstance(part, Pipeline) and _imputes_past_none(part):
            return "a SimpleImputer let None pass as a category, and the model fills that in too"
    return None


def _imputes_past_none(pipeline: Pipeline) -> bool:
    return any(
        isinstance(first, SimpleImputer) and None in own.tolist()
        for (_, first), (_, second) in pairwise(pipeline.steps)
        for own in getattr(second, "categories_", ())
    )
