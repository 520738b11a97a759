"""Pictures of lines of text, which have one height and each its own width."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from onnxcustom.data.columns import TOKENS, Picks, Signals
from onnxcustom.data.rows import Rows

_MOST_WASTE = 2
"""The widest line over the mean one, up to which padding costs less than a step for any width."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Lines(Signals):
    """Pictures whose `lengths` are their widths. `fill` has a level for each channel."""

    height: int

    @property
    def shape(self) -> tuple[int, ...]:
        return len(self), self.height, super().shape[1], len(self.fill)

    def row_shape(self) -> tuple[int | str, ...]:
        return self.height, self.width or TOKENS, len(self.fill)

    def take(self, picks: Picks) -> np.ndarray:
        numbers = np.arange(len(self))[picks]
        shape = replace(self, lengths=self.lengths[numbers]).shape
        padded = np.full(shape, self.fill, self.dtype)
        for place, number in zip(padded, numbers):
            place[:, : self.lengths[number]] = self.load(number)
        return padded


def with_one_width(rows: Rows) -> Rows:
    """Pad lines of like widths to one, since convolutions train faster on a size that is known."""
    return rows | {
        key: replace(lines, width=int(lines.lengths.max()))
        for key, lines in rows.columns.items()
        if isinstance(lines, Lines) and lines.lengths.max() <= _MOST_WASTE * lines.lengths.mean()
    }
