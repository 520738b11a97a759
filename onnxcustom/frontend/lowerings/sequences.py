"""Sequences of tensors: mapping over them, and doing without them where that is possible.

Exporters write ``split``, ``unbind`` and ``stack`` with sequences. As tensor operators they keep
their symbolic sizes, and their gradients are cheaper.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxcustom.frontend.lowerings import Attributes, Inputs
from onnxcustom.graph import op
from onnxcustom.graph.builder import Body, Node, Value
from onnxcustom.graph.containers import element, is_sequence
from onnxcustom.graph.control import Traced, loop
from onnxcustom.graph.tensors import cast, reshape
from onnxcustom.graph.types import onnx_dtype


def each(function: Traced, operands: Sequence[Value], name: str = "") -> Sequence[Value]:
    """A sequence for each result of `function` on the elements, as SequenceMap gives."""
    types = [element(v.type) if is_sequence(v.type) else v.type for v in operands]
    probe = Body.trace(function, types)
    empties = [op.SequenceEmpty(dtype=onnx_dtype(result.dtype)) for result in probe.results]

    def step(i: Value, go_on: Value, *made: Value) -> list[Value]:
        results = function(*(op.SequenceAt(v, i) if is_sequence(v.type) else v for v in operands))
        return [go_on, *map(op.SequenceInsert, made, results)]

    return loop(step, op.SequenceLength(operands[0]), None, empties, name)


def _listed(sequence: Value) -> Sequence[Value] | None:
    """The elements of a sequence, where the graph lists them."""
    node = sequence.made_by("SequenceEmpty", "SequenceConstruct")
    return None if node is None else node.inputs


def _insert(inputs: Inputs, attributes: Attributes) -> list[Value] | None:
    sequence, tensor, *position = inputs
    if position not in ([], [None]) or (listed := _listed(sequence)) is None:
        return None
    return [op.SequenceConstruct(*listed, tensor)]


def _concat(inputs: Sequence[Value], attributes: Attributes) -> list[Value] | None:
    if not (parts := _listed(inputs[0])):
        return None
    if attributes.get("new_axis"):
        parts = [op.Unsqueeze(part, [attributes["axis"]]) for part in parts]
    return [op.Concat(*parts, axis=attributes["axis"])]


def _split(inputs: Inputs, attributes: Attributes) -> list[Value] | None:
    # PyTorch writes ``unbind`` with a length of 1 and keepdims=0. The standard would keep the
    # axis, but the runtime drops it.
    x, length = [*inputs, None][:2]
    if length is None or attributes.get("keepdims", 1) or length.rank:
        return None
    return [op.SplitToSequence(x, **attributes)]


def _at(inputs: Sequence[Value], attributes: Attributes) -> list[Value] | None:
    sequence, position = inputs
    if position.const is not None and (listed := _listed(sequence)):
        return [listed[position.const.item()]]
    split = sequence.made_by("SplitToSequence")
    part = None if split is None else _part(split, position)
    return None if part is None else [part]


def _held(inputs: Sequence[Value], attributes: Attributes) -> Sequence[Value] | None:
    wrapper = inputs[0].made_by("Optional")
    return None if wrapper is None else wrapper.inputs or None


def _part(split: Node, position: Value) -> Value | None:
    x, lengths, axis = split.input, split.optional(1), split["axis"]
    if lengths is None:
        index = reshape(cast(position, np.int64), *[1] * split["keepdims"])
        return op.Gather(x, index, axis=axis)
    if lengths.const is None or position.const is None:
        return None
    i = position.const.item()
    if lengths.rank:
        start, length = int(lengths.const[:i].sum()), int(lengths.const[i])
    elif i >= 0:
        start, length = i * int(lengths.const), int(lengths.const)
    else:
        return None
    return op.Slice(x, np.array([start]), np.array([start + length]), np.array([axis]))


LOWERINGS = {
    "ConcatFromSequence": _concat,
    "OptionalGetElement": _held,
    "SequenceAt": _at,
    "SequenceInsert": _insert,
    "SplitToSequence": _split,
}
