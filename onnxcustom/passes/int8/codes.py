"""The two factors of a product in integers: the rows as the step runs, and the matrix ahead of it.

A transformer's activations have a few channels that are far larger than the rest, which would leave
the rest no bits. So both factors are first turned by an orthogonal matrix, which spreads each
channel over a block of them and does not change the product.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from onnxcustom.graph import Value, constant, op
from onnxcustom.graph.builder import apply
from onnxcustom.graph.schemas import MICROSOFT, Operator
from onnxcustom.graph.tensors import cast, reshape, total
from onnxcustom.graph.types import Type
from onnxcustom.passes.memory.control_dependency import make_control_token, wait_for

BLOCK = 64
"""The channels that are turned together."""
_ROW_LIMIT, _MATRIX_LIMIT = 127, 63
"""The kernel for AVX2 adds two products in 16 bits, which a matrix of 8 bits would saturate."""
_IN_CACHE = 1 << 17
"""Elements. So many of a matrix are prepared at a time."""
_MIDDLE = constant(128, np.uint8)
_KERNEL = Operator("MatMulIntegerToFloat", MICROSOFT, 1)


@cache
def _turn() -> Value:
    """Build a Hadamard matrix. Its rows get random signs, or it would gather a common offset."""
    turn = np.ones((1, 1))
    while len(turn) < BLOCK:
        turn = np.kron(turn, [[1, 1], [1, -1]])
    signs = np.random.RandomState(0).choice([-1, 1], (BLOCK, 1))  # the same in every NumPy
    return constant(signs * turn / BLOCK**0.5, np.float32)


class MatrixCodes(NamedTuple):
    """A turned matrix of inputs x outputs, with a scale for each output."""

    codes: Value
    scales: Value

    @classmethod
    def of(cls, w: np.ndarray) -> MatrixCodes:
        """Round a matrix of finite numbers, with rows of zeros to fill its last block."""
        (depth, width), turn = w.shape, np.asarray(_turn().const).T
        filling = -depth % BLOCK
        codes, scales = np.empty((depth + filling, width), np.int8), np.empty(width, np.float32)
        count = max(BLOCK, _IN_CACHE // depth)
        for part in (slice(start, start + count) for start in range(0, width, count)):
            columns = np.pad(w[:, part], [(0, filling), (0, 0)]) if filling else w[:, part]
            turned = (turn @ columns.reshape(-1, BLOCK, columns.shape[1])).reshape(columns.shape)
            largest = np.maximum(turned.max(0), -turned.min(0))
            scales[part] = np.maximum(largest / _MATRIX_LIMIT, np.finfo(np.float32).tiny)
            turned *= 1 / scales[part]
            codes[:, part] = np.rint(turned, out=turned)
        return cls(constant(codes), constant(scales))


class RowCodes(NamedTuple):
    """Turned rows, with a scale for each. So no row's rounding depends on another row."""

    codes: Value
    scales: Value
    token: Value

    @classmethod
    def of(cls, x: Value, depth: int) -> RowCodes:
        """Round the vectors along the last axis of `x`, which have `depth` elements."""
        if filling := -depth % BLOCK:
            x = op.Pad(x, [0, filling], None, [-1])
        turned = reshape(reshape(x, -1, BLOCK) @ _turn(), -1, depth + filling)
        # ReduceMax may overlook a NaN, and codes cannot hold one. A sum carries it to the scale.
        summed = total(turned, [1])
        scales = op.ReduceMax(abs(turned), [1], keepdims=0) / _ROW_LIMIT + (summed - summed)
        # A row of zeros gets any codes, which its scale of zero undoes.
        codes = op.QuantizeLinear(turned, scales, op.Expand(_MIDDLE, op.Shape(scales)), axis=0)
        token = cast(make_control_token(scales), np.int64)
        return cls(codes, op.Unsqueeze(scales, [1]), token)

    def times(self, matrix: MatrixCodes) -> Value:
        """Multiply the rows by a matrix, for a result in float32."""
        # Of a constant the runtime would keep a packed copy, in twice the memory, for about 10%.
        codes = wait_for(matrix.codes, self.token)
        known = Type(np.dtype(np.float32), (self.codes.shape[0], codes.shape[1]))
        operands = [self.codes, codes, self.scales, matrix.scales, _MIDDLE]
        return apply(_KERNEL, operands, outputs=[known])[0]
