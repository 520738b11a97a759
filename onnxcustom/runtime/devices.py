"""The one place where a device's name becomes execution providers and memory."""

from __future__ import annotations

import copyreg
import itertools
import re
from collections.abc import Mapping, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import onnxruntime as ort

from onnxcustom.exceptions import ProviderError
from onnxcustom.messages import brief
from onnxcustom.runtime import plugins, probe
from onnxcustom.runtime.plugins import WEBGPU, Settings
from onnxcustom.runtime.providers import CPU, Device, Provider, settings_of, with_options

_CUDA = "CUDAExecutionProvider"
_IN_CUDA_MEMORY = (_CUDA, "TensorrtExecutionProvider")
_NativeDevice = ort.capi.onnxruntime_pybind11_state.OrtDevice
_ORT_DEVICES = (ort.OrtDevice, _NativeDevice)
_EP_DEVICES: tuple[type, ...] = (ort.OrtEpDevice,) if hasattr(ort, "OrtEpDevice") else ()
_KINDS = {_NativeDevice.cpu(): "cpu", _NativeDevice.cuda(): "cuda"}
_CUDA_ADVICE = (
    "check its driver and libraries (pip install 'onnxruntime-gpu[cuda,cudnn]' brings CUDA and "
    "cuDNN)"
)

if TYPE_CHECKING:
    DeviceLike: TypeAlias = str | Sequence[Provider] | Device | ort.OrtDevice | ort.OrtEpDevice
else:  # older runtimes have no OrtEpDevice
    DeviceLike = str | Sequence[Provider] | Device | ort.OrtDevice


def resolve_device(device: DeviceLike) -> Device:
    """The device for a name, an OrtDevice, an OrtEpDevice or a list of providers.

    It has taken steps that match the CPU's, or else `ProviderError` is raised. Only ``"auto"``
    settles for the CPU.
    """
    if isinstance(device, Device):
        return device
    if isinstance(device, str):
        found = _named(device)
    elif isinstance(device, _ORT_DEVICES):
        found = _named(_name_of(device))
    elif isinstance(device, _EP_DEVICES):
        found = _named(_name_of_plugin(device))
    elif isinstance(device, Sequence) and device and all(map(_is_provider, device)):
        found = _served_by(device)
    else:
        raise _refusal(
            f"{device!r} is not a device name, an OrtDevice, an OrtEpDevice or a list of providers"
        )
    if (problem := _problem(found)) is not None:
        asked = device if isinstance(device, Sequence) else str(found)
        raise _refusal(f"the device {asked!r} {problem}")
    return found.located()


def available_devices() -> list[str]:
    """The names of the devices that start here."""
    gpus = itertools.takewhile(lambda gpu: _problem(gpu) is None, map(_cuda, itertools.count()))
    others = [Device.of_plugin(name, 0) for name in _plugins().values()]
    return ["cpu", *map(str, gpus), *(x.kind for x in others if _problem(x) is None)]


def _named(name: str) -> Device:
    if name == "auto":
        if _problem(_cuda(0)) is None:
            return _cuda(0)
        problem = plugins.start(WEBGPU, 0, (), hardware=True)
        return Device() if problem else Device.of_plugin(WEBGPU, 0)
    if name == "cpu":
        return Device()
    if match := re.fullmatch(r"([^:]+)(?::([0-9]+))?", name):
        index = int(match[2] or 0)
        if match[1] == "cuda":
            return _cuda(index)
        if provider := _plugins().get(plugins.short_name(match[1])):
            if provider == WEBGPU and index:
                raise _refusal(f"there is no {name!r}: WebGPU itself chooses among the GPUs")
            return Device.of_plugin(provider, index)
    raise _refusal(
        f"the device {name!r} is not 'cpu', 'cuda', 'cuda:<number>', 'webgpu', 'auto' or the name "
        "of a registered plugin"
    )


def _cuda(index: int) -> Device:
    # The CPU comes last for what the runtime keeps there in any case, such as shapes.
    return Device("cuda", index, ((_CUDA, {"device_id": index}), CPU))


def _plugins() -> dict[str, str]:
    """The providers of the registered plugins, and that of WebGPU, by their short names."""
    names = {WEBGPU, *(device.ep_name for device in plugins.registered())}
    return {plugins.short_name(name): name for name in sorted(names - {CPU, *_IN_CUDA_MEMORY})}


def _name_of(device: Any) -> str:
    kind = _KINDS.get(device.device_type(), f"OrtDevice of type {device.device_type()}")
    return f"cuda:{device.device_id()}" if kind == "cuda" else kind


def _name_of_plugin(device: Any) -> str:
    """The name of an OrtEpDevice."""
    if device.ep_name == _CUDA:
        return f"cuda:{device.memory_info(ort.OrtDeviceMemoryType.DEFAULT).device_id}"
    siblings = plugins.registered(device.ep_name)
    index = next(i for i, sibling in enumerate(siblings) if sibling is device)
    name = plugins.short_name(device.ep_name)
    return name if device.ep_name in (CPU, WEBGPU) else f"{name}:{index}"


def _is_provider(item: Any) -> bool:
    match item:
        case str() | (str(), Mapping()):
            return True
    return False


def _served_by(providers: Sequence[Provider]) -> Device:
    """Tensors live with the first provider, if it is CUDA or a plugin, and else on the host."""
    given = tuple(p if isinstance(p, str) else (p[0], dict(p[1])) for p in providers)
    name, options = with_options(given[0])
    if name in _plugins().values() and Device(providers=given[1:]).is_cpu_only:
        return Device.of_plugin(name, 0, options)
    if name not in _IN_CUDA_MEMORY:
        return Device(providers=given)
    if not (index := str(options.get("device_id", 0))).isdecimal():
        raise _refusal(f"the device_id of {name} must be a number from 0, not {index!r}")
    return Device("cuda", int(index), given)


def _problem(device: Device) -> str | None:
    """Why a device cannot be used, as the end of a sentence."""
    if device == Device():
        return None
    if device.is_plugin:
        return plugins.start(device.provider, device.index, settings_of(device.providers[0]))
    names = [with_options(provider)[0] for provider in device.providers]
    for name in names:
        if name == WEBGPU:
            return f"has {name} beside other providers; it must be first, and only the CPU follow"
        if name not in ort.get_available_providers():
            advice = " (install onnxruntime-gpu in place of onnxruntime)"
            return f"needs {name}, which this onnxruntime lacks" + advice * (name == _CUDA)
    return _start(device.kind, device.index, tuple(zip(names, map(settings_of, device.providers))))


@cache
def _start(kind: str, index: int, providers: tuple[tuple[str, Settings], ...]) -> str | None:
    is_cuda = any(name in _IN_CUDA_MEMORY for name, _ in providers)
    if is_cuda and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()  # pip puts CUDA and cuDNN where the system's loader does not look
    asked = tuple((name, dict(settings)) for name, settings in providers)
    try:
        return probe.disagreement(Device(kind, index, asked))
    except Exception as error:  # the runtime's errors share no other base
        advice = _CUDA_ADVICE if is_cuda else "check its driver and libraries"
        return f"did not start: {brief(probe.reason(error)).rstrip('.')}; {advice}"


def _refusal(reason: str) -> ProviderError:
    return ProviderError(
        f"{reason}. The devices here are {available_devices()}, and the providers are "
        f"{ort.get_available_providers()}."
    )


def _reduce(device: ort.OrtDevice) -> tuple[Any, ...]:
    kind = _KINDS.get(device.device_type())
    if kind is None:
        raise TypeError(f"an {_name_of(device)} cannot be pickled.")
    return ort.OrtDevice.make, (kind, device.device_id())


# An estimator keeps `device` as it was given, and scikit-learn copies and pickles parameters. An
# OrtEpDevice becomes its name, which also loads where the plugin is absent.
for _class in _ORT_DEVICES:
    copyreg.pickle(_class, _reduce)
for _class in _EP_DEVICES:
    copyreg.pickle(_class, lambda device: (str, (_name_of_plugin(device),)))
