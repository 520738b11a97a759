"""Applying the rules to a graph, node after node and into subgraphs."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property

from onnxcustom.analysis.rows import contrib, indexing, shaping, sizes, standard  # noqa: F401
from onnxcustom.analysis.rows.facts import (
    BATCH,
    EMPTY,
    FREE,
    Along,
    Fact,
    Facts,
    Independent,
    Meeting,
    Positions,
    Sizes,
)
from onnxcustom.analysis.rows.signatures import SIGNERS, Signature
from onnxcustom.graph.builder import Body, Node, UnknownShapeError, Value, nodes_of
from onnxcustom.graph.traits import SHAPE_READERS

Found = Sequence[Fact | None] | None
"""A fact for each output of a node. Rows meet where there is none."""


class RowAnalysis:
    """The facts about whatever is computed from `inputs`, whose first axis holds the rows.

    Any other input is taken to be the same for every batch, as a weight is. Nodes are read as in
    inference mode. Facts are found when they are first asked for, so the graph may still grow.
    """

    def __init__(self, inputs: Iterable[Value]) -> None:
        self.facts, self._inputs = Facts(), list(inputs)
        for value in self._inputs:
            self.facts[value] = Along()

    def __getitem__(self, value: Value) -> Fact:
        if value not in self.facts:
            self._run(nodes_of([value], stop=self.facts))
        return self.facts[value]

    def meeting(self, values: Iterable[Value]) -> Node | None:
        """A node where rows may meet on the way to these values; None if they stay apart."""
        for value in values:
            fact = self[value]
            if isinstance(fact, Meeting):
                return fact.node
            if isinstance(fact, Positions | Sizes):
                return value.node
        return None

    def layout(self, value: Value) -> Along | None:
        """Where the rows lie in a value, though they may have met on the way there."""
        analysis = self._layouts if isinstance(self[value], Meeting | Sizes) else self
        fact = analysis[value]
        return (
            fact.along if isinstance(fact, Positions) else fact if isinstance(fact, Along) else None
        )

    @cached_property
    def _layouts(self) -> RowAnalysis:
        return _Layouts(self._inputs)

    def signature(self, node: Node) -> Signature | None:
        """The axes along which a node works on each index alone, if that is known."""
        signer = SIGNERS.get((node.operator.domain, node.op_type))
        with suppress(UnknownShapeError):
            return None if signer is None else signer(node, self.facts)
        return None

    def _run(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            read = [self.facts[x] for x in node.inputs]
            found: Found = None
            if all(fact is FREE for fact in read):
                found = [EMPTY if node.kind == "SequenceEmpty" else FREE] * len(node.outputs)
            else:
                with suppress(UnknownShapeError):
                    found = self._interpret(node, read)
            meeting = next((fact for fact in read if isinstance(fact, Meeting)), Meeting(node))
            for value, fact in zip(node.outputs, [*(found or ()), *[None] * len(node.outputs)]):
                self.facts[value] = self._unproved(value, meeting) if fact is None else fact

    def _unproved(self, value: Value, meeting: Meeting) -> Fact:
        return meeting

    def _interpret(self, node: Node, read: list[Fact]) -> Found:
        facts = self.facts
        match node.kind:
            case kind if kind in SHAPE_READERS:
                return [sizes.measured(node, facts)]
            case "If":
                return self._branch(node)
            case "Loop":
                return self._loop(node)
            case "Scan":
                return self._scan(node)
            case "TfIdfVectorizer":
                return [indexing.counted_words(node, facts)]
            case "Gather" | "GatherND" | "ScatterND" if own := indexing.own_rows(node, facts):
                return [own]
            case kind if kind.startswith(("Sequence", "ConcatFromSequence", "SplitToSequence")):
                return [_of_sequence(node, read)]
        if any(isinstance(fact, Meeting) for fact in read):
            return None
        if any(isinstance(fact, Sizes) for fact in read) and (found := sizes.computed(node, facts)):
            return [found]
        numbered = {x: fact for x, fact in zip(node.inputs, read) if isinstance(fact, Positions)}
        for x, fact in numbered.items():  # they lie in the result as any other rows would
            facts[x] = fact.along
        try:
            results = self._place_rows(node)
        finally:
            for x, fact in numbered.items():
                facts[x] = fact
        if numbered and results:
            along = results[0]
            return [indexing.shifted(node, facts, along)] if isinstance(along, Along) else None
        return results

    def _place_rows(self, node: Node) -> Found:
        if node.kind in shaping.RULES:
            return [shaping.RULES[node.kind](node, self.facts)]
        signature = self.signature(node)
        return None if signature is None else signature.apply(node, self.facts)

    def _call(self, body: Body, arguments: Iterable[Fact]) -> list[Fact]:
        for parameter, fact in zip(body.parameters, arguments):
            self.facts[parameter] = fact
        self._run(body.nodes)
        return [self.facts[result] for result in body.results]

    def _branch(self, node: Node) -> Found:
        if self.facts[node.input] is not FREE:
            return None
        return list(map(_either, *(self._call(body, ()) for body in node.bodies)))

    def _iterate(
        self, node: Node, states: list[Fact], slices: Sequence[Fact], counters: Sequence[Fact] = ()
    ) -> list[Fact]:
        """The facts about a body's results that hold for every run. The states come first."""
        while True:
            results = self._call(node["body"], [*counters, *states, *slices])
            widened = [_either(*pair) or Meeting(node) for pair in zip(states, results)]
            if widened == states:
                return [*states, *results[len(states) :]]
            states = widened

    def _loop(self, node: Node) -> Found:
        count, condition, *states = (
            self.facts[x] for x in (*node.operands, None)[: len(node["body"].parameters)]
        )
        go_on, *results = self._iterate(node, [condition, *states], (), [FREE])
        if count is not FREE or go_on is not FREE:
            return None
        return [*results[: len(states)], *(_stacked(fact, 0) for fact in results[len(states) :])]

    def _scan(self, node: Node) -> Found:
        count = len(node.operands) - node["num_scan_inputs"]
        states, scanned = (
            [self.facts[x] for x in node.inputs[:count]],
            node.inputs[count : len(node.operands)],
        )
        axes = zip(scanned, node["scan_input_axes"] or [0] * len(scanned))
        cuts = [(self.facts[x], axis + x.rank if axis < 0 else axis) for x, axis in axes]
        stacks = zip(node.outputs[count:], node["scan_output_axes"] or [0] * len(node.outputs))
        places = [axis + y.rank if axis < 0 else axis for y, axis in stacks]
        if any(isinstance(fact, Along) and fact.axis == axis for fact, axis in cuts):
            return self._scan_of_rows(node, cuts, places) if count == 0 else None
        if not all(fact is FREE or isinstance(fact, Along) for fact, _ in cuts):
            return None
        slices = [
            fact.on(fact.axis - (axis < fact.axis)) if isinstance(fact, Along) else fact
            for fact, axis in cuts
        ]
        results = self._iterate(node, states, slices)
        return [*results[:count], *map(_stacked, results[count:], places)]

    def _scan_of_rows(self, node: Node, cuts: list[tuple[Fact, int]], places: list[int]) -> Found:
        """With no state, each run of the body sees one row, and may do anything with it."""
        is_reversed = any(
            (*(node["scan_input_directions"] or ()), *(node["scan_output_directions"] or ()))
        )
        if is_reversed or any(self.facts[x] is not FREE for x in node.captures):
            return None
        if any(fact != Along(axis) for fact, axis in cuts):
            return None
        return [Along(axis) for axis in places]


class _Layouts(RowAnalysis):
    """Follows the rows past the nodes where they meet, by shapes. So its facts prove nothing."""

    def _unproved(self, value: Value, meeting: Meeting) -> Fact:
        shape = value.type.shape
        if shape is None or value.node is None:
            return meeting
        for x in value.node.inputs:
            if (along := self.facts.along(x)) is not None and x.type.shape == shape:
                return along
        if BATCH in shape:
            return Along(shape.index(BATCH))
        return FREE if all(isinstance(dim, int) for dim in shape) else meeting


def _either(a: Fact, b: Fact) -> Fact | None:
    """What holds of a value that is one or the other, whichever the rows are."""
    if a == b or b is EMPTY or isinstance(a, Meeting):
        return a
    return b if a is EMPTY or isinstance(b, Meeting) else None


def _stacked(fact: Fact, axis: int) -> Fact | None:
    if isinstance(fact, Along):
        return fact.on(fact.axis + (axis <= fact.axis))
    return fact if fact is FREE or isinstance(fact, Meeting) else None


def _of_sequence(node: Node, read: list[Fact]) -> Fact | None:
    held, *others = read
    if node.kind in ("SequenceConstruct", "SequenceInsert"):
        count = 2 if node.kind == "SequenceInsert" else len(read)
        tensors, others = {fact for fact in read[:count] if fact is not EMPTY}, read[count:]
        if len(tensors) > 1:
            return None
        (held,) = tensors
    if any(fact is not FREE for fact in others) or not isinstance(held, Along | Independent):
        return None
    if node.kind == "SequenceLength":
        return FREE
    if not isinstance(held, Along) or node["axis"] is None:
        return held
    tensor = node.input if node.kind == "SplitToSequence" else node.output
    axis = node["axis"] + tensor.rank if node["axis"] < 0 else node["axis"]
    if node["new_axis"]:
        return _stacked(held, axis)
    drops = node["keepdims"] == 0 and node.optional(1) is None
    return None if axis == held.axis else held.on(held.axis - (drops and axis < held.axis))
