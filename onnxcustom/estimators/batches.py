"""Telling an iterable of batches from an array, among the arguments of a call."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np

from onnxcustom.data.batches import Prefetcher, Stream
from onnxcustom.data.containers import dataset_kind, is_clip, unwrapped

Batch = tuple[Any, Any, Any]
"""X, y and sample_weight."""


def is_batches(X: Any, y: Any = None) -> bool:
    """Tell whether X is an iterable of batches. A list is if it has no y and starts with one."""
    if isinstance(X, list | tuple):
        first = X[0] if X and y is None else None
        return isinstance(first, list | tuple) and len(first) > 0 and _has_rows(first[0], first)
    is_data = hasattr(X, "shape") or hasattr(X, "__array__")
    return (
        isinstance(X, Iterable) and not is_data and not isinstance(X, Mapping | str | bytes | range)
    )


def is_batches_to_predict(X: Any, ranks: Container[int | None]) -> bool:
    """Tell whether X is batches, with no y to go by, for a model with inputs of these ranks.

    A list is rows after all if each of its items is a stack of like arrays, as deep as a row.
    """
    if not is_batches(X):
        return False
    if not isinstance(X, list | tuple):
        return True
    shapes = {getattr(part, "shape", None) for part in X[0]}
    if all(isinstance(part, list) for part in X[0]):
        shapes = {np.shape(np.array(part, object)) for part in X[0]}
    shape = shapes.pop()
    return bool(shapes) or shape is None or len(shape) + 2 not in ranks


def features_of(batch: Any) -> Any:
    """Return the X of a batch to predict for, which may be X alone."""
    is_tuple = isinstance(batch, list | tuple) and len(batch) > 0 and _has_rows(batch[0], batch)
    return unwrapped(batch[0] if is_tuple else batch)


def _has_rows(X: Any, batch: Any) -> bool:
    """Tell whether a batch's first item is its X. Nested lists are that only in a tuple."""
    if isinstance(X, list):
        return isinstance(batch, tuple)
    if isinstance(X, Mapping):  # the inputs by name, unless it is a message or a clip of sound
        has_speaker = any(isinstance(X.get(key), str) for key in ("role", "from"))
        return not (has_speaker or is_clip(X) or all(isinstance(x, str) for x in X.values()))
    return len(getattr(X, "shape", ())) > 0 or hasattr(X, "to_pylist") or bool(dataset_kind(X))


def parts(batch: Any) -> Batch:
    is_tuple = isinstance(batch, list | tuple)
    if not is_tuple or len(batch) not in (2, 3):
        found = f"{len(batch)} item(s)" if is_tuple else f"a {type(batch).__name__}"
        raise ValueError(
            f"a batch must be (X, y) or (X, y, sample_weight), not {found}. If there is no "
            "target, y is None."
        )
    return unwrapped(batch[0]), unwrapped(batch[1]), unwrapped(batch[2]) if batch[2:] else None


def streamed(data: Mapping[str, Any], epochs: int) -> list[str]:
    """List those of "X" and "X_val" that are batches, and check the other arguments by that."""
    companions = {"X": ("y", "sample_weight"), "X_val": ("y_val",)}
    names = [k for k, (y, *_) in companions.items() if is_batches(data.get(k), data.get(y))]
    for name in names:
        for other in companions[name]:
            if data[other] is not None:
                raise ValueError(f"{name} gives batches, so {other} has to be in each of them.")
        if isinstance(data[name], Iterator) and epochs > 1:
            raise ValueError(
                f"{name} is an iterator, which can be read only once, but max_iter={epochs}. Pass "
                "a list, or an object whose __iter__ starts afresh; or set max_iter=1."
            )
    return names


def circumstances(names: Container[str], data: Mapping[str, Any]) -> Iterator[str]:
    """Yield the circumstances, for the table of conflicts, of arguments that are batches."""
    if "X" in names:
        yield "batches"
    if "X" in names and data.get("X_val") is None:
        yield "batches without X_val"
    if "X_val" in names:
        yield "batches in X_val"


@contextmanager
def streams_of(data: Mapping[str, Any], names: Iterable[str]) -> Iterator[dict[str, Stream[Any]]]:
    with ExitStack() as stack:
        yield {k: Stream(stack.enter_context(closing(Prefetcher(data[k], k)))) for k in names}
