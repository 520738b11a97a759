"""The character error rate, by which a model that writes text is scored."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxcustom.data.arrays import read_sample_weight
from onnxcustom.data.batches import Batches
from onnxcustom.data.transcripts import read_transcripts


def character_accuracy(write: Callable[[Any], Sequence[str]], batches: Batches[Any]) -> float:
    """Compute one minus the edits over the true characters of all rows, without outer spaces."""
    try:
        from rapidfuzz.distance import Levenshtein
    except ImportError as error:
        raise ImportError("score needs rapidfuzz: pip install rapidfuzz.") from error
    totals = np.zeros(2)
    for X, y, sample_weight in batches:
        truths, texts = [text.strip() for text in read_transcripts(y)], write(X)
        if len(truths) != len(texts):
            raise ValueError(f"X has {len(texts)} rows, but y has {len(truths)}.")
        counts = [(Levenshtein.distance(a, b.strip()), len(a)) for a, b in zip(truths, texts)]
        weights = read_sample_weight(sample_weight, len(truths))
        totals += (np.ones(len(truths)) if weights is None else weights) @ np.array(counts)
    if not totals[1]:
        raise ValueError("there is nothing to score: y has no character that has any weight.")
    return float(1 - totals[0] / totals[1])
