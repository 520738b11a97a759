"""The values of inputs that are the same in every batch: flags, settings and first states."""

from __future__ import annotations

from collections import UserDict
from typing import Any

import numpy as np

from onnxcustom.data.arrays import check_cast
from onnxcustom.graph.types import Type, widened
from onnxcustom.messages import brief


class Constants(UserDict[str, np.ndarray]):
    """Arrays by input name. They are compiled into graphs, so they compare by their elements."""

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Constants) or self.data.keys() != other.data.keys():
            return False
        return all(np.array_equal(array, other[name]) for name, array in self.data.items())


def fits(shape: tuple[int, ...], known: Type) -> bool:
    """Tell whether an input takes an array of this shape as it is."""
    if known.shape is None:
        return True
    sizes = zip(known.shape, shape)
    return len(shape) == len(known.shape) and all(d == n for d, n in sizes if isinstance(d, int))


def read_constant(value: Any, known: Type, axis: int | None, label: str) -> np.ndarray:
    """Copy a value with the type and the rank of its input, which has its rows on `axis`.

    The axis of the rows may be left out, and a lone number stands for every element.
    """
    assert known.dtype is not None
    array = np.array(value, object if known.dtype == object else None)
    if known.dtype == object:
        is_valid = all(isinstance(item, str) for item in array.flat)
    else:
        is_valid = array.dtype.kind in "fiub"
    if not is_valid:
        raise ValueError(f"{label} is {brief(repr(value), 60)}, but the model takes {known}.")
    if known.dtype != object:
        check_cast(array.reshape(-1), known.dtype, label)
    array = array.astype(widened(known.dtype))
    if known.shape is None or fits(array.shape, known):
        return array
    dims = [d if isinstance(d, int) and i != axis else 1 for i, d in enumerate(known.shape)]
    if array.ndim == 0 or (array.size == 1 and not dims):
        return np.full(dims, array.item(), array.dtype)
    if axis is not None:
        one_row = np.expand_dims(array, axis) if axis <= array.ndim < len(dims) else array
        if fits(
            one_row.shape, known.with_shape([*known.shape[:axis], 1, *known.shape[axis + 1 :]])
        ):
            return one_row
    raise ValueError(f"{label} has the shape {array.shape}, but the model takes {known}.")
