"""Arrays with the same elements, as the several graphs of one model have them."""

from __future__ import annotations

from collections.abc import Hashable
from itertools import product

import numpy as np

_SAMPLE, _TILE = 16, 512


class Duplicates:
    """The distinct arrays so far. Comparing with those that look alike is quicker than hashing."""

    def __init__(self) -> None:
        self._alike: dict[Hashable, list[np.ndarray]] = {}

    def first(self, array: np.ndarray) -> np.ndarray:
        """Return the first array that had these elements, in this type and shape."""
        alike = self._alike.setdefault((array.dtype, array.shape, *sample(array).tolist()), [])
        if (found := next((other for other in alike if _is_equal(other, array)), None)) is None:
            alike.append(found := array)
        return found


def sample(array: np.ndarray) -> np.ndarray:
    """Take a few elements from all over an array."""
    return array.flat[:: max(array.size // _SAMPLE, 1)]


def _is_equal(a: np.ndarray, b: np.ndarray) -> bool:
    if a is b:
        return True
    if a.ndim != 2 or a.strides == b.strides:
        return bool((a == b).all())
    # One is transposed, so a whole line of the other would be read from all over its memory.
    cuts = ([slice(i, i + _TILE) for i in range(0, length, _TILE)] for length in a.shape)
    return all((a[tile] == b[tile]).all() for tile in product(*cuts))
