"""One step in each run.

No GPU has a kernel for Scan, so the host would hold its state. On a CPU, a slow step gains nothing
from one: it compiles more slowly, and the runtime packs no matrix that a Scan inside a Scan reads.
"""

from __future__ import annotations

from onnxcustom.analysis.sizes import InputSizes
from onnxcustom.graph import Function, Next, Value, op
from onnxcustom.graph.rewriting import rewrite
from onnxcustom.graph.tensors import assume


def singly(step: Function) -> Function:
    """What `passes.hoisting.scanned` gives, for stacks of just one batch."""
    inputs, batch = dict(step.inputs), {}
    for name, x in step.inputs.items():
        if Next(name) not in step.outputs:
            inputs[name] = Value(x.type.with_shape([1, *x.shape]))
            batch[x] = assume(op.Squeeze(inputs[name], [0]), x.shape)
    # A tensor whose shape is read would be kept until then.
    results = rewrite(step.outputs.values(), InputSizes(inputs.values()).measure, batch)
    pairs = zip(step.outputs, results)
    return Function(
        inputs, {k: y if isinstance(k, Next) else op.Unsqueeze(y, [0]) for k, y in pairs}
    )
