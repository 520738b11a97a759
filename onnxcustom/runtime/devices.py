"""The one place where a device's name becomes execution providers and memory."""

from __future__ import annotations

import copyreg
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, TypeAlias

import onnxruntime as ort

from onnxcustom.exceptions import ProviderError
from onnxcustom.messages import brief
from onnxcustom.runtime import plugins, probe
from onnxcustom.runtime.plugins import WEBGPU, Settings

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_IN_CUDA_MEMORY = (_CUDA, "TensorrtExecutionProvider")
_NativeDevice = ort.capi.onnxruntime_pybind11_state.OrtDevice
_ORT_DEVICES = (ort.OrtDevice, _NativeDevice)
_EP_DEVICES: tuple[type, ...] = (ort.OrtEpDevice,) if hasattr(ort, "OrtEpDevice") else ()
_KINDS = {_NativeDevice.cpu(): "cpu", _NativeDevice.cuda(): "cuda"}
_CUDA_ADVICE = (
    "check its driver and libraries (pip install 'onnxruntime-gpu[cuda,cudnn]' brings CUDA and "
    "cuDNN)"
)

Provider: TypeAlias = str | tuple[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Device:
    """Where tensors live, and the providers that compute on them. `str` gives the place."""

    kind: str = "cpu"
    index: int = 0
    providers: tuple[Provider, ...] = (_CPU,)
    is_plugin: bool = False
    """Whether the first provider is a plugin. Then `index` counts among its devices."""

    @property
    def is_host(self) -> bool:
        return self.kind == "cpu"

    @property
    def provider(self) -> str:
        """The name of the provider that has the first choice of nodes."""
        return _with_options(self.providers[0])[0]

    @property
    def is_cpu_only(self) -> bool:
        """Whether no provider may have memory of its own, even if it keeps that to itself."""
        return all(_with_options(provider)[0] == _CPU for provider in self.providers)

    def plugin_memory(self) -> Any:
        """A plugin's OrtMemoryInfo; or None, if it computes in the host's memory."""
        plugin = plugins.device_of(self.provider, self.index)
        return plugin.memory_info(ort.OrtDeviceMemoryType.DEFAULT)

    def native(self) -> Any:
        """The runtime's own description of this memory."""
        if self.is_host or not self.is_plugin:
            return ort.OrtDevice.make(self.kind, self.index * (not self.is_host))._get_c_device()
        hardware, memory = plugins.device_of(self.provider, self.index).device, self.plugin_memory()
        kind = "npu" if hardware.type == ort.OrtHardwareDeviceType.NPU else "gpu"
        return ort.OrtDevice.make(kind, memory.device_id, memory.device_vendor_id)._get_c_device()

    def request(self, options: ort.SessionOptions) -> list[Provider] | None:
        """Ask for the providers: a plugin in the options, and others by the list that is given."""
        if not self.is_plugin:
            return list(self.providers)
        plugin = plugins.device_of(self.provider, self.index)
        options.add_provider_for_devices([plugin], dict(_settings(self.providers[0])))
        return None

    def __str__(self) -> str:
        return self.kind if self.is_host else f"{self.kind}:{self.index}"


if TYPE_CHECKING:
    DeviceLike: TypeAlias = str | Sequence[Provider] | Device | ort.OrtDevice | ort.OrtEpDevice
else:  # older runtimes have no OrtEpDevice
    DeviceLike = str | Sequence[Provider] | Device | ort.OrtDevice


def resolve_device(device: DeviceLike) -> Device:
    """The device for a name, an OrtDevice, an OrtEpDevice or a list of providers.

    It has taken a step, or else `ProviderError` is raised. Only ``"auto"`` settles for the CPU.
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
    if found.is_plugin and found.plugin_memory() is None:
        return Device("cpu", found.index, found.providers, is_plugin=True)
    return found


def available_devices() -> list[str]:
    """The names of the devices that start here."""
    gpus = itertools.takewhile(lambda gpu: _problem(gpu) is None, map(_cuda, itertools.count()))
    others = [_plugin(name, 0) for name in _plugins().values()]
    return ["cpu", *map(str, gpus), *(x.kind for x in others if _problem(x) is None)]


def _named(name: str) -> Device:
    if name == "auto":
        if _problem(_cuda(0)) is None:
            return _cuda(0)
        return Device() if plugins.start(WEBGPU, 0, (), hardware=True) else _plugin(WEBGPU, 0)
    if name == "cpu":
        return Device()
    if match := re.fullmatch(r"([^:]+)(?::([0-9]+))?", name):
        index = int(match[2] or 0)
        if match[1] == "cuda":
            return _cuda(index)
        if provider := _plugins().get(plugins.short_name(match[1])):
            if provider == WEBGPU and index:
                raise _refusal(f"there is no {name!r}: WebGPU itself chooses among the GPUs")
            return _plugin(provider, index)
    raise _refusal(
        f"the device {name!r} is not 'cpu', 'cuda', 'cuda:<number>', 'webgpu', 'auto' or the name "
        "of a registered plugin"
    )


def _cuda(index: int) -> Device:
    # The CPU comes last for what the runtime keeps there in any case, such as shapes.
    return Device("cuda", index, ((_CUDA, {"device_id": index}), _CPU))


def _plugins() -> dict[str, str]:
    """The providers of the registered plugins, and that of WebGPU, by their short names."""
    names = {WEBGPU, *(device.ep_name for device in plugins.registered())}
    return {plugins.short_name(name): name for name in sorted(names - {_CPU, *_IN_CUDA_MEMORY})}


def _plugin(provider: str, index: int, options: Mapping[str, Any] = {}) -> Device:
    return Device(plugins.short_name(provider), index, ((provider, {**options}), _CPU), True)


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
    return name if device.ep_name in (_CPU, WEBGPU) else f"{name}:{index}"


def _is_provider(item: Any) -> bool:
    match item:
        case str() | (str(), Mapping()):
            return True
    return False


def _served_by(providers: Sequence[Provider]) -> Device:
    """Tensors live with the first provider, if it is CUDA or a plugin, and else on the host."""
    given = tuple(p if isinstance(p, str) else (p[0], dict(p[1])) for p in providers)
    name, options = _with_options(given[0])
    if name in _plugins().values() and Device(providers=given[1:]).is_cpu_only:
        return _plugin(name, 0, options)
    if name not in _IN_CUDA_MEMORY:
        return Device(providers=given)
    if not (index := str(options.get("device_id", 0))).isdecimal():
        raise _refusal(f"the device_id of {name} must be a number from 0, not {index!r}")
    return Device("cuda", int(index), given)


def _with_options(provider: Provider) -> tuple[str, Mapping[str, Any]]:
    return (provider, {}) if isinstance(provider, str) else provider


def _settings(provider: Provider) -> Settings:
    return tuple((key, str(value)) for key, value in _with_options(provider)[1].items())


def _problem(device: Device) -> str | None:
    """Why a device cannot be used, as the end of a sentence."""
    if device == Device():
        return None
    if device.is_plugin:
        problem = plugins.start(device.provider, device.index, _settings(device.providers[0]))
        return problem and f"did not start: {problem}"
    names = [_with_options(provider)[0] for provider in device.providers]
    for name in names:
        if name == WEBGPU:
            return f"has {name} beside other providers; it must be first, and only the CPU follow"
        if name not in ort.get_available_providers():
            advice = " (install onnxruntime-gpu in place of onnxruntime)"
            return f"needs {name}, which this onnxruntime lacks" + advice * (name == _CUDA)
    return _start(tuple(zip(names, map(_settings, device.providers))))


@cache
def _start(providers: tuple[tuple[str, Settings], ...]) -> str | None:
    names = [name for name, _ in providers]
    is_cuda = not set(names).isdisjoint(_IN_CUDA_MEMORY)
    if is_cuda and hasattr(ort, "preload_dlls"):
        ort.preload_dlls()  # pip puts CUDA and cuDNN where the system's loader does not look
    asked = [(name, dict(settings)) for name, settings in providers]
    if (problem := probe.problem(ort.SessionOptions(), names, asked)) is None:
        return None
    advice = _CUDA_ADVICE if is_cuda else "check its driver and libraries"
    return f"did not start: {brief(' '.join(problem.split())).rstrip('.')}; {advice}"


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
