"""Quantizing nodes in the forms that the runtime has kernels for."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.rewriting import node_pass, rewrite_if_any
from onnxcustom.graph.tensors import assume, cast, unwrapped

_MOVING = ("MaxPool", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
"""The operators that the runtime carries a quantization through."""


@node_pass(only=lambda node: node.kind == "QuantizeLinear" and node.output.type.dtype == np.int32)
def with_int32_rounding(node: Node) -> Value:
    """Spell out each QuantizeLinear that gives int32, as for the float copy of a bias."""
    return cast(op.Round(node.input / node.inputs[1]), np.int32)


def with_requantized_moves(outputs: Iterable[Value]) -> list[Value]:
    """Quantize signed activations again after each node that only moves them. No number changes.

    The runtime would add these pairs itself. From opset 21 on it types them as int8, then turns
    their zero points into uint8, and fails to load its own graph.
    """
    added: dict[Value, Value] = {}
    """What each new pair was put on."""

    def requantize(node: Node) -> Sequence[Value] | None:
        x = unwrapped(node.input) if node.inputs else None
        if node.kind == "QuantizeLinear" and x in added:  # the file has its own pair here
            return node.rebuilt(added[x], *node.operands[1:])
        if node.kind not in _MOVING or x is None or not _gives_signed_activations(x.node):
            return None
        assert x.node is not None
        settings = x.node.inputs[1:]
        y = op.DequantizeLinear(op.QuantizeLinear(node.output, *settings), *settings)
        added[y] = node.output
        return [assume(y, node.output.type.shape), *node.outputs[1:]]

    return rewrite_if_any(outputs, _gives_signed_activations, requantize)


def _gives_signed_activations(node: Node | None) -> bool:
    """Whether a node dequantizes computed int8 codes, by one constant scale and zero point."""
    if node is None or node.kind != "DequantizeLinear" or len(node.inputs) < 3:
        return False
    codes, *settings = node.inputs
    is_per_tensor = all(x.number is not None for x in settings)
    return is_per_tensor and codes.type.dtype == np.int8 and codes.const is None
