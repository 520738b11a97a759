"""The signatures of onnxruntime's own operators, and of this package's one.

Those named DynamicQuantize are not here: their scale is the range of the whole batch.
"""

from __future__ import annotations

from functools import partial

from onnxcustom.analysis.rows import signatures
from onnxcustom.analysis.rows.facts import FREE, Facts
from onnxcustom.analysis.rows.signatures import (
    FIRST,
    SECOND,
    Signature,
    broadcasting,
    first_axes,
    general_product,
    lookup,
    mixing,
    product_of,
)
from onnxcustom.analysis.rows.standard import ELEMENTWISE, is_per_tensor, quantization
from onnxcustom.frontend.pictures import AUGMENT
from onnxcustom.graph.builder import Node
from onnxcustom.graph.schemas import MICROSOFT

signs = partial(signatures.signs, domain=MICROSOFT)
declare = partial(signatures.declare, domain=MICROSOFT)

signatures.declare(first_axes(0), AUGMENT.op_type, domain=AUGMENT.domain)
declare(ELEMENTWISE, "MurmurHash3", "QLinearLeakyRelu", "QLinearSigmoid")
declare(
    first_axes(0),
    "NhwcConv", "NhwcMaxPool", "QLinearAveragePool", "QLinearConv", "QLinearGlobalAveragePool",
)  # fmt: skip
signs("QuantizeLinear", "DequantizeLinear")(quantization)


@signs("QLinearAdd", "QLinearMul")
def _arithmetic(node: Node, facts: Facts) -> Signature:
    return broadcasting(node, (0, 3))


@signs("QLinearWhere")
def _where(node: Node, facts: Facts) -> Signature:
    return broadcasting(node, (0, 1, 4))


@signs("QLinearConcat")
def _concat(node: Node, facts: Facts) -> Signature:
    labels = signatures.all_but(node.inputs[2], node["axis"])
    return Signature(dict.fromkeys(range(2, len(node.operands), 3), labels), [labels])


@signs("QLinearSoftmax")
def _softmax(node: Node, facts: Facts) -> Signature:
    """Below opset 13 it also mixes the axes after its own."""
    first, rank = node.attributes.get("axis", -1), node.input.rank
    return mixing(node, *range(first % rank, rank))


@signs("MatMulBnb4", "MatMulNBits")
def _packed_matmul(node: Node, facts: Facts) -> Signature:
    return mixing(node, -1)


@signs("MatMulIntegerToFloat")
def _integer_matmul(node: Node, facts: Facts) -> Signature | None:
    is_plain = is_per_tensor(node, 2, 4) and node.inputs[1].const is not None
    return product_of(node, 0, 1) if is_plain else None


@signs("QGemm")
def _gemm(node: Node, facts: Facts) -> Signature | None:
    return general_product(node, 0, 3, 6) if facts[node.inputs[3]] is FREE else None


@signs("GatherBlockQuantized")
def _gather(node: Node, facts: Facts) -> Signature | None:
    is_stored = facts[node.input] is FREE
    return lookup(node, node.attributes.get("gather_axis", 0)) if is_stored else None


@signs("EmbedLayerNormalization")
def _embedding(node: Node, facts: Facts) -> Signature:
    return Signature(dict.fromkeys((0, 1, 7, 8), FIRST), [FIRST] * 3, (8,))


@signs("RotaryEmbedding")
def _rotary(node: Node, facts: Facts) -> Signature:
    """A vector of positions is one offset for the whole batch."""
    return first_axes(0, 1) if node.inputs[1].rank == 2 else first_axes(0)


@signs("Attention")
def _attention(node: Node, facts: Facts) -> Signature:
    return Signature({0: FIRST, 3: FIRST, 4: SECOND, 5: FIRST}, [FIRST, SECOND], (5,))


@signs("QAttention")
def _quantized_attention(node: Node, facts: Facts) -> Signature:
    return Signature({0: FIRST, 5: FIRST, 8: SECOND}, [FIRST, SECOND])


@signs("MultiHeadAttention")
def _multi_head_attention(node: Node, facts: Facts) -> Signature:
    return Signature(dict.fromkeys((0, 1, 2, 4, 5, 6, 7), FIRST), [FIRST] * 4, (5,))


@signs("GroupQueryAttention")
def _group_query_attention(node: Node, facts: Facts) -> Signature:
    return Signature(dict.fromkeys((0, 1, 2, 3, 4, 5, 9, 10), FIRST), [FIRST] * 4, (10,))
