"""How each operator is differentiated: by a rule, by lowering it to others, or not at all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from onnxcustom.graph import Node, Value

Gradients = Value | Sequence[Value | None] | None
Rule = Callable[..., Gradients]
Lowering = Callable[[Node], Value | Sequence[Value] | None]
Key = tuple[str, str]
_Function = TypeVar("_Function", bound=Callable[..., object])

RULES: dict[Key, Rule] = {}
LOWERINGS: dict[Key, Lowering] = {}
FLAT: set[Key] = set()
"""Operators with float outputs whose slope is zero wherever they have one."""


class NoGradient(Exception):
    """Raised by a rule or a lowering for a node that it cannot do right; says why."""


def key(node: Node) -> Key:
    return node.operator.domain, node.op_type


def rule(*op_types: str, domain: str = "") -> Callable[[_Function], _Function]:
    """Register the gradient of an operator, in place of any that it had.

    The function takes the node and ``g``, the gradient of its output. A node with several
    outputs gives one argument for each, with None where no gradient arrives. It returns the
    gradient of the first input, or a tuple by position, with None for an input that has none.
    Gradients may come back in the broadcast shape: they are summed to the shape of their input.
    Those that nobody asked for are never computed. For a node with subgraphs, the gradients of
    the outer values that they read follow, and the keyword ``live`` holds the values that need one.

    Parameters
    ----------
    *op_types : str
        The operators that the rule is for.
    domain : str, default=""
        Their domain; by default that of the standard.

    Examples
    --------
    >>> from onnxcustom import op, rule
    >>> @rule("Inverse", domain="com.microsoft")
    ... def inverse(node, g):
    ...     flipped = op.Transpose(node.output)
    ...     return -flipped @ g @ flipped
    """

    def register(function: _Function) -> _Function:
        for op_type in op_types:
            RULES[domain, op_type] = function  # type: ignore[assignment]
            LOWERINGS.pop((domain, op_type), None)
            FLAT.discard((domain, op_type))
        return function

    return register


def lowering(*op_types: str, domain: str = "") -> Callable[[_Function], _Function]:
    """Register a function that restates a node in other operators, wherever a gradient crosses it.

    It may return None to leave a node to the operator's rule, which must be registered first.
    """

    def register(function: _Function) -> _Function:
        LOWERINGS.update({(domain, op_type): function for op_type in op_types})  # type: ignore[misc]
        return function

    return register


def flat(*op_types: str) -> None:
    """Declare that no gradient passes through these operators."""
    FLAT.update(("", op_type) for op_type in op_types)
