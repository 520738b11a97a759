"""Telling an iterable of batches from an array, and what cannot be combined with one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from typing import Any

import numpy as np

from onnxcustom.data.rows import WEIGHT, Rows
from onnxcustom.data.stream import Stream
from onnxcustom.step.settings import Settings, is_lbfgs


def is_batches(X: Any, y: Any = None) -> bool:
    """Whether X is an iterable of batches. A list is one if it has no y, and starts with one."""
    if isinstance(X, list | tuple):
        first = X[0] if X and y is None else None
        return isinstance(first, list | tuple) and len(first) > 0 and _has_rows(first[0], first)
    is_data = hasattr(X, "shape") or hasattr(X, "__array__")
    return (
        isinstance(X, Iterable) and not is_data and not isinstance(X, Mapping | str | bytes | range)
    )


def _has_rows(X: Any, batch: Any) -> bool:
    """Nested lists are an array of their own; a tuple may hold anything that is not a number."""
    if isinstance(X, list):
        return isinstance(batch, tuple)
    return isinstance(X, Mapping) or len(getattr(X, "shape", ())) > 0


def parts(batch: Any) -> tuple[Any, Any, Any]:
    """X, y and sample_weight."""
    is_tuple = isinstance(batch, list | tuple)
    if not is_tuple or len(batch) not in (2, 3):
        found = f"{len(batch)} item(s)" if is_tuple else f"a {type(batch).__name__}"
        raise ValueError(
            f"a batch must be (X, y) or (X, y, sample_weight), not {found}. If there is no "
            "target, y is None."
        )
    return batch[0], batch[1], batch[2] if len(batch) == 3 else None


@contextmanager
def streams_of(estimator: Any, data: Mapping[str, Any], epochs: int) -> Iterator[dict[str, Stream]]:
    """Those of "X" and "X_val" that are batches, in the arguments of a call of ``fit``."""
    companions = {"X": ("y", "sample_weight"), "X_val": ("y_val",)}
    names = [k for k, (y, *_) in companions.items() if is_batches(data.get(k), data.get(y))]
    if not names:
        yield {}
        return
    # A bad parameter is not to wait for a pass over the data.
    Settings.from_params(estimator._settings_holder().get_params(deep=False))
    for name in names:
        for other in companions[name]:
            if data[other] is not None:
                raise ValueError(f"{name} gives batches, so {other} has to be in each of them.")
        if isinstance(data[name], Iterator) and epochs != 1:
            raise ValueError(
                f"{name} is an iterator, which can be read only once, but max_iter={epochs}. Pass "
                "a list, or an object whose __iter__ starts afresh; or set max_iter=1."
            )
    _check_settings(estimator, "X" in names, data.get("X_val") is not None)
    with ExitStack() as stack:
        streams = {name: Stream(data[name], _reader(estimator), name) for name in names}
        yield {name: stack.enter_context(closing(stream)) for name, stream in streams.items()}


def _check_settings(estimator: Any, trains_on_batches: bool, has_validation: bool) -> None:
    conflicts = {
        "checkpoint": estimator.checkpoint is not None
        and "nothing tells whether they are the same when a run resumes. Use warm_start, and "
        "pickle the estimator between fits",
        "class_weight": isinstance(getattr(estimator, "class_weight", None), str)
        and "it needs all of y at once. Pass a dict, such as one from compute_class_weight",
    }
    if trains_on_batches:
        conflicts |= {
            "optimizer": is_lbfgs(estimator.optimizer) and "it needs all the rows at once",
            "batch_size": estimator.batch_size != "auto"
            and "each batch is one step, as it comes. Leave it at 'auto'",
            "early_stopping": estimator.early_stopping
            and not has_validation
            and "no rows can be set aside. Pass X_val",
        }
    for name, reason in conflicts.items():
        if reason:
            value = getattr(estimator, name)
            raise ValueError(f"{name}={value!r} cannot be combined with batches: {reason}.")


def _reader(estimator: Any) -> Callable[[Any], Rows]:
    """Checks a batch as ``partial_fit`` would, once the estimator's run has been started."""
    is_weighted = False

    def read(batch: Any) -> Rows:
        nonlocal is_weighted
        rows: Rows = estimator._prepare(*parts(batch), resume=True)[0]
        if is_weighted and WEIGHT not in rows.fields:  # so that one graph serves both kinds
            return rows | {WEIGHT: np.ones(len(rows))}
        is_weighted = WEIGHT in rows.fields
        return rows

    return read
