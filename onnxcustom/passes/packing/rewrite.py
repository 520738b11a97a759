"""Running the layers that treat each token alone on the needed tokens, packed into one list."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import NamedTuple

from onnxcustom.analysis.rows.facts import BATCH
from onnxcustom.analysis.sizes import InputSizes
from onnxcustom.analysis.tokens.grids import Spread, TokenGrid, operand_grids
from onnxcustom.analysis.tokens.masks import Attention, Mask, Masks
from onnxcustom.analysis.tokens.needs import Need, needs
from onnxcustom.graph import Function, op
from onnxcustom.graph.builder import Node, Value, apply, nodes_of, values_of
from onnxcustom.graph.custom_gradient import strip_custom_gradients
from onnxcustom.graph.rewriting import consumers, dependents, rebuild, rewrite
from onnxcustom.graph.tensors import assume, vector
from onnxcustom.graph.traits import BROADCASTING, PRODUCTS, RESHAPES
from onnxcustom.graph.types import Dim
from onnxcustom.passes.packing.attention import GroupedAttention
from onnxcustom.passes.packing.groups import MIN_ROWS, Groups
from onnxcustom.passes.packing.layouts import Extents, Layout, PackedLayout, moved, shaped
from onnxcustom.passes.simplify import simplify


class _Plan(NamedTuple):
    """How a node is run on some tokens alone."""

    grid: TokenGrid
    """That of its outputs."""
    masks: frozenset[Mask]
    operands: dict[int, TokenGrid | Spread]


def for_training(function: Function, batch_size: int) -> Function:
    """The same results and gradients, with no work on padding or on what else nothing reads.

    A frozen part that could be cached by row is left as it is.
    """
    return _packed(function, spare_trunk=True, grouped=batch_size >= MIN_ROWS)


def for_inference(function: Function) -> Function:
    """The same results, likewise. Texts come sorted by length, so attention needs no groups.

    A statically quantized model stays as it is. The runtime picks its integer kernels by the nodes
    round each layer, and only the kernels of the export round as the export does.
    """
    if any(node.kind == "QuantizeLinear" for node in nodes_of(function.outputs.values())):
        return function
    result = _packed(function, spare_trunk=False, grouped=False)
    return result if result is function else result.rewritten(strip_custom_gradients)


def _packed(function: Function, *, spare_trunk: bool, grouped: bool) -> Function:
    if not any(_is_on_tokens(node) for node in nodes_of(function.outputs.values())):
        return function
    inputs = function.inputs.values()
    sizes = InputSizes(inputs)
    weights = [x for x in inputs if x.type.is_float and BATCH not in (x.type.shape or ())]
    outputs = simplify(rewrite(function.outputs.values(), sizes.measure))
    masks = Masks(outputs, weights, sizes)
    spared = _trunk(outputs, weights, masks) if spare_trunk else set()
    nodes = [node for node in nodes_of(outputs) if spared.isdisjoint(node.outputs)]
    found = needs(outputs, masks)
    if not (plans := _chosen(_possible(nodes, found), outputs)):
        return function
    results = _Packing(plans, sizes, masks.attentions if grouped else {}, found)(outputs)
    return Function(function.inputs, dict(zip(function.outputs, results)))


def _is_on_tokens(node: Node) -> bool:
    is_matrix_product = node.kind in PRODUCTS and "Conv" not in node.op_type
    return is_matrix_product and len(node.input.type.shape or ()) > 2


def _trunk(outputs: Sequence[Value], weights: Iterable[Value], masks: Masks) -> set[Value]:
    """The frozen values that are columns of a fixed size, and all that leads to them."""
    trained = dependents(outputs, weights)
    columns = [
        x
        for x in values_of(outputs)
        if x not in trained and not masks.is_plain(x) and (x.type.shape or ())[:1] == (BATCH,)
        if all(isinstance(dim, int) for dim in x.shape[1:])
    ]
    return set(values_of(columns))


def _possible(nodes: Iterable[Node], found: dict[Value, Need]) -> dict[Node, _Plan]:
    plans: dict[Node, _Plan] = {}
    for node in nodes:
        wanted = [found[y] for y in node.outputs if y in found]
        for grid in wanted[0] if wanted else ():
            if all(grid in need for need in wanted) and (operands := _operands(node, grid)):
                plans[node] = _Plan(grid, frozenset().union(*(n[grid] for n in wanted)), operands)
    # All that attention reads share one list, so that nothing is moved from layer to layer.
    shared: dict[tuple[Dim, Dim], frozenset[Mask]] = {}
    for plan in plans.values():
        shared[plan.grid.sizes] = shared.get(plan.grid.sizes, plan.masks) | plan.masks
    return {
        node: plan._replace(masks=shared[plan.grid.sizes]) if _has_keys(plan) else plan
        for node, plan in plans.items()
    }


def _has_keys(plan: _Plan) -> bool:
    return any(mask.of_keys for mask in plan.masks)


def _operands(node: Node, grid: TokenGrid) -> dict[int, TokenGrid | Spread] | None:
    """The grids of the operands, if the node can be run on a list of tokens."""
    found, *others = (operand_grids(node, i, grid) for i in range(len(node.outputs)))
    if not found or any(other != found for other in others) or node.kind == "Expand":
        return None
    if Spread() in found.values() and node.kind not in BROADCASTING:
        return None
    grids = [(node.operands[i], own) for i, own in found.items() if isinstance(own, TokenGrid)]
    for x, own in [*grids, *((y, grid) for y in node.outputs)]:
        if x is None or x.type.shape is None or x.type.dtype in (None, object):
            return None
        extents = Extents.of(x.shape, own)
        if extents is None or (extents.inner == 1 < extents.outer * extents.middle):
            return None  # moving such a tensor would gather one element at a time
    return found


def _chosen(possible: dict[Node, _Plan], outputs: Sequence[Value]) -> dict[Node, _Plan]:
    """The products, what follows from them, and what only they read."""
    chosen: set[Node | None] = set()
    for node, plan in possible.items():
        if node.kind in PRODUCTS or any(node.operands[i].node in chosen for i in plan.operands):  # type: ignore[union-attr]
            chosen.add(node)
    readers = consumers(outputs)
    for node in reversed(possible):
        if chosen.issuperset(reader for y in node.outputs for reader in readers.get(y, ())):
            chosen.add(node)
    return {node: plan for node, plan in possible.items() if node in chosen}


class _Packing:
    """Rebuilds a graph by the plans, and moves each value into the layout that its reader has."""

    def __init__(
        self,
        plans: dict[Node, _Plan],
        sizes: InputSizes,
        attentions: dict[Node, Attention],
        found: dict[Value, Need],
    ) -> None:
        self._plans, self._sizes, self._attentions, self._needs = plans, sizes, attentions, found
        self._shared = {plan.grid.sizes: plan for plan in plans.values() if _has_keys(plan)}
        self._groups: dict[Layout, GroupedAttention] = {}
        self._layouts: dict[object, Layout] = {}
        self._whole: dict[Value, Value] = {}
        self._held: dict[Value, tuple[TokenGrid, Layout, Value]] = {}
        self._moved: dict[tuple[Value, TokenGrid, Layout], Value] = {}

    def __call__(self, outputs: Sequence[Value]) -> list[Value]:
        for node in nodes_of(outputs):
            if plan := self._plans.get(node):
                layout = self._layout(plan.grid, plan.masks)
                for y, result in zip(node.outputs, self._on_tokens(node, plan, layout)):
                    self._held[y] = plan.grid, layout, result
            elif node in self._attentions and (held := self._in_groups(node)):
                self._held[node.output] = held
            else:
                inputs = {x: self._unpacked(x) for x in node.inputs}
                self._whole.update(zip(node.outputs, rebuild(node, inputs)))
        return [self._unpacked(y) for y in outputs]

    def _in_groups(self, product: Node) -> tuple[TokenGrid, Layout, Value] | None:
        """The result of a self-attention, if it can be computed on rows of like length."""
        over_keys, keys = self._attentions[product]
        for grid, queries in self._needs.get(product.output, {}).items():
            plan = self._shared.get(grid.sizes)
            if plan is None or not plan.masks >= {keys, *queries}:
                continue
            layout = self._layout(grid, plan.masks)
            if layout not in self._groups:
                groups = Groups(self._layout(grid), layout)
                in_list = partial(self._in, layout)
                self._groups[layout] = GroupedAttention(groups, self._unpacked, in_list)
            if (result := self._groups[layout](product, over_keys, grid)) is not None:
                return grid, layout, result
        return None

    def _layout(self, grid: TokenGrid, masks: frozenset[Mask] = frozenset()) -> Layout:
        if (key := (grid.sizes, masks)) not in self._layouts:
            values = sorted((mask.values for mask in masks), key=lambda value: value.born)
            self._layouts[key] = (
                PackedLayout(self._layout(grid), values)
                if masks
                else Layout(grid.sizes, self._sizes)
            )
        return self._layouts[key]

    def _unpacked(self, x: Value) -> Value:
        if x in self._held:
            grid = self._held[x][0]
            return self._in(self._layout(grid), x, grid)
        return self._whole.get(x, x)

    def _in(self, layout: Layout, x: Value, grid: TokenGrid) -> Value:
        if (x, grid, layout) not in self._moved:
            own, old, held = self._held.get(x, (None, layout, x))
            if own != grid:
                old, held = self._layout(grid), self._unpacked(x)
            result = held if old is layout else moved(held, x.shape, grid, old, layout)
            self._moved[x, grid, layout] = result
        return self._moved[x, grid, layout]

    def _on_tokens(self, node: Node, plan: _Plan, layout: Layout) -> Sequence[Value]:
        y, grid = node.output, plan.grid

        def operand(position: int, x: Value) -> Value:
            own = plan.operands.get(position)
            if isinstance(own, TokenGrid):
                return self._in(layout, x, own)
            return self._unpacked(x) if own is None else self._spread(x, y, grid, layout)

        if node.kind in RESHAPES:
            return [shaped(operand(0, node.input), grid, y.shape, layout)]
        operands = [None if x is None else operand(i, x) for i, x in enumerate(node.operands)]
        types = [y.type.with_shape(grid.resized(y.shape, *layout.dims)) for y in node.outputs]
        if node.kind == "Transpose" and _keeps_memory(node, types[0].shape or ()):
            return [shaped(operand(0, node.input), grid, y.shape, layout)]
        return apply(node.operator, operands, node.attributes, types, node.name)

    def _spread(self, x: Value, y: Value, grid: TokenGrid, layout: Layout) -> Value:
        """An operand that is broadcast to `y`, such as position embeddings, for each token."""
        axes = {factor.axis for factor in grid}
        dims = [*[1] * (y.rank - x.rank), *x.shape]
        shape = tuple(y.shape[axis] if axis in axes else dim for axis, dim in enumerate(dims))
        shape = tuple(d if isinstance(d, int) else y.shape[axis] for axis, d in enumerate(shape))
        spread = op.Expand(self._unpacked(x), vector(*(self._sizes[dim] for dim in shape)))
        return moved(assume(spread, shape), shape, grid, self._layout(grid), layout)


def _keeps_memory(transpose: Node, shape: Sequence[Dim]) -> bool:
    """Whether it moves only axes of size 1."""
    perm = transpose["perm"] or range(len(shape))[::-1]
    order = [axis for axis, dim in zip(perm, shape) if dim != 1]
    return order == sorted(order)
