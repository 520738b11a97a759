"""The mean and the spread of each column, gathered a block of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.utils.sparsefuncs import mean_variance_axis

from onnxcustom.data.arrays import check_cast
from onnxcustom.data.deferred import blocks


@dataclass(frozen=True)
class Moments:
    """Of some weighted rows. Those of two sets of rows add up to those of all."""

    mass: float = 0.0
    mean: Any = 0.0
    variance: Any = 0.0

    def __add__(self, other: Moments) -> Moments:
        if not (self.mass and other.mass):
            return self if self.mass else other
        if self.mean.shape != other.mean.shape:
            raise ValueError(
                f"some rows have {self.mean.size} features, and others {other.mean.size} features. "
                "Give every batch and every process the same columns."
            )
        mass, gap = self.mass + other.mass, other.mean - self.mean
        share = other.mass / mass
        within = (1 - share) * self.variance + share * other.variance
        return Moments(mass, self.mean + share * gap, within + share * (1 - share) * gap**2)

    def scale(self, dtype: Any) -> np.ndarray:
        """Compute the standard deviations; but 1 for a column that varies only by rounding."""
        std = np.sqrt(self.variance)
        is_constant = std <= np.maximum(1e-12 * np.abs(self.mean), np.finfo(dtype).tiny)
        return np.where(is_constant, 1, std).astype(dtype)


def moments_of(
    array: Any, weights: np.ndarray | None, name: str, columns: Sequence[Any] | None = None
) -> Moments:
    """Measure an array, a `Deferred` one or a CSR matrix, whose rows are taken to be flat."""
    check_cast(array, np.dtype(float), name, columns=columns)
    weights = np.ones(array.shape[0]) if weights is None else weights
    if sparse.issparse(array):
        mass = float(weights.sum())
        if not mass:
            return Moments()
        return Moments(mass, *mean_variance_axis(array.astype(float), 0, weights=weights))
    return sum(_of_blocks(array, weights), Moments())


def _of_blocks(array: Any, weights: np.ndarray) -> Iterable[Moments]:
    for block in blocks(array):
        own, weights = weights[: len(block)], weights[len(block) :]
        if mass := float(own.sum()):
            rows = np.asarray(block, float).reshape(len(block), math.prod(block.shape[1:]))
            mean = own @ rows / mass
            yield Moments(mass, mean, own @ (rows - mean) ** 2 / mass)
