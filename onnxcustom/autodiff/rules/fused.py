"""The runtime's fused transformer layers. Tracing restates them, except for rare settings."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcustom.autodiff.registry import NoGradient, lowering
from onnxcustom.frontend.lowerings.transformer import LAYERS, NotCovered
from onnxcustom.graph import Node, Value
from onnxcustom.graph.schemas import MICROSOFT


@lowering(*LAYERS, domain=MICROSOFT)
def fused_layer(node: Node) -> Sequence[Value]:
    """Say which setting kept the node from being restated."""
    try:
        return LAYERS[node.op_type].lower(node.operands, node.attributes)[: len(node.outputs)]
    except NotCovered as error:
        raise NoGradient(str(error)) from error
