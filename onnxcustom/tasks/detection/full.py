"""The last nodes of a detector's full export, which give what ``predict`` does."""

from __future__ import annotations

import numpy as np

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.pictures import Resizing
from onnxcustom.frontend.tracing import trace
from onnxcustom.graph import Value, constant, op
from onnxcustom.graph.export import to_model
from onnxcustom.graph.tensors import cast, vector
from onnxcustom.models.graph_surgery import graft
from onnxcustom.tasks.detection import selection
from onnxcustom.tasks.detection.head import Cells, Layout, fixed, halves


def with_final_boxes(
    bundle: Bundle,
    layout: Layout,
    resizing: Resizing,
    classes: np.ndarray,
    confidence: float,
    iou: float,
) -> Bundle:
    """End a model in "boxes", "labels" and "scores", as long as its fullest picture needs."""
    tensors = trace(bundle).tensors
    joints = {f"joint{i}": name for i, name in enumerate([resizing.input, *layout.tensors])}
    inputs = {joint: Value(tensors[name].type) for joint, name in joints.items()}
    by_name = dict(zip(joints.values(), inputs.values()))
    cells = Cells(layout, by_name.__getitem__)
    found = selection.final(cells.corners, cells.scores, confidence, iou, layout.is_one_to_one)
    is_found = cast(found.scores > 0, np.float32)
    boxes = _in_own_pixels(found.boxes, by_name[resizing.input], resizing)
    # The reductions have other operands before opset 13 and 18, so a product and TopK stand in.
    counts = is_found @ np.ones((fixed(found.scores), 1), np.float32)
    most = cast(op.TopK.many(2, op.Reshape(counts, [-1]), [1], axis=0)[0], np.int64)
    outputs = {
        "boxes": boxes * selection.as_column(is_found),
        "labels": op.Gather(constant(classes.tolist()), found.columns),
        "scores": found.scores,
    }
    outputs = {name: op.Slice(x, vector(0), most, [1]) for name, x in outputs.items()}
    return graft(bundle, to_model(inputs, outputs), joints, "detector")


def _in_own_pixels(boxes: Value, pixels: Value, resizing: Resizing) -> Value:
    height, width = (cast(op.Gather(op.Shape(pixels), [axis]), np.float64) for axis in (1, 2))
    laid = resizing.lay_out(height, width, lambda n: cast(cast(n, np.int64), np.float64))
    own, length, offset = (
        cast(op.Concat(x, y, axis=0), np.float32) for y, x in ((height, width), *zip(*laid))
    )
    low, high = (op.Min(op.Relu((x - offset) * (own / length)), own) for x in halves(boxes, 2))
    return op.Concat(low, op.Max(low, high), axis=2)
