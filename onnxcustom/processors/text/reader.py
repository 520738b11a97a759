"""Texts, pairs of them, words or lists of ids, as columns for a model that takes tokens."""

from __future__ import annotations

import logging
import math
import warnings
from collections import UserDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from itertools import accumulate, chain, islice, repeat
from numbers import Integral
from typing import Any

import numpy as np

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.config import Config
from onnxcustom.data.columns import Ragged
from onnxcustom.data.frames import column_names, is_by_name
from onnxcustom.data.nested import (
    SEQUENCES,
    as_ids,
    as_rows,
    check_text,
    holds_text,
    is_nested,
    is_uneven,
)
from onnxcustom.data.rows import WORDS, Rows, target_key
from onnxcustom.graph.types import Type
from onnxcustom.messages import brief
from onnxcustom.processors.base import Processor
from onnxcustom.processors.text.families import gives_segments, pads_left
from onnxcustom.processors.text.tokenizer import Tokenizer
from onnxcustom.processors.text.tokenizing import TOKENIZER, longest_input, padding_id, read_ending

logger = logging.getLogger("onnxcustom")
_IDS = ("input_ids", "input_word_ids")
_MASKS = ("attention_mask", "input_mask")
_SEGMENTS = ("token_type_ids", "segment_ids", "input_type_ids")
_TOKENIZER_FILES = (
    TOKENIZER, "tokenizer_config.json", "special_tokens_map.json", "config.json",
    "sentence_bert_config.json",
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class Tokens(UserDict[str, Any]):
    """An X by input name, in which the inputs of the tokens are `Ragged`."""

    data: dict[str, Any]
    target: Ragged | None = None
    """A label for each token, where the text is its own target."""
    words: Ragged | None = None
    """For rows of words, the position of the first token of each word that was not cut off."""

    def with_columns(self, rows: Rows) -> Rows:
        """Add the target and the words to the rows of the inputs."""
        if self.words is not None:
            rows = replace(rows, columns={**rows.columns, WORDS: self.words})
        return rows if self.target is None else rows | {target_key(): self.target}


class TextProcessor(Processor):
    """Takes X for the inputs of a model's tokens, if it has those and X is not arrays already."""

    has_words = False
    """Whether a row of several strings is the words of one text, and not a pair."""

    def __init__(
        self, bundle: Bundle, max_length: int | None = None, constants: Collection[str] = ()
    ) -> None:
        is_count = isinstance(max_length, Integral) and not isinstance(max_length, bool)
        if max_length is not None and not (is_count and max_length > 0):
            raise ValueError(f"max_length must be a number of tokens or None, not {max_length!r}.")
        super().__init__(bundle, max_length, constants)
        types = self.types
        self.mask, self.segments = _named(types, _MASKS), _named(types, _SEGMENTS)
        self.ids = _named(types, _IDS)
        """The input of the tokens' ids, if there is one."""
        if self.ids is None and (self.mask or bundle.companion("tokenizer.json")):
            known = (self.mask, self.segments, "position_ids")
            others = [k for k, t in types.items() if k not in known and _could_be_ids(t)]
            self.ids = others[0] if len(others) == 1 else None
        length = (types[self.ids].shape or [None])[-1] if self.ids else None
        self.width = length if isinstance(length, int) else None
        """The length that the model was exported for, if it takes no other."""

    @cached_property
    def limit(self) -> int | None:
        """The most tokens in a row."""
        if self.max_length is None:
            return self.width or longest_input(self.bundle, self.ids or "")
        return int(min(self.max_length, self.width or self.max_length))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self.bundle.companion(TOKENIZER) is None:
            raise ValueError(
                "X is text, but no tokenizer.json came with the model. Pass tokenizer= with the "
                "path of that file, or with a tokenizers.Tokenizer."
            )
        return _load_tokenizer(*map(self.bundle.companion, _TOKENIZER_FILES))

    @cached_property
    def _ending(self) -> tuple[bool, bool]:
        return read_ending(self.bundle, self.ids or "")

    @cached_property
    def _padding_id(self) -> int:
        return padding_id(self.bundle)

    def read(self, X: Any, y: Any = None) -> Tokens | None:
        return self._read(X)

    def _read(self, X: Any, prompt: str = "") -> Tokens | None:
        if self.ids is None or isinstance(X, Tokens):
            return None
        if is_by_name(X):
            return self._by_name(X, prompt)
        if isinstance(X, str):
            raise ValueError("X is one string, but it has to be a list of them. Pass [text].")
        if isinstance(X, list | tuple) and not X:
            raise ValueError("X has no rows.")
        if holds_text(X):
            rows = as_rows(X)
            is_split = self.has_words and any(isinstance(row, SEQUENCES) for row in rows)
            return self.of_words(rows) if is_split else self.of_texts(rows, prompt)
        return self._of_lists({self.ids: X}) if self._is_unpadded(X) else None

    def check_no_labels(self, X: Any, y: Any) -> None:
        """Raise if one text of each pair is the row's label, as in a whole dataset."""
        if self.ids is None or not holds_text(y):
            return
        labels = [x[0] if isinstance(x, SEQUENCES) and len(x) == 1 else x for x in as_rows(y)]
        X = X.get(self.ids) if is_by_name(X) else X
        rows = as_rows(X) if holds_text(X) else []
        if not rows or not all(isinstance(row, SEQUENCES) and len(row) == 2 for row in rows):
            return
        names = column_names(X) or (0, 1)
        for name, other, column in zip(names, names[::-1], zip(*rows)):
            if all(isinstance(x, str) for x in (*column, *labels)) and list(column) == labels:
                raise ValueError(
                    f"the column {name!r} of X is y itself, so the model would read each answer as "
                    f"part of its text. Pass only the column {other!r} as X."
                )

    def _by_name(self, X: Mapping[str, Any], prompt: str) -> Tokens | None:
        ids = X.get(self.ids or "")
        if holds_text(ids):
            if twice := [name for name in (self.mask, self.segments) if name in X]:
                raise ValueError(f"X[{self.ids!r}] is text, which gives {twice}. Leave those out.")
            tokens = self._read(ids, prompt)
        elif self._is_unpadded(ids) and (self.mask not in X or is_uneven(ids)):
            names = (self.ids, self.mask, self.segments, "position_ids")
            tokens = self._of_lists({name: X[name] for name in names if name and name in X})
        else:
            return None
        return tokens and replace(tokens, data={**X, **tokens})

    def _is_unpadded(self, X: Any) -> bool:
        """Tell whether X is lists of ids. Even ones may as well be a matrix for the inputs."""
        if not is_nested(X) or not (self.mask or self.max_length or self.width):
            return False
        first = next(iter(as_rows(X)))
        fills = self.width is not None and len(first) > self.width
        return np.ndim(first) == 1 and (is_uneven(X) or not (fills or self.mask is None))

    def of_texts(self, rows: Sequence[Any], prompt: str = "") -> Tokens:
        """Tokenize pairs of texts, or texts that each follow the `prompt`."""
        texts = [_text_or_pair(row, number) for number, row in enumerate(rows)]
        if len(kinds := {isinstance(text, tuple) for text in texts}) > 1:
            raise ValueError("X has both single texts and pairs. Give one kind.")
        tokenizer = self.tokenizer
        prompt = tokenizer.trusted(prompt)
        (empty,) = tokenizer.encodings([("", "") if True in kinds else ""])
        self._check_room(len(empty.ids))
        if prompt:
            texts = [prompt + text if isinstance(text, str) else text for text in texts]
        ids, segments, cut = [], [], 0
        for text, encoding in zip(texts, tokenizer.encodings(texts)):
            if len(encoding.ids) > (self.limit or math.inf):
                (encoding,), cut = tokenizer.encodings([text], limit=self.limit), cut + 1
            ids.append(np.array(encoding.ids, np.int32))
            segments.append(np.array(encoding.type_ids, np.int8))
        self.log_cut(cut, len(texts))
        self._warn_of_unknown(rows, ids, [*empty.ids, *tokenizer.bare(prompt.rstrip())])
        return self.of_ids(ids, segments if gives_segments(self.bundle.config) else ())

    def _warn_of_unknown(self, rows: Sequence[Any], ids: Sequence[Any], around: list[int]) -> None:
        """Warn of rows with no known token but those that are put `around` every text."""
        unknown, blanks = self.tokenizer.unknown, {*self.tokenizer.blanks, *around}
        lost = [
            number
            for number, row in enumerate(ids)
            if blanks.issuperset(row)
            # Without an unknown token, what the vocabulary lacks is dropped.
            if sum(x == unknown for x in row) > sum(x == unknown for x in around)
            or (len(row) == len(around) and "".join(rows[number]).strip())
        ]
        if lost:
            warnings.warn(
                f"{len(lost)} of {len(ids)} rows have only unknown tokens, so the model cannot "
                f"tell them apart, such as row {lost[0]}: {brief(repr(rows[lost[0]]), 60)}. Check "
                "that the tokenizer is the model's own, and that it knows this language.",
                stacklevel=2,
            )

    def of_words(self, rows: Sequence[Any], *, logs: bool = True, warns: bool = True) -> Tokens:
        """Tokenize each row's words, as one text with spaces between them.

        A word that has no token, as an empty one has not, goes by the next token.
        """
        (before, after), words = self.tokenizer.frame, []
        self._check_room(len(before + after))
        for number, row in enumerate(rows):
            if not isinstance(row, SEQUENCES):
                raise ValueError(f"row {number} of X is {brief(repr(row), 60)}, not its words.")
            spaces = chain([""], repeat(self.tokenizer.space))
            words += [space + check_text(word, number, "X") for word, space in zip(row, spaces)]
        pieces = (encoding.ids for encoding in self.tokenizer.encodings(words, special=False))
        room = None if self.limit is None else self.limit - len(before + after)
        ids, firsts, cut = [], [], 0
        for row in rows:
            own = list(islice(pieces, len(row)))
            *starts, total = accumulate(map(len, own), initial=0)
            if room is not None and total > room:
                starts, cut = [start for start in starts if start < room], cut + 1
            ids.append(before + list(islice(chain(*own), room)) + after)
            firsts.append(np.minimum(len(before) + np.array(starts), max(len(ids[-1]) - 1, 0)))
        self.log_cut(cut * logs, len(rows))
        if warns:
            self._warn_of_unknown(rows, ids, before + after)
        return replace(self.of_ids(ids), words=Ragged.of(firsts, np.int64, -1))

    def windows(self, words: Sequence[str]) -> Iterator[Sequence[str]]:
        """Cut words into rows, in each of which every word begins within the limit."""
        assert self.limit is not None
        tokenizer, start, used = self.tokenizer, 0, 0
        room = self.limit - sum(map(len, tokenizer.frame))
        spaced = tokenizer.encodings([tokenizer.space + word for word in words], special=False)
        for i, encoding in enumerate(spaced):
            if used >= room:
                yield words[start:i]
                start, used = i, 0
            used += len(tokenizer.bare(words[i]) if i == start else encoding.ids)
        yield words[start:]

    def _check_room(self, special: int) -> None:
        if self.limit is not None and self.limit <= special:
            raise ValueError(
                f"max_length={self.limit} leaves no room beside the {special} special tokens."
            )

    def log_cut(self, cut: int, total: int) -> None:
        if cut:
            logger.warning("%d of %d rows were cut to %d tokens", cut, total, self.limit)

    def _of_lists(self, lists: Mapping[str, Any]) -> Tokens:
        """Read lists of ids, and perhaps of what else a tokenizer gives for each token."""
        given = {
            name: [as_ids(row, number, name) for number, row in enumerate(as_rows(rows))]
            for name, rows in lists.items()
        }
        lengths = [len(row) for row in given[self.ids or ""]]
        for name, rows in given.items():
            if [len(row) for row in rows] != lengths:
                raise ValueError(f"the rows of {name!r} are not as long as those of {self.ids!r}.")
        self.log_cut(sum(n > (self.limit or n) for n in lengths), len(lengths))
        given = {name: [row[: self.limit] for row in rows] for name, rows in given.items()}
        tokens = self.of_ids(given.pop(self.ids or ""))
        ids = tokens[self.ids or ""]
        others = {name: _beside(ids, rows, name == self.mask) for name, rows in given.items()}
        return Tokens({**tokens, **others})

    def of_ids(
        self, rows: Sequence[Any], segments: Sequence[Any] = (), *, is_causal: bool = False
    ) -> Tokens:
        """Make columns of rows of ids within the limit. An empty one becomes one padding token.

        A model that `is_causal` cannot see padding on the right, even without a mask. Rows
        are padded on the left for one that reads the last position, and for one that sees the
        padding if its tokenizer says so.
        """
        assert self.ids is not None
        is_by_token = is_causal or self.has_words
        reads_last, counts_itself = (False, False) if is_by_token else self._ending
        has_no_mask = self.mask is None and not is_causal
        width = self.width or (self.max_length if has_no_mask or counts_itself else None)
        if width is None and (has_no_mask or counts_itself):
            cause = "reads the last position and takes no position_ids"
            raise ValueError(
                f"the model {'has no attention_mask' if has_no_mask else cause}, so padding would "
                "change a row's result from batch to batch. Pass max_length=, and every row is "
                "padded to that length."
            )
        is_left = reads_last or (has_no_mask and not is_by_token and pads_left(self.bundle.config))
        fill = self._padding_id
        ids = Ragged.of([row if len(row) else [fill] for row in rows], np.int32, fill)
        inputs = {self.ids: (ids := replace(ids, width=width, pads_left=is_left))}
        if self.mask is not None:
            inputs[self.mask] = ids.like(np.ones(len(ids.values), np.int8))
        if self.segments is not None:
            inputs[self.segments] = _beside(ids, segments or [np.zeros(n) for n in ids.lengths], 0)
        return Tokens(inputs)


class PromptProcessor(TextProcessor):
    """Takes X for an embedder, which gives as y the prompt that goes before each text."""

    def read(self, X: Any, y: Any = None) -> Tokens | None:
        return self._read(X, y or "")


def _beside(ids: Ragged, rows: Sequence[Any], for_empty: int) -> Ragged:
    return ids.like(Ragged.of([row if len(row) else [for_empty] for row in rows], np.int32).values)


@lru_cache(maxsize=2)
def _load_tokenizer(*files: bytes) -> Tokenizer:
    """Load a tokenizer once for all that read the same files, which takes up to a second."""
    found = {name: file for name, file in zip(_TOKENIZER_FILES, files) if file is not None}
    return Tokenizer(files[0], Config(found, "", b""))


def _named(types: Mapping[str, Type], names: Sequence[str]) -> str | None:
    found = (name for name in types if name.removesuffix(":0") in names)
    return next((k for k in found if types[k].dtype != object and _is_matrix(types[k])), None)


def _is_matrix(known: Type) -> bool:
    return known.shape is None or len(known.shape) == 2


def _could_be_ids(known: Type) -> bool:
    return known.dtype is not None and known.dtype.kind in "iu" and _is_matrix(known)


def _text_or_pair(row: Any, number: int) -> str | tuple[str, ...]:
    if not isinstance(row, SEQUENCES):
        return check_text(row, number, "X")
    if len(row) not in (1, 2):
        raise ValueError(
            f"row {number} of X has {len(row)} strings, but it has to be one text or a pair. "
            "To tag words, give y a label for each."
        )
    texts = tuple(check_text(text, number, "X") for text in row)
    return texts if len(texts) == 2 else texts[0]
