"""The program that tries a plugin in a process of its own, for `plugins.start`."""

from __future__ import annotations

import ctypes
import json
import sys
from collections.abc import Mapping

import onnxruntime as ort

from onnxcustom.runtime import plugins, probe
from onnxcustom.runtime.providers import Device

_VULKAN_CPU = 4  # VK_PHYSICAL_DEVICE_TYPE_CPU


def main() -> None:
    """Read a request as JSON, and exit with the problem if there is one."""
    try:
        device = _load(**json.load(sys.stdin))
        problem = probe.disagreement(device)
    except Exception as error:  # the runtime's errors share no other base
        sys.exit(probe.reason(error))
    if problem is not None:
        print(problem, file=sys.stderr)
        sys.exit(plugins.WRONG)


def _load(
    name: str, library: str | None, index: int, settings: Mapping[str, str], hardware: bool
) -> Device:
    ort.set_default_logger_severity(4)
    if library is not None:
        ort.register_execution_provider_library(name, library)
    found = plugins.registered(name)
    if index >= len(found):
        sys.exit(f"{name} found {len(found) or 'no'} device(s)")
    if hardware:
        is_gpu = found[index].device.type == ort.OrtHardwareDeviceType.GPU
        if not is_gpu or (sys.platform == "linux" and not vulkan_has_hardware()):
            sys.exit("its adapter is software")
    return Device.of_plugin(name, index, settings).located()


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
