"""What a model that takes raw pictures says of them, and where they are augmented."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, replace

import onnx

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.frontend.tracing import Graph
from onnxcustom.graph.builder import apply
from onnxcustom.graph.resampling import FILTERS
from onnxcustom.graph.rewriting import substitute
from onnxcustom.graph.schemas import Operator
from onnxcustom.messages import brief

RESIZED = "images.resized"
"""The tensor of the pictures at the model's size: uint8, with the channels first."""
AUGMENT = Operator("Augment", "onnxcustom", 1)
"""Random changes, of the ``kinds`` that it lists. Like Dropout, it is only active in training."""
_KEY = "onnxcustom.images"


@dataclass(frozen=True)
class Resizing:
    """How the pictures of one input are brought to the model's size.

    One that has this size is left as it is. Any other is resized to the canvas, of which the middle
    is kept. The model's own nodes do that, and so does the reading of files, which must agree.
    """

    input: str
    size: tuple[int, int]
    """The height and the width."""
    canvas: tuple[int, int]
    keep_aspect: bool
    """Whether a picture grows past the canvas on one side, in place of being stretched to it."""
    filter: str

    def record_in(self, model: onnx.ModelProto) -> None:
        """Write it into the metadata, so that an export reads files too when it is loaded again."""
        model.metadata_props.add(key=_KEY, value=json.dumps(asdict(self)))


def resizing_of(model: onnx.ModelProto) -> Resizing | None:
    """None, unless the model takes raw pictures through the nodes of `Images`."""
    text = next((entry.value for entry in model.metadata_props if entry.key == _KEY), None)
    if text is None:
        return None
    try:
        found = Resizing(**json.loads(text))
        (height, width), (tall, wide) = map(int, found.size), map(int, found.canvas)
        if found.filter not in FILTERS or not (0 < height <= tall and 0 < width <= wide):
            raise ValueError(text)
    except (ValueError, TypeError) as error:
        raise ValueError(f"the model's metadata {_KEY!r} is damaged: {brief(text)}") from error
    inputs = {info.name: info.type.tensor_type for info in model.graph.input}
    if found.input not in inputs or inputs[found.input].elem_type != onnx.TensorProto.UINT8:
        return None  # a tool has cut the nodes off, and kept the metadata
    return replace(found, size=(height, width), canvas=(tall, wide))


def with_augmentation(graph: Graph, bundle: Bundle) -> Graph:
    """The graph in which the pictures go through an `AUGMENT` node, if the bundle asks for one."""
    if not bundle.augment or RESIZED not in graph.tensors:
        return graph
    x = graph.tensors[RESIZED]
    (y,) = apply(AUGMENT, [x], {"kinds": bundle.augment}, [x.type], "images/augment")
    tensors = dict(zip(graph.tensors, substitute(graph.tensors.values(), {x: y})))
    return replace(graph, outputs={name: tensors[name] for name in graph.outputs}, tensors=tensors)
