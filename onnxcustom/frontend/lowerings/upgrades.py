"""Nodes of older opsets, restated in the working one.

``onnx.version_converter`` is of no use here: it needs the whole model in under 2 GB, and gives
up on local functions and on operators from other domains.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxcustom.frontend.lowerings.doubles import runnable
from onnxcustom.graph import op
from onnxcustom.graph.builder import Value, apply
from onnxcustom.graph.padding import pad
from onnxcustom.graph.schemas import OPSET, Operator
from onnxcustom.graph.tensors import reshape, reshape_like, size
from onnxcustom.graph.traits import REDUCTIONS

OLDEST_OPSET = 7

# operator: (the opset that did it, the attributes that became its second and later inputs)
_BECAME_INPUTS: dict[str, tuple[int, tuple[str, ...]]] = {
    "Clip": (11, ("min", "max")),
    "Dropout": (12, ("ratio",)),
    "Pad": (11, ("pads", "value")),
    "ReduceSum": (13, ("axes",)),
    "Slice": (10, ("starts", "ends", "axes")),
    "Split": (13, ("split",)),
    "Squeeze": (13, ("axes",)),
    "Unsqueeze": (13, ("axes",)),
    "Upsample": (9, ("scales",)),
    **dict.fromkeys(REDUCTIONS - {"ReduceSum"}, (18, ("axes",))),
}


def upgraded(
    op_type: str, opset: int, inputs: list[Any], attributes: dict[str, Any], count: int, name: str
) -> Sequence[Value]:
    """The `count` outputs of a default-domain node that was written for `opset`."""
    since, moved = _BECAME_INPUTS.get(op_type, (0, ()))
    if opset < since:
        inputs = [inputs[0], *(attributes.pop(key, None) for key in moved)]
    match op_type:
        case "Softmax" | "LogSoftmax" | "Hardmax" if opset < 13:
            x, axis = inputs[0], attributes.pop("axis", 1)
            if axis != -1 and (x.type.shape is None or axis != x.rank - 1):
                flat = apply(Operator(op_type), [op.Flatten(x, axis=axis)], name=name)[0]
                return [reshape_like(flat, x)]
        case "Upsample" | "Resize" if opset < 11:
            mode = attributes.get("mode", "nearest").removeprefix("bi")
            return [_old_resize(inputs[0], inputs[1], mode, name, may_shrink=op_type == "Resize")]
        case "Resize":  # before opset 13, an empty tensor stood for an input that is left out
            inputs = [None if v is None or v.type.shape == (0,) else v for v in inputs]
        case "Pad" if len(inputs) > 3 and inputs[3] is not None:
            return [pad(inputs[0], inputs[1], inputs[3], inputs[2], attributes.get("mode"))]
        case "Scatter":
            op_type = "ScatterElements"
        case "TopK" if opset < 10:
            inputs.append([attributes.pop("k")])
        case "Split" if opset < 18 and (len(inputs) < 2 or inputs[1] is None):
            attributes["num_outputs"] = count
        case "BatchNormalization" if opset < 14:
            if not attributes.pop("spatial", 1):
                raise TypeError("spatial=0 is not supported")
            attributes["training_mode"], count = (1, 3) if count > 1 else (0, 1)
        case "GroupNormalization" if opset < 21:  # scale and bias were per group
            x, groups = inputs[0], attributes["num_groups"]
            spread = op.Div(np.ones(1, np.int64) * size(x, 1), np.array([groups]))
            shape = op.Concat(np.array([groups]), spread, axis=0)
            inputs[1:] = [reshape(op.Expand(reshape(v, -1, 1), shape), -1) for v in inputs[1:]]
        case "GridSample" if opset < 20:
            attributes["mode"] = attributes.get("mode", "linear").removeprefix("bi")
        case "DFT" if opset < 20:
            inputs = [inputs[0], [*inputs, None][1], attributes.pop("axis", 1)]
        case "RoiAlign" if opset < 16:
            attributes["coordinate_transformation_mode"] = "output_half_pixel"
        case "MaxPool" | "AveragePool" | "LpPool" if attributes.get("ceil_mode"):
            if attributes.get("auto_pad", "").startswith("SAME"):
                del attributes["ceil_mode"]  # the padding makes the windows fit
            elif _may_start_outside(attributes):
                opset = max(opset, 22)
        case "Scan":
            raise TypeError("Scan is not supported before opset 9")
    return [runnable(y) for y in apply(_current(op_type, opset), inputs, attributes, count, name)]


def _current(op_type: str, opset: int) -> Operator:
    schema = Operator(op_type, "", opset).schema
    return Operator(op_type, "", max(OPSET, schema.since_version if schema else OPSET))


def _may_start_outside(pool: dict[str, Any]) -> bool:
    """Whether rounding up may add a window that starts beyond the image.

    The runtime drops that window. Shape inference does so only from opset 22.
    """
    kernel = pool["kernel_shape"]
    after = pool.get("pads", [0] * len(kernel))[-len(kernel) :]
    return any(pad + step > k for pad, step, k in zip(after, pool.get("strides", ()), kernel))


def _old_resize(x: Value, scales: Any, mode: str, name: str, *, may_shrink: bool) -> Value:
    """Before opset 11, "nearest" rounded down on the axes that grow, and up on the others."""

    def resized(x: Value, scales: Any, rounding: str) -> Value:
        attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
        return apply(Operator("Resize"), [x, None, scales], attributes | {"mode": mode}, 1, name)[0]

    if mode != "nearest" or not may_shrink:
        return resized(x, scales, "floor")
    if scales.const is None:
        return resized(resized(x, op.Min(scales, 1), "ceil"), op.Max(scales, 1), "floor")
    if (scales.const < 1).any():
        x = resized(x, np.minimum(scales.const, 1), "ceil")
    return resized(x, np.maximum(scales.const, 1), "floor")
