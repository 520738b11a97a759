"""Activations in float64, as formulas.

The runtime has no kernels for them. It loads them at a few opsets only, where it falls back on
their definitions, and the working opset is not among those.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from onnxcustom.graph import op
from onnxcustom.graph.builder import Node, Value
from onnxcustom.graph.tensors import softplus


def _leaky(x: Value, slope: Value | float) -> Value:
    return op.Where(x > 0, x, x * slope)


def _elu(x: Value, alpha: float) -> Value:
    return op.Relu(x) + alpha * (op.Exp(op.Where(x > 0, 0, x)) - 1)


_FORMULAS: dict[str, Callable[[Node, Value], Value]] = {
    "Elu": lambda node, x: _elu(x, node["alpha"]),
    "HardSigmoid": lambda node, x: op.Clip(node["alpha"] * x + node["beta"], 0, 1),
    "HardSwish": lambda node, x: x * op.Clip(x / 6 + 0.5, 0, 1),
    "LeakyRelu": lambda node, x: _leaky(x, node["alpha"]),
    "Mish": lambda node, x: x * op.Tanh(softplus(x)),
    "PRelu": lambda node, x: _leaky(x, node.inputs[1]),
    "Selu": lambda node, x: node["gamma"] * _elu(x, node["alpha"]),
    "Softplus": lambda node, x: softplus(x),
    "Softsign": lambda node, x: x / (1 + abs(x)),
    "ThresholdedRelu": lambda node, x: op.Where(x > node["alpha"], x, 0),
}


def runnable(y: Value) -> Value:
    """`y`, or its formula if a float64 activation has just made it."""
    node = y.node
    if node is None or node.kind not in _FORMULAS or y.type.dtype != np.float64:
        return y
    return _FORMULAS[node.kind](node, node.input)
