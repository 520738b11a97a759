"""The one place where a device's name becomes execution providers and memory."""

from __future__ import annotations

import copyreg
import itertools
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

import onnx.parser
import onnxruntime as ort

from onnxcustom.exceptions import ProviderError

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_IN_CUDA_MEMORY = (_CUDA, "TensorrtExecutionProvider")
_NativeDevice = ort.capi.onnxruntime_pybind11_state.OrtDevice
_ORT_DEVICES = (ort.OrtDevice, _NativeDevice)
_KINDS = {_NativeDevice.cpu(): "cpu", _NativeDevice.cuda(): "cuda"}
_PROBE = '<ir_version: 8, opset_import: ["": 17]> g (float[1] x) => (float[1] y) { y = Neg(x) }'

Provider: TypeAlias = str | tuple[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Device:
    """Where tensors live, and the providers that compute on them. `str` gives the place."""

    kind: str = "cpu"
    index: int = 0
    providers: tuple[Provider, ...] = (_CPU,)

    @property
    def is_host(self) -> bool:
        return self.kind == "cpu"

    def native(self) -> Any:
        """The runtime's own description of this memory."""
        return ort.OrtDevice.make(self.kind, self.index)._get_c_device()

    def __str__(self) -> str:
        return self.kind if self.is_host else f"{self.kind}:{self.index}"


DeviceLike: TypeAlias = str | Sequence[Provider] | Device | ort.OrtDevice


def resolve_device(device: DeviceLike) -> Device:
    """The device for a name, an OrtDevice or a list of providers. It is known to start.

    Raises `ProviderError` otherwise. Only ``"auto"`` ever settles for the CPU.
    """
    if isinstance(device, Device):
        return device
    if isinstance(device, str):
        found = _named(device)
    elif isinstance(device, _ORT_DEVICES):
        found = _named(_name_of(device))
    elif isinstance(device, Sequence) and device and all(map(_is_provider, device)):
        found = _served_by(device)
    else:
        raise _refusal(f"{device!r} is not a device name, an OrtDevice or a list of providers")
    if (problem := _problem(found)) is not None:
        asked = device if isinstance(device, Sequence) else str(found)
        raise _refusal(f"the device {asked!r} {problem}")
    return found


def available_devices() -> list[str]:
    """The names of the devices that start here."""
    gpus = itertools.takewhile(lambda gpu: _problem(gpu) is None, map(_cuda, itertools.count()))
    return ["cpu", *map(str, gpus)]


def _named(name: str) -> Device:
    if name == "auto":
        return Device() if _problem(_cuda(0)) else _cuda(0)
    if name == "cpu":
        return Device()
    if match := re.fullmatch(r"cuda(?::([0-9]+))?", name):
        return _cuda(int(match[1] or 0))
    raise _refusal(f"the device {name!r} is not 'cpu', 'cuda', 'cuda:<number>' or 'auto'")


def _cuda(index: int) -> Device:
    # The CPU comes last for what the runtime keeps there in any case, such as shapes.
    return Device("cuda", index, ((_CUDA, {"device_id": index}), _CPU))


def _name_of(device: Any) -> str:
    kind = _KINDS.get(device.device_type(), f"OrtDevice of type {device.device_type()}")
    return f"cuda:{device.device_id()}" if kind == "cuda" else kind


def _is_provider(item: Any) -> bool:
    match item:
        case str() | (str(), Mapping()):
            return True
    return False


def _served_by(providers: Sequence[Provider]) -> Device:
    """Tensors live with the first provider. Those without CUDA memory copy from the host's."""
    given = tuple(p if isinstance(p, str) else (p[0], dict(p[1])) for p in providers)
    name, options = _with_options(given[0])
    if name not in _IN_CUDA_MEMORY:
        return Device(providers=given)
    if not (index := str(options.get("device_id", 0))).isdecimal():
        raise _refusal(f"the device_id of {name} must be a number from 0, not {index!r}")
    return Device("cuda", int(index), given)


def _with_options(provider: Provider) -> tuple[str, Mapping[str, Any]]:
    return (provider, {}) if isinstance(provider, str) else provider


def _problem(device: Device) -> str | None:
    """Why a device cannot be used, as the end of a sentence."""
    if device == Device():
        return None
    providers = [_with_options(provider) for provider in device.providers]
    for name, _ in providers:
        if name not in ort.get_available_providers():
            advice = " (install onnxruntime-gpu in place of onnxruntime)"
            return f"needs {name}, which this onnxruntime lacks" + advice * (name == _CUDA)
    return _start(tuple((n, tuple((k, str(v)) for k, v in o.items())) for n, o in providers))


@cache
def _start(providers: tuple[tuple[str, tuple[tuple[str, str], ...]], ...]) -> str | None:
    """A provider may be listed and still not start, and the runtime then goes on without it."""
    model = onnx.parser.parse_model(_PROBE).SerializeToString()
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    asked = [(name, dict(settings)) for name, settings in providers]
    try:
        started = ort.InferenceSession(model, options, asked, enable_fallback=False).get_providers()
    except Exception as error:  # the runtime's errors share no other base
        return f"did not start: {error}"
    missing = [name for name, _ in providers if name not in started]
    return f"did not start {missing[0]}; check its driver and libraries" if missing else None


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


# An estimator keeps `device` as it was given, and scikit-learn copies and pickles parameters.
for _class in _ORT_DEVICES:
    copyreg.pickle(_class, _reduce)
