"""Recognising a model that was loaded before, by its contents."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import TypeVar

import numpy as np

from onnxcustom.bundle import storage
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.cache import CACHE, LEAST_MODEL, bytes_of, digest

T = TypeVar("T")
_SMALL, _BLOCK = 1024, 1 << 18
_TRACED = 30
"""About how many times its skeleton's bytes a model takes as values."""


def with_known_arrays(bundle: Bundle) -> Bundle:
    """Put the arrays of the last model with this graph in place of those that equal them.

    A file is so read each time, since only its bytes tell whether it has changed.
    """
    if not _is_worth_keeping(bundle):
        return bundle
    known = CACHE.get(key := ("arrays", bundle.skeleton)) or {}
    arrays = {k: known[k] if _are_equal(known.get(k), a) else a for k, a in bundle.arrays.items()}
    CACHE.put(key, arrays, len(bundle.skeleton), arrays.values())
    return replace(bundle, arrays=arrays)


def traced_once(bundle: Bundle, purpose: Hashable, build: Callable[[], T]) -> T:
    """Build something from a model's graph, or return what was built for this `purpose` before.

    That may be from a bundle in which the `new_weights` had other numbers.
    """
    drawn = new_weights(bundle)
    arrays = {name: array for name, array in bundle.arrays.items() if name not in drawn}
    large = {name: array for name, array in arrays.items() if array.nbytes > _SMALL}
    if bundle.adapted or not _is_worth_keeping(bundle):
        return build()
    if any(array.flags.writeable for array in large.values()):  # it is no longer as it was loaded
        return build()
    structure = bundle.structure()
    for tensor in structure.graph.initializer if drawn else ():
        if tensor.name in drawn:
            storage.clear(tensor)
    key = (
        purpose,
        structure.SerializeToString(),
        # The entry holds the arrays, so no other gets their ids. Equal ones were made one above.
        tuple((name, id(a) if name in large else digest(a)) for name, a in arrays.items()),
        tuple(bundle.companions.items()),
        repr(replace(bundle, skeleton=b"", arrays={}, companions={})),
    )
    built: T | None = CACHE.get(key)
    if built is None:
        size = _TRACED * len(bundle.skeleton) + sum(map(len, bundle.companions.values()))
        CACHE.put(key, built := build(), size, bundle.arrays.values())
    return built


def new_weights(bundle: Bundle) -> list[str]:
    """Name the weights of a new head, which each fit draws anew. No trace reads their numbers."""
    names = (name for name in bundle.head.get("names", ()) if name in bundle.arrays)
    return [name for name in names if bundle.arrays[name].dtype in (np.float32, np.float64)]


def _is_worth_keeping(bundle: Bundle) -> bool:
    return sum(array.nbytes for array in bundle.arrays.values()) >= LEAST_MODEL


def _are_equal(a: np.ndarray | None, b: np.ndarray) -> bool:
    """Compare to the bit, which is several times quicker than hashing."""
    if a is None or (a.dtype, a.shape) != (b.dtype, b.shape) or a.dtype == object:
        return False
    x, y = bytes_of(a), bytes_of(b)
    starts = range(0, len(x), _BLOCK)
    return all(np.array_equal(x[i : i + _BLOCK], y[i : i + _BLOCK]) for i in starts)
