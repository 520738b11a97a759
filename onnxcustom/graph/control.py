"""If, Loop and Scan nodes, typed from their bodies."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from onnxcustom.graph.builder import Body, Value, apply, constant
from onnxcustom.graph.containers import either, element, is_sequence, sequence_of, shapeless
from onnxcustom.graph.schemas import earliest
from onnxcustom.graph.types import Dim, Type

Traced = Callable[..., Iterable[Value]]


def branch(condition: Value, then: Traced, otherwise: Traced, name: str = "") -> Sequence[Value]:
    """The results of one function or of the other."""
    if condition.const is not None:
        return list(then() if condition.const.item() else otherwise())
    a, b = Body.trace(then), Body.trace(otherwise)
    types = [either(x.type, y.type) for x, y in zip(a.results, b.results)]
    return apply(earliest("If"), [condition], {"then_branch": a, "else_branch": b}, types, name)


def scan(
    step: Traced,
    states: Sequence[Value],
    sequences: Sequence[Value],
    name: str = "",
    **attributes: Any,
) -> Sequence[Value]:
    """Run ``step(*states, *slices) -> (*states, *outputs)`` along the sequences.

    Gives the last states, then the stacked outputs. Keywords are attributes of Scan; those about
    the outputs may stop short, which leaves the rest at 0.
    """
    axes = attributes.get("scan_input_axes") or [0] * len(sequences)
    slices = [_without_axis(x.type, axis) for x, axis in zip(sequences, axes)]
    body = Body.trace(step, [*(state.type for state in states), *slices])
    first = sequences[0].type.shape
    length = None if first is None else first[axes[0]]
    outputs = body.results[len(states) :]
    for key in ("scan_output_axes", "scan_output_directions"):
        listed = attributes.get(key) or ()
        attributes[key] = [*listed, *[0] * (len(outputs) - len(listed))] if any(listed) else None
    output_axes = attributes["scan_output_axes"] or [0] * len(outputs)
    types = [state.type.without_content() for state in states]
    types += [stacked(y.type, axis, length) for y, axis in zip(outputs, output_axes)]
    attributes |= {"body": body, "num_scan_inputs": len(sequences)}
    return apply(earliest("Scan"), [*states, *sequences], attributes, types, name)


def loop(
    step: Traced,
    count: Value | None,
    condition: Value | None,
    states: Sequence[Value],
    name: str = "",
) -> Sequence[Value]:
    """Run ``step(i, go_on, *states) -> (go_on, *states, *outputs)``, as Loop does."""
    counters = [Type(np.dtype(np.int64), ()), Type(np.dtype(bool), ())]
    types = [shapeless(x.type) if x.type.container else x.type.without_content() for x in states]
    loosened: set[tuple[int, int | None]] = set()
    while True:  # a state may change its shape as the loop runs: forget sizes until none does
        body = Body.trace(step, counters + types)
        changes = {
            (i, axis)
            for i, (before, after) in enumerate(zip(types, body.results[1:]))
            for axis in _changed_axes(before, after.type)
        }
        if changes <= loosened:
            break
        loosened |= changes
        types = [before.either(after.type) for before, after in zip(types, body.results[1:])]
    finals = list(map(_final, states, body.parameters[2:], body.results[1:]))
    stacks = [stacked(y.type) for y in body.results[1 + len(states) :]]
    if condition is None and not states:  # Loop needs two operands
        condition = constant(True)
    operands = [count, condition, *states]
    return apply(earliest("Loop"), operands, {"body": body}, finals + stacks, name)


def _final(start: Value, before: Value, after: Value) -> Type:
    """The type of a state at the end of a loop, from its value before and after a run."""
    if not is_sequence(start.type):
        return either(start.type, before.type)
    held = [] if start.made_by("SequenceEmpty") else [element(start.type)]
    while (insertion := after.made_by("SequenceInsert")) is not None:
        held.append(insertion.inputs[1].type)
        after = insertion.input
    return sequence_of(held) if after is before and held else before.type


def _changed_axes(before: Type, after: Type) -> list[int | None]:
    if before.container:
        return []
    if before.shape is None or after.shape is None or len(before.shape) != len(after.shape):
        return [None]
    return [axis for axis, (m, n) in enumerate(zip(before.shape, after.shape)) if m != n]


def _without_axis(known: Type, axis: int) -> Type:
    if known.shape is None:
        return known
    dims = list(known.shape)
    del dims[axis]
    return known.with_shape(dims)


def stacked(known: Type, axis: int = 0, length: Dim | None = None) -> Type:
    """The type of a stack of such tensors."""
    if known.shape is None:
        return known
    dims: list[Dim | None] = list(known.shape)
    dims.insert(axis % (len(dims) + 1), length)
    return known.with_shape(dims)
