"""Immutable expression graphs, in which formulas read as formulas.

A `Value` knows the `Node` that made it, and a node knows its inputs; there is no graph object to
keep in order. What no result depends on is simply never exported, so an unwanted gradient
costs nothing at run time.
"""

from __future__ import annotations

import gc
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any

import numpy as np

from onnxcustom.graph.folding import is_constant, is_followed
from onnxcustom.graph.inference import infer
from onnxcustom.graph.schemas import Operator, earliest, kind_of
from onnxcustom.graph.types import Dim, Shape, Type, numpy_dtype

# Everything is made after what it depends on, so the order of birth is a topological order.
_clock = itertools.count()


class UnknownShapeError(TypeError):
    """A formula needs a rank or a size that is only known at run time."""


@contextmanager
def uncollected() -> Iterator[None]:
    """Python's garbage collector waits for the end of this block, in which graphs are built.

    Each pass makes many objects that outlive it. That sets off one full collection after another,
    each through all that the program has imported.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _infix(op_type: str, *, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        return apply(earliest(op_type), (other, self) if reflected else (self, other))[0]

    return method


@dataclass(eq=False, repr=False, slots=True)
class Value:
    """A tensor in a graph: an input, a constant, or an output of a node.

    Arithmetic, ``@``, ``<``, ``>``, ``&``, ``|`` and ``~`` build nodes. ``==`` is identity.
    """

    type: Type
    node: Node | None = None
    const: np.ndarray | None = None
    """The elements, where they are known before the graph runs."""
    born: int = field(default_factory=_clock.__next__)

    __array_ufunc__ = None  # so that ``array * value`` comes to __rmul__

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.type.dtype is None:
            raise UnknownShapeError("the element type of one of its tensors is not known")
        return self.type.dtype

    @property
    def shape(self) -> Shape:
        if self.type.shape is None:
            raise UnknownShapeError("the rank of one of its tensors is not known")
        return self.type.shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def number(self) -> Any:
        """The element of a constant that has just one; otherwise None."""
        return self.const.item() if self.const is not None and self.const.size == 1 else None

    @property
    def is_input(self) -> bool:
        return self.node is None and self.const is None

    def made_by(self, *kinds: str) -> Node | None:
        """Return the node that made this value, if it is of one of these kinds."""
        return self.node if self.node is not None and self.node.kind in kinds else None

    __add__, __radd__ = _infix("Add"), _infix("Add", reflected=True)
    __sub__, __rsub__ = _infix("Sub"), _infix("Sub", reflected=True)
    __mul__, __rmul__ = _infix("Mul"), _infix("Mul", reflected=True)
    __truediv__, __rtruediv__ = _infix("Div"), _infix("Div", reflected=True)
    __pow__, __rpow__ = _infix("Pow"), _infix("Pow", reflected=True)
    __matmul__, __rmatmul__ = _infix("MatMul"), _infix("MatMul", reflected=True)
    __lt__, __le__ = _infix("Less"), _infix("LessOrEqual")
    __gt__, __ge__ = _infix("Greater"), _infix("GreaterOrEqual")
    __and__, __or__ = _infix("And"), _infix("Or")

    def __neg__(self) -> Value:
        return apply(earliest("Neg"), [self])[0]

    def __abs__(self) -> Value:
        return apply(earliest("Abs"), [self])[0]

    def __invert__(self) -> Value:
        return apply(earliest("Not"), [self])[0]

    def __bool__(self) -> bool:
        raise TypeError("a graph value has no truth value until it is run; use op.Where")

    def __repr__(self) -> str:
        origin = self.node.op_type if self.node else "input" if self.const is None else "constant"
        return f"<{origin} {self.type}>"


@dataclass(eq=False, repr=False, slots=True)
class Node:
    """One use of an operator."""

    operator: Operator
    operands: tuple[Value | None, ...]
    """The inputs by position, with None for an optional one that is left out."""
    attributes: Mapping[str, Any]
    name: str = ""
    outputs: tuple[Value, ...] = ()
    op_type: str = field(init=False)
    kind: str = field(init=False)
    """The operator with its domain, as in "Relu" or "com.microsoft.Gelu". Passes go by this."""
    bodies: tuple[Body, ...] = field(init=False)
    captures: tuple[Value, ...] = field(init=False)
    """The outer values that the node's bodies read."""
    inputs: tuple[Value, ...] = field(init=False)
    """Everything that the node reads: the operands that are there, then the captures."""
    born: int = field(default_factory=_clock.__next__)

    def __post_init__(self) -> None:
        operands: Any = self.operands
        self.op_type, self.bodies, self.captures = self.operator.op_type, (), ()
        self.kind = kind_of(self.op_type, self.operator.domain)
        self.inputs = tuple(v for v in operands if v is not None) if None in operands else operands
        if Body in map(type, self.attributes.values()):
            self.bodies = tuple(v for v in self.attributes.values() if isinstance(v, Body))
            self.captures = tuple(dict.fromkeys(v for body in self.bodies for v in body.captures))
            self.inputs += self.captures

    @property
    def input(self) -> Value:
        return self.inputs[0]

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def optional(self, position: int) -> Value | None:
        """The operand at a position, or None if it is left out."""
        return self.operands[position] if position < len(self.operands) else None

    def twin(self, operands: tuple[Any, ...]) -> tuple[Value, ...]:
        """Copy a node without bodies, to read like operands. This is most of the time of a pass."""
        new = object.__new__(Node)
        new.operator, new.attributes, new.name = self.operator, self.attributes, self.name
        new.op_type, new.kind, new.bodies, new.captures = self.op_type, self.kind, (), ()
        new.operands = new.inputs = operands
        if self.inputs is not self.operands:
            new.inputs = tuple([x for x in operands if x is not None])
        new.born, old = next(_clock), self.outputs
        if len(old) == 1:
            new.outputs = (Value(old[0].type, new, None, next(_clock)),)
        else:
            new.outputs = tuple([Value(y.type, new) for y in old])
        return new.outputs

    def with_operands(
        self, change: Callable[[Value], Value], outputs: Sequence[Type] | None = None
    ) -> tuple[Value, ...]:
        """Apply the operator to changed operands. One that is left out keeps its position.

        The types of the `outputs` are inferred unless they are given.
        """
        operands = [None if x is None else change(x) for x in self.operands]
        types = len(self.outputs) if outputs is None else outputs
        return apply(self.operator, operands, self.attributes, types, self.name)

    def rebuilt(self, *operands: Any, **changes: Any) -> tuple[Value, ...]:
        """Apply the operator to other operands, or with changed attributes, for the same types."""
        types = [y.type for y in self.outputs]
        return apply(self.operator, operands, {**self.attributes, **changes}, types, self.name)

    def __getitem__(self, attribute: str) -> Any:
        """An attribute, or else its default, or else None."""
        if attribute in self.attributes:
            return self.attributes[attribute]
        return self.operator.default(attribute)

    def __repr__(self) -> str:
        return f"{self.op_type} (node {self.name!r})" if self.name else self.op_type


class Existing:
    """The set of all values that exist at this moment."""

    def __init__(self) -> None:
        self._now = next(_clock)

    def __contains__(self, value: object) -> bool:
        return isinstance(value, Value) and value.born < self._now


@dataclass(frozen=True, eq=False)
class Body:
    """The subgraph of an If, Loop or Scan."""

    parameters: tuple[Value, ...]
    results: tuple[Value, ...]
    captures: tuple[Value, ...]
    """The outer values that it reads: those that were made before it was traced."""

    @classmethod
    def trace(cls, function: Callable[..., Iterable[Value]], types: Iterable[Type] = ()) -> Body:
        """Record what `function` builds from parameters of these types."""
        outer = Existing()
        parameters = tuple(Value(t.without_content()) for t in types)
        results = tuple(function(*parameters))
        return cls(parameters, results, tuple(v for v in values_of(results, outer) if v in outer))

    @property
    def nodes(self) -> list[Node]:
        return nodes_of(self.results, stop=set(self.captures))


def placeholder(dtype: Any, shape: Sequence[Dim | str | None] | None = ()) -> Value:
    """An input. A string in its shape is a symbol, and None an unknown size."""
    return Value(Type(np.dtype(dtype)).with_shape(shape))


def constant(data: Any, dtype: Any = None) -> Value:
    """A constant that shares the memory of `data`."""
    array = np.asarray(data, dtype)
    if array.dtype.kind == "U":
        array = array.astype(object)
    content = tuple(array.ravel().tolist()) if is_followed(array.dtype, array.shape) else None
    return Value(Type(array.dtype, array.shape, content), const=array)


def apply(
    operator: Operator,
    operands: Sequence[Any],
    attributes: Mapping[str, Any] | None = None,
    outputs: int | Sequence[Type] = 1,
    name: str = "",
) -> tuple[Value, ...]:
    """Build a node. `outputs` is how many it has, or their types where those are known already."""
    values = _as_values(operator, operands)
    attributes = {key: value for key, value in (attributes or {}).items() if value is not None}
    if isinstance(outputs, int):
        types = [None if v is None else v.type for v in values]
        constants = [None if v is None else v.const for v in values]
        outputs = infer(operator, types, constants, attributes, outputs)
    if len(outputs) == 1 and is_constant(known := outputs[0]):
        return (constant(np.reshape(known.content, known.shape), known.dtype),)  # type: ignore[arg-type]
    node = Node(operator, values, attributes, name)
    node.outputs = tuple([Value(known, node) for known in outputs])
    return node.outputs


def _as_values(operator: Operator, operands: Sequence[Any]) -> tuple[Value | None, ...]:
    operands = list(operands)
    while operands and operands[-1] is None:
        operands.pop()
    values = operands.copy()
    for i, v in enumerate(operands):
        if v is not None and not isinstance(v, Value):
            values[i] = constant(v, _dtype_at(operator, operands, i))
    return tuple(values)


def _dtype_at(operator: Operator, operands: Sequence[Any], position: int) -> Any:
    """The element type that a Python literal takes as an operand."""
    assert operator.schema is not None
    formal = operator.schema.inputs
    kinds = [formal[min(i, len(formal) - 1)].type_str for i in range(len(operands))]
    for kind, other in zip(kinds, operands):
        if isinstance(other, Value) and (kind == kinds[position] or operator.op_type == "Pow"):
            return other.dtype
    literal = operands[position]
    if isinstance(literal, np.ndarray | np.generic):
        return literal.dtype
    array = np.asarray(literal)
    if kinds[position] == "tensor(int64)" or array.size == 0:
        return np.int64
    return numpy_dtype(1) if array.dtype.kind == "f" else array.dtype


def values_of(outputs: Iterable[Value], stop: Container[Value] = ()) -> list[Value]:
    """The outputs and all that they are computed from, in order, looking no further than `stop`."""
    seen, pending = set(), list(outputs)
    for value in pending:
        if value not in seen:
            seen.add(value)
            if value.node is not None and value not in stop:
                pending += value.node.inputs
    return sorted(seen, key=attrgetter("born"))


def nodes_of(outputs: Iterable[Value], stop: Container[Value] = ()) -> list[Node]:
    """The nodes that compute the outputs from `stop` and the graph's inputs, in order."""
    found = list({v.node: None for v in outputs if v.node is not None and v not in stop})
    seen: set[Node | None] = {None, *found}
    for node in found:
        for value in node.inputs:
            if value.node not in seen and value not in stop:
                seen.add(value.node)
                found.append(value.node)  # type: ignore[arg-type]
    return sorted(found, key=attrgetter("born"))


def with_bodies(nodes: Iterable[Node]) -> Iterator[Node]:
    """The nodes, each after those in its bodies."""
    for node in nodes:
        for body in node.bodies:
            yield from with_bodies(body.nodes)
        yield node
