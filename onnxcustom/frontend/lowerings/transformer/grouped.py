"""GroupQueryAttention. Each row has a length of its own, and its padding is on the right."""

from __future__ import annotations

from functools import cache

import numpy as np
import onnx.parser

from onnxcustom.frontend.lowerings.transformer.heads import (
    LOWEST,
    from_heads,
    grouped_product,
    scores_of,
    split,
    to_heads,
)
from onnxcustom.frontend.lowerings.transformer.layer import FusedOperator, NotCovered
from onnxcustom.frontend.lowerings.transformer.rotary import at_positions, rotate
from onnxcustom.graph import op
from onnxcustom.graph.builder import Value, constant
from onnxcustom.graph.tensors import (
    arange,
    assume,
    cast,
    divided,
    inverse_root,
    mask,
    mean,
    ranked,
    reshape,
    size,
    swap_axes,
    vector,
    wide,
)
from onnxcustom.runtime import Device, Session

NORM_EPSILON = 1e-6


def group_query_attention(
    q: Value,
    k: Value | None,
    v: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last_positions: Value,
    longest: Value,
    cos: Value | None,
    sin: Value | None,
    position_ids: Value | None,
    attention_bias: Value | None,
    head_sink: Value | None,
    k_scale: Value | None,
    v_scale: Value | None,
    q_gain: Value | None,
    k_gain: Value | None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    sliding_window_cache: int = 0,
    qk_norm_epsilon: float = NORM_EPSILON,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
) -> list[Value]:
    if local_window_size == 0:
        raise NotCovered("local_window_size=0 is not supported")
    if sliding_window_cache and local_window_size < 0:
        raise NotCovered("sliding_window_cache=1 needs a local_window_size")
    if k_scale is not None or v_scale is not None:
        raise NotCovered("the input k_scale or v_scale is not supported")
    q, k, v = _heads(ranked(q, 3), k, v, num_heads, kv_num_heads)
    q = _normalized(q, q_gain, q_norm_epsilon or qk_norm_epsilon)
    k = _normalized(k, k_gain, k_norm_epsilon or qk_norm_epsilon)
    count, longest = vector(size(q, 2)), reshape(cast(longest, np.int64), 1)
    lengths = assume(reshape(cast(last_positions, np.int64), 0, 1), (q.shape[0], 1)) + 1
    has_past = past_key is not None and ranked(past_key, 4).shape[2] != 0
    cached = op.Max(lengths - count, 0) if has_past else constant([[0]])
    queries = cached + arange(count)

    if do_rotary == 1:
        assert cos is not None and sin is not None
        positions = queries
        if position_ids is not None:  # of a first prompt, only the first position is read
            given = ranked(position_ids, 2)
            positions = op.Where(
                op.Equal(longest, count), op.Slice(given, [0], [1], [1]) + queries, given
            )
        cos, sin = (op.Unsqueeze(at_positions(table, positions), [1]) for table in (cos, sin))
        q, k = (rotate(x, cos, sin, interleaved=rotary_interleaved) for x in (q, k))
    presents = [k, v]
    if has_past:
        assert past_key is not None and past_value is not None
        pasts = [ranked(past_key, 4), ranked(past_value, 4)]
        if sliding_window_cache:
            room = vector(size(pasts[0], 2))
            before, after = (_evicted(n, room, local_window_size) for n in (cached, lengths))
            pasts = [_shifted(past, -before, longest) for past in pasts]
        k, v = presents = _stored(pasts, [k, v], cached, longest)
        if sliding_window_cache:
            presents = [_shifted(cache, after, room) for cache in presents]

    logits = scores_of(wide(q), wide(k), scale)
    if softcap > 0:
        logits = softcap * op.Tanh(logits / softcap)
    if attention_bias is not None:
        bias = wide(ranked(attention_bias, 4))
        if has_past:  # the cache may have room for more than the longest row
            bias = op.Pad(bias, vector(*[0] * 7, op.Max(vector(size(k, 2)) - size(bias, 3), 0)))
        logits = assume(logits + bias, logits.shape)
    visible = _visible(queries, arange(size(k, 2)), lengths, causal, local_window_size)
    logits = assume(logits + op.Where(visible, constant(0, logits.dtype), LOWEST), logits.shape)
    if head_sink is None and smooth_softmax != 1:
        weights = op.Softmax(logits)
    else:
        weights = _softmax_with_sink(logits, head_sink)
    y = grouped_product(weights, wide(v))
    if local_window_size > 0:  # far into the padding, a window holds no token
        y = assume(y * op.ReduceMax(mask(visible, y), [3]), y.shape)
    return [cast(from_heads(y), q.dtype), *presents]


def _heads(q: Value, k: Value | None, v: Value | None, heads: int, shared: int) -> list[Value]:
    if k is None or v is None:
        width = divided(size(q, 2), heads + 2 * shared)
        q, k, v = split(q, [heads * width, shared * width, shared * width])
    else:
        k, v = ranked(k, 3), ranked(v, 3)
    lengths = {x.shape[1] for x in (q, k)}
    if len(lengths) > 1 and all(isinstance(length, int) for length in lengths):
        raise NotCovered("keys of another length than the queries are not supported")
    q = to_heads(q, heads)
    shape = q.shape[0], q.shape[2], shared, q.shape[3]
    # Where the lengths turn out to differ at run time, this Reshape fails.
    k, v = (assume(reshape(x, 0, size(q, 2), shared, size(q, 3)), shape) for x in (k, v))
    return [q, swap_axes(k, 1, 2), swap_axes(v, 1, 2)]


def _normalized(x: Value, gain: Value | None, epsilon: float) -> Value:
    """Apply an RMS normalization to each head, if there is a gain."""
    if gain is None:
        return x
    h = wide(x)
    return cast(h * inverse_root(mean(h * h, [-1], keepdims=True) + epsilon), x.dtype) * gain


def _evicted(total: Value, room: Value, window: int) -> Value:
    """Count the positions that a windowed cache has dropped. It drops all its slack at once."""
    slack = op.Max(room - window + 1, 1)
    return (op.Max(total - room, 0) + slack - 1) / slack * slack


def _shifted(cache: Value, first: Value, length: Value) -> Value:
    """Take `length` positions from the `first` of each row on, with zeros outside the cache."""
    wanted, end = first + arange(length), vector(size(cache, 2))
    picks = op.Where(wanted < 0, end, op.Min(wanted, end))
    return _picked(op.Pad(cache, [0, 0, 0, 0, 0, 0, 1, 0]), picks, cache)


def _picked(choices: Value, picks: Value, like: Value) -> Value:
    """Gather the same positions from each head of a row."""
    by_head = op.Expand(op.Unsqueeze(picks, [1, 3]), vector(1, size(like, 1), 1, 1))
    shape = *like.shape[:2], picks.shape[1], like.shape[3]
    return assume(op.GatherND(choices, by_head, batch_dims=2), shape)


def _stored(pasts: list[Value], news: list[Value], cached: Value, longest: Value) -> list[Value]:
    """The next caches. Each row has its `cached` positions, then the new ones, then zeros."""
    room, count = vector(size(pasts[0], 2)), vector(size(news[0], 2))
    slots = arange(op.Max(room, longest))
    picks = op.Where(slots < cached, slots, room + op.Min(slots - cached, count))
    caches = []
    for past, new in zip(pasts, news):
        choices = op.Concat(past, op.Pad(new, [0, 0, 0, 0, 0, 0, 1, 0]), axis=2)
        caches.append(_picked(choices, picks, new))
    return caches


def _visible(queries: Value, keys: Value, lengths: Value, causal: int, window: int) -> Value:
    """Which keys each query sees, from the positions of both."""
    visible = keys < op.Unsqueeze(lengths, [1, 2])
    behind = op.Unsqueeze(queries, [1, 3]) - keys
    if causal:
        visible &= behind >= 0
    if window > 0:
        visible &= behind < window + _extra_key_in_windows()
    return visible


def _softmax_with_sink(logits: Value, sink: Value | None) -> Value:
    """A softmax with one more logit for each head, by default 0, whose share goes nowhere."""
    sink = constant(0, logits.dtype) if sink is None else reshape(wide(sink), -1, 1, 1)
    column = op.Expand(sink, vector(op.Shape(logits, end=3), 1))
    shares = op.Softmax(op.Concat(logits, column, axis=3))
    return assume(op.Slice(shares, [0], [-1], [3]), logits.shape)


@cache
def _extra_key_in_windows() -> int:
    """1 on the older runtimes, whose windows do not count the query's own position; or else 0."""
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
        window (float[1, 2, 8] x, float[1, 2, 8] v) => (float[1, 2, 8] y)
        <int32[1] last = {1}, int32 length = {2}> {
            y, keys, values = com.microsoft.GroupQueryAttention
                <num_heads = 1, kv_num_heads = 1, local_window_size = 1>
                (x, x, v, , , last, length)
        }""")
    x, v = np.zeros((2, 1, 2, 8), np.float32)
    v[0, 0] = 1
    sees_the_first = Session(model.SerializeToString(), Device()).run({"x": x, "v": v})["y"][0, 1]
    return int(sees_the_first.any())


GROUP_QUERY_ATTENTION = FusedOperator(
    group_query_attention,
    refused_inputs=("query_seqlens",),
    fixed={"k_quant_type": "NONE", "v_quant_type": "NONE", "qk_output": 0},
    ignored=("kv_cache_bit_width",),
    since=(1, 20),
)
