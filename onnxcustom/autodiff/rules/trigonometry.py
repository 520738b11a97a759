"""Circular and hyperbolic functions."""

from __future__ import annotations

from onnxcustom.autodiff.registry import rule
from onnxcustom.autodiff.rules.arithmetic import over_root
from onnxcustom.graph import Node, Value, op


@rule("Sin")
def sin(node: Node, g: Value) -> Value:
    return g * op.Cos(node.input)


@rule("Cos")
def cos(node: Node, g: Value) -> Value:
    return -g * op.Sin(node.input)


@rule("Tan")
def tan(node: Node, g: Value) -> Value:
    y = node.output
    return g * (1 + y * y)


@rule("Asin")
def asin(node: Node, g: Value) -> Value:
    x = node.input
    return over_root(g, op.Sqrt(1 - x * x))


@rule("Acos")
def acos(node: Node, g: Value) -> Value:
    return -asin(node, g)


@rule("Atan")
def atan(node: Node, g: Value) -> Value:
    x = node.input
    return g / (1 + x * x)


@rule("Sinh")
def sinh(node: Node, g: Value) -> Value:
    return g * op.Cosh(node.input)


@rule("Cosh")
def cosh(node: Node, g: Value) -> Value:
    return g * op.Sinh(node.input)


@rule("Asinh")
def asinh(node: Node, g: Value) -> Value:
    x = node.input
    return g / op.Sqrt(x * x + 1)


@rule("Acosh")
def acosh(node: Node, g: Value) -> Value:
    x = node.input
    return over_root(g, op.Sqrt(x * x - 1))


@rule("Atanh")
def atanh(node: Node, g: Value) -> Value:
    x = node.input
    return g / (1 - x * x)
