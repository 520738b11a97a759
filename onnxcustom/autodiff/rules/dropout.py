"""Dropout, as the node itself asks: active only if its `training_mode` input is true."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxcustom.autodiff.registry import lowering, rule
from onnxcustom.graph import Node, Value, constant, op
from onnxcustom.graph.tensors import cast, expand_like, mask


@rule("Dropout")
def dropout(node: Node, g: Value, _: None) -> Value:
    ratio, training = node.optional(1), node.inputs[-1]
    dropped = mask(training, g) * (0.5 if ratio is None else cast(ratio, g.dtype))
    return g * mask(node.outputs[1], g) / (1 - dropped)


@lowering("Dropout")
def with_mask(node: Node) -> Sequence[Value] | None:
    """The rule needs the very mask that was drawn, so the node must have that output."""
    x, training = node.input, node.optional(2)
    if training is None or (training.const is not None and not training.const.item()):
        return x, expand_like(constant(np.True_), x)
    return op.Dropout.many(2, *node.operands, **node.attributes) if len(node.outputs) < 2 else None
