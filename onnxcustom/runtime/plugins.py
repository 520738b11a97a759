"""Execution providers that are loaded from a library of their own, as WebGPU is."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from functools import cache
from pathlib import Path
from typing import Any

import onnxruntime as ort

from onnxcustom.exceptions import ProviderError
from onnxcustom.messages import brief

WEBGPU = "WebGpuExecutionProvider"
Settings = tuple[tuple[str, str], ...]
WRONG = 65
"""The exit status of a trial in which the plugin ran, and gave wrong numbers."""
_TIMEOUT = 120
# An empty module stands for the package, whose own imports, such as scikit-learn, take seconds.
_TRIAL = """import sys, types
sys.modules["onnxcustom"] = package = types.ModuleType("onnxcustom")
package.__path__ = sys.argv[1:]
from onnxcustom.runtime.trial import main
main()"""
_first_user: int | None = None
"""The process in which a plugin's driver was started."""


def short_name(provider: str) -> str:
    return provider.lower().removesuffix("executionprovider")


def registered(provider: str | None = None) -> list[Any]:
    """The OrtEpDevices of one provider, or of all. Runtimes before 1.22 have none."""
    found = ort.get_ep_devices() if hasattr(ort, "get_ep_devices") else []
    return [device for device in found if provider in (None, device.ep_name)]


def device_of(provider: str, index: int) -> Any:
    """The OrtEpDevice of a plugin that has started, for use in this process."""
    global _first_user
    _first_user = _first_user or os.getpid()
    if _first_user != os.getpid():
        raise ProviderError(
            f"{provider} was started before this process was forked, and its driver does not "
            "survive that. Start workers with 'spawn', as joblib does."
        )
    return registered(provider)[index]


def start(provider: str, index: int, settings: Settings, *, hardware: bool = False) -> str | None:
    """Register a plugin if it trains as the CPU does, or else end a sentence with why not.

    With `hardware`, a WebGPU adapter that is software counts as none.
    """
    if known := registered(provider):
        return _try(provider, known[0].ep_metadata.get("library_path"), index, settings, hardware)
    try:
        import onnxruntime_ep_webgpu
    except ImportError:
        return "did not start: its plugin is not installed. Run pip install 'onnxcustom[webgpu]'"
    library = onnxruntime_ep_webgpu.get_library_path()
    if (problem := _try(provider, library, index, settings, hardware)) is None:
        ort.register_execution_provider_library("onnxcustom.webgpu", library)
    return problem


@cache
def _try(
    name: str, library: str | None, index: int, settings: Settings, hardware: bool
) -> str | None:
    """Run the probe in another process: WebGPU aborts one in which it finds no adapter."""
    request = {"name": name, "library": library, "index": index, "settings": dict(settings)}
    try:
        done = subprocess.run(
            [sys.executable, "-P", "-c", _TRIAL, str(Path(__file__).parents[1])],
            input=json.dumps(request | {"hardware": hardware}),
            env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            capture_output=True,
            errors="replace",
            timeout=_TIMEOUT,
        )
    except subprocess.TimeoutExpired:
        return f"did not start: a few small steps took over {_TIMEOUT} seconds"
    if done.returncode == 0:
        return None
    lines = done.stderr.strip().splitlines() or [f"it crashed, with status {done.returncode}"]
    if done.returncode == WRONG:
        return lines[-1]
    problem = brief(lines[-1].rpartition("was false. ")[2]).rstrip(".")  # less the C++ assertion
    advice = ". It needs a GPU and its driver; on Linux, Vulkan's driver and libvulkan.so.1"
    return f"did not start: {problem}" + advice * (name == WEBGPU)
