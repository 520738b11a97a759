"""Columns whose rows differ in length. They are kept unpadded, and each batch is padded alone."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

TOKENS = "tokens"
"""The symbol for the length of a batch's longest row."""


@dataclass(frozen=True, eq=False)
class Ragged:
    """Sequences, which indexing pads on the right to the longest that it picks."""

    values: np.ndarray
    """All of them, one after another."""
    starts: np.ndarray
    lengths: np.ndarray
    """Like `starts`, one for each row; or a matrix, if a row has several sequences."""
    fill: Any = 0
    width: int | None = None
    """The length that every batch is padded to, if that may not vary."""

    @classmethod
    def of(cls, rows: Sequence[Any], dtype: Any, fill: Any = 0) -> Ragged:
        lengths = np.array([len(row) for row in rows], np.int64)
        values = np.concatenate([np.asarray(row, dtype) for row in rows])
        return cls(values, lengths.cumsum() - lengths, lengths, fill)

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def shape(self) -> tuple[int, ...]:
        """That of all the rows as one batch."""
        return (*self.lengths.shape, self.width or int(self.lengths.max(initial=1)))

    @property
    def ndim(self) -> int:
        return self.lengths.ndim + 1

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    def row_shape(self, symbol: str = TOKENS) -> tuple[int | str, ...]:
        """The shape of its `Field`. Columns that share a symbol must have the same lengths."""
        return (*self.lengths.shape[1:], self.width or symbol)

    def select(self, picks: slice | np.ndarray) -> Ragged:
        """Some rows, unpadded and uncopied. A matrix of numbers gives each row several."""
        return replace(self, starts=self.starts[picks], lengths=self.lengths[picks])

    def like(self, values: np.ndarray, fill: Any = 0) -> Ragged:
        """A column with the same lengths, and another value for each element."""
        return replace(self, values=values, fill=fill)

    def __getitem__(self, picks: slice | np.ndarray) -> np.ndarray:
        chosen = self.select(picks)
        places = np.arange(chosen.shape[-1])
        is_real = places < chosen.lengths[..., None]
        padded = np.full(chosen.shape, self.fill, self.dtype)
        padded[is_real] = self.values[(chosen.starts[..., None] + places)[is_real]]
        return padded

    def any(self) -> bool:
        return bool(self.values.any())

    def unpadded(self) -> list[np.ndarray]:
        return [self.values[start : start + n] for start, n in zip(self.starts, self.lengths)]
