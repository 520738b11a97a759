"""The two factors of a product in integers: the rows as the step runs, and the matrix ahead of it.

A transformer's activations have a few channels that are far larger than the rest, which would leave
the rest no bits. So both factors are first turned by an orthogonal matrix, which spreads each
channel over all of them and does not change the product.

Turning spreads the rounding error too. A large channel that meets a small row of the matrix would
bring its error to the large rows, so rows of very unlike norms first hand those to their channels.
"""

from __future__ import annotations

from functools import cache, partial
from typing import NamedTuple

import numpy as np

from onnxcustom.graph import Value, constant, op
from onnxcustom.graph.builder import apply
from onnxcustom.graph.schemas import MICROSOFT, Operator
from onnxcustom.graph.tensors import cast, reshape, size, total
from onnxcustom.graph.types import Type
from onnxcustom.passes.memory.control_dependency import make_control_token, wait_for

_LIMIT = 127
_IN_CACHE = 1 << 17
"""Elements. So many of a matrix are prepared at a time."""
_UNEVEN = 4
"""A row so many times below the root mean square of all may raise the error by that factor."""
_MIDDLE = constant(128, np.uint8)
_KERNEL = Operator("MatMulIntegerToFloat", MICROSOFT, 1)


class _Turn(NamedTuple):
    """An orthogonal matrix as two small ones. One mixes the channels in each block of them, and
    the other mixes the blocks."""

    within: Value
    across: Value
    filling: int
    """The zeros that fill the last block."""


@cache
def _turn(depth: int) -> _Turn:
    block = 32 if depth <= 2048 else 64
    hadamard = np.ones((1, 1))
    while len(hadamard) < block:
        hadamard = np.kron(hadamard, [[1, 1], [1, -1]]) / 2**0.5
    count = -(-depth // block)
    angles = 2 * np.pi / count * np.outer(range(count), range(count))
    hartley = (np.cos(angles) + np.sin(angles)) / count**0.5  # which exists for any size
    # Without random signs, an offset that all channels share would be gathered into one.
    signs = partial(np.random.RandomState(0).choice, [-1, 1])  # the same in every NumPy
    within, across = hadamard * signs((block, 1)), hartley * signs(count)
    return _Turn(constant(within, np.float32), constant(across, np.float32), -depth % block)


class MatrixCodes(NamedTuple):
    """A turned matrix of inputs x outputs, with a scale for each output."""

    codes: Value
    scales: Value
    gains: Value | None
    """What each input has to be multiplied by, if the rows were brought to one norm."""

    @classmethod
    def of(cls, w: np.ndarray) -> MatrixCodes:
        """Round a matrix of finite numbers, with rows of zeros to fill its last block."""
        (depth, width), turn, (w, gains) = w.shape, _turn(len(w)), _with_even_rows(w)
        within, across = np.asarray(turn.within.const).T, np.asarray(turn.across.const)
        w = np.pad(w, [(0, turn.filling), (0, 0)]) if turn.filling else w
        codes, scales = np.empty(w.shape, np.int8), np.empty(width, np.float32)
        count = max(64, _IN_CACHE // depth)
        for part in (slice(start, start + count) for start in range(0, width, count)):
            blocks = within @ w[:, part].reshape(len(across), len(within), -1)
            turned = (across @ blocks.reshape(len(across), -1)).reshape(len(w), -1)
            # The kernel for AVX2 adds the products of each pair of inputs in 16 bits, and would
            # saturate. So a pair's sum keeps to the limit too, which costs half a bit.
            pairs = turned[::2] + turned[1::2]
            largest = np.maximum(abs(turned).max(0), abs(pairs).max(0))
            scales[part] = np.maximum(largest / _LIMIT, np.finfo(np.float32).tiny)
            turned *= 1 / scales[part]
            codes[:, part] = np.rint(turned, out=turned)
        return cls(constant(codes), constant(scales), gains)


def _with_even_rows(w: np.ndarray) -> tuple[np.ndarray, Value | None]:
    unit = w / max(w.max(), -w.min())  # whose squares cannot overflow
    squares = np.einsum("ij,ij->i", unit, unit)
    if _UNEVEN**2 * squares.min() >= squares.mean():
        return w, None
    gains = np.sqrt(squares / squares.mean())
    return w / np.where(gains > 0, gains, np.inf)[:, None], constant(gains)


class RowCodes(NamedTuple):
    """Turned rows, with a scale for each. So no row's rounding depends on another row."""

    codes: Value
    scales: Value
    token: Value

    @classmethod
    def of(cls, x: Value, depth: int, gains: Value | None) -> RowCodes:
        """Round the vectors along the last axis of `x`, which have `depth` elements."""
        within, across, filling = _turn(depth)
        x = x if gains is None else x * gains
        x = op.Pad(x, [0, filling], None, [-1]) if filling else x
        blocks = reshape(x, -1, size(across, 0), size(within, 0))
        turned = reshape(across @ (blocks @ within), -1, depth + filling)
        # ReduceMax may overlook a NaN, and codes cannot hold one. A sum carries it to the scale.
        summed = total(turned, [1])
        scales = op.ReduceMax(abs(turned), [1], keepdims=0) / _LIMIT + (summed - summed)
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
