"""The experimental operators of opsets before 10, which the runtime still runs."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from onnxcustom.frontend.lowerings import Attributes, Inputs
from onnxcustom.graph import op
from onnxcustom.graph.builder import Value
from onnxcustom.graph.tensors import softplus

_NO_END = np.iinfo(np.int64).max


def _affine(inputs: Inputs, attributes: Attributes) -> list[Value]:
    return [inputs[0] * attributes.get("alpha", 1.0) + attributes.get("beta", 0.0)]


def _crop(inputs: Inputs, attributes: Attributes) -> list[Value]:
    left, top, right, bottom = attributes["border"]
    ends = [-bottom or _NO_END, -right or _NO_END]
    if "scale" in attributes:
        height, width = attributes["scale"]
        ends = [top + height, left + width]
    return [op.Slice(inputs[0], [top, left], ends, [2, 3])]


def _dynamic_slice(inputs: Inputs, attributes: Attributes) -> list[Value]:
    return [op.Slice(*inputs)]


def _image_scaler(inputs: Inputs, attributes: Attributes) -> list[Value]:
    bias = np.reshape(attributes["bias"], (-1, 1, 1))
    return [inputs[0] * attributes.get("scale", 1.0) + bias]


def _parametric_softplus(inputs: Inputs, attributes: Attributes) -> list[Value]:
    return [softplus(inputs[0] * attributes["beta"]) * attributes["alpha"]]


def _scale(inputs: Inputs, attributes: Attributes) -> list[Value]:
    return [inputs[0] * attributes.get("scale", 1.0)]


def _scaled_tanh(inputs: Inputs, attributes: Attributes) -> list[Value]:
    return [op.Tanh(inputs[0] * attributes["beta"]) * attributes["alpha"]]


def _normalization(inputs: Inputs, attributes: Attributes) -> list[Value] | None:
    """MeanVarianceNormalization with the attributes that it had before opset 9."""
    if attributes.keys().isdisjoint({"across_channels", "normalize_variance"}):
        return None
    axes = [0, 1, 2, 3] if attributes.get("across_channels") else [0, 2, 3]
    centred = inputs[0] - op.ReduceMean(inputs[0], axes)
    if not attributes.get("normalize_variance", 1):
        return [centred]
    return [centred / op.Sqrt(op.ReduceMean(centred * centred, axes))]


LOWERINGS: dict[str, Callable[[Inputs, Attributes], list[Value] | None]] = {
    "Affine": _affine,
    "Crop": _crop,
    "DynamicSlice": _dynamic_slice,
    "ImageScaler": _image_scaler,
    "MeanVarianceNormalization": _normalization,
    "ParametricSoftplus": _parametric_softplus,
    "Scale": _scale,
    "ScaledTanh": _scaled_tanh,
}
