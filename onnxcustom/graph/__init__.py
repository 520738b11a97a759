"""Values, operators and types: the expression graphs that all else is written in."""

from onnxcustom.graph import op
from onnxcustom.graph.builder import Body, Node, Value, constant, placeholder
from onnxcustom.graph.function import Function, Next, Values

__all__ = ["Body", "Function", "Next", "Node", "Value", "Values", "constant", "op", "placeholder"]
