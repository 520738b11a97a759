"""Which of a model's tensors can be trained on, and how they are laid out."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.tracing import Graph
from onnxcustom.graph.builder import Value, nodes_of, values_of
from onnxcustom.graph.traits import CONVOLUTIONS, MATRIX_PRODUCTS, RECURRENT
from onnxcustom.messages import few, hint

_FOR_IMAGES = (*CONVOLUTIONS, "ConvInteger", "Pool", "BatchNormalization")
_DENSE = (*MATRIX_PRODUCTS, *RECURRENT, "MatMulInteger", "Einsum", "LayerNormalization")


def float_tensors(graph: Graph, chosen: str | Sequence[str] | None = None) -> list[str]:
    """The names of the tensors that the user chose, or else of the float outputs."""
    if chosen is None:
        floats = {k: v for k, v in graph.outputs.items() if v.type.is_float}
        decides = any(node.kind == "ArgMax" for node in nodes_of(floats.values()))
        return [k for k, v in floats.items() if not (decides and _is_label(v, graph))]
    names = [chosen] if isinstance(chosen, str) else list(chosen)
    for name in names:
        if name not in graph.tensors:
            raise ValueError(f"the model has no tensor {name!r}. {hint(name, graph.tensors)}")
        if not (known := graph.tensors[name].type).is_float:
            others = float_tensors(graph)
            raise ValueError(
                f"{name!r} is {known}; train on a float tensor, such as {few(others)}."
            )
    return names


def only_output(names: Sequence[str]) -> str:
    """Return the one output; or among several, the one that transformers calls the logits."""
    if len(names) == 1 or "logits" in names:
        return names[0] if len(names) == 1 else "logits"
    raise UnsupportedModelError(
        f"the model has the float outputs {few(names)}. Choose one with output=, or train "
        "several with OnnxLearner."
        if names
        else "the model has no float output. Choose an inner tensor to train on with output=."
    )


def _is_label(value: Value, graph: Graph) -> bool:
    """Whether a value is only looked up by an ArgMax. Labels may be floats."""
    decisions = {node.output for node in nodes_of([value]) if node.kind == "ArgMax"}
    if not decisions or any(node.kind in _DENSE for node in nodes_of([value], decisions)):
        return False  # before a layer, an ArgMax finds a bin or a code
    return set(graph.inputs.values()).isdisjoint(values_of([value], decisions))


def feature_axis(x: Value) -> int | None:
    """The axis along which the last layer before a value has put its outputs, if that shows."""
    orders = []
    while (node := x.node) is not None and not node.op_type.endswith(_FOR_IMAGES + _DENSE):
        if node.kind == "Transpose" and node["perm"]:
            orders.append(node["perm"])
        if not (computed := [value for value in node.inputs if value.const is None]):
            return None
        x = next((value for value in computed if value.type.is_float), computed[0])
    if node is None:
        return None
    axis = 1 if node.op_type.endswith(_FOR_IMAGES) else -1
    for order in reversed(orders):
        axis = order.index(axis % len(order))
        axis = -1 if axis == len(order) - 1 else axis
    return axis
