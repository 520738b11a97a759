"""The operands that a node reads only in part, because of a mask or of a selection."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onnxcustom.analysis.rows.facts import BATCH, Facts, counts_rows
from onnxcustom.analysis.rows.shaping import sliced_axes
from onnxcustom.analysis.sizes import InputSizes
from onnxcustom.analysis.tokens.grids import Factor, TokenGrid
from onnxcustom.graph import op
from onnxcustom.graph.builder import Node, Value, apply, constant, nodes_of
from onnxcustom.graph.rewriting import consumers
from onnxcustom.graph.tensors import arange, assume, cast, reshape, transpose, unwrapped, vector
from onnxcustom.graph.traits import CARRIERS, PRODUCTS, RESHAPES, SCALINGS
from onnxcustom.graph.types import product, quotient

MASKED = -9_000.0
"""A bias this far below its row's largest hides a key. Exporters add -10,000 or less, and a
softmax is exactly 0 from -750 on, which leaves the scores themselves a range of over 8,000."""


class Mask(NamedTuple):
    """Booleans that broadcast to (rows, tokens), and are true at the tokens that are read."""

    values: Value
    of_keys: bool = False
    """Whether attention reads them, as opposed to a pooling or a loss."""


Reading = tuple[TokenGrid, Mask]


class Attention(NamedTuple):
    """A Softmax that gives no weight to the keys outside a mask."""

    over_keys: tuple[Node, ...]
    """The Softmax, and any other node that runs over the keys and that hidden ones do not sway."""
    keys: Mask


class Masks:
    """Finds them. A mask is made of *plain* values: the data and cheap functions of it."""

    def __init__(self, outputs: Sequence[Value], weights: Iterable[Value], sizes: InputSizes):
        nodes, self._sizes = nodes_of(outputs), sizes
        self._computed = set(weights)
        for node in nodes:
            if node.kind in PRODUCTS or node.bodies or not self._computed.isdisjoint(node.inputs):
                self._computed.update(node.outputs)
        self._readers, self._outputs = consumers(outputs), set(outputs)
        self._keys: dict[tuple[object, ...], Mask] = {}
        self.readings: dict[tuple[Node, int], Reading] = {}
        """By node and the position of its operand."""
        self.attentions: dict[Node, Attention] = {}
        """By the product of the weights and the values."""
        for node in nodes:
            if self.is_plain(node.output):
                continue
            if all(x.type.shape is not None for x in (*node.inputs, node.output)):
                self.readings.update(self._read_by(node))

    def is_plain(self, x: Value) -> bool:
        return x not in self._computed

    def _read_by(self, node: Node) -> Iterator[tuple[tuple[Node, int], Reading]]:
        found: dict[int, Reading | None] = {}
        match node.kind:
            case "Softmax":
                yield from self._attention(node)
            case "Attention":
                found = dict.fromkeys((1, 2), self._fused_attention(node))
            case "Mul":
                found = {i: self._where(node.inputs[1 - i], node.inputs[i]) for i in (0, 1)}
            case "Where":
                condition, x, y = node.inputs
                found = {1: self._where(condition, x), 2: self._where(condition, y, negated=True)}
            case "Compress" | "Gather" | "GatherND" | "Slice":
                found = {0: self._selected(node)}
        yield from (((node, i), reading) for i, reading in found.items() if reading is not None)

    def _where(self, mask: Value, x: Value, *, negated: bool = False) -> Reading | None:
        """`x` is read where a mask over its rows and one other axis is not zero."""
        while expansion := unwrapped(mask).made_by("Expand"):
            mask = expansion.input
        if not self.is_plain(mask) or self.is_plain(x) or mask.type.shape is None:
            return None
        axes = [axis - mask.rank + x.rank for axis, dim in enumerate(mask.shape) if dim != 1]
        if len(axes) != 2 or axes[0] < 0 or (grid := self._grid(x, *axes)) is None:
            return None
        if any(x.shape[axis] != mask.shape[axis - x.rank] for axis in axes):
            return None
        values = cast(op.Squeeze(mask, ones) if (ones := _unit_axes(mask)) else mask, bool)
        values = values if grid.row.axis == axes[0] else op.Transpose(values)
        return grid, Mask(~values if negated else values)

    def _grid(self, x: Value, *axes: int) -> TokenGrid | None:
        """The grid on two axes, in either order, if one has the rows."""
        row, token = axes if counts_rows(x.shape[axes[0]]) else axes[::-1]
        grid = TokenGrid.on(x, row, token)
        fits = counts_rows(grid.row.size) and not counts_rows(grid.token.size)
        return grid if fits and grid.token.size != 1 and self._sizes.knows(*grid.sizes) else None

    def _selected(self, node: Node) -> Reading | None:
        """The tokens that a node selects are found by applying it to their numbers."""
        x, axes = node.input, _indexed_axes(node)
        if not axes or max(axes) > 1 or not all(map(self.is_plain, node.inputs[1:])):
            return None
        flattened = unwrapped(x).made_by(*RESHAPES) if axes == [0] else None
        source = x if flattened is None else flattened.input
        if len(source.type.shape or ()) < 3 or (grid := self._grid(source, 0, 1)) is None:
            return None
        leading = x.shape[: 2 if flattened is None else 1]
        if product(leading) != product(grid.sizes) or (own := grid.reshaped(source, x)) is None:
            return None
        first, second = (self._sizes[dim] for dim in source.shape[:2])
        numbers = arange(first * second)
        shape = [self._sizes[dim] for dim in leading] + [1] * (x.rank - len(leading))
        operands = [reshape(numbers, *shape), *node.operands[1:]]
        picked = reshape(apply(node.operator, operands, node.attributes)[0], -1)
        hits = op.ScatterElements(numbers * 0, picked, picked * 0 + 1)
        values = cast(op.Reshape(hits, vector(first, second)), bool)
        return own, Mask(transpose(values, [grid.row.axis, grid.token.axis]))

    def _attention(self, softmax: Node) -> Iterator[tuple[tuple[Node, int], Reading]]:
        """A key that is masked for every query is read neither by the scores nor as a value."""
        logits = softmax.input
        if logits.rank < 3 or softmax["axis"] not in (-1, logits.rank - 1):
            return
        scores: list[tuple[Node, int]] = []
        over_keys: tuple[Node, ...] = (softmax,)
        if (guard := logits.made_by("Where")) and (largest := self._largest(guard)):
            over_keys += (largest,)
            bias = self._bias_in(guard.inputs[2], scores)
        else:
            bias = self._bias(softmax, 0, scores)
        rows = logits.shape[0] if logits.rank > 3 else BATCH  # or else the heads are folded in
        grid = TokenGrid(Factor(0, rows), Factor(logits.rank - 1, logits.shape[-1]))
        if bias is None or (keys := self._visible(bias, grid, logits)) is None:
            return
        for node, position in scores:
            if node.inputs[position].shape == logits.shape:
                yield (node, position), (grid, keys)
        pending = [(softmax.output, grid)]
        while pending:  # through the nodes that keep a weight of zero at zero
            weights, grid = pending.pop()
            for node in self._readers.get(weights, ()):
                if node.kind == "MatMul":
                    values = node.inputs[1]
                    fits = grid.token.axis == weights.rank - 1 and grid.row.axis == 0
                    if fits and values is not weights and _line_up(weights, values):
                        self.attentions[node] = Attention(over_keys, keys)
                        yield (node, 1), (grid.moved(0, values.rank - 2), keys)
                elif _keeps_zeros(node, weights) and (to := grid.reshaped(weights, node.output)):
                    pending.append((node.output, to))

    def _largest(self, guard: Node) -> Node | None:
        """The ReduceMax of ``Where(max(z) == -inf, 0, z)``, the guard of a query with no key."""
        condition, _, z = guard.inputs
        test = condition.made_by("Equal")
        largest = test.input.made_by("ReduceMax") if test else None
        if test is None or largest is None or not np.all(test.inputs[1].const == -np.inf):
            return None
        axes = largest.optional(1)
        is_last = axes is not None and np.array_equal(axes.const, [-1]) and largest["keepdims"]  # type: ignore[arg-type]
        is_private = {*self._readers[z]} == {guard, largest} and self._is_private(guard.output)
        is_sum = z.shape == guard.output.shape and z not in self._outputs
        return largest if is_last and is_private and is_sum and largest.input is z else None

    def _is_private(self, x: Value) -> bool:
        return len(self._readers[x]) == 1 and x not in self._outputs

    def _bias(self, reader: Node, position: int, scores: list[tuple[Node, int]]) -> Value | None:
        """The plain part of what a node reads, if the rest is scores; those are listed."""
        x = reader.inputs[position]
        if self.is_plain(x):
            return x
        if self._is_score(x):
            scores.append((reader, position))
            return constant(0, x.dtype)
        return self._bias_in(x, scores) if self._is_private(x) else None

    def _bias_in(self, x: Value, scores: list[tuple[Node, int]]) -> Value | None:
        if x.node is None:
            return None
        match x.node.kind:
            case "Cast" | "Identity":
                bias = self._bias(x.node, 0, scores)
                return None if bias is None else cast(bias, x.dtype)
            case "Add":
                a, b = (self._bias(x.node, i, scores) for i in (0, 1))
                return None if a is None or b is None else a + b
            case "Where" if self.is_plain(x.node.input):
                a, b = (self._bias(x.node, i, scores) for i in (1, 2))
                return None if a is None or b is None else op.Where(x.node.input, a, b)
        return None

    def _is_score(self, x: Value) -> bool:
        """Whether it is a product, perhaps scaled, or is learned: no second mask hides in it."""
        node = x.node
        if x.type.shape is None or node is None:
            return x.type.shape is not None
        if node.kind in ("Einsum", "Gather", "MatMul", "Tanh"):
            return True
        tensors = [v for v in node.inputs if v.type.is_float and v.type.shape not in ((), (1,))]
        is_move = node.kind in CARRIERS | SCALINGS
        return is_move and tensors == [node.input] and self._is_score(node.input)

    def _fused_attention(self, node: Node) -> Reading | None:
        keys, bias = node.inputs[1], node.optional(3)
        if bias is None or not self.is_plain(bias) or bias.rank != 4 or len(node.inputs) > 4:
            return None
        if node["is_causal"] or any(y in self._readers for y in node.outputs[1:]):
            return None
        if bias.shape[-1] != keys.shape[-2] or not self._outputs.isdisjoint(node.outputs[1:]):
            return None
        if bias.dtype == bool:
            bias = op.Where(bias, constant(0, keys.dtype), -np.inf)
        grid = TokenGrid.on(keys, 0, keys.rank - 2)
        mask = self._visible(bias, grid, keys)
        return None if mask is None or node.inputs[2].rank != keys.rank else (grid, mask)

    def _visible(self, bias: Value, grid: TokenGrid, like: Value) -> Mask | None:
        """The keys that any query of any head can see."""
        folded = quotient(like.shape[0], grid.row.size)
        if bias.rank < like.rank or bias.shape[0] != like.shape[0] or folded is None:
            return None
        if not self._sizes.knows(*grid.sizes) or grid.token.size == 1:
            return None
        if (key := (_expression(bias), grid.sizes)) not in self._keys:
            lowest = op.ReduceMax(bias, [-1]) + MASKED
            seen = op.ReduceMax(cast(~(bias < lowest), np.float32), list(range(1, bias.rank - 1)))
            by_head = reshape(seen, self._sizes[grid.row.size], -1, op.Shape(seen, start=-1))
            values = cast(op.ReduceMax(by_head, [1], keepdims=0), bool)
            self._keys[key] = Mask(assume(values, (grid.row.size, bias.shape[-1])), of_keys=True)
        return self._keys[key]


def _expression(x: Value) -> object:
    """Equal for the biases that `Masks._bias` builds from the same plain values."""
    if node := x.made_by("Add", "Cast", "Where"):
        return node.kind, x.dtype, *map(_expression, node.inputs)
    return x.const.item() if x.const is not None and x.shape == () else x


def _unit_axes(x: Value) -> list[int]:
    return [axis for axis, dim in enumerate(x.shape) if dim == 1]


def _line_up(weights: Value, values: Value) -> bool:
    """Whether the factors of a product are known to have the same rows and keys."""
    a, b = weights.shape, values.type.shape or ()
    return len(a) == len(b) and (a[0], a[-1]) == (b[0], b[-2])


def _keeps_zeros(node: Node, x: Value) -> bool:
    if node.kind in RESHAPES:
        return node.input is x
    if node.output.type.shape != x.shape:
        return False
    if node.kind == "Where":
        others = [v for v in node.inputs[1:] if v is not x]
        return len(others) == 1 and others[0].const is not None and not others[0].const.any()
    return node.kind in ("Cast", "Mul")


def _indexed_axes(node: Node) -> list[int] | None:
    if node.kind == "Slice":
        return sliced_axes(node, Facts())
    if node.kind == "GatherND":
        depth = node.inputs[1].shape[-1]
        return list(range(node["batch_dims"] + depth)) if isinstance(depth, int) else None
    return None if node["axis"] is None else [node["axis"] % node.input.rank]
