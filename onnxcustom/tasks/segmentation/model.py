"""The model that a segmenter trains, and the one that it exports with a mask as its output."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from onnxcustom.analysis.pixels import PixelScores, find_pixel_scores, find_stride
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.pictures import Preprocessor, make_resizing
from onnxcustom.frontend.pictures import resizing_of
from onnxcustom.frontend.tracing import Graph, trace
from onnxcustom.graph import Value, constant, op
from onnxcustom.graph.export import to_model
from onnxcustom.graph.tensors import cast, transpose
from onnxcustom.models.channels import with_channels
from onnxcustom.models.graph_surgery import graft, prune
from onnxcustom.models.images import with_images
from onnxcustom.models.recipe import Problem, bundle_of
from onnxcustom.processors.masks import Survey
from onnxcustom.tasks.segmentation.classes import Channels, choose_channels, with_classes
from onnxcustom.tasks.segmentation.geometry import build_decisions

AUGMENT = ("scale", "shift")
LONGEST_SIDE = 640
"""Of the pictures of a model that leaves their size open."""
_STEM = "segmenter"
_VALUES = f"{_STEM}.values"


def build(
    model: Any,
    problem: Problem,
    output: Any,
    survey: Survey,
    declared: Channels | None,
    ignored: Any,
) -> Bundle:
    """Build a model that takes raw pictures, and has a channel for each class."""
    if model is None:
        raise ValueError("OnnxSegmenter needs a model that scores each pixel, such as a U-Net.")

    def fit_to(bundle: Bundle, declared: Channels | None) -> Bundle:
        graph = trace(bundle := _without_mask(bundle))
        scores = find_scores(bundle, graph, output)
        channels, sources = choose_channels(bundle, scores.width, survey, declared, ignored)
        if sources == list(range(max(scores.width, 2))):
            return with_classes(bundle, channels, scores.width)
        return with_classes(with_channels(bundle, graph, scores, sources), channels, len(sources))

    problem = replace(
        problem,
        usual_preprocessing=partial(_choose_size, survey),
        pictures="whole",
        restore_classes=lambda bundle, values: fit_to(bundle, Channels(values)),
    )
    bundle = bundle_of(with_images(model, AUGMENT), problem)
    resizing = resizing_of(bundle)
    assert resizing is not None
    if resizing.mode not in ("stretch", "pad") or resizing.canvas != resizing.size:
        raise ValueError(
            "a mask needs the whole picture at one size, but the model's pictures are cropped, or "
            'keep their proportions. Give Images resize="stretch" or "pad".'
        )
    return fit_to(bundle, declared)


def find_scores(bundle: Bundle, graph: Graph, output: Any) -> PixelScores:
    if not isinstance(output, str | None):
        raise ValueError(f"output must name the one tensor of scores, not {output!r}.")
    names = {name for node in bundle.structure().graph.node for name in node.output}
    return find_pixel_scores(graph, names, output)


def _choose_size(survey: Survey, bundle: Bundle) -> Preprocessor:
    """Take the median size of the pictures, within a limit, where the model leaves it open."""
    sides, stride = np.median(list(survey.sizes.elements()), axis=0), find_stride(trace(bundle))
    sides = sides * min(1, LONGEST_SIDE / sides.max())
    height, width = (stride * max(1, round(side / stride)) for side in sides)
    return Preprocessor(make_resizing("stretch", (height, width)))


def with_classes_first(z: Value, axis: int | None) -> Value:
    if axis is None:
        return op.Unsqueeze(z, [1])
    return z if axis == 1 else transpose(z, [0, 3, 1, 2])


def with_mask(
    bundle: Bundle, logits: str, axis: int | None, shape: tuple[int, ...], classes: np.ndarray
) -> Bundle:
    """Put the mask, at the pictures' own size, before the model's own outputs."""
    tensors, resizing = trace(bundle).tensors, resizing_of(bundle)
    assert resizing is not None
    z, pixels = (Value(tensors[name].type) for name in (logits, resizing.input))
    # Unsqueeze has changed between opsets, and the sizes may not be known from the graph.
    x = op.Reshape(z if axis is None else with_classes_first(z, axis), [-1, *shape])
    columns = build_decisions(cast(x, np.float32), pixels, (shape[1], shape[2]), resizing)
    name, values, own = "mask", constant(classes), bundle.structure().graph.output
    while name in tensors:
        name += "_"
    inputs, outputs = {"z": z, "pixels": pixels}, {name: op.Gather(values, columns)}
    tail = to_model(inputs, outputs, names={_VALUES: values})
    joints = {f"kept{i}": info.name for i, info in enumerate(own)}
    bundle = graft(bundle, tail, joints | {"z": logits, "pixels": resizing.input}, _STEM)
    model = bundle.structure()
    for dim, side in zip(model.graph.output[0].type.tensor_type.shape.dim[1:], pixels.shape[1:]):
        dim.dim_param = str(side)
    model.graph.output.extend(own)
    return replace(bundle, skeleton=model.SerializeToString())


def _without_mask(bundle: Bundle) -> Bundle:
    """Undo `with_mask`, so that an export can be trained further."""
    if _VALUES not in bundle.arrays:
        return bundle
    model = bundle.structure()
    del model.graph.output[0]
    classes = bundle.arrays[_VALUES].astype(int)
    return prune(replace(bundle, skeleton=model.SerializeToString(), classes=classes))
