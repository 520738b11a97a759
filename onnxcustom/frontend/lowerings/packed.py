"""Matrices that are stored in blocks of a few bits, unpacked by standard operators."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np

from onnxcustom.frontend.lowerings import Attributes, Inputs
from onnxcustom.graph import op
from onnxcustom.graph.builder import UnknownShapeError, Value, constant
from onnxcustom.graph.tensors import cast, reshape, sizes

_FP4 = np.array([0, 1 / 16, 8, 12, 4, 6, 2, 3]) / 12
_NF4 = (
    *(-1.0, -0.69619280, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.09105004, 0.0),
    *(0.07958030, 0.16093020, 0.24611230, 0.33791524, 0.44070983, 0.56261700, 0.72295684, 1.0),
)
_LEVELS = {0: np.concatenate([_FP4, -_FP4]), 1: np.array(_NF4)}
"""By MatMulBnb4's quant_type, what each code stands for, as a share of its block's largest."""


class UnknownLayoutError(UnknownShapeError):
    """The node may run, but which matrix it applies is not known."""


def nbits_matrix(inputs: Inputs, attributes: Attributes) -> Value:
    """The matrix of a MatMulNBits in floats, as outputs x inputs."""
    (packed, scales), (zeros, groups) = inputs[1:3], [*inputs, None, None][3:5]
    n, k, block = attributes["N"], attributes["K"], attributes["block_size"]
    bits, blocks = attributes.get("bits", 4), -(-k // block)
    if attributes.get("weight_prepacked"):
        raise UnknownLayoutError("weight_prepacked is a layout for one GPU; quantize without it")
    if groups is not None and zeros is not None and not zeros.type.is_float:
        raise UnknownLayoutError("beside g_idx, the CPU kernel may ignore packed zero_points")
    codes, scales = _unpacked(packed, bits, scales.dtype), reshape(scales, n, blocks)
    if zeros is None:
        zeros = constant(np.full((1, blocks), 1 << bits - 1), scales.dtype)
    elif zeros.type.is_float:
        zeros = reshape(zeros, n, blocks)
    else:
        zeros = _first(reshape(_unpacked(zeros, bits, scales.dtype), n, -1), blocks)
    if groups is not None:  # each input names its block
        zeros, scales = (op.Gather(x, _first(groups, k), axis=1) for x in (zeros, scales))
        return (_first(reshape(codes, n, -1), k) - zeros) * scales
    w = (reshape(codes, n, blocks, block) - op.Unsqueeze(zeros, [2])) * op.Unsqueeze(scales, [2])
    return _first(reshape(w, n, -1), k)


def bnb_matrix(inputs: Inputs, attributes: Attributes) -> Value:
    """The matrix of a MatMulBnb4 in floats, as outputs x inputs."""
    (packed, largest), n, k = inputs[1:3], attributes["N"], attributes["K"]
    if not attributes.get("transB", 1):
        raise UnknownLayoutError("transB=0 is not supported")
    pairs = constant(_LEVELS[attributes["quant_type"]][digits(4)[:, ::-1]], largest.dtype)
    levels, block = reshape(op.Gather(pairs, cast(packed, np.int32)), -1), attributes["block_size"]
    if missing := -2 * packed.shape[0] % block:  # the blocks run on across the rows
        levels = op.Pad(levels, [0, missing])
    w = reshape(levels, -1, block) * reshape(largest, -1, 1)
    return reshape(_first(reshape(w, -1), n * k), n, k)


MATRICES = {"MatMulBnb4": bnb_matrix, "MatMulNBits": nbits_matrix}


def block_table(inputs: Inputs, attributes: Attributes) -> Value:
    """The table of a GatherBlockQuantized in floats."""
    codes, scales, zeros = inputs[0], inputs[2], [*inputs, None][3]
    axis, block = attributes.get("quantize_axis", 1), attributes.get("block_size", 128)
    bits, is_packed = attributes.get("bits", 4), codes.dtype == np.uint8

    def floats(x: Value) -> Value:
        if not is_packed:
            return cast(x, scales.dtype)
        return reshape(_unpacked(x, bits, scales.dtype), *sizes(x)[:-1], -1)

    def spread(x: Value) -> Value:
        length = table.shape[axis]
        assert isinstance(length, int)
        return op.Gather(x, np.arange(length) // (block or length), axis=axis)

    table = floats(codes)
    middle = 1 << bits - 1 if is_packed else 0
    return (table - (middle if zeros is None else spread(floats(zeros)))) * spread(scales)


def _unpacked(packed: Value, bits: int, dtype: np.dtype[Any]) -> Value:
    """The numbers in each byte, along a new last axis unless there is only one."""
    if bits not in (2, 4, 8):
        raise UnknownLayoutError(f"bits is {bits}, and only 2, 4 and 8 are supported")
    if bits == 8:
        return cast(packed, dtype)
    return op.Gather(constant(digits(bits), dtype), cast(packed, np.int32))


@cache
def digits(bits: int) -> np.ndarray:
    """List for each byte the numbers of so many bits that it holds, lowest first."""
    return np.arange(256)[:, None] >> np.arange(0, 8, bits) & (1 << bits) - 1


def _first(x: Value, count: int) -> Value:
    """Without the padding at the end of the last axis."""
    return x if x.shape[-1] == count else op.Slice(x, [0], [count], [-1])
