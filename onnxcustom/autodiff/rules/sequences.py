"""Sequences and optionals. See `tangents` for what their gradients are."""

from __future__ import annotations

import numpy as np

from onnxcustom.autodiff.registry import Gradients, rule
from onnxcustom.autodiff.tangents import zero
from onnxcustom.graph import Node, Value, constant, op
from onnxcustom.graph.control import loop
from onnxcustom.graph.tensors import assume, cast, zeros_like


def _position(node: Node, operand: int, default: int) -> Value:
    given = node.optional(operand)
    return constant(default, np.int64) if given is None else cast(given, np.int64)


def _from_start(position: Value, sequence: Value) -> Value:
    return position + cast(position < 0, np.int64) * op.SequenceLength(sequence)


@rule("Optional", "OptionalGetElement")
def optional(node: Node, g: Value) -> Value:
    return assume(g, node.input.type.shape)


@rule("SequenceConstruct")
def construct(node: Node, g: Value) -> Gradients:
    return [assume(op.SequenceAt(g, i), x.type.shape) for i, x in enumerate(node.inputs)]


@rule("SequenceInsert")
def insert(node: Node, g: Value) -> Gradients:
    position = _position(node, 2, -1)
    if node.optional(2) is not None:  # counted from the end of a sequence that is now longer
        position = position - cast(position < 0, np.int64)
    by_tensor = assume(op.SequenceAt(g, position), node.inputs[1].type.shape)
    return op.SequenceErase(g, position), by_tensor


@rule("SequenceErase")
def erase(node: Node, g: Value) -> Value:
    position = _from_start(_position(node, 1, -1), node.input)
    return op.SequenceInsert(g, zeros_like(op.SequenceAt(node.input, position)), position)


@rule("SequenceAt")
def at(node: Node, g: Value) -> Value:
    position = _from_start(_position(node, 1, -1), node.input)
    return op.SequenceInsert(op.SequenceErase(zero(node.input), position), g, position)


@rule("SplitToSequence")
def split(node: Node, g: Value) -> Value:
    lengths = node.optional(1)
    drops_axis = not node["keepdims"] and (lengths is None or lengths.rank == 0)
    joined = op.ConcatFromSequence(g, axis=node["axis"], new_axis=int(drops_axis))
    return assume(joined, node.input.type.shape)


@rule("ConcatFromSequence")
def concat(node: Node, g: Value) -> Value:
    parts, axis = node.input, node["axis"]
    if node["new_axis"]:
        return op.SplitToSequence(g, axis=axis, keepdims=0)

    def measure(i: Value, go_on: Value) -> list[Value]:
        return [go_on, assume(op.Gather(op.Shape(op.SequenceAt(parts, i)), axis), ())]

    (lengths,) = loop(measure, op.SequenceLength(parts), None, [])
    return op.SplitToSequence(g, lengths, axis=axis)
