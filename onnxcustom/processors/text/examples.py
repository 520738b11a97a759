"""What a language model learns from: texts, prompts with completions, or conversations."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from onnxcustom.data.labels import IGNORED
from onnxcustom.data.rows import ORIGINS, Rows
from onnxcustom.messages import few
from onnxcustom.processors.base import Processor
from onnxcustom.processors.text.chat import (
    Chat,
    Prompt,
    Row,
    check_answered,
    list_rows,
    read_row,
    with_completion,
)
from onnxcustom.processors.text.escaping import Escaper
from onnxcustom.processors.text.reader import TextProcessor, Tokens
from onnxcustom.processors.text.template import ChatTemplate
from onnxcustom.processors.text.turns import Example, answer_ids, split_chat

logger = logging.getLogger("onnxcustom")
_USUAL_ENDS = (
    "</s>",
    "<eos>",
    "[EOS]",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|im_end|>",
    "<|eot_id|>",
)


@dataclass(frozen=True, eq=False)
class _Sequences(Tokens):
    origins: np.ndarray | None = None
    """The row of X that each comes from, if some row gave several."""

    def with_columns(self, rows: Rows) -> Rows:
        rows = super().with_columns(rows)
        if self.origins is None:
            return rows
        return replace(rows, columns={**rows.columns, ORIGINS: self.origins})


class ChatProcessor(Processor):
    """Takes the rows of a language model. Strings get no template."""

    @cached_property
    def reader(self) -> TextProcessor:
        if (reader := TextProcessor(self.bundle, self.max_length)).ids is None:
            raise ValueError("a language model takes input_ids, which this model does not.")
        return reader

    @cached_property
    def ends(self) -> list[int]:
        """The tokens that end an answer. The first is the one that is put after a text."""
        config, to_id = self.bundle.config, self.reader.tokenizer.id_of
        own = config.special_tokens.get("eos_token")
        stated = [x for x in (own and to_id(own), *config.generation_end_ids) if isinstance(x, int)]
        if ends := list(dict.fromkeys(stated or config.end_ids)):
            return ends
        usual = {text: number for text in _USUAL_ENDS if (number := to_id(text)) is not None}
        if len(usual) != 1:
            raise ValueError(
                f"nothing says which token ends a text{f', of {few(usual)}' * bool(usual)}. Put a "
                "tokenizer_config.json with its 'eos_token' beside the tokenizer.json."
            )
        logger.info("%r is taken for the token that ends a text", *usual)
        return list(usual.values())

    @cached_property
    def _end_texts(self) -> list[str]:
        return list(filter(None, map(self.reader.tokenizer.token_of, self.ends)))

    @cached_property
    def _escaper(self) -> Escaper:
        return Escaper(self.reader.tokenizer, self._end_texts)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.bundle.config, self._escaper, self._end_texts)

    def stops(self, row: Any) -> list[int | None]:
        """List the tokens that end the answer to a prompt."""
        texts = self._template.stops if isinstance(read_row(row), Chat) else []
        return [*self.ends, *map(self.reader.tokenizer.id_of, texts)]

    def prompts(self, X: Any) -> list[list[int]]:
        """Return the ids that each answer is to follow. An empty prompt is the end of a text."""
        rows, prompts = _read_rows(X, None, "prompts"), []
        self._log_typed([row.text if isinstance(row, Prompt) else row for row in rows])
        for number, row in enumerate(rows):
            if isinstance(row, Chat):
                with _naming(number, "prompts"):
                    chat, length = self._template.prepare(row), row.prompt_length
                    text = self._template.prompt(chat, length or len(row.messages))
                prompts.append(self._escaper.ids(text))
            elif isinstance(row, list):
                prompts.append(row)
            else:
                prompts.append(self._begun(row if isinstance(row, str) else row.text))
        return [ids or self.ends[:1] for ids in prompts]

    def examples(self, X: Any, y: Any = None) -> list[list[Example]]:
        """Return the sequences of each row, before they are cut at the limit."""
        rows, found = _read_rows(X, y, "X"), []
        self._log_typed(rows)
        for number, row in enumerate(rows):
            with _naming(number, "X"):
                found.append(self._examples(row))
        return found

    def read(self, X: Any, y: Any = None) -> Tokens:
        """Tokenize the rows, with the next token as the target wherever that is learned."""
        limit, rows = self.reader.limit, self.examples(X, y)
        kept, targets, origins = [], [], []
        for number, row in enumerate(rows):
            for example in [e for e in row if any(e.is_learned[1:limit])] or [Example()]:
                learned = np.flatnonzero(example.is_learned[:limit])
                length = int(learned.max(initial=0)) + 1  # nothing after it bears on the loss
                following = np.where(example.is_learned[1:length], example.ids[1:length], IGNORED)
                kept.append(example.ids[:length])
                targets.append(np.append(following, IGNORED))
                origins.append(number)
        cut = sum(any(any(e.is_learned[limit:]) for e in row) for row in rows if limit)
        self.reader.log_cut(cut, len(rows))
        tokens = self.reader.of_ids(kept, is_causal=True)
        target = np.concatenate(targets).astype(np.int64)
        if (target == IGNORED).all():
            raise ValueError(
                "no token is left to learn: the rows are empty, or their answers have the weight 0 "
                f"or start beyond max_length, which is {limit}."
            )
        return _Sequences(
            tokens.data,
            target=tokens[self.reader.ids or ""].like(target, IGNORED),
            origins=np.array(origins) if len(origins) > len(rows) else None,
        )

    def _examples(self, row: Row | Example) -> list[Example]:
        if isinstance(row, Example):
            return [
                row if row.is_learned[:1] == [False] else Example().extend(self.ends[:1], row.ids)
            ]
        check_answered(row)
        if isinstance(row, Chat):
            return split_chat(row, self._template, self._escaper.ids, self.reader.limit)
        if isinstance(row, list):
            return [Example().extend([], row)]
        if isinstance(row, str):
            text, end = self._split_end(row)
            return [Example().extend([], [*self._begun(text), end])]
        assert row.completion is not None
        prompt, (text, end) = self._begun(row.text), self._split_end(row.completion)
        answer = answer_ids(prompt, self._begun(row.text + text)) or self._ids(text)
        return [Example().extend(prompt or self.ends[:1], [*answer, end])]

    def _ids(self, text: str) -> list[int]:
        return self.reader.tokenizer.ids(text, as_text=True)

    def _begun(self, text: str) -> list[int]:
        """Tokenize a text with the tokens that come before one. A chat template has its own."""
        return self.reader.tokenizer.frame[0] + self._ids(text.removeprefix(self._beginning))

    @cached_property
    def _beginning(self) -> str:
        tokenizer = self.reader.tokenizer
        return "".join(tokenizer.token_of(number) or "" for number in tokenizer.frame[0])

    def _split_end(self, text: str) -> tuple[str, int]:
        """Return a text without the end token that it ends in, and the token to end it with."""
        for end in self.ends:
            if (own := self.reader.tokenizer.token_of(end)) and text.rstrip().endswith(own):
                return text.rstrip().removesuffix(own), end
        return text, self.ends[0]

    def _log_typed(self, rows: list[Any]) -> None:
        """Tell of strings that look as if a template had been applied to them by hand."""
        texts = (x.text + (x.completion or "") if isinstance(x, Prompt) else x for x in rows)
        inner = (
            self._split_end(text)[0].removeprefix(self._beginning)
            for text in texts
            if isinstance(text, str)
        )
        if typed := [found[0] for text in inner if (found := self._escaper.special.search(text))]:
            logger.warning(
                "%d of %d rows spell a special token, such as %r, which is taken as plain text. "
                "For the token itself, pass conversations or lists of ids.",
                *(len(typed), len(rows), typed[0]),
            )


def _read_rows(X: Any, y: Any, name: str) -> list[Any]:
    """Read each row with its answer. Ids that have one are an `Example` already."""
    rows: list[Any] = list_rows(X, name)
    answers = [] if y is None else list_rows(y, "y")
    if y is not None and len(answers) != len(rows):
        raise ValueError(f"X has {len(rows)} rows, but y has {len(answers)}.")
    for number, row in enumerate(rows):
        with _naming(number, name):
            rows[number] = read_row(row)
    for number, (row, answer) in enumerate(zip(rows, answers)):
        with _naming(number, "y"):
            if not isinstance(row, list):
                rows[number] = with_completion(row, answer)
            elif isinstance(ids := read_row(answer), list):
                rows[number] = Example().extend(row, ids)
            else:
                raise ValueError("the prompt is a list of ids, so the answer has to be one too.")
    return rows


@contextmanager
def _naming(number: int, name: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"row {number} of {name}: {error}") from error
