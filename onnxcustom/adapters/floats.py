"""Adapters of float matrices, applied without forming the full-size update where that can be."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from onnxcustom.adapters.adapter import AdaptableMatrix
from onnxcustom.bundle.bundle import Bundle, factors
from onnxcustom.frontend.tracing import Graph
from onnxcustom.graph import op
from onnxcustom.graph.builder import Node, Value, apply, nodes_of
from onnxcustom.graph.rewriting import rewrite
from onnxcustom.graph.tensors import reshape_like
from onnxcustom.graph.traits import CONVERSIONS, MATRIX_PRODUCTS
from onnxcustom.graph.types import product, widened

_RESHAPING = ("Flatten", "Reshape", "Squeeze")
_ON_THE_WAY = (*CONVERSIONS, "Transpose", *_RESHAPING)
_KINDS = {"Gemm": "dense", "MatMul": "dense", "Gather": "embedding"}


def find_float_uses(graph: Graph) -> Iterator[AdaptableMatrix]:
    """Yield a matrix for each layer that applies stored floats."""
    names = {value: name for name, value in graph.stored.items() if value.type.is_float}
    for node, w, shape, axis in _find_uses(nodes_of(graph.outputs.values())):
        if w in names:
            kind = _KINDS.get(node.op_type, "convolution")
            yield AdaptableMatrix(names[w], kind, shape, axis, widened(w.dtype), (node.name,))


def _find_uses(nodes: Iterable[Node]) -> Iterator[tuple[Node, Value, tuple[int, int], int]]:
    """Yield each layer, its constant, the matrix that it is read as, and its axis of outputs."""
    for node in nodes:
        for body in node.bodies:
            yield from _find_uses(body.nodes)
        match node.op_type:
            case "Gemm" | "MatMul":
                axes = {0: node["transA"] or 0, 1: 1 - (node["transB"] or 0)}
            case "Conv" | "ConvTranspose":
                axes = {1: int(node.op_type == "ConvTranspose")}
            case "Gather":
                axes = {0: 1}
            case _:
                continue
        for position, axis in axes.items():
            w = matrix = node.inputs[position]
            is_reshaped = False
            while carrier := w.made_by(*_ON_THE_WAY):
                if carrier.op_type == "Transpose" and is_reshaped:
                    break  # a product of two factors would be scattered over the stored array
                axis ^= carrier.op_type == "Transpose" and carrier["perm"] != (0, 1)
                is_reshaped |= carrier.op_type in _RESHAPING
                w, matrix = carrier.input, matrix if is_reshaped else carrier.input
            shape = matrix.type.shape or ()
            if w.const is not None and (len(shape) == 2 or (shape and "Conv" in node.op_type)):
                rows, columns = shape[0], product(shape[1:])
                if isinstance(rows, int) and isinstance(columns, int):
                    yield node, w, (rows, columns), axis


def with_adapters(graph: Graph, bundle: Bundle) -> Graph:
    """Add its update to each adapted float matrix of a graph."""
    if not bundle.mergeable:
        return graph
    sums: dict[Value, Value] = {}
    parts: dict[Value, tuple[Value, Value, Value]] = {}
    for w, (left, right) in _join_factors(graph, bundle).items():
        sums[w] = w + reshape_like(left @ right, w)
        parts[sums[w]] = w, left, right

    def is_factored(value: Value) -> bool:
        if value not in parts:
            return False
        _, left, right = parts[value]
        return value.type.shape == (left.shape[0], right.shape[1])

    def factored(node: Node) -> Value | None:
        if node.op_type in (*_RESHAPING, "Identity") and node.input in parts:
            w, left, right = parts[node.input]
            parts[node.output] = reshape_like(w, node.output), left, right
        if node.op_type == "Transpose" and is_factored(node.input) and node["perm"] != (0, 1):
            w, left, right = map(op.Transpose, parts[node.input])
            parts[node.output] = w, right, left
        if node.kind not in MATRIX_PRODUCTS or not is_factored(node.inputs[1]):
            return None
        x, (w, left, right) = node.input, parts[node.inputs[1]]

        def layer(*operands: Value | None, **changes: float) -> Value:
            """Make a node like the layer's, and of its name, for patterns to find the factors."""
            return apply(node.operator, operands, {**node.attributes, **changes}, 1, node.name)[0]

        if node.op_type == "MatMul":
            return layer(x, w) + layer(layer(x, left), right)
        first, second = (right, left) if node["transB"] else (left, right)
        narrow = layer(x, first, alpha=1.0)
        return layer(narrow, second, layer(x, w, node.optional(2)), transA=0, beta=1.0)

    tensors = dict(zip(graph.tensors, rewrite(graph.tensors.values(), factored, sums)))
    return replace(graph, outputs={name: tensors[name] for name in graph.outputs}, tensors=tensors)


def _join_factors(graph: Graph, bundle: Bundle) -> dict[Value, tuple[Value, Value]]:
    """Give each matrix two factors whose product is the scaled update of all its adapters."""
    found: dict[Value, tuple[Value, Value]] = {}
    for name in bundle.mergeable:
        w = graph.stored[bundle.place_of(name)[0]]
        left, right = (graph.stored[key] for key in factors(name))
        left = left * bundle.adapted[name]
        if any(margins := bundle.count_margins(name)):
            right = op.Pad(right, [0, margins[0], 0, margins[1]])
        if w in found:
            left = op.Concat(found[w][0], left, axis=1)
            right = op.Concat(found[w][1], right, axis=0)
        found[w] = left, right
    return found
