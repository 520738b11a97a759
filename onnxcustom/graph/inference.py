"""The types of a node's outputs, from those of its inputs.

``onnx`` checks the node and does most of the work. It loses the symbols in a computed shape,
so the operators that read one are finished here.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxcustom.graph import einsum
from onnxcustom.graph.folding import MAX_CONTENT, content_of, is_constant, window
from onnxcustom.graph.schemas import Operator
from onnxcustom.graph.standard import standard_types
from onnxcustom.graph.traits import ARITHMETIC, BROADCASTING, EXTREMA, FUNCTIONS
from onnxcustom.graph.types import (
    Dim,
    Shape,
    Symbol,
    Type,
    broadcast,
    product,
    quotient,
    symbols_in,
)

_READS_FLOAT_CONSTANTS = frozenset({"OneHot", "Range", "Resize"})
_OR_EQUAL = ("GreaterOrEqual", "LessOrEqual")
_NO_END = 2**31 - 1
_LIKE_THEIR_INPUT = frozenset({"GroupNormalization", "MeanVarianceNormalization"})
_MOST_KEPT = 4096
_kept: dict[Hashable, list[Type]] = {}


def infer(
    operator: Operator,
    inputs: Sequence[Type | None],
    constants: Sequence[np.ndarray | None],
    attributes: Mapping[str, Any],
    n_outputs: int,
) -> list[Type]:
    """Raises ``TypeError`` for a node that no runtime could execute.

    The layers of a model ask the same questions, so answers are kept: except those with a new
    symbol, since two unknown sizes must not be taken for equal.
    """
    settings = tuple([(k, tuple(v) if type(v) is list else v) for k, v in attributes.items()])
    is_plain = all(_is_plain(value) for _, value in settings)
    if not is_plain or operator.schema is None or operator.op_type in _READS_FLOAT_CONSTANTS:
        return _inferred(operator, inputs, constants, attributes, n_outputs)
    question = operator, tuple(inputs), settings, n_outputs
    if (answer := _kept.get(question)) is None:
        answer = _inferred(operator, inputs, constants, attributes, n_outputs)
        if _symbols(answer) <= _symbols(inputs):
            if len(_kept) >= _MOST_KEPT:
                _kept.clear()
            _kept[question] = answer
    return answer


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) is tuple else type(value) in (int, float, str)


def _symbols(types: Iterable[Type | None]) -> set[str]:
    dims = (d for t in types if t is not None for d in (*(t.shape or ()), *(t.content or ())))
    return symbols_in(dims)


def _inferred(
    operator: Operator,
    inputs: Sequence[Type | None],
    constants: Sequence[np.ndarray | None],
    attributes: Mapping[str, Any],
    n_outputs: int,
) -> list[Type]:
    present = [t for t in inputs if t is not None]
    if operator.schema is None or any(t.dtype is None and not t.container for t in present):
        return [Type()] * n_outputs
    op_type = operator.op_type
    if n_outputs == 1 and (evident := _evident(operator, inputs, attributes)):
        return [evident]
    if op_type in _READS_FLOAT_CONSTANTS:
        inputs = [
            t if c is None or c.size > MAX_CONTENT else Type(c.dtype, c.shape, tuple(c.flat))
            for t, c in zip(inputs, constants)
        ]
    if op_type == "STFT" and len(signal := present[0].shape or ()) == 2:
        # PyTorch writes a real signal without its last axis, which the runtime accepts.
        inputs = [present[0].with_shape([*signal, 1]), *inputs[1:]]
    # onnx 1.16 has no inference for these two, which are typed like any other comparison.
    operator = replace(operator, op_type="Less") if op_type in _OR_EQUAL else operator
    types = standard_types(operator, inputs, attributes, n_outputs)
    if op_type == "Attention":  # onnx takes a symbolic size for 0
        return [t.with_shape(s) for t, s in zip(types, _attention_shapes(inputs, attributes))]
    if operator.domain or n_outputs > 1:
        return types
    result = present[0].without_content() if op_type in _LIKE_THEIR_INPUT else types[0]
    if op_type == "Slice":
        result = result.with_shape(_sliced(inputs) or result.shape)
    elif op_type == "Resize" and not attributes.get("axes"):
        result = result.with_shape(_resized(inputs, result.shape, attributes))
    elif (shape := _computed_shape(op_type, present, attributes)) is not None:
        result = result.with_shape(shape)
    content = content_of(op_type, inputs, attributes, result)
    return [result if content is None else replace(result, content=content)]


def _evident(
    operator: Operator, inputs: Sequence[Type | None], attributes: Mapping[str, Any]
) -> Type | None:
    """The type of a plain node on floats: most of a training step, and slow to ask onnx about."""
    first = inputs[0] if inputs else None
    if operator.domain or first is None or not first.is_float:
        return None
    if (shape := _evident_shape(operator.op_type, inputs, attributes)) is not None:
        return first.with_shape(shape)
    if attributes:
        return None
    if operator.op_type in FUNCTIONS and len(inputs) == 1:
        return first
    shapes = [t.shape for t in inputs if t and t.shape is not None and t.dtype == first.dtype]
    is_arithmetic = operator.op_type in ARITHMETIC or operator.op_type in EXTREMA
    if is_arithmetic and len(shapes) == len(inputs) == 2:
        return Type(first.dtype, broadcast(*shapes))
    return None


def _evident_shape(
    op_type: str, inputs: Sequence[Type | None], attributes: Mapping[str, Any]
) -> Sequence[Dim | None] | None:
    """The shape that a node gives, if it is plainly sound. onnx judges all others."""
    match op_type, inputs, list(attributes):
        case "Transpose", [Type(shape=tuple(shape))], ["perm"]:
            perm = attributes["perm"]
            if isinstance(perm, list | tuple) and sorted(perm) == list(range(len(shape))):
                return [shape[axis] for axis in perm]
        case "Reshape", [
            Type(shape=tuple(shape)),
            Type(shape=(_,), content=tuple(target)) as t,
        ], []:
            is_plain = t.dtype == np.int64 and None not in target and target.count(-1) < 2
            if is_plain and all(isinstance(d, Symbol) or d == -1 or d > 0 for d in target):
                dims: Any = _reshaped(shape, target, allow_zero=False)
                return dims if None not in dims and product(dims) == product(shape) else None
        case "MatMul", [Type(shape=(*batch, m, k)) as a, Type(shape=(*own, depth, n)) as b], []:
            if k == depth and own in ([], batch) and b.is_float and a.dtype == b.dtype:
                return [*batch, m, n]
    return None


def _computed_shape(
    op_type: str, inputs: Sequence[Type], attributes: Mapping[str, Any]
) -> Sequence[Dim | None] | None:
    shapes = [t.shape for t in inputs if t.shape is not None]
    shape = inputs[0].shape if inputs else None
    if op_type in BROADCASTING and len(shapes) == len(inputs):
        return broadcast(*shapes)
    match op_type:
        case "Reshape" if (target := _sizes(inputs[1])) is not None:
            return _reshaped(shape, target, allow_zero=bool(attributes.get("allowzero")))
        case "Expand" if shape is not None and (target := _sizes(inputs[1])) is not None:
            return broadcast(shape, tuple(Symbol.fresh() if d is None else d for d in target))
        case "ConstantOfShape":
            return _sizes(inputs[0])
        case "Einsum" if len(shapes) == len(inputs):
            return einsum.result_shape(attributes["equation"], shapes)
        case "Flatten" if shape is not None:
            axis = attributes.get("axis", 1)
            return product(shape[:axis]), product(shape[axis:])
        case "Tile" if shape is not None and (repeats := _sizes(inputs[1])) is not None:
            return [None if n is None else d * n for d, n in zip(shape, repeats)]
        case "Range" if [inputs[0].content, inputs[2].content] == [(0,), (1,)]:
            return inputs[1].content if isinstance((inputs[1].content or [0])[0], Symbol) else None
    return None


def _attention_shapes(
    inputs: Sequence[Type | None], attributes: Mapping[str, Any]
) -> list[Sequence[Dim | None] | None]:
    q, k, v, _, past = [None if t is None else t.shape for t in (*inputs, None, None)][:5]
    if q is None or k is None or v is None:
        return [None] * 4
    is_packed = len(q) == 3

    def unpacked(shape: Shape, heads: str) -> Shape:
        if not is_packed:
            return shape
        count = attributes[heads]
        return shape[0], count, shape[1], quotient(shape[2], count) or Symbol.fresh()

    q, k, v = unpacked(q, "q_num_heads"), unpacked(k, "kv_num_heads"), unpacked(v, "kv_num_heads")
    length = k[2]
    if any(inputs[4:5]):
        before = past and past[2]
        is_known = isinstance(before, int) and isinstance(length, int)
        length = before + length if is_known else Symbol.fresh()  # type: ignore[operator]
    y = (q[0], q[2], q[1] * v[3]) if is_packed else (*q[:3], v[3])
    return [y, (*k[:2], length, k[3]), (*v[:2], length, v[3]), (*q[:3], length)]


def _sliced(inputs: Sequence[Type | None]) -> list[Dim | None] | None:
    """onnx forgets every size as soon as one bound is a symbol."""
    x, starts, ends, axes, steps = (*inputs, None, None)[:5]
    assert x and starts and ends
    first, last = _sizes(starts), _sizes(ends)
    if x.shape is None or first is None or last is None or (axes and not is_constant(axes)):
        return None
    dims: list[Any] = list(x.shape)
    chosen = (axes.content or ()) if axes else range(len(first))
    strides = (steps.content or [None] * len(first)) if steps else [1] * len(first)
    windows: Any = zip(chosen, first, last, strides)
    for axis, start, end, step in windows:
        dim = dims[axis]
        if (start, step) == (0, 1) and (end == dim or (isinstance(end, int) and end >= _NO_END)):
            continue
        dims[axis] = None
        if (start, step) == (0, 1) and isinstance(end, Symbol) and isinstance(dim, int) and dim > 1:
            dims[axis] = end.capped(dim)
        elif all(isinstance(n, int) for n in (dim, start, end, step)):
            dims[axis] = len(range(dim)[window(dim, start, end, step)])
    return dims


def _resized(
    inputs: Sequence[Type | None], inferred: Shape | None, attributes: Mapping[str, Any]
) -> Sequence[Dim | None] | None:
    """A symbol stays one under a whole scale, as a batch size does under a scale of 1."""
    x, _, scales = (*inputs, None, None)[:3]
    crops = attributes.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if crops or not (inferred and x and x.shape and scales and scales.content):
        return inferred
    return [
        dim * int(scale) if scale == int(scale) else other
        for dim, scale, other in zip(x.shape, scales.content, inferred)
    ]


def _sizes(vector: Type) -> Sequence[Dim | None] | None:
    if vector.content is None and vector.shape and isinstance(vector.shape[0], int):
        return [None] * vector.shape[0]
    return vector.content


def _reshaped(
    shape: Sequence[Dim] | None, target: Sequence[Dim | None], *, allow_zero: bool
) -> list[Dim | None]:
    dims = [
        (shape[i] if shape else None) if d == 0 and not allow_zero else d
        for i, d in enumerate(target)
    ]
    rest = [d for d in dims if d is not None and d != -1]
    if len(rest) == len(dims) - 1 and shape is not None:
        missing = quotient(product(shape), product(rest))
        return [missing if d in (None, -1) else d for d in dims]
    return [None if d == -1 else d for d in dims]
