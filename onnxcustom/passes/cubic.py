"""A cubic Resize that the runtime's optimizer leaves in its layout.

The optimizer moves a Transpose past a Resize, though with the channels last the cubic kernel cannot
shrink an image. In the user's own file, a Resize of a weight is folded away before that can matter.
"""

from __future__ import annotations

from onnxcustom.graph import op
from onnxcustom.graph.builder import Node, Value
from onnxcustom.graph.rewriting import node_pass
from onnxcustom.graph.tensors import assume


@node_pass(only=lambda node: node.kind == "Resize" and node["mode"] == "cubic")
def with_cubic_layout(node: Node) -> Value:
    """Put a node that no Transpose is moved past before each cubic Resize."""
    x = node.input
    same = assume(op.Reshape(op.Flatten(x, axis=0), op.Shape(x), allowzero=1), x.type.shape)
    return node.rebuilt(same, *node.operands[1:])[0]
