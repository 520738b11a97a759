"""Matrix products, and the determinant."""

from __future__ import annotations

from onnxcustom.autodiff.registry import Gradients, rule
from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.einsum import spelled_out
from onnxcustom.graph.tensors import (
    arange,
    assume,
    mask,
    reshape,
    reshape_like,
    size,
    swap_axes,
    transpose,
)


@rule("Gemm")
def gemm(node: Node, g: Value) -> Gradients:
    # Exchanging the operands, or transposing one first, wins on some shapes and loses on others.
    a, b = node.inputs[:2]
    alpha, flip_a, flip_b = node["alpha"], node["transA"], node["transB"]
    if flip_a:
        by_a = op.Gemm(b, g, alpha=alpha, transA=flip_b, transB=1)
    else:
        by_a = op.Gemm(g, b, alpha=alpha, transB=1 - flip_b)
    if flip_b:
        by_b = op.Gemm(g, a, alpha=alpha, transA=1, transB=flip_a)
    else:
        by_b = op.Gemm(a, g, alpha=alpha, transA=1 - flip_a)
    by_c = g if node["beta"] == 1 else g * node["beta"]
    return assume(by_a, a.type.shape), assume(by_b, b.type.shape), by_c


def _rows(x: Value) -> Value:
    return x if len(x.type.shape or ()) == 2 else op.Flatten(x, axis=-1)


@rule("MatMul")
def matmul(node: Node, g: Value) -> Gradients:
    a, b = node.inputs
    if b.rank <= 2:  # a layer: however many axes `a` has, they are the rows of one product
        matrix, g = (b, g) if b.rank == 2 else (op.Unsqueeze(b, [1]), op.Unsqueeze(g, [-1]))
        rows, g = _rows(a), _rows(g)
        by_a, by_b = op.Gemm(g, matrix, transB=1), op.Gemm(rows, g, transA=1)
        return reshape_like(by_a, a), reshape_like(by_b, b)
    if a.rank == 1:
        g = op.Unsqueeze(g, [-2])
        return op.Squeeze(g @ swap_axes(b), [-2]), op.Unsqueeze(a, [-1]) @ g
    return g @ swap_axes(b), swap_axes(a) @ g


@rule("Einsum")
def einsum(node: Node, g: Value) -> Gradients:
    terms, result = spelled_out(node["equation"], [x.rank for x in node.inputs])
    factors = list(zip(terms, node.inputs))
    return [
        _contracted([(result, g), *factors[:i], *factors[i + 1 :]], *factors[i])
        for i in range(len(factors))
    ]


def _contracted(factors: list[tuple[str, Value]], term: str, x: Value) -> Value:
    """The product of the factors, summed over all letters but those of `x`, on the axes of `x`."""
    terms, operands = zip(*factors)
    shared = [i for i, c in enumerate(term) if term.index(c) == i and c in "".join(terms)]
    kept = "".join(term[i] for i in shared)
    if len(terms) == 1:  # the runtime's Einsum cannot take a lone scalar
        g = transpose(operands[0], [terms[0].index(c) for c in kept])
    else:
        g = op.Einsum(*operands, equation=f"{','.join(terms)}->{kept}")
    if missing := [i for i in range(x.rank) if i not in shared]:
        g = op.Unsqueeze(g, missing)

    def along(axis: int) -> Value:
        return reshape(arange(size(x, axis)), -1, *[1] * (x.rank - axis - 1))

    for axis, letter in enumerate(term):
        if (first := term.index(letter)) != axis:  # a repeated letter reads only the diagonal
            g = g * mask(op.Equal(along(first), along(axis)), g)
    return g if g.shape == x.shape else op.Expand(g, op.Shape(x))


@rule("Det")
def det(node: Node, g: Value) -> Value:
    # ONNX has no inverse. Cofactor (i, j) is the determinant with the unit vector j for row i,
    # which holds for a singular matrix too, at the price of n**4 numbers.
    x = node.input
    k = arange(size(x, -1))
    eye = op.Equal(reshape(k, -1, 1), k)
    replaced = op.Where(
        op.Unsqueeze(eye, [1, 3]), op.Unsqueeze(mask(eye, g), [1]), op.Unsqueeze(x, [-4, -3])
    )
    return assume(op.Unsqueeze(g, [-2, -1]) * op.Det(replaced), x.shape)
