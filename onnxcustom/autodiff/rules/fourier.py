"""Fourier transforms. A last axis of size 1 is a real number, and one of size 2 a complex one."""

from __future__ import annotations

import numpy as np

from onnxcustom.autodiff.registry import NoGradient, lowering, rule
from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.padding import pad
from onnxcustom.graph.tensors import Size, arange, assume, cast, mask, reshape, size, vector


def _length(x: Value, axis: Value) -> Value:
    return op.Gather(op.Shape(x), axis)


def _fitted(x: Value, axis: Value, length: Size) -> Value:
    """`x`, cut or filled with zeros at the end of an axis."""
    return pad(x, vector(0, length - _length(x, axis)), axis)


@rule("DFT")
def dft(node: Node, g: Value) -> Value:
    x, given, named = node.input, node.optional(1), node.optional(2)
    axis = op.Mod(vector(-2) if named is None else reshape(named, 1), x.rank)
    if node["inverse"] and node["onesided"]:
        return _real_inverse(x, g, axis)
    if node["inverse"]:
        back = op.DFT(g, None, named) / cast(_length(g, axis), g.dtype)
    else:
        n = _length(x, axis) if given is None else reshape(cast(given, np.int64), 1)
        back = op.DFT(_fitted(g, axis, n), None, named, inverse=1) * cast(n, g.dtype)
    back = _fitted(back, axis, _length(x, axis))
    return assume(_fitted(back, vector(-1), size(x, -1)), x.shape)


def _real_inverse(x: Value, g: Value, axis: Value) -> Value:
    """The gradient of half a spectrum, from that of its real signal.

    Given more or fewer frequencies than the signal has, the runtime departs from the standard.
    That is refused here if the sizes are known, and else by the last Reshape.
    """
    n, bins = _length(g, axis), _length(x, axis)
    if (fits := op.Equal(bins, n / 2 + 1).const) is not None and not fits.item():
        raise NoGradient("slice or pad the spectrum to dft_length // 2 + 1 frequencies first")
    k = arange(n / 2 + 1)
    # Each frequency but the two ends stands for its mirror image too.
    copies = (1 + mask((k > 0) & (2 * k < n), g)) / cast(n, g.dtype)
    copies = op.Reshape(copies, op.Where(op.Equal(arange(x.rank), axis), vector(-1), 1))
    back = op.DFT(g, None, reshape(axis), onesided=1)
    return assume(op.Reshape(back * copies, op.Shape(x)), x.shape)


@lowering("STFT")
def stft(node: Node) -> Value:
    signal, window, given = node.input, node.optional(2), node.optional(3)
    if signal.rank == 2:  # as PyTorch writes a real signal
        signal = op.Unsqueeze(signal, [2])
    whole = vector(size(signal, 1))
    if window is not None:
        length = vector(size(window, 0))
    else:
        length = whole if given is None else reshape(cast(given, np.int64), 1)
    step = reshape(cast(node.inputs[1], np.int64), 1)
    starts = arange((whole - length) / step + 1) * step
    frames = op.Gather(signal, reshape(starts, -1, 1) + arange(length), axis=1)
    if window is not None:
        frames = frames * reshape(window, -1, 1)
    return op.DFT(frames, None, 2, onesided=node["onesided"])
