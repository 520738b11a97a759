"""A batch's rows in three groups of like length, each padded only to its own longest row."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from onnxcustom.analysis.tokens.grids import TokenGrid
from onnxcustom.graph import op
from onnxcustom.graph.builder import Value
from onnxcustom.graph.tensors import arange, assume, cast, reshape, size, vector
from onnxcustom.graph.types import Shape, Symbol
from onnxcustom.passes.packing.layouts import Extents, Layout, as_runs, pick, shaped

MIN_ROWS = 16
"""In a smaller batch, groups save less than their nodes cost."""
_PLACES = 64


class Group(Layout):
    """Some of the rows, cut after the last token that any of them needs."""

    def __init__(self, rows: Value, length: Value) -> None:
        self.dims = Symbol.fresh(), Symbol.fresh()
        self.rows = assume(rows, self.dims[:1])
        self.sizes = size(self.rows, 0), length


class Groups:
    """Moves tensors between a packed list of tokens and the groups, which hold all of those."""

    def __init__(self, whole: Layout, packed: Layout) -> None:
        count, length = (vector(n) for n in whole.sizes)
        assert packed.holds is not None
        holds = cast(op.Reshape(packed.holds, vector(count, length)), np.int64)
        ends = op.Max(op.ReduceMax(holds * (arange(length) + 1), [1], keepdims=0), 1)
        ends, order = op.TopK.many(2, ends, count)
        # No group is empty: the last row of a batch of under three is repeated, and never read.
        places = op.Min(arange(op.Max(count, 3)), count - 1)
        ends, rows = op.Gather(ends, places), op.Gather(order, places)
        cuts = [vector(0), *_cuts(ends), op.Shape(ends)]
        self.parts = [Group(op.Slice(rows, a, b), op.Gather(ends, a)) for a, b in pairwise(cuts)]
        self._cells = [vector(part.sizes[0] * part.sizes[1]) for part in self.parts]

        rank = op.Gather(op.ScatterElements(order, order, arange(count)), packed.tokens / length)
        group = cast(rank >= cuts[1], np.int64) + cast(rank >= cuts[2], np.int64)

        def by_token(items: Sequence[Value]) -> Value:
            return op.Unsqueeze(op.Gather(op.Concat(*items, axis=0), group), [1])

        self._length = by_token([vector(part.sizes[1]) for part in self.parts])
        self._offset = by_token(list(accumulate(self._cells[:-1], initial=vector(0))))
        self._row = op.Unsqueeze(rank, [1]) - by_token(cuts[:-1])
        self._position = op.Unsqueeze(op.Mod(packed.tokens, length), [1])
        self._packed = packed
        self._indices: dict[int, tuple[Value, Value]] = {}

    @staticmethod
    def can_move(x: Value, grid: TokenGrid) -> bool:
        extents = Extents.of(x.shape, grid)
        is_in_runs = extents and extents.outer == 1 < extents.inner and not extents.tokens_first
        return bool(is_in_runs and x.type.is_float)  # no gradient crosses a Split of codes

    def split(self, x: Value, shape: Shape, grid: TokenGrid) -> list[Value]:
        """Each group's part of a packed tensor. A cell of padding gets some token's numbers."""
        extents = Extents.of(shape, grid)
        assert extents is not None
        slots, sources = self._slots(extents.middle)
        runs = pick(as_runs(x, extents), op.Min(sources, op.Size(slots) - 1), slots, has_gaps=False)
        lengths = op.Concat(*self._cells, axis=0) * extents.middle
        pieces = op.Split.many(len(self.parts), runs, lengths, axis=0)
        return [shaped(piece, grid, shape, part) for piece, part in zip(pieces, self.parts)]

    def joined(self, pieces: Sequence[Value], shape: Shape, grid: TokenGrid) -> Value:
        """The packed tensor of which these are the groups' parts."""
        extents = Extents.of(shape, grid)
        assert extents is not None
        runs = op.Concat(*(as_runs(piece, extents) for piece in pieces), axis=0)
        picked = pick(runs, *self._slots(extents.middle), has_gaps=True)
        return shaped(picked, grid, shape, self._packed)

    def _slots(self, heads: int) -> tuple[Value, Value]:
        """Where each run of a packed tensor lies among those of the groups; and the reverse.

        The reverse has the number after the last at the padding.
        """
        if heads not in self._indices:
            within = (self._row * heads + np.arange(heads)) * self._length + self._position
            slots = reshape(self._offset * heads + within, -1)
            gaps = op.Expand(op.Size(slots), sum(self._cells[1:], self._cells[0]) * heads)
            self._indices[heads] = slots, op.ScatterElements(gaps, slots, arange(op.Size(slots)))
        return self._indices[heads]


def _cuts(lengths: Value) -> tuple[Value, Value]:
    """Choose where to cut falling lengths in three, so that the fewest scores are computed.

    Every pair of places is tried, so a large batch is only cut at `_PLACES` evenly spaced ones.
    """
    count = op.Shape(lengths)
    tried = op.Min(count, _PLACES)
    places = arange(tried) * count / tried
    area, second = (cast(x, np.float32) for x in (op.Gather(lengths * lengths, places), places))
    first = op.Unsqueeze(second, [1])
    scores = first * op.Gather(area, 0) + (second - first) * op.Unsqueeze(area, [1])
    scores += (cast(count, np.float32) - second) * area
    best = op.ArgMin(reshape(op.Where((first > 0) & (first < second), scores, np.inf), -1))
    return op.Gather(places, best / tried), op.Gather(places, op.Mod(best, tried))
