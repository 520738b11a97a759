"""A fused operator's formula, and the check that it covers all that a node asks for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnxcustom.graph.builder import UnknownShapeError, Value
from onnxcustom.runtime import runtime_version


class NotCovered(Exception):
    """A node has a setting that its formula lacks. The message names it."""


@dataclass(frozen=True)
class FusedOperator:
    """One of the runtime's fused operators, with the formula that it stands for.

    What is not listed here is refused, so a setting from a newer runtime is never ignored.
    """

    formula: Callable[..., list[Value]]
    """Takes the inputs by position, and the attributes as keywords."""
    inputs: Sequence[str]
    """The names of the inputs that the formula takes."""
    attributes: Sequence[str]
    """The attributes that the formula takes."""
    refused_inputs: Sequence[str] = ()
    """The names of the inputs that follow."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Attributes that are covered at one value only."""
    ignored: Sequence[str] = ()
    """Attributes that have no effect on what is covered."""
    since: tuple[int, int] = (1, 19)
    """The first onnxruntime whose kernel gives what the formula does."""

    def lower(self, operands: Sequence[Value | None], attributes: Mapping[str, Any]) -> list[Value]:
        """The node's outputs. Raises `NotCovered`."""
        if runtime_version() < self.since:
            raise NotCovered(
                "its kernel in this onnxruntime departs from the operator's definition; install "
                "onnxruntime {}.{} or later".format(*self.since)
            )
        names = dict(enumerate([*self.inputs, *self.refused_inputs]))
        for position in range(len(self.inputs), len(operands)):
            if operands[position] is not None:
                raise NotCovered(f"the input {names.get(position, position)} is not supported")
        for name, value in attributes.items():
            if name not in (*self.attributes, *self.ignored) and value != self.fixed.get(name):
                raise NotCovered(f"{name}={value} is not supported")
        padded = [*operands, *[None] * len(self.inputs)][: len(self.inputs)]
        return self.formula(
            *padded, **{k: attributes[k] for k in self.attributes if k in attributes}
        )

    def __call__(
        self, operands: Sequence[Value | None], attributes: Mapping[str, Any]
    ) -> list[Value] | None:
        """The outputs, or None: the node then stays, and serves until a gradient must cross it."""
        try:
            return self.lower(operands, attributes)
        except (NotCovered, UnknownShapeError):
            return None
