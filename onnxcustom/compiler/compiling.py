"""From values to a session."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from onnxcustom.graph import Value
from onnxcustom.graph.export import to_model
from onnxcustom.passes.simplify import simplify
from onnxcustom.runtime import Device, Session, available_threads

_WORTH_THREADS = 2.5e-4
"""Seconds. Threads slow down a graph that is quicker than this."""


def compile_graph(
    inputs: Mapping[str, Value],
    outputs: Mapping[str, Value],
    device: Device,
    n_threads: int = 1,
    *,
    plan_memory: bool = False,
) -> Session:
    external: dict[str, np.ndarray] = {}
    model = to_model(inputs, dict(zip(outputs, simplify(outputs.values()))), external=external)
    return Session(model.SerializeToString(), device, n_threads, external, plan_memory=plan_memory)


def threads_for(seconds: float, n_threads: int | None) -> int:
    """The user's number of threads, or else one that suits a graph of this cost."""
    return n_threads or (available_threads() if seconds > _WORTH_THREADS else 1)
