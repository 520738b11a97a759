"""How many frames a model makes of a row, measured on empty rows of some lengths."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from onnxcustom.compiler.pipeline import Stage, Target, run_passes
from onnxcustom.compiler.program import Program
from onnxcustom.data.rows import Field, Rows, input_key
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.pictures import resizing_of
from onnxcustom.frontend.tracing import declared_inputs
from onnxcustom.graph import Function, Value
from onnxcustom.step.network import Network

_SHORT, _LONGEST_STRIDE = 2048, 4096
"""Lengths of a row. Short ones are quick to run."""
IRREGULAR = "the model does not add frames at a steady stride, so a row's own cannot be counted"


class Frames(NamedTuple):
    """A row of the length `edge` has `base` frames, and gets `gain` more with each `stride`.

    Any chain of convolutions and pools follows such a law. The step checks it on each batch.
    """

    base: int
    gain: int = 0
    edge: int = 0
    stride: int = 1

    def count(self, length: Any) -> Any:
        """Count the frames, for numbers or for a value of the graph."""
        steps = self.edge // self.stride + 1
        ahead = length + (steps * self.stride - self.edge)  # positive: ONNX rounds towards zero
        whole = ahead / self.stride if isinstance(ahead, Value) else ahead // self.stride
        return (whole - steps) * self.gain + self.base


def find_length_axis(network: Network) -> tuple[str, int | None]:
    """Find the input that frames are made of, and its axis along them, if that may vary."""
    if (resizing := resizing_of(network.bundle)) is not None:
        return input_key(resizing.input), 2 if resizing.is_open_line else None
    types = {
        input_key(k): known for k, known in declared_inputs(network.bundle.structure()).items()
    }
    key = max(network.data, key=lambda k: (types[k].is_float, network.data[k].rank))
    shape = types[key].shape or [None] * network.data[key].rank
    free = [axis for axis, dim in enumerate(shape) if not isinstance(dim, int)]
    if len(free) > 1 and "batch" in str(shape[free[1]]):  # the column has its rows first
        return key, 1
    return key, free[-1] if free and free[-1] else None


class Probe:
    """Runs a model on one empty row, of any length that it takes."""

    def __init__(self, network: Network, scores_of: Callable[[Network], Value]) -> None:
        self.key, self.axis = find_length_axis(network)
        self._row = {key: np.ones_like(x[:1]) for key, x in network.sample.columns.items()}
        self._row[self.key] *= 0
        self.length = self._row[self.key].shape[self.axis or 0]
        if (resizing := resizing_of(network.bundle)) is not None:
            self._row[self.key][:] = 255  # paper
            self.length = resizing.size[1]
        self._varying: list[str] = []
        if (axis := self.axis) is not None:
            own = self._row[self.key].shape[axis : axis + 1]
            self._varying = [k for k, x in self._row.items() if x.shape[axis : axis + 1] == own]
            fields = network.fields | {
                k: Field(dtype, (*shape[: axis - 1], "length", *shape[axis:]))
                for k, (dtype, shape) in network.fields.items()
                if k in self._varying and isinstance(shape[axis - 1], int)
            }
            if fields != network.fields:
                rows = Rows(self._row, fields, constants=network.constants)
                network = Network(replace(network.bundle, augment=()), fields, rows)
        function = Function(network.data, {"scores": scores_of(network)})
        self._program = Program(run_passes(Stage.FORWARD, function, Target()), Target())
        self.scores = cache(self._run)
        """Gives ``[frames, classes]`` for a length."""
        if self.axis is not None and self.length > _SHORT:
            with suppress(ValueError):  # the model may need more
                self.length = _SHORT if len(self.scores(_SHORT)) else self.length

    def _run(self, length: int) -> np.ndarray:
        longer = {k: self._row[k].take([0] * length, self.axis) for k in self._varying}
        scores: np.ndarray = self._program(self._row | longer)["scores"][0]
        return scores

    def measure_frames(self) -> Frames:
        """Find two successive lengths at which frames are added, and try the law further on."""
        if self.axis is None or (first := self._next_edge(self.length)) is None:
            return Frames(len(self.scores(self.length)))
        if (second := self._next_edge(first)) is not None:
            base, after = len(self.scores(first)), len(self.scores(second))
            law = Frames(base, after - base, first, second - first)
            lengths = (first + n * law.stride - less for n in (2, 7) for less in (0, 1))
            if all(law.count(n) == len(self.scores(n)) for n in (self.length, *lengths)):
                return law
        raise UnsupportedModelError(f"{IRREGULAR}. Export it with a fixed length.")

    def _next_edge(self, length: int) -> int | None:
        """Find the least longer length that gives other frames."""
        count, low, high = len(self.scores(length)), length, length + 8
        while len(self.scores(high)) == count:
            if high - length >= _LONGEST_STRIDE:
                return None
            low, high = high, length + 8 * (high - length)
        while high - low > 1:
            middle = (low + high) // 2
            low, high = (middle, high) if len(self.scores(middle)) == count else (low, middle)
        return high
