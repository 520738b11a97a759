"""The embedding layer of BERT."""

from __future__ import annotations

import numpy as np

from onnxcustom.frontend.lowerings.transformer.layer import FusedOperator
from onnxcustom.graph import op
from onnxcustom.graph.builder import Value
from onnxcustom.graph.tensors import arange, assume, cast, ranked, size, total


def embed_layer_norm(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    places: Value,
    segments: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None,
    position_ids: Value | None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    ids = ranked(ids, 2)
    embedded = op.Gather(words, ids)
    positions = arange(size(ids, 1)) if position_ids is None else ranked(position_ids, 2)
    summed = embedded + op.Gather(places, positions)
    if segments is not None and segment_ids is not None:
        summed = summed + op.Gather(segments, ranked(segment_ids, 2))
    summed = assume(summed, embedded.shape)
    is_token = 0 * ids if mask is None else cast(op.Equal(ranked(mask, 2), 1), np.int32)
    lengths = assume(total(is_token, [1]), ids.shape[:1])
    return [op.LayerNormalization(summed, gamma, beta, epsilon=epsilon), lengths, summed]


EMBED_LAYER_NORM = FusedOperator(embed_layer_norm, ignored=("mask_index_type",))
