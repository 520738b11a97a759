"""What a model that takes raw pictures says of them, and where they are augmented."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.pictures import Resizing
from onnxcustom.frontend.tracing import Graph, declared_inputs
from onnxcustom.graph.builder import apply
from onnxcustom.graph.rewriting import substitute
from onnxcustom.graph.schemas import Operator
from onnxcustom.graph.types import Type

RESIZED = "images.resized"
"""The tensor of the pictures at the model's size: uint8, with the channels first."""
AUGMENT = Operator("Augment", "onnxcustom", 1)
"""Random changes, of the ``kinds`` that it lists. Like Dropout, it is only active in training."""
DRAW_MOVES = Operator("DrawMoves", "onnxcustom", 1)
MOVES = "images.moves"
"""The tensor that says where augmentation has moved each picture, for its targets to follow."""


def resizing_of(bundle: Bundle) -> Resizing | None:
    """Find how the nodes of `Images` resize raw pictures. None if the model has no such nodes."""
    if (found := bundle.config.resizing) is None:
        return None
    known = declared_inputs(bundle.structure()).get(found.input)
    # A tool may have cut the nodes off, and kept the metadata.
    return found if known is not None and known.dtype == np.uint8 else None


def with_augmentation(graph: Graph, bundle: Bundle) -> Graph:
    """Send a graph's pictures through an `AUGMENT` node, if the bundle asks for one."""
    if not bundle.augment or RESIZED not in graph.tensors:
        return graph
    x = graph.tensors[RESIZED]
    kinds, known = {"kinds": bundle.augment}, Type(np.dtype(np.float32), (x.shape[0], 4))
    (moves,) = apply(DRAW_MOVES, [x], kinds, [known], "images/moves")
    (y,) = apply(AUGMENT, [x, moves], kinds, [x.type], "images/augment")
    tensors = dict(zip(graph.tensors, substitute(graph.tensors.values(), {x: y}))) | {MOVES: moves}
    return replace(graph, outputs={name: tensors[name] for name in graph.outputs}, tensors=tensors)
