"""The sizes that symbols stand for, read from a graph's inputs."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce
from operator import mul

from onnxcustom.graph import op
from onnxcustom.graph.builder import Node, Value
from onnxcustom.graph.tensors import Size, size, vector
from onnxcustom.graph.traits import SHAPE_READERS
from onnxcustom.graph.types import Dim, Symbol


class InputSizes:
    """Gives a size without computing a tensor that has it."""

    def __init__(self, inputs: Iterable[Value]) -> None:
        self._known = {
            dim.factors[0]: size(x, axis)
            for x in inputs
            for axis, dim in enumerate(x.type.shape or ())
            if isinstance(dim, Symbol) and dim == Symbol(dim.factors[:1])
        }

    def knows(self, *dims: Dim) -> bool:
        return all(isinstance(d, int) or self._known.keys() >= {*d.factors} for d in dims)

    def __getitem__(self, dim: Dim) -> Size:
        if isinstance(dim, int):
            return dim
        return reduce(mul, [self._known[name] for name in dim.factors]) * dim.coefficient

    def measure(self, node: Node) -> Value | None:
        """A rewrite of Shape and Size nodes, after which they read the inputs."""
        dims = node.output.type.content if node.kind in SHAPE_READERS else None
        if not dims or None in dims or not self.knows(*dims):
            return None
        sizes = vector(*(self[dim] for dim in dims))
        return sizes if node.kind == "Shape" else op.Squeeze(sizes)
