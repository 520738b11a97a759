"""The runtime's graph optimizers that have nothing to find in a graph.

Each sorts the whole graph before it looks, so some fifty of them take longer than all the rest of
loading. One that is not listed always runs, and a name that a runtime does not know does no harm.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

_NEEDS = {
    "QuantizeLinear": "DoubleQDQPairsRemover QDQS8ToU8Transformer",
    "[qQ]uantizeLinear": "EnsureUniqueDQForNodeUnit QDQFinalCleanupTransformer WhereDummyDq "
    "QDQPropagationTransformer QDQSelectorActionTransformer WeightBiasQuantization",
    "DequantizeLinear|MatMulNBits": "MatMulNBitsFusion",
    "MatMulInteger": "DynamicQuantizeMatMulFusion MatMulIntegerToFloatFusion",
    "Conv": "ConvActivationFusion ConvAddActivationFusion",
    "Conv|Pool|QLinear": "NchwcTransformer NhwcTransformer",
    "Erf": "GeluFusionL1 GeluFusionL2",
    "Tanh": "FastGeluFusion",
    "Erf|Tanh|Gelu": "BiasGeluFusion",
    "Sigmoid|Swish|SiLU|Gelu": "QuickGeluFusion SwiGluFusion",
    "Pow|ReduceMean": "LayerNormFusionL1 LayerNormFusionL2 SimplifiedLayerNormFusion",
    "Pow|ReduceMean|Normalization": "AttentionFusion EmbedLayerNormFusion SkipLayerNormFusion "
    "BiasSkipLayerNormFusion",
    "GroupQueryAttention": "GroupQueryAttentionFusion GroupQueryAttentionPreNormFusion",
    "Softmax": "BiasSoftmaxFusion",
    "Dropout": "BiasDropoutFusion",
    "Range": "GatherToSliceFusion",
}
"""By a pattern for the operators that they start from, or that others could fuse into those."""
_NEVER = ("FreeDimensionOverrideTransformer",)


def find_idle_optimizers(op_types: Iterable[str]) -> list[str]:
    """Name the optimizers that cannot change a graph of these operators."""
    present = " ".join(set(op_types))
    idle = (names for pattern, names in _NEEDS.items() if not re.search(pattern, present))
    return [*_NEVER, *" ".join(idle).split()]
