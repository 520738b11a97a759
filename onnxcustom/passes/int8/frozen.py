"""Matrices that follow from constants alone, however a file stores them, and their numbers."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxcustom.graph import Value, placeholder
from onnxcustom.graph.export import to_model
from onnxcustom.graph.rewriting import substitute
from onnxcustom.graph.tensors import unwrapped
from onnxcustom.graph.traits import may_be_random

Run = Callable[[dict[str, Any]], dict[str, np.ndarray]]
Load = Callable[[bytes], Run]
"""Makes a session of a model, since passes do not know the runtime."""
_MAX_DEPTH = 16
"""Nodes. No format takes more to get from its stored arrays to floats."""
_LARGE = 4096
"""Bytes. A smaller constant is compared by its contents."""


class _NotFrozen(Exception):
    pass


@dataclass(frozen=True)
class FrozenMatrix:
    """Equal for two values that the same nodes compute from the same stored arrays."""

    formula: Hashable
    identities: tuple[int, ...]
    value: Value = field(compare=False)
    stored: tuple[Value, ...] = field(compare=False)
    """The large constants, which the formula knows only by their types."""

    @classmethod
    def of(cls, value: Value) -> FrozenMatrix | None:
        stored: list[Value] = []
        try:
            formula = _formula(value, stored, _MAX_DEPTH)
        except _NotFrozen:
            return None
        return cls(formula, tuple(id(x.const) for x in stored), value, tuple(stored))


def _formula(x: Value, stored: list[Value], depth: int) -> Hashable:
    """Describe how `x` is computed, and add the large constants that it reads to `stored`."""
    x = unwrapped(x)
    if (array := x.const) is not None:
        if array.nbytes < _LARGE:
            return array.dtype, array.shape, array.tobytes()
        if array.dtype.kind not in "fiub":  # such as int4, which a session cannot be fed
            return id(array)
        stored += [x] * (x not in stored)
        return array.dtype, array.shape, stored.index(x)
    if (node := x.node) is None or not depth or node.bodies or may_be_random(node.kind):
        raise _NotFrozen
    operands = [v if v is None else _formula(v, stored, depth - 1) for v in node.operands]
    settings = [(k, np.asarray(v).tobytes()) for k, v in sorted(node.attributes.items())]
    return node.operator, *settings, node.outputs.index(x), *operands


class MatrixReader:
    """Computes frozen matrices. Like layers share a session, and with that its memory."""

    def __init__(self, load: Load) -> None:
        self._load = load
        self._sessions: dict[Hashable, Run] = {}

    def __call__(self, matrix: FrozenMatrix) -> np.ndarray:
        if matrix.value.const is not None:
            return matrix.value.const
        stored = {f"stored{i}": x for i, x in enumerate(matrix.stored)}
        if matrix.formula not in self._sessions:
            inputs = {name: placeholder(x.dtype, x.shape) for name, x in stored.items()}
            (w,) = substitute([matrix.value], dict(zip(stored.values(), inputs.values())))
            model = to_model(inputs, {"matrix": w}).SerializeToString()
            self._sessions[matrix.formula] = self._load(model)
        return self._sessions[matrix.formula]({k: x.const for k, x in stored.items()})["matrix"]
