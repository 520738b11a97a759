"""Finding a detector's head in its graph, and proving what it means.

The last convolutions suggest a few layouts. Random numbers are put in their place, and a layout is
believed only if the model's own last nodes make the same boxes and scores of those.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import permutations
from typing import Any, NamedTuple

import numpy as np
import onnx

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.protos import list_inputs
from onnxcustom.compiler.pipeline import Target
from onnxcustom.compiler.program import Program
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.tracing import Graph, declared_inputs, trace
from onnxcustom.graph import Function, Value, placeholder
from onnxcustom.graph.builder import nodes_of
from onnxcustom.graph.rewriting import dependents, substitute
from onnxcustom.graph.traits import MATRIX_PRODUCTS
from onnxcustom.messages import few
from onnxcustom.models.images import Slot
from onnxcustom.models.last_layer import describe_node
from onnxcustom.tasks.detection import formats
from onnxcustom.tasks.detection.formats import Format
from onnxcustom.tasks.detection.head import ANCHORS, BEFORE_CLASSES, CENTRES, SIDES, Cells, Layout

_PROBE_SIDES = 256, 320
_NMS = "NonMaxSuppression"
_TABLE_WIDTH = 6
_LEAST_SHARED = 0.8
"""Of two tables of detections. Exporters keep the classes apart in NMS by shifting their boxes,
which does not part the huge ones that random numbers give."""


class Found(NamedTuple):
    layout: Layout
    formats: dict[str, Format] | None
    """That of each output. None if one of them is in no known format."""


def find_head(bundle: Bundle) -> Found:
    """Find the layout of a detector, or raise with what the model has instead."""
    model = bundle.structure()
    slot = Slot.of(model)
    if others := declared_inputs(model).keys() - {slot.name}:
        raise _refusal(f"beside the pictures it takes {few(sorted(others))}")
    sides = [n if isinstance(n, int) else usual for n, usual in zip(slot.sides, _PROBE_SIDES)]
    row = [*sides, slot.channels or 3] if slot.channels_last else [slot.channels or 3, *sides]
    shape = [slot.rows if isinstance(slot.rows, int) else 1, *row]
    graph = trace(bundle, {slot.name: placeholder(slot.dtype, shape)})
    grids: dict[Any, list[str]] = {}
    for name in _find_last_convolutions(model, graph):
        grids.setdefault(graph.tensors[name].shape[2:], []).append(name)
    levels = [grids[key] for key in sorted(grids, reverse=True)]
    strides = [2.0 ** round(np.log2(sides[0] / key[0])) for key in sorted(grids, reverse=True)]
    probe = _Probe(graph, [name for level in levels for name in level])
    kinds = {node.kind for node in probe.nodes}
    proved = [
        Found(
            replace(x, is_one_to_one="TopK" in kinds and _NMS not in kinds), probe.match_outputs(x)
        )
        for x in _suggest_layouts(levels, strides, probe)
        if probe.decodes_as(x)
    ]
    if proved:  # with one class, only the outputs' format tells it from the objectness
        return min(proved, key=lambda found: found.formats is None)
    widths = [[probe.raw[name].shape[1] for name in level] for level in levels]
    raise _refusal(
        f"its last convolutions have {few(widths)} channels for the strides {few(strides)}, and "
        f"its outputs {few([f'{k}: {x.type}' for k, x in graph.outputs.items()])} are not boxes "
        "and scores as any of those decode them"
    )


def _refusal(found: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        "OnnxDetector trains the heads of YOLOv5, YOLOv8, YOLO11, YOLO26 and YOLOX, in floats and "
        f"for boxes alone. This model's is not one: {found}. For another head, write its loss and "
        "use OnnxLearner."
    )


def _find_last_convolutions(model: onnx.ModelProto, graph: Graph) -> list[str]:
    """Name the convolutions whose numbers reach the outputs through no other layer."""
    makers = {name: node for node in model.graph.node for name in node.output}
    pending, seen, found = [x.name for x in reversed(model.graph.output)], set(), []
    while pending:
        node = makers.get(name := pending.pop())
        if name in seen or node is None or node.op_type == "Shape":
            continue
        seen.add(name)
        is_layer = node.op_type in (*MATRIX_PRODUCTS, "Conv") and not _is_expectation(node, makers)
        if is_layer and node.op_type == "Conv" and _has_grid(graph.tensors[name]):
            found.append(name)
        elif is_layer:
            raise _refusal(
                f"its outputs come from {describe_node(node)}, and not from a convolution over a "
                "grid. A transformer's, such as DETR's, do"
            )
        else:
            pending += reversed(list_inputs(node))
    if not found:
        raise _refusal("no convolution leads to its outputs")
    return found


def _is_expectation(node: onnx.NodeProto, makers: Mapping[str, onnx.NodeProto]) -> bool:
    """Tell whether a product only takes the mean of a distribution."""
    before = makers.get(node.input[0])
    while before is not None and before.op_type in ("Transpose", "Reshape", "Cast"):
        before = makers.get(before.input[0])
    return before is not None and before.op_type == "Softmax"


def _has_grid(x: Value) -> bool:
    shape = x.type.shape or ()
    return len(shape) == 4 and all(isinstance(n, int) for n in shape)


def _suggest_layouts(
    levels: Sequence[Sequence[str]], strides: Sequence[float], probe: _Probe
) -> Iterator[Layout]:
    widths = {tuple(probe.raw[name].shape[1] for name in level) for level in levels}
    if len(widths) > 1 or len(width := widths.pop()) > 3:
        return
    if len(width) == 1:
        yield from _suggest_anchors(Layout(ANCHORS, levels, strides), probe)
    for order in permutations(range(len(width))) if len(width) > 1 else ():
        roles, (box, second, *_) = (
            [[x[i] for i in order] for x in levels],
            [width[i] for i in order],
        )
        if len(width) == 2 and box % 4 == 0:
            yield Layout(SIDES, roles, strides)
        elif (len(width), box, second) == (3, 4, 1):
            yield Layout(CENTRES, roles, strides)


def _suggest_anchors(layout: Layout, probe: _Probe) -> Iterator[Layout]:
    """Solve for the anchors, as the sizes that the model gives over those for anchors of 1."""
    grids = [probe.raw[name] for name in layout.tensors]
    width, counts = grids[0].shape[1], np.array([x[0, 0].size for x in grids])
    for table in probe.dense:
        n_anchors = table.shape[1] // counts.sum()
        if table.shape[1:] != (n_anchors * counts.sum(), width / max(n_anchors, 1)):
            continue
        if table.shape[2] > BEFORE_CLASSES:
            units = replace(layout, anchors=np.ones((len(grids), n_anchors, 2)).tolist())
            (own,) = probe.build(units, [("dense", "centre and size", True, True)])
            ratios = np.split((table / own)[0, :, 2:4], n_anchors * counts.cumsum()[:-1])
            anchors = [np.median(x.reshape(n_anchors, -1, 2), axis=1) for x in ratios]
            yield replace(layout, anchors=np.array(anchors, float).round(4).tolist())


class _Probe:
    """What the model's last nodes make of random numbers in place of these tensors."""

    def __init__(self, graph: Graph, names: Sequence[str]) -> None:
        rng, real = np.random.default_rng(0), list[Any](graph.tensors[name] for name in names)
        self.raw = {k: rng.normal(-1, 1, x.shape).astype(x.dtype) for k, x in zip(names, real)}
        self._inputs = {name: Value(x.type) for name, x in zip(names, real)}
        self._is_rough = any(x.dtype.itemsize < 4 for x in real)
        after = dependents(graph.outputs.values(), real)
        self.nodes = [n for n in nodes_of(graph.outputs.values()) if n.output in after]
        inner = [y for node in self.nodes for y in node.outputs if y.type.is_float]
        values = [*graph.outputs.values(), *inner]
        values = substitute(values, dict(zip(real, self._inputs.values())))
        pictures: Any = graph.inputs
        blank = {name: np.zeros(x.shape, x.dtype) for name, x in pictures.items()}
        function = Function({**graph.inputs, **self._inputs}, dict(enumerate(values))).pruned()
        results = list(Program(function, Target())(blank | self.raw).values())
        self.outputs = dict(zip(graph.outputs, results))
        self.dense = [x for x in results if np.ndim(x) == 3]

    def build(self, layout: Layout, listed: Sequence[Format]) -> list[np.ndarray]:
        """Compute these formats, if the tensors have this layout."""
        cells = Cells(layout, self._inputs.__getitem__)
        outputs = {i: formats.build(cells, *entry) for i, entry in enumerate(listed)}
        return list(Program(Function(self._inputs, outputs), Target())(self.raw).values())

    def decodes_as(self, layout: Layout) -> bool:
        """Tell whether a tensor starts with this layout's boxes, and one ends with its scores."""
        codings = [("dense", name, False, False) for name in ("centre and size", "corners", "raw")]
        *decoded, raw = self.build(layout, codings)
        if layout.kind == CENTRES and any(
            self._agree(raw.swapaxes(1, 2), x) for x in self.outputs.values()
        ):
            return True  # YOLOX leaves the decoding to its server
        theirs = [view for x in self.dense for view in (x, x.swapaxes(1, 2))]
        scores = decoded[0][:, 4 + (layout.kind != SIDES) :]
        has_boxes = any(self._agree(ours[:, :4], x[:, :4]) for ours in decoded for x in theirs)
        return has_boxes and any(self._agree(scores, x[:, -scores.shape[1] :]) for x in theirs)

    def _agree(self, ours: np.ndarray, theirs: np.ndarray) -> bool:
        """Compare all but a few numbers, since half floats round small sizes away."""
        if ours.shape != np.shape(theirs):
            return False
        slack = 2e-2 if self._is_rough else 1e-3
        is_near = np.isclose(ours, theirs, slack, slack)
        return bool(is_near.mean() >= (0.998 if self._is_rough else 1))

    def match_outputs(self, layout: Layout) -> dict[str, Format] | None:
        """Find the format of each output, if all have one."""
        listed = [
            *formats.list_dense(layout),
            *formats.list_levels(layout),
            *self._list_tables(layout),
        ]
        built, found = self.build(layout, listed), {}
        for name, theirs in self.outputs.items():
            shares = [
                _share_of_rows(ours, theirs) if entry[0] == "table" else self._agree(ours, theirs)
                for entry, ours in zip(listed, built)
            ]
            if max(shares) < _LEAST_SHARED:
                return None
            found[name] = listed[int(np.argmax(shares))]
        return found

    def _list_tables(self, layout: Layout) -> Iterator[Format]:
        """Suggest how the outputs that list detections choose them, from the nodes' constants."""
        ious = [n.inputs[3] for n in self.nodes if n.kind == _NMS and len(n.inputs) > 3]
        limits = [n.inputs[1] for n in self.nodes if n.kind in ("Greater", "GreaterOrEqual")]
        limits += [n.inputs[4] for n in self.nodes if n.kind == _NMS and len(n.inputs) > 4]
        confidences = {x.number for x in limits if x.number is not None} or {0.0}
        n_cells = layout.n_anchors * sum(self.raw[name][0, 0].size for name, *_ in layout.levels)
        for shape in map(np.shape, self.outputs.values()):
            if shape[2:] == (_TABLE_WIDTH,):
                yield "table", None if shape[1] == n_cells else shape[1]
                for iou in {x.number for x in ious if x.number is not None}:
                    for confidence in confidences:
                        yield from (("table", shape[1], confidence, iou, x) for x in (False, True))


def _share_of_rows(ours: np.ndarray, theirs: np.ndarray) -> float:
    if ours.shape != np.shape(theirs):
        return 0
    is_same = np.isclose(ours[0, :, None], theirs[0], 5e-3, [0.5] * 4 + [0, 0]).all(axis=2)
    return float(min(is_same.any(axis).mean() for axis in (0, 1)))
