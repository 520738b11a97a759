"""A graph with named inputs and outputs: what passes rewrite, and what is compiled."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from onnxcustom.graph.builder import Value, values_of
from onnxcustom.graph.rewriting import rewrite, substitute
from onnxcustom.graph.types import Dim, Resizing, Symbol

Values = dict[Any, Value]
"""By name, which may be anything hashable: names with a structure need no parsing."""


class Next(NamedTuple):
    """Names the output that holds the next value of an input, such as an updated weight."""

    name: Hashable

    def __str__(self) -> str:
        return f"{self.name}_next"


@dataclass(frozen=True)
class Function:
    """Outputs that are computed from inputs and constants."""

    inputs: Values
    outputs: Values

    def __call__(self, arguments: Mapping[Any, Value]) -> Values:
        """The outputs, with these values in place of some inputs. Calls share all the rest.

        What is known of each node's type is kept, so an argument must have its input's type.
        """
        known = {self.inputs[name]: value for name, value in arguments.items()}
        for old, new in known.items():
            if (old.type.dtype, old.type.shape) != (new.type.dtype, new.type.shape):
                raise TypeError(f"an input of type {old.type} cannot take {new.type}")
        return dict(zip(self.outputs, substitute(self.outputs.values(), known)))

    def resized(self, arguments: Mapping[Any, Value]) -> Values:
        """A call with all the inputs, whose arguments may have other sizes where those vary."""
        sizes: dict[str, Dim] = {}
        for name, old in self.inputs.items():
            new = arguments[name]
            fixed = [(m, n) for m, n in zip(old.shape, new.shape) if not isinstance(m, Symbol)]
            if (old.dtype, old.rank) != (new.dtype, new.rank) or any(m != n for m, n in fixed):
                raise TypeError(f"an input of type {old.type} cannot take {new.type}")
            for m, n in zip(old.shape, new.shape):
                if isinstance(m, Symbol):
                    sizes.setdefault(str(m), n)
        known = {old: arguments[name] for name, old in self.inputs.items()}
        results = rewrite(self.outputs.values(), None, known, retype=Resizing(sizes))
        return dict(zip(self.outputs, results))

    def opened(self, inner: Mapping[Any, Value]) -> Function:
        """The function with a new input in place of each of these constants or inner values."""
        fresh = {value: Value(value.type) for value in inner.values()}
        outputs = dict(zip(self.outputs, substitute(self.outputs.values(), fresh)))
        return Function(self.inputs | {name: fresh[v] for name, v in inner.items()}, outputs)

    def rewritten(self, change: Callable[[Iterable[Value]], Sequence[Value]]) -> Function:
        """The function with all its outputs put through a rewrite at once."""
        return Function(self.inputs, dict(zip(self.outputs, change(self.outputs.values()))))

    def pruned(self) -> Function:
        """The function without the inputs that no output depends on."""
        read = set(values_of(self.outputs.values(), stop=set(self.inputs.values())))
        return Function({name: v for name, v in self.inputs.items() if v in read}, self.outputs)
