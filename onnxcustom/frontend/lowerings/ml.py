"""The ``ai.onnx.ml`` operators that skl2onnx writes, as ordinary tensor operators."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnxcustom.graph import op
from onnxcustom.graph.builder import Value, constant
from onnxcustom.graph.tensors import cast, mask, reshape, total

Attributes = Mapping[str, Any]
MIRRORED = "mirrored"
"""An attribute that says that a node stores ``[-w, w]``, of which its lowering is given ``w``."""


def _scores(x: Value, attributes: Attributes) -> Value:
    x = cast(x, np.float32)
    if x.type.shape is not None and x.rank == 1:
        x = reshape(x, 1, -1)
    intercepts = attributes.get("intercepts")
    if intercepts is not None and intercepts.shape == (0,):
        intercepts = None
    return op.Gemm(x, attributes["coefficients"], intercepts, transB=1)


def _transformed(scores: Value, attributes: Attributes) -> Value:
    transform = attributes.get("post_transform", "NONE")
    if scores.shape[1] == 1 and transform != "PROBIT":  # the runtime leaves a lone score as it is
        return scores
    match transform:
        case "NONE":
            return scores
        case "LOGISTIC":
            return op.Sigmoid(scores)
        case "SOFTMAX":
            return op.Softmax(scores)
        case other:
            raise TypeError(f"post_transform={other!r} is not supported")


def _linear_regressor(inputs: Sequence[Value], attributes: Attributes) -> list[Value]:
    z, targets = _scores(inputs[0], attributes), attributes.get("targets", 1)
    if z.shape[1] != targets:
        raise TypeError(f"it has {z.shape[1]} intercept(s) for {targets} target(s)")
    return [_transformed(z, attributes)]


def _linear_classifier(inputs: Sequence[Value], attributes: Attributes) -> list[Value]:
    labels = attributes.get("classlabels_strings") or attributes["classlabels_ints"]
    z = scores = _scores(inputs[0], attributes)
    is_binary = z.shape[1] == 1 and len(labels) == 2
    if is_binary:
        scores = op.Concat(-z, z, axis=1)
    label = op.Gather(constant(labels), op.ArgMax(scores, axis=1, keepdims=0))
    if is_binary and attributes.get("post_transform") == "LOGISTIC":
        p = op.Sigmoid(z)
        return [label, op.Concat(1 - p, p, axis=1)]
    if is_binary and MIRRORED not in attributes and attributes.get("post_transform") != "PROBIT":
        return [label, op.Add(scores, [1, 0])]  # the runtime gives 1 - z and z
    return [label, _transformed(scores, attributes)]


def _scaler(inputs: Sequence[Value], attributes: Attributes) -> list[Value]:
    x = inputs[0] if inputs[0].type.is_float else cast(inputs[0], np.float32)
    return [cast((x - attributes["offset"]) * attributes["scale"], np.float32)]


def _normalizer(inputs: Sequence[Value], attributes: Attributes) -> list[Value]:
    x = cast(inputs[0], np.float32)
    match attributes.get("norm", "MAX"):
        case "L1":
            norm = total(abs(x), [-1], keepdims=True)
        case "L2":
            norm = op.ReduceL2(x, [-1])
        case _:
            norm = op.ReduceMax(x, [-1])
    return [x / (norm + mask(op.Equal(norm, 0), x))]


def _array_feature_extractor(inputs: Sequence[Value], attributes: Attributes) -> list[Value]:
    x, indices = inputs
    picked = op.Gather(x, reshape(indices, -1), axis=-1)
    return [reshape(picked, 1, -1) if len(x.type.shape or ()) == 1 else picked]


def _imputer(inputs: Sequence[Value], attributes: Attributes) -> list[Value]:
    (x,) = inputs
    kind = "float" if x.type.is_float else "int64"
    marker = attributes.get(f"replaced_value_{kind}", 0)
    missing = op.IsNaN(x) if np.isnan(marker) else op.Equal(x, marker)
    return [op.Where(missing, attributes[f"imputed_value_{kind}s"], x)]


def _binarizer(inputs: Sequence[Value], attributes: Attributes) -> list[Value]:
    return [mask(inputs[0] > attributes.get("threshold", 0.0), inputs[0])]


LOWERINGS: dict[str, Callable[[Sequence[Value], Attributes], list[Value]]] = {
    "ArrayFeatureExtractor": _array_feature_extractor,
    "Binarizer": _binarizer,
    "Imputer": _imputer,
    "LinearClassifier": _linear_classifier,
    "LinearRegressor": _linear_regressor,
    "Normalizer": _normalizer,
    "Scaler": _scaler,
    "ZipMap": lambda inputs, attributes: [inputs[0]],
}
