"""Rotary position embeddings."""

from __future__ import annotations

from onnxcustom.frontend.lowerings.transformer.heads import split
from onnxcustom.frontend.lowerings.transformer.layer import FusedOperator, NotCovered
from onnxcustom.graph import op
from onnxcustom.graph.builder import Value
from onnxcustom.graph.tensors import arange, assume, divided, ranked, reshape, size, vector


def rotary_embedding(
    x: Value,
    positions: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> list[Value]:
    turned = 2 * size(ranked(cos, 2), 1)
    if rotary_embedding_dim and isinstance(turned, int) and turned != rotary_embedding_dim:
        raise NotCovered(
            f"rotary_embedding_dim={rotary_embedding_dim} with tables for {turned} is not supported"
        )
    if positions.rank < 2:  # it is the position of the first token
        positions = op.Unsqueeze(positions + arange(size(x, -2)), [0])
    tables = [at_positions(table, positions) for table in (cos, sin)]
    if x.rank == 4:
        return [rotate(x, *(op.Unsqueeze(table, [1]) for table in tables), interleaved=interleaved)]
    width = divided(size(x, 2), num_heads) if rotary_embedding_dim else turned
    heads = reshape(x, 0, 0, -1, width)
    heads = rotate(heads, *(op.Unsqueeze(table, [2]) for table in tables), interleaved=interleaved)
    return [assume(reshape(heads, 0, 0, size(x, 2)), x.shape)]


def at_positions(table: Value, positions: Value) -> Value:
    """Rows of a table of cosines or sines."""
    # A stored table that Gather reads directly would be taken for an embedding, and trained.
    return op.Gather(op.Max(ranked(table, 2)), positions)


def rotate(x: Value, cos: Value, sin: Value, *, interleaved: int) -> Value:
    """Turn pairs of the leading features of `x`, which has rank 4. Any others stay."""
    half, width = size(cos, -1), size(x, 3)
    if not (isinstance(half, int) and isinstance(width, int) and width == 2 * half):
        turned, rest = split(x, [2 * half, vector(width) - 2 * half])
        return assume(op.Concat(_turn(turned, cos, sin, interleaved), rest, axis=-1), x.shape)
    return assume(_turn(x, cos, sin, interleaved), x.shape)


def _turn(x: Value, cos: Value, sin: Value, interleaved: int) -> Value:
    half = size(cos, -1)
    if interleaved:
        a, b = split(reshape(x, 0, 0, 0, half, 2), [1, 1])
        cos, sin = op.Unsqueeze(cos, [-1]), op.Unsqueeze(sin, [-1])
    else:
        a, b = split(x, [half, half])
    y = op.Concat(a * cos - b * sin, b * cos + a * sin, axis=-1)
    return reshape(y, 0, 0, 0, 2 * half) if interleaved else y


ROTARY_EMBEDDING = FusedOperator(rotary_embedding, fixed={"scale": 1.0, "is_packed_batching": 0})
