"""Indices on a GPU: checked on the host, and 32 bits wide on the device.

WebGPU has no 64-bit integers, so all arithmetic on them is the host's, where it is exact. That
suits sizes, counters and token numbers, but not what is as large as an activation.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from onnxcustom.graph import Node, Value, constant, op
from onnxcustom.graph.builder import apply, values_of
from onnxcustom.graph.rewriting import node_pass, rewrite
from onnxcustom.graph.tensors import arange, assume, cast, reshape, size, unwrapped
from onnxcustom.graph.traits import COMPARISONS, PERMUTATIONS, RANKINGS, SHAPE_READERS

_INDEXED = ("Gather", "GatherElements", "ScatterElements")
_CHOOSING = RANKINGS | {"MaxPool", "NonZero"}
_LIMIT = 2**31 - 2


def with_checked_indices(outputs: Iterable[Value]) -> list[Value]:
    """An index out of range is an error, as on a CPU. A GPU would read whatever lies there."""
    chosen: set[Value] = set()  # computed from positions that the graph itself found

    def check(node: Node) -> Sequence[Value] | None:
        results = None
        if node.kind.startswith(("Gather", "Scatter")):
            results = None if node.inputs[1] in chosen else _with_check(node)
        inherits = node.kind not in SHAPE_READERS and not chosen.isdisjoint(node.inputs)
        if node.kind in _CHOOSING or inherits:
            chosen.update(y for y in results or node.outputs if not y.type.is_float)
        return results

    return rewrite(outputs, check)


def _with_check(node: Node) -> Sequence[Value] | None:
    x, indices, *rest = node.inputs
    if x.type.dtype == np.int64 or x.type.content or indices.type.shape is None:
        return None
    if node.kind in _INDEXED:
        length = size(x, node["axis"])
        if isinstance(length, int) and (indices.const is not None or _are_bytes(indices, length)):
            return None
        checked = _checked(indices, length)
    elif indices.const is None and isinstance(depth := indices.shape[-1], int):
        first = node["batch_dims"] or 0
        columns = (op.Slice(indices, [i], [i + 1], [-1]) for i in range(depth))
        checked = op.Concat(
            *(_looked_up(column, size(x, first + i)) for i, column in enumerate(columns)), axis=-1
        )
    else:
        return None
    return node.rebuilt(x, checked, *rest)


def _are_bytes(indices: Value, length: int) -> bool:
    """Whether the indices are quantized codes, in a table that has a row for every byte."""
    widening = unwrapped(indices).made_by("Cast")
    return widening is not None and widening.input.type.dtype == np.uint8 and length >= 256


def _looked_up(indices: Value, length: int | Value) -> Value:
    """The indices, none negative. The host does this Gather, since its table is int64."""
    return op.Gather(arange(length), indices)


def _checked(indices: Value, length: int | Value) -> Value:
    if expansion := unwrapped(indices).made_by("Expand"):
        expanded = op.Expand(_checked(expansion.input, length), expansion.inputs[1])
        return assume(expanded, indices.shape)
    if isinstance(length, int) or not _is_table(indices):
        return cast(_looked_up(indices, length), np.int32)
    # A table, such as a convolution's windows, stays on the device. The host looks up only its
    # furthest index, and the table waits for that through its shape.
    flat = cast(reshape(indices, -1), np.int64)
    furthest = op.Max(op.ReduceMax(flat), -1 - op.ReduceMin(flat))
    shape = op.Shape(indices) + (_looked_up(furthest, length) - furthest)
    return assume(op.Reshape(cast(indices, np.int32), shape), indices.shape)


def _is_table(x: Value) -> bool:
    """Whether a tensor has elements, and the runtime computes them once, as it loads the model."""
    sources = (value for value in values_of([x]) if value.node is None)
    return 0 not in x.shape and all(value.const is not None for value in sources)


def _is_long(x: Value) -> bool:
    return x.type.dtype == np.int64 and x.type.content is None


def _before_widening(x: Value) -> Value | None:
    """The int32 or bool tensor that an int64 one was cast from."""
    inner = x.made_by("Cast") if _is_long(x) else None
    return inner.input if inner and inner.input.type.dtype in (np.int32, np.bool_) else None


def _short(x: Value) -> Value | None:
    """An int64 tensor as int32, if it is sure to fit."""
    if (source := _before_widening(x)) is not None:
        return cast(source, np.int32)
    if x.const is not None and x.dtype == np.int64 and np.abs(x.const).max(initial=0) <= _LIMIT:
        return constant(x.const, np.int32)
    return None


@node_pass()
def with_narrow_integers(node: Node) -> Value | None:
    """Put off each cast of int32 to int64 for as long as the numbers are sure to fit."""
    if node.kind in COMPARISONS:
        return _compared(node)
    sources = [_before_widening(x) for x in node.inputs]
    if all(source is None for source in sources):
        return None
    shorts = [_short(x) for x in node.inputs]
    is_masked = node.kind == "Mul" and any(x is not None and x.dtype == bool for x in sources)
    if node.kind == "Cast":
        return None if shorts[0] is None else cast(shorts[0], node.output.dtype)
    if node.kind in (*PERMUTATIONS, "Expand", "Gather", "Shape", "Tile") and sources[0] is not None:
        places = [0]
    elif node.kind in _INDEXED and sources[1] is not None:
        places = [1]
    elif is_masked or node.kind in ("Where", "Min", "Max", "Concat"):
        places = [i for i, x in enumerate(node.inputs) if x.type.dtype == np.int64]
    else:
        return None
    if any(shorts[i] is None for i in places):
        return None
    operands = [shorts[i] if i in places else x for i, x in enumerate(node.inputs)]
    known = node.output.type
    if node.kind != "Shape" and (node.kind not in _INDEXED or places == [0]):
        known = replace(known, dtype=np.dtype(np.int32))
    (y,) = apply(node.operator, operands, node.attributes, [known], node.name)
    return cast(y, node.output.dtype)


def _compared(node: Node) -> Value | None:
    """Labels against the numbers of all classes, say. The host then makes no one-hot matrix."""
    if not any(map(_is_long, node.inputs)):
        return None
    shorts = [_short(x) for x in node.inputs]
    for i, (x, other) in enumerate(zip(node.inputs, node.inputs[::-1])):
        is_spread = x.type.shape != node.output.type.shape
        if (
            shorts[i] is None
            and other.const is not None
            and shorts[1 - i] is not None
            and is_spread
        ):
            shorts[i] = cast(op.Clip(x, -_LIMIT - 1, _LIMIT + 1), np.int32)
    if any(x is None for x in shorts):
        return None
    return apply(node.operator, shorts, name=node.name)[0]
