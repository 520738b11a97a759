"""Operators that are traced as other, standard ones."""

from collections.abc import Mapping, Sequence
from typing import Any

Inputs = Sequence[Any]
Attributes = Mapping[str, Any]


def padded(inputs: Inputs, count: int) -> list[Any]:
    """Return a node's first `count` operands, with None for those that are left out."""
    return [*inputs, *[None] * count][:count]
