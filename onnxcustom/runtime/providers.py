"""A device as the runtime knows it: execution providers, and the memory that they read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import onnxruntime as ort

from onnxcustom.runtime import plugins
from onnxcustom.runtime.plugins import Settings

CPU = "CPUExecutionProvider"
Provider: TypeAlias = str | tuple[str, Mapping[str, Any]]


@dataclass(frozen=True)
class Device:
    """Where tensors live, and the providers that compute on them. `str` gives the place."""

    kind: str = "cpu"
    index: int = 0
    providers: tuple[Provider, ...] = (CPU,)
    is_plugin: bool = False
    """Whether the first provider is a plugin. Then `index` counts among its devices."""

    @classmethod
    def of_plugin(cls, provider: str, index: int, options: Mapping[str, Any] = {}) -> Device:
        return cls(plugins.short_name(provider), index, ((provider, {**options}), CPU), True)

    def located(self) -> Device:
        """Return the device as one on the host, if it is a plugin without memory of its own."""
        is_on_host = self.is_plugin and self.plugin_memory() is None
        return replace(self, kind="cpu") if is_on_host else self

    @property
    def is_host(self) -> bool:
        return self.kind == "cpu"

    @property
    def provider(self) -> str:
        """The name of the provider that has the first choice of nodes."""
        return with_options(self.providers[0])[0]

    @property
    def is_cpu_only(self) -> bool:
        """Whether no provider may have memory of its own, even if it keeps that to itself."""
        return all(with_options(provider)[0] == CPU for provider in self.providers)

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
        options.add_provider_for_devices([plugin], dict(settings_of(self.providers[0])))
        return None

    def __str__(self) -> str:
        return self.kind if self.is_host else f"{self.kind}:{self.index}"


def with_options(provider: Provider) -> tuple[str, Mapping[str, Any]]:
    return (provider, {}) if isinstance(provider, str) else provider


def settings_of(provider: Provider) -> Settings:
    return tuple((key, str(value)) for key, value in with_options(provider)[1].items())
