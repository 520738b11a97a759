"""The ``ai.onnx.ml`` operators that skl2onnx writes, as ordinary tensor operators."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from onnxcustom.bundle import storage
from onnxcustom.graph import op
from onnxcustom.graph.builder import Value, constant
from onnxcustom.graph.schemas import read_attribute
from onnxcustom.graph.tensors import cast, mask, reshape, total

Attributes = Mapping[str, Any]
MIRRORED = "mirrored"
"""An attribute that says that a node stores ``[-w, w]``, of which its lowering is given ``w``."""


def shaped_attributes(
    model: onnx.ModelProto, holders: Mapping[str, storage.Holder], arrays: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """The flat coefficients of each linear model, with a row for each of its outputs."""
    shaped = {}
    for node, names in _linear_models(model, holders):
        settings = {attribute.name: attribute for attribute in node.attribute}
        if "intercepts" in names and arrays[names["intercepts"]].size:
            rows = arrays[names["intercepts"]].size
        else:
            rows = settings["targets"].i if "targets" in settings else len(_labels(node)) or 1
        shaped[names["coefficients"]] = arrays[names["coefficients"]].reshape(rows, -1)
    return shaped


def mirrored_arrays(
    model: onnx.ModelProto, holders: Mapping[str, storage.Holder], arrays: Mapping[str, np.ndarray]
) -> dict[str, int]:
    """The weights of binary linear classifiers, which skl2onnx writes out once for each class.

    Training the two halves apart would let the label and the scores disagree.
    """
    groups = [
        dict.fromkeys(names.values(), 0)
        for node, names in _linear_models(model, holders)
        if node.op_type == "LinearClassifier"
    ]
    if model.producer_name == "skl2onnx":  # in float64 it writes MatMul and Add instead
        made_by = {name: node for node in model.graph.node for name in node.output}
        decided = {node.input[0] for node in model.graph.node if node.op_type == "ArgMax"}
        for add in (made_by[name] for name in decided if name in made_by):
            product = made_by.get(add.input[0]) if add.op_type == "Add" else None
            if product is not None and product.op_type == "MatMul":
                groups.append({product.input[1]: -1, add.input[1]: -1})

    def is_mirrored(name: str, axis: int) -> bool:
        if name not in arrays or arrays[name].ndim == 0 or arrays[name].shape[axis] != 2:
            return False
        return np.array_equal(-arrays[name].take(0, axis), arrays[name].take(1, axis))

    tied = [group for group in groups if all(map(is_mirrored, group, group.values()))]
    return {name: axis for group in tied for name, axis in group.items()}


def _linear_models(
    model: onnx.ModelProto, holders: Mapping[str, storage.Holder]
) -> list[tuple[onnx.NodeProto, dict[str, str]]]:
    name_of = {id(holder): name for name, holder in holders.items()}
    return [
        (node, {a.name: name_of[id(a)] for a in node.attribute if id(a) in name_of})
        for scope in storage.scopes(model)
        for node in scope.node
        if node.op_type in storage.LINEAR_MODELS
    ]


def _labels(node: onnx.NodeProto) -> tuple[Any, ...]:
    listed = (read_attribute(a) for a in node.attribute if a.name.startswith("classlabels_"))
    return next(filter(None, listed), ())


def class_labels(model: onnx.ModelProto, arrays: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """The labels that a classifier gives to its columns, if it names them."""
    nodes = model.graph.node[::-1]
    decisions = {node.output[0] for node in nodes if node.op_type == "ArgMax"}
    for node in nodes:
        looks_up = node.op_type in ("ArrayFeatureExtractor", "Gather")
        if looks_up and node.input[1] in decisions and node.input[0] in arrays:
            return np.array(arrays[node.input[0]].tolist())
    return next((np.array(labels) for node in nodes if (labels := _labels(node))), None)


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
