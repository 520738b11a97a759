"""More classes in a model's own last layer, so that it keeps its outputs and their names."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from onnxcustom.analysis.logits import find_scores
from onnxcustom.analysis.outputs import float_tensors
from onnxcustom.bundle.bundle import Bundle, factors
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.tracing import Graph, trace
from onnxcustom.graph import Value
from onnxcustom.graph.schemas import read_attribute
from onnxcustom.messages import few
from onnxcustom.models.class_names import add_labels, split_classes
from onnxcustom.models.graph_surgery import prune
from onnxcustom.models.last_layer import (
    LOOKUPS,
    OutputLayer,
    cannot_add_classes,
    describe_node,
    find_output_layer,
)
from onnxcustom.models.recipe import Problem

Arrays = dict[str, np.ndarray]


def add_classes(
    bundle: Bundle, problem: Problem, output: str | None, given: Sequence[Any] | None
) -> Bundle:
    """Give a bundle a column for each class that y adds. `given` names the old columns."""
    graph, model = trace(bundle), bundle.structure()
    float_tensors(graph, output)
    layer = find_output_layer(model, bundle, output)
    bundle = merge_adapter(bundle, next(iter(layer.axes)))
    arrays = dict(_read_parameters(bundle, layer))
    width = next(arrays[name].shape[axis] for name, axis in layer.axes.items())
    scores = [graph.outputs[name] for name in float_tensors(graph) if name in layer.tensors]
    last = problem.last_layer(max((len(x.type.shape or ()) for x in scores), default=0) or 2)
    known = [] if bundle.classes is None or not bundle.widened else bundle.classes.tolist()
    if given is not None and known[: len(given)] == list(given):
        given = None  # an adapter has named them, and added its own
    if last.labels is not None:
        old, new = split_classes(bundle, max(width, 2), last.labels, given)
        bundle = add_labels(bundle, old, new, given=given is not None)
        # So that the order of classes= cannot move an old class. y may spell accents otherwise.
        if bundle.classes is not None or {*last.labels.tolist()} <= {*old, *new}:
            bundle = replace(bundle, classes=np.array([*old, *new]))
    elif last.link == "multilabel" and last.width >= width:
        old, new = list(range(width)), list(range(width, last.width))
        bundle = add_labels(bundle, old, new, given=False)
    else:
        raise ValueError(
            "Head: keep_classes is for a classifier, whose y has a label for each row, or a column "
            f"for each of the model's {width} labels and then for the new ones."
        )
    bundle = replace(
        bundle,
        widened=tuple(layer.axes),
        frozen=tuple(name for name in bundle.frozen if name not in layer.axes),
    )
    if not new:
        return bundle
    if len(old) == 2 and last.labels is not None:
        arrays = _split_binary(model, layer, graph, arrays, width)
    if joins := layer.nodes("Concat"):
        raise cannot_add_classes(f"its scores are joined by {describe_node(joins[0])}.")
    for name, axis in layer.axes.items():
        # The mean of the old scores is never the highest, so the model decides as it did.
        mean = arrays[name].mean(axis, float, keepdims=True).astype(arrays[name].dtype)
        arrays[name] = np.concatenate([arrays[name], mean.repeat(len(new), axis)], axis)
    arrays |= _extend_labels(model, layer, bundle, old, new)
    arrays |= _update_reshapes(layer, bundle, graph, (width, count := len(old) + len(new)))
    bundle = bundle.resized(model, arrays)
    return _declare_shapes(prune(bundle), layer, graph, count)


def with_columns(bundle: Bundle, output: str, columns: Sequence[int | None]) -> Bundle:
    """Give the layer behind an output these of its columns. For None it gets their mean."""
    graph, model = trace(bundle), bundle.structure()
    layer, arrays = find_output_layer(model, bundle, output), {}
    for name, array in _read_parameters(bundle, layer):
        width = array.shape[axis := layer.axes[name]]
        mean = array.mean(axis, float, keepdims=True).astype(array.dtype)
        picks = [width if column is None else column for column in columns]
        arrays[name] = np.concatenate([array, mean], axis).take(picks, axis)
    arrays |= _update_reshapes(layer, bundle, graph, (width, len(columns)))
    bundle = replace(bundle.resized(model, arrays), widened=tuple(layer.axes))
    return _declare_shapes(prune(bundle), layer, graph, len(columns))


def merge_adapter(bundle: Bundle, matrix: str) -> Bundle:
    """Add any adapter of this matrix to it. The matrix is trained in full."""
    arrays, adapted = dict(bundle.arrays), dict(bundle.adapted)
    if (scale := adapted.pop(matrix, None)) is not None:
        left, right = map(arrays.pop, factors(matrix))
        w = arrays[matrix]
        merged = (w + scale * (left @ right).reshape(w.shape)).astype(w.dtype)
        bundle = replace(bundle, arrays=arrays, adapted=adapted)
        return bundle.resized(bundle.structure(), {matrix: merged})
    return bundle


def _read_parameters(bundle: Bundle, layer: OutputLayer) -> Iterator[tuple[str, np.ndarray]]:
    """Yield the layer's weight and biases, as the file has them."""
    widths = set()
    for name, axis in layer.axes.items():
        array = bundle.arrays[name]
        array = np.concatenate([-array, array], axis) if name in bundle.mirrored else array
        widths.add(array.shape[axis])
        yield name, array
    if len(widths) > 1:
        raise cannot_add_classes(f"{few(layer.axes)} do not all have an entry for each class.")


def _split_binary(
    model: onnx.ModelProto, layer: OutputLayer, graph: Graph, arrays: Arrays, width: int
) -> Arrays:
    """Give a binary model's parameters a column for each class, and mend the nodes after them.

    The sigmoid of ``z`` is the softmax of ``[-z / 2, z / 2]``, so the probabilities stay.
    """
    link = None
    if layer.node.op_type == "LinearClassifier":
        setting = next((a for a in layer.node.attribute if a.name == "post_transform"), None)
        is_mirrored = all(len(a) == 1 or np.array_equal(a[0], -a[1]) for a in arrays.values())
        if setting is not None and setting.s == b"LOGISTIC" and is_mirrored:
            setting.s, link = b"SOFTMAX", "Softmax"
    elif width == 1:
        link = _replace_pair(model, layer, graph)
    if width == 1 and link is None:
        raise cannot_add_classes(
            "it gives one score for its two classes, and what reads that would misread several. "
            "Export it with a score for each class."
        )
    if width == 1:
        arrays = {k: np.concatenate([-a, a], layer.axes[k]) for k, a in arrays.items()}
    return {name: a / 2 if link == "Softmax" else a for name, a in arrays.items()}


def _replace_pair(model: onnx.ModelProto, layer: OutputLayer, graph: Graph) -> str | None:
    """Put one operator in the place of ``[1 - sigmoid(z), sigmoid(z)]`` or ``[-z, z]``; name it."""
    if len(pairs := layer.nodes("Concat")) != 1:
        return None
    pair, scores = pairs[0], find_scores(graph.tensors[pairs[0].output[0]])
    halves = [n for n in layer.nodes("Sigmoid", "Sub", "Mul", "Neg") if n.output[0] in pair.input]
    made = {node.output[0] for node in halves}
    read = {name for node in halves for name in node.input} & layer.tensors - made
    others = [node for node in layer.tail if node is not pair and node.output[0] not in made]
    exposed = {x.name for x in model.graph.output}.union(*(node.input for node in others))
    if [graph.tensors[name] for name in read] != [scores.logits] or exposed & (made | read):
        return None
    pair.op_type = "Softmax" if scores.link == "sigmoid" else "Identity"
    pair.input[:] = read
    if pair.op_type == "Identity":
        del pair.attribute[:]
    return str(pair.op_type)


def _extend_labels(
    model: onnx.ModelProto, layer: OutputLayer, bundle: Bundle, old: list[Any], new: list[Any]
) -> Arrays:
    """Add the new labels to the nodes that list the old ones, and return the new tables."""
    for node in layer.nodes("LinearClassifier", "ZipMap"):
        for listed in (a for a in node.attribute if a.name.startswith("classlabels_")):
            if list(read_attribute(listed)) == old and listed.strings:
                listed.strings.extend(label.encode() for label in new)
            elif list(read_attribute(listed)) == old:
                listed.ints.extend(new)
            elif listed.strings or listed.ints:
                raise cannot_add_classes(f"{describe_node(node)} has other labels than {few(old)}.")
    tables = {}
    for node in layer.nodes(*LOOKUPS):
        table = bundle.arrays[node.input[0]]
        tables[node.input[0]] = np.array(old + new).astype(table.dtype)
        if table.tolist() != old or tables[node.input[0]].tolist() != old + new:
            raise cannot_add_classes(
                f"{describe_node(node)} looks its labels up in {node.input[0]!r}, which cannot "
                f"be made to hold {few(old + new)}."
            )
    for node in model.graph.node:  # skl2onnx's output_class_labels
        if node.output == ["class_labels"] and node.op_type == "Identity":
            node.input[0] = name = make_name("class_labels.all", bundle)
            tables[name] = np.array(old + new, object if isinstance(old[0], str) else np.int64)
    return tables


def _update_reshapes(
    layer: OutputLayer, bundle: Bundle, graph: Graph, sizes: tuple[int, int]
) -> Arrays:
    """Make new targets for the Reshape nodes that spell out the number of classes."""
    shapes = {}
    for node in layer.nodes("Reshape"):
        shape = graph.tensors[node.input[1]].const
        if graph.tensors[node.input[0]].type.is_float and shape is not None and sizes[0] in shape:
            node.input[1] = name = make_name(f"{node.output[0]}.shape", bundle)
            shapes[name] = shape.copy()
            shapes[name][np.flatnonzero(shape == sizes[0])[-1]] = sizes[1]
    return shapes


def make_name(name: str, bundle: Bundle) -> str:
    while name in bundle.arrays:
        name += "_"
    return name


def _declare_shapes(bundle: Bundle, layer: OutputLayer, before: Graph, count: int) -> Bundle:
    """Declare a bundle's new shapes, and check that it gives `count` scores where it gave any."""
    model = bundle.structure()
    try:
        after = trace(bundle)
    except (ValueError, UnsupportedModelError) as error:
        raise cannot_add_classes(f"its nodes do not take {count} scores ({error})") from error
    for info in model.graph.output:
        new = after.outputs[info.name].type.shape or ()
        changed = _find_resized_axes(before.outputs[info.name], after.outputs[info.name])
        if any(new[axis] != count for axis in changed) or len(changed) > 1:
            raise cannot_add_classes(f"its output {info.name!r} would have the shape {new}.")
        dims = info.type.tensor_type.shape.dim
        for axis in (axis for axis in changed if len(dims) == len(new)):
            if dims[axis].HasField("dim_value"):
                dims[axis].dim_value = count
    stale = layer.tensors | {
        name
        for name, x in before.tensors.items()
        if _find_resized_axes(x, after.tensors.get(name, x))
    }
    infos = [i for i in model.graph.value_info if i.name not in stale]
    del model.graph.value_info[:]
    model.graph.value_info.extend(infos)
    return replace(bundle, skeleton=model.SerializeToString())


def _find_resized_axes(old: Value, new: Value) -> list[int]:
    pairs = enumerate(zip(old.type.shape or (), new.type.shape or ()))
    return [axis for axis, (m, n) in pairs if isinstance(m, int) and m != n]
