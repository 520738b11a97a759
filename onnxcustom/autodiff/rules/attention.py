"""Attention and rotary embeddings. Heads are laid out as (batch, head, position, feature)."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from onnxcustom.autodiff.registry import Gradients, lowering, rule
from onnxcustom.autodiff.rules import arithmetic  # noqa: F401  Where's rule precedes its lowering
from onnxcustom.autodiff.rules.indexing import ungather
from onnxcustom.graph import Node, Value, constant, op
from onnxcustom.graph.padding import pad
from onnxcustom.graph.tensors import (
    arange,
    cast,
    mask,
    reshape,
    size,
    sizes,
    swap_axes,
    total,
    vector,
)
from onnxcustom.graph.types import numpy_dtype


def _heads(x: Value, count: int) -> Value:
    return x if x.rank == 4 else swap_axes(reshape(x, 0, 0, count, -1), 1, 2)


def _repeated(x: Value, like: Value) -> Value:
    """Keys or values, with a head for each head of the queries."""
    if x.shape[1] in (1, like.shape[1]):
        return x
    heads = vector(size(like, 1))
    spread = op.Expand(op.Unsqueeze(x, [2]), vector(heads / size(x, 1), 1, 1))
    return reshape(spread, size(x, 0), heads, *sizes(x)[2:])


def _dead_rows(logits: Value, axis: int = -1) -> Value:
    """Where every logit is ``-inf``, so that a softmax would be NaN."""
    return op.Equal(op.ReduceMax(logits, [axis]), -np.inf)


def _bias(node: Node, q: Value, k: Value) -> Value | None:
    """All that is added to the scores: the mask, and ``-inf`` where a key is out of reach."""
    given, past, valid = node.optional(3), node.optional(4), node.optional(6)
    keys, queries = arange(size(k, 2)), reshape(arange(size(q, 2)), -1, 1)
    allowed, biases = [], []
    if past is not None:
        queries = queries + size(past, 2)
    elif valid is not None:
        valid = reshape(valid, -1, 1, 1, 1)
        queries = queries + (valid - size(q, 2))
        allowed.append(keys < valid)
    if node["is_causal"]:
        allowed.append(keys <= queries)
    for side, distance in (("left", queries - keys), ("right", keys - queries)):
        if (reach := node[f"{side}_window_size"]) not in (None, -1):
            allowed.append(distance <= reach)

    def additive(condition: Value) -> Value:
        return op.Where(condition, constant(0, q.dtype), -np.inf)

    if given is not None:
        given = additive(given) if given.dtype == np.bool_ else cast(given, q.dtype)
        if given.shape[-1] != k.shape[2]:
            missing = vector(size(k, 2)) - size(given, -1)
            given = pad(given, vector(0, missing), [-1], -np.inf)
        biases.append(given)
    if allowed:
        biases.append(additive(reduce(Value.__and__, allowed)))
    return reduce(Value.__add__, biases) if biases else None


@lowering("Attention")
def attention(node: Node) -> Sequence[Value]:
    q = _heads(node.input, node["q_num_heads"])
    k, v = (_heads(x, node["kv_num_heads"]) for x in node.inputs[1:3])
    if node.optional(4) is not None:
        k, v = op.Concat(node.optional(4), k, axis=2), op.Concat(node.optional(5), v, axis=2)
    scale = node["scale"] or 1 / op.Sqrt(cast(vector(size(q, 3)), q.dtype))
    scores = (q * scale) @ swap_axes(_repeated(k, q))
    capped = node["softcap"] * op.Tanh(scores / node["softcap"]) if node["softcap"] else scores
    bias = _bias(node, q, k)
    dead = None if bias is None else _dead_rows(bias)
    logits = capped if dead is None else capped + op.Where(dead, 0, bias)
    if node["softmax_precision"]:
        logits = cast(logits, numpy_dtype(node["softmax_precision"]))
    weights = cast(op.Softmax(logits), v.dtype)
    y = weights @ _repeated(v, q)
    if dead is not None:
        y, weights = y * mask(~dead, y), weights * mask(~dead, y)
    if node.input.rank == 3:
        y = reshape(swap_axes(y, 1, 2), 0, 0, -1)
    stages = scores, capped, capped if bias is None else capped + bias, weights
    shown = stages[node["qk_matmul_output_mode"]]
    return (cast(y, q.dtype), k, v, cast(shown, q.dtype))[: len(node.outputs)]


@lowering("Where")
def guarded_softmax(node: Node) -> Value | None:
    """Exporters clear a fully masked row of attention after the softmax has made it NaN.

    That mends the value, but the NaN would still reach the gradient: clear the row before.
    """
    condition, filler, p = node.inputs
    widened = p.made_by("Cast")
    softmax = (widened.input if widened else p).made_by("Softmax")
    if softmax is None:
        return None
    logits, axis = softmax.input, softmax["axis"]
    if (guard := logits.made_by("Where")) is not None and guard.input is condition:
        return None
    if (test := condition.made_by("IsNaN")) is not None and test.input is p:
        condition = _dead_rows(logits, axis)
    elif axis != -1 or (condition.type.shape or ())[-1:] != (1,):
        return None
    safe = cast(op.Softmax(op.Where(condition, 0, logits), axis=axis), p.dtype)
    if filler.const is not None and filler.shape in ((), (1,)) and not filler.const.any():
        return safe * mask(~condition, p)
    return op.Where(condition, filler, safe)


@rule("RotaryEmbedding")
def rotary_embedding(node: Node, g: Value) -> Gradients:
    x, cos, sin = node.inputs[:3]
    positions = node.optional(3)
    half = vector(size(cos, -1))

    def pairs(v: Value) -> list[Value]:
        v, end = _heads(v, node["num_heads"]), 2 * half
        if node["interleaved"]:
            return [op.Slice(v, [start], end, [3], [2]) for start in (0, 1)]
        return [op.Slice(v, [0], half, [3]), op.Slice(v, half, end, [3])]

    (x1, x2), (g1, g2) = pairs(x), pairs(g)
    by_tables = [total(g1 * x1 + g2 * x2, [1]), total(g2 * x1 - g1 * x2, [1])]
    if positions is not None:
        each = op.Expand(positions, op.Shape(by_tables[0], end=2))
        by_tables = [ungather(cos, each, by_table) for by_table in by_tables]
    return op.RotaryEmbedding(g, cos, -sin, positions, **node.attributes), *by_tables
