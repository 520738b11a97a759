"""Operators that are traced as other, standard ones."""

from collections.abc import Mapping, Sequence
from typing import Any

Inputs = Sequence[Any]
Attributes = Mapping[str, Any]


def padded(inputs: Inputs, count: int) -> list[Any]:
    """Fill up a node's operands with None. More than `count` are kept, so that unpacking fails."""
    return [*inputs, *[None] * (count - len(inputs))]
