"""A multilabel y that lists the tags of each row."""

from __future__ import annotations

from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np
from scipy import sparse

from onnxcustom.data.containers import nested_inputs
from onnxcustom.data.frames import column_names, is_by_name
from onnxcustom.data.labels import IGNORED, seen_classes, to_columns
from onnxcustom.data.nested import SEQUENCES, as_rows, holds_text, is_nested
from onnxcustom.messages import brief

_SETS = (set, frozenset)


@dataclass(frozen=True)
class TagSets:
    tags: np.ndarray
    """Those of all the rows, one row after another."""
    counts: np.ndarray

    @property
    def shape(self) -> tuple[int]:
        return (len(self.counts),)

    def classes(self, declared: Any) -> np.ndarray:
        """Return the sorted tags: those `declared`, or else those that the rows have."""
        if declared is None and not len(self.tags):
            raise ValueError("no row of y has a tag. Pass all the tags as classes=.")
        return seen_classes(self.tags, declared)

    def indicators(self, classes: np.ndarray) -> sparse.csr_array:
        """Build the matrix of zeros and ones, with a column for each of these classes."""
        columns, edges = to_columns(self.tags, classes), np.append(0, self.counts.cumsum())
        ones = np.ones(len(columns), np.int64)
        return sparse.csr_array((ones, columns, edges), (len(self.counts), len(classes)))


def read_tag_sets(X: Any, y: Any, *, is_expected: bool = False) -> TagSets | None:
    """Read y as the tags of each row, or return None if it is something else.

    Sets are always tags. Lists are when that `is_expected`, or if they can be nothing else.
    """
    if (rows := _collections(y)) is None:
        return None
    tags = [tag for row in rows for tag in row]
    are_words = all(isinstance(tag, str) for tag in tags)
    are_numbers = all(isinstance(tag, Integral) and tag != IGNORED for tag in tags)
    is_stated = are_sets(rows)
    if not (are_words or are_numbers):
        if is_stated:
            raise ValueError("the tags in y must be all strings, or all whole numbers.")
        return None
    repeating = next((i for i, row in enumerate(rows) if len(set(row)) < len(row)), None)
    is_even = len({len(row) for row in rows}) == 1
    if not is_stated:
        if is_even and are_numbers and repeating is not None:
            return None  # zeros and ones
        if not is_expected and not _are_of_rows(X, rows, are_words, repeating is not None):
            return None
    if repeating is not None:
        raise ValueError(
            f"row {repeating} of y has a label twice: {brief(repr(rows[repeating]), 60)}. For tags "
            "of whole rows, pass sets. For a label for each word, split the rows of X into words."
        )
    return TagSets(np.array(tags), np.array([len(row) for row in rows]))


def are_sets(y: Any) -> bool:
    return any(isinstance(row, _SETS) for row in _collections(y) or ())


def _collections(y: Any) -> list[Any] | None:
    """List the rows of y, if it is a list or a column in which each is a list or a set."""
    is_column = len(getattr(y, "shape", ())) == 1 and getattr(y, "dtype", None) == np.dtype(object)
    if not (isinstance(y, list | tuple) or is_column or is_nested(y)) or not len(y):
        return None
    rows = as_rows(y)
    if not isinstance(rows[0], (*SEQUENCES, *_SETS)) or not np.iterable(rows[0]):
        return None
    for number, row in enumerate(rows):
        if not isinstance(row, (*SEQUENCES, *_SETS)):
            raise ValueError(
                f"row 0 of y is a list, but row {number} is {brief(repr(row), 60)}. Give each row "
                "a list, which may be empty."
            )
    return None if any(getattr(row, "ndim", 1) != 1 for row in rows) else rows


def _are_of_rows(X: Any, rows: list[Any], are_words: bool, has_repeats: bool) -> bool:
    """Tell lists of tags from a matrix, and from a label for each word or token of X."""
    counts = [len(row) for row in rows]
    is_even = len(set(counts)) == 1
    if is_even and (not are_words or counts[0] < 2 or has_repeats):
        return counts[0] == 0
    if is_by_name(X := nested_inputs(X, ["input_ids"])):
        X = X.get("input_ids")
    if is_nested(X):  # a few rows of the wrong length are mistakes in a tagger's data
        sizes = [len(row) if isinstance(row, SEQUENCES) else -1 for row in as_rows(X)]
        matches = sum(map(int.__eq__, sizes, counts))
        is_pairs = set(sizes) == {2} and holds_text(X) and not is_even
        return not has_repeats and (is_pairs or 2 * matches < len(rows))
    if column_names(X) is None and holds_text(X):
        if [len(str(text).split()) for text in as_rows(X)] == counts:
            raise ValueError(
                "y has a label for each word of X. Split the rows of X into words; or, if those "
                "are tags of whole rows, pass them as sets."
            )
        return True
    return not is_even
