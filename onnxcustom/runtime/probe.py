"""A small training step, which shows whether a provider really computes.

This file is also run as a script, to try a plugin in a process of its own. So it imports nothing
from the package. The script reads its request as JSON, and exits with the problem if there is one.
"""

from __future__ import annotations

import ctypes
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx.parser
import onnxruntime as ort

# CUDA loads cuDNN only for a convolution or a reduction, and cuBLAS only for a product.
_STEP = """<ir_version: 8, opset_import: ["": 17]>
    step (float[1, 1, 2, 2] x, float[1, 1, 1, 1] w) => (float[1, 1, 1, 1] w_next) {
        y = Conv(x, w)
        products = MatMul(y, x)
        gradient = ReduceMean(products)
        w_next = Sub(w, gradient)
    }"""
_VULKAN_CPU = 4  # VK_PHYSICAL_DEVICE_TYPE_CPU


def problem(options: ort.SessionOptions, wanted: Sequence[str], asked: Any = None) -> str | None:
    """Why a step cannot be taken with the `wanted` providers, if it cannot.

    They are in the options already, or are `asked` for as InferenceSession takes them.
    """
    model = onnx.parser.parse_model(_STEP).SerializeToString()
    options.intra_op_num_threads = 1
    feeds = {"x": np.ones((1, 1, 2, 2), "f"), "w": np.full((1, 1, 1, 1), 3, "f")}
    try:
        session = ort.InferenceSession(model, options, asked, enable_fallback=False)
        # A provider may be listed and still not start, and the runtime then goes on without it.
        if missing := [name for name in wanted if name not in session.get_providers()]:
            return f"onnxruntime went on without {missing[0]}"
        (weight,) = session.run(None, feeds)
    except Exception as error:  # the runtime's errors share no other base
        return str(error).strip()
    return None if abs(weight.item() + 3) < 0.01 else f"a step gave {weight.item()} in place of -3"


def vulkan_has_hardware() -> bool:
    """Whether Vulkan has a driver for a real GPU. Without one, WebGPU takes a software driver."""
    try:
        vulkan = ctypes.CDLL("libvulkan.so.1")
    except OSError:
        return False
    request = (ctypes.c_uint64 * 8)(1)  # a VkInstanceCreateInfo that has only its type
    instance, count = ctypes.c_void_p(), ctypes.c_uint32(64)
    adapters = (ctypes.c_void_p * count.value)()
    if vulkan.vkCreateInstance(request, None, ctypes.byref(instance)) != 0:
        return False
    listed = vulkan.vkEnumeratePhysicalDevices(instance, ctypes.byref(count), adapters) == 0
    kinds = set()
    for adapter in adapters[: count.value * listed]:
        properties = (ctypes.c_uint32 * 1024)()  # VkPhysicalDeviceProperties, with room to spare
        vulkan.vkGetPhysicalDeviceProperties(ctypes.c_void_p(adapter), properties)
        kinds.add(properties[4])
    vulkan.vkDestroyInstance(instance, None)
    return bool(kinds - {_VULKAN_CPU})


def _plugin_problem(
    name: str, library: str | None, index: int, settings: Mapping[str, str], hardware: bool
) -> str | None:
    ort.set_default_logger_severity(4)
    if library is not None:
        ort.register_execution_provider_library(name, library)
    found = [device for device in ort.get_ep_devices() if device.ep_name == name]
    if index >= len(found):
        return f"{name} found {len(found) or 'no'} device(s)"
    if hardware:
        is_gpu = found[index].device.type == ort.OrtHardwareDeviceType.GPU
        if not is_gpu or (sys.platform == "linux" and not vulkan_has_hardware()):
            return "its adapter is software"
    options = ort.SessionOptions()
    options.add_provider_for_devices([found[index]], settings)
    return problem(options, [name])


if __name__ == "__main__":
    sys.exit(_plugin_problem(**json.load(sys.stdin)))
