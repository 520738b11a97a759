"""From a `Function` to a model, or to a session that is called by the function's own names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from onnxcustom.compiler.gpu.fallbacks import log_fallbacks
from onnxcustom.compiler.pipeline import Stage, Target, run_passes, tensor_names, with_tensor_names
from onnxcustom.graph import Function, Node
from onnxcustom.graph.export import to_model
from onnxcustom.runtime import Binding, Device, OrtValue, Session, Tensor, available_threads

_WORTH_THREADS = 2.5e-4
"""Seconds. Threads slow down a graph that is quicker than this."""


def exported(
    function: Function,
    external: dict[str, np.ndarray] | None = None,
    device: Device | None = None,
    nodes: dict[str, Node] | None = None,
) -> onnx.ModelProto:
    """A function whose names are strings, as a model for a device; by default, for the CPU.

    `external` and `nodes` are those of `to_model`.
    """
    final = run_passes(Stage.EXPORT, function, Target(device or Device()))
    return to_model(final.inputs, final.outputs, external=external, nodes=nodes)


def compiled(function: Function, device: Device, n_threads: int = 1, **options: bool) -> Session:
    """A function whose names are strings, as a session. What a device leaves out is logged."""
    external: dict[str, np.ndarray] = {}
    nodes: dict[str, Node] = {}
    model = exported(function, external, device, nodes).SerializeToString()
    op_types = {node.op_type for node in nodes.values()}
    session = Session(model, device, n_threads, external, op_types=op_types, **options)
    log_fallbacks(session, nodes)
    return session


class Program:
    """A compiled function. Its cost in `seconds` decides the threads, unless the target does."""

    def __init__(
        self, function: Function, target: Target, seconds: float = 0, *, plan_memory: bool = False
    ) -> None:
        self.inputs, self.outputs = tensor_names(function)
        named, threads = with_tensor_names(function), threads_for(seconds, target.n_threads)
        options = {"plan_memory": plan_memory, "float_products": target.mode == "training"}
        self.session = compiled(named, target.device, threads, **options)

    def places(self) -> dict[Any, Device]:
        """For each input, the memory in which it is read without a copy."""
        places = self.session.places()
        return {name: places[own] for name, own in self.inputs.items()}

    def __call__(self, feeds: Mapping[Any, Any]) -> dict[Any, np.ndarray]:
        """The outputs as new arrays. Feeds that it does not take are ignored."""
        results = self.session.run({own: feeds[name] for name, own in self.inputs.items()})
        return dict(zip(self.outputs, results.values()))

    def bound(self, inputs: Mapping[Any, Tensor], outputs: Mapping[Any, OrtValue]) -> Binding:
        """A new binding, with these buffers in place."""
        binding = Binding(self.session)
        binding.bind(self.named_inputs(inputs), self.named_outputs(outputs))
        return binding

    def named_inputs(self, tensors: Mapping[Any, Tensor]) -> dict[str, Tensor]:
        """Those of the tensors that it takes, by the session's names."""
        return {self.inputs[name]: item for name, item in tensors.items() if name in self.inputs}

    def named_outputs(self, buffers: Mapping[Any, OrtValue]) -> dict[str, OrtValue]:
        return {self.outputs[name]: buffer for name, buffer in buffers.items()}


def threads_for(seconds: float, n_threads: int | None) -> int:
    """The user's number of threads, or else one that suits a graph of this cost."""
    return n_threads or (available_threads() if seconds > _WORTH_THREADS else 1)
