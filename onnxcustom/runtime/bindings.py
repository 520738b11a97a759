"""IO bindings that remember what is bound."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np
from onnxruntime import OrtValue

from onnxcustom.runtime.buffers import duplicate, share
from onnxcustom.runtime.providers import Device
from onnxcustom.runtime.sessions import Session

Tensor: TypeAlias = OrtValue | np.ndarray


class Binding:
    """The buffers that a session reads and writes. Binding one that is bound already is free.

    Every bound buffer is kept alive, so its address cannot be given to another while it is here.

    The runtime copies an input as it is bound, if the node that reads it runs in other memory, and
    never sees a later write. So with any provider but the CPU's, inputs are bound before each run.
    """

    def __init__(self, session: Session) -> None:
        self.session, self._is_cpu_only = session, session.device.is_cpu_only
        self.n_binds = 0
        """How often a buffer has been bound, as opposed to found in place."""
        self.clear()

    def clear(self) -> None:
        """Let go of all buffers."""
        self._native = self.session.native
        self._io = self._native.io_binding()
        self._bound: dict[str, tuple[Tensor, OrtValue, tuple[Any, ...]]] = {}
        self._given_outputs: list[str] = []
        self._before_each_run: dict[str, OrtValue] = {}

    def bind(self, inputs: Mapping[str, Tensor], outputs: Mapping[str, OrtValue] = {}) -> None:
        """Bind inputs and outputs. No buffer may be both: it would be read half-written."""
        if self._native is not self.session.native:  # after a fork
            bound = {name: tensor for name, (tensor, _, _) in self._bound.items()}
            self.clear()
            inputs = {k: v for k, v in bound.items() if k in self.session.input_names} | {**inputs}
            outputs = {k: v for k, v in bound.items() if k not in inputs} | {**outputs}
        for name, tensor in inputs.items():
            if (value := self._changed(name, tensor)) is None:
                continue
            if self._is_cpu_only:
                self._io.bind_ortvalue_input(name, value)
            else:
                self._before_each_run[name] = value
        for name, tensor in outputs.items():
            if (value := self._changed(name, tensor)) is not None:
                self._io.bind_ortvalue_output(name, value)

    def _changed(self, name: str, tensor: Tensor) -> OrtValue | None:
        """The value to bind, or None if the tensor is bound already."""
        old = self._bound.get(name)
        if isinstance(tensor, OrtValue):
            if old is not None and old[0] is tensor:
                return None
            identity: tuple[Any, ...] = (object(),)  # a sequence has no address
            if tensor.is_tensor():
                identity = tensor.data_ptr(), tensor.shape(), tensor.data_type()
        elif tensor.flags.c_contiguous:
            identity = (tensor.ctypes.data, tensor.shape, tensor.dtype)
        else:  # a copy is bound, which would miss later changes to the array
            identity = (object(),)
        if old is not None and old[2] == identity:
            return None
        value = tensor if isinstance(tensor, OrtValue) else share(tensor, Device())
        self._bound[name] = tensor, value, identity
        self.n_binds += 1
        return value

    def run(self, *, interruptible: bool = False) -> None:
        """Run, with a buffer bound to every output."""
        for name, value in self._before_each_run.items():
            self._io.bind_ortvalue_input(name, value)
        self.session.run_bound(self._io, interruptible=interruptible)

    def __call__(
        self, inputs: Mapping[str, Tensor], out: Mapping[str, OrtValue] = {}
    ) -> dict[str, OrtValue]:
        """All outputs: in the buffers of `out`, and otherwise in new ones, the caller's to keep."""
        names = self.session.output_names
        if list(out) != self._given_outputs:
            self._io.clear_binding_outputs()
            self._bound = {k: v for k, v in self._bound.items() if k not in names}
            self._given_outputs = list(out)
        self.bind(inputs, out)
        given = (self._bound[name][1] for name in inputs if out)
        read = {value.data_ptr() for value in given if value.is_tensor()}
        for name, value in out.items():
            if value.data_ptr() in read:
                raise ValueError(
                    f"the buffer for {name!r} is also an input or another output, which gives "
                    "wrong results. Alternate between two sets of buffers."
                )
            read.add(value.data_ptr())
        allocated = [name for name in names if name not in out]
        for name in allocated:
            self._leave_to_session(name)
        self.run()
        results = {**out, **{k: self._take(k, i) for i, k in enumerate(allocated, len(out))}}
        return {name: results[name] for name in names}

    def _leave_to_session(self, name: str) -> None:
        """Have the next run allocate an output, and drop the buffer that it has now."""
        # Natively, since the wrapper cannot name a plugin's memory.
        self._io._iobinding.bind_output(name, self.session.output_memory[name])

    def _take(self, name: str, index: int) -> OrtValue:
        """Return an output that the session has allocated, in a form that may outlive it."""
        # By index: iterating gives references, which older runtimes overwrite in the next run.
        value = OrtValue(self._io.get_outputs_as_ortvaluevector()[index])
        device = self.session.device
        if not device.is_plugin or not value.is_tensor() or value.device_name() == "cpu":
            return value
        # A plugin's buffer crashes if it is freed after its session. No reference from Python can
        # prevent that, since any binding that the buffer is given to becomes one of its owners.
        copy = duplicate(value, device)
        self._leave_to_session(name)
        return copy
