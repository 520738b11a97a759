"""Where a tensor holds a grid of rows by tokens, and how an operator moves that grid."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from onnxcustom.analysis.rows.facts import Facts
from onnxcustom.analysis.rows.shaping import sliced_axes
from onnxcustom.analysis.rows.signatures import SIGNERS, Signature, broadcasting, mixing
from onnxcustom.graph.builder import Node, UnknownShapeError, Value
from onnxcustom.graph.traits import RESHAPES
from onnxcustom.graph.types import Dim, Shape, product, quotient


class Factor(NamedTuple):
    """A part of an axis, which would unfold to ``[outer, size, inner]``."""

    axis: int
    size: Dim
    outer: Dim = 1

    def before(self, shape: Shape) -> Dim:
        """The product of all that lies outside it in memory."""
        return product(shape[: self.axis]) * self.outer

    def reshaped(self, old: Shape, new: Shape) -> Factor | None:
        for axis, dim in enumerate(new):
            outer = quotient(self.before(old), product(new[:axis]))
            if outer is not None and quotient(dim, outer * self.size) is not None:
                return Factor(axis, self.size, outer)
        return None


class TokenGrid(NamedTuple):
    """The place of the rows and of their tokens in a tensor."""

    row: Factor
    token: Factor

    @classmethod
    def on(cls, x: Value, row_axis: int, token_axis: int) -> TokenGrid:
        return cls(Factor(row_axis, x.shape[row_axis]), Factor(token_axis, x.shape[token_axis]))

    @property
    def sizes(self) -> tuple[Dim, Dim]:
        return self.row.size, self.token.size

    def reshaped(self, old: Value, new: Value) -> TokenGrid | None:
        if old.type.shape is None or new.type.shape is None:
            return None
        row, token = (factor.reshaped(old.shape, new.shape) for factor in self)
        return None if row is None or token is None else TokenGrid(row, token)

    def moved(self, row_axis: int, token_axis: int) -> TokenGrid:
        return TokenGrid(self.row._replace(axis=row_axis), self.token._replace(axis=token_axis))

    def resized(self, shape: Shape, rows: Dim, tokens: Dim) -> Shape:
        """A shape that holds this grid, with another number of rows and of tokens."""
        dims = list(shape)
        for factor, count in zip(self, (rows, tokens)):
            rest = quotient(dims[factor.axis], factor.size)
            assert rest is not None
            dims[factor.axis] = rest * count
        return tuple(dims)


class Spread(NamedTuple):
    """An operand that varies along one of the grid's axes, and is broadcast along the other."""


def operand_grids(node: Node, output: int, grid: TokenGrid) -> dict[int, TokenGrid | Spread] | None:
    """Where the operands have a grid of one output, if the node works on each token alone.

    They are listed by position, without those that are the same for every token.
    """
    y = node.outputs[output]
    if node.kind in RESHAPES:
        found = grid.reshaped(y, node.input)
        return None if found is None else {0: found}
    signature = _signature(node)
    if signature is None or output >= len(signature.outputs):
        return None
    own = signature.outputs[output]
    labels = [own[factor.axis] if factor.axis < len(own) else None for factor in grid]
    if None in labels:
        return None
    axes: dict[int, list[int]] = {}
    for factor, label in zip(grid, labels):
        for position, x, axis in signature.labelled(node, label):
            if x.type.shape is not None and x.shape[axis] == y.shape[factor.axis]:
                axes.setdefault(position, []).append(axis)
            elif x.type.shape is None or x.shape[axis] != 1:
                axes.setdefault(position, []).extend([-1] * 3)  # it may be 1 when the graph runs
    return {i: grid.moved(*found) if len(found) == 2 else Spread() for i, found in axes.items()}


def _signature(node: Node) -> Signature | None:
    with suppress(UnknownShapeError):
        if signer := SIGNERS.get((node.operator.domain, node.op_type)):
            return signer(node, Facts())
        if node.kind == "Expand":
            return broadcasting(node, [0]) if node.input.rank == node.output.rank else None
        if node.kind == "Slice" and (axes := sliced_axes(node, Facts())) is not None:
            return mixing(node, *axes)
    return None
