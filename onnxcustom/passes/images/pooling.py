"""MaxPool as the maximum of gathered pixels, with the gradient that its rule gives."""

from __future__ import annotations

from functools import reduce

import numpy as np

from onnxcustom.graph import op
from onnxcustom.graph.builder import Node, Value
from onnxcustom.graph.custom_gradient import with_gradient
from onnxcustom.graph.tensors import mask, reshape, reshape_like
from onnxcustom.passes.images.layout import PIXELS_FIRST, Current, arranged, dimensions, restored
from onnxcustom.passes.images.windows import Slide, Window, added_up, gathered, with_zeros

_MAX_TAPS = 16


def max_pool(node: Node, current: Current) -> Value | None:
    """The first output of a MaxPool, with the pixels first."""
    window = Window.of(node, node["kernel_shape"])
    if window is None or window.taps > _MAX_TAPS or (window.table() == window.pixels).all(0).any():
        return None
    x = reshape(arranged(current(node.input), PIXELS_FIRST), window.pixels, -1)
    if len(node.outputs) == 1:
        return restored(_shared_by_ties(x, window), PIXELS_FIRST, node.output)
    # The first maximum of a window is the first one in the first row that has any.
    down, across = window.slides
    x = _first_wins(x, Window(Slide(down.length, down.length), across))
    y = _first_wins(x, Window(down, Slide(across.stops, across.stops)))
    return restored(y, PIXELS_FIRST, node.output)


def _shared_by_ties(x: Value, window: Window) -> Value:
    """A pool on tiles, where equal maxima share the gradient."""
    table = window.table()

    def backward(g: Value, x: Value, y: Value, *taps: Value) -> list[Value]:
        winners = [mask(op.Equal(tap, y), g) for tap in taps]
        share = g / op.Max(reduce(op.Add, winners), 1)
        return [_handed_back([winner * share for winner in winners], table, x)]

    taps = [gathered(x, places) for places in table]
    y = reduce(op.Max, taps)
    return with_gradient(y, backward, x, y, *taps)


def _first_wins(x: Value, window: Window) -> Value:
    """A pool where the first maximum has the whole gradient. Padding repeats the first pixel."""
    table = window.table()
    table = np.where(table < window.pixels, table, table.min(axis=0))

    def backward(g: Value, x: Value, *leads: Value) -> list[Value]:
        parts: list[Value] = []
        for takes_the_lead in reversed(leads):
            parts.insert(0, g * mask(takes_the_lead, g))
            g = g - parts[0]
        return [_handed_back([g, *parts], table, x)]

    y, *others = (gathered(x, places) for places in table)
    leads = []
    for tap in others:
        leads.append(tap > y)
        y = op.Max(y, tap)
    return with_gradient(y, backward, x, *leads)


def _handed_back(parts: list[Value], table: np.ndarray, x: Value) -> Value:
    return reshape_like(added_up(with_zeros(*parts), table, dimensions(x)[0], table.size), x)
