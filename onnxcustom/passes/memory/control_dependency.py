"""Control dependencies, which ONNX lacks. Without them the runtime reorders nodes at will."""

from __future__ import annotations

import numpy as np

from onnxcustom.graph import Value, op
from onnxcustom.graph.builder import apply
from onnxcustom.graph.schemas import earliest
from onnxcustom.graph.tensors import assume, cast, total


def make_control_token(*events: Value) -> Value:
    """Make a float32 zero that cannot be computed before these tensors are. It reads no element."""
    empties = [cast(op.Slice(op.Reshape(x, [-1]), [0], [0]), np.float32) for x in events]
    return total(op.Concat(*empties, axis=0) if len(empties) > 1 else empties[0])


def wait_for(x: Value, token: Value) -> Value:
    """Delay `x` until a control token, cast to int64, is computed. A Reshape copies nothing."""
    if x.type.shape == ():
        return op.Squeeze(wait_for(op.Unsqueeze(x, [0]), token), [0])
    # With the shape that inference would find for it, the node would be dropped as idle.
    unknown = x.type.without_content().with_shape(None)
    (y,) = apply(earliest("Reshape"), [x, op.Shape(x) + token], {"allowzero": 1}, [unknown])
    return assume(y, x.type.shape)
