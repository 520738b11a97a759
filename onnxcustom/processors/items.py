"""Rows of several items, such as (query, answer), where each item is one input of the model."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from hashlib import blake2b
from numbers import Number
from typing import Any

import numpy as np
from scipy import sparse

from onnxcustom.data.columns import Ragged
from onnxcustom.data.deferred import blocks
from onnxcustom.data.frames import column_names, columns_of, is_by_name, is_missing, to_array
from onnxcustom.data.rows import Field, Rows, input_key, target_key
from onnxcustom.frontend.defaults import has_default
from onnxcustom.graph.types import Type
from onnxcustom.messages import brief
from onnxcustom.processors.sound.reader import clips_of

IDENTITIES = target_key("identities")
"""The column with a number for each item of a row, which is the same for equal items."""


def item_key(key: str, position: int) -> str:
    """Name the column of an input for the item at this position. The first has the input's."""
    return f"item{position}.{key.removeprefix(input_key(''))}" if position else key


def count_items(rows: Rows) -> int:
    """Count the items in each row."""
    return int(rows.fields[IDENTITIES].shape[0]) if IDENTITIES in rows.fields else 1


def first_vectors(X: Any) -> Any:
    """Return the first item of each row, if X has rows of vectors. Otherwise X."""
    return _columns(X, "X")[0] if _nesting(X) == (3, True) else X


def as_table(X: Any) -> Any:
    """Turn a list of tuples of arrays, which could be taken for batches, into a column."""
    if not (isinstance(X, list | tuple) and X and isinstance(X[0], list | tuple)):
        return X
    if any(isinstance(part, Mapping) or sparse.issparse(part) for part in X[0]):
        return X
    forms = {_nesting(part) for part in X[0]}
    is_rows = len(forms) == 1 and all(depth and is_numeric for depth, is_numeric in forms)
    if not is_rows or (isinstance(X[0], list) and isinstance(X[0][0], list)):
        return X
    return np.fromiter(X, object, len(X))


def split(X: Any, types: Mapping[str, Type]) -> list[Any]:
    """Split X into an X for each item of a row, for a model with these inputs."""
    if not is_by_name(X):
        given = [known for name, known in types.items() if not has_default(name, known)]
        return _columns(X, "X") if _has_items(X, given) else [X]
    parts = {
        name: _columns(part, f"X[{name!r}]")
        for name, part in X.items()
        if name in types and _has_items(part, [types[name]])
    }
    if len(counts := {len(columns) for columns in parts.values()}) > 1:
        found = {name: len(columns) for name, columns in parts.items()}
        raise ValueError(f"the inputs in X differ in the number of items in a row: {found}.")
    return [{**X, **{k: parts[k][i] for k in parts}} for i in range(max(counts, default=0))] or [X]


def joined_items(parts: Sequence[Rows], given: Sequence[Any]) -> Rows:
    """Put the items' rows side by side, with their `IDENTITIES`. `given` is each one's X."""
    if len(parts) == 1:
        return parts[0]
    columns, fields = {}, {}
    for position, rows in enumerate(parts):
        for key, (dtype, shape) in rows.fields.items():
            own = tuple(f"{d}.{position}" if isinstance(d, str) and position else d for d in shape)
            columns[item_key(key, position)] = rows.columns[key]
            fields[item_key(key, position)] = Field(dtype, own)
    identities = np.stack(list(map(_identities, parts, given)), axis=1)
    return replace(parts[0], columns=columns, fields=fields) | {IDENTITIES: identities}


def check_orientation(rows: int, items: int) -> None:
    """Raise if X looks like ``(anchors, positives)``, which would pass for two long rows."""
    if rows in (2, 3) and items > rows + 1:
        raise ValueError(
            f"X has {rows} rows of {items} items. If those are its columns, pass "
            "list(zip(anchors, positives)); otherwise give more rows."
        )


def _nesting(X: Any) -> tuple[int, bool]:
    """Tell how many axes lead to the first thing in X, and whether that is a number."""
    if column_names(X):
        depth, is_numeric = _nesting(next(columns_of(X))[1])
        return depth + 1, is_numeric
    if getattr(getattr(X, "dtype", None), "kind", "O") in "fiubc":
        return len(X.shape), True
    if isinstance(X, list | tuple):
        axes, first = 1, X[0] if X else 0
    elif hasattr(X, "__array__") and hasattr(X, "__len__") and not isinstance(X, str | bytes):
        array = to_array(X)
        axes, first = array.ndim, array.flat[0] if array.size else 0
    else:
        return 0, isinstance(X, Number) or is_missing(X)
    depth, is_numeric = _nesting(first)
    return axes + depth, is_numeric


def _has_items(X: Any, types: Sequence[Type]) -> bool:
    """Tell whether X has an axis more than these inputs take. A text or a file is one item."""
    depth, is_numeric = _nesting(X)
    if is_numeric:
        return depth == 1 + max([2, *(len(known.shape or ()) for known in types)])
    if any(known.dtype == object for known in types):  # the strings may be a table's features
        return depth == 2 and len(types) == 1 and (types[0].shape or ())[1:] in ((), (1,))
    return depth == 2


def _columns(X: Any, name: str) -> list[Any]:
    if column_names(X) is not None:
        return [_unboxed(column) for _, column in columns_of(X)]
    X = X if isinstance(X, list | tuple) or hasattr(X, "__dask_graph__") else to_array(X)
    if isinstance(X, list | tuple) or X.ndim == 1:
        _check_even(X, name)
        return [list(column) for column in zip(*X)]
    return [_unboxed(X[:, i]) for i in range(X.shape[1])]


def _unboxed(column: Any) -> Any:
    return column.tolist() if column.dtype == object else column


def _check_even(rows: Any, name: str) -> None:
    for number, row in enumerate(rows):
        is_row = isinstance(row, list | tuple | np.ndarray)
        if not is_row or len(row) != len(rows[0]):
            found = f"has {len(row)}" if is_row else f"is {brief(repr(row), 60)}"
            raise ValueError(
                f"row 0 of {name} has {len(rows[0])} items, but row {number} {found}. Give every "
                "row as many."
            )


def _identities(rows: Rows, X: Any) -> np.ndarray:
    """Digest each item, so that several batches agree. Texts with the same tokens are equal."""
    others = [column for column in rows.columns.values() if not clips_of(column)]
    sounds = filter(None, map(clips_of, rows.columns.values()))
    parts: list[Any] = [[clip.identity() for clip in clips] for clips in sounds]
    parts += [column.unpadded() for column in others if isinstance(column, Ragged)]
    if is_by_name(X):
        parts += [column for column in others if not isinstance(column, Ragged)]
    digests = (
        blake2b(b"".join(item), digest_size=8).digest()
        for item in zip(*map(_contents, parts or [X]))
    )
    return np.frombuffer(b"".join(digests), np.int64)


def _contents(column: Any) -> Iterator[bytes]:
    for block in [column] if isinstance(column, list) else map(np.asarray, blocks(column)):
        for item in block:
            if isinstance(item, str | os.PathLike):
                yield os.fsencode(item) + b"\0"
            elif (array := np.asarray(item)).dtype == object:
                yield repr(array.tolist()).encode()
            else:
                yield array.tobytes()
