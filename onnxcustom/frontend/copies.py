"""Float copies of integer weights, which are trained in their place and rounded back.

In a graph, a copy is the DequantizeLinear of its stored codes, and the layers read it rounded
again. Training puts a variable in its place. Otherwise the two steps cancel, and the codes stay.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.frontend.lowerings.quantized import with_floats
from onnxcustom.frontend.tracing import Graph, trace
from onnxcustom.graph import op
from onnxcustom.graph.builder import Node, Value, apply, constant, nodes_of, with_bodies
from onnxcustom.graph.rewriting import substitute
from onnxcustom.graph.schemas import earliest
from onnxcustom.graph.traits import PERMUTATIONS

_CODES = (np.int8, np.uint8, np.int16, np.uint16, np.int32)
# Quantizers keep within these so that kernels do not overflow, and so must training.
_NARROW = {"int8": [(-64, 64), (-127, 127)], "uint8": [(0, 127)]}


@dataclass(frozen=True)
class QuantizationGrid:
    """The real numbers that some stored codes can stand for."""

    codes: np.ndarray
    scale: np.ndarray
    zero: np.ndarray
    """Like the scale, it is one number, or one for each index of `axis`."""
    axis: int

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest code that training may give."""
        low, high, kind = self.codes.min(), self.codes.max(), np.iinfo(self.codes.dtype)
        ranges = [*_NARROW.get(kind.dtype.name, ()), (kind.min, kind.max)]
        return next((a, b) for a, b in ranges if a <= low and high <= b)

    def _spread(self, setting: np.ndarray) -> np.ndarray:
        trailing = self.codes.ndim - self.axis - 1 if setting.ndim else 0
        return setting.reshape(setting.shape + (1,) * trailing).astype(np.float32)

    def real(self) -> np.ndarray:
        centred = self.codes.astype(np.float32) - self._spread(self.zero)
        return np.asarray(centred * self._spread(self.scale))

    def rounded(self, copy: np.ndarray) -> np.ndarray:
        """The nearest codes, as QuantizeLinear finds them."""
        steps = np.rint(copy.astype(np.float32) / self._spread(self.scale)).astype(float)
        return np.asarray(np.clip(steps + self._spread(self.zero), *self.limits), self.codes.dtype)


def find_grids(graph: Graph) -> dict[str, QuantizationGrid]:
    """The stored integers that stand for real numbers, in one way only and not in blocks."""
    names = {v: name for name, v in graph.stored.items() if v.dtype in _CODES}
    found: dict[str, list[QuantizationGrid | None]] = {}
    if any(value.dtype != np.int32 for value in names):
        nodes = with_bodies(nodes_of(with_floats(graph.outputs.values(), packed=False)))
        for node in (node for node in nodes if node.kind == "DequantizeLinear"):
            codes = node.input
            while carrier := codes.made_by(*PERMUTATIONS, "Gather"):
                codes = carrier.input
            if codes in names:
                found.setdefault(names[codes], []).append(_grid(node, codes))
    return {
        name: first
        for name, (first, *others) in found.items()
        if first is not None and all(_is_same(first, other) for other in others)
    }


def _grid(node: Node, codes: Value) -> QuantizationGrid | None:
    array, scale, given = codes.const, node.inputs[1].const, node.optional(2)
    if array is None or scale is None or node["block_size"] or array.size == 0:
        return None
    zero = np.zeros(scale.shape, array.dtype) if given is None else given.const
    if zero is None or not (scale > 0).all() or (array.dtype == np.int32 and array.ndim > 1):
        return None
    if scale.size == zero.size == 1:
        return QuantizationGrid(array, scale.astype(np.float32).reshape(()), zero.reshape(()), 0)
    if codes is not node.input or scale.ndim != 1:
        return None
    zero = np.broadcast_to(zero, scale.shape).copy()
    return QuantizationGrid(array, scale.astype(np.float32), zero, node["axis"] % array.ndim)


def _is_same(a: QuantizationGrid, b: QuantizationGrid | None) -> bool:
    return b is not None and all(map(np.array_equal, *((g.scale, g.zero, g.axis) for g in (a, b))))


def with_copies(graph: Graph, bundle: Bundle) -> Graph:
    """The graph whose stored tensors have float copies for codes, unless a recipe froze those."""
    stored, rounded = dict(graph.stored), {}
    for name, grid in find_grids(graph).items():
        if name not in bundle.frozen:
            codes, settings = stored[name], [constant(grid.scale), constant(grid.zero)]
            stored[name] = op.DequantizeLinear(constant(grid.codes), *settings, axis=grid.axis)
            # Typed here, since the standard has no int32 codes; a pass spells those out.
            operands, axis = [stored[name], *settings], {"axis": grid.axis}
            (new,) = apply(
                earliest("QuantizeLinear"), operands, axis, [codes.type.without_content()]
            )
            limits, kind = grid.limits, np.iinfo(codes.dtype)
            rounded[codes] = new if limits == (kind.min, kind.max) else op.Clip(new, *limits)
    if not rounded:
        return graph
    tensors = dict(zip(graph.tensors, substitute(graph.tensors.values(), rounded)))
    outputs = {name: tensors[name] for name in graph.outputs}
    return replace(graph, outputs=outputs, stored=stored, tensors=tensors)


def numbers_of(stored: Value, array: np.ndarray | None = None) -> np.ndarray:
    """The elements of one of a graph's stored tensors, which may be a float copy.

    With an `array`, they are those that it would have if the file held that in its place.
    """
    if stored.const is not None:
        return stored.const if array is None else array
    assert stored.node is not None
    grid = _grid(stored.node, stored.node.input)
    assert grid is not None
    return (grid if array is None else replace(grid, codes=array)).real()


def rounded_back(bundle: Bundle, weights: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The weights, with codes in place of float copies."""
    copies = [name for name in weights if bundle.arrays[name].dtype in _CODES]
    grids = find_grids(trace(bundle)) if copies else {}
    return {**weights, **{name: grids[name].rounded(weights[name]) for name in copies}}


def with_weights(bundle: Bundle, weights: Mapping[str, np.ndarray]) -> Bundle:
    """The bundle as it would be if it had been saved with these weights."""
    return replace(bundle, arrays={**bundle.arrays, **rounded_back(bundle, weights)})
