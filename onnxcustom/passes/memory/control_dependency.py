"""Making a node wait for others. The runtime would fold it, merge it or run it as it likes."""

from __future__ import annotations

import numpy as np

from onnxcustom.graph import Value, op
from onnxcustom.graph.builder import apply
from onnxcustom.graph.schemas import earliest
from onnxcustom.graph.tensors import assume, cast, total


def zero_after(*events: Value) -> Value:
    """A float32 zero that cannot be computed before all these tensors are. It reads no element."""
    empties = [cast(op.Slice(op.Reshape(x, [-1]), [0], [0]), np.float32) for x in events]
    return total(op.Concat(*empties, axis=0) if len(empties) > 1 else empties[0])


def delayed(x: Value, zero: Value) -> Value:
    """`x`, once an int64 zero is there. A Reshape copies nothing."""
    if x.type.shape == ():
        return op.Squeeze(delayed(op.Unsqueeze(x, [0]), zero), [0])
    # With the shape that inference would find for it, the node would be dropped as idle.
    unknown = x.type.without_content().with_shape(None)
    (y,) = apply(earliest("Reshape"), [x, op.Shape(x) + zero], {"allowzero": 1}, [unknown])
    return assume(y, x.type.shape)
