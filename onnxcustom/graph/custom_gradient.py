"""Custom gradients, for where a pass knows a quicker one than the rules give."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from onnxcustom.graph.builder import Value, apply
from onnxcustom.graph.rewriting import rewrite
from onnxcustom.graph.schemas import OWN, Operator

Backward = Callable[..., Sequence[Value]]


@dataclass(frozen=True, kw_only=True)
class CustomGradient(Operator):
    """An identity on its first operand. The gradient goes past it, straight to the others."""

    backward: Backward


def with_gradient(y: Value, backward: Backward, *operands: Value) -> Value:
    """Attach to `y` a ``backward(g, *operands)``, which gives the first few operands' gradients.

    Those must be all that `y` varies with. The rest are what `backward` wants to keep of the
    forward pass. It must not hold on to values itself, since later passes replace them.
    """
    operator = CustomGradient("CustomGradient", OWN, 1, backward=backward)
    return apply(operator, [y, *operands], outputs=[y.type])[0]


def stop_gradient(x: Value) -> Value:
    """Treat `x` as a constant when differentiating."""
    return with_gradient(x, lambda g: ())


def strip_custom_gradients(outputs: Iterable[Value]) -> list[Value]:
    """Remove the markers, which the runtime cannot run, once the gradient has been taken."""
    return rewrite(outputs, lambda n: n.input if isinstance(n.operator, CustomGradient) else None)
