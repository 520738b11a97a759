"""A Scan with as few nodes in its body as may be.

On small tensors a node costs the same whatever it computes. So what does not depend on the state
is computed for all iterations at once before the Scan, and what only the stacked outputs need is
computed after it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnxcustom.analysis.sizes import InputSizes
from onnxcustom.graph import Function, Next, op
from onnxcustom.graph.builder import Node, Value, apply, nodes_of, values_of
from onnxcustom.graph.control import scan
from onnxcustom.graph.rewriting import dependents, rewrite, substitute
from onnxcustom.graph.tensors import assume, size, vector
from onnxcustom.graph.traits import AXES_AS_OPERAND, PRIMITIVES, RESHAPES, SUMS, may_be_random
from onnxcustom.graph.types import Symbol, product
from onnxcustom.passes.simplify import simplify

_SMALL = 256
"""In elements for each row. Larger tensors are better off in the body, where they stay in cache."""
_ALONG_AXES = AXES_AS_OPERAND & (SUMS | RESHAPES)


def scanned(step: Function) -> Function:
    """A function that takes one step after another, with the same names.

    An input that has a `Next` output is carried along. All others gain a first axis of steps.
    """
    carried = {k: Value(v.type) for k, v in step.inputs.items() if Next(k) in step.outputs}
    stacks = {
        name: Value(value.type.with_shape(["steps", *value.shape]))
        for name, value in step.inputs.items()
        if name not in carried
    }
    others = {k: v for k, v in step.outputs.items() if not isinstance(k, Next)}
    lasts, stacked = hoisted_scan(
        {step.inputs[name]: value for name, value in carried.items()},
        {step.inputs[name]: value for name, value in stacks.items()},
        [step.outputs[Next(name)] for name in carried],
        list(others.values()),
    )
    return Function(carried | stacks, dict(zip([*map(Next, carried), *others], lasts + stacked)))


def hoisted_scan(
    first: Mapping[Value, Value],
    stacks: Mapping[Value, Value],
    following: Sequence[Value],
    outputs: Sequence[Value],
) -> tuple[list[Value], list[Value]]:
    """Iterate a graph. Gives the last states, and the outputs stacked.

    The graph's inputs are the keys of `first`, which are the states, and those of `stacks`,
    which are slices. `following` has the next value of each state.
    """
    count = size(next(iter(stacks.values())), 0)
    unchanged = {state: first[state] for state, new in zip(first, following) if new is state}
    results = rewrite([*following, *outputs], InputSizes(stacks.values()).measure, unchanged)
    results = simplify(results)
    nexts, outputs = dict(zip(first, results)), results[len(first) :]
    lasts, ahead = dict(unchanged), dict(stacks)
    for state, new in nexts.items():
        if _counts(state, new):
            steps = op.Squeeze(vector(count))
            lasts[state], ahead[state] = first[state] + steps, first[state] + op.Range(0, steps, 1)
    carried = [state for state in first if state not in lasts]
    random = [
        value for node in nodes_of(results) if may_be_random(node.kind) for value in node.outputs
    ]
    varying = dependents(results, [*carried, *ahead, *random])
    for node in nodes_of(results):
        inputs = varying.intersection(node.inputs)
        if inputs and inputs <= ahead.keys() and _can_stack(node, varying):
            ahead[node.output] = _stacked(node, ahead)

    in_body = set(values_of([nexts[state] for state in carried], stop=ahead))
    behind = {
        value for value in values_of(outputs, stop=in_body | ahead.keys()) if value in varying
    }
    after = [
        v.node for v in behind - in_body - ahead.keys() if v.node and _can_stack(v.node, varying)
    ]
    inner = behind - ahead.keys() - {node.output for node in after}
    cuts = [value for value in values_of(outputs, stop=inner | ahead.keys()) if value in inner]
    body = [*(nexts[state] for state in carried), *cuts]
    slices = [value for value in values_of(body, stop=ahead) if value in ahead] or [*stacks][:1]
    # What depends on neither a state nor a slice is left outside, unless it has to be drawn anew.
    iterated = scan(
        lambda *args: substitute(body, dict(zip([*carried, *slices], args)), copy=bool(random)),
        [first[state] for state in carried],
        [ahead[value] for value in slices],
    )
    lasts.update(zip(carried, iterated))
    ahead.update(zip(cuts, iterated[len(carried) :]))
    for node in nodes_of(outputs, stop=ahead):
        if node.output in varying:
            ahead[node.output] = _stacked(node, ahead)
    stacked = [
        ahead[y] if y in ahead else op.Expand(y, vector(count, *[1] * y.rank)) for y in outputs
    ]
    return [lasts[state] for state in first], stacked


def _counts(state: Value, following: Value) -> bool:
    node = following.made_by("Add")
    is_integer = state.type.dtype == "int64" and state.type.shape == ()
    return is_integer and node is not None and node.input is state and node.inputs[1].const == 1


def _can_stack(node: Node, varying: set[Value]) -> bool:
    for value in (*node.inputs, *node.outputs):
        shape = value.type.shape
        width = (
            None
            if shape is None
            else product(shape[1:] if shape[:1] and isinstance(shape[0], Symbol) else shape)
        )
        if not isinstance(width, int) or width > _SMALL:
            return False
    if node.kind in _ALONG_AXES:
        axes = node.optional(1)
        if axes is None:
            return (
                node.kind != "Squeeze" and node.input.rank > 0 and not node["noop_with_empty_axes"]
            )
        return axes.const is not None and axes.const.size > 0
    return node.kind in PRIMITIVES or (node.kind == "Expand" and node.inputs[1] not in varying)


def _stacked(node: Node, stacks: Mapping[Value, Value]) -> Value:
    """A node applied to all iterations at once, which lie along a new first axis."""
    if node.kind in _ALONG_AXES:
        axes = node.optional(1)
        listed = (
            range(node.input.rank) if axes is None or axes.const is None else axes.const.tolist()
        )
        operands = [stacks[node.input], [axis + (axis >= 0) for axis in listed]]
        (result,) = apply(node.operator, operands, node.attributes, name=node.name)
    else:

        def aligned(x: Value) -> Value:
            missing = list(range(1, 1 + node.output.rank - x.rank))
            return op.Unsqueeze(stacks[x], missing) if missing else stacks[x]

        (result,) = node.with_operands(lambda x: aligned(x) if x in stacks else x)
    steps = next(stacks[x] for x in node.inputs if x in stacks).shape[0]
    return assume(result, (steps, *node.output.shape))
