"""onnxruntime's fused transformer layers, as the standard operators that they stand for.

The runtime's CPU kernels are the reference. Every formula keeps the batch as the first axis, and
uses only operators that opset 21 has.
"""

from __future__ import annotations

from onnxcustom.frontend.lowerings.transformer import (
    attention,
    convolution,
    embedding,
    grouped,
    rotary,
)
from onnxcustom.frontend.lowerings.transformer.layer import FusedOperator, NotCovered

LAYERS: dict[str, FusedOperator] = {
    "Attention": attention.ATTENTION,
    "CausalConvWithState": convolution.CAUSAL_CONVOLUTION,
    "EmbedLayerNormalization": embedding.EMBED_LAYER_NORM,
    "GroupQueryAttention": grouped.GROUP_QUERY_ATTENTION,
    "MultiHeadAttention": attention.MULTI_HEAD_ATTENTION,
    "RotaryEmbedding": rotary.ROTARY_EMBEDDING,
}

__all__ = ["LAYERS", "NotCovered"]
