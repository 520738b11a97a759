"""What the estimators of one process share, so that the clones in a search do not repeat work.

Keys are contents, and values are never changed. Whoever uses the cache computes in the same way
whether or not anything is found in it, so no result depends on what ran before.
"""

from __future__ import annotations

import hashlib
import os
import threading
import weakref
from collections import Counter, OrderedDict
from collections.abc import Callable, Hashable, Iterable
from functools import wraps
from typing import Any, NamedTuple, TypeVar

import numpy as np

LIMIT, DEFAULT_MEGABYTES = "ONNXCUSTOM_CACHE_MB", 512
"""The environment variable that bounds the cache. It is read at each use, and 0 empties it."""
LEAST_MODEL = 1 << 22
"""Bytes. A smaller model is traced and run about as quickly as it would be looked up."""
_PER_ENTRY, _SMALL = 1024, 1024
T = TypeVar("T")


class _Entry(NamedTuple):
    value: Any
    size: int
    """Its bytes, apart from the `arrays`."""
    arrays: dict[int, np.ndarray]
    """By ``id``, those that other entries may hold too."""


class _Cache:
    """Drops the entries that were used longest ago. An array counts once, however many hold it."""

    def __init__(self) -> None:
        self.lock, self.size = threading.Lock(), 0
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._holders: Counter[int] = Counter()

    def get(self, key: Hashable) -> Any:
        """Return the value of a key, or None."""
        with self.lock:
            self._shrink(_limit())
            if (entry := self._entries.get(key)) is None:
                return None
            self._entries.move_to_end(key)
            return entry.value

    def put(self, key: Hashable, value: Any, size: int, arrays: Iterable[np.ndarray] = ()) -> None:
        """Keep a value that takes `size` bytes beside its `arrays`, unless it is over the bound."""
        entry, limit = _Entry(value, size + _PER_ENTRY, {id(a): a for a in arrays}), _limit()
        with self.lock:
            if key in self._entries:
                self._drop(key)
            if entry.size + sum(a.nbytes for a in entry.arrays.values()) <= limit:
                new = (a.nbytes for k, a in entry.arrays.items() if k not in self._holders)
                self.size += entry.size + sum(new)
                self._holders.update(entry.arrays.keys())
                self._entries[key] = entry
            self._shrink(limit)

    def _shrink(self, limit: int) -> None:
        while self._entries and (self.size > limit or not limit):
            self._drop(next(iter(self._entries)))

    def _drop(self, key: Hashable) -> None:
        entry = self._entries.pop(key)
        self.size -= entry.size
        for number, array in entry.arrays.items():
            self._holders[number] -= 1
            if self._holders[number] <= 0:
                del self._holders[number]
                self.size -= array.nbytes


def _limit() -> int:
    text = os.environ.get(LIMIT) or str(DEFAULT_MEGABYTES)
    if not text.isdecimal():
        raise ValueError(f"{LIMIT} must be a whole number of megabytes, not {text!r}.")
    return int(text) << 20


CACHE = _Cache()
if hasattr(os, "register_at_fork"):  # so that a child never inherits it half changed, or locked
    os.register_at_fork(
        before=CACHE.lock.acquire,
        after_in_parent=CACHE.lock.release,
        after_in_child=CACHE.lock.release,
    )


def once_for_each_weight(function: Callable[[np.ndarray], T]) -> Callable[[np.ndarray], T]:
    """Remember a function's small result for each large read-only array, while that lives."""
    known: dict[int, tuple[weakref.ref[np.ndarray], T]] = {}

    @wraps(function)
    def remembered(array: np.ndarray) -> T:
        if array.flags.writeable or array.nbytes <= _SMALL:
            return function(array)
        if (found := known.get(key := id(array))) is None or found[0]() is not array:
            found = known[key] = weakref.ref(array, lambda _: known.pop(key, None)), function(array)
        return found[1]

    return remembered


def digest(array: np.ndarray) -> bytes:
    """Hash the type, the shape and the elements of an array."""
    hashed = hashlib.sha256(f"{array.dtype.type}{array.dtype.str}{array.shape}".encode())
    hashed.update(repr(array.tolist()).encode() if array.dtype == object else bytes_of(array).data)
    return hashed.digest()


weight_digest = once_for_each_weight(digest)
"""The `digest` of an array that, if it is read-only, nothing else writes to either."""


def bytes_of(array: np.ndarray) -> np.ndarray:
    """View an array of numbers as a vector of bytes. It is copied only if it is strided."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)
