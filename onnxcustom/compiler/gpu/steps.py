"""One step in each run. No GPU has a kernel for Scan, so the host would hold its state."""

from __future__ import annotations

from onnxcustom.graph import Function, Next, Value, op
from onnxcustom.graph.tensors import assume


def singly(step: Function) -> Function:
    """What `passes.hoisting.scanned` gives, for stacks of just one batch."""
    inputs, batch = dict(step.inputs), {}
    for name, x in step.inputs.items():
        if Next(name) not in step.outputs:
            inputs[name] = Value(x.type.with_shape([1, *x.shape]))
            batch[name] = assume(op.Squeeze(inputs[name], [0]), x.shape)
    outputs = {
        k: y if isinstance(k, Next) else op.Unsqueeze(y, [0]) for k, y in step(batch).items()
    }
    return Function(inputs, outputs)
