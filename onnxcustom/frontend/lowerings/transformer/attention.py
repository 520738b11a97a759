"""Attention and MultiHeadAttention, whose masks lower the scores of padding by a finite amount."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxcustom.frontend.lowerings.transformer.heads import (
    LOWEST,
    from_heads,
    scores_of,
    split,
    to_heads,
)
from onnxcustom.frontend.lowerings.transformer.layer import FusedOperator, NotCovered
from onnxcustom.graph import op
from onnxcustom.graph.builder import Value, constant
from onnxcustom.graph.tensors import (
    arange,
    assume,
    cast,
    divided,
    ranked,
    reshape,
    size,
    vector,
    wide,
    zeros_like,
)


def attention(
    x: Value,
    weights: Value | None,
    bias: Value | None,
    mask: Value | None,
    past: Value | None,
    attention_bias: Value | None,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    **settings: float,
) -> list[Value]:
    """Without `weights`, `x` has been projected already."""
    projected = ranked(x, 3) if weights is None else ranked(x, 3) @ ranked(weights, 2)
    projected = projected if bias is None else projected + ranked(bias, 1)
    parts = split(projected, qkv_hidden_sizes or [divided(size(projected, 2), 3)] * 3)
    q, k, v = (to_heads(part, num_heads) for part in parts)
    if past is not None:
        k, v = (_appended(op.Gather(ranked(past, 5), i), new) for i, new in enumerate((k, v)))
    y, _ = _attend(q, k, v, size(q, 2), mask, attention_bias, **settings)
    if len({*qkv_hidden_sizes}) > 1:  # keys and values of two widths cannot be stacked
        return [y]
    return [y, op.Concat(op.Unsqueeze(k, [0]), op.Unsqueeze(v, [0]), axis=0)]


def multi_head_attention(
    q: Value,
    k: Value | None,
    v: Value | None,
    bias: Value | None,
    mask: Value | None,
    attention_bias: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    *,
    num_heads: int,
    **settings: float,
) -> list[Value]:
    if k is None:
        q, k, v = _unpacked(q, 3)
    elif v is None:
        k, v = _unpacked(k, 2)
    q, are_heads = ranked(q, 3), k.rank == 4  # as the cache of a cross-attention gives them
    if bias is not None:
        width = size(q, 2)
        for_q, for_k, for_v = split(ranked(bias, 1), [width, width, size(bias, 0) - width - width])
        q = q + for_q
        k, v = (k, v) if are_heads else (k + for_k, v + for_v)
    if not are_heads:
        k, v = to_heads(k, num_heads), to_heads(v, num_heads)
    new = size(k, 2)
    if past_key is not None and past_value is not None:
        k, v = _appended(past_key, k), _appended(past_value, v)
    y, logits = _attend(to_heads(q, num_heads), k, v, new, mask, attention_bias, **settings)
    return [y, k, v, logits]


def _unpacked(x: Value, count: int) -> list[Value]:
    """The parts of a tensor laid out as (batch, position, head, part, feature)."""
    return [reshape(op.Gather(ranked(x, 5), i, axis=3), 0, 0, -1) for i in range(count)]


def _appended(past: Value, new: Value) -> Value:
    if ranked(past, 4).shape[2] == 0:
        return new
    joined = op.Concat(ranked(past, 4), new, axis=2)
    return assume(joined, (*new.shape[:2], joined.shape[2], new.shape[3]))


def _attend(
    q: Value,
    k: Value,
    v: Value,
    new_keys: int | Value,
    mask: Value | None,
    attention_bias: Value | None,
    *,
    scale: float = 0.0,
    unidirectional: float = 0,
    mask_filter_value: float = -10000.0,
) -> tuple[Value, Value]:
    """The result, and what the softmax was taken of."""
    logits = scores_of(wide(q), wide(k), scale)
    keys, penalty = arange(size(k, 2)), None
    if mask is not None:
        penalty = op.Where(_visible(mask, keys, q), constant(0, logits.dtype), mask_filter_value)
    if unidirectional:
        queries = reshape(arange(size(q, 2)), -1, 1)
        reached = keys <= queries + (vector(size(k, 2)) - new_keys)
        if not (isinstance(new_keys, int) and new_keys == q.shape[2]):
            reached |= op.Equal(queries + 1, vector(size(q, 2)))  # the last query sees every key
        penalty = op.Where(
            reached, constant(0, logits.dtype) if penalty is None else penalty, LOWEST
        )
    for term in (attention_bias, penalty):
        if term is not None:
            logits = assume(logits + wide(term), logits.shape)
    y = from_heads(op.Softmax(logits) @ wide(v))
    return cast(assume(y, (q.shape[0], *y.shape[1:])), q.dtype), cast(logits, q.dtype)


def _visible(mask: Value, keys: Value, q: Value) -> Value:
    """Which keys are not padding, in a shape that broadcasts to the scores."""
    if mask.rank in (2, 3):
        return op.Unsqueeze(mask > 0, [1, 2][: 4 - mask.rank])
    if mask.rank != 1:
        raise NotCovered(f"a mask of rank {mask.rank} is not supported")
    bounds = cast(mask, np.int64)
    if mask.shape[0] == q.shape[0]:
        return keys < op.Unsqueeze(bounds, [1, 2, 3])
    # The end of each row comes first. Its start follows only in a mask of twice the batch's size.
    rows = vector(size(q, 0))
    padded = op.Concat(bounds, zeros_like(bounds), axis=0)
    ends, starts = op.Slice(padded, [0], rows), op.Slice(padded, rows, 2 * rows)
    starts = starts * cast(op.Equal(op.Shape(mask), 2 * rows), np.int64)
    return (keys < op.Unsqueeze(ends, [1, 2, 3])) & (keys >= op.Unsqueeze(starts, [1, 2, 3]))


_SETTINGS = ("scale", "unidirectional", "mask_filter_value")
ATTENTION = FusedOperator(
    attention,
    settings=_SETTINGS,
    refused_inputs=("past_sequence_length",),
    fixed={"do_rotary": 0, "past_present_share_buffer": 0},
    ignored=("rotary_embedding_dim",),
)
MULTI_HEAD_ATTENTION = FusedOperator(
    multi_head_attention,
    settings=_SETTINGS,
    refused_inputs=("past_sequence_length", "cache_indirection"),
    since=(1, 21),
)
