"""The reverse of one run of a subgraph, from which If, Loop and Scan build their gradients."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping, Sequence

from onnxcustom.autodiff.registry import NoGradient
from onnxcustom.autodiff.sweep import backward, carrying, lower
from onnxcustom.autodiff.tangents import stand_in, zero
from onnxcustom.graph import Body, Node, Value
from onnxcustom.graph.builder import nodes_of, with_bodies
from onnxcustom.graph.rewriting import substitute
from onnxcustom.graph.traits import RANDOM


class Reversal:
    """The gradients in one run of a body, as formulas of its parameters and of `seeds`.

    `live` holds the parameters and captures whose gradient is wanted, and `seeded` the positions
    of the results where one arrives. In a loop, `feeds` gives the parameter that the result at a
    position becomes in the next run.
    """

    def __init__(
        self,
        body: Body,
        live: Container[Value],
        seeded: Iterable[int],
        feeds: Mapping[int, Value] = {},
    ) -> None:
        # Stand-ins keep the sweep from walking on into the graph around the body.
        inner = {v: Value(v.type, const=None if v in live else v.const) for v in body.captures}
        self._outer = {copy: capture for capture, copy in inner.items()}
        results = substitute(body.results, inner)
        sources = [inner.get(v, v) for v in (*body.parameters, *body.captures) if v in live]
        while True:  # a state varies if a run before this one can make it vary
            varying = carrying(results, sources)
            more = [v for i, v in feeds.items() if results[i] in varying and v not in sources]
            if not more:
                break
            sources += more
        self.results = lower(results, sources)
        positions = {i for i in seeded if i not in feeds or feeds[i] in sources}
        while True:  # and it gets a gradient if a run after this one sends it one
            reached = carrying([self.results[i] for i in positions], sources, only_reaching=True)
            if not (later := {i for i, v in feeds.items() if v in reached} - positions):
                break
            positions |= later
        self.seeds = {i: stand_in(self.results[i]) for i in sorted(positions)}
        """By position, an input for the gradient of each result that has one."""
        found = backward([(self.results[i], g) for i, g in self.seeds.items()], sources)
        gradients = {x: g for x, g in zip(sources, found) if g is not None}
        self.by_parameter = {x: gradients[x] for x in body.parameters if x in gradients}
        self.by_capture = {x: gradients[copy] for x, copy in inner.items() if copy in gradients}
        self.by_state = {
            i: gradients[x] if x in gradients else zero(x)
            for i, x in feeds.items()
            if i in self.seeds
        }
        """By the position of its result, the gradient that each state passes back."""

    def evaluate(self, formulas: Sequence[Value], known: Mapping[Value, Value]) -> list[Value]:
        """The formulas in the caller's scope. What is not `known` of the run is computed again."""
        for node in with_bodies(nodes_of(formulas, stop=known)):
            if _is_random(node):
                raise NoGradient(f"{node} in its subgraph draws numbers that cannot be drawn again")
        return substitute(formulas, {**self._outer, **known}, copy=True)


def _is_random(node: Node) -> bool:
    if node.kind == "Dropout":
        training = node.optional(2)
        return training is not None and (training.const is None or bool(training.const))
    return node.kind in RANDOM
