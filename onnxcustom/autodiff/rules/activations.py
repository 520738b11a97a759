"""Activations and softmaxes. The rarer ones are expanded from their definitions in the standard."""

from __future__ import annotations

import math

from onnxcustom.autodiff.registry import Gradients, rule
from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.tensors import mask, total


@rule("Relu")
def relu(node: Node, g: Value) -> Value:
    # From the output, so that the input need not be kept.
    return g * mask(node.output > 0, g)


@rule("LeakyRelu")
def leaky_relu(node: Node, g: Value) -> Value:
    return g * (node["alpha"] + (1 - node["alpha"]) * mask(node.input > 0, g))


@rule("PRelu")
def prelu(node: Node, g: Value) -> Gradients:
    x, slope = node.inputs
    below = g * mask(x <= 0, g)
    return g - below + below * slope, below * x


@rule("ThresholdedRelu")
def thresholded_relu(node: Node, g: Value) -> Value:
    return g * mask(node.input > node["alpha"], g)


@rule("Elu")
def elu(node: Node, g: Value) -> Value:
    below = mask(node.input <= 0, g)
    return g * (1 + below * (node.output + (node["alpha"] - 1)))


@rule("Selu")
def selu(node: Node, g: Value) -> Value:
    alpha, gamma = node["alpha"], node["gamma"]
    return g * (gamma + mask(node.input <= 0, g) * (node.output + gamma * (alpha - 1)))


@rule("Celu")
def celu(node: Node, g: Value) -> Value:
    return g * (1 + mask(node.input <= 0, g) * node.output / node["alpha"])


@rule("Sigmoid")
def sigmoid(node: Node, g: Value) -> Value:
    y = node.output
    if (gated := g.made_by("Mul")) is not None:
        # In a gate ``y * v``, the gradient of v has the first product already, and of tanh both.
        return gated.input * y * gated.inputs[1] * (1 - y)
    return g * y * (1 - y)


@rule("HardSigmoid")
def hard_sigmoid(node: Node, g: Value) -> Value:
    y = node.output
    return g * node["alpha"] * mask((y > 0) & (y < 1), g)


@rule("HardSwish")
def hard_swish(node: Node, g: Value) -> Value:
    x = node.input
    gate = op.HardSigmoid(x, alpha=1 / 6, beta=0.5)
    return g * (gate + x * mask(abs(x) < 3, g) * (1 / 6))


@rule("Swish")
def swish(node: Node, g: Value) -> Value:
    gate = op.Sigmoid(node["alpha"] * node.input)
    return g * (gate + node["alpha"] * node.output * (1 - gate))


@rule("Tanh")
def tanh(node: Node, g: Value) -> Value:
    y = node.output
    return g - g * y * y


@rule("Softplus")
def softplus(node: Node, g: Value) -> Value:
    return g * op.Sigmoid(node.input)


@rule("Softsign")
def softsign(node: Node, g: Value) -> Value:
    root = 1 + abs(node.input)
    return g / (root * root)


@rule("Gelu")
def gelu(node: Node, g: Value) -> Value:
    x = node.input
    square = x * x
    if node["approximate"] == "tanh":
        a, b = math.sqrt(2 / math.pi), 0.044715 * math.sqrt(2 / math.pi)
        t = op.Tanh(x * (a + b * square))
        return 0.5 * g * (1 + t + x * (1 - t * t) * (a + 3 * b * square))
    density = op.Exp(-0.5 * square) * (1 / math.sqrt(2 * math.pi))
    return g * (0.5 + 0.5 * op.Erf(x * math.sqrt(0.5)) + x * density)


@rule("Softmax")
def softmax(node: Node, g: Value) -> Value:
    y = node.output
    return y * (g - total(g * y, [node["axis"]], keepdims=True))


@rule("LogSoftmax")
def log_softmax(node: Node, g: Value) -> Value:
    return g - op.Exp(node.output) * total(g, [node["axis"]], keepdims=True)
