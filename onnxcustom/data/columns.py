"""The rows of one input or target: dense, sparse, ragged, or read on demand."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import sparse

TOKENS = "tokens"
"""The symbol for the length of a batch's longest row."""
Picks = slice | np.ndarray


class Column:
    """Rows that give a batch at a time. A subclass has ``shape``, ``dtype`` and `take`."""

    shape: Any
    dtype: Any
    edges: Sequence[int] = ()
    """Where its blocks start and end, if rows have to be read one block after another."""
    files: Sequence[Path] = ()
    """The files that it reads, by whose contents a checkpoint knows the data."""

    def take(self, picks: Picks) -> np.ndarray:
        """Return the rows at a slice, or at an array of numbers, as one array."""
        raise NotImplementedError

    def row_shape(self) -> tuple[int | str, ...]:
        """Return the shape of a row, with a symbol for a size that varies between batches."""
        return tuple(self.shape[1:])

    def __len__(self) -> int:
        return int(self.shape[0])

    def __getitem__(self, picks: Picks) -> np.ndarray:
        return self.take(picks)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return int(self.size * np.dtype(self.dtype).itemsize)


def as_column(data: Any) -> Column:
    """Wrap an array or a CSR matrix, without a copy. A column stays as it is."""
    if isinstance(data, Column):
        return data
    return Sparse(data) if sparse.issparse(data) else Dense(data)


class Dense(Column):
    def __init__(self, array: np.ndarray) -> None:
        self.array, self.shape, self.dtype = array, array.shape, array.dtype

    def take(self, picks: Picks) -> np.ndarray:
        if isinstance(picks, slice) or not self.array.flags.c_contiguous:
            return self.array[picks]  # `take` would first copy all of a strided array
        return self.array.take(picks, axis=0)


class Sparse(Column):
    def __init__(self, matrix: Any) -> None:
        self.matrix, self.shape, self.dtype = matrix, matrix.shape, matrix.dtype

    def take(self, picks: Picks) -> np.ndarray:
        return np.asarray(self.matrix[picks].toarray())


@dataclass(frozen=True, eq=False)
class Deferred(Column):
    """Rows that are read as they are needed, so that they need not fit in memory.

    Parameters
    ----------
    read : callable
        Gives the rows at a slice, or at an array of numbers.
    shape : tuple of int
        That of all the rows.
    dtype : dtype
        What they are cast to.
    edges : sequence of int, optional
        Where its blocks start and end, if rows have to be read one block after another.
    files : sequence of Path, optional
        The files that it reads. A checkpoint refuses to resume if their contents have changed.

    Examples
    --------
    >>> import numpy as np
    >>> from onnxcustom.extending import Deferred
    >>> squares = Deferred(lambda picks: np.arange(1000)[picks] ** 2, (1000, 1), np.float32)
    >>> squares.take(np.array([2, 30])).tolist()
    [[4.0], [900.0]]
    """

    read: Callable[[Picks], Any]
    shape: tuple[int, ...]
    dtype: Any
    edges: Sequence[int] = ()
    files: Sequence[Path] = ()

    def take(self, picks: Picks) -> np.ndarray:
        """Return the rows at a slice, or at an array of numbers, as one array."""
        part = np.asarray(self.read(picks), self.dtype)
        return part.reshape(len(part), *self.shape[1:])

    def reshape(self, *shape: int) -> Deferred:
        """Return the column with another shape for each row."""
        return replace(self, shape=shape)


class Padded(Column):
    """Arrays that `take` pads along their first axis, whose length has a `symbol` of its own.

    Unlike those of `Ragged`, the lengths say nothing of X's tokens. With a `multiple`, fewer
    shapes occur.
    """

    def __init__(
        self, rows: Sequence[np.ndarray], symbol: str, fill: Any = 0, multiple: int = 1
    ) -> None:
        self._rows, self._symbol, self._fill, self._multiple = rows, symbol, fill, multiple
        self.shape, self.dtype = self._shape_of(rows), rows[0].dtype

    def _shape_of(self, rows: Sequence[np.ndarray]) -> tuple[int, ...]:
        count = math.ceil(max([1, *map(len, rows)]) / self._multiple) * self._multiple
        return len(rows), count, *self._rows[0].shape[1:]

    def row_shape(self) -> tuple[int | str, ...]:
        return self._symbol, *self.shape[2:]

    def take(self, picks: Picks) -> np.ndarray:
        rows = [self._rows[number] for number in np.arange(len(self))[picks]]
        batch = np.full(self._shape_of(rows), self._fill, self.dtype)
        for place, row in zip(batch, rows):
            place[: len(row)] = row
        return batch


@dataclass(frozen=True, eq=False)
class Ragged(Column):
    """Sequences, which `take` pads to the longest that it picks."""

    values: np.ndarray
    """All of them, one after another."""
    starts: np.ndarray
    lengths: np.ndarray
    fill: Any = 0
    width: int | None = None
    """The length that every batch is padded to, if that may not vary."""
    pads_left: bool = False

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
        return (len(self), self.width or int(self.lengths.max(initial=1)))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.values.dtype

    def row_shape(self) -> tuple[int | str, ...]:
        return (self.width or TOKENS,)

    def like(self, values: np.ndarray, fill: Any = 0) -> Ragged:
        """Return a column with the same lengths, and another value for each element."""
        return replace(self, values=values, fill=fill)

    def take(self, picks: Picks) -> np.ndarray:
        chosen = replace(self, starts=self.starts[picks], lengths=self.lengths[picks])
        places = np.arange(chosen.shape[-1])
        if self.pads_left:
            places = places - (chosen.shape[-1] - chosen.lengths[..., None])
        is_real = (places >= 0) & (places < chosen.lengths[..., None])
        padded = np.full(chosen.shape, self.fill, self.dtype)
        padded[is_real] = self.values[(chosen.starts[..., None] + places)[is_real]]
        return padded

    def unpadded(self) -> list[np.ndarray]:
        return [self.values[start : start + n] for start, n in zip(self.starts, self.lengths)]


@dataclass(frozen=True, eq=False, kw_only=True)
class Signals(Ragged):
    """Waveforms, which `load` gives by their numbers. Of `values`, only the type counts.

    A model may hear their padding, so only rows of one length are evaluated together.
    """

    load: Callable[[int], np.ndarray]
    files: Sequence[Path] = ()

    def take(self, picks: Picks) -> np.ndarray:
        numbers = np.arange(len(self))[picks]
        width = self.width or self.lengths[numbers].max(initial=1)
        padded = np.full((len(numbers), width), self.fill, self.dtype)
        for place, number in zip(padded, numbers):
            place[: self.lengths[number]] = self.load(number)
        return padded

    def unpadded(self) -> list[np.ndarray]:
        return [self.load(number) for number in range(len(self))]
