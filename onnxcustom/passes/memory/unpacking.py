"""Products with a matrix that is stored in blocks of a few bits, as a training step runs them.

MatMulNBits cannot multiply by the transpose of its matrix, so a gradient needs that in floats.
The gradient rule looks them up in a table, which any device can do. On a CPU, DequantizeLinear is
ten times quicker, provided that its blocks do not lie along the last axis.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from onnxcustom.frontend.lowerings.packed import digits
from onnxcustom.graph import Node, Value, constant, op
from onnxcustom.graph.rewriting import node_pass, rewrite_if_any
from onnxcustom.graph.tensors import assume, cast, unwrapped
from onnxcustom.graph.traits import NBITS
from onnxcustom.passes.memory.control_dependency import make_control_token, wait_for

SLAB = 1 << 21
"""Elements. No more of a matrix than this is in floats at a time."""


class _Blocks(NamedTuple):
    """A matrix of outputs x inputs. Each block of inputs is ``(code - zero) * scale``."""

    packed: np.ndarray
    """Bytes, as outputs x blocks x bytes of a block."""
    bits: int
    zeros: np.ndarray
    scales: np.ndarray
    """Like the zeros, as outputs x blocks."""


def with_quick_unpacking(outputs: Iterable[Value]) -> list[Value]:
    """The same results, but for rounding. The stored arrays are not copied."""

    def unpack(node: Node) -> Value | None:
        is_plain = node.kind == "Gemm" and not (node["transA"] or node["transB"])
        if not is_plain or len(node.inputs) > 2 or (matrix := _blocks(node.inputs[1])) is None:
            return None
        return assume(_times(node.input, matrix, node["alpha"]), node.output.type.shape)

    return rewrite_if_any(outputs, lambda node: node.kind == NBITS, unpack)


@node_pass(only=lambda node: node.kind == NBITS and bool(node["accuracy_level"]))
def with_float_products(node: Node) -> Sequence[Value]:
    """Run MatMulNBits on its input as it is, where ``accuracy_level`` allows rounding to 8 bits.

    That is the function which the gradient is of.
    """
    return node.rebuilt(*node.operands, accuracy_level=None)


def _blocks(w: Value) -> _Blocks | None:
    """The parts of a matrix that `nbits_matrix` has unpacked from constants."""
    flat = w.made_by("Reshape")
    scaled = flat and flat.input.made_by("Mul")
    centred = scaled and scaled.input.made_by("Sub")
    if not (scaled and centred) or w.type.dtype != np.float32:
        return None
    shape: Any = centred.input.type.shape or ()
    if len(shape) != 3 or not all(isinstance(d, int) for d in shape):
        return None
    n, count, block = shape
    codes = _codes(centred.input)
    zeros, scales = (_numbers(node.inputs[1]) for node in (centred, scaled))
    if codes is None or zeros is None or scales is None or w.type.shape != (n, count * block):
        return None
    packed, bits = codes
    is_by_block = all(a.shape in ((n, count, 1), (1, count, 1)) for a in (zeros, scales))
    if not is_by_block or block % (8 // bits) or not np.isin(zeros, range(1 << bits)).all():
        return None
    zeros, scales = (np.broadcast_to(a[..., 0], (n, count)) for a in (zeros, scales))
    return _Blocks(packed.reshape(n, count, -1), bits, zeros, scales)


def _codes(x: Value) -> tuple[np.ndarray, int] | None:
    """If `x` is the digits of stored bytes, lowest first: those bytes, and the bits of a digit."""
    while node := x.made_by("Reshape", "Identity"):
        x = node.input
    bits = 8
    if lookup := x.made_by("Gather"):
        table, x = lookup.input.const, lookup.inputs[1]
        if table is None or table.shape not in ((256, 2), (256, 4)) or lookup["axis"]:
            return None
        bits //= table.shape[1]
        if not np.array_equal(table, digits(bits)):
            return None
    widened = x.made_by("Cast") if x.type.dtype in (np.int32, np.float32) else None
    packed = None if widened is None else widened.input.const
    return (packed, bits) if packed is not None and packed.dtype == np.uint8 else None


def _numbers(x: Value) -> np.ndarray | None:
    """The elements of a constant that was reshaped, or unpacked and cut to length."""
    x = unwrapped(x)
    shape: Any = x.type.shape
    if x.node is None or shape is None or not all(isinstance(d, int) for d in shape):
        return x.const
    if (codes := _codes(x)) is not None:
        packed, bits = codes
        return digits(bits).astype(np.uint8)[packed].reshape(shape)
    if x.made_by("Reshape", "Unsqueeze"):
        return None if (a := _numbers(x.node.input)) is None else a.reshape(shape)
    if x.made_by("Slice") and len(x.node.inputs) == 4 and x.node.inputs[1].type.content == (0,):
        return None if (a := _numbers(x.node.input)) is None else a[tuple(map(slice, shape))]
    return None


def _times(rows: Value, matrix: _Blocks, alpha: float) -> Value:
    """``alpha * rows @ matrix``, summed over slabs of the matrix."""
    n, count, length = matrix.packed.shape
    # Each digit stays in its place in the byte, which the scale makes up for. That spares a shift.
    places = (1 << np.arange(0, 8, matrix.bits)).astype(np.uint8)[:, None]
    width, summed = count * length * len(places), None
    height = max(1, SLAB // width)
    for start in range(0, n, height):
        part = slice(start, min(start + height, n))
        # What waits for the sum so far is neither folded into a constant nor computed too soon.
        nothing = make_control_token(rows if summed is None else summed)
        late = cast(nothing, np.int64)
        packed = matrix.packed[part].reshape(part.stop - start, -1)
        codes = op.Unsqueeze(op.Transpose(wait_for(constant(packed), late)), [1])
        if matrix.bits < 8:
            codes = op.BitwiseAnd(codes, places * np.uint8((1 << matrix.bits) - 1))
        scales = op.Unsqueeze(op.Transpose(constant(matrix.scales[part]) + nothing), [1])
        zeros = matrix.zeros[part].T[:, None].astype(np.uint8) * places
        steps = scales * (1 / places.astype(np.float32))
        w = op.DequantizeLinear(codes, steps, zeros, axis=0, block_size=length)
        taken = rows
        if n > height:
            taken = op.Slice(rows, np.array([start]) + late, [part.stop], [1])
            taken = assume(taken, (rows.shape[0], len(packed)))
        summed = op.Gemm(taken, op.Reshape(w, [width, -1]), summed, alpha=alpha, transB=1)
    assert summed is not None
    return summed
