"""Devices, sessions and IO bindings. The only package that imports onnxruntime."""

from onnxruntime import OrtValue

from onnxcustom.runtime.bindings import Binding, Tensor
from onnxcustom.runtime.blocks import block_size
from onnxcustom.runtime.devices import DeviceLike, resolve_device
from onnxcustom.runtime.inference import output_types
from onnxcustom.runtime.providers import Device
from onnxcustom.runtime.sessions import Session, runtime_version
from onnxcustom.runtime.threads import available_threads

__all__ = [
    "Binding",
    "Device",
    "DeviceLike",
    "OrtValue",
    "Session",
    "Tensor",
    "available_threads",
    "block_size",
    "output_types",
    "resolve_device",
    "runtime_version",
]
