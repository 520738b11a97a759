"""How weights share buffers. An update costs ten nodes for each buffer, however small it is."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxcustom.graph import Value, op, placeholder
from onnxcustom.graph.tensors import reshape

_SMALL, _GROUP = 1 << 13, 1 << 15
"""In elements: the largest weight that shares a buffer, and the largest shared buffer."""


@dataclass(frozen=True)
class Group:
    """Tensors that lie end to end in one buffer. A tensor on its own keeps its shape."""

    shapes: dict[str, tuple[int, ...]]
    dtype: np.dtype[Any]

    @property
    def name(self) -> str:
        return next(iter(self.shapes))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[self.name] if len(self.shapes) == 1 else (sum(self._sizes),)

    @property
    def _sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes.values()]

    def suffixed(self, suffix: str) -> Group:
        """The same layout, for something that is kept for each of the tensors."""
        return Group({f"{name}.{suffix}": shape for name, shape in self.shapes.items()}, self.dtype)

    def placeholder(self) -> Value:
        return placeholder(self.dtype, self.shape)

    def split(self, buffer: Value) -> dict[str, Value]:
        if len(self.shapes) == 1:
            return {self.name: buffer}
        parts = op.Split.many(len(self.shapes), buffer, self._sizes)
        return {
            name: reshape(part, *shape) for (name, shape), part in zip(self.shapes.items(), parts)
        }

    def join(self, values: Mapping[str, Value]) -> Value:
        if len(self.shapes) == 1:
            return values[self.name]
        return op.Concat(*(reshape(values[name], -1) for name in self.shapes), axis=0)

    def pack(self, arrays: Mapping[str, np.ndarray]) -> np.ndarray:
        if len(self.shapes) == 1:
            return arrays[self.name]
        return np.concatenate([arrays[name].ravel() for name in self.shapes])

    def unpack(self, buffer: np.ndarray) -> dict[str, np.ndarray]:
        if len(self.shapes) == 1:
            return {self.name: buffer}
        arrays, start = {}, 0
        for (name, shape), size in zip(self.shapes.items(), self._sizes):
            arrays[name] = buffer[start : start + size].reshape(shape)
            start += size
        return arrays


def single(name: str, like: Value | np.ndarray) -> Group:
    shape: Any = like.shape
    return Group({name: shape}, like.dtype)


def grouped(weights: Mapping[str, Value]) -> list[Group]:
    """The weights, with runs of small ones sharing a buffer."""
    groups: list[Group] = []
    shared: Group | None = None
    for name, weight in weights.items():
        own = single(name, weight)
        size = math.prod(own.shape)
        if not 0 < size <= _SMALL:  # Reshape would not take a size of 0 at its word
            groups.append(own)
            shared = None
        elif shared and shared.dtype == own.dtype and math.prod(shared.shape) + size <= _GROUP:
            shared.shapes.update(own.shapes)
        else:
            groups.append(shared := own)
    return groups
