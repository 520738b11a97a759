"""Low-rank adapters, applied without forming the full-size update where that is possible."""

from __future__ import annotations

from dataclasses import replace

from onnxcustom.frontend.source import Source, factors
from onnxcustom.frontend.tracing import Graph
from onnxcustom.graph import op
from onnxcustom.graph.builder import Node, Value, apply
from onnxcustom.graph.rewriting import rewrite
from onnxcustom.graph.tensors import reshape_like


def with_adapters(graph: Graph, source: Source) -> Graph:
    """The graph in which each of the source's adapted matrices has its update added."""
    if not source.adapted:
        return graph
    sums: dict[Value, Value] = {}
    parts: dict[Value, tuple[Value, Value, Value]] = {}
    for name, scale in source.adapted.items():
        w, left, right = (graph.stored[key] for key in (name, *factors(name)))
        left = left * scale
        sums[w] = w + reshape_like(left @ right, w)
        if w.rank == 2:
            parts[sums[w]] = w, left, right

    def factored(node: Node) -> Value | None:
        if node.op_type == "Transpose" and node.input in parts and node["perm"] != (0, 1):
            w, left, right = map(op.Transpose, parts[node.input])
            parts[node.output] = w, right, left
        if node.op_type not in ("MatMul", "Gemm") or node.inputs[1] not in parts:
            return None
        x, (w, left, right) = node.input, parts[node.inputs[1]]

        def product(*operands: Value | None, **changes: float) -> Value:
            """A node like the layer's own. It has its name, for patterns to find the factors."""
            return apply(node.operator, operands, {**node.attributes, **changes}, 1, node.name)[0]

        if node.op_type == "MatMul":
            return product(x, w) + product(product(x, left), right)
        first, second = (right, left) if node["transB"] else (left, right)
        narrow = product(x, first, alpha=1.0)
        return product(narrow, second, product(x, w, node.optional(2)), transA=0, beta=1.0)

    tensors = dict(zip(graph.tensors, rewrite(graph.tensors.values(), factored, sums)))
    return replace(graph, outputs={name: tensors[name] for name in graph.outputs}, tensors=tensors)
