"""Data, read a bounded chunk at a time. It is cast and made dense only as it is read."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxcustom.analysis.rows import BATCH
from onnxcustom.data.columns import Picks, Ragged, Signals, Sparse, as_column
from onnxcustom.data.constants import Constants
from onnxcustom.data.sparse import MIN_COLUMNS, Packing
from onnxcustom.graph import Value, placeholder
from onnxcustom.messages import few

WEIGHT = "sample_weight"
SOFT = "y.teachers"
"""The column of the teachers' answers in distillation."""
WORDS = "words"
"""The column of where each word starts among its row's tokens. It has no field."""
ORIGINS = "origins"
"""The column of the row of X that each row comes from, if some gave several. It has no field."""
Arrays = dict[str, np.ndarray]
_CHUNK_SAMPLES = 1 << 18
_LIKE_LENGTH = 1.25
"""Waveforms whose lengths are within this ratio are mixed freely in training."""


class Field(NamedTuple):
    """The type of one row of a column. A string in its shape is a size that varies."""

    dtype: str
    shape: tuple[int | str, ...]

    def placeholder(self) -> Value:
        return placeholder(self.dtype, [BATCH, *self.shape])


def fields_of(arrays: Mapping[str, Any]) -> dict[str, Field]:
    return {
        key: Field(np.dtype(a.dtype).str, as_column(a).row_shape()) for key, a in arrays.items()
    }


def input_key(name: str) -> str:
    """Name the column that feeds one of the model's inputs."""
    return f"X.{name}"


def target_key(name: str = "") -> str:
    """Name the column of the target, or of one of several."""
    return f"y.{name}" if name else "y"


@dataclass(frozen=True)
class Rows:
    """Columns of equal length, by key. Arrays and CSR matrices are taken for columns."""

    columns: Mapping[str, Any]
    fields: Mapping[str, Field]
    subset: np.ndarray | None = None
    """The rows of the columns that are meant, if not all."""
    compute: Callable[[Picks], Arrays] | None = None
    """Gives the fields of some of the columns' rows, where they are derived from the columns."""
    packings: Mapping[str, Packing] | None = None
    """The fields that are given by their non-zeros, as several arrays."""
    constants: Constants = field(default_factory=Constants)
    """The model's inputs that are not rows."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "columns", {k: as_column(c) for k, c in self.columns.items()})

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())) if self.subset is None else self.subset)

    def __or__(self, arrays: Mapping[str, Any]) -> Rows:
        """Return these rows with more columns."""
        fields = {**self.fields, **fields_of(arrays)}
        return Rows({**self.columns, **arrays}, fields, constants=self.constants)

    def select(self, rows: np.ndarray) -> Rows:
        return replace(self, subset=rows if self.subset is None else self.subset[rows])

    def origins(self) -> np.ndarray:
        """Return the number of the row of X that each row comes from. They never fall."""
        numbers = np.arange(len(self)) if self.subset is None else self.subset
        return self.columns[ORIGINS][numbers] if ORIGINS in self.columns else numbers

    @property
    def row_bytes(self) -> int:
        """The most that a row takes."""
        fields: Any = self.fields.items()
        padded = {key: self.columns[key].shape[1:] for key in self.varying}
        return sum(np.dtype(t).itemsize * math.prod(padded.get(k, s)) for k, (t, s) in fields)

    @property
    def varying(self) -> list[str]:
        """The fields with a size that differs from batch to batch."""
        return [k for k, field in self.fields.items() if any(type(n) is str for n in field.shape)]

    @property
    def ragged(self) -> dict[str, Ragged]:
        """The fields that are padded as they are taken."""
        return {k: c for k in self.fields if isinstance(c := self.columns.get(k), Ragged)}

    def lengths(self) -> np.ndarray | None:
        """Tell how long each row is without its padding; None if no field is padded."""
        for column in self.ragged.values():
            return column.lengths if self.subset is None else column.lengths[self.subset]
        return None

    @property
    def has_signals(self) -> bool:
        """Whether the rows are waveforms, whose padding depends on the batch."""
        return any(isinstance(c, Signals) and c.width is None for c in self.ragged.values())

    @property
    def sparse_keys(self) -> tuple[str, ...]:
        """The fields that are worth giving by their non-zeros, to a graph that can take those."""
        if self.compute is not None:
            return ()
        return tuple(
            key
            for key, (dtype, shape) in self.fields.items()
            if len(shape) == 1
            and isinstance(column := self.columns.get(key), Sparse)
            and column.shape[-1] >= MIN_COLUMNS
            and np.dtype(dtype).kind == "f"
        )

    def digest_of_files(self) -> str | None:
        """Digest what the columns' files hold, which their names do not tell."""
        files = (path for column in self.columns.values() for path in column.files)
        digests = [hashlib.sha256(Path(path).read_bytes()).digest() for path in files]
        return hashlib.sha256(b"".join(digests)).hexdigest() if digests else None

    def shuffled(self, rng: np.random.Generator) -> np.ndarray:
        """Draw an order of the rows. Those of one block stay together, if there are blocks."""
        order = rng.permutation(len(self))
        cuts = [c.edges for c in self.columns.values() if len(c.edges)]
        if not cuts:
            return order
        edges = np.unique(np.concatenate(cuts))
        numbers = order if self.subset is None else self.subset[order]
        turns = rng.permutation(len(edges))[np.searchsorted(edges, numbers, side="right")]
        return order[np.argsort(turns, kind="stable")]

    def grouped(self, order: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
        """Redraw an order of waveforms, so that each batch has rows of like length."""
        if not self.has_signals or (lengths := self.lengths()) is None:
            return order
        order = np.argsort(lengths * _LIKE_LENGTH ** rng.random(len(self)))
        whole, left = divmod(len(self), size)
        last = size * rng.integers(whole + 1) + np.arange(left)  # the short batch, of any length
        batches = np.delete(order, last).reshape(whole, size)
        return np.concatenate([rng.permutation(batches).ravel(), order[last]])

    def unpadded_chunks(self, size: int) -> Iterator[slice]:
        """Yield up to `size` successive waveforms at a time, which have one length."""
        lengths: Any = self.lengths()
        for first, end in pairwise([*np.flatnonzero(np.diff(lengths, prepend=-1)), len(self)]):
            step = min(size, max(1, _CHUNK_SAMPLES // lengths[first]))
            yield from (slice(start, min(start + step, end)) for start in range(first, end, step))

    def take(self, rows: Picks) -> Arrays:
        """Take some rows as C-ordered arrays, which are views of the columns where they can be."""
        if self.subset is not None:
            rows = self.subset[rows]
        if self.compute is not None:
            return self.compute(rows)
        taken: Arrays = {}
        for key, (dtype, shape) in self.fields.items():
            column = self.columns[key]
            if self.packings and key in self.packings:
                part = column.matrix[rows] if isinstance(column, Sparse) else column.take(rows)
                taken |= self.packings[key](part, dtype)
                continue
            part = np.ascontiguousarray(column.take(rows), dtype)
            taken[key] = part if part.ndim == 1 + len(shape) else part.reshape(len(part), *shape)
        return taken

    def chunks(self, size: int, elements: int | None) -> Iterator[slice]:
        """Yield up to `size` rows at a time; fewer where their non-zeros exceed `elements`."""
        for start in range(0, len(self), size):
            edges = [start, min(start + size, len(self))]
            if self.packings and elements:
                numbers = np.arange(*edges) if self.subset is None else self.subset[slice(*edges)]
                sizes = np.zeros(len(numbers), np.int64)
                for key, packing in self.packings.items():
                    offsets = self.columns[key].matrix.indptr
                    sizes += packing.elements(offsets[numbers + 1] - offsets[numbers])
                edges[1:1] = start + 1 + np.flatnonzero(np.diff(sizes.cumsum() // elements))
            yield from (slice(*pair) for pair in pairwise(edges))

    def batches(self, size: int, at_once: int, order: np.ndarray | None) -> Iterator[Arrays]:
        """Yield stacks of up to `at_once` batches. A short last batch is a stack of its own."""
        at_once = 1 if self.packings or self.ragged or self.varying else at_once
        whole = len(self) - len(self) % size
        edges = [*range(0, whole, size * at_once), whole, len(self)]
        for start, stop in pairwise(edges):
            if start < stop:
                arrays = self.take(slice(start, stop) if order is None else order[start:stop])
                count = max((stop - start) // size, 1)
                yield {
                    key: array.reshape(count, len(array) // count, *array.shape[1:])
                    for key, array in arrays.items()
                }


def generalise(known: Mapping[str, Field], found: Mapping[str, Field]) -> dict[str, Field]:
    """Return the fields `found`, with a symbol for each size that has been seen to vary."""
    fields = dict(found)
    for key, (dtype, shape) in found.items():
        if key in known and known[key].shape != shape and len(known[key].shape) == len(shape):
            pairs = enumerate(zip(known[key].shape, shape), 1)
            fields[key] = Field(dtype, tuple(m if m == n else f"{key}.{i}" for i, (m, n) in pairs))
    return fields


def joined(outputs: Sequence[Arrays]) -> Arrays:
    """Join the outputs for several batches into those for all their rows."""
    for name in outputs[0]:
        if len(shapes := {arrays[name].shape[1:] for arrays in outputs}) > 1:
            raise ValueError(
                f"the batches give rows of different shapes, {few(sorted(shapes))}, which make no "
                "one array. Pad them alike, or call this method for each batch."
            )
    return {name: np.concatenate([arrays[name] for arrays in outputs]) for name in outputs[0]}
