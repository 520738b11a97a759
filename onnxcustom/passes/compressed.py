"""Frozen quantized matrices stay compressed, and each is in floats only while a node uses it."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from onnxcustom.graph import op
from onnxcustom.graph.builder import Node, Value, values_of
from onnxcustom.graph.rewriting import rewrite, substitute
from onnxcustom.graph.tensors import assume, cast, total

_LARGE = 256
"""Bytes. Smaller constants are zero points and the like."""


def with_late_dequantization(outputs: Iterable[Value]) -> list[Value]:
    """The same results, with a frozen matrix dequantized anew for each node that reads it.

    Left alone, the runtime would fold the floats into a constant, or compute them once and hold
    them from the forward to the backward pass. So each copy waits for its reader's other operand.
    """
    fixed: dict[Value, bool] = {}
    """The values that are computed from constants alone, and whether any of those is codes."""

    def delay(node: Node) -> tuple[Value, ...] | None:
        fixed.update((x, _is_codes(x)) for x in node.inputs if x.const is not None)
        running = [x for x in node.inputs if x not in fixed]
        if not running:
            fixed.update(dict.fromkeys(node.outputs, any(fixed[x] for x in node.inputs)))
            return None
        matrices = [x for x in node.operands if x is not None and x.type.is_float and fixed.get(x)]
        tensors = [x for x in running if x.type.shape != () and x.type.container is None]
        if not matrices or not tensors or node.bodies:
            return None
        late = dict(zip(matrices, _after(max(tensors, key=lambda x: x.born), matrices)))
        return node.rebuilt(*(x if x is None else late.get(x, x) for x in node.operands))

    outputs = list(outputs)
    return rewrite(outputs, delay) if any(map(_is_codes, values_of(outputs))) else outputs


def _is_codes(x: Value) -> bool:
    array = x.const
    is_narrow = array is not None and array.itemsize == 1 and array.dtype != bool
    return is_narrow and array is not None and array.size >= _LARGE


def _after(event: Value, matrices: list[Value]) -> list[Value]:
    """Copies of the matrices that cannot be computed before `event` is."""
    flat = event if event.type.shape else op.Reshape(event, [-1])
    zero = total(cast(op.Slice(flat, [0], [0]), np.float32))  # of no elements, so never NaN
    known = {}
    for value in values_of(matrices):
        if value.node is None:
            continue
        if value.made_by("DequantizeLinear") and _is_codes(value.node.input):
            scale = value.node.inputs[1]  # there is no Reshape for codes of four bits
            known[scale] = scale + cast(zero, scale.dtype)
        elif _is_codes(codes := value.node.inputs[0]) and codes.dtype in (np.int8, np.uint8):
            shape = np.array(codes.shape) + cast(zero, np.int64)
            known[codes] = assume(op.Reshape(codes, shape), codes.shape)
    return substitute(matrices, known)
