"""Finding the products that are worth running in integers, and replacing them.

The pass runs on the finished step, where a product of the backward pass is one like any other. By
then a frozen trunk is split off, and validation and the export have their own graphs.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from onnxcustom.frontend.lowerings.packed import MATRICES
from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.builder import UnknownShapeError, nodes_of, with_bodies
from onnxcustom.graph.rewriting import rewrite
from onnxcustom.graph.tensors import assume, reshape, unwrapped
from onnxcustom.graph.traits import MATRIX_PRODUCTS, PACKED_PRODUCTS, QUANTIZERS
from onnxcustom.passes.int8.codes import MatrixCodes, RowCodes
from onnxcustom.passes.int8.frozen import FrozenMatrix, Load, MatrixReader
from onnxcustom.passes.simplify import simplify

LEAST_SIDE = 320
"""A smaller square matrix gains little more than the rounding of its rows costs."""
_LONGEST_SIDE, _LONGEST_RATIO = 20_000, 8
"""A longer side is a vocabulary. The gradient of its logits has a few large elements, and the many
small ones would be rounded away beside them. Nor should so large a matrix be in floats at once."""
_IDLE = (
    "precision='int8' changes nothing here, since the step has no product with a large frozen "
    "float32 or quantized matrix. It is for LoRA, or for frozen layers after trained ones."
)


class _Factor(NamedTuple):
    """What a node multiplies its first operand by."""

    matrix: FrozenMatrix
    is_transposed: bool

    @property
    def shape(self) -> Any:
        """The numbers of inputs and of outputs."""
        return self.matrix.value.shape[:: -1 if self.is_transposed else 1]


def with_integer_products(outputs: Iterable[Value], load: Load) -> list[Value]:
    """Run the products with large frozen matrices in integers. Each is then off by about 1%."""
    outputs, factor_of = list(outputs), _Factors()
    nodes = list(with_bodies(nodes_of(outputs)))
    exact = {*map(factor_of, _before_quantizers(nodes))}
    factors = (factor for factor in map(factor_of, nodes) if factor and factor not in exact)
    codes = _rounded(factors, MatrixReader(load))
    if not codes:
        warnings.warn(_IDLE, stacklevel=2)
        return outputs
    rows_of = cache(RowCodes.of)

    def replace(node: Node) -> Value | None:
        if (factor := factor_of(node)) is None or factor not in codes:
            return None
        (depth, width), matrix = factor.shape, codes[factor]
        return _as_output(node, rows_of(node.input, depth, matrix.gains).times(matrix), width)

    return rewrite(outputs, replace)


def _before_quantizers(nodes: Sequence[Node]) -> list[Node]:
    """List what leads to the file's own rounding, whose codes one more would move.

    The walk keeps to floats, since a recomputed node waits for gradients through its shape.
    """
    others = {y for node in nodes for y in node.outputs if not y.type.is_float}
    return nodes_of([node.input for node in nodes if node.kind in QUANTIZERS], stop=others)


class _Factors:
    """Gives the factor of a node, if that is worth rounding."""

    def __init__(self) -> None:
        self._known: dict[Any, _Factor | None] = {}

    def __call__(self, node: Node) -> _Factor | None:
        is_product = node.kind in MATRIX_PRODUCTS or node.kind in PACKED_PRODUCTS
        if not is_product or node["transA"] or node.output.type.dtype != np.float32:
            return None
        if (key := (node.kind, *node.operands[1:], *node.attributes.items())) not in self._known:
            self._known[key] = _factor(node)
        return self._known[key]


def _factor(node: Node) -> _Factor | None:
    w, is_transposed = node.inputs[1], bool(node["transB"])
    if node.kind in PACKED_PRODUCTS:
        try:
            (w,) = simplify([MATRICES[node.op_type](node.operands, node.attributes)])
        except UnknownShapeError:
            return None
        is_transposed = True
    if len(w.type.shape or ()) != 2:
        return None
    while inner := (w := unwrapped(w)).made_by("Transpose"):
        w, is_transposed = inner.input, is_transposed ^ (tuple(inner["perm"] or ()) != (0, 1))
    shape: Any = w.type.shape
    if not shape or not all(isinstance(d, int) and d for d in shape):
        return None
    short, long = sorted(shape)
    is_small = 2 * short * long < LEAST_SIDE * (short + long)
    if is_small or long > min(_LONGEST_SIDE, _LONGEST_RATIO * short):
        return None
    return None if (matrix := FrozenMatrix.of(w)) is None else _Factor(matrix, is_transposed)


def _rounded(factors: Iterable[_Factor], read: MatrixReader) -> dict[_Factor, MatrixCodes]:
    """Round each factor. One matrix is in floats at a time, for both of its directions."""
    sides: dict[FrozenMatrix, set[bool]] = {}
    for matrix, is_transposed in factors:
        sides.setdefault(matrix, set()).add(is_transposed)
    codes: dict[_Factor, MatrixCodes] = {}
    for matrix, wanted in sides.items():
        w = read(matrix)
        # Learned weights have both signs. A filter bank has not, and a logarithm may follow it.
        if -np.inf < w.min() < 0 < w.max() < np.inf:
            codes |= {_Factor(matrix, flip): MatrixCodes.of(w.T if flip else w) for flip in wanted}
    return codes


def _as_output(node: Node, product: Value, width: int) -> Value:
    """Give the product of the rows the shape, the factor and the bias of the node."""
    shape = node.output.type.shape
    if shape is not None and len(shape) == 2:
        y = assume(product, shape)
    else:
        y = assume(reshape(product, op.Shape(node.input, end=-1), width), shape)
    if node.kind == "Gemm":
        bias, y = node.optional(2), y if node["alpha"] == 1 else y * node["alpha"]
        if bias is not None and node["beta"] != 1:
            bias = bias * node["beta"]
    else:
        bias = node.optional(5)
    return y if bias is None else assume(y + bias, shape)
