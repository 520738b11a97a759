"""Whether a network gains from the passes for images at all."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxcustom.graph.builder import Node, Value, nodes_of, values_of
from onnxcustom.graph.rewriting import dependents
from onnxcustom.passes.images.depthwise import suits_blocks
from onnxcustom.passes.images.layout import RESTORED
from onnxcustom.passes.images.windows import trained_window


def is_for_images(outputs: Sequence[Value], block_size: Callable[[], int | None]) -> bool:
    """Whether there are images, and the passes can take every convolution after the first weight.

    One that stayed would have its images transposed four times, which costs more than is saved.
    """

    def stays(node: Node) -> bool:
        if trained_window(node) is None:
            return True
        return node["group"] != 1 and not (suits_blocks(node) and block_size())

    nodes = nodes_of(outputs)
    if not any(n.kind in ("Conv", "MaxPool") or n.name == RESTORED for n in nodes):
        return False
    layers = [n for n in nodes if n.kind == "Conv"]
    if not (staying := [node.input for node in layers if stays(node)]):
        return True
    inputs = [v for v in values_of(staying) if v.is_input]
    weights = [v for v in inputs if v.type.shape and all(isinstance(n, int) for n in v.shape)]
    return dependents(staying, weights).isdisjoint(staying)
