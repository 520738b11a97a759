"""Reverse mode: one walk from the outputs back to the values that they are differentiated by."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce

import numpy as np

from onnxcustom.autodiff.expansion import expand
from onnxcustom.autodiff.registry import FLAT, LOWERINGS, RULES, NoGradient, key
from onnxcustom.autodiff.tangents import add, fitted, stand_in
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.lowerings.quantized import MEANINGS
from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.builder import Existing, UnknownShapeError, nodes_of, with_bodies
from onnxcustom.graph.custom_gradient import CustomGradient
from onnxcustom.graph.rewriting import rebuild
from onnxcustom.graph.tensors import assume, cast
from onnxcustom.graph.traits import PERMUTATIONS, QUANTIZERS
from onnxcustom.messages import FEW, brief, few

_MAX_SHOWN = 4
"""Blocked nodes that an error describes."""
_REARRANGING = PERMUTATIONS | {"Clip", "Concat", "Slice"}
"""The operators whose rules hold for quantized tensors too."""
_SELECTING = frozenset({
    "DepthToSpace", "Expand", "Gather", "GatherElements", "Max", "MaxPool", "Min", "Pad", "Relu",
    "Resize", "SpaceToDepth", "Split", "Tile", "Where",
})  # fmt: skip
"""The operators that quantizers apply to codes as they are, and whose rules need floats."""
_ON_CODES = "it computes on quantized integers"


class Blocked(Exception):
    """Nodes that a gradient has to cross and cannot, each with the reason, if there is one."""

    def __init__(self, nodes: Mapping[Node, str]) -> None:
        super().__init__("; ".join(_describe(node, why) for node, why in nodes.items()))
        self.nodes = dict(nodes)

    def explained(self, weights: Mapping[str, Value], advice: str) -> UnsupportedModelError:
        """The error for the user. `advice` has a ``{}`` for the weights behind the nodes."""

        def behind(nodes: Iterable[Node]) -> list[str]:
            inputs = [value for node in nodes for value in node.inputs]
            live = carrying(inputs, weights.values(), only_reaching=True)
            return [name for name, value in weights.items() if value in live]

        # One node of each operator comes first, so that no kind is left unsaid.
        firsts = {node.op_type: node for node in reversed(self.nodes)}.values()
        shown = [*dict.fromkeys([*firsts, *self.nodes])][:_MAX_SHOWN]
        lines = []
        for node in (node for node in self.nodes if node in shown):
            names = behind([node])
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            place = f", which the gradient of {names[0]!r}{more} must cross" if names else ""
            lines.append(brief(f"no gradient for {_describe(node, self.nodes[node])}{place}.", 350))
        if others := [node.op_type for node in self.nodes if node not in shown]:
            lines.append(f"Nor for {len(others)} more node(s), of {few(dict.fromkeys(others))}.")
        lines.append(advice.format(few(stuck := behind(self.nodes))))
        if len(stuck) > FEW and (free := sorted(weights.keys() - set(stuck))):
            lines.append(f"The weights that can be trained are {few(free)}.")
        return UnsupportedModelError("\n".join(lines))


def _describe(node: Node, why: str) -> str:
    return f"{node} [{why}]" if why else str(node)


@contextmanager
def _blaming(node: Node) -> Iterator[None]:
    """Name the node whose rule fails. ``onnx`` lets through nodes that no runtime could execute."""
    try:
        yield
    except (NoGradient, UnknownShapeError, Blocked, UnsupportedModelError):
        raise
    except Exception as error:
        raise UnsupportedModelError(
            f"the gradient of {node} cannot be built: {brief(str(error))}\n"
            "Check that the model runs, and the operator's rule if it is your own."
        ) from error


def _is_differentiable(value: Value) -> bool:
    return value.type.is_float or value.type.container is not None


def _is_narrow_integer(value: Value) -> bool:
    dtype = value.type.dtype
    return dtype is not None and dtype.itemsize < 8 and "int" in dtype.name


def _varying_outputs(node: Node, varying: Container[Value]) -> list[Value]:
    """The outputs that pass a gradient on to a node's varying inputs.

    Integers pass none, except quantized ones, which stand for real numbers and have float
    gradients. So a gradient goes straight through quantization, or is refused, but is not lost.
    """
    if isinstance(node.operator, CustomGradient) and len(node.inputs) == 1:
        return []
    if node.kind in QUANTIZERS:
        return list(node.outputs[:2])
    is_quantized = any(x in varying and not _is_differentiable(x) for x in node.inputs)
    if node.bodies and any(map(_is_narrow_integer, node.outputs)):
        is_quantized |= any(inner.kind in QUANTIZERS for inner in with_bodies([node]))
    return [
        y for y in node.outputs if _is_differentiable(y) or (is_quantized and _is_narrow_integer(y))
    ]


def _is_integer_arithmetic(node: Node) -> bool:
    has_rule = node.kind in ("QuantizeLinear", *_REARRANGING) or key(node) in MEANINGS
    return not (has_rule or node.bodies) and not any(map(_is_differentiable, node.outputs))


def _on_floats(node: Node) -> list[Value]:
    """A node that picks among codes, as one that picks among the same numbers in floats."""
    dtype = node.output.dtype
    if node.kind not in _SELECTING or dtype not in (np.int8, np.uint8, np.int16, np.uint16):
        raise NoGradient(_ON_CODES)
    results = node.with_operands(lambda x: cast(x, np.float32) if x.type.dtype == dtype else x)
    one, zero = np.float32(1), np.zeros((), dtype)
    return [op.QuantizeLinear(y, one, zero) if y.type.is_float else y for y in results]


def carrying(
    outputs: Iterable[Value], wrt: Iterable[Value], *, only_reaching: bool = False
) -> set[Value]:
    """The values that vary smoothly with `wrt`; if asked, only those that the outputs vary with."""
    outputs, varying = list(outputs), set(wrt)
    nodes = [node for node in nodes_of(outputs) if key(node) not in FLAT]
    for node in nodes:
        if not varying.isdisjoint(node.inputs):
            varying.update(_varying_outputs(node, varying))
    if not only_reaching:
        return varying
    reached = varying.intersection(outputs)
    for node in reversed(nodes):
        if not reached.isdisjoint(node.outputs):
            reached |= varying.intersection(node.inputs)
    return reached


def lower(outputs: Sequence[Value], wrt: Iterable[Value]) -> list[Value]:
    """The outputs, with the nodes that vary with `wrt` restated in operators that have rules.

    What cannot be restated is left for `backward` to report, should a gradient really reach it.
    """
    return _lower(outputs, carrying(outputs, wrt), ())


def _lower(outputs: Sequence[Value], varying: set[Value], stop: Container[Value]) -> list[Value]:
    new: dict[Value, Value] = {}
    for node in nodes_of(outputs, stop):
        results = rebuild(node, new)
        if not varying.isdisjoint(node.outputs) and (current := results[0].node) is not None:
            older = Existing()
            try:
                with _blaming(current):
                    restated = _restate(current)
            except (NoGradient, UnknownShapeError):
                restated = None
            if restated is not None:
                results = _lower_again(current, restated, older)
        new.update(zip(node.outputs, results))
    return [new.get(value, value) for value in outputs]


def _restate(node: Node) -> Sequence[Value] | None:
    if _is_integer_arithmetic(node):
        return _on_floats(node)
    if key(node) in LOWERINGS:
        restated = LOWERINGS[key(node)](node)
        return [restated] if isinstance(restated, Value) else restated
    return None if key(node) in RULES else expand(node)


def _lower_again(node: Node, restated: Sequence[Value], older: Existing) -> list[Value]:
    """A lowering may use operators that need lowering in their turn."""
    made = nodes_of(restated, older)
    for inner in made:
        inner.name = inner.name or node.name
    floats = {v for inner in made if key(inner) not in FLAT for v in inner.outputs}
    results = _lower(restated, set(filter(_is_differentiable, floats)), older)
    known = (old.type.shape for old in node.outputs)
    return [assume(new, shape) for new, shape in zip(results, known)]


def backward(seeds: Iterable[tuple[Value, Value]], wrt: Sequence[Value]) -> list[Value | None]:
    """The gradient of each of `wrt`, or None where it is zero, from pairs (output, its gradient).

    The outputs must have been through `lower`. Raises `Blocked`.
    """
    seeds = list(seeds)
    outputs = [output for output, _ in seeds]
    live = carrying(outputs, wrt, only_reaching=True)
    shares: dict[Value, list[Value]] = {}
    for output, g in seeds:
        shares.setdefault(output, []).append(assume(g, output.type.shape))
    blocked: dict[Node, str] = {}

    def gathered(value: Value) -> Value | None:
        return reduce(add, shares[value]) if value in shares else None

    for node in reversed(nodes_of(outputs)):
        if live.isdisjoint(node.outputs) or live.isdisjoint(node.inputs) or key(node) in FLAT:
            continue
        arriving = [gathered(value) if value in live else None for value in node.outputs]
        if all(g is None for g in arriving):
            continue
        try:
            with _blaming(node):
                found = _gradients(node, arriving, live)
        except (NoGradient, UnknownShapeError, Blocked) as error:
            blocked[node] = str(error)
            # Go on with stand-ins, to report every blocking node at once.
            found = [(x, stand_in(x)) for x in node.inputs if x in live]
        for x, g in found:
            shares.setdefault(x, []).append(g)
    if blocked:
        raise Blocked(dict(reversed(blocked.items())))
    return [gathered(value) for value in wrt]


def _gradients(
    node: Node, arriving: list[Value | None], live: set[Value]
) -> list[tuple[Value, Value]]:
    if isinstance(node.operator, CustomGradient):
        operands = node.inputs[1:]
        given = zip(operands, node.operator.backward(*arriving, *operands))
        return [(x, assume(g, x.shape)) for x, g in given if x in live]
    if _is_integer_arithmetic(node):  # its rule would round the gradient to integers
        raise NoGradient(_ON_CODES)
    _restate(node)  # a lowering that failed says why
    if key(node) not in RULES:
        raise NoGradient
    found = RULES[key(node)](node, *arriving, **({"live": live} if node.bodies else {}))
    inputs = [*node.operands, *node.captures]
    pairs = zip(inputs, [found] if found is None or isinstance(found, Value) else found)
    return [(x, fitted(g, x)) for x, g in pairs if x in live and g is not None]
