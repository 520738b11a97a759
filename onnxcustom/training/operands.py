"""The arguments of a component that is called on its own, checked before its graph sees them.

The graph takes the types and shapes that it is given, so it would round every factor to an
integer, or broadcast, without a word.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxcustom.runtime import OrtValue, Tensor
from onnxcustom.runtime.buffers import dtype_of, peek, shape_of
from onnxcustom.training.base import as_tensor


def as_floats(name: str, data: Any) -> Tensor:
    """A float tensor. Whole numbers become float64, unless they are an OrtValue."""
    tensor = as_tensor(data)
    if isinstance(tensor, np.ndarray) and tensor.dtype.kind in "biu":
        return tensor.astype(float)
    if dtype_of(tensor).kind != "f":
        raise ValueError(f"the {name} must hold floats, not {dtype_of(tensor)}.")
    return tensor


def like_weight(name: str, data: Any, weight: Tensor) -> Tensor:
    """A tensor that has an element for each of a weight's."""
    tensor = as_tensor(data, dtype_of(weight))
    if (found := shape_of(tensor)) != (shape := shape_of(weight)):
        raise ValueError(f"the {name} has the shape {found}, but the weight has {shape}.")
    return tensor


def on_host(tensor: Tensor) -> np.ndarray | None:
    """The elements, unless reading them would mean waiting for a GPU."""
    if isinstance(tensor, OrtValue):
        return peek(tensor) if tensor.device_name() == "cpu" else None
    return tensor
