"""Padding along some axes."""

from __future__ import annotations

from typing import Any

import numpy as np

from onnxcustom.graph import op
from onnxcustom.graph.builder import Value
from onnxcustom.graph.tensors import assume, cast


def pad(x: Value, pads: Any, axes: Any, fill: Any = None, mode: str | None = None) -> Value:
    """``Pad(x, pads, fill, axes)``, written with pads for every axis.

    The runtime's optimizer overlooks `axes` when it moves a Transpose past a Pad, and then pads
    the wrong axes or fails.
    """
    short = op.Pad(x, pads, fill, axes, mode=mode)
    assert short.node is not None
    if (given := short.node.optional(3)) is None:
        return short
    rank = op.Shape(op.Shape(x))
    places = op.Mod(cast(given, np.int64), rank)
    zeros = op.ConstantOfShape(2 * rank, value=np.zeros(1, np.int64))
    every = op.ScatterElements(zeros, op.Concat(places, places + rank, axis=0), pads)
    return assume(op.Pad(x, every, fill, mode=mode), short.type.shape)
