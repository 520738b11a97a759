"""Logits over a large vocabulary: only of the tokens that count, and a piece at a time.

Each piece gives its share of the loss and of the gradients at once, so no logit is kept or
computed twice. That takes both a pass and the gradient rules, which is why it stands here.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from onnxcustom.autodiff.sweep import Blocked, backward, carrying, lower
from onnxcustom.autodiff.tangents import zero
from onnxcustom.data.rows import WEIGHT
from onnxcustom.graph import Function, Node, Value, constant, op
from onnxcustom.graph.builder import nodes_of, values_of
from onnxcustom.graph.control import scan
from onnxcustom.graph.custom_gradient import stop_gradient, with_gradient
from onnxcustom.graph.rewriting import consumers, dependents, substitute
from onnxcustom.graph.tensors import assume, reshape, sizes, total, vector
from onnxcustom.graph.types import Symbol
from onnxcustom.passes.memory.output_layer import OutputLayer

PIECE = 1 << 23
"""The most logits in a piece. Each piece reads the layer's whole matrix, so few are quicker."""


def with_logits_in_pieces(function: Function) -> Function:
    """For a loss that is not differentiated."""
    return _in_pieces(function, [])


def with_gradients_in_pieces(function: Function) -> Function:
    """For a loss that may be differentiated by any float input, but for the weights of rows."""
    inputs = (x for name, x in function.inputs.items() if name != WEIGHT)
    return _in_pieces(function, [x for x in inputs if x.type.is_float])


def _in_pieces(function: Function, wrt: Sequence[Value]) -> Function:
    results = list(function.outputs.values())
    for node in nodes_of(results):
        if (layer := OutputLayer.behind(node)) is None or not _is_private(layer, node, results):
            continue
        if shapes := _shapes_from_outside(layer, results):
            return _in_pieces(function.rewritten(partial(substitute, known=shapes)), wrt)
        varying = carrying(results, wrt)
        own = layer.read(by_token=True)
        # A weight of 0 may have a gradient, and that of quantized codes is not of their type.
        if layer.weights in varying or any(x in varying and not x.type.is_float for x in own):
            continue
        try:
            summed = _summed(layer, varying, dependents(results, function.inputs.values()))
        except Blocked:  # the whole step's gradient will say why
            continue
        return _in_pieces(function.rewritten(partial(substitute, known={node.output: summed})), wrt)
    return function


def _is_private(layer: OutputLayer, summed: Node, results: Sequence[Value]) -> bool:
    """Whether nothing but the loss needs the logits."""
    readers, allowed = consumers(results), {*layer.nodes, summed.input.node}
    others = (node for x in layer.made for node in readers.get(x, ()) if node not in allowed)
    is_read = any(node.kind != "Shape" for node in others) or readers[summed.input] != [summed]
    return not is_read and layer.made.isdisjoint(results) and summed.input not in results


def _shapes_from_outside(layer: OutputLayer, results: Sequence[Value]) -> dict[Value, Value]:
    """For each size that is read from the logits, the same one from the hidden state."""
    made, count = layer.made, layer.weights.rank
    hidden = next(node.input for node in layer.nodes if "MatMul" in node.op_type)
    found = {}
    for node in nodes_of(results):
        if node.kind == "Shape" and node.input in made and hidden not in made:
            dims: Any = [*sizes(hidden)[:count], *node.input.shape[count:]]
            found[node.output] = vector(*dims[node["start"] : node["end"]])
    return found


def _summed(layer: OutputLayer, varying: set[Value], running: set[Value]) -> Value:
    """``total(losses * weights)``, with its gradient by each of the `varying` that it reads."""
    weights = reshape(layer.weights, -1)
    counted = reshape(op.NonZero(weights), -1)
    length, most = op.Shape(counted), max(1, PIECE // layer.width)
    count = op.Max((length + (most - 1)) / most, 1)
    each = op.Max((length + count - 1) / count, 1)
    filling = vector(0, count * each - length)  # the first token again, with a weight of 0
    tokens: Any = (*[1] * (layer.weights.rank - 1), Symbol.fresh())
    pieces, picks = Symbol.fresh(), op.Pad(counted, filling)

    def cut(x: Value, rest: Sequence[Any]) -> Value:
        shape = vector(count, *[1] * (len(tokens) - 1), each, *rest)
        return assume(op.Reshape(x, shape), (pieces, *tokens, *rest))

    own, stacks = layer.read(by_token=True), []
    for x in own:
        rest: Any = x.shape[len(tokens) :]
        stacks.append(cut(op.Gather(reshape(x, -1, *rest), picks, axis=0), rest))
    stacks.append(cut(op.Pad(op.Gather(weights, counted), filling), ()))
    shared = layer.read(by_token=False)
    trained = [x for x in shared if x in varying]
    moving = [i for i, x in enumerate(own) if x in varying]

    outer = [x for x in values_of(shared, stop=running) if x in running]
    held = {x: stop_gradient(x) if x in varying else x for x in outer}

    def piece(*arguments: Value) -> list[Value]:
        sums, slices = arguments[: 1 + len(trained)], arguments[1 + len(trained) :]
        # Stand-ins keep the sweep inside. A frozen matrix is unpacked in each piece, not ahead.
        inner = {x: Value(x.type) for x in outer}
        reads = dict(zip(shared, substitute(shared, inner, copy=True)))
        losses = layer.on(tokens, dict(zip(own, slices)).__getitem__, reads.__getitem__)
        by = [*(reads[x] for x in trained), *(slices[i] for i in moving)]
        (share,) = lower([total(losses * slices[-1])], by)
        found = backward([(share, constant(1, share.dtype))], by)
        parts = [share, *(zero(x) if g is None else g for x, g in zip(by, found))]
        parts = substitute(parts, {copy: held[x] for x, copy in inner.items()})
        return [*map(op.Add, sums, parts), *parts[len(sums) :]]

    starts = [constant(0, layer.losses.dtype), *(zero(held[x]) for x in trained)]
    sequences = [stop_gradient(x) if i in moving else x for i, x in enumerate(stacks)]
    summed, *slopes = scan(piece, starts, sequences)
    operands = [*trained, *(stacks[i] for i in moving)]
    return with_gradient(summed, _scaled, *operands, *slopes) if operands else summed


def _scaled(g: Value, *operands_and_slopes: Value) -> list[Value]:
    return [g * slope for slope in operands_and_slopes[len(operands_and_slopes) // 2 :]]
