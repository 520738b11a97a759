"""A detector made ready to train: cut off after its last convolutions, with y's classes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import onnx

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.config import Config
from onnxcustom.bundle.validation import opset_of
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.tracing import trace
from onnxcustom.graph import Value
from onnxcustom.graph.export import to_model
from onnxcustom.graph.tensors import cast, unwrapped
from onnxcustom.graph.types import Type
from onnxcustom.models.graph_surgery import cut_tail, prune
from onnxcustom.models.interface import UNKNOWN
from onnxcustom.models.recipe import Problem, Recipe, bundle_of
from onnxcustom.tasks.detection import formats
from onnxcustom.tasks.detection.finding import find_head
from onnxcustom.tasks.detection.head import Cells, Layout, fixed

OLDEST_OPSET = 11
Choose = Callable[[Config, int], tuple[list[Any], list[int | None]]]
"""From the model's files and number of classes to the new classes, and the old column of each."""


@dataclass(repr=False, eq=False)
class RawHead(Recipe):
    """The innermost recipe of a detector. The nodes that it cuts off are the source's ``tail``."""

    model: Any
    choose: Choose

    def build(self, problem: Problem) -> Bundle:
        if problem.is_under_head:
            raise ValueError("a detector gets y's classes by itself. Pass it without Head.")
        bundle = bundle_of(self.model, problem)
        if (opset := opset_of(bundle.structure()) or 0) < OLDEST_OPSET:
            raise UnsupportedModelError(
                f"the detector has opset {opset}, but NMS needs {OLDEST_OPSET}. Export it with a "
                "later one, or use onnx.version_converter."
            )
        if (stored := bundle.config.detector) is None:
            layout, known = find_head(bundle)
            bundle, tail = _cut(bundle.with_config(detector=asdict(layout)), layout)
            bundle = replace(bundle, source={**bundle.source, "tail": tail, "formats": known})
        else:  # it ends in nodes of ours
            bundle, _ = _cut(bundle, layout := Layout.of(stored))
            bundle = bundle if "tail" in bundle.source else replace(bundle, source=UNKNOWN)
        width = fixed(trace(bundle).outputs[layout.levels[0][-1]])
        count = width // layout.n_anchors - layout.first_class
        classes, columns = self.choose(bundle.config, count)
        bundle = _with_columns(bundle, layout, columns, count)
        if len(columns) != count and "tail" in bundle.source:
            bundle = replace(bundle, source={**bundle.source, "tail": _new_tail(bundle, layout)})
        fresh = bundle.widened if None in columns else ()
        return replace(bundle, classes=np.array(classes), fresh=fresh)


def _cut(bundle: Bundle, layout: Layout) -> tuple[Bundle, bytes]:
    return cut_tail(bundle, layout.tensors, {k: x.type for k, x in trace(bundle).tensors.items()})


def _with_columns(
    bundle: Bundle, layout: Layout, columns: Sequence[int | None], count: int
) -> Bundle:
    """Give the class layers these of their `count` columns. A new one is the mean of them all."""
    model, tensors, arrays = bundle.structure(), trace(bundle).tensors, {}
    last = {level[-1] for level in layout.levels}
    layers = [node for node in model.graph.node if last.intersection(node.output)]
    if list(columns) == list(range(count)):
        own = (name for node in layers for name in node.input[1:] if name in bundle.arrays)
        return replace(bundle, widened=tuple(own))
    reads, first = [name for node in model.graph.node for name in node.input], layout.first_class
    rows = [*range(first), *(first + (count if i is None else i) for i in columns)]
    for node in layers:
        for position, name in enumerate(node.input[1:], 1):
            if (old := unwrapped(tensors[name]).const) is None:
                raise UnsupportedModelError(
                    f"the weights of the class layer {node.name!r} are not stored as plain floats, "
                    "so it cannot get other classes. Start from the model's float export."
                )
            by_anchor = old.reshape(layout.n_anchors, -1, *old.shape[1:])
            mean = by_anchor[:, first:].mean(1, float, keepdims=True).astype(old.dtype)
            if name not in bundle.arrays or reads.count(name) > 1:  # exporters share equal ones
                node.input[position] = f"{node.output[0]}.{'weight' if position == 1 else 'bias'}"
            new = np.concatenate([by_anchor, mean], 1)[:, rows]
            arrays[node.input[position]] = new.reshape(-1, *old.shape[1:])
    for info in (*model.graph.output, *model.graph.value_info):
        if info.name in last and info.type.tensor_type.shape.dim:
            info.type.tensor_type.shape.dim[1].dim_value = layout.n_anchors * len(rows)
    bundle = replace(bundle.resized(model, arrays), widened=tuple(arrays))
    return prune(bundle)


def _new_tail(bundle: Bundle, layout: Layout) -> bytes:
    """Build the source's outputs anew, for the number of classes that the bundle has now."""
    old, known = onnx.ModelProto.FromString(bundle.source["tail"]), bundle.source["formats"]
    if known is None:
        raise UnsupportedModelError(
            "y has another number of classes than the detector, whose last nodes choose its "
            "detections in a way that cannot be rewritten for those. Export it without NMS."
        )
    now, inputs = trace(bundle).outputs, {}
    for info in (info for info in old.graph.input if info.name in now):
        was = Type.from_proto(info.type)
        rows, _, *grid = was.shape or [None] * 4
        inputs[info.name] = Value(was.with_shape([rows, now[info.name].shape[1], *grid]))
    cells, declared = Cells(layout, inputs.__getitem__), {x.name: x for x in old.graph.output}
    outputs = {
        name: cast(formats.build(cells, *entry), Type.from_proto(declared[name].type).dtype)
        for name, entry in known.items()
    }
    tail = to_model(inputs, outputs)
    for info in tail.graph.output:  # sizes that vary keep their names
        olds = declared[info.name].type.tensor_type.shape.dim
        for dim, before in zip(info.type.tensor_type.shape.dim, olds):
            if not dim.dim_value:
                dim.CopyFrom(before)
    return bytes(tail.SerializeToString())
