"""What onnxruntime-training's gradient builder can be given.

On other nodes it may abort the process or give wrong numbers in silence, so the list is of those
whose gradients have been compared with ours.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence

from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.builder import nodes_of
from onnxcustom.graph.rewriting import rewrite
from onnxcustom.graph.tensors import reshape, zeros_like

CHECKED = frozenset({
    "Abs", "Add", "AveragePool", "Cast", "Clip", "Concat", "Conv", "Cos", "Div", "Erf", "Exp",
    "Expand", "Flatten", "Gather", "Gelu", "Gemm", "GlobalAveragePool", "Identity",
    "LayerNormalization", "LeakyRelu", "Log", "LogSoftmax", "MatMul", "Max", "MaxPool", "Min",
    "Mul", "Neg", "Pow", "Reciprocal", "ReduceMean", "ReduceSum", "Relu", "Reshape", "Sigmoid",
    "Sin", "Slice", "Softmax", "Split", "Sqrt", "Squeeze", "Sub", "Tanh", "Transpose",
    "Unsqueeze", "Where",
})  # fmt: skip


def restated(outputs: Iterable[Value]) -> list[Value]:
    """The outputs, with common nodes that the builder mistakes written in a way that it takes."""
    return rewrite(outputs, _restate)


def _restate(node: Node) -> Value | Sequence[Value] | None:
    if not node.inputs or node.input.type.shape is None:
        return None
    x = node.input
    match node.kind:
        case "BatchNormalization":  # it would switch to the statistics of the batch
            per_channel = (reshape(v, -1, *[1] * (x.rank - 2)) for v in node.inputs[1:])
            scale, bias, centre, variance = per_channel
            return (x - centre) * (scale / op.Sqrt(variance + node["epsilon"])) + bias
        case "LayerNormalization":
            scale, bias = (*node.inputs, zeros_like(node.inputs[1]))[1:3]
            return op.LayerNormalization.many(3, x, scale, bias, **node.attributes)
        case "Transpose" if node["perm"] is None:
            return op.Transpose(x, perm=list(range(x.rank))[::-1])
        case "Size":
            return op.ReduceProd(op.Shape(x), keepdims=0)
    return None


def check_nodes(outputs: Iterable[Value], live: Container[Value]) -> None:
    """Raise if a gradient would cross nodes that the builder is not known to do right."""
    lines = [
        f"engine='ort-training' cannot take {node}: {reason}."
        for node in nodes_of(outputs)
        if any(y in live for y in node.outputs) and (reason := _fault(node, live))
    ]
    if lines:
        raise UnsupportedModelError("\n".join([*lines, "Use engine='onnx'."]))


def _fault(node: Node, live: Container[Value]) -> str | None:
    if node.kind not in CHECKED:
        return "it has no checked gradient for this operator"
    if any(value.type.shape is None for value in (*node.inputs, *node.outputs)):
        return "the rank of one of its tensors is not known"
    x, y = node.input, node.output
    match node.kind:
        case "Conv" | "MaxPool" | "AveragePool" if x.rank > 4:
            return "3-D windows can abort the process"
        case "Conv" | "MaxPool" | "AveragePool" if node["auto_pad"].startswith("SAME"):
            return "it ignores auto_pad"
        case "AveragePool" if not all(isinstance(dim, int) for dim in x.shape):
            return "it needs fixed sizes"
        case "AveragePool" if set(node["dilations"] or [1]) != {1}:
            return "it ignores dilations"
        case "Gelu" if node["approximate"] != "none":
            return "it ignores the approximation"
        case "MatMul" if min(value.rank for value in node.inputs) < 2:
            return "it needs matrices, not vectors"
        case "Where" if any(v in live and v.shape != y.shape for v in node.inputs):
            return "it does not undo broadcasting"
        case "Split" if not all(part in live for part in node.outputs):
            return "it needs a gradient for every part"
        case "Clip" | "Pow" if any(value in live for value in node.inputs[1:]):
            return "only the first input has a gradient"
    return None
