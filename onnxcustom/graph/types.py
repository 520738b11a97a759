"""What is known about a tensor before it is computed: its element type and symbolic shape."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

_unnamed = itertools.count()


@dataclass(frozen=True)
class Symbol:
    """A size that is only known at run time, as a product such as ``12 * batch * length``.

    Products are what it takes to resolve the ``-1`` of a Reshape. Equal symbols are equal sizes;
    unequal ones may or may not be.
    """

    factors: tuple[str, ...]
    coefficient: int = 1

    @classmethod
    def fresh(cls) -> Symbol:
        """A size that nothing is known about."""
        return cls((f"?{next(_unnamed)}",))

    def capped(self, limit: int) -> Symbol:
        """The lesser of this size and a limit above 1, as in ``table[:length]``."""
        return Symbol((f"?min({self},{limit})",))

    def is_cap_of(self, other: Dim) -> bool:
        return self.coefficient == len(self.factors) == 1 and str(self).startswith(f"?min({other},")

    def __mul__(self, other: Dim) -> Dim:
        if isinstance(other, Symbol):
            factors = tuple(sorted(self.factors + other.factors))
            return Symbol(factors, self.coefficient * other.coefficient)
        return Symbol(self.factors, self.coefficient * other) if other else 0

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return "*".join(([str(self.coefficient)] * (self.coefficient != 1)) + list(self.factors))


Dim = int | Symbol
Shape = tuple[Dim, ...]


def product(dims: Sequence[Dim]) -> Dim:
    coefficient, factors = 1, list[str]()
    for dim in dims:
        if isinstance(dim, Symbol):
            factors += dim.factors
            dim = dim.coefficient
        coefficient *= dim
    return Symbol(tuple(sorted(factors)), coefficient) if factors and coefficient else coefficient


def symbols_in(dims: Iterable[Any] | None) -> set[str]:
    """Collect the names of the symbols that some sizes are products of."""
    return {name for dim in dims or () if isinstance(dim, Symbol) for name in dim.factors}


def quotient(a: Dim, b: Dim) -> Dim | None:
    """``a / b`` where that is known to be whole."""
    (top, over), (bottom, under) = (
        (list(d.factors), d.coefficient) if isinstance(d, Symbol) else ([], d) for d in (a, b)
    )
    for factor in bottom:
        if factor not in top:
            return None
        top.remove(factor)
    if under == 0 or over % under:
        return None
    return Symbol(tuple(top), over // under) if top else over // under


def broadcast(*shapes: Shape) -> Shape:
    """The shape that numpy's broadcasting gives to operands of these shapes."""
    result: list[Dim] = []
    for dims in itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1):
        sizes = set(dims) - {1}
        if len(sizes) < 2:
            result.append(sizes.pop() if sizes else 1)
            continue
        # A capped size can only broadcast with the whole one by being equal to it.
        sizes -= {a for a in sizes for b in sizes if isinstance(a, Symbol) and a.is_cap_of(b)}
        known = [size for size in sizes if isinstance(size, int)]
        if len(known) > 1:
            raise TypeError(f"shapes {' and '.join(map(str, shapes))} do not broadcast")
        if known or len(sizes) == 1:
            result.append(known[0] if known else sizes.pop())
        else:
            result.append(Symbol((f"?max({','.join(sorted(map(str, sizes)))})",)))
    return tuple(result[::-1])


@dataclass(frozen=True)
class Type:
    """The type of a value. ``None`` stands for what is not known."""

    dtype: np.dtype[Any] | None = None
    shape: Shape | None = None
    content: tuple[Any, ...] | None = None
    """The flat elements of a small integer tensor, such as a shape; some may be symbols or None."""
    container: bytes | None = None
    """The serialized ``TypeProto`` of a sequence, map or optional."""

    def __eq__(self, other: object) -> bool:
        # To numpy, float64 equals None.
        alike = isinstance(other, Type) and (self.dtype is None) == (other.dtype is None)
        return alike and vars(self) == vars(other)

    @property
    def is_float(self) -> bool:
        dtype = self.dtype
        return dtype is not None and (dtype.kind == "f" or dtype.type.__name__ == "bfloat16")

    def with_shape(self, shape: Sequence[Dim | str | None] | None) -> Type:
        """This element type in another shape, where a string is a symbol and None a fresh one."""
        if shape is None:
            return Type(self.dtype, container=self.container)
        dims = (
            Symbol.fresh() if d is None else Symbol((d,)) if isinstance(d, str) else d
            for d in shape
        )
        return Type(self.dtype, tuple(dims))

    def without_content(self) -> Type:
        return self if self.content is None else replace(self, content=None)

    def either(self, other: Type) -> Type:
        """What holds for a value that has this type or the other."""
        a, b = self.shape, other.shape
        if a is None or b is None or len(a) != len(b):
            return self.with_shape(None)
        return self.with_shape([m if m == n else None for m, n in zip(a, b)])

    @classmethod
    def from_proto(cls, proto: onnx.TypeProto, symbols: dict[str, Dim] | None = None) -> Type:
        """Read a type. With `symbols`, a name that is not among them is an unknown size."""
        if not proto.HasField("tensor_type"):
            return cls(container=proto.SerializeToString() or None)
        tensor = proto.tensor_type
        scalar = cls(numpy_dtype(tensor.elem_type) if tensor.elem_type else None)
        if not tensor.HasField("shape"):
            return scalar

        def read(dim: onnx.TensorShapeProto.Dimension) -> Dim | str | None:
            if dim.HasField("dim_value"):
                return dim.dim_value if dim.dim_value >= 0 else None
            if symbols is not None:
                return symbols.get(dim.dim_param)
            return dim.dim_param if dim.dim_param not in ("", "?", "None") else None

        return scalar.with_shape([read(dim) for dim in tensor.shape.dim])

    def to_proto(self) -> onnx.TypeProto:
        """Write the type. Sizes that the user never named stay blank."""
        if self.dtype is None:
            return onnx.TypeProto.FromString(self.container or b"")
        dims = [
            d if isinstance(d, int) else str(d) if "?" not in str(d) else None
            for d in self.shape or ()
        ]
        shape = None if self.shape is None else dims
        return helper.make_tensor_type_proto(onnx_dtype(self.dtype), shape)

    def __repr__(self) -> str:
        if self.dtype is None:
            return "container" if self.container else "unknown"
        dims = "..." if self.shape is None else ", ".join(map(str, self.shape))
        return f"{self.dtype}[{dims}]"


def onnx_dtype(dtype: Any) -> int:
    """The ``TensorProto`` code of a numpy element type."""
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def numpy_dtype(code: int) -> np.dtype[Any]:
    """The numpy element type of a ``TensorProto`` code."""
    return np.dtype(helper.tensor_dtype_to_np_dtype(code))


def widened(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The type that tensors of this type are trained in."""
    return np.dtype(np.float32) if dtype.name in ("float16", "bfloat16") else dtype


class Resizing:
    """Gives a type with other sizes for some symbols.

    Any other symbol may follow from those, so it becomes a fresh one.
    """

    def __init__(self, sizes: Mapping[str, Dim]) -> None:
        self._sizes = dict(sizes)

    def __call__(self, known: Type) -> Type:
        shape, content = (
            None if dims is None else tuple(map(self._resized, dims))
            for dims in (known.shape, known.content)
        )
        return replace(known, shape=shape, content=content)

    def _resized(self, dim: Any) -> Any:
        if not isinstance(dim, Symbol):
            return dim
        return product([dim.coefficient, *map(self._size, dim.factors)])

    def _size(self, name: str) -> Dim:
        if name not in self._sizes:
            cap = re.fullmatch(r"\?min\((.*),(\d+)\)", name)
            if cap and isinstance(whole := self._sizes.get(cap[1]), Symbol):
                self._sizes[name] = whole.capped(int(cap[2]))
            else:
                self._sizes[name] = Symbol.fresh()
        return self._sizes[name]
