"""Shape arithmetic done while the graph is built, on integers and symbols alike.

Exporters compute the argument of a Reshape with a dozen small nodes. Following those is how
ranks and sizes stay known, and how the nodes vanish wherever the sizes are plain numbers.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from onnxcustom.graph.traits import SHAPE_READERS, VIEWS
from onnxcustom.graph.types import Symbol, Type, product, quotient

MAX_CONTENT = 64
"""The largest tensor whose elements are followed."""


def is_followed(dtype: np.dtype[Any] | None, shape: Sequence[Any] | None) -> bool:
    """Whether tensors of this type can be shapes, axes or conditions on them."""
    if dtype not in (np.int64, np.int32, np.bool_) or shape is None:
        return False
    return all(isinstance(dim, int) for dim in shape) and math.prod(shape) <= MAX_CONTENT


def is_constant(known: Type) -> bool:
    """Whether every element of a tensor is a known number."""
    content = known.content
    return content is not None and not any(e is None or isinstance(e, Symbol) for e in content)


def content_of(
    op_type: str, inputs: Sequence[Type | None], attributes: Mapping[str, Any], result: Type
) -> tuple[Any, ...] | None:
    """The elements of a node's only output, as far as they are known."""
    if op_type not in _FOLDED or not is_followed(result.dtype, result.shape):
        return None
    first = inputs[0]
    assert first is not None
    if op_type in SHAPE_READERS:
        if first.shape is None:
            return None
        dims = first.shape[attributes.get("start", 0) : attributes.get("end")]
        return dims if op_type == "Shape" else (product(dims),)
    if not all(t is None or is_followed(t.dtype, t.shape) for t in inputs):
        return None
    operands = [None if t is None else _elements(t) for t in inputs]
    try:
        folded = _evaluate(op_type, operands, attributes, result)
    except (TypeError, IndexError, ZeroDivisionError):  # an index is a symbol, or out of range
        return None
    return tuple(np.asarray(folded, object).ravel().tolist())


def window(length: int, start: int, end: int, step: int) -> slice:
    """What a Slice takes. Unlike Python, it goes back from element 0 if `start` lies before it."""
    return slice(max(start, -length), end, step)


def _elements(known: Type) -> np.ndarray:
    shape: Any = known.shape
    array = np.full(shape, None, object)
    if known.content is not None:
        array.flat[:] = known.content
    return array


def _evaluate(op_type: str, operands: list[Any], attributes: Mapping[str, Any], to: Type) -> Any:
    x: np.ndarray = operands[0]
    if op_type in _ELEMENTWISE and not attributes.get("fmod"):
        return np.frompyfunc(_ELEMENTWISE[op_type], len(operands), 1)(*operands)
    match op_type:
        case "Cast":
            convert = bool if to.dtype == np.bool_ else int
            return [convert(e) if isinstance(e, int) else _kept(e, to) for e in x.flat]
        case "Concat":
            return np.concatenate(operands, attributes["axis"])
        case "ConstantOfShape":
            return [attributes["value"].item()] * _elements(to).size
        case "Expand":
            return np.broadcast_to(x, _elements(to).shape)
        case "Gather":
            return np.take(x, operands[1].astype(int), attributes.get("axis", 0))
        case "Range":
            return list(range(*(bound.item() for bound in operands)))
        case "ReduceProd" if x.ndim == 1:
            return product(x.tolist())
        case "ScatterElements" if x.ndim == 1 and not attributes:
            x[operands[1].astype(int)] = operands[2]
            return x
        case "Slice":
            starts, ends, axes, steps = (operands + [None] * 2)[1:5]
            index = [slice(None)] * x.ndim
            for i, (start, end) in enumerate(zip(starts, ends)):
                axis, step = i if axes is None else axes[i], 1 if steps is None else steps[i]
                index[axis] = window(x.shape[axis], *map(operator.index, (start, end, step)))
            return x[tuple(index)]
        case "Transpose":
            return x.transpose(attributes.get("perm"))
        case "Identity" | "Reshape" | "Squeeze" | "Unsqueeze":
            return x
    raise TypeError(op_type)


def _kept(element: Symbol | None, to: Type) -> Symbol | None:
    return None if to.dtype == np.bool_ else element


def _on_integers(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: function(*args) if all(isinstance(a, int) for a in args) else None


def _add(a: Any, b: Any) -> Any:
    if isinstance(a, int) and isinstance(b, int):
        return a + b
    return b if a == 0 else a if b == 0 else None  # such as the length of an empty cache


def _multiply(a: Any, b: Any) -> Any:
    if isinstance(a, int) and isinstance(b, int):
        return a * b
    # Symbols are sizes: they are never negative.
    return a * b if all(isinstance(e, Symbol) or (e or 0) > 0 for e in (a, b)) else None


def _divide(a: Any, b: Any) -> Any:
    if isinstance(a, int) and isinstance(b, int):
        return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    return quotient(a, b) if isinstance(a, Symbol) and _multiply(a, b) else None


def _equal(a: Any, b: Any) -> bool | None:
    if a is None or b is None:
        return None
    numbers = [e for e in (a, b) if isinstance(e, int)]
    if a == b or len(numbers) == 2:
        return bool(a == b)
    return False if numbers and numbers[0] < 0 else None


_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    "Abs": _on_integers(abs),
    "Add": _add,
    "And": _on_integers(operator.and_),
    "Div": _divide,
    "Equal": _equal,
    "Greater": _on_integers(operator.gt),
    "GreaterOrEqual": _on_integers(operator.ge),
    "Less": _on_integers(operator.lt),
    "LessOrEqual": _on_integers(operator.le),
    "Max": _on_integers(lambda *args: max(args)),
    "Min": _on_integers(lambda *args: min(args)),
    "Mod": _on_integers(operator.mod),
    "Mul": _multiply,
    "Neg": _on_integers(operator.neg),
    "Not": _on_integers(operator.not_),
    "Or": _on_integers(operator.or_),
    "Sub": _on_integers(operator.sub),
    "Where": lambda condition, a, b: None if condition is None else a if condition else b,
}
_FOLDED = {*_ELEMENTWISE, *SHAPE_READERS, *VIEWS - {"Flatten"}}
_FOLDED |= {"Cast", "Concat", "ConstantOfShape", "Gather", "Range", "ReduceProd", "ScatterElements"}
