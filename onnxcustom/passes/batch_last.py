"""Images with the batch as their last axis, from one trained convolution to the next.

It serves those that `passes.images` leaves: with groups, or on images whose size is not known.
The runtime gathers a convolution's patches in runs along the last axis, and a batch makes longer
runs than a row of a small image. The weights' gradient wants this layout anyway. Each node here is
put between two transpositions, and those of neighbouring nodes cancel.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from onnxcustom.graph import op
from onnxcustom.graph.builder import Node, Value, apply, values_of
from onnxcustom.graph.rewriting import node_pass
from onnxcustom.graph.schemas import earliest
from onnxcustom.graph.tensors import reshape_like, unwrapped
from onnxcustom.graph.traits import PRIMITIVES, SUMS

MIN_BATCH = 32
"""With fewer rows than this, the usual layout is the quicker one."""
_TO_LAST, _TO_FIRST = (1, 2, 3, 0), (3, 0, 1, 2)


@node_pass(copy=True)
def with_batch_last(node: Node) -> Value | None:
    """Run a node with the batch last, which changes nothing but the rounding."""
    if len(node.outputs) > 1 or any(v.type.shape is None for v in (*node.inputs, node.output)):
        return None
    if node.kind == "Conv":
        return _convolution(node)
    if all(_moved(x) is None for x in node.inputs):
        return None
    if node.kind == "BatchNormalization":
        return _on_a_volume(node, node.inputs[1:])
    if node.kind in SUMS:
        return _by_channel(node)
    if node.kind in PRIMITIVES - {"Identity"} | {"HardSigmoid", "LeakyRelu"}:
        return _elementwise(node)
    return None


def _moved(x: Value) -> Value | None:
    """`x` with the batch last, if it has been computed that way."""
    node = unwrapped(x).made_by("Transpose")
    return node.input if node and tuple(node["perm"] or ()) == _TO_FIRST else None


def _last(x: Value) -> Value:
    if (moved := _moved(x)) is not None:
        return moved
    if x.rank == 0:
        return x
    return op.Transpose(op.Unsqueeze(x, [*range(4 - x.rank)]) if x.rank < 4 else x, perm=_TO_LAST)


def _first(y: Value, like: Value) -> Value:
    return apply(earliest("Transpose"), [y], {"perm": _TO_FIRST}, [like.type])[0]


def _on_a_volume(node: Node, others: Iterable[Value], **changes: object) -> Value:
    """A layer on a batch of one volume, whose depth is the batch of images."""
    volume = op.Unsqueeze(_last(node.input), [0])
    (y,) = apply(node.operator, [volume, *others], {**node.attributes, **changes}, name=node.name)
    return _first(op.Squeeze(y, [0]), node.output)


def _convolution(node: Node) -> Value | None:
    x, w, *bias = node.inputs
    # For frozen filters, the runtime has a still better layout of its own.
    is_trained = any(v.is_input for v in values_of([w]))
    if x.rank != 4 or x.dtype != np.float32 or not is_trained or node["auto_pad"] != "NOTSET":
        return None
    pads = node["pads"] or [0] * 4
    steps = {key: [*node[key], 1] for key in ("dilations", "kernel_shape", "strides") if node[key]}
    filters = op.Unsqueeze(w, [4])
    return _on_a_volume(node, [filters, *bias], pads=[*pads[:2], 0, *pads[2:], 0], **steps)


def _by_channel(node: Node) -> Value | None:
    axes = node.optional(1)
    if axes is None or axes.type.content != (0, 2, 3) or not isinstance(node.input.shape[1], int):
        return None
    (y,) = apply(node.operator, [_last(node.input), [1, 2, 3]], node.attributes, name=node.name)
    return reshape_like(y, node.output)


def _elementwise(node: Node) -> Value | None:
    if node.output.rank != 4:
        return None
    return _first(node.with_operands(_last)[0], node.output)
