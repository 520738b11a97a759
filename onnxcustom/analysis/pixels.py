"""Where a model scores each pixel: the logits behind its outputs, and how they are laid out."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from onnxcustom.analysis.logits import Scores, find_scores
from onnxcustom.analysis.outputs import feature_axis, float_tensors
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.pictures import RESIZED
from onnxcustom.frontend.tracing import Graph
from onnxcustom.graph.builder import Value, nodes_of
from onnxcustom.graph.rewriting import dependents
from onnxcustom.graph.traits import (
    BINARY_ARITHMETIC,
    BROADCASTING,
    CARRIERS,
    MOVES,
    PRODUCTS,
    REDUCTIONS,
    SOFTMAXES,
    UNARY,
)
from onnxcustom.messages import few

_MOVING = (*CARRIERS, "Resize")
_KEEP_CHANNELS = UNARY | BINARY_ARITHMETIC | SOFTMAXES | {"Resize"}
_NO_LAYERS = (
    UNARY
    | BROADCASTING
    | MOVES
    | REDUCTIONS
    | {"AveragePool", "Concat", "MaxPool", "Pad", "Resize"}
)
_SQUASHING = frozenset({"HardSigmoid", "Sigmoid", "Softmax"})
_BOUNDED = _SQUASHING | {"Clip", "Relu", "Tanh"}
"""Several channels may still compete after these, but a lone one has lost its threshold of 0."""
_USUAL_NAMES = ("logits", "out")
_USUAL_STRIDE, _LARGEST_STRIDE = 32, 64


@dataclass(frozen=True)
class PixelScores:
    """A tensor of logits for each pixel."""

    name: str
    axis: int | None
    """That of the classes: 1 or 3, or None if there is one score and no axis for it."""
    width: int
    is_sigmoid: bool
    """Whether the model scores each channel alone."""


def find_pixel_scores(graph: Graph, names: Container[str], chosen: str | None) -> PixelScores:
    """Find the logits behind the `chosen` tensor or the main output, among those with `names`."""
    named = {value: name for name, value in graph.tensors.items() if name in names}
    if chosen is not None and chosen not in graph.outputs:
        float_tensors(graph, chosen)
    found: dict[Value, tuple[str, PixelScores]] = {}
    for output in graph.outputs if chosen is None else [chosen]:
        scores = _look_behind(graph.tensors[output])
        z = scores.logits
        ranks = (
            (4,) if scores.link == "softmax" else (3, 4)
        )  # a softmax may be over a list of pixels
        while not (z in named and _is_map(z, ranks)) and (node := z.made_by(*CARRIERS)):
            z = node.input
        if z in named and _is_map(z, ranks) and (layout := _find_layout(z, graph)):
            own = PixelScores(named[z], *layout, scores.link == "sigmoid")
            found.setdefault(z, (output, own))
    if not found:
        types = {
            name: str(graph.tensors[name].type) for name in ([chosen] if chosen else graph.outputs)
        }
        raise UnsupportedModelError(
            f"the model gives {types}, and no scores for each pixel. A segmenter gives (rows, "
            "classes, height, width), or has the classes last. Name such a tensor with output=."
        )
    z = _choose_main(found)
    output, main = found[z]
    is_lone = main.width == 1 and not main.is_sigmoid
    if kind := _find_squashing(z, graph, _BOUNDED if is_lone else _SQUASHING):
        raise UnsupportedModelError(
            f"the model's {output!r} is computed from a {kind}, and is neither logits nor their "
            "sigmoid or softmax. Name the logits with output=. They then learn to be high for "
            "their class, whatever the later nodes make of that."
        )
    return main


def _find_squashing(z: Value, graph: Graph, kinds: Container[str]) -> str | None:
    """Name one of these operators, if every way from the last layers to `z` leads through one."""
    varying = dependents([z], list(graph.inputs.values()))
    pending, seen, found = [z], set(), None
    while pending:
        if (x := pending.pop()) in seen:
            continue
        seen.add(x)
        if x.node is not None and x.node.kind in kinds:
            found = x.node.kind
        elif x.node is None or x.node.kind not in _NO_LAYERS or x.node.kind == "Log":
            return None
        else:
            operands = (
                x.node.inputs[:1] if x.node.kind in (*MOVES, "Pad", "Resize") else x.node.inputs
            )
            pending += [y for y in operands if y in varying]
    return found


def _is_map(x: Value, ranks: Container[int]) -> bool:
    shape = x.type.shape or ()
    return x.type.is_float and len(shape) in ranks and shape[2:] != (1, 1)


def _look_behind(output: Value) -> Scores:
    """Look back through a decision, and through a softmax or a sigmoid, resized or scaled."""
    x = output
    while node := x.made_by(*_MOVING):
        x = node.input
    if node := x.made_by("ArgMax", "Greater", "GreaterOrEqual", "Round"):
        return _look_behind(node.input)
    if (node := x.made_by("Mul", "Div")) is not None:
        for shares, factor in (node.inputs, node.inputs[::-1])[: 1 + (node.kind == "Mul")]:
            if (factor.number or 0) > 0 and (inner := _look_behind(shares)).link is not None:
                return inner
    node = x.made_by("Div")
    if node and node.inputs[1].made_by("ReduceSum") and (power := node.input.made_by("Exp")):
        shift = power.input.made_by("Sub")  # a softmax that is spelt out
        is_shifted = shift is not None and shift.inputs[1].made_by("ReduceMax")
        return Scores(shift.input if shift and is_shifted else power.input, "softmax")
    scores = find_scores(x)
    return scores if scores.link is not None else Scores(output)


def _find_layout(z: Value, graph: Graph) -> tuple[int | None, int] | None:
    """Find the axis and the number of the classes. The other axes have the picture's shape."""
    if z.rank == 3:
        return None, 1
    axis = 3 if feature_axis(z) == -1 else 1
    picture = graph.tensors[RESIZED].shape[2:] if RESIZED in graph.tensors else (None, None)
    dims: Any = [*z.shape[1:], *picture]
    if (z.shape[1] == 1) != (z.shape[3] == 1):
        axis = 1 if z.shape[1] == 1 else 3
    elif all(isinstance(n, int) for n in dims):
        first, last = (abs(math.log(h / w * dims[4] / dims[3])) for h, w in (dims[1:3], dims[:2]))
        axis = axis if abs(first - last) < math.log(1.5) else 1 if first < last else 3
    width = count_channels(z, axis)
    return None if width is None else (axis, width)


def count_channels(x: Value, axis: int) -> int | None:
    """Find the size of an axis, going back through each Resize that leaves it unknown."""
    if x.type.shape is None or isinstance(x.shape[axis], int):
        return x.type.shape and x.shape[axis]  # type: ignore[return-value]
    if (node := x.node) is None:
        return None
    sizes = node.optional(3) if node.kind == "Resize" and not node["axes"] else None
    if sizes is not None and sizes.type.content and isinstance(n := sizes.type.content[axis], int):
        return n
    if node.kind == "Transpose" and node["perm"]:
        return count_channels(node.input, node["perm"][axis])
    if node.kind == "Reshape" and (like := node.inputs[1].made_by("Shape")):
        node = like
    elif node.kind not in _KEEP_CHANNELS:
        return None
    return count_channels(node.input, axis) if node.input.rank == x.rank else None


def _choose_main(found: dict[Value, tuple[str, PixelScores]]) -> Value:
    """Tell the main output from features and auxiliary ones, which have fewer layers behind."""
    if usual := [z for z, (output, _) in found.items() if output in _USUAL_NAMES]:
        return usual[0]
    mains = [z for z, (output, _) in found.items() if "aux" not in output.lower()] or list(found)
    depths = {z: sum(node.kind in PRODUCTS for node in nodes_of([z])) for z in mains}
    main = max(mains, key=depths.__getitem__)
    if all(z is main or depths[z] < depths[main] for z in mains):
        return main
    raise UnsupportedModelError(
        f"the model scores pixels in {few([found[z][0] for z in mains])}. Choose one with output=."
    )


def find_stride(graph: Graph) -> int:
    """Find by how much a network shrinks a picture, whose sides should be a multiple of that."""
    strides: dict[Value, int] = {}
    for node in nodes_of(graph.outputs.values()):
        steps = () if node.kind == "ConvTranspose" else node.attributes.get("strides")
        before = max((strides.get(x, 1) for x in node.inputs), default=1)
        strides |= dict.fromkeys(node.outputs, before * max(steps or [1]))
    stride = max(strides.values(), default=1)
    return stride if stride <= _LARGEST_STRIDE else _USUAL_STRIDE
