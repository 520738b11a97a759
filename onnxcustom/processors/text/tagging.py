"""A label for each word of a row, which the model learns and gives at the word's first token."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import Any

import numpy as np

from onnxcustom.data.columns import Ragged
from onnxcustom.data.containers import nested_inputs
from onnxcustom.data.frames import is_by_name
from onnxcustom.data.labels import IGNORED, read_labels
from onnxcustom.data.nested import SEQUENCES, as_rows, holds_text, is_nested, is_uneven
from onnxcustom.data.rows import WEIGHT, WORDS, Arrays, Rows
from onnxcustom.processors.text.reader import TextProcessor, Tokens


@dataclass(frozen=True)
class Tags:
    """A y that has a label for each word, or for each id, of X."""

    labels: np.ndarray
    """Those of all the rows in one column, since a long row would make padded ones huge."""
    lengths: np.ndarray

    def by_row(self, values: np.ndarray) -> Ragged:
        """Deal a value for each label out to the rows."""
        return Ragged(values.ravel(), self.lengths.cumsum() - self.lengths, self.lengths, IGNORED)


def read_tags(X: Any, y: Any, *, is_tagger: bool) -> Tags | None:
    """Read y as tags, or return None if it is something else.

    Two strings with two numbers are a pair with several labels, except to a fitted tagger.
    """
    if is_by_name(X := nested_inputs(X, ["input_ids"])):
        X = X.get("input_ids")
    if not is_nested(X) or not (is_nested(y) or len(getattr(y, "shape", ())) == 2):
        return None
    if not is_uneven(y):
        if not holds_text(X):
            return None
        is_pairs = all(len(row) <= 2 for row in as_rows(X) if isinstance(row, SEQUENCES))
        if is_pairs and not is_tagger and not (holds_text(y) and np.shape(y) == np.shape(X)):
            return None
    return _tags_of(as_rows(X), as_rows(y))


def _tags_of(rows: Sequence[Any], tags: Sequence[Any]) -> Tags:
    if len(rows) != len(tags):
        raise ValueError(f"X has {len(rows)} rows, but y has {len(tags)}.")
    for number, (words, labels) in enumerate(zip(rows, tags)):
        sizes = [
            len(row) if isinstance(row, SEQUENCES) else "no list of" for row in (words, labels)
        ]
        if sizes[0] != sizes[1]:
            raise ValueError(
                "row {} has {} words in X, but {} labels in y. Each word needs one; "
                "{} leaves it out.".format(number, *sizes, IGNORED)
            )
    return Tags(read_labels(in_one_column(tags)), np.array([len(row) for row in tags]))


def in_one_column(tags: Sequence[Any]) -> list[list[Any]]:
    """Join rows of labels. They keep two axes, as labels that may be `IGNORED` have."""
    return [[label] for row in tags for label in row] or [[IGNORED]]


class WordProcessor(TextProcessor):
    """Takes X for a tagger. In a row that is not split into words, each token stands for one."""

    has_words = True

    def read(self, X: Any, y: Any = None) -> Tokens | None:
        if (tokens := super().read(X)) is None or tokens.words is not None:
            return tokens
        lengths = tokens[self.ids or ""].lengths
        return replace(tokens, words=Ragged.of([np.arange(n) for n in lengths], np.int64, -1))


def aligned(rows: Rows, columns: Mapping[str, Any]) -> Mapping[str, Any]:
    """Fit labels and weights to these rows. Those of words move to the words' first tokens."""
    if (words := rows.columns.get(WORDS)) is None:
        return {key: a[:] if isinstance(a, Ragged) else a for key, a in columns.items()}
    tokens = next(iter(rows.ragged.values()))
    return {
        key: a if a.ndim == 1 else _at_tokens(a, words, tokens, 0 if key == WEIGHT else IGNORED)
        for key, a in columns.items()
    }


def _at_tokens(by_word: np.ndarray | Ragged, words: Ragged, tokens: Ragged, fill: int) -> Ragged:
    rows = np.repeat(np.arange(len(words)), words.lengths)
    numbers = np.arange(len(rows)) - words.starts[rows]
    if numbers.max(initial=0) >= by_word.shape[1]:
        raise ValueError(f"y has {by_word.shape[1]} labels in each row, but X has longer rows.")
    values = np.full(len(tokens.values), fill, by_word.dtype)
    values[tokens.starts[rows] + words.values] = (
        by_word.values[by_word.starts[rows] + numbers]
        if isinstance(by_word, Ragged)
        else by_word[rows, numbers]
    )
    return tokens.like(values, fill)


def by_word(reader: WordProcessor, X: Any, run: Callable[[Any], Arrays]) -> Arrays:
    """Gather what `run` gives at each word into an array of rows, unless X is padded already.

    The words beyond the limit of length are run as further rows, so that none goes without.
    """
    if not (is_nested(X) and holds_text(X)):
        return run(X) if (tokens := reader.read(X)) is None else _gathered(tokens, run)
    rows = as_rows(X)
    tokens = reader.of_words(rows, logs=False)
    assert tokens.words is not None
    found, known = _gathered(tokens, run), tokens.words.lengths
    short = [i for i, row in enumerate(rows) if known[i] < len(row)]
    if rests := {i: list(reader.windows(rows[i][known[i] :])) for i in short}:
        more = _gathered(reader.of_words([*chain(*rests.values())], logs=False, warns=False), run)
        for name, parts in zip(more, map(iter, more.values())):
            for i, windows in rests.items():
                found[name][i] = np.concatenate([found[name][i], *islice(parts, len(windows))])
    return found


def _gathered(tokens: Tokens, run: Callable[[Any], Arrays]) -> Arrays:
    assert tokens.words is not None
    firsts = tokens.words.unpadded()
    return {
        name: np.fromiter((row[first] for row, first in zip(array, firsts)), object, len(firsts))
        for name, array in run(tokens).items()
    }
