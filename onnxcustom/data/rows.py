"""Data, read a bounded chunk at a time. It is cast and made dense only as it is read."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from onnxcustom.analysis.rows import BATCH
from onnxcustom.data.constants import Constants
from onnxcustom.data.deferred import Deferred
from onnxcustom.data.padding import Ragged
from onnxcustom.data.sparse import MIN_COLUMNS, Packing
from onnxcustom.graph import Value, placeholder

WEIGHT = "sample_weight"
SOFT = "y.teachers"
"""The column of the teachers' answers in distillation."""
WORDS = "words"
"""The column of where each word starts among its row's tokens. It has no field."""
Arrays = dict[str, np.ndarray]


class Field(NamedTuple):
    """The type of one row of a column. A string in its shape is a size that varies."""

    dtype: str
    shape: tuple[int | str, ...]

    def placeholder(self) -> Value:
        return placeholder(self.dtype, [BATCH, *self.shape])


def fields_of(arrays: Mapping[str, Any]) -> dict[str, Field]:
    return {
        key: Field(a.dtype.str, a.row_shape() if isinstance(a, Ragged) else a.shape[1:])
        for key, a in arrays.items()
    }


def input_key(name: str) -> str:
    """The column that feeds one of the model's inputs."""
    return f"X.{name}"


def target_key(name: str = "") -> str:
    """The column of the target, or of one of several."""
    return f"y.{name}" if name else "y"


@dataclass(frozen=True)
class Rows:
    """Columns of equal length: arrays, `Deferred` or `Ragged` ones, or CSR matrices."""

    columns: Mapping[str, Any]
    fields: Mapping[str, Field]
    subset: np.ndarray | None = None
    """The rows of the columns that are meant, if not all."""
    compute: Callable[[slice | np.ndarray], Arrays] | None = None
    """Gives the fields of some rows, where they are derived from the columns."""
    packings: Mapping[str, Packing] | None = None
    """The fields that are given by their non-zeros, as several arrays."""
    constants: Constants = field(default_factory=Constants)
    """The model's inputs that are not rows."""

    def __len__(self) -> int:
        if self.subset is not None:
            return len(self.subset)
        column = next(iter(self.columns.values()))
        return len(column) if isinstance(column, Ragged) else int(column.shape[0])

    def __or__(self, arrays: Mapping[str, Any]) -> Rows:
        """These rows with more columns."""
        fields = {**self.fields, **fields_of(arrays)}
        return Rows({**self.columns, **arrays}, fields, constants=self.constants)

    def select(self, rows: np.ndarray) -> Rows:
        return replace(self, subset=rows if self.subset is None else self.subset[rows])

    @property
    def row_bytes(self) -> int:
        """The most that a row takes."""
        ragged = {key: column.shape[1:] for key, column in self.ragged.items()}
        fields: Any = self.fields.items()
        return sum(np.dtype(t).itemsize * math.prod(ragged.get(k, s)) for k, (t, s) in fields)

    @property
    def ragged(self) -> dict[str, Ragged]:
        """The fields that are padded as they are taken."""
        return {k: c for k in self.fields if isinstance(c := self.columns.get(k), Ragged)}

    def lengths(self) -> np.ndarray | None:
        """How long each row is without its padding; None if no field is padded."""
        for column in self.ragged.values():
            lengths = column.lengths.reshape(len(column), -1).max(axis=1)
            return lengths if self.subset is None else lengths[self.subset]
        return None

    @property
    def sparse_keys(self) -> tuple[str, ...]:
        """The fields that are worth giving by their non-zeros, to a graph that can take those."""
        if self.compute is not None:
            return ()
        return tuple(
            key
            for key, (dtype, shape) in self.fields.items()
            if len(shape) == 1
            and not isinstance(column := self.columns.get(key), np.ndarray)
            and sparse.issparse(column)
            and column.shape[-1] >= MIN_COLUMNS  # type: ignore[union-attr]
            and np.dtype(dtype).kind == "f"
        )

    def shuffled(self, rng: np.random.Generator) -> np.ndarray:
        """A random order of the rows. Those of one block stay together, if a column has blocks."""
        order = rng.permutation(len(self))
        cuts = [c.edges for c in self.columns.values() if isinstance(c, Deferred) and c.edges]
        if not cuts:
            return order
        edges = np.unique(np.concatenate(cuts))
        numbers = order if self.subset is None else self.subset[order]
        turns = rng.permutation(len(edges))[np.searchsorted(edges, numbers, side="right")]
        return order[np.argsort(turns, kind="stable")]

    def take(self, rows: slice | np.ndarray) -> Arrays:
        """Some rows as C-ordered arrays, which are views of the columns where they can be."""
        if self.compute is not None:
            return self.compute(rows)
        if self.subset is not None:
            rows = self.subset[rows]
        taken: Arrays = {}
        for key, (dtype, shape) in self.fields.items():
            column = self.columns[key]
            if self.packings and key in self.packings:
                taken |= self.packings[key](column[rows], dtype)
                continue
            if isinstance(column, Ragged):
                taken[key] = column[rows].astype(dtype, copy=False)
                continue
            if not isinstance(column, np.ndarray):
                part = column[rows]
                part = part.toarray() if sparse.issparse(part) else part
            elif isinstance(rows, slice) or not column.flags.c_contiguous:
                part = column[rows]  # `take` would first copy all of a strided array
            else:
                part = column.take(rows, axis=0)
            taken[key] = np.ascontiguousarray(part, dtype).reshape(len(part), *shape)
        return taken

    def chunks(self, size: int, elements: int | None) -> Iterator[slice]:
        """Up to `size` rows at a time; fewer where their non-zeros make more than `elements`."""
        for start in range(0, len(self), size):
            edges = [start, min(start + size, len(self))]
            if self.packings and elements:
                numbers = np.arange(*edges) if self.subset is None else self.subset[slice(*edges)]
                sizes = np.zeros(len(numbers), np.int64)
                for key, packing in self.packings.items():
                    offsets = self.columns[key].indptr
                    sizes += packing.elements(offsets[numbers + 1] - offsets[numbers])
                edges[1:1] = start + 1 + np.flatnonzero(np.diff(sizes.cumsum() // elements))
            yield from (slice(*pair) for pair in pairwise(edges))

    def batches(self, size: int, at_once: int, order: np.ndarray | None) -> Iterator[Arrays]:
        """Stacks of up to `at_once` batches. A short last batch is a stack of its own."""
        at_once = 1 if self.packings or self.ragged else at_once  # batches differ in size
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
    """The fields `found`, with a symbol for each size that has been seen to vary."""
    fields = dict(found)
    for key, (dtype, shape) in found.items():
        if key in known and known[key].shape != shape and len(known[key].shape) == len(shape):
            pairs = enumerate(zip(known[key].shape, shape), 1)
            fields[key] = Field(dtype, tuple(m if m == n else f"{key}.{i}" for i, (m, n) in pairs))
    return fields
