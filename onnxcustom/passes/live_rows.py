"""A step that spends no gradient and no update on the rows of a table that are never looked up.

Each tensor of the table's shape is computed in two parts: its live rows, and the idle ones. The
gradient of the idle rows is zero, so most of their arithmetic folds away: all of it under Adam, and
all but the decay under AdamW. What is left is what the whole step did, so no bit changes.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxcustom.graph import Function, Next, op
from onnxcustom.graph.builder import Body, Node, Value, apply, constant, nodes_of, placeholder
from onnxcustom.graph.control import branch
from onnxcustom.graph.padding import pad
from onnxcustom.graph.rewriting import rebuild
from onnxcustom.graph.tensors import assume, unwrapped
from onnxcustom.graph.traits import KEEP_ZERO, MOVES, PRIMITIVES, REDUCTIONS


class Parts(NamedTuple):
    live: Value
    idle: Value | None
    """Of the table's shape, with numbers of no meaning in the live rows; or a scalar for all the
    idle rows; or None, if they are zero."""


def sources_of(ids: Value) -> set[Value]:
    """The values whose elements are moved about to make `ids`, with none added or changed."""
    found, pending = set(), [ids]
    while pending:
        node = (value := pending.pop()).node
        if node is not None and node.kind == "Concat":
            pending += node.inputs
        elif node is not None and (node.kind in MOVES or _is_widening(node)):
            pending.append(node.input)
        else:
            found.add(value)
    return found


def _is_widening(node: Node) -> bool:
    return node.kind == "Cast" and np.can_cast(node.input.dtype, node.output.dtype)


def is_lookup(node: Node, table: Value) -> bool:
    return node.kind == "Gather" and node.input is table and node["axis"] % table.rank == 0


def with_live_rows(
    step: Function, idle_names: Mapping[Any, Any], live: np.ndarray, sources: Collection[Value]
) -> Function | None:
    """The step with only the `live` rows in the state of one table; None if it needs them all.

    `idle_names` has that state's inputs. Each comes with a name for its idle part, which stays an
    input if the step needs it; or with None, if the caller knows that part to be zero. The caller
    also knows that every row that the `sources` hold the number of is live.
    """
    first = step.inputs[next(iter(idle_names))]
    cutter = _Cutter(first, live, sources)
    inputs = dict(step.inputs)
    for name, idle_name in idle_names.items():
        whole = step.inputs[name]
        inputs[name] = placeholder(whole.dtype, cutter.live_shape)
        cutter.parts[whole] = Parts(inputs[name], None if idle_name is None else whole)
        cutter.lost.add(whole)
    cutter.visit(nodes_of(step.outputs.values()))

    outputs: dict[Any, Any] = {name: cutter.whole(value) for name, value in step.outputs.items()}
    idle = {}
    for name, idle_name in idle_names.items():
        parts = cutter.parts.get(step.outputs[Next(name)])
        if parts is None or (parts.idle is None) != (idle_name is None):
            return None
        outputs[Next(name)] = parts.live
        if parts.idle is not None:
            idle[idle_name] = step.inputs[name], parts.idle
    if None in outputs.values() or any(new.shape != old.shape for old, new in idle.values()):
        return None
    changing = [new for old, new in idle.values() if new is not old]
    read = {value for node in nodes_of(changing) for value in node.inputs}
    for name, (old, new) in idle.items():
        if new is not old or old in read:
            inputs[name], outputs[Next(name)] = old, new
    return Function(inputs, outputs)


class _Cutter:
    """Builds each value in parts where it can, and whole where it can. What is unused is free."""

    def __init__(self, table: Value, live: np.ndarray, sources: Collection[Value]) -> None:
        self._table, self._live, self._sources = table, live, sources
        self.live_shape = (len(live), *table.shape[1:])
        places = np.full(table.shape[0], len(live))  # type: ignore[arg-type]
        places[live] = np.arange(len(live))
        self._places = constant(places, np.int64)
        """For an idle row, this is the place after the last."""
        self.parts: dict[Value, Parts] = {}
        self.lost: set[Value] = set()
        """The values that there is no whole of."""
        self._wholes: dict[Value, Value] = {}

    def whole(self, value: Value) -> Value | None:
        return None if value in self.lost else self._wholes.get(value, value)

    def visit(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            if node.kind == "If" and not self.lost.isdisjoint(node.captures):
                self._branch(node)
                continue
            if (parts := self._in_parts(node)) is not None:
                self.parts[node.output] = parts
            if (found := self._from_parts(node)) is not None:
                self._wholes[node.output] = found
            elif self.lost.isdisjoint(node.inputs):
                self._wholes.update(zip(node.outputs, rebuild(node, self._wholes, copy=True)))
            else:
                self.lost.update(node.outputs)

    def _in_parts(self, node: Node) -> Parts | None:
        y = node.output
        if y.type.shape != self._table.shape:
            return None
        if node.kind == "ConstantOfShape" and not np.any(node["value"]):
            return Parts(op.ConstantOfShape(self.live_shape, value=np.zeros(1, y.dtype)), None)
        if node.kind == "ScatterElements" and node["axis"] % y.rank == 0:
            base, ids, items = node.inputs
            places, whole = self._placed(ids), self.whole(items)
            if base not in self.parts or places is None or whole is None:
                return None
            live, idle = self.parts[base]
            return Parts(apply(node.operator, [live, places, whole], node.attributes)[0], idle)
        if node.kind not in PRIMITIVES:
            return None
        operands = [self._operand(x) for x in node.inputs]
        if None in operands:
            return None
        lives, idles = zip(*filter(None, operands))
        (live,) = apply(node.operator, lives, node.attributes, [y.type.with_shape(self.live_shape)])
        return Parts(live, _idle_result(node, idles))

    def _operand(self, x: Value) -> Parts | None:
        if x.type.shape is not None and all(size == 1 for size in x.shape):
            return None if (whole := self.whole(x)) is None else Parts(whole, whole)
        return self.parts.get(x)

    def _from_parts(self, node: Node) -> Value | None:
        """A lookup; or a sum, such as that of clipping, which must add in the same order."""
        if not node.inputs or (parts := self.parts.get(node.input)) is None:
            return None
        x = None
        if is_lookup(node, node.input) and (places := self._placed(node.inputs[1])) is not None:
            return assume(op.Gather(parts.live, places), node.output.type.shape)
        if node.kind in REDUCTIONS and parts.idle is None:
            x = op.Gather(pad(parts.live, [0, 1], [0]), self._places)
        if x is None or not self.lost.isdisjoint(node.inputs[1:]):
            return None
        others = {value: self._wholes.get(value, value) for value in node.inputs[1:]}
        return rebuild(node, {node.input: x} | others)[0]

    def _placed(self, ids: Value) -> Value | None:
        """The places among the live rows of these numbers of rows, if all of those are live."""
        if ids in self.lost or not all(map(self._is_live, sources_of(ids))):
            return None
        ids = self._wholes.get(ids, ids)
        if expansion := unwrapped(ids).made_by("Expand"):
            return op.Expand(op.Gather(self._places, expansion.input), expansion.inputs[1])
        return op.Gather(self._places, ids)

    def _is_live(self, ids: Value) -> bool:
        if ids.const is None:
            return ids in self._sources
        return bool(np.isin(ids.const % self._table.shape[0], self._live).all())

    def _branch(self, node: Node) -> None:
        """Each branch is visited twice: to learn what it gives, and to build it in its scope."""
        bodies: list[Body] = [node["then_branch"], node["else_branch"]]
        for body in bodies:
            self.visit(body.nodes)
        wanted: list[tuple[int, str]] = []
        same: dict[int, Value | None] = {}
        for i, pair in enumerate(zip(*(body.results for body in bodies))):
            if self.lost.isdisjoint(pair):
                wanted.append((i, "whole"))
                continue
            self.lost.add(node.outputs[i])
            if all(result in self.parts for result in pair):
                a, b = (self.parts[result].idle for result in pair)
                if a is b:
                    same[i] = a
                    wanted.append((i, "live"))
                elif a is not None and b is not None and a.shape == b.shape:
                    wanted += [(i, "live"), (i, "idle")]
        if not wanted or (condition := self.whole(node.input)) is None:
            self.lost.update(node.outputs)
            return

        def built(body: Body) -> list[Any]:
            self.visit(body.nodes)
            picks = [(body.results[i], part) for i, part in wanted]
            return [self.whole(y) if p == "whole" else getattr(self.parts[y], p) for y, p in picks]

        results = branch(condition, lambda: built(bodies[0]), lambda: built(bodies[1]), node.name)
        found = dict(zip(wanted, results))
        for i, y in enumerate(node.outputs):
            if (i, "whole") in found:
                self._wholes[y] = found[i, "whole"]
            elif (i, "live") in found:
                self.parts[y] = Parts(found[i, "live"], found.get((i, "idle"), same.get(i)))


def _idle_result(node: Node, idles: Sequence[Value | None]) -> Value | None:
    """An elementwise node's result from its operands' idle parts.

    Zero times infinity is taken for zero. The whole step would give NaN there, and so would stop.
    """
    others = [idle for idle in idles if idle is not None]
    has_zero = len(others) < len(idles)
    match node.kind:
        case "Mul" if has_zero:
            return None
        case "Div" if idles[0] is None and others:
            return None
        case "Pow" if (
            idles[0] is None and (power := node.inputs[1].const) is not None and power > 0
        ):
            return None
        case name if name in KEEP_ZERO and not others:
            return None
        case "Add" | "Sub" if has_zero and (node.kind == "Add" or idles[1] is None):
            return others[0]
        case "Identity":
            return others[0]
    operands = [constant(0, x.dtype) if i is None else i for x, i in zip(node.inputs, idles)]
    return apply(node.operator, operands, node.attributes)[0]
