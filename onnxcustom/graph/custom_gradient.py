"""Values whose gradient is given with them, where a pass knows a quicker one than the rules do."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from onnxcustom.graph.builder import Value, apply
from onnxcustom.graph.rewriting import rewrite
from onnxcustom.graph.schemas import Operator

Backward = Callable[..., Sequence[Value]]


@dataclass(frozen=True, kw_only=True)
class GivenGradient(Operator):
    """Passes on its first operand. The gradient goes past it, straight to the others."""

    backward: Backward


def with_gradient(y: Value, backward: Backward, *operands: Value) -> Value:
    """`y`, for which ``backward(g, *operands)`` gives the gradients of the first few operands.

    Those must be all that `y` varies with. The rest are what `backward` wants to keep of the
    forward pass. It must not hold on to values itself, since later passes replace them.
    """
    operator = GivenGradient("GivenGradient", "onnxcustom", 1, backward=backward)
    return apply(operator, [y, *operands], outputs=[y.type])[0]


def without_gradient(x: Value) -> Value:
    """`x`, taken not to vary with anything."""
    return with_gradient(x, lambda g: ())


def without_given_gradients(outputs: Iterable[Value]) -> list[Value]:
    """The outputs in operators that the runtime has, for when the gradient has been taken."""
    return rewrite(outputs, lambda n: n.input if isinstance(n.operator, GivenGradient) else None)
