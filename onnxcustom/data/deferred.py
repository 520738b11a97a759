"""Data that would have to be copied whole to become an array, and so is read as needed."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np
from scipy import sparse

from onnxcustom.data.columns import Deferred, Picks

LARGE = 1 << 25
"""Bytes. Anything smaller is simply copied, which makes its batches quicker to take."""
_BLOCK = 1 << 18


def as_type(array: Any, dtype: Any) -> Any:
    """Cast an array. A large one is cast as it is read."""
    if isinstance(array, Deferred):
        return replace(array, dtype=np.dtype(dtype))
    if array.nbytes < LARGE or array.dtype == dtype:
        return array.astype(dtype, copy=False)
    return Deferred(array.__getitem__, array.shape, np.dtype(dtype))


def blocks(array: Any) -> Iterator[np.ndarray]:
    """Yield an array or a column, a bounded number of rows at a time."""
    rows = max(1, _BLOCK * len(array) // max(array.size, 1))
    return (array[start : start + rows] for start in range(0, len(array), rows))


def deferred(data: Any, name: str) -> Deferred | None:
    """Wrap a Dask array, or a large DataFrame that is not one array inside. Other data is None."""
    if hasattr(data, "__dask_graph__") and not hasattr(data, "dims"):
        return _of_dask(data, name)
    if hasattr(data, "iloc") and data.ndim == 2 and data.size * 8 >= LARGE:
        return _of_frame(data)
    return None


def _of_frame(frame: Any) -> Deferred | None:
    if not all(isinstance(dtype, np.dtype) and dtype.kind in "fiub" for dtype in frame.dtypes):
        return None
    if np.may_share_memory(frame.iloc[:1].to_numpy(), frame.iloc[:, 0].to_numpy()):
        return None
    dtype = np.result_type(*set(frame.dtypes))
    columns = [column.to_numpy() for _, column in frame.items()]

    def read(picks: Picks) -> np.ndarray:
        return np.array([column[picks] for column in columns], dtype).T

    return Deferred(read, frame.shape, dtype)


def _of_dask(array: Any, name: str) -> Deferred:
    if not hasattr(array, "blocks"):
        raise ValueError(f"{name} is not a Dask array. Pass {name}.to_dask_array(lengths=True).")
    if math.isnan(array.size):
        raise ValueError(f"the blocks of {name} have unknown sizes. Call compute_chunk_sizes().")
    if array.dtype.kind not in "fiub" or array.ndim == 0 or array.size == 0:
        raise ValueError(f"{name} must have rows of real numbers, but is {array}.")
    edges = np.cumsum([0, *array.chunks[0]])

    @lru_cache(maxsize=1)
    def block(index: int) -> Any:
        computed = array.blocks[index].compute()
        if np.ma.is_masked(computed):
            raise ValueError(f"{name} has masked values. Fill them in, or drop their rows.")
        return computed.tocsr() if sparse.issparse(computed) else np.asarray(computed)

    def read(picks: Picks) -> np.ndarray:
        numbers = np.arange(*picks.indices(edges[-1])) if isinstance(picks, slice) else picks
        owners = np.searchsorted(edges, numbers, side="right") - 1
        part = np.empty((len(numbers), *array.shape[1:]), array.dtype)
        for start, stop in pairwise([*np.flatnonzero(np.diff(owners, prepend=-1)), len(part)]):
            index = int(owners[start])
            rows = block(index)[numbers[start:stop] - edges[index]]
            part[start:stop] = rows.toarray() if sparse.issparse(rows) else rows
        return part

    return Deferred(read, array.shape, array.dtype, tuple(edges))
