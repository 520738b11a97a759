"""What all kinds of attention share. Heads are laid out as (batch, head, position, feature)."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnxcustom.graph import op
from onnxcustom.graph.builder import Value
from onnxcustom.graph.tensors import Size, assume, cast, divided, reshape, size, swap_axes, vector
from onnxcustom.graph.types import Symbol

LOWEST = float(np.finfo(np.float32).min)


def split(x: Value, widths: Sequence[Size]) -> list[Value]:
    """Parts of the last axis."""
    parts = op.Split.many(len(widths), x, vector(*widths), axis=-1)
    return [
        part if part.type.shape else assume(part, (*x.shape[:-1], Symbol.fresh())) for part in parts
    ]


def to_heads(x: Value, count: int) -> Value:
    return swap_axes(reshape(x, 0, 0, count, divided(size(x, 2), count)), 1, 2)


def from_heads(x: Value) -> Value:
    return reshape(swap_axes(x, 1, 2), 0, 0, size(x, 1) * size(x, 3))


def scores_of(q: Value, k: Value, scale: float) -> Value:
    """A scale of 0 stands for the usual one."""
    width = size(q, 3)
    if isinstance(width, int):
        return grouped_product(q * (scale or 1 / math.sqrt(width)), swap_axes(k))
    return grouped_product(q * (scale or 1 / op.Sqrt(cast(width, q.dtype))), swap_axes(k))


def grouped_product(x: Value, shared: Value) -> Value:
    """``x @ shared``, where each head of `shared` serves several of `x` without being copied."""
    heads, groups = x.shape[1], shared.shape[1]
    if not (isinstance(heads, int) and isinstance(groups, int)) or heads == groups:
        return x @ shared
    return reshape(reshape(x, 0, groups, -1, 0) @ shared, 0, heads, -1, 0)
