"""Scan. The forward one also emits the state before each step; a second one runs backwards.

A step's reverse reads whatever the forward Scan emits, and computes the rest again.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from onnxcustom.autodiff.bodies import Reversal
from onnxcustom.autodiff.registry import Gradients, NoGradient, lowering, rule
from onnxcustom.autodiff.tangents import zero
from onnxcustom.graph import Body, Node, Value, op
from onnxcustom.graph.builder import apply, values_of
from onnxcustom.graph.control import scan, stacked
from onnxcustom.graph.tensors import assume, total, unwrapped
from onnxcustom.graph.types import Symbol, symbols_in


class _Lane(NamedTuple):
    """A tensor, with how it is cut into steps or put together from them."""

    value: Value
    axis: int
    direction: int


def _lanes(node: Node, kind: str, values: Sequence[Value]) -> list[_Lane]:
    axes, directions = (
        node[f"scan_{kind}_{x}"] or [0] * len(values) for x in ("axes", "directions")
    )
    return list(map(_Lane, values, axes, directions))


def _history(node: Node, x: Value) -> _Lane:
    """A value of each step, in the order of the inputs, so that one stack can serve as both."""
    return _Lane(x, 0, (node["scan_input_directions"] or [0])[0])


def _layout(kind: str, lanes: Sequence[_Lane], *, flipped: bool) -> dict[str, list[int] | None]:
    return {
        f"scan_{kind}_axes": [lane.axis for lane in lanes] or None,
        f"scan_{kind}_directions": [lane.direction ^ flipped for lane in lanes] or None,
    }


@rule("Scan")
def reverse_scan(node: Node, *gs: Value | None, live: Container[Value]) -> Gradients:
    body: Body = node["body"]
    n = len(node.operands) - node["num_scan_inputs"]
    wanted = {p for p, x in zip(body.parameters, node.inputs) if x in live}
    wanted.update(x for x in body.captures if x in live)
    arriving = {i: g for i, g in enumerate(gs) if g is not None}
    back = Reversal(body, wanted, arriving, dict(enumerate(body.parameters[:n])))
    if any(x.type.container for x in back.by_capture):
        raise NoGradient("its subgraph reads a sequence or an optional")

    given = dict(
        zip(body.parameters[n:], _lanes(node, "input", node.inputs[n : len(node.operands)]))
    )
    readable = dict(given)
    for i, lane in enumerate(_lanes(node, "output", node.outputs[n:]), n):
        readable.setdefault(back.results[i], lane)
        if i in arriving:
            readable[back.seeds[i]] = lane._replace(value=arriving[i])

    by_slice = {x: given[x]._replace(value=g) for x, g in back.by_parameter.items() if x in given}
    products = {x: p for x, g in back.by_capture.items() if (p := _product(g, body)) is not None}
    factors = [_history(node, x) for product in products.values() for x in product.inputs]
    biases = {x: lane for x, g in back.by_capture.items() for lane in factors if _sums(g, lane)}
    summed = {x: g for x, g in back.by_capture.items() if x not in products | biases}
    stacks = {  # a factor such as the state is stacked already
        lane: readable[lane.value].value
        for lane in factors
        if lane.value in readable and readable[lane.value][1:] == lane[1:]
    }
    written = [lane for lane in dict.fromkeys([*by_slice.values(), *factors]) if lane not in stacks]
    formulas = [*back.by_state.values(), *summed.values(), *(lane.value for lane in written)]
    if not (formulas or stacks):
        return None
    read = [v for v in values_of(formulas, readable) if v in readable] or list(given)[:1]
    n_states, n_carried = len(back.by_state), len(back.by_state) + len(summed)

    def step(*arguments: Value) -> list[Value]:
        known = dict(zip((back.seeds[i] for i in back.by_state), arguments))
        found = back.evaluate(formulas, known | dict(zip(read, arguments[n_carried:])))
        found[n_states:n_carried] = map(op.Add, arguments[n_states:], found[n_states:n_carried])
        return found

    starts = [arriving[i] if i in arriving else zero(node.outputs[i]) for i in back.by_state]
    starts += map(zero, summed)
    lanes = [readable[v] for v in read]
    layout = _layout("input", lanes, flipped=True) | _layout("output", written, flipped=True)
    results = scan(step, starts, [x.value for x in lanes], node.name, **layout) if formulas else ()
    stacks.update(zip(written, results[n_carried:]))
    found = dict(zip([*(body.parameters[i] for i in back.by_state), *summed], results))
    found |= {x: assume(stacks[lane], given[x].value.type.shape) for x, lane in by_slice.items()}
    for x, product in products.items():
        rows = (op.Flatten(stacks[_history(node, factor)], axis=2) for factor in product.inputs)
        found[x] = assume(op.Gemm(*rows, **product.attributes), x.type.shape)
    for x, lane in biases.items():
        found[x] = assume(total(op.Flatten(stacks[lane], axis=2), [0]), x.type.shape)
    return [found.get(x) for x in (*body.parameters, *node.captures)]


def _product(g: Value, body: Body) -> Node | None:
    """The node behind a gradient ``a.T @ b``, whose sum over the steps is one larger product."""
    node = unwrapped(g).made_by("Gemm")
    if node is None or len(node.inputs) > 2 or not node["transA"] or node["transB"]:
        return None
    # To be stacked, a factor must have the same shape at every step.
    return node if _unknowns(node.inputs) <= _unknowns([*body.parameters, *body.captures]) else None


def _sums(g: Value, factor: _Lane) -> bool:
    """Whether a gradient is the sum of the rows of a matrix, as that of a product's bias is."""
    node = unwrapped(g).made_by("ReduceSum")
    if node is None or node.input is not factor.value or node["keepdims"]:
        return False
    return (axes := node.optional(1)) is not None and axes.type.content == (0,)


def _unknowns(values: Iterable[Value]) -> set[str]:
    shapes = (v.type.shape if v.type.shape is not None else [Symbol.fresh()] for v in values)
    return symbols_in(dim for shape in shapes for dim in shape)


@lowering("Scan")
def emit_states(node: Node) -> Sequence[Value] | None:
    body: Body = node["body"]
    n = len(node.operands) - node["num_scan_inputs"]
    missing = [state for state in body.parameters[:n] if state not in body.results[n:]]
    if not missing:
        return None
    lanes = [*_lanes(node, "output", body.results[n:]), *(_history(node, x) for x in missing)]
    longer = Body(body.parameters, (*body.results, *missing), body.captures)
    attributes = {**node.attributes, **_layout("output", lanes, flipped=False), "body": longer}
    types = [*(y.type for y in node.outputs), *(stacked(state.type) for state in missing)]
    return apply(node.operator, node.operands, attributes, types)[: len(node.outputs)]
