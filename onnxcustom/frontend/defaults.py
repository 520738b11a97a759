"""The inputs of a transformer that need not be given, and what they are then."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from onnxcustom.graph import Value, constant, op
from onnxcustom.graph.tensors import Size, arange, cast, size, vector
from onnxcustom.graph.types import Symbol, Type, widened

_CACHE = re.compile(r"past_key_values([._].+)?|past(_key|_value)?(_self)?([._]\d+)?")
_STATE = re.compile(r"past[._](.*[._])?conv(_state)?([._]\d+)?")
_TOKENS = ("input_ids", "inputs_embeds")


def has_default(name: str, known: Type) -> bool:
    if name in ("position_ids", "token_type_ids"):
        return known.shape is None or len(known.shape) == 2
    return name == "use_cache_branch" or is_cache(name, known)


def is_cache(name: str, known: Type) -> bool:
    """Whether an input holds what a decoder keeps of earlier tokens."""
    return _holds_keys(name, known) or _is_state(name, known)


def cache_name(name: str) -> str:
    """Return what ``past_key_values.3.key`` and ``present.3.key`` have in common."""
    return re.sub(r"^(past|present)(_key_values)?", "cache", name)


def _is_state(name: str, known: Type) -> bool:
    """Whether an input is the state of a causal convolution, which starts as zeros."""
    shape = known.shape or ()
    is_fixed = len(shape) == 3 and all(isinstance(size, int) for size in shape[1:])
    return is_fixed and bool(_STATE.fullmatch(name))


def _holds_keys(name: str, known: Type) -> bool:
    """Whether an input holds the keys or values of earlier tokens, and can be empty."""
    shape = known.shape or ()
    return bool(_CACHE.fullmatch(name)) and len(shape) >= 4 and isinstance(shape[-2], Symbol)


def default(
    name: str,
    types: Mapping[str, Type],
    axis: int,
    given: Mapping[str, Value],
    rows: Size,
    padding_position: int | None = None,
) -> Value | None:
    """Build an input that `has_default`, with its `rows` on `axis`; None if no tokens are `given`.

    With a `padding_position`, which is also the padding's id, the other tokens count on from it.
    """
    known = types[name]
    assert known.dtype is not None
    dtype = widened(known.dtype)
    if name == "use_cache_branch":
        return constant(np.full([1] * len(known.shape or ()), bool(_caches(types, given)), dtype))
    if is_cache(name, known):
        dims: list[Size] = [d if isinstance(d, int) else 0 for d in known.shape or ()]
        dims[axis] = rows
        return op.ConstantOfShape(vector(*dims), value=np.zeros(1, dtype))
    whole = (x for x in given.values() if x.dtype.kind == "i" and x.rank == 2)
    tokens = next((given[key] for key in _TOKENS if key in given), next(whole, None))
    if tokens is None:
        return None
    length = size(tokens, 1)
    if name == "token_type_ids":
        return op.ConstantOfShape(vector(rows, length), value=np.zeros(1, dtype))
    counts_tokens = padding_position is not None and tokens.rank == 2
    is_token = cast(op.Not(op.Equal(tokens, padding_position)), np.int64) if counts_tokens else None
    positions = op.Unsqueeze(arange(length), [0]) if is_token is None else op.CumSum(is_token, 1)
    if caches := _caches(types, given):
        positions = positions + vector(size(caches[0], caches[0].rank - 2))
    if is_token is not None:
        return cast(positions * is_token + padding_position, dtype)
    if (mask := given.get("attention_mask")) is not None and mask.rank == 2:
        padding = op.ArgMax(cast(mask, np.float32), axis=1)  # on the left, before the first token
        positions = op.Max(positions - padding, 0)
    return cast(op.Expand(positions, vector(rows, 1)), dtype)


def _caches(types: Mapping[str, Type], given: Mapping[str, Value]) -> list[Value]:
    return [x for name, x in given.items() if _holds_keys(name, types[name]) and x.shape[-2] != 0]
