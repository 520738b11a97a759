"""Feeding a sparse input by its non-zeros, where the graph only multiplies it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

MIN_COLUMNS = 512
"""A narrower matrix is made dense in less time than its non-zeros are sorted out."""
_PER_SCATTERED, _PER_ZERO, _PER_MULTIPLY = 5e-9, 5e-10, 4e-11


@dataclass(frozen=True)
class Packing:
    """How the rows of one column become the inputs of a sparse product."""

    key: str
    columns: int
    width: int
    """The numbers that each non-zero is multiplied by."""

    @property
    def longest(self) -> int:
        """A row with more non-zeros takes less time and memory as a dense one."""
        dense = self.columns * (_PER_ZERO + _PER_MULTIPLY * self.width)
        return int(dense / (_PER_SCATTERED * self.width))

    @property
    def symbols(self) -> tuple[str, str]:
        return f"{self.key}.nonzeros", f"{self.key}.long"

    def elements(self, lengths: np.ndarray) -> np.ndarray:
        """Compute the size of the largest tensor that each row of these lengths gives rise to."""
        return np.where(lengths > self.longest, self.columns, lengths * self.width)

    def named(self, parts: Mapping[str, Any]) -> dict[str, Any]:
        return {f"{name}.{self.key}": part for name, part in parts.items()}

    def __call__(self, part: Any, dtype: str) -> dict[str, np.ndarray]:
        short = part if sparse.issparse(part) else sparse.csr_array(part)
        count, is_long = short.shape[0], np.diff(short.indptr) > self.longest
        long_rows = np.empty((0, self.columns), dtype)
        if is_long.any():
            short, long_rows = short[~is_long], short[is_long].astype(dtype).toarray()
        numbers = np.arange(count, dtype=np.int64)
        return self.named({
            "rows": numbers[~is_long].repeat(np.diff(short.indptr)),
            "columns": short.indices.astype(np.int64),
            "values": short.data.astype(dtype),
            "long_numbers": numbers[is_long],
            "long_rows": long_rows,
            "blank": np.zeros(count, dtype),
        })  # fmt: skip
