"""If. The branch that ran is run again, followed by its reverse."""

from __future__ import annotations

from collections.abc import Container
from functools import partial

from onnxcustom.autodiff.bodies import Reversal
from onnxcustom.autodiff.registry import Gradients, rule
from onnxcustom.autodiff.sweep import Blocked
from onnxcustom.autodiff.tangents import zero
from onnxcustom.graph import Node, Value
from onnxcustom.graph.control import branch


@rule("If")
def conditional(node: Node, *gs: Value | None, live: Container[Value]) -> Gradients:
    arriving = {i: g for i, g in enumerate(gs) if g is not None}
    reversals, blocked = [], {}
    for side in ("then_branch", "else_branch"):
        try:
            reversals.append(Reversal(node[side], live, arriving))
        except Blocked as error:
            blocked.update(error.nodes)
    if blocked:
        raise Blocked(blocked)
    reached = [x for x in node.captures if any(x in side.by_capture for side in reversals)]
    if not reached:
        return None

    def run(side: Reversal) -> list[Value]:
        known = {seed: arriving[i] for i, seed in side.seeds.items()}
        found = dict(zip(side.by_capture, side.evaluate([*side.by_capture.values()], known)))
        return [found[x] if x in found else zero(x) for x in reached]

    then, otherwise = (partial(run, side) for side in reversals)
    gradients = dict(zip(reached, branch(node.input, then, otherwise)))
    return [None, *map(gradients.get, node.captures)]
