"""Keeps the channels last from one convolution to the next, through the layers between them."""

from __future__ import annotations

from collections.abc import Iterable

from onnxcustom.graph import op
from onnxcustom.graph.builder import Node, Value
from onnxcustom.graph.rewriting import consumers
from onnxcustom.graph.tensors import reshape, reshape_like
from onnxcustom.graph.traits import ACTIVATIONS, PRIMITIVES
from onnxcustom.passes.images.layout import (
    RESTORED,
    Current,
    Order,
    Strips,
    arranged,
    is_image,
    order_of,
    restored,
    rewrite_layers,
)
from onnxcustom.passes.images.normalization import normalised
from onnxcustom.passes.images.pooling import max_pool

_POINTWISE = (PRIMITIVES | ACTIVATIONS) - {"Identity"}


def with_channels_last(outputs: Iterable[Value]) -> list[Value]:
    """The outputs, with each layer in the layout that its input was computed in, if it can be."""
    outputs = list(outputs)
    readers = consumers(outputs)

    def replace(node: Node, current: Current) -> Value | dict[Value, Value] | None:
        orders = {x: order for x in node.inputs if (order := order_of(current(x)))}
        if not orders or any(v.type.shape is None for v in (*node.inputs, *node.outputs)):
            return None
        order = orders[max(orders, key=lambda x: x.shape == node.output.shape)]
        match node.kind:
            case "BatchNormalization":
                return normalised(node, order, current)
            case "MaxPool" if not any(i in readers or i in outputs for i in node.outputs[1:]):
                return max_pool(node, current)
            case "GlobalAveragePool" | "ReduceMean" | "ReduceSum" if node.input in orders:
                return _over_pixels(node, order, current)
            case "Concat" if is_image(node.output):
                parts = (arranged(current(x), order) for x in node.inputs)
                y = op.Concat(*parts, axis=order.index(node["axis"] % 4))
                return restored(y, order, node.output)
            case "Split" if node["axis"] % 4 and all(map(is_image, node.outputs)):
                return _split(node, order, current)
            case "Transpose" if node["perm"] and node.name != RESTORED:
                # Left as a pair, they would have the gradients of several readers added in between.
                return arranged(current(node.input), tuple(node["perm"]))
            case "Size":
                return op.Size(arranged(current(node.input), order))
            case "Shape":
                axes = [order.index(axis) for axis in range(4)[node["start"] : node["end"]]]
                return op.Gather(op.Shape(arranged(current(node.input), order)), axes)
        return _pointwise(node, order, current) if node.kind in _POINTWISE else None

    return rewrite_layers(outputs, replace)


def with_late_relu(outputs: Iterable[Value]) -> list[Value]:
    """The outputs with each Relu after its MaxPool, where the image is smaller."""
    outputs = list(outputs)
    readers = consumers(outputs)

    def replace(node: Node, current: Current) -> Value | None:
        if node.kind != "MaxPool" or any(i in readers or i in outputs for i in node.outputs[1:]):
            return None
        relu = node.input.made_by("Relu")
        if relu is None or len(readers[node.input]) > 1 or node.input in outputs:
            return None
        return op.Relu(node.rebuilt(current(relu.input))[0])

    return rewrite_layers(outputs, replace)


def _split(node: Node, order: Order, current: Current) -> dict[Value, Value]:
    axis, parts = node["axis"] % 4, node.outputs
    whole, lengths = arranged(current(node.input), order), [y.shape[axis] for y in parts]
    found = op.Split.many(len(parts), whole, lengths, axis=order.index(axis))
    return {y: restored(part, order, y) for y, part in zip(parts, found)}


def _over_pixels(node: Node, order: Order, current: Current) -> Value | None:
    if node.kind != "GlobalAveragePool":
        axes = node.optional(1)
        if axes is None or axes.const is None or sorted(axes.const % 4) != [2, 3]:
            return None
    reduction = op.ReduceSum if node.kind == "ReduceSum" else op.ReduceMean
    y = reduction(arranged(current(node.input), order), [order.index(2), order.index(3)])
    return (
        restored(y, order, node.output) if node.output.rank == 4 else reshape_like(y, node.output)
    )


def _pointwise(node: Node, order: Order, current: Current) -> Value | None:
    y = node.output
    if y.rank != 4 or not all(isinstance(n, int) and n > 0 for n in y.shape[1:]):
        return None
    shapes = {x: (1,) * (4 - x.rank) + x.shape for x in node.inputs}
    single, per_channel = (1, 1, 1, 1), (1, y.shape[1], 1, 1)
    by_strips = per_channel in shapes.values() and {*shapes.values()} <= {
        single,
        per_channel,
        y.shape,
    }
    strips = Strips(y)

    def moved(old: Value) -> Value:
        x, shape = current(old), shapes[old]
        if shape == single != y.shape or x.rank == 0:
            return reshape(x)
        if by_strips and shape == per_channel != y.shape:
            return strips.repeated(reshape(x, -1))
        x = arranged(op.Unsqueeze(x, [*range(4 - x.rank)]) if x.rank < 4 else x, order)
        return strips.of(x) if by_strips else x

    return restored(node.with_operands(moved)[0], order, y)
