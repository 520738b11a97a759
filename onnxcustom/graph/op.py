"""Every standard operator as a function: ``op.Softmax(x, axis=-1)``.

Operands are values, or Python and numpy literals, which take the element type that the operator
expects. Keywords are attributes. ``op.TopK.many(2, x, [k])`` gives several outputs.
``op.StopGradient(x)`` is no operator of ONNX's: it makes x a constant to the gradient.

Examples
--------
>>> from onnxcustom import op
>>> op.Softmax(op.Cast([[1, 2, 3]], to=1) / 2, axis=-1)
<Softmax float32[1, 3]>
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from onnxcustom.graph.builder import Value, apply
from onnxcustom.graph.custom_gradient import stop_gradient
from onnxcustom.graph.schemas import Operator, earliest


@dataclass(frozen=True)
class _Function:
    operator: Operator

    def __call__(self, *operands: Any, **attributes: Any) -> Value:
        return apply(self.operator, operands, attributes)[0]

    def many(self, n_outputs: int, /, *operands: Any, **attributes: Any) -> tuple[Value, ...]:
        return apply(self.operator, operands, attributes, n_outputs)


def StopGradient(x: Value) -> Value:
    """Give `x` unchanged, but let no gradient pass. It leaves no node in a graph."""
    return stop_gradient(x)


def __getattr__(op_type: str) -> _Function:
    return _Function(earliest(op_type))
