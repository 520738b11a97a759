"""A fused operator's formula, and the check that it covers all that a node asks for."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnxcustom.frontend.lowerings import padded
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
    """Takes the inputs by position, and the attributes as keywords only."""
    settings: Sequence[str] = ()
    """The attributes that the formula takes without naming them."""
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
        parameters = inspect.getfullargspec(self.formula)
        count, taken = len(parameters.args), {*parameters.kwonlyargs, *self.settings}
        names = dict(enumerate(self.refused_inputs, count))
        for position in range(count, len(operands)):
            if operands[position] is not None:
                raise NotCovered(f"the input {names.get(position, position)} is not supported")
        for name, value in attributes.items():
            if name not in (*taken, *self.ignored) and value != self.fixed.get(name):
                raise NotCovered(f"{name}={value} is not supported")
        keywords = {name: value for name, value in attributes.items() if name in taken}
        return self.formula(*padded(operands[:count], count), **keywords)

    def __call__(
        self, operands: Sequence[Value | None], attributes: Mapping[str, Any]
    ) -> list[Value] | None:
        """The outputs, or None: the node then stays, and serves until a gradient must cross it."""
        try:
            return self.lower(operands, attributes)
        except (NotCovered, UnknownShapeError):
            return None
