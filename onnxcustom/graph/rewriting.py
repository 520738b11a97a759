"""New graphs from old ones. Every pass is a function from a node to its replacement."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from onnxcustom.graph.builder import Body, Node, Value, apply, nodes_of, with_bodies
from onnxcustom.graph.types import Type

Retype = Callable[[Type], Type]
Rewrite = Callable[[Node], Value | Sequence[Value] | None]
"""Gives the values that replace a node's outputs, or None to keep the node."""


def rewrite(
    outputs: Iterable[Value],
    function: Rewrite | None,
    known: Mapping[Value, Value] | None = None,
    *,
    copy: bool = False,
    retype: Retype | None = None,
) -> list[Value]:
    """The outputs, with `function` applied to each node from the inputs on, bodies included.

    The function sees a node whose inputs are rewritten already. The values in `known` are
    replaced and not looked behind. Untouched nodes are shared with the old graph, unless `copy`.
    What is built anew has the type of what it replaces, put through `retype`.
    """
    outputs = list(outputs)
    new = dict(known or {})
    current: Any = new.get
    for node in nodes_of(outputs, stop=set(new)):
        results: Sequence[Value]
        if retype or node.bodies:
            results = rebuild(node, new, function, copy=copy, retype=retype)
        else:  # as `rebuild` would, but without a call for each node of each pass
            operands = tuple(map(current, node.operands, node.operands))
            results = node.twin(operands) if copy or operands != node.operands else node.outputs
        rebuilt = results[0].node
        if function and rebuilt is not None and (replaced := function(rebuilt)) is not None:
            results = [replaced] if isinstance(replaced, Value) else replaced
        if results is not node.outputs:
            for old, result in zip(node.outputs, results):
                new.setdefault(old, result)
    return [new.get(value, value) for value in outputs]


def rewrite_if_any(
    outputs: Iterable[Value], is_cause: Callable[[Node], bool], function: Rewrite
) -> list[Value]:
    """Rewrite the outputs only if some node calls for it, since a rewrite copies every body."""
    outputs = list(outputs)
    is_called_for = any(map(is_cause, with_bodies(nodes_of(outputs))))
    return rewrite(outputs, function) if is_called_for else outputs


def node_pass(
    only: Callable[[Node], bool] | None = None, *, copy: bool = False
) -> Callable[[Rewrite], Callable[[Iterable[Value]], list[Value]]]:
    """Turn a function of a node into a pass over outputs, for all nodes or `only` for some.

    With `copy`, untouched nodes are copied too, which keeps all in their order.
    """

    def decorate(function: Rewrite) -> Callable[[Iterable[Value]], list[Value]]:
        if only is None:
            return lambda outputs: rewrite(outputs, function, copy=copy)
        return lambda outputs: rewrite_if_any(
            outputs, only, lambda n: function(n) if only(n) else None
        )

    return decorate


def substitute(
    outputs: Iterable[Value], known: Mapping[Value, Value], *, copy: bool = False
) -> list[Value]:
    """The outputs, computed from other values."""
    return rewrite(outputs, None, known, copy=copy)


def rebuild(
    node: Node,
    new: Mapping[Value, Value],
    function: Rewrite | None = None,
    *,
    copy: bool = False,
    retype: Retype | None = None,
) -> Sequence[Value]:
    """The outputs of a node that reads the `new` version of each of its inputs."""
    current: Any = new.get  # gives None for None, which stands for an operand that is left out
    operands = tuple(map(current, node.operands, node.operands))
    has_changed = operands != node.operands
    if node.bodies:
        captures = tuple(map(current, node.captures, node.captures))
        has_changed |= bool(function) or captures != node.captures
    if not (has_changed or copy):
        return node.outputs
    if retype is None and not node.bodies:
        return node.twin(operands)
    return _retyped(node, operands, new, function, retype)


def _retyped(
    node: Node,
    operands: Sequence[Value | None],
    new: Mapping[Value, Value],
    function: Rewrite | None,
    retype: Retype | None,
) -> Sequence[Value]:
    """Build a node again with its bodies. Apart from `rebuild`, whose closures would slow it."""

    def types(values: Iterable[Value]) -> list[Type]:
        return [value.type if retype is None else retype(value.type) for value in values]

    def retraced(body: Any) -> Any:
        if not isinstance(body, Body):
            return body
        outer = {value: new.get(value, value) for value in body.captures}

        def call(*arguments: Value) -> list[Value]:
            known = outer | dict(zip(body.parameters, arguments))
            return rewrite(body.results, function, known, copy=True, retype=retype)

        return Body.trace(call, types(body.parameters))

    # A replacement has the same elements, so what was known about the outputs still holds.
    attributes = {key: retraced(value) for key, value in node.attributes.items()}
    return apply(node.operator, operands, attributes, types(node.outputs), node.name)


def dependents(outputs: Iterable[Value], sources: Iterable[Value]) -> set[Value]:
    """The sources, and the values behind the outputs that are computed from any of them."""
    found = set(sources)
    for node in nodes_of(outputs, stop=found):
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found


def consumers(outputs: Iterable[Value]) -> dict[Value, list[Node]]:
    """The nodes that read each value behind the outputs."""
    readers: dict[Value, list[Node]] = {}
    for node in nodes_of(outputs):
        for value in node.inputs:
            if value not in readers:
                readers[value] = [node]
            elif readers[value][-1] is not node:
                readers[value].append(node)
    return readers
