"""Which class each column of a model's scores stands for."""

from __future__ import annotations

import warnings
from collections import Counter
from contextlib import suppress
from typing import Any
from unicodedata import normalize

import numpy as np

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.classifiers import class_labels
from onnxcustom.messages import few


def classes_of(bundle: Bundle, count: int, seen: np.ndarray, declared: Any) -> np.ndarray:
    """Find the class of each of a model's `count` columns. `seen` holds the sorted labels.

    The first of these that tells decides: the labels in the graph, the order of the `declared`
    classes, and ``id2label`` in config.json. Failing those, the labels are in sorted order.
    """
    named = named_classes(bundle)
    if named is not None and len(named) == count:
        return match_classes(seen, named, count)
    if (order := declared_order(declared, seen)) is not None and len(order) == count:
        return order
    configured = configured_labels(bundle, count, strict=declared is None and _are_words(seen))
    if configured is None:
        return match_classes(seen, None, count)
    if _are_words(seen) and _are_words(configured):  # an accent may be a character of its own
        spellings = {normalize("NFC", label): label for label in seen.tolist()}
        configured = np.array([spellings.get(normalize("NFC", name), name) for name in configured])
    elif _are_words(configured) and {*map(str, seen.tolist())} <= {*configured.tolist()}:
        with suppress(ValueError):  # an export's labels are text, though y had numbers
            configured = configured if seen.dtype == bool else configured.astype(seen.dtype)
    known = set(configured.tolist())
    if not (strangers := [label for label in seen.tolist() if label not in known]):
        return match_classes(seen, configured, count)
    if not _are_columns(seen, count):
        mismatch = (
            f"y has the labels {few(strangers)}, which are not among those of id2label in the "
            f"model's config.json, {few(configured)}."
        )
        if len(seen) != count:
            raise ValueError(f"{mismatch} Use those, or give the model a new last layer with Head.")
        if declared is None:
            warnings.warn(
                f"{mismatch} The model's columns are taken to be {few(seen)}. Rename the labels, "
                "or give the class of each column with classes=.",
                stacklevel=2,
            )
    return match_classes(seen, None, count)


def named_classes(bundle: Bundle) -> np.ndarray | None:
    """Read the class of each column from the graph, or the classifier that it was taken from."""
    named = class_labels(bundle.structure(), bundle.arrays)
    return bundle.classes if named is None else named


def declared_order(declared: Any, seen: np.ndarray) -> np.ndarray | None:
    """Return the `seen` classes in the order that they were declared in, if that says anything.

    A sorted list does not: it is what scikit-learn's meta-estimators pass.
    """
    if declared is None or isinstance(declared, set | frozenset):
        return None
    position = {label: i for i, label in enumerate(seen.tolist())}
    listed = np.asarray(list(declared), object).ravel().tolist()
    order = [position[label] for label in listed if label in position]
    return seen[order] if len(order) == len(seen) and order != sorted(order) else None


def configured_labels(bundle: Bundle, count: int, *, strict: bool = False) -> np.ndarray | None:
    """Read ``id2label`` in config.json, if it has a real name for each of `count` columns.

    If it cannot be read, that is an error only when `strict`.
    """
    names = bundle.config.labels if strict else bundle.config.get("labels") or []
    if len(names) != count or all(name == f"LABEL_{i}" for i, name in enumerate(names)):
        return None
    repeats = Counter(names)  # ImageNet has a crane that flies and one that lifts
    return np.array([n if repeats[n] == 1 else f"{n} ({i})" for i, n in enumerate(names)])


def match_classes(seen: np.ndarray, named: np.ndarray | None, count: int) -> np.ndarray:
    """Find the class of each of `count` columns, from those `seen` and those `named`."""
    if named is not None:
        own, known = {label: label for label in seen.tolist()}, set(named.tolist())
        if strangers := [label for label in own if label not in known]:
            raise ValueError(
                f"y has the labels {few(strangers)}, but the model's classes are {few(named)}. "
                "Use those, or give the model a new last layer with Head."
            )
        if len(seen) < count:
            return named
        return np.array([own[label] for label in named.tolist()], seen.dtype)
    if len(seen) == count:
        return seen
    if _are_columns(seen, count):
        return np.arange(count).astype(
            seen.dtype if count <= 2 else np.promote_types(seen.dtype, int)
        )
    raise ValueError(
        f"the model scores {count} classes, but y has {len(seen)}: {few(seen)}. Number the labels "
        f"from 0 to {count - 1}, give the class of each column with classes=, or give the model a "
        "new last layer with Head."
    )


def _are_words(seen: np.ndarray) -> bool:
    return seen.dtype.kind in "OU"


def _are_columns(seen: np.ndarray, count: int) -> bool:
    """Tell whether the labels can be read as the numbers of columns."""
    return seen.dtype.kind in "fiub" and len(seen) > 0 and seen.min() >= 0 and seen.max() < count
