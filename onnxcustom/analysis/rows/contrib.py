"""The signatures of onnxruntime's own operators, and of this package's one.

Those that tracing always restates are not here. Nor are those named DynamicQuantize, whose scale is
the range of the whole batch.
"""

from __future__ import annotations

from dataclasses import replace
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
)
from onnxcustom.analysis.rows.standard import ELEMENTWISE
from onnxcustom.frontend.pictures import AUGMENT, DRAW_MOVES
from onnxcustom.graph.builder import Node
from onnxcustom.graph.schemas import MICROSOFT

signs = partial(signatures.signs, domain=MICROSOFT)
declare = partial(signatures.declare, domain=MICROSOFT)

signatures.declare(first_axes(0, 1), AUGMENT.op_type, domain=AUGMENT.domain)
signatures.declare(first_axes(0), DRAW_MOVES.op_type, domain=DRAW_MOVES.domain)
declare(ELEMENTWISE, "MurmurHash3", "QLinearLeakyRelu", "QLinearSigmoid")
declare(
    first_axes(0),
    "NhwcConv", "NhwcMaxPool", "QLinearAveragePool", "QLinearConv", "QLinearGlobalAveragePool",
)  # fmt: skip
declare(Signature(dict.fromkeys((0, 1, 7, 8), FIRST), [FIRST] * 3, (8,)), "EmbedLayerNormalization")
declare(Signature({0: FIRST, 3: FIRST, 4: SECOND, 5: FIRST}, [FIRST, SECOND], (5,)), "Attention")
declare(Signature({0: FIRST, 5: FIRST, 8: SECOND}, [FIRST, SECOND]), "QAttention")
declare(replace(first_axes(0, 1, 2, 4, 5, 6, 7, outputs=4), broadcasts=(5,)), "MultiHeadAttention")
declare(replace(first_axes(*range(6), 9, 10, outputs=4), broadcasts=(10,)), "GroupQueryAttention")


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


@signs("QGemm")
def _gemm(node: Node, facts: Facts) -> Signature | None:
    return general_product(node, 0, 3, 6) if facts[node.inputs[3]] is FREE else None


@signs("GatherBlockQuantized")
def _gather(node: Node, facts: Facts) -> Signature | None:
    is_stored = facts[node.input] is FREE
    return lookup(node, node.attributes.get("gather_axis", 0)) if is_stored else None


@signs("RotaryEmbedding")
def _rotary(node: Node, facts: Facts) -> Signature:
    """A vector of positions is one offset for the whole batch."""
    return first_axes(0, 1) if node.inputs[1].rank == 2 else first_axes(0)
