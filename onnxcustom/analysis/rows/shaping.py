"""The rules of operators that read sizes, one of which may be the number of rows."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxcustom.analysis.rows.facts import BATCH, FREE, Along, Fact, Facts, Positions, counts_rows
from onnxcustom.analysis.rows.sizes import elements, integers
from onnxcustom.graph.builder import Node, Value
from onnxcustom.graph.types import Dim, Shape, Symbol, product, quotient

NO_END = 10**9
"""A bound that no batch reaches. tf2onnx writes this one for "to the end"."""


def around(x: Value, along: Along) -> tuple[Dim, Dim]:
    """The products of the sizes before the rows and after them, in the order of the elements."""
    if x.type.shape is None:
        return Symbol.fresh() if along.axis else along.outer, Symbol.fresh()
    before, after = x.shape[: along.axis], x.shape[along.axis + 1 :]
    return product(before) * along.outer, along.inner * product(after)


def _refolded(x: Value, along: Along, shape: Shape, axis: int, each: Dim | None) -> Along | None:
    """Where the rows lie in `x` reshaped, if an axis takes them whole, with `each` for a row."""
    before, after = around(x, along)
    outer = quotient(before, product(shape[:axis]))
    inner = quotient(after, product(shape[axis + 1 :]))
    if each is not None and inner is None and outer is not None:
        inner = quotient(each, outer)
    elif each is not None and outer is None and inner is not None:
        outer = quotient(each, inner)
    return None if outer is None or inner is None else Along(axis, outer, inner)


def _reshape(node: Node, facts: Facts) -> Fact | None:
    x, along, target = node.input, facts.along(node.input), elements(node.inputs[1], facts)
    if along is None or target is None or None in target:
        return None
    dims = list(target)
    if not node["allowzero"] and dims[along.axis : along.axis + 1] == [0]:
        dims[along.axis] = along.size
    axes = [i for i, dim in enumerate(dims) if counts_rows(dim)]
    axes = axes or [i for i, dim in enumerate(dims) if dim == -1]
    if len(axes) != 1:
        return None
    each = None if dims[axes[0]] == -1 else quotient(dims[axes[0]] or 0, BATCH)
    return _refolded(x, along, node.output.shape, axes[0], each)


def _flatten(node: Node, facts: Facts) -> Fact | None:
    x, along = node.input, facts.along(node.input)
    if along is None:
        return None
    cut = node["axis"] + x.rank if node["axis"] < 0 else node["axis"]
    if along.axis >= cut:
        return Along(1, product(x.shape[cut : along.axis]) * along.outer, around(x, along)[1])
    rest = x.shape[along.axis + 1 : cut] if cut > 1 else ()
    return Along(0, around(x, along)[0], along.inner * product(rest))


def _filled(dims: Sequence[Dim | None]) -> Along | None:
    """The rows of a tensor of these sizes that is the same for each row."""
    counts = [(axis, dim) for axis, dim in enumerate(dims) if counts_rows(dim)]
    if len(counts) != 1 or counts[0][1] is None:
        return None
    each = quotient(counts[0][1], BATCH)
    return None if each is None or counts_rows(each) else Along(counts[0][0], 1, each)


def _constant_of_shape(node: Node, facts: Facts) -> Fact | None:
    return _filled(elements(node.input, facts) or ())


def _expand(node: Node, facts: Facts) -> Fact | None:
    x, target = node.input, elements(node.inputs[1], facts)
    if target is None:
        return None
    rank = max(x.rank, len(target))
    dims, own = [*[1] * (rank - len(target)), *target], [*[1] * (rank - x.rank), *x.shape]
    if facts[x] is FREE:
        filled = _filled(dims)
        return filled if filled and own[filled.axis] == 1 else None
    if (along := facts.along(x)) is None:
        return None
    axis = along.axis + rank - x.rank
    fits = dims.pop(axis) in (1, along.size) and not any(map(counts_rows, dims))
    return along.on(axis) if fits else None


def _tile(node: Node, facts: Facts) -> Fact | None:
    x, repeats = node.input, elements(node.inputs[1], facts)
    if repeats is None:
        return None
    if facts[x] is FREE:
        filled = _filled(repeats)
        return filled and Along(filled.axis, 1, filled.inner * x.shape[filled.axis])
    if (along := facts.along(x)) is None or any(map(counts_rows, repeats)):
        return None
    return Along(along.axis, along.outer * (repeats[along.axis] or 0), along.inner)


def sliced_axes(node: Node, facts: Facts) -> list[int] | None:
    """The axis that each of a Slice's bounds is for."""
    starts = elements(node.inputs[1], facts)
    if starts is None:
        return None
    axes = range(len(starts)) if node.optional(3) is None else integers(node.optional(3), facts)
    return None if axes is None else [a + node.input.rank if a < 0 else a for a in axes]


def _slice(node: Node, facts: Facts) -> Fact | None:
    along, axes = facts.along(node.input), sliced_axes(node, facts)
    if along is None or axes is None:
        return None
    starts, ends = (elements(bound, facts) for bound in node.inputs[1:3])
    steps = [1] * len(axes) if node.optional(4) is None else elements(node.optional(4), facts)
    if starts is None or ends is None or steps is None:
        return None
    for axis, start, end, step in zip(axes, starts, ends, steps):
        takes_all = end == along.size or (isinstance(end, int) and end >= NO_END)
        if axis == along.axis and not (takes_all and (start, step) == (0, 1)):
            return None
        if axis != along.axis and any(map(counts_rows, (start, end, step))):
            return None
    return along


def resized_axes(node: Node) -> list[int]:
    return [axis % node.input.rank for axis in node["axes"] or range(node.input.rank)]


def _resize(node: Node, facts: Facts) -> Fact | None:
    along, sizes = facts[node.input], node.optional(3)
    found = elements(node.optional(2) if sizes is None else sizes, facts)
    if not isinstance(along, Along) or not found or facts[node.optional(1)] is not FREE:
        return None
    wanted = dict(zip(resized_axes(node), found))
    if along.axis in wanted:
        is_plain = node["keep_aspect_ratio_policy"] == "stretch"
        is_plain &= node["coordinate_transformation_mode"] != "tf_crop_and_resize"
        if not is_plain or wanted.pop(along.axis) != (1 if sizes is None else along.size):
            return None
    return None if any(map(counts_rows, wanted.values())) else along


def _affine_grid(node: Node, facts: Facts) -> Fact | None:
    along, dims = facts[node.input], elements(node.inputs[1], facts)
    if not isinstance(along, Along) or not dims or (along.axis, along.size) != (0, dims[0]):
        return None
    return None if any(map(counts_rows, dims[1:])) else along


def _range(node: Node, facts: Facts) -> Fact | None:
    bounds = [elements(x, facts) for x in node.inputs]
    is_whole = node.output.dtype.kind == "i"
    return Positions(Along()) if is_whole and bounds == [(0,), (BATCH,), (1,)] else None


RULES: dict[str, Callable[[Node, Facts], Fact | None]] = {
    "AffineGrid": _affine_grid,
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "Range": _range,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Tile": _tile,
}
