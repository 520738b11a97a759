"""Which of y's classes a model has already, and a note of the new ones in its configuration."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any
from unicodedata import normalize

import numpy as np

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.data.classes import configured_labels, named_classes
from onnxcustom.messages import few


def split_classes(
    bundle: Bundle, count: int, seen: np.ndarray, given: Sequence[Any] | None
) -> tuple[list[Any], list[Any]]:
    """Return the labels of the model's `count` columns, as y would have them, and y's others."""
    labels = (seen.astype(int) if seen.dtype.kind in "fb" else seen).tolist()
    are_words = isinstance(labels[0], str)
    named = named_classes(bundle)
    if named is None or len(named) != count:
        named = configured_labels(bundle, count, strict=are_words and given is None)
        if named is not None and named.dtype.kind == "U" and not are_words and given is None:
            named = None  # y has the numbers of the columns that the configuration names
    old = None if named is None else named.tolist()
    if given is not None and (len({*given}) != len(given) or len(given) != count):
        raise ValueError(
            f"Head: keep_classes={few(given)} must have one label for each of the model's {count} "
            "classes."
        )
    if given is not None and old not in (None, list(given)):
        raise ValueError(
            f"Head: keep_classes={few(given)}, but the model calls its classes {few(old or ())}. "
            "Pass keep_classes=True."
        )
    if (old := old if given is None else list(given)) is None:
        return list(range(count)), _check_new_columns(labels, count)
    if isinstance(old[0], str) != are_words:
        raise ValueError(
            f"Head: y has the labels {few(labels)}, but the model's classes are {few(old)}. New "
            "labels must be of the same type as those."
        )
    if not are_words:
        return old, [label for label in labels if label not in old]
    spelled = {normalize("NFC", label) for label in old}
    new = [label for label in labels if normalize("NFC", label) not in spelled]
    loose = {label.strip().casefold() for label in old}
    if twins := [label for label in new if label.strip().casefold() in loose]:
        warnings.warn(
            f"Head: y has the labels {few(twins)}, which become new classes, though they differ "
            f"from the model's {few(old)} only in case or spaces. Rename them if need be.",
            stacklevel=2,
        )
    return old, new


def _check_new_columns(labels: list[Any], count: int) -> list[Any]:
    new = [label for label in labels if label not in range(count)]
    if new != list(range(count, count + len(new))):
        raise ValueError(
            f"Head: the model does not name its {count} classes, and y has {few(new)}. List the "
            "old labels in the order of its columns, as keep_classes=[...]; or number the old "
            f"classes from 0, and the new ones from {count} without a gap."
        )
    return new


def add_labels(bundle: Bundle, old: list[Any], new: list[Any], *, given: bool) -> Bundle:
    """Add the new classes to a configuration that names the old; or both, if those are `given`."""
    labels = old if given else bundle.config.get("labels") or []
    if len(labels) != len(old) or not (new or given):
        return bundle
    is_unnamed = isinstance(labels[0], str) and not isinstance(old[0], str)
    return bundle.with_config(labels=[*labels, *(f"LABEL_{x}" if is_unnamed else x for x in new)])
