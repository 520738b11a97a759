"""What a gradient is, for each kind of value.

That of a float tensor is a tensor like it, and that of a quantized one is float32. That of a
sequence is a sequence of the elements' gradients; that of an optional, the gradient of its content.
"""

from __future__ import annotations

import numpy as np

from onnxcustom.autodiff.broadcasting import unbroadcast
from onnxcustom.autodiff.registry import NoGradient
from onnxcustom.frontend.lowerings.sequences import each
from onnxcustom.graph import Value
from onnxcustom.graph.containers import element, is_optional, is_sequence
from onnxcustom.graph.tensors import cast, zeros_like
from onnxcustom.graph.types import Type


def _dtype(x: Value) -> np.dtype[np.generic]:
    return x.dtype if x.type.is_float else np.dtype(np.float32)


def fitted(g: Value, x: Value) -> Value:
    """What a rule gave for `x`, in the shape and the type of its gradient."""
    return g if x.type.container else cast(unbroadcast(g, x), _dtype(x))


def stand_in(x: Value) -> Value:
    """An input for the gradient of `x`."""
    if x.type.container:
        return Value(element(x.type) if is_optional(x.type) else x.type)
    return Value(Type(_dtype(x), x.type.shape))


def zero(x: Value) -> Value:
    """The gradient of a value that nothing depends on."""
    if is_sequence(x.type):
        return each(lambda tensor: [zeros_like(tensor)], [x])[0]
    if x.type.container:
        raise NoGradient("an optional enters its subgraph")
    return zeros_like(cast(x, _dtype(x)))


def add(a: Value, b: Value) -> Value:
    return each(lambda m, n: [m + n], [a, b])[0] if is_sequence(a.type) else a + b
