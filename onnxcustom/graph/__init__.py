"""ONNX in, ONNX out: load a model, trace it into values, build on those, and export them."""

from onnxcustom.graph import op
from onnxcustom.graph.builder import Body, Node, Value, constant, placeholder

__all__ = ["Body", "Node", "Value", "constant", "op", "placeholder"]
