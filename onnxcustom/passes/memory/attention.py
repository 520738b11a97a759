"""Attention for some queries at a time, so that the scores of a long text are never whole.

The pieces are a Scan, whose gradient computes each one's scores again.
"""

from __future__ import annotations

from functools import reduce
from itertools import pairwise

from onnxcustom.analysis.sizes import InputSizes
from onnxcustom.frontend.lowerings.transformer.heads import grouped_product
from onnxcustom.graph import Function, Node, Value, op
from onnxcustom.graph.builder import nodes_of
from onnxcustom.graph.control import scan
from onnxcustom.graph.rewriting import consumers, rebuild, rewrite
from onnxcustom.graph.tensors import arange, assume, reshape, size, vector
from onnxcustom.graph.traits import PRIMITIVES
from onnxcustom.graph.types import Symbol

QUERIES = 128
"""The most in a piece."""


def with_attention_in_pieces(function: Function) -> Function:
    """The same results, but for rounding. Heads are (batch, head, position, feature)."""
    measure = InputSizes(function.inputs.values()).measure  # so that no shape is read from scores
    return function.rewritten(lambda outputs: _restated(rewrite(outputs, measure)))


def _restated(outputs: list[Value]) -> list[Value]:
    readers = consumers(outputs)
    found = {}
    for node in nodes_of(outputs):
        path = _path(node, readers) if node.kind == "Softmax" else None
        if path and not any(inner.output in outputs for inner in path[:-1]):
            found[path[-1]] = path
    new: dict[Value, Value] = {}
    for node in nodes_of(outputs) if found else ():
        results = [_in_pieces(found[node], new)] if node in found else rebuild(node, new)
        new.update(zip(node.outputs, results))
    return [new.get(y, y) for y in outputs]


def _path(softmax: Node, readers: dict[Value, list[Node]]) -> list[Node] | None:
    """From the product with the keys to that with the values, if nothing else reads the scores."""
    scores = softmax.output.type.shape or ()
    if len(scores) != 4 or softmax["axis"] not in (-1, 3):
        return None
    if isinstance(scores[2], int) and scores[2] <= QUERIES:
        return None
    before = _from_product(softmax.input)
    path = [*before, softmax]
    while (users := readers.get(path[-1].output, [])) and path[-1].kind != "MatMul":
        path.append(users[0] if len(users) == 1 else max(users, key=lambda node: node.born))
        if not _is_on_scores(path[-1]) and path[-1].kind != "MatMul":
            return None
    if not before or path[-1].kind != "MatMul" or path[-1].input is not path[-2].output:
        return None
    first, *middle, last = path
    is_private = all(readers[a.output] == [b] for a, b in pairwise(path))
    is_ranked = all(x.type.shape is not None for node in path for x in (*node.inputs, node.output))
    if not (is_private and is_ranked) or any(x.rank != 4 for x in (*first.inputs, *last.inputs)):
        return None
    reshapes = [node for node in middle if node.kind == "Reshape"]
    if not reshapes:
        return path
    is_grouped = reshapes == [middle[0], middle[-1]] and _is_ungrouping(first, reshapes[0])
    is_undone = reshapes[-1].output.shape == first.output.shape
    is_alike = last.inputs[1].shape[:2] == first.output.shape[:2]
    return (
        path
        if is_grouped and is_undone and is_alike and reshapes[0].output.shape == scores
        else None
    )


def _is_on_scores(node: Node) -> bool:
    is_plain = node.kind in PRIMITIVES or node.kind == "Reshape"
    return is_plain and len(node.output.type.shape or ()) == 4


def _from_product(x: Value, depth: int = 8) -> list[Node]:
    """The few nodes that lead from a product to `x`, with that product; or none."""
    if x.node is None or x.node.kind == "MatMul":
        return [] if x.node is None else [x.node]
    if depth and _is_on_scores(x.node):
        for operand in x.node.inputs:
            if nodes := _from_product(operand, depth - 1):
                return [*nodes, x.node]
    return []


def _is_ungrouping(product: Node, node: Node) -> bool:
    """Whether a Reshape only parts the heads that share their keys, as `grouped_product` does."""
    (batch, groups, _, keys), (rows, heads, _, columns) = node.input.shape, node.output.shape
    is_whole = isinstance(groups, int) and isinstance(heads, int) and heads % groups == 0
    is_alike = all(x.shape[:2] == (batch, groups) for x in product.inputs)
    return is_whole and is_alike and (batch, keys) == (rows, columns)


def _in_pieces(path: list[Node], new: dict[Value, Value]) -> Value:
    first, *middle, last = path
    q, keys, values = (new.get(x, x) for x in (*first.inputs, last.inputs[1]))
    is_grouped = middle[0].kind == "Reshape"
    if is_grouped:
        *leading, _ = middle[0].output.shape
        q = assume(reshape(q, 0, size(middle[0].output, 1), -1, 0), (*leading, q.shape[3]))
        middle = middle[1:-1]
    made = {node.output for node in path}
    others = [new.get(x, x) for node in middle for x in node.inputs if x not in made]
    by_query = [x for x in others if x.rank > 1 and x.shape[-2] != 1]
    # A size that the types do not tie to that of the queries may still be 1, on either side.
    unsure = [vector(size(x, -2)) for x in by_query if x.shape[-2] != q.shape[2]]
    length = reduce(op.Max, unsure, vector(size(q, 2)))
    count = op.Max((length + (QUERIES - 1)) / QUERIES, 1)
    each = (length + count - 1) / count
    whole = op.Expand(q, vector(length, 1)) if unsure else q
    padded = op.Pad(whole, vector(0, 0, 0, 0, 0, 0, count * each - length, 0))
    cut = Symbol.fresh(), Symbol.fresh()
    stack = op.Reshape(padded, vector(0, 0, count, each, size(q, 3)))
    stack = assume(stack, (*q.shape[:2], *cut, q.shape[3]))
    positions = assume(op.Reshape(arange(count * each), vector(count, each)), cut)
    times = grouped_product if is_grouped else Value.__matmul__

    def piece(queries: Value, picks: Value) -> list[Value]:
        def part(x: Value) -> Value:
            if x not in by_query:
                return x
            return op.Gather(x, op.Min(picks, size(x, -2) - 1), axis=-2)

        def operand(x: Value) -> Value:
            return scores if x in made else part(new.get(x, x))

        scores = times(queries, keys)
        for node in middle:
            (scores,) = node.with_operands(operand)
        return [times(scores, values)]

    (y,) = scan(piece, [], [stack, positions], scan_input_axes=[2, 0], scan_output_axes=[2])
    y = op.Slice(reshape(y, 0, 0, count * each, size(values, 3)), [0], length, [2])
    if is_grouped:
        y = reshape(y, 0, size(values, 1), -1, 0)
    return assume(y, last.output.shape)
