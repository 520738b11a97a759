"""Normalisation layers. The rules put as much of the arithmetic as they can on the statistics."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnxcustom.autodiff.registry import Gradients, lowering, rule
from onnxcustom.autodiff.rules.arithmetic import nonzero
from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.tensors import (
    assume,
    cast,
    full_like,
    inverse_root,
    mean,
    reshape,
    reshape_like,
    size,
    total,
    vector,
    wide,
    zeros_like,
)


def _count(x: Value, axes: Sequence[int]) -> Value:
    return cast(vector(math.prod(size(x, axis) for axis in axes)), x.dtype)


def _centred(x: Value, axes: Sequence[int], node: Node) -> tuple[Value, Value]:
    """`x` less its mean, and the inverse of its standard deviation."""
    centred = x - mean(x, axes, keepdims=True)
    return centred, inverse_root(mean(centred * centred, axes, keepdims=True) + node["epsilon"])


def _through_statistics(g: Value, unit: Value, axes: Sequence[int]) -> Value:
    """`g` less what the mean and the variance take back. `unit` is the standardised input."""
    return g - mean(g, axes, keepdims=True) - unit * mean(g * unit, axes, keepdims=True)


def _per_channel(values: Value, x: Value) -> Value:
    return reshape(values, -1, *[1] * (x.rank - 2))


def _beside_channels(x: Value) -> list[int]:
    return [0, *range(2, x.rank)]


@rule("LayerNormalization")
def layer_normalization(
    node: Node, g: Value | None, by_mean: Value | None = None, by_inverse: Value | None = None
) -> Gradients:
    x, scale = map(wide, node.inputs[:2])
    g = zeros_like(x) if g is None else wide(g)
    axes = range(node["axis"] % x.rank, x.rank)
    if x.dtype == np.float32:  # one kernel for five; its statistics are never wider than this
        unit, _, inverse = op.LayerNormalization.many(3, x, full_like(scale, 1), **node.attributes)
    else:
        centred, inverse = _centred(x, axes, node)
        unit = centred * inverse
    by_x = _through_statistics(g * scale, unit, axes) * inverse
    if by_mean is not None:
        by_x += cast(by_mean, x.dtype) / _count(x, axes)
    if by_inverse is not None:
        by_x -= unit * (cast(by_inverse, x.dtype) * inverse * inverse / _count(x, axes))
    return by_x, g * unit, g


@rule("RMSNormalization")
def rms_normalization(node: Node, g: Value) -> Gradients:
    x, scale, g = map(wide, (*node.inputs, g))
    axes = range(node["axis"] % x.rank, x.rank)
    inverse = inverse_root(mean(x * x, axes, keepdims=True) + node["epsilon"])
    unit, scaled = x * inverse, g * scale
    return (scaled - unit * mean(scaled * unit, axes, keepdims=True)) * inverse, g * unit


@rule("GroupNormalization")
def group_normalization(node: Node, g: Value) -> Gradients:
    x, scale, g = map(wide, (*node.inputs[:2], g))
    grouped = (size(x, 0), node["num_groups"], -1)
    centred, inverse = _centred(reshape(x, *grouped), [2], node)
    unit, scaled = centred * inverse, reshape(g * _per_channel(scale, x), *grouped)
    by_x = reshape_like(_through_statistics(scaled, unit, [2]) * inverse, x)
    axes = _beside_channels(x)
    by_scale, by_bias = total(g * reshape_like(unit, x), axes), total(g, axes)
    return by_x, assume(by_scale, scale.shape), assume(by_bias, node.inputs[2].shape)


def _by_channel(node: Node, g: Value, axes: Sequence[int]) -> list[Value]:
    """The gradients of input, scale and bias, where no statistic mixes channels."""
    x, scale, g = map(wide, (*node.inputs[:2], g))
    centred, inverse = _centred(x, axes, node)
    by_scale = total(g * centred, axes, keepdims=True) * inverse
    by_bias, count = total(g, axes, keepdims=True), _count(x, axes)
    taken_back = centred * (by_scale * inverse / count) + by_bias / count
    by_x = (g - taken_back) * (inverse * _per_channel(scale, x))
    sums = (total(part, _beside_channels(x)) for part in (by_scale, by_bias))
    return [assume(part, v.shape) for part, v in zip((by_x, *sums), node.inputs)]


@rule("InstanceNormalization")
def instance_normalization(node: Node, g: Value) -> Gradients:
    return _by_channel(node, g, range(2, g.rank))


@rule("BatchNormalization")
def batch_normalization(node: Node, g: Value | None, *by_running: Value | None) -> Gradients:
    g = zeros_like(node.input) if g is None else g
    if node["training_mode"]:
        return _with_batch_statistics(node, g, *by_running)
    x, scale, _, centre, variance, g = map(wide, (*node.inputs, g))
    axes, inverse = _beside_channels(x), inverse_root(variance + node["epsilon"])
    by_bias, gain = total(g, axes), scale * inverse
    by_scale = (total(g * x, axes) - by_bias * centre) * inverse
    by_statistics = -by_bias * gain, -0.5 * by_scale * gain * inverse
    found = g * _per_channel(gain, x), by_scale, by_bias, *by_statistics
    return [assume(part, v.shape) for part, v in zip(found, node.inputs)]


def _with_batch_statistics(
    node: Node, g: Value, by_mean: Value | None = None, by_variance: Value | None = None
) -> Gradients:
    x, momentum = wide(node.input), node["momentum"]
    axes = _beside_channels(x)
    by_x, by_scale, by_bias = _by_channel(node, g, axes)
    share = (1 - momentum) / _count(x, axes)
    if by_mean is not None:
        by_x += _per_channel(cast(by_mean, x.dtype) * share, x)
    if by_variance is not None:
        centred = x - mean(x, axes, keepdims=True)
        by_x += centred * _per_channel(cast(by_variance, x.dtype) * (2 * share), x)
    by_old = [None if part is None else part * momentum for part in (by_mean, by_variance)]
    return assume(by_x, x.shape), by_scale, by_bias, *by_old


@rule("MeanVarianceNormalization")
def mean_variance_normalization(node: Node, g: Value) -> Value:
    x, y, axes = node.input, node.output, node["axes"]
    centred = x - mean(x, axes, keepdims=True)
    deviation = op.Sqrt(mean(centred * centred, axes, keepdims=True))
    return _through_statistics(g, y, axes) / (deviation + (node["epsilon"] or 1e-9))


@rule("LpNormalization")
def lp_normalization(node: Node, g: Value) -> Value:
    x, y, axes = node.input, node.output, [node["axis"]]
    slope = y if node["p"] == 2 else op.Sign(x)
    norm = total(x * slope, axes, keepdims=True)
    return (g - slope * total(g * y, axes, keepdims=True)) / nonzero(norm)


@lowering("LRN")
def lrn(node: Node) -> Value:
    x, n = wide(node.input), node["size"]
    squares = reshape(x * x, size(x, 0), 1, size(x, 1), -1)
    pads = [(n - 1) // 2, 0, n // 2, 0]
    means = op.AveragePool(squares, kernel_shape=[n, 1], pads=pads, count_include_pad=1)
    damping = (node["bias"] + node["alpha"] * reshape_like(means, x)) ** -node["beta"]
    return cast(x * damping, node.input.dtype)
