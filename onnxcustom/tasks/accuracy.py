"""How many of a classifier's decisions are right, in sums that add up over batches."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy import sparse
from sklearn.metrics import accuracy_score

from onnxcustom.data import labels
from onnxcustom.processors.text.tagging import Tags


def hits(task: Any, decisions: np.ndarray, y: Any, sample_weight: Any) -> tuple[float, float]:
    """Add up the weight of the labels that a `Classification` has right, and that of all."""
    if isinstance(y, Tags):  # each label counts as a row
        padded = [
            np.pad(row[:n], (0, max(n - len(row), 0))) for row, n in zip(decisions, y.lengths)
        ]
        if sample_weight is not None:
            sample_weight = np.repeat(np.broadcast_to(sample_weight, len(padded)), y.lengths)
        decisions, y = np.concatenate(padded)[:, None], y.labels
    elif decisions.dtype == object:
        width = y.shape[1]
        decisions = np.array([np.pad(row, (0, width - len(row))) for row in decisions])
    if task.multilabel:
        predicted = sparse.csr_array(decisions)[:, np.argsort(task.classes)]
    else:
        predicted = task.labels_of(decisions)
    if task.per_item:
        y = labels.dense(y)
        weights = (labels.labelled(y).T * (1 if sample_weight is None else sample_weight)).T
        return np.sum(weights * (predicted == y), dtype=float), np.sum(weights, dtype=float)
    total = len(decisions) if sample_weight is None else np.sum(sample_weight, dtype=float)
    if not total:
        return 0, 0
    right = accuracy_score(y, predicted, normalize=False, sample_weight=sample_weight)
    return right, float(total)
