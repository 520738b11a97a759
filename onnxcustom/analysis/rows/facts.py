"""What can be known of how a value depends on the rows of a batch."""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum

from onnxcustom.graph.builder import Node, Value
from onnxcustom.graph.types import Dim, Shape, Symbol, quotient

BATCH = Symbol(("batch",))
"""The number of rows, which stays symbolic so that one session serves every batch."""


class Independent(Enum):
    FREE = "depends neither on the rows nor on their number"
    EMPTY = "a sequence with nothing in it yet"


FREE, EMPTY = Independent


@dataclass(frozen=True)
class Along:
    """The rows lie along an axis, which would unfold to ``[outer, BATCH, inner]``.

    What stands at a row's place depends on that row alone: not on the others, on their number, or
    on the place. The sizes of the other axes depend on no row. For a sequence, this holds of each
    tensor in it.
    """

    axis: int = 0
    outer: Dim = 1
    inner: Dim = 1

    @property
    def size(self) -> Dim:
        return self.outer * BATCH * self.inner

    def on(self, axis: int) -> Along:
        return Along(axis, self.outer, self.inner)


@dataclass(frozen=True)
class Positions:
    """Integers that are ``step * row + offset``, as in ``x[arange(len(x)), ...]``.

    Each offset depends on its row alone, and ``0 <= offset < span``.
    """

    along: Along
    step: Dim = 1
    span: Dim = 1


@dataclass(frozen=True)
class Sizes:
    """A few numbers, such as a shape, of which some depend on the number of rows.

    Those are multiples of `BATCH`, or None where they depend on the rows in any other way.
    """

    elements: tuple[Dim | None, ...]


@dataclass(frozen=True)
class Meeting:
    """Rows may have met, first in this node."""

    node: Node


Fact = Independent | Along | Positions | Sizes | Meeting


def counts_rows(element: Dim | None) -> bool:
    """Whether a size depends on the number of rows."""
    return element is None or (isinstance(element, Symbol) and quotient(element, BATCH) is not None)


class Facts:
    """The facts found so far, as the rules read them. A value that has none is `FREE`."""

    def __init__(self) -> None:
        self._facts: dict[Value, Fact] = {}
        self._free_symbols: set[str] = set()

    def update(self, other: Facts) -> None:
        self._facts |= other._facts
        self._free_symbols |= other._free_symbols

    def __contains__(self, value: object) -> bool:
        return value in self._facts

    def __getitem__(self, value: Value | None) -> Fact:
        return FREE if value is None else self._facts.get(value, FREE)

    def __setitem__(self, value: Value, fact: Fact) -> None:
        self._facts[value] = fact
        if fact is FREE or isinstance(fact, Along):
            for axis, dim in enumerate(value.type.shape or ()):
                if isinstance(dim, Symbol) and not (isinstance(fact, Along) and axis == fact.axis):
                    self._free_symbols.update(dim.factors)

    def along(self, value: Value | None) -> Along | None:
        """Where the rows lie in a value, if it keeps them apart or numbers them."""
        fact = self[value]
        if isinstance(fact, Positions):
            return fact.along
        return fact if isinstance(fact, Along) else None

    def shape(self, value: Value) -> Shape:
        """A value's shape, with the rows spelt out where its type has lost them."""
        dims = list(value.shape)
        if along := self.along(value):
            dims[along.axis] = along.size
        return tuple(dims)

    def is_understood(self, dim: Dim) -> bool:
        """Whether a size depends on the rows through `BATCH` alone, if at all."""
        return isinstance(dim, int) or self._free_symbols.issuperset(
            set(dim.factors) - set(BATCH.factors)
        )
