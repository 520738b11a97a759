"""Images with their channels last, so that a layer is a product of matrices.

A layer in this layout stands between two transpositions, and those of neighbours cancel.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from onnxcustom.graph import op
from onnxcustom.graph.builder import Node, Value, apply, nodes_of
from onnxcustom.graph.rewriting import rebuild, substitute
from onnxcustom.graph.schemas import earliest
from onnxcustom.graph.tensors import assume, reshape, total, transpose, unwrapped

Order = tuple[int, ...]
"""The axes of an image, which are (batch, channels, height, width), as they lie in memory."""
BATCH_FIRST: Order = (0, 2, 3, 1)
PIXELS_FIRST: Order = (2, 3, 0, 1)
"""Here one pixel of the whole batch is a long run of memory, which Gather copies quickly."""

Current = Callable[[Value], Value]
"""Gives what has become of a value so far in a pass."""
Replace = Callable[[Node, Current], Value | Mapping[Value, Value] | None]
RESTORED = "channels first"
"""Names the Transpose that gives an image its usual order again."""
_SPAN = 2048
"""In elements: long enough for the runtime's broadcasting, and short enough for the cache."""


def rewrite_layers(outputs: Iterable[Value], replace: Replace) -> list[Value]:
    """The outputs, with a new result for some nodes, or new versions of several values.

    Unlike with `rewrite`, `replace` sees the old graph, in which patterns are still whole.
    """
    outputs = list(outputs)
    new: dict[Value, Value] = {}
    revised: dict[Value, Value] = {}  # what had been passed on before it was replaced
    for node in nodes_of(outputs):
        found = replace(node, lambda v: new.get(v, v))
        if found is None:  # copying all that follows a change keeps the nodes in their order
            found = dict(zip(node.outputs, rebuild(node, new, copy=bool(new))))
        found = {node.output: found} if isinstance(found, Value) else found
        for old, value in found.items():
            if old.node is not node:
                revised[new.get(old, old)] = value
            elif value is not old:
                new[old] = value
    outputs = [new.get(value, value) for value in outputs]
    return substitute(outputs, revised) if revised else outputs


def layer_pass(replace: Callable[..., Value | None]) -> Callable[..., list[Value]]:
    """Turn a `Replace` that takes further arguments into a pass over outputs, which takes those."""
    return lambda outputs, *more: rewrite_layers(outputs, lambda *own: replace(*own, *more))


def is_image(x: Value) -> bool:
    """Whether `x` is a batch of float32 images whose size is known."""
    shape = x.type.shape or ()
    is_known = all(isinstance(n, int) and n > 0 for n in shape[1:])
    return x.type.dtype == np.float32 and len(shape) == 4 and is_known


def dimensions(x: Value) -> list[int]:
    """Those sizes of `x` that are known: all, for filters; for an image, but for its batch."""
    return [n for n in x.shape if isinstance(n, int)]


def order_of(x: Value) -> Order | None:
    """The order that `x` was computed in, if that had the channels last."""
    node = unwrapped(x).made_by("Transpose")
    return _inverse(node["perm"]) if node and node.name == RESTORED else None


def arranged(x: Value, order: Order) -> Value:
    """An image with its axes in this order."""
    shape = tuple(x.shape[axis] for axis in order)
    if (node := unwrapped(x).made_by("Transpose")) and node["perm"]:
        x, order = node.input, tuple(node["perm"][axis] for axis in order)
    return assume(transpose(x, order), shape)


def restored(y: Value, order: Order, like: Value) -> Value:
    """The image `like`, from its elements in this order."""
    shape = tuple(like.shape[axis] for axis in order)
    if y.shape != shape:
        y = assume(reshape(y, *(n if isinstance(n, int) else -1 for n in shape)), shape)
    return apply(earliest("Transpose"), [y], {"perm": _inverse(order)}, [like.type], RESTORED)[0]


def _inverse(order: Order) -> Order:
    return tuple(np.argsort(order).tolist())


class Strips:
    """An image with its channels last, as a matrix whose rows hold several pixels each.

    The runtime broadcasts and adds up a row at a time, and is slow on rows of a few channels.
    """

    def __init__(self, image: Value) -> None:
        self.channels, height, width = dimensions(image)[-3:]
        most = max(_SPAN // self.channels, 1)
        self._pixels = next(n for n in range(most, 0, -1) if height * width % n == 0)

    def of(self, x: Value) -> Value:
        return reshape(x, -1, self._pixels * self.channels)

    def repeated(self, per_channel: Value) -> Value:
        """A vector with a number for each channel, as a row."""
        return op.Tile(per_channel, [self._pixels]) if self._pixels > 1 else per_channel

    def sums(self, strips: Value) -> Value:
        """The sum of each channel."""
        row = total(strips, [0])
        return total(reshape(row, -1, self.channels), [0]) if self._pixels > 1 else row
