"""Other classes in the last layer of a model that scores pixels, which keeps its outputs."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx

from onnxcustom.analysis.pixels import PixelScores, count_channels
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.protos import list_inputs
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.tracing import Graph, trace
from onnxcustom.graph.schemas import read_attribute
from onnxcustom.graph.traits import SHAPE_READERS
from onnxcustom.models.add_classes import make_name, merge_adapter
from onnxcustom.models.graph_surgery import prune
from onnxcustom.models.last_layer import describe_node

_RESIZES = ("Resize", "Upsample")
_KEEP_AXES = (*_RESIZES, "Cast", "Dropout", "Identity")
_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")
_FOR_ANY_WIDTH = (
    *_KEEP_AXES, *_RESHAPES, "Add", "ArgMax", "BatchNormalization", "Div", "Exp", "Log",
    "LogSoftmax", "ReduceMax", "ReduceSum", "Sigmoid", "Softmax", "Sub", "Transpose",
)  # fmt: skip
Slot = tuple[onnx.NodeProto, int, int, bool]
"""A node, its input that has an entry for each class, their axis, and whether they scale with z."""


def with_channels(
    bundle: Bundle, graph: Graph, scores: PixelScores, sources: Sequence[int | None]
) -> Bundle:
    """Give the scores a channel for each of `sources`: an old class, or None for a new one."""
    model, width, count = bundle.structure(), scores.width, len(sources)
    makers = {name: node for node in model.graph.node for name in node.output}
    readers = Counter(name for node in model.graph.node for name in list_inputs(node))
    if scores.axis is None:
        raise _cannot(f"its {scores.name!r} has no axis for them.")
    slots = list(_find_slots(makers, graph, scores.name, scores.axis - 4))
    for node, position, _, _ in slots:
        bundle = merge_adapter(bundle, _trace_back(makers, node.input[position])[-1])
    arrays = {}
    for node, position, axis, scales in slots:
        array = _read_parameter(bundle, makers, graph, name := node.input[position])
        array = array.reshape((1,) * (-axis - array.ndim) + array.shape)
        array = np.repeat(array, width // array.shape[axis], axis)
        if width == 1:  # the sigmoid of z is the softmax of [-z / 2, z / 2]
            half = 1 if scores.is_sigmoid else 0.5
            array = np.concatenate([-half * array, half * array] if scales else [array] * 2, axis)
        # The mean of the old scores is never the highest, so the model decides as it did.
        mean = array.mean(axis, float, keepdims=True).astype(array.dtype)
        if name not in bundle.arrays or readers[name] > 1:
            node.input[position] = name = make_name(f"{node.output[0]}.{position}", bundle)
        parts = [mean if old is None else array.take([old], axis) for old in sources]
        arrays[name] = np.concatenate(parts, axis)
    layers = [node for node, position, _, _ in slots if node.op_type.startswith(("Conv", "Mat"))]
    tail, shapes = list(_list_tail(model, graph, layers)), dict[str, np.ndarray]()
    for node in tail:
        shapes |= _update_sizes(model, node, makers, graph, bundle, (width, count))
    changed = {*arrays, *(node.output[0] for node in (*layers, *tail))}
    infos = [info for info in model.graph.value_info if info.name not in changed]
    del model.graph.value_info[:]
    model.graph.value_info.extend(infos)
    for info in (info for info in model.graph.input if info.name in arrays):
        info.type.tensor_type.ClearField("shape")
        info.type.tensor_type.shape.dim.extend({} for _ in arrays[info.name].shape)
    bundle = prune(bundle.resized(model, arrays | shapes))
    frozen = tuple(name for name in bundle.frozen if name in bundle.arrays and name not in arrays)
    fresh = tuple(arrays) if None in sources else ()
    bundle = replace(bundle, frozen=frozen, widened=tuple(arrays), fresh=fresh)
    return _declare_outputs(bundle, graph, scores, count)


def _cannot(why: str) -> UnsupportedModelError:
    return UnsupportedModelError(
        f"y has other classes than the model, which cannot be given those: {why} Export a float "
        "model that ends in a convolution, or list the model's own classes with classes=."
    )


def _find_slots(
    makers: dict[str, onnx.NodeProto], graph: Graph, name: str, axis: int
) -> Iterator[Slot]:
    """Go back from scores with their classes on a negative axis, to the layers that give them."""
    if (node := makers.get(name)) is None:
        raise _cannot(f"no layer gives {name!r}.")
    kind, settings = node.op_type, {a.name: read_attribute(a) for a in node.attribute}
    if kind in ("Conv", "ConvTranspose") and axis == -3 and settings.get("group", 1) == 1:
        yield node, 1, -4 if kind == "Conv" else -3, True
        if any(node.input[2:]):
            yield node, 2, -1, True
    elif kind == "MatMul" and axis == -1:
        yield node, 1, -1, True
    elif kind == "Add":
        for position, operand in enumerate(node.input):
            if _trace_back(makers, operand)[-1] in graph.stored:
                yield node, position, axis, True
            else:
                yield from _find_slots(makers, graph, operand, axis)
    elif kind == "BatchNormalization" and axis == -3:
        yield from ((node, position, -1, position in (2, 3)) for position in range(1, 5))
        yield from _find_slots(makers, graph, node.input[0], axis)
    elif kind == "Transpose" and "perm" in settings:
        order = settings["perm"]
        yield from _find_slots(makers, graph, node.input[0], order[axis] - len(order))
    elif kind in _KEEP_AXES:
        yield from _find_slots(makers, graph, node.input[0], axis)
    else:
        raise _cannot(f"its scores come from {describe_node(node)}.")


def _trace_back(makers: dict[str, onnx.NodeProto], name: str) -> list[str]:
    """List a tensor, and those that have the same numbers in another shape or type."""
    node = makers.get(name)
    if node is None or node.op_type not in ("Cast", "Identity", "Transpose", *_RESHAPES):
        return [name]
    return [name, *_trace_back(makers, node.input[0])]


def _read_parameter(
    bundle: Bundle, makers: dict[str, onnx.NodeProto], graph: Graph, name: str
) -> np.ndarray:
    *steps, stored = _trace_back(makers, name)
    if stored not in bundle.arrays or bundle.is_quantized(stored):
        raise _cannot(f"its last layer reads {name!r}, which is not stored as floats.")
    array = bundle.arrays[stored]
    for step in reversed(steps):
        if (node := makers[step]).op_type == "Transpose":
            array = array.transpose(node.attribute[0].ints if node.attribute else None)
        elif node.op_type == "Cast":
            to = next(attribute.i for attribute in node.attribute if attribute.name == "to")
            array = array.astype(onnx.helper.tensor_dtype_to_np_dtype(to))
        else:
            array = array.reshape(graph.tensors[step].shape)  # type: ignore[arg-type]
    return array


def _list_tail(
    model: onnx.ModelProto, graph: Graph, layers: list[onnx.NodeProto]
) -> Iterator[onnx.NodeProto]:
    """Yield the nodes that read the layers' scores. Raise if one may single a class out."""
    scores = {layer.output[0] for layer in layers}
    for node in model.graph.node:
        if scores.isdisjoint(list_inputs(node)) or node.op_type in SHAPE_READERS:
            continue
        if node.op_type not in _FOR_ANY_WIDTH:
            raise _cannot(f"its scores go through {describe_node(node)}.")
        if node.op_type != "ArgMax":
            scores.update(node.output)
            yield node


def _update_sizes(
    model: onnx.ModelProto,
    node: onnx.NodeProto,
    makers: dict[str, onnx.NodeProto],
    graph: Graph,
    bundle: Bundle,
    widths: tuple[int, int],
) -> dict[str, np.ndarray]:
    """Make a new constant for a Reshape or a Resize that spells out the number of classes."""
    is_resize = node.op_type == "Resize" and any(node.input[3:])
    if not (is_resize or node.op_type == "Reshape") or any(
        a.name == "axes" for a in node.attribute
    ):
        return {}
    content = graph.tensors[node.input[-1]].type.content or ()
    if not (places := [i for i, n in enumerate(content) if i and n == widths[0]]):
        return {}
    place, owner, position = 1 if is_resize and 1 in places else places[-1], node, -1
    if (joined := makers.get(node.input[-1])) is not None and joined.op_type == "Concat":
        owner, position = joined, 0
        while place >= (length := len(graph.tensors[joined.input[position]].type.content or "?")):
            place, position = place - length, position + 1
    if (sizes := graph.tensors[owner.input[position]].const) is None:
        return {}  # they are read from the scores
    if owner is not node:  # a copy, since an auxiliary output may read those sizes too
        model.graph.node.insert(list(model.graph.node).index(node), owner)
        owner = model.graph.node[list(model.graph.node).index(node) - 1]
        owner.name = owner.output[0] = node.input[-1] = f"{node.output[0]}.sizes"
    owner.input[position] = name = make_name(f"{node.output[0]}.shape", bundle)
    return {name: np.where(np.arange(len(sizes)) == place, widths[1], sizes)}


def _declare_outputs(bundle: Bundle, before: Graph, scores: PixelScores, count: int) -> Bundle:
    """Declare the new shapes, and check that only the number of classes has changed in them."""
    model = bundle.structure()
    try:
        after = trace(bundle)
    except (ValueError, TypeError, UnsupportedModelError) as error:
        raise _cannot(f"its nodes do not take {count} scores ({error}).") from error
    for info in (onnx.ValueInfoProto(name=scores.name), *model.graph.output):
        old, new = (
            [count_channels(x, axis) for axis in range(len(x.type.shape or ()))]
            for x in (before.tensors[info.name], after.tensors[info.name])
        )
        axes = [i for i, (m, n) in enumerate(zip(old, new)) if isinstance(m, int) and m != n]
        is_missed = info.name == scores.name and count != scores.width and axes != [scores.axis]
        if is_missed or len(axes) > 1 or any(new[axis] != count for axis in axes):
            raise _cannot(f"its {info.name!r} would have the shape {tuple(new)}.")
        dims = info.type.tensor_type.shape.dim
        for axis in axes if len(dims) == len(new) else ():
            if dims[axis].HasField("dim_value"):
                dims[axis].dim_value = count
    return replace(bundle, skeleton=model.SerializeToString())
