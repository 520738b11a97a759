"""Self-attention on each group of rows, whose scores are far fewer than the whole batch's."""

from __future__ import annotations

from collections.abc import Callable, Iterable

from onnxcustom.analysis.tokens.grids import TokenGrid, operand_grids
from onnxcustom.graph import op
from onnxcustom.graph.builder import Node, Value, apply
from onnxcustom.graph.tensors import assume, reshape, vector
from onnxcustom.graph.traits import PRIMITIVES, RESHAPES
from onnxcustom.graph.types import quotient
from onnxcustom.passes.packing.groups import Group, Groups
from onnxcustom.passes.packing.layouts import shaped


class _Unfit(Exception):
    """The attention has a form that is not understood. It then runs on the whole batch."""


class GroupedAttention:
    """Rebuilds attentions from their result backwards. The layers share the parts of their masks.

    `whole` gives a value for the whole batch, and `packed` as a list of the groups' tokens.
    """

    def __init__(
        self,
        groups: Groups,
        whole: Callable[[Value], Value],
        packed: Callable[[Value, TokenGrid], Value],
    ) -> None:
        self._groups, self._whole, self._packed = groups, whole, packed
        self._over_keys: set[Node] = set()
        self._scores: dict[tuple[Value, TokenGrid], list[Value]] = {}

    def __call__(
        self, product: Node, over_keys: Iterable[Node], queries: TokenGrid
    ) -> Value | None:
        """The packed product of the weights and the values, if all that leads to it is understood.

        The groups must hold each query that matters, and each key that sways `over_keys`.
        """
        (weights, values), y = product.inputs, product.output
        is_self = queries.token.axis == y.rank - 2 and weights.shape[-1] == queries.token.size
        if not is_self or queries.row[::2] != (0, 1) or not Groups.can_move(y, queries):
            return None
        self._over_keys.update(over_keys)
        try:
            left = self._by_pair(weights, queries)
            right = self._by_token(values, _keys(values, queries, values.rank - 2))
        except _Unfit:
            return None
        return self._groups.joined(list(map(op.MatMul, left, right)), y.shape, queries)

    def _by_token(self, x: Value, grid: TokenGrid) -> list[Value]:
        """The parts of the queries, keys or values."""
        if Groups.can_move(x, grid):
            return self._groups.split(self._packed(x, grid), x.shape, grid)
        if (node := x.node) is None or len(node.outputs) > 1 or node.kind == "Expand":
            raise _Unfit
        grids = operand_grids(node, 0, grid) or {}
        if list(grids) != [0] or not isinstance(own := grids[0], TokenGrid):
            raise _Unfit
        parts = self._by_token(node.input, own)
        if node.kind in RESHAPES:
            return [shaped(y, grid, x.shape, group) for y, group in zip(parts, self._groups.parts)]
        others = [None if v is None else self._whole(v) for v in node.operands[1:]]
        return [apply(node.operator, [part, *others], node.attributes)[0] for part in parts]

    def _by_pair(self, x: Value, queries: TokenGrid) -> list[Value]:
        """The parts of a tensor over queries, whose last axis has the keys or a size of 1."""
        if (x, queries) not in self._scores:
            self._scores[x, queries] = self._computed(x, queries) or self._cut(x, x, queries)
        return self._scores[x, queries]

    def _computed(self, x: Value, queries: TokenGrid) -> list[Value] | None:
        node, rest = x.node, queries.resized(x.shape, 1, 1)[:-1]
        if not all(isinstance(dim, int) for dim in rest):
            raise _Unfit
        if node is None or any(v.type.shape is None for v in node.inputs):
            return None
        if node.kind in RESHAPES:
            own = queries.reshaped(x, node.input)
            if own is None or own.row.axis or node.input.shape[-1] != x.shape[-1]:
                return None
            pieces = zip(self._by_pair(node.input, own), self._groups.parts)
            return [
                shaped(y, queries, x.shape, group, keys=x.shape[-1] != 1) for y, group in pieces
            ]
        if node.kind == "MatMul":
            a, b = node.inputs
            if not a.rank == b.rank == x.rank or not a.shape[0] == b.shape[0] == x.shape[0]:
                return None
            keys = self._by_token(b, _keys(b, queries, b.rank - 1))
            return list(map(op.MatMul, self._by_token(a, queries), keys))
        if node in self._over_keys:
            parts = self._by_pair(node.input, queries)
            return [
                apply(node.operator, [y, *node.operands[1:]], node.attributes)[0] for y in parts
            ]
        if node.kind in PRIMITIVES or node.kind == "IsNaN":
            pairs = x.shape, (*x.shape[:-1], 1)
            operands = [
                self._by_pair(v, queries) if v.shape in pairs else self._cut(v, x, queries)
                for v in node.inputs
            ]
            return [apply(node.operator, each, node.attributes)[0] for each in zip(*operands)]
        return None

    def _cut(self, x: Value, scores: Value, queries: TokenGrid) -> list[Value]:
        """The parts of what is computed for the whole batch, and broadcasts to `scores`."""
        dims = [*[1] * (scores.rank - x.rank), *x.shape]
        axes = [axis for axis in (queries.token.axis, len(dims) - 1) if dims[axis] != 1]
        if any(scores.shape[axis] != queries.token.size for axis in axes):
            raise _Unfit
        heads = 1 if dims[0] == 1 else quotient(dims[0], queries.row.size)
        if not isinstance(heads, int) or dims[0] not in (1, scores.shape[0]):
            raise _Unfit

        def part(group: Group) -> Value:
            y, shape = self._whole(x), list(dims)
            if axes:
                ends = vector(*[group.sizes[1]] * len(axes))
                y = op.Slice(y, [0] * len(axes), ends, [axis - len(dims) for axis in axes])
            if dims[0] != 1:
                rows = op.Unsqueeze(group.rows, [1]) * heads + list(range(heads))
                y, shape[0] = op.Gather(y, reshape(rows, -1)), group.dims[0] * heads
            for axis in axes:
                if dims[axis] != queries.token.size:  # it may be 1 when the graph runs
                    return y
                shape[axis] = group.dims[1]
            return assume(y, tuple(shape[len(dims) - x.rank :]))

        return [part(group) for group in self._groups.parts]


def _keys(x: Value, queries: TokenGrid, axis: int) -> TokenGrid:
    """The grid of the keys or values, whose tokens are all of an axis."""
    if x.shape[axis] != queries.token.size or quotient(x.shape[0], queries.row.size) is None:
        raise _Unfit
    return TokenGrid(queries.row, queries.token._replace(axis=axis, outer=1))
