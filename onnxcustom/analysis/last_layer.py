"""The dense layer that a model ends in, found by what it reads."""

from __future__ import annotations

from onnxcustom.analysis.logits import find_scores
from onnxcustom.bundle.bundle import factors
from onnxcustom.frontend.tracing import Graph
from onnxcustom.graph.builder import Node, Value
from onnxcustom.graph.rewriting import dependents
from onnxcustom.graph.traits import (
    ARITHMETIC,
    CARRIERS,
    CONVOLUTIONS,
    PRODUCTS,
    QUANTIZERS,
    STATIC_PRODUCTS,
)

_CONVOLUTIONS = {"Conv": 1, "ConvInteger": 1, "QLinearConv": 3}  # with the kernel's position
_BEFORE = (*CARRIERS, *QUANTIZERS)
_AFTER = (
    *_BEFORE, *ARITHMETIC, "DequantizeLinear", "Dropout", "Exp", "LogSoftmax", "QLinearAdd",
    "QLinearSigmoid", "QLinearSoftmax", "Relu", "Sigmoid", "Softmax", "Softplus", "Tanh",
)  # fmt: skip


def last_layer_input(graph: Graph, output: str) -> str | None:
    """The name of the float tensor that the dense layer behind `output` reads, if there is one."""
    layer = last_layer(graph, output)
    return None if layer is None else _float_name(layer.input, graph)


def last_layer(graph: Graph, output: str) -> Node | None:
    """Find the dense layer that gives an output.

    Only a bias, a scale, an adapter's branch, an activation or a change of shape may follow it.
    """
    logits = find_scores(graph.tensors[output]).logits
    data = dependents([logits], graph.inputs.values())
    adapters = adapter_matrices(graph, logits)
    layers, seen, pending = [], set(), [logits]
    while pending:
        if (node := pending.pop().node) in seen:
            continue
        seen.add(node)
        if node is not None and _is_dense(node, data):
            layers += [node] * adapters.isdisjoint(node.inputs)
        elif node is not None and node.op_type in _AFTER:
            operands = node.inputs if "Add" in node.op_type or node.op_type in ARITHMETIC else ()
            # A lone number that follows the data is the scale of a dynamic quantization.
            pending += [x for x in operands or [node.input] if x in data and x.type.shape != ()]
        else:
            return None
    return layers[0] if len(layers) == 1 else None


def adapter_matrices(graph: Graph, output: Value) -> set[Value]:
    """Find the factors of the adapters, as their branches multiply by them."""
    halves = [x for name, x in graph.stored.items() if name.endswith(factors(""))]
    return dependents([output], halves) - dependents([output], graph.inputs.values())


def _is_dense(node: Node, data: set[Value]) -> bool:
    """A convolution of one pixel is a dense layer too, and many small classifiers end in one."""
    if node.op_type in _CONVOLUTIONS:
        matrix = node.inputs[_CONVOLUTIONS[node.op_type]]
        is_pointwise = {*(matrix.type.shape or ())[2:], *(node["strides"] or ())} == {1}
        return is_pointwise and node["group"] in (None, 1) and matrix not in data
    if node.kind not in PRODUCTS - CONVOLUTIONS or node["transA"]:
        return False
    return node.input in data and node.inputs[3 if node.kind in STATIC_PRODUCTS else 1] not in data


def _float_name(x: Value, graph: Graph) -> str | None:
    """Tracing may have put nodes in front of the layer, whose results have no name."""
    names = {value: name for name, value in reversed(list(graph.tensors.items()))}
    while not (x in names and x.type.is_float):
        if (node := x.made_by(*_BEFORE)) is None or (
            x.type.is_float and node.op_type == "Transpose"
        ):
            return None
        x = node.input
    return names[x]
