"""Values, operators and types: the expression graphs that all else is written in."""

from onnxcustom.graph import op
from onnxcustom.graph.builder import Body, Node, Value, constant, placeholder

__all__ = ["Body", "Node", "Value", "constant", "op", "placeholder"]
