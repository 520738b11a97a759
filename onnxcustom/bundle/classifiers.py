"""How a file stores a linear model's weights, and a classifier's labels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from onnxcustom.bundle import storage
from onnxcustom.graph.schemas import read_attribute


def shape_coefficients(
    model: onnx.ModelProto, holders: Mapping[str, storage.Holder], arrays: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Give the flat coefficients of each linear model a row for each of its outputs."""
    shaped = {}
    for node, names in _find_linear_models(model, holders):
        settings = {attribute.name: attribute for attribute in node.attribute}
        if "intercepts" in names and arrays[names["intercepts"]].size:
            rows = arrays[names["intercepts"]].size
        else:
            rows = settings["targets"].i if "targets" in settings else len(_read_labels(node)) or 1
        shaped[names["coefficients"]] = arrays[names["coefficients"]].reshape(rows, -1)
    return shaped


def find_mirrored(
    model: onnx.ModelProto, holders: Mapping[str, storage.Holder], arrays: Mapping[str, np.ndarray]
) -> dict[str, int]:
    """Find the weights of binary linear classifiers, which skl2onnx writes once for each class.

    Training the two halves apart would let the label and the scores disagree.
    """
    groups = [
        dict.fromkeys(names.values(), 0)
        for node, names in _find_linear_models(model, holders)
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


def _find_linear_models(
    model: onnx.ModelProto, holders: Mapping[str, storage.Holder]
) -> list[tuple[onnx.NodeProto, dict[str, str]]]:
    name_of = {id(holder): name for name, holder in holders.items()}
    return [
        (node, {a.name: name_of[id(a)] for a in node.attribute if id(a) in name_of})
        for scope in storage.scopes(model)
        for node in scope.node
        if node.op_type in storage.LINEAR_MODELS
    ]


def _read_labels(node: onnx.NodeProto) -> tuple[Any, ...]:
    listed = (read_attribute(a) for a in node.attribute if a.name.startswith("classlabels_"))
    return next(filter(None, listed), ())


def class_labels(model: onnx.ModelProto, arrays: Mapping[str, np.ndarray]) -> np.ndarray | None:
    """Read the labels that a classifier gives to its columns, if it names them."""
    nodes = model.graph.node[::-1]
    decisions = {node.output[0] for node in nodes if node.op_type == "ArgMax"}
    for node in nodes:
        looks_up = node.op_type in ("ArrayFeatureExtractor", "Gather")
        if looks_up and node.input[1] in decisions and node.input[0] in arrays:
            return np.array(arrays[node.input[0]].tolist())
    return next((np.array(labels) for node in nodes if (labels := _read_labels(node))), None)
