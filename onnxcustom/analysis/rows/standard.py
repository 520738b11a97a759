"""The signatures of the standard's operators. Those that are not here make rows meet."""

from __future__ import annotations

from collections.abc import Sequence

from onnxcustom.analysis.rows.facts import FREE, Facts
from onnxcustom.analysis.rows.signatures import (
    ALL,
    FIRST,
    SECOND,
    Labels,
    Signature,
    all_but,
    broadcasting,
    declare,
    first_axes,
    from_the_right,
    general_product,
    lookup,
    mixing,
    product_of,
    signs,
)
from onnxcustom.analysis.rows.sizes import elements, integers
from onnxcustom.graph import einsum
from onnxcustom.graph.builder import Node
from onnxcustom.graph.schemas import ML
from onnxcustom.graph.traits import BROADCASTING, RECURRENT, REDUCTIONS, SOFTMAXES, UNARY

ELEMENTWISE = Signature({0: ALL}, [ALL])

declare(ELEMENTWISE, *UNARY, "Bernoulli", "RandomNormalLike", "RandomUniformLike")
declare(Signature({0: ALL}, [ALL, ALL]), "Dropout")
declare(ELEMENTWISE, "CategoryMapper", "LabelEncoder", "OneHotEncoder", domain=ML)
# Only their first output: MaxPool's indices count the rows before, and statistics span them all.
declare(
    first_axes(0),
    "AveragePool", "BatchNormalization", "Col2Im", "Conv", "ConvInteger", "ConvTranspose",
    "DepthToSpace", "GlobalAveragePool", "GlobalLpPool", "GlobalMaxPool", "GroupNormalization",
    "InstanceNormalization", "LRN", "LpPool", "MaxPool", "QLinearConv", "STFT", "SpaceToDepth",
)  # fmt: skip
declare(first_axes(0, 1), "GridSample")
declare(first_axes(0, 2, 4), "DeformConv")


@signs(*BROADCASTING, "StringConcat", "SwiGLU")
def _arithmetic(node: Node, facts: Facts) -> Signature:
    return broadcasting(node, range(len(node.operands)))


@signs("QuantizeLinear", "DequantizeLinear")
def _quantization(node: Node, facts: Facts) -> Signature | None:
    scale = node.inputs[1]
    if all(dim == 1 for dim in scale.shape):
        return ELEMENTWISE
    return mixing(node, 1 if node["axis"] is None else node["axis"]) if scale.rank == 1 else None


@signs("SVMClassifier", "SVMRegressor", "TreeEnsemble", domain=ML)
@signs("TreeEnsembleClassifier", "TreeEnsembleRegressor", "FeatureVectorizer", domain=ML)
def _on_tables(node: Node, facts: Facts) -> Signature | None:
    """To these, a vector is one row."""
    are_tables = all(x.rank == 2 for x in node.inputs)
    return first_axes(*range(len(node.operands)), outputs=2) if are_tables else None


@signs("StringNormalizer")
def _normalizer(node: Node, facts: Facts) -> Signature | None:
    return None if node["stopwords"] else ELEMENTWISE  # it drops the elements that are stop words


@signs("MatMul")
def _matmul(node: Node, facts: Facts) -> Signature:
    return product_of(node, 0, 1)


@signs("MatMulInteger")
def _integer_matmul(node: Node, facts: Facts) -> Signature | None:
    return (
        product_of(node, 0, 1)
        if _is_per_tensor(node, 2) and facts[node.inputs[1]] is FREE
        else None
    )


@signs("QLinearMatMul")
def _quantized_matmul(node: Node, facts: Facts) -> Signature | None:
    is_plain = _is_per_tensor(node, 1, 6) and (node.inputs[3].rank == 2 or _is_per_tensor(node, 4))
    return product_of(node, 0, 3) if is_plain else None


def _is_per_tensor(node: Node, *positions: int) -> bool:
    """Whether these scales or zero points are lone numbers, not one for each line of a matrix."""
    given = (x for position in positions if (x := node.optional(position)) is not None)
    return all(dim == 1 for x in given for dim in x.shape)


@signs("Gemm")
def _gemm(node: Node, facts: Facts) -> Signature:
    return general_product(node, 0, 1, 2)


@signs("Einsum")
def _einsum(node: Node, facts: Facts) -> Signature:
    terms, result = einsum.spelled_out(node["equation"], [x.rank for x in node.inputs])
    diagonals = {letter for term in terms for letter in term if term.count(letter) > 1}
    labels = [[None if letter in diagonals else letter for letter in term] for term in terms]
    return Signature(dict(enumerate(labels)), [list(result)], range(len(terms)))


@signs(*SOFTMAXES, "Compress", "LpNormalization", "Split", "TopK")
def _along_an_axis(node: Node, facts: Facts) -> Signature | None:
    return None if node["axis"] is None else mixing(node, node["axis"])


@signs("Concat", "GatherElements", "ScatterElements")
def _all_along_an_axis(node: Node, facts: Facts) -> Signature:
    return mixing(node, node["axis"], operands=range(len(node.operands)))


@signs("CumProd", "CumSum")
def _cumulative(node: Node, facts: Facts) -> Signature | None:
    axes = integers(node.inputs[1], facts)
    return None if axes is None else mixing(node, *axes)


@signs("DFT")
def _fourier(node: Node, facts: Facts) -> Signature | None:
    axes = [-2] if node.optional(2) is None else integers(node.optional(2), facts)
    return None if axes is None else mixing(node, *axes, -1)


@signs("MeanVarianceNormalization")
def _standardization(node: Node, facts: Facts) -> Signature:
    return mixing(node, *node["axes"])


@signs("LayerNormalization", "RMSNormalization")
def _layer_normalization(node: Node, facts: Facts) -> Signature:
    first = node["axis"] % node.input.rank - node.input.rank
    operands: dict[int, Labels] = {
        i: [label if label in range(-len(ALL), first) else None for label in from_the_right(x)]
        for i, x in enumerate(node.operands)
        if x is not None
    }
    return Signature(operands, [operands[0]] * 3, (1, 2))


@signs("Det", "Trilu")
def _on_matrices(node: Node, facts: Facts) -> Signature:
    return mixing(node, -2, -1)


@signs("ArgMax", "ArgMin")
def _choice(node: Node, facts: Facts) -> Signature:
    return _reduced(node, [node["axis"]], keeps=node["keepdims"])


@signs(*REDUCTIONS)
def _reduction(node: Node, facts: Facts) -> Signature | None:
    axes = [] if node.optional(1) is None else integers(node.optional(1), facts)
    if axes == [] and node["noop_with_empty_axes"]:
        return ELEMENTWISE
    return _reduced(node, axes, keeps=node["keepdims"]) if axes else None


@signs("Squeeze")
def _squeeze(node: Node, facts: Facts) -> Signature | None:
    axes = integers(node.optional(1), facts)  # with none, a lone row would lose its axis
    return _reduced(node, axes, keeps=False) if axes else None


def _reduced(node: Node, axes: Sequence[int], *, keeps: bool) -> Signature:
    labels = all_but(node.input, *axes)
    return Signature({0: labels}, [[label for label in labels if keeps or label is not None]])


@signs("Unsqueeze")
def _unsqueeze(node: Node, facts: Facts) -> Signature | None:
    axes = integers(node.inputs[1], facts)
    return None if axes is None else _widened(node, axes)


@signs("OneHot")
def _one_hot(node: Node, facts: Facts) -> Signature:
    return _widened(node, [node["axis"]])


def _widened(node: Node, axes: Sequence[int]) -> Signature:
    labels: list[int | None] = list(range(len(node.input.type.shape or ALL)))
    for axis in sorted(a + node.input.rank + len(axes) if a < 0 else a for a in axes):
        labels.insert(axis, None)
    return Signature({0: ALL}, [labels])


@signs("Transpose")
def _transpose(node: Node, facts: Facts) -> Signature:
    return Signature({0: ALL}, [node["perm"] or range(node.input.rank)[::-1]])


@signs("Gather")
def _gather(node: Node, facts: Facts) -> Signature:
    return lookup(node, node["axis"])


@signs("GatherND")
def _gather_nd(node: Node, facts: Facts) -> Signature | None:
    (table, indices), shared = node.inputs, node["batch_dims"]
    if not isinstance(depth := indices.shape[-1], int):
        return None
    picks = [i if i < shared else ("index", i) for i in range(indices.rank - 1)]
    labels = all_but(table, *range(shared, shared + depth))
    return Signature({0: labels, 1: picks}, [[*picks, *labels[shared + depth :]]])


@signs("ScatterND")
def _scatter_nd(node: Node, facts: Facts) -> Signature | None:
    table, indices, _ = node.inputs
    if not isinstance(depth := indices.shape[-1], int):
        return None
    labels = all_but(table, *range(depth))
    return Signature({0: labels, 2: [*[None] * (indices.rank - 1), *labels[depth:]]}, [labels])


@signs("Pad")
def _pad(node: Node, facts: Facts) -> Signature | None:
    pads = elements(node.inputs[1], facts)
    if pads is None:
        return None
    count = len(pads) // 2
    axes = range(count) if node.optional(3) is None else integers(node.optional(3), facts)
    if axes is None:
        return None
    return mixing(node, *(a for a, *ends in zip(axes, pads, pads[count:]) if ends != [0, 0]))


@signs("ReverseSequence")
def _reverse(node: Node, facts: Facts) -> Signature:
    labels = all_but(node.input, node["time_axis"])
    return Signature({0: labels, 1: [node["batch_axis"]]}, [labels])


@signs(*RECURRENT)
def _recurrent(node: Node, facts: Facts) -> Signature:
    steps, state = (FIRST, FIRST) if node["layout"] else ((None, None, 0), SECOND)
    return Signature({0: state, 4: FIRST, 5: state, 6: state}, [steps, state, state])


@signs("Attention")
def _attention(node: Node, facts: Facts) -> Signature:
    mask = node.optional(3)
    masks = [3] if mask is not None and mask.rank == 4 else []
    return Signature(dict.fromkeys([0, 1, 2, *masks, 4, 5, 6], FIRST), [FIRST] * 4, masks)


@signs("RotaryEmbedding")
def _rotary(node: Node, facts: Facts) -> Signature:
    return first_axes(0, 1, 2) if node.optional(3) is None else first_axes(0, 3)


@signs("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
def _loss(node: Node, facts: Facts) -> Signature:
    losses = FIRST if node["reduction"] == "none" else ()
    return Signature({0: FIRST, 1: FIRST}, [losses, FIRST])
