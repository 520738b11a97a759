"""How tensors share buffers. An update costs ten nodes for each buffer, however small it is."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxcustom.graph import Value, Values, op, placeholder
from onnxcustom.graph.tensors import reshape
from onnxcustom.step.state import Key, State

_SMALL, _SHARED = 1 << 14, 1 << 17
"""In elements: the largest weight that shares a buffer, and the largest shared buffer."""


@dataclass(frozen=True, eq=False)
class Buffer:
    """Tensors that lie end to end in memory. A tensor on its own keeps its shape."""

    shapes: dict[Key, tuple[int, ...]]
    dtype: np.dtype[Any]
    first: State = field(default_factory=dict)
    """What the tensors start as, where that is not zero."""

    @classmethod
    def holding(cls, arrays: Mapping[Key, np.ndarray | np.generic]) -> Buffer:
        first = {key: np.asarray(array) for key, array in arrays.items()}
        return cls({k: a.shape for k, a in first.items()}, next(iter(first.values())).dtype, first)

    @property
    def key(self) -> Key:
        """A buffer goes by the key of its first tensor."""
        return next(iter(self.shapes))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[self.key] if len(self.shapes) == 1 else (sum(self._sizes),)

    @property
    def _sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes.values()]

    def for_role(self, role: str) -> Buffer:
        """Return the same layout, for something that is kept for each of the tensors."""
        return Buffer({Key(k.weight, role): shape for k, shape in self.shapes.items()}, self.dtype)

    def placeholder(self) -> Value:
        return placeholder(self.dtype, self.shape)

    def split(self, buffer: Value) -> Values:
        if len(self.shapes) == 1:
            return {self.key: buffer}
        parts = op.Split.many(len(self.shapes), buffer, self._sizes)
        return {key: reshape(x, *shape) for (key, shape), x in zip(self.shapes.items(), parts)}

    def join(self, values: Values) -> Value:
        if len(self.shapes) == 1:
            return values[self.key]
        return op.Concat(*(reshape(values[key], -1) for key in self.shapes), axis=0)

    def pack(self, arrays: State) -> np.ndarray:
        if len(self.shapes) == 1:
            return arrays[self.key]
        return np.concatenate([arrays[key].ravel() for key in self.shapes])

    def factors(self, scales: State) -> np.ndarray:
        """Make the buffer's factors, so that each of its tensors that has a scale gets it."""
        if len(self.shapes) == 1:
            return scales[self.key]
        one = np.ones((), self.dtype)
        return self.pack(
            {k: np.broadcast_to(scales.get(k, one), s) for k, s in self.shapes.items()}
        )

    def unpack(self, buffer: np.ndarray) -> State:
        arrays, flat, start = {}, buffer.reshape(-1), 0
        for (key, shape), size in zip(self.shapes.items(), self._sizes):
            arrays[key] = flat[start : start + size].reshape(shape)
            start += size
        return arrays


def packed(weights: State) -> list[Buffer]:
    """Make buffers for the weights, in which neighbours that are small lie together."""
    runs: list[State] = []
    room, dtype = 0, None
    for key, weight in weights.items():
        is_small = 0 < weight.size <= _SMALL  # Reshape would not take a size of 0 at its word
        if not (is_small and weight.size <= room and weight.dtype == dtype):
            runs.append({})
            room, dtype = _SHARED * is_small, weight.dtype
        runs[-1][key] = weight
        room -= weight.size
    return [Buffer.holding(run) for run in runs]
