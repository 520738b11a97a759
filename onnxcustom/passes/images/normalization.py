"""BatchNormalization on images, in few passes over them; or in none, as part of the filters."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from onnxcustom.graph import op
from onnxcustom.graph.builder import Node, Value, apply
from onnxcustom.graph.custom_gradient import with_gradient
from onnxcustom.graph.rewriting import consumers
from onnxcustom.graph.tensors import cast, inverse_root, reshape, total, unwrapped
from onnxcustom.passes.images.layout import (
    BATCH_FIRST,
    Current,
    Order,
    Strips,
    arranged,
    dimensions,
    is_image,
    order_of,
    restored,
    rewrite_layers,
)
from onnxcustom.passes.images.windows import COPY, trained_window

_PASSES_SAVED = 10
"""How many fewer times an image is written, forward and backward, without its normalisation."""


def with_folded_normalization(outputs: Iterable[Value], batch: int) -> list[Value]:
    """The outputs with a normalisation in the trained filters before it, where that costs less."""
    outputs = list(outputs)
    readers = consumers(outputs)

    def replace(node: Node, current: Current) -> Value | dict[Value, Value] | None:
        layer = unwrapped(node.input).node if _is_normalization(node) else None
        if layer is None or (window := trained_window(layer)) is None:
            return None
        filters, channels = dimensions(layer.inputs[1])[:2]
        rows = batch * window.stops
        is_by_batch = _has_batch_statistics(node)
        # Batch statistics read the image twice more. With other readers it would be made twice.
        others = [n for n in readers[node.input] if n.kind != "Shape"]
        if len(others) > 1 + 2 * is_by_batch or node.input in outputs:
            return None
        if not is_by_batch:
            return _folded(node, layer, current) if rows > channels * window.taps else None
        by_covariance = channels * (rows + filters) * (3 * channels + _PASSES_SAVED * COPY)
        is_cheaper = by_covariance < rows * filters * _PASSES_SAVED * COPY
        is_product = window.is_pointwise and layer["group"] == 1
        return _by_covariance(node, layer, current) if is_product and is_cheaper else None

    return rewrite_layers(outputs, replace)


def _is_normalization(node: Node) -> bool:
    if node.kind != "BatchNormalization" or len(node.outputs) > 1 or not is_image(node.input):
        return False
    return all(
        (v.type.dtype, v.type.shape) == (np.float32, node.input.shape[1:2]) for v in node.inputs[1:]
    )


def _has_batch_statistics(node: Node) -> bool:
    """Whether its mean and variance are those of its input, as `modes.for_training` writes them."""

    def averaged(value: Value) -> Value | None:
        mean = value.made_by("ReduceMean")
        axes = mean.optional(1) if mean else None
        return mean.input if mean and axes is not None and axes.type.content == (0, 2, 3) else None

    flat, squares = node.inputs[3].made_by("Reshape"), averaged(node.inputs[4])
    square = None if squares is None else squares.made_by("Mul")
    if not (flat and square) or averaged(flat.input) is not node.input or flat.input.rank != 4:
        return False
    deviation = square.input.made_by("Sub") if square.input is square.inputs[1] else None
    return deviation is not None and deviation.inputs == (node.input, flat.input)


def _scaled(w: Value, gain: Value) -> Value:
    return w * reshape(gain, -1, *[1] * (w.rank - 1))


def _folded(node: Node, layer: Node, current: Current) -> Value:
    """A layer and a normalisation with fixed statistics, as one layer."""
    x, w, *bias = map(current, layer.inputs)
    scale, shift, mean, variance = map(current, node.inputs[1:])
    gain = scale * inverse_root(variance + node["epsilon"])
    operands = [x, _scaled(w, gain), shift + (bias[0] - mean if bias else -mean) * gain]
    return apply(layer.operator, operands, layer.attributes, [node.output.type], layer.name)[0]


def _by_covariance(node: Node, layer: Node, current: Current) -> dict[Value, Value]:
    """A 1 x 1 layer and a normalisation with batch statistics, as one layer.

    The statistics of its wide result follow from the mean and the covariance of its narrow input.
    """
    x, w, *bias = map(current, layer.inputs)
    scale, shift = map(current, node.inputs[1:3])
    order, strips = order_of(x) or BATCH_FIRST, Strips(x)
    image, matrix = strips.of(arranged(x, order)), reshape(w, -1, strips.channels)
    share = _share(image, strips)
    centre = strips.sums(image) * share
    centred = reshape(image - strips.repeated(centre), -1, strips.channels)
    # Rounding may take a variance of nothing below zero.
    variance = op.Relu(total((matrix @ _gram(centred)) * matrix, [1]) * share)
    gain = scale * inverse_root(variance + node["epsilon"])
    mean = matrix @ centre
    if bias:  # it changes nothing but the running mean; and yet it is a weight, with a gradient
        mean, shift = mean + bias[0], shift + 0 * bias[0]
    operands = [restored(centred, order, x), _scaled(w, gain), shift]
    (y,) = apply(layer.operator, operands, layer.attributes, [node.output.type], layer.name)
    return dict(zip([node.output, *node.inputs[3:]], [y, mean, variance]))


def _gram(rows: Value) -> Value:
    def backward(g: Value, rows: Value) -> list[Value]:
        return [rows @ (g + op.Transpose(g))]

    return with_gradient(op.Gemm(rows, rows, transA=1), backward, rows)


def _share(image: Value, strips: Strips) -> Value:
    """One over the number of elements in a channel."""
    return strips.channels / cast(op.Size(image), np.float32)


def normalised(node: Node, order: Order, current: Current) -> dict[Value, Value] | None:
    """A BatchNormalization in a layout with the channels last, and its batch statistics."""
    if not _is_normalization(node):
        return None
    x, scale, shift, mean, variance = map(current, node.inputs)
    strips = Strips(x)
    image, row = strips.of(arranged(x, order)), strips.repeated
    if not _has_batch_statistics(node):
        gain = scale * inverse_root(variance + node["epsilon"])
        y = image * row(gain) + row(shift - mean * gain)
        return {node.output: restored(y, order, node.output)}

    def backward(g: Value, _: Value, __: Value, ___: Value, *kept: Value) -> list[Value]:
        centred, inverse, gain, share = kept
        by_scale, by_shift = strips.sums(g * centred) * inverse, strips.sums(g)
        taken_back = centred * row(by_scale * inverse * share) + row(by_shift * share)
        return [(g - taken_back) * gain, by_scale, by_shift]

    share = _share(image, strips)
    mean = strips.sums(image) * share
    centred = image - row(mean)
    variance = strips.sums(centred * centred) * share
    inverse = inverse_root(variance + node["epsilon"])
    gain = row(scale * inverse)
    kept = centred, inverse, gain, share
    y = with_gradient(centred * gain + row(shift), backward, image, scale, shift, *kept)
    statistics = dict(zip(node.inputs[3:], [mean, variance]))
    return {node.output: restored(y, order, node.output)} | statistics
