"""Einsum's equations."""

from __future__ import annotations

import string
from collections.abc import Sequence

from onnxcustom.graph.types import Shape, broadcast


def spelled_out(equation: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """A letter for each axis of each operand, and of the result: no ellipsis, nothing implicit."""
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow:
        lone = sorted(c for c in left if c.isalpha() and left.count(c) == 1)
        result = "..." + "".join(lone)
    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks)]
    spare = "".join(c for c in string.ascii_letters if c not in equation)[: max(hidden)]
    terms = [term.replace("...", spare[len(spare) - n :]) for term, n in zip(terms, hidden)]
    return terms, result.replace("...", spare)


def result_shape(equation: str, shapes: Sequence[Shape]) -> Shape:
    terms, result = spelled_out(equation, [len(shape) for shape in shapes])
    axes = [axis for term, shape in zip(terms, shapes) for axis in zip(term, shape)]
    return tuple(broadcast(*((d,) for c, d in axes if c == letter))[0] for letter in result)
