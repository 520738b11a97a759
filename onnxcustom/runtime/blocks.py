"""The runtime's own layout of images, in which channels go in blocks as wide as a register."""

from __future__ import annotations

import platform
from functools import cache

import numpy as np
from onnx import TensorProto, helper

from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.graph.schemas import BLOCKED
from onnxcustom.runtime.providers import Device
from onnxcustom.runtime.sessions import Session


@cache
def block_size() -> int | None:
    """How many channels make a block on this processor. None if it has no such kernels."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return None  # elsewhere they are missing, or written for some shapes only
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in "xy")
    node = helper.make_node("ReorderInput", ["x"], ["y"], domain=BLOCKED)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(BLOCKED, 1)]
    graph = helper.make_graph([node], "blocks", [x], [y])
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    try:
        session = Session(model.SerializeToString(), Device())
    except UnsupportedModelError:
        return None
    return int(session.run({"x": np.zeros((1, 4, 1, 1), np.float32)})["y"].shape[1])
