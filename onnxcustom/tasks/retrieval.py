"""How good embeddings are: at finding what belongs together, or at ordering pairs."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy import sparse, stats
from sklearn.metrics import ndcg_score
from sklearn.preprocessing import normalize

TOP = 10
_BLOCK = 1 << 22
"""Cosines that are held at a time."""


def score_matches(vectors: np.ndarray, identities: np.ndarray, weights: np.ndarray) -> float:
    """Compute nDCG as each distinct anchor searches all the distinct positives and negatives."""
    anchors, first, query = np.unique(identities[:, 0], return_index=True, return_inverse=True)
    documents, places = np.unique(identities[:, 1:], return_index=True)
    rows, columns = np.unravel_index(places, identities[:, 1:].shape)
    pairs = query, np.searchsorted(documents, identities[:, 1])
    relevant = sparse.csr_matrix((np.ones(len(query)), pairs), (len(anchors), len(documents)))

    def judge(part: slice) -> tuple[np.ndarray, np.ndarray]:
        is_relevant = relevant[part].toarray() > 0
        return is_relevant, (anchors[part, None] == documents) & ~is_relevant

    shares = np.bincount(query, weights) / np.bincount(query)
    return _ndcg(vectors[first, 0], vectors[rows, 1 + columns], judge, shares)


def score_labels(vectors: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> float:
    """Compute nDCG as each item searches all the others for those of its class, if any."""
    numbers = np.arange(len(labels))

    def judge(part: slice) -> tuple[np.ndarray, np.ndarray]:
        is_itself = numbers[part, None] == numbers
        return (labels[part, None] == labels) & ~is_itself, is_itself

    return _ndcg(vectors, vectors, judge, weights * (np.bincount(labels)[labels] > 1))


def score_similarities(vectors: np.ndarray, similarities: np.ndarray, weights: np.ndarray) -> float:
    """Compute Spearman's correlation with the pairs' cosines; 0 if those are all the same."""
    if len(np.unique(similarities[weights > 0])) < 2:
        raise ValueError("all the pairs have the same similarity, so there is no order to score.")
    cosines = (normalize(vectors[:, 0]) * normalize(vectors[:, 1])).sum(axis=1)
    if np.ptp(cosines[weights > 0]) == 0:
        return 0.0
    ranks = [_ranks(values, weights) for values in (cosines, similarities)]
    (a, both), (_, b) = np.cov(ranks, aweights=weights, ddof=0)
    return float(both / np.sqrt(a * b))


def _ranks(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Compute the middle rank of each value, which counts as many times as its weight says."""
    places = stats.rankdata(values, "dense").astype(int) - 1
    masses = np.bincount(places, weights)
    return np.asarray((masses.cumsum() - masses / 2)[places])


def _ndcg(
    queries: np.ndarray,
    documents: np.ndarray,
    judge: Callable[[slice], tuple[np.ndarray, np.ndarray]],
    weights: np.ndarray,
) -> float:
    """Compute nDCG. `judge` gives some queries' relevant documents, and those to pass over."""
    if len(documents) < 2 or not weights.any():
        raise ValueError(
            "there is nothing to search for. Score on several items, of which some belong together."
        )
    queries, documents, gain = normalize(queries), normalize(documents), 0.0
    step = max(1, _BLOCK // len(documents))
    for part in (slice(start, start + step) for start in range(0, len(queries), step)):
        if mass := weights[part].sum():
            is_relevant, is_passed_over = judge(part)
            cosines = np.where(is_passed_over, -2, queries[part] @ documents.T)
            gain += mass * ndcg_score(is_relevant, cosines, k=TOP, sample_weight=weights[part])
    return float(gain / weights.sum())
