"""Inference sessions that keep to a thread limit, survive a fork, and answer Ctrl-C."""

from __future__ import annotations

import ctypes
import os
import re
import threading
import weakref
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import onnx.parser
import onnxruntime as ort

from onnxcustom.exceptions import ProviderError, UnsupportedModelError
from onnxcustom.messages import brief
from onnxcustom.runtime.buffers import share
from onnxcustom.runtime.memory import out_of_memory
from onnxcustom.runtime.optimizers import find_idle_optimizers
from onnxcustom.runtime.plugins import WEBGPU
from onnxcustom.runtime.providers import Device, with_options

NATIVE = ort.capi.onnxruntime_pybind11_state
"""The runtime's compiled module. That of onnxruntime-training also builds gradients."""
RUNTIME_ERRORS = (
    RuntimeError,
    *(getattr(NATIVE, name) for name in ("Fail", "InvalidArgument", "InvalidGraph")),
    *(getattr(NATIVE, name) for name in ("NotImplemented", "RuntimeException", "EPFail")),
)
_FATAL = 4  # the runtime's errors are raised; there is no need for it to print them too
_BORROW = "session.use_external_initializer_file_buffers_directly"
_RECORD_PLACES = "session.record_ep_graph_assignment_info"
_OUT_OF_MEMORY = re.compile(
    r"Failed to allocate memory|bad.alloc|out of memory|is smaller than requested bytes"
)
_CONVOLUTION = """<ir_version: 8, opset_import: ["": 17]>
    packed (float[1, 1, 2, 2] x) => (float[1, 1, 1, 1] y) <float[1, 1, 2, 2] w = {1, 2, 3, 4}> {
        y = Conv(x, w)
    }"""
_alive: weakref.WeakSet[Session] = weakref.WeakSet()


def runtime_version() -> tuple[int, ...]:
    """The major and minor number of the installed onnxruntime."""
    return tuple(int(part) for part in ort.__version__.split(".")[:2])


class Session:
    """A compiled model.

    `external` holds the initializers that the model only declares. From onnxruntime 1.32 on they
    are not copied. With `plan_memory`, the runtime lays out all tensors in one block after the
    first run. That saves a little time for each node, and can double their memory. With
    `float_products`, it does not round the input of a dequantized matrix to 8 bits, as it else may.
    Loading is quicker if all of the model's `op_types` are given.
    """

    def __init__(
        self,
        model: bytes,
        device: Device,
        n_threads: int = 1,
        external: Mapping[str, np.ndarray] | None = None,
        *,
        optimize: bool = True,
        plan_memory: bool = False,
        float_products: bool = False,
        op_types: Iterable[str] | None = None,
    ) -> None:
        self.model, self.device, self.n_threads, self.optimize = model, device, n_threads, optimize
        self.plan_memory, self.float_products = plan_memory, float_products
        self._idle = find_idle_optimizers(op_types) if op_types and device.is_host else []
        self._external = {name: share(array, Device()) for name, array in (external or {}).items()}
        self._native: ort.InferenceSession | None = self._compile()
        self.input_names = [item.name for item in self._native.get_inputs()]
        self.output_names = [item.name for item in self._native.get_outputs()]
        memory = device.native()
        # `Binding` cannot copy a sequence out of a plugin's memory, so that stays on the host.
        for_others = Device().native() if device.is_plugin else memory
        self.output_memory = {
            item.name: memory if item.type.startswith("tensor") else for_others
            for item in self._native.get_outputs()
        }
        """Where each new result is put."""
        _alive.add(self)

    @property
    def native(self) -> ort.InferenceSession:
        """The runtime's session. A forked child gets one of its own."""
        if self._native is None:
            self._native = self._compile()
        return self._native

    def places(self) -> dict[str, Device]:
        """For each input, the device or the host: where it is read without a copy."""
        if self.device.is_host or not hasattr(self.native, "get_input_memory_infos"):
            return dict.fromkeys(self.input_names, self.device)
        wanted = zip(self.input_names, self.native.get_input_memory_infos())
        return {name: Device() if memory.name == "Cpu" else self.device for name, memory in wanted}

    def host_nodes(self) -> dict[str, str]:
        """The operator of each node that a device left to the CPU. Older runtimes do not tell."""
        if self.device.is_host or not hasattr(self.native, "get_provider_graph_assignment_info"):
            return {}
        parts = self.native.get_provider_graph_assignment_info()
        on_host = (part for part in parts if part.ep_name == Device().provider)
        return {node.name: node.op_type for part in on_host for node in part.get_nodes()}

    def _compile(self) -> ort.InferenceSession:
        options = ort.SessionOptions()
        options.intra_op_num_threads = self.n_threads
        options.log_severity_level = _FATAL
        # Otherwise the threads of an idle session spin, on the cores that the next one needs.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        options.enable_mem_pattern = self.plan_memory
        # This would hold a dead tensor's memory until another of its shape is made, out of cache.
        options.enable_mem_reuse = False
        # Denormals are not flushed: that switch would also change the caller's own arithmetic.
        if not self.optimize:
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if self.float_products:
            options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
        if self._external:
            options.add_session_config_entry(_BORROW, "1")
            options.add_external_initializers(list(self._external), list(self._external.values()))
        if not self.device.is_host:
            options.add_session_config_entry(_RECORD_PLACES, "1")
        # session.use_env_allocators stays off. With it, WebGPU 0.5 clears a freed buffer for its
        # next user at once, ahead of the session's queued kernels that still read or write it.
        providers = self.device.request(options)
        try:
            if is_webgpu := self.device.provider == WEBGPU:
                _free_dead_constants(self.device)
            # WebGPU's Conv may overlook padding, so the compiler keeps some in a Pad.
            unwanted = self._idle + ["Pad_Fusion"] * is_webgpu
            # This one may abort the process on a step's Scan, and no product there could use it.
            unwanted += ["QDQPropagationTransformer"] * self.float_products
            native = _load(self.model, options, providers, *unwanted)
        except RUNTIME_ERRORS as error:
            if _OUT_OF_MEMORY.search(str(error)):
                raise failure(error) from error
            message = f"onnxruntime {ort.__version__} cannot load the graph: {_brief(error)}"
            raise UnsupportedModelError(message) from error
        native.disable_fallback()
        if (wanted := self.device.provider) not in native.get_providers():
            raise ProviderError(f"{wanted} did not start, so {self.device} cannot be used.")
        return native

    def run(self, feeds: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """All outputs as new arrays, from arrays or OrtValues. Threads may call this at once."""
        try:
            return dict(zip(self.output_names, self.native.run(None, feeds)))
        except RUNTIME_ERRORS as error:
            raise failure(error, self.device) from error

    def run_bound(self, binding: ort.IOBinding, *, interruptible: bool = False) -> None:
        """Run on bound buffers. Python sees Ctrl-C only between runs, unless `interruptible`."""
        try:
            if interruptible:
                self._run_aside(binding)
            else:
                self.native.run_with_iobinding(binding)
        except RUNTIME_ERRORS as error:
            raise failure(error, self.device) from error

    def _run_aside(self, binding: ort.IOBinding) -> None:
        options, errors, done = ort.RunOptions(), [], threading.Event()

        def work() -> None:
            try:
                self.native.run_with_iobinding(binding, options)
            except Exception as error:
                errors.append(error)
            finally:
                done.set()

        worker = threading.Thread(target=work, name="onnxcustom step")
        worker.start()
        try:
            while not done.wait(0.2):
                pass
        finally:
            options.terminate = True
            worker.join()
        if errors:
            raise errors[0]


def _load(
    model: bytes, options: ort.SessionOptions, providers: Any, *unwanted: str
) -> ort.InferenceSession:
    def without(*fusions: str) -> ort.InferenceSession:
        # DivMulFusion only trades a product for a slower quotient, and crashes onnxruntime 1.19.
        disabled = ["DivMulFusion", *fusions]
        return ort.InferenceSession(
            model, options, providers, enable_fallback=False, disabled_optimizers=disabled
        )

    try:
        return without(*unwanted)
    except RUNTIME_ERRORS as error:
        if "FusedMatMul" not in str(error):
            raise
    # Older runtimes fuse float64 products into an operator that they have no float64 kernel for.
    return without("MatmulTransposeFusion", "MatMulScaleFusion", *unwanted)


def _free_dead_constants(device: Device) -> None:
    """Make WebGPU free the constants of the sessions that are gone, such as a frozen model's.

    It does so only after it has packed a kernel's weights. So load a convolution, in the layout
    in which it packs the filter.
    """
    settings = {**with_options(device.providers[0])[1], "preferredLayout": "NHWC"}
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, _FATAL
    providers = Device.of_plugin(WEBGPU, device.index, settings).request(options)
    _load(onnx.parser.parse_model(_CONVOLUTION).SerializeToString(), options, providers)


def failure(error: Exception, device: Device | None = None) -> ValueError | MemoryError:
    """What one of the runtime's errors means to the user."""
    if _OUT_OF_MEMORY.search(str(error)):
        return out_of_memory(_brief(error))
    message = f"the model cannot run on this data: {_brief(error)}"
    if device is not None and not device.is_host:
        message = f"{message.rstrip('.')}. If that is a limit of {device}, use device='cpu'."
    return ValueError(message)


def _brief(error: Exception) -> str:
    """The runtime's message without its status codes and C++ locations."""
    text = re.sub(r"^.*?\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    text = re.sub(r"(node with name '.*?)_\d+'", r"\1'", text)  # the number that export adds
    return brief(re.sub(r"/\S+\.(?:cc|h|cpp):\d+ .*?\)(?: const)? ", "", text).strip())


def _abandon_sessions() -> None:
    """After a fork: the sessions' threads are gone, so running or freeing one would hang."""
    for session in _alive:
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(session._native))
        session._native = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_abandon_sessions)
