"""The axes along which an operator works on each index alone.

A signature labels axes as an Einsum's equation does. Axes with the same label line up, and nothing
crosses from one of their indices to another. An axis with no label may be mixed or resized.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from onnxcustom.analysis.rows.facts import FREE, Along, Fact, Facts
from onnxcustom.graph.builder import Node, Value

Labels = Sequence[Hashable | None]
"""A label for each axis of a tensor. Those past its end have none."""
ALL: Labels = range(32)
FIRST: Labels = (0,)
SECOND: Labels = (None, 0)
SUMMED = "summed"
"""The label of the axis that a product of matrices sums over."""


@dataclass(frozen=True)
class Signature:
    operands: Mapping[int, Labels]
    """By position. An operand that is not listed has no labels."""
    outputs: Sequence[Labels]
    broadcasts: Container[int] = ()
    """The operands in which an axis of size 1 stands for every index."""

    def labelled(self, node: Node, label: Hashable) -> Iterable[tuple[int, Value, int]]:
        """The position of each operand that has a label, the operand, and the axis."""
        for position, labels in self.operands.items():
            if (x := node.optional(position)) is not None and label in labels:
                yield position, x, labels.index(label)

    def label_of_rows(self, node: Node, facts: Facts) -> tuple[Hashable | None, Along] | None:
        """The label under which the first operand that holds rows has them, and how."""
        for position, x in enumerate(node.operands):
            if isinstance(along := facts[x], Along):
                labels = self.operands.get(position, ())
                return labels[along.axis] if along.axis < len(labels) else None, along
        return None

    def apply(self, node: Node, facts: Facts) -> list[Fact | None] | None:
        """The facts about a node's outputs, with None where rows meet."""
        label, along = self.label_of_rows(node, facts) or (None, None)
        if label is None or along is None:
            return None
        expected: dict[int, Fact] = {}
        for position, x, axis in self.labelled(node, label):
            is_spread = facts[x] is FREE and position in self.broadcasts and x.shape[axis] == 1
            expected[position] = FREE if is_spread else along.on(axis)
        if any(facts[x] != expected.get(i, FREE) for i, x in enumerate(node.operands)):
            return None
        return [along.on(out.index(label)) if label in out else None for out in self.outputs]


Signer = Callable[[Node, Facts], Signature | None]
SIGNERS: dict[tuple[str, str], Signer] = {}


def signs(*op_types: str, domain: str = "") -> Callable[[Signer], Signer]:
    """Register the function that gives the signatures of these operators' nodes."""

    def register(function: Signer) -> Signer:
        SIGNERS.update(((domain, op_type), function) for op_type in op_types)
        return function

    return register


def declare(signature: Signature, *op_types: str, domain: str = "") -> None:
    """Register a signature that holds for every node of these operators."""
    signs(*op_types, domain=domain)(lambda node, facts: signature)


def all_but(x: Value, *axes: int) -> Labels:
    """A label for each axis but these."""
    mixed = {axis + x.rank if axis < 0 else axis for axis in axes}
    return [None if axis in mixed else axis for axis in range(len(x.type.shape or ALL))]


def from_the_right(x: Value) -> Labels:
    """Labels that line up as in broadcasting."""
    return range(-x.rank, 0)


def first_axes(*positions: int, outputs: int = 1) -> Signature:
    """For an operator that takes the first axis of these operands as a batch."""
    return Signature(dict.fromkeys(positions, FIRST), [FIRST] * outputs)


def mixing(node: Node, *axes: int, operands: Iterable[int] = (0,)) -> Signature:
    """For an operator whose outputs have the first operand's axes, and that mixes only these."""
    labels = all_but(node.input, *axes)
    return Signature(dict.fromkeys(operands, labels), [labels] * len(node.outputs))


def broadcasting(node: Node, positions: Iterable[int]) -> Signature:
    """For an operator that is elementwise in these operands."""
    present = {i: x for i in positions if (x := node.optional(i)) is not None}
    tensors = [i for i, x in present.items() if x.type.shape != ()]
    if len(tensors) == 1:  # then its rank need not be known
        return Signature({tensors[0]: ALL}, [ALL])
    labels = {i: from_the_right(x) for i, x in present.items()}
    return Signature(labels, [max(labels.values(), key=len)], present)


def product_of(node: Node, left: int, right: int) -> Signature:
    """For an operator that multiplies two of its operands as MatMul does."""
    a, b = node.operands[left], node.operands[right]
    assert a is not None and b is not None
    stacks = [range(2 - x.rank, 0) for x in (a, b)]
    rows, columns = ["m"] * (a.rank > 1), ["n"] * (b.rank > 1)
    operands = {left: [*stacks[0], *rows, SUMMED], right: [*stacks[1], SUMMED, *columns]}
    return Signature(operands, [[*max(stacks, key=len), *rows, *columns]], (left, right))


def general_product(node: Node, left: int, right: int, bias: int) -> Signature:
    """For an operator that multiplies two of its operands as Gemm does."""
    operands: dict[int, Labels] = {
        left: (SUMMED, "m") if node["transA"] else ("m", SUMMED),
        right: ("n", SUMMED) if node["transB"] else (SUMMED, "n"),
    }
    if (added := node.optional(bias)) is not None:
        operands[bias] = ("m", "n")[2 - added.rank :]
    return Signature(operands, [("m", "n")], (bias,))


def lookup(node: Node, axis: int) -> Signature:
    """For an operator that takes slices of its first operand by its second, as Gather does."""
    table, indices = node.inputs[:2]
    axis += table.rank if axis < 0 else 0
    labels, picks = list(all_but(table, axis)), [("index", i) for i in range(indices.rank)]
    return Signature({0: labels, 1: picks}, [[*labels[:axis], *picks, *labels[axis + 1 :]]])
