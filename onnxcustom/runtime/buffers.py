"""Tensors in a device's memory. Nothing outside this package may assume that it is the host's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnxruntime as ort
from onnxruntime import OrtValue

from onnxcustom.runtime.providers import Device

_DTYPES = {"float": "float32", "double": "float64", "string": "object"}
_HUGE, _ALIGNMENT = 1 << 22, 64


def share(array: np.ndarray, device: Device) -> OrtValue:
    """An array on the device. On the host no copy is made, so it must not be written to."""
    if not device.is_host:
        return upload(np.asarray(array), device)
    return OrtValue.ortvalue_from_numpy(np.asarray(array, order="C"))


def adopt(tensor: Any, device: Device) -> OrtValue:
    """Another library's dense tensor, which is on the device already. No copy is made."""
    return share(np.asarray(tensor), device) if device.is_host else OrtValue.from_dlpack(tensor)


def lend(value: OrtValue) -> Any:
    """A tensor for another library's ``from_dlpack``. Older runtimes only lend host memory."""
    return value.numpy() if value.device_name() == "cpu" else value


def upload(array: np.ndarray, device: Device) -> OrtValue:
    """A copy of an array on the device."""
    value = allocate(array.shape, array.dtype, device)
    overwrite(value, array)
    return value


def duplicate(value: OrtValue, device: Device) -> OrtValue:
    """Copy a tensor in a plugin's memory to a buffer there that belongs to no session."""
    shape, memory = value.shape(), device.plugin_memory()
    copy = OrtValue.ortvalue_from_shape_and_type(shape, value.element_type(), memory_info=memory)
    if 0 not in shape:
        ort.copy_tensors([value], [copy])
    return copy


def allocate(shape: Sequence[int], dtype: Any, device: Device) -> OrtValue:
    """An uninitialised tensor."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if device.is_host and size >= _HUGE:
        # NumPy asks for huge pages, which are several times quicker to touch for the first time.
        memory = np.empty(size + _ALIGNMENT, np.uint8)
        aligned = memory[-memory.ctypes.data % _ALIGNMENT :][:size]
        return share(aligned.view(dtype).reshape(shape), device)
    scalar = np.dtype(dtype).type
    if device.is_host:
        return OrtValue.ortvalue_from_shape_and_type(list(shape), scalar)
    if device.is_plugin:
        memory = device.plugin_memory()
        return OrtValue.ortvalue_from_shape_and_type(list(shape), scalar, memory_info=memory)
    return OrtValue.ortvalue_from_shape_and_type(list(shape), scalar, device.kind, device.index)


def placed(tensor: OrtValue | np.ndarray, device: Device) -> OrtValue:
    """An OrtValue as it is, if it is on the device's side; anything else as a copy there."""
    if isinstance(tensor, OrtValue) and (tensor.device_name() == "cpu") == device.is_host:
        return tensor
    return upload(peek(tensor) if isinstance(tensor, OrtValue) else tensor, device)


def overwrite(value: OrtValue, array: np.ndarray) -> None:
    value.update_inplace(np.asarray(array, dtype_of(value), order="C"))


def peek(value: OrtValue) -> np.ndarray:
    """The elements, to be read at once: on the host they change when the tensor does."""
    return value.numpy()


def download(value: OrtValue) -> np.ndarray:
    """A copy of the elements that is the caller's to keep."""
    return np.array(value.numpy())


def shape_of(tensor: OrtValue | np.ndarray) -> tuple[int, ...]:
    return tensor.shape if isinstance(tensor, np.ndarray) else tuple(tensor.shape())


def dtype_of(tensor: OrtValue | np.ndarray) -> np.dtype[Any]:
    if isinstance(tensor, np.ndarray):
        return tensor.dtype
    name = tensor.data_type().removeprefix("tensor(").removesuffix(")")
    return np.dtype(_DTYPES.get(name, name))
