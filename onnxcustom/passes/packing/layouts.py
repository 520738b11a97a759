"""Ways to hold some of a batch's tokens, and the Gathers that lead from one to another."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

import numpy as np

from onnxcustom.analysis.sizes import InputSizes
from onnxcustom.analysis.tokens.grids import TokenGrid
from onnxcustom.graph import op
from onnxcustom.graph.builder import Value
from onnxcustom.graph.custom_gradient import with_gradient
from onnxcustom.graph.tensors import Size, arange, assume, cast, reshape, size, vector
from onnxcustom.graph.types import Dim, Shape, Symbol, product, quotient


class Extents(NamedTuple):
    """A tensor's memory as ``[outer, first, middle, second, inner]``, round the two of a grid."""

    outer: int
    middle: int
    inner: int
    tokens_first: bool

    @classmethod
    def of(cls, shape: Shape, grid: TokenGrid) -> Extents | None:
        """None unless all but the grid's own sizes are fixed."""
        for first, second in (grid, grid[::-1]):
            outer, before = first.before(shape), second.before(shape)
            middle = quotient(before, outer * first.size)
            inner = quotient(product(shape), before * second.size)
            if isinstance(outer, int) and isinstance(middle, int) and isinstance(inner, int):
                return cls(outer, middle, inner, first is grid.token)
        return None


class Layout:
    """A grid of cells. This one is the batch as it is given, with a cell for every token."""

    def __init__(self, dims: tuple[Dim, Dim], sizes: InputSizes) -> None:
        self.dims = dims
        self.sizes: tuple[Size, Size] = sizes[dims[0]], sizes[dims[1]]
        self.tokens = arange(self.sizes[0] * self.sizes[1])
        """The number of the token in each cell."""
        self.cells = self.tokens
        """The number of the cell that has each token, or else of some other cell."""
        self.holds: Value | None = None
        """Whether it has each token. None stands for all."""
        self.indices: dict[object, Value] = {}
        """Those of `_indices` that lead here, which the layers share."""


class PackedLayout(Layout):
    """The tokens at which any of some masks is true, each as a row of length 1."""

    def __init__(self, whole: Layout, masks: Iterable[Value]) -> None:
        is_read = op.Expand(reduce(op.Or, masks), vector(*whole.sizes))
        self.holds = reshape(is_read, -1) | op.Equal(whole.tokens, 0)  # so that it is never empty
        self.dims = Symbol.fresh(), 1
        self.tokens = assume(reshape(op.NonZero(self.holds), -1), self.dims[:1])
        self.sizes = size(self.tokens, 0), 1
        self.cells = op.CumSum(cast(self.holds, np.int64), 0) - 1
        self.indices = {}


def moved(x: Value, shape: Shape, grid: TokenGrid, old: Layout, new: Layout) -> Value:
    """`x` in another layout. `shape` and `grid` are those that it has for the whole batch.

    A token that `old` lacks gets the numbers of another.
    """
    extents = Extents.of(shape, grid)
    assert extents is not None
    picks, origins = _indices(extents, old, new), _indices(extents, new, old, gaps=True)
    picked = pick(as_runs(x, extents), picks, origins, has_gaps=new.holds is not None)
    return shaped(picked, grid, shape, new)


def as_runs(x: Value, extents: Extents) -> Value:
    """A matrix whose rows are the runs of elements that move together."""
    return reshape(x, -1, extents.inner)


def pick(x: Value, rows: Value, origins: Value, *, has_gaps: bool) -> Value:
    """``x[rows]``, whose gradient is ``g[origins]``: a Gather too, far quicker than a scatter.

    With `has_gaps`, the number after the result's last row stands for a gradient of zero. Where a
    row is picked again, the caller knows that the copy has none. Quantized codes have one too.
    """
    return with_gradient(op.Gather(x, rows), _unpick_with_gaps if has_gaps else _unpick, x, origins)


def _unpick(g: Value, x: Value, origins: Value) -> list[Value]:
    return [assume(op.Gather(g, origins), x.shape)]


def _unpick_with_gaps(g: Value, x: Value, origins: Value) -> list[Value]:
    (width,) = x.shape[1:]
    assert isinstance(width, int)
    zeros = np.zeros((1, width), g.dtype)
    return _unpick(op.Concat(g, zeros, axis=0), x, origins)


def shaped(x: Value, grid: TokenGrid, shape: Shape, layout: Layout, *, keys: bool = False) -> Value:
    """`x` reshaped to what `shape` is in a layout. With `keys`, its last axis has tokens too."""
    dims = list(grid.resized(shape, 1, 1))
    sizes: list[Size] = list(dims)  # type: ignore[arg-type]
    if keys:
        sizes[-1], dims[-1] = layout.sizes[1], layout.dims[1]
    for factor, count, dim in zip(grid, layout.sizes, layout.dims):
        sizes[factor.axis], dims[factor.axis] = sizes[factor.axis] * count, dims[factor.axis] * dim
    if sum(isinstance(n, Value) for n in sizes) == 1:
        sizes = [n if isinstance(n, int) else -1 for n in sizes]
    return assume(op.Reshape(x, vector(*sizes)), tuple(dims))


def _indices(extents: Extents, old: Layout, new: Layout, *, gaps: bool = False) -> Value:
    """For each run of `inner` elements in `new`, the number of the run in `old` that fills it.

    With `gaps`, a token that `old` lacks gets the number after the last.
    """
    if (key := (extents._replace(inner=1), old, gaps)) in new.indices:
        return new.indices[key]

    def by_cell(values: Value) -> Value:
        cells = op.Reshape(op.Gather(values, new.tokens), vector(*new.sizes))
        return op.Unsqueeze(op.Transpose(cells) if extents.tokens_first else cells, [1])

    cells, (rows, length) = by_cell(old.cells), old.sizes
    row = cells / length
    first, second, across = (row, cells - row * length, length)
    if extents.tokens_first:
        first, second, across = second, first, rows
    each = vector(rows * length * extents.middle)
    outer, middle = np.arange(extents.outer)[:, None, None, None], np.arange(extents.middle)
    numbers = (first * extents.middle + middle[:, None]) * across + second + outer * each
    if gaps and old.holds is not None:
        numbers = op.Where(by_cell(old.holds), numbers, each * extents.outer)
    return new.indices.setdefault(key, reshape(numbers, -1))
