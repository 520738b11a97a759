"""A classifier's last layer and the nodes after it, as they stand in the file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import onnx

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.protos import list_inputs
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.graph.traits import BINARY_ARITHMETIC
from onnxcustom.messages import few

LOOKUPS = ("ArrayFeatureExtractor", "Gather")
_LAYERS = ("Conv", "Gemm", "LinearClassifier", "MatMul")
_OTHER_LAYERS = (
    "ConvInteger", "DynamicQuantizeMatMul", "FusedGemm", "FusedMatMul", "LinearRegressor",
    "MatMulInteger", "MatMulIntegerToFloat", "MatMulNBits", "QGemm", "QLinearConv", "QLinearMatMul",
    "SVMClassifier", "TreeEnsemble", "TreeEnsembleClassifier",
)  # fmt: skip
_FOR_ANY_WIDTH = (
    *BINARY_ARITHMETIC, "Abs", "ArgMax", "Cast", "Clip", "Dropout", "Equal", "Exp", "Flatten",
    "GlobalAveragePool", "Greater", "Identity", "Log", "LogSoftmax", "Neg", "Normalizer", "Not",
    "Reciprocal", "ReduceMax", "ReduceMean", "ReduceSum", "Relu", "Reshape", "Resize", "Sigmoid",
    "Softmax", "Squeeze", "TopK", "Transpose", "Unsqueeze", "ZipMap",
)  # fmt: skip
"""Operators that single out no column."""


def cannot_add_classes(why: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"Head: keep_classes=True cannot add classes to this model: {why} Without keep_classes, "
        "Head makes a new last layer for the classes in y."
    )


def describe_node(node: onnx.NodeProto) -> str:
    return f"{node.op_type} (node {node.name or node.output[0]!r})"


@dataclass(frozen=True)
class OutputLayer:
    """A classifier's last layer. Its nodes may be edited in the model that it was found in."""

    node: onnx.NodeProto
    tail: list[onnx.NodeProto]
    """All that is computed from the layer's scores."""
    axes: dict[str, int]
    """The stored weight, then any biases, each with the axis along which its classes lie."""

    @property
    def tensors(self) -> set[str]:
        return {name for node in (self.node, *self.tail) for name in node.output}

    def nodes(self, *op_types: str) -> list[onnx.NodeProto]:
        return [node for node in (self.node, *self.tail) if node.op_type in op_types]


def find_output_layer(model: onnx.ModelProto, bundle: Bundle, output: str | None) -> OutputLayer:
    """Find the layer behind the outputs, or one tensor. Raise if it cannot take more classes."""
    file = _GraphIndex(model.graph, bundle)
    layer = file.find_last_layer([output] if output else [info.name for info in model.graph.output])
    tail = file.list_nodes_after(layer)
    computed = {name for node in (layer, *tail) for name in node.output}
    axes = dict(file.find_parameters(layer))
    for node in tail:
        others = [name for name in node.input if name and name not in computed]
        if node.op_type in LOOKUPS:  # of a label by its column, and not of a column by its number
            is_fine = others == node.input[:1] and others[0] in bundle.arrays
        elif node.op_type == "Concat":
            is_fine = not others
        elif node.op_type == "Add" and others and layer.output[0] in node.input:
            is_fine = True
            axes.update([file.find_parameter(others[0], -3 if layer.op_type == "Conv" else -1)])
        elif node.op_type in (*BINARY_ARITHMETIC, "Equal", "Greater"):
            is_fine = all(file.is_number(name) for name in others)
        else:
            is_fine = node.op_type in _FOR_ANY_WIDTH
        if not is_fine:
            raise cannot_add_classes(
                f"its scores go through {describe_node(node)}, which may hold only for the old "
                "classes. Export a model that gives all the scores, logits or probabilities."
            )
    return OutputLayer(layer, tail, axes)


class _GraphIndex:
    def __init__(self, graph: onnx.GraphProto, bundle: Bundle) -> None:
        self.bundle = bundle
        self.makers = {name: node for node in graph.node for name in node.output if name}
        self.readers: dict[str, list[onnx.NodeProto]] = {}
        for node in graph.node:
            for name in filter(None, list_inputs(node)):
                self.readers.setdefault(name, []).append(node)

    def find_last_layer(self, outputs: list[str]) -> onnx.NodeProto:
        layers, seen, pending = {}, set(), list(outputs)
        while pending:
            if (name := pending.pop()) not in seen and (node := self.makers.get(name)) is not None:
                seen.add(name)
                if node.op_type in (*_LAYERS, *_OTHER_LAYERS):
                    layers[node.output[0]] = node
                else:
                    pending += list_inputs(node)
        # An output of hidden states comes from layers too, but the classifier is after those.
        last = [
            layer
            for layer in layers.values()
            if not any(node.output[0] in layers for node in self.list_nodes_after(layer))
        ]
        if len(last) > 1:
            raise ValueError(
                f"Head: the outputs {few(outputs)} come from {len(last)} layers. With output=, "
                "choose the scores to add classes to."
            )
        if not last:
            raise cannot_add_classes(f"no dense layer gives {few(outputs)}.")
        if last[0].op_type in _OTHER_LAYERS:
            raise cannot_add_classes(
                f"it ends in {describe_node(last[0])}, which is no dense layer of floats. If it is "
                "quantized, update the float model and quantize that again."
            )
        return last[0]

    def list_nodes_after(self, layer: onnx.NodeProto) -> list[onnx.NodeProto]:
        found, pending = dict[str, onnx.NodeProto](), list(layer.output)
        while pending:
            for node in self.readers.get(pending.pop(), ()):
                if node.output[0] not in found:
                    found[node.output[0]] = node
                    pending += node.output
        return list(found.values())

    def find_parameters(self, layer: onnx.NodeProto) -> Iterator[tuple[str, int]]:
        settings = {attribute.name: attribute for attribute in layer.attribute}
        if layer.op_type == "LinearClassifier":
            names = (f"{layer.name or layer.op_type}.{k}" for k in ("coefficients", "intercepts"))
            yield from ((name, 0) for name in names if name in self.bundle.arrays)
            return
        if "group" in settings and settings["group"].i != 1:
            raise cannot_add_classes(f"it ends in {describe_node(layer)}, which has groups.")
        is_turned = layer.op_type == "Conv" or ("transB" in settings and settings["transB"].i)
        yield self.find_parameter(layer.input[1], 0 if is_turned else -1)
        yield from (self.find_parameter(name, -1) for name in layer.input[2:] if name)

    def find_parameter(self, name: str, axis: int) -> tuple[str, int]:
        """Find the stored tensor that becomes this one, and its axis that becomes `axis`."""
        for link in self._trace_back(name, ("Cast", "Identity", "Transpose")):
            if len(self.readers[link]) > 1:
                raise cannot_add_classes(f"its last layer shares {link!r} with another node.")
            if (array := self.bundle.arrays.get(link)) is not None:
                if self.bundle.is_quantized(link) or not -array.ndim <= axis < array.ndim:
                    break
                return link, axis % array.ndim
            if (node := self.makers.get(link)) is not None and node.op_type == "Transpose":
                axis = node.attribute[0].ints[axis] if node.attribute else -1 - axis
        raise cannot_add_classes(
            f"its last layer reads {name!r}, which is not stored as floats for each class. If it "
            "is quantized, update the float model and quantize that again."
        )

    def is_number(self, name: str) -> bool:
        *_, first = self._trace_back(name, ("Cast", "Identity"))
        return first in self.bundle.arrays and self.bundle.arrays[first].size == 1

    def _trace_back(self, name: str, through: Iterable[str]) -> Iterator[str]:
        """Yield a tensor, and those that it is made from by these operators alone."""
        yield name
        while (node := self.makers.get(name)) is not None and node.op_type in through:
            yield (name := node.input[0])
