"""Loop. The forward one also records the state before each run; a second one runs backwards."""

from __future__ import annotations

from collections.abc import Container, Sequence

from onnxcustom.autodiff.bodies import Reversal
from onnxcustom.autodiff.registry import Gradients, NoGradient, lowering, rule
from onnxcustom.autodiff.tangents import add, zero
from onnxcustom.graph import Body, Node, Value, constant, op
from onnxcustom.graph.builder import apply, values_of
from onnxcustom.graph.containers import is_sequence, sequence_of
from onnxcustom.graph.control import loop, stacked
from onnxcustom.graph.tensors import assume
from onnxcustom.graph.types import onnx_dtype


def _records(node: Node) -> dict[Value, Value]:
    """For values of the body, the node's output that has them from every run."""
    body: Body = node["body"]
    n = len(body.parameters) - 2
    found = dict(zip(body.results[1 + n :], node.outputs[n:]))
    states = zip(node.operands[2:], body.parameters[2:], body.results[1:], node.outputs)
    for start, before, after, output in states:
        append = after.made_by("SequenceInsert")
        is_new = start is not None and start.made_by("SequenceEmpty")
        if is_new and append is not None and append.inputs[:-1] == (before,):
            found.setdefault(append.inputs[1], output)
    return found


def _unchanging(node: Node) -> dict[Value, Value]:
    """The states that the body hands on as they are, with their values."""
    body: Body = node["body"]
    states = zip(body.parameters[2:], body.results[1:], node.operands[2:])
    return {before: x for before, after, x in states if before is after and x is not None}


def _at(record: Value, i: Value) -> Value:
    return op.SequenceAt(record, i) if is_sequence(record.type) else op.Gather(record, i)


@rule("Loop")
def reverse_loop(node: Node, *gs: Value | None, live: Container[Value]) -> Gradients:
    body: Body = node["body"]
    counter, condition, *states = body.parameters
    wanted = {state for state, x in zip(states, node.operands[2:]) if x in live}
    wanted.update(x for x in body.captures if x in live)
    arriving = {i: g for i, g in enumerate(gs, 1) if g is not None}  # the condition is result 0
    back = Reversal(body, wanted, arriving, dict(enumerate(states, 1)))
    formulas = [*back.by_state.values(), *back.by_capture.values()]
    if not formulas:
        return None
    fixed, records = _unchanging(node) | {condition: constant(True)}, _records(node)
    count = op.Size(records[counter])
    records = {x: records[x] for x in states if x in records and x not in fixed}
    records |= {back.seeds[i]: g for i, g in arriving.items() if i > len(states)}
    if not {*states}.difference(records, fixed).isdisjoint(values_of(formulas)):
        raise NoGradient("its subgraph reads a sequence or an optional that it also changes")
    n = len(back.by_state)

    def step(done: Value, go_on: Value, *carried: Value) -> list[Value]:
        i = count - 1 - done
        known = {x: assume(_at(record, i), x.type.shape) for x, record in records.items()}
        known |= dict(zip((back.seeds[position] for position in back.by_state), carried))
        found = back.evaluate(formulas, known | fixed | {counter: i})
        return [go_on, *found[:n], *map(add, carried[n:], found[n:])]

    starts = [arriving[i] if i in arriving else zero(node.outputs[i - 1]) for i in back.by_state]
    results = loop(step, count, None, [*starts, *map(zero, back.by_capture)], node.name)
    found = dict(zip([*(states[i - 1] for i in back.by_state), *back.by_capture], results))
    inputs = zip([*node.operands, *node.captures], [*body.parameters, *node.captures])
    return [
        assume(found[inner], x.type.shape) if x is not None and inner in found else None
        for x, inner in inputs
    ]


@lowering("Loop")
def record_states(node: Node) -> Sequence[Value] | None:
    body: Body = node["body"]
    counter, _, *states = body.parameters
    known, n = _records(node) | _unchanging(node), len(states)
    missing = {
        before: after
        for before, after in [(counter, counter), *zip(states, body.results[1:])]
        if before not in known and before.type.container is None
    }
    if not missing:
        return None
    # Only what keeps its shape can be stacked. The rest is appended to sequences.
    steady = [x for x, y in missing.items() if x.type.shape == y.type.shape is not None]
    ragged = [x for x in missing if x not in steady]
    lists = [Value(sequence_of([x.type.with_shape(None)])) for x in ragged]
    appended = map(op.SequenceInsert, lists, ragged)
    results = (*body.results[: 1 + n], *appended, *body.results[1 + n :], *steady)
    types = [y.type for y in (*node.outputs[:n], *lists, *node.outputs[n:])]
    outputs = apply(
        node.operator,
        [*node.operands, *(op.SequenceEmpty(dtype=onnx_dtype(x.dtype)) for x in ragged)],
        {"body": Body((*body.parameters, *lists), results, body.captures)},
        [*types, *(stacked(x.type) for x in steady)],
    )
    return [*outputs[:n], *outputs[n + len(lists) : len(types)]]
