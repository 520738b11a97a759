"""What a language model learns from: texts, prompts with completions, or conversations."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from onnxcustom.data.labels import IGNORED
from onnxcustom.data.nested import SEQUENCES, as_ids, as_rows, check_text
from onnxcustom.messages import few
from onnxcustom.processors.base import Processor
from onnxcustom.processors.text.template import (
    ASSISTANT,
    ChatTemplate,
    Conversation,
    read_conversation,
    shared,
)
from onnxcustom.processors.text.reader import TextProcessor, Tokens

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


class _Example(NamedTuple):
    ids: Sequence[int]
    is_learned: Sequence[bool]


class ChatProcessor(Processor):
    """Takes the rows of a language model. Strings are taken as they are, with no template."""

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
    def _template(self) -> ChatTemplate:
        ends = filter(None, map(self.reader.tokenizer.token_of, self.ends))
        return ChatTemplate(self.bundle, list(ends))

    def _ids(self, text: str) -> list[int]:
        return self.reader.tokenizer.ids(text)

    def _begun(self, text: str) -> list[int]:
        """Tokenize a text with the tokens that come before one. A chat template has its own."""
        ids, (before, _) = self._ids(text), self.reader.tokenizer.frame
        return ids if ids[: len(before)] == before else before + ids

    def _ended(self, ids: list[int]) -> list[int]:
        return ids if ids[-1:] and ids[-1] in self.ends else [*ids, self.ends[0]]

    def prompts(self, X: Any) -> list[list[int]]:
        """Return the ids that each answer is to follow. An empty prompt is the end of a text."""
        prompts = []
        for number, row in enumerate(_rows_of(X, "prompts")):
            if _is_conversation(row):
                messages = read_conversation(row, number, "prompts")
                prompts.append(self._ids(self._template.text(messages, to_answer=True)))
            elif isinstance(row, SEQUENCES):
                prompts.append(as_ids(row, number, "prompts").astype(int).tolist())
            else:
                prompts.append(self._begun(check_text(row, number, "prompts")))
        return [ids or self.ends[:1] for ids in prompts]

    def read(self, X: Any, y: Any = None) -> Tokens:
        """Tokenize the rows, with the next token as the target wherever that is learned."""
        rows = _rows_of(X, "X")
        if y is None:
            examples = [self._whole(row, number) for number, row in enumerate(rows)]
        elif len(answers := _rows_of(y, "y")) == len(rows):
            examples = [self._answered(*pair, n) for n, pair in enumerate(zip(rows, answers))]
        else:
            raise ValueError(f"X has {len(rows)} rows, but y has {len(answers)}.")
        limit, kept, targets = self.reader.limit, [], []
        for ids, is_learned in examples:
            learned = np.flatnonzero(is_learned[:limit])
            length = int(learned.max(initial=0)) + 1  # nothing after it bears on the loss
            kept.append(ids[:length])
            targets.append(
                np.append(np.where(is_learned[1:length], ids[1:length], IGNORED), IGNORED)
            )
        self.reader.log_cut(sum(any(e.is_learned[limit:]) for e in examples if limit), len(rows))
        tokens = self.reader.of_ids(kept, is_causal=True)
        target = np.concatenate(targets).astype(np.int64)
        if (target == IGNORED).all():
            raise ValueError(
                "no token is left to learn: the rows are empty, or their answers start beyond "
                f"max_length, which is {limit}."
            )
        return replace(tokens, target=tokens[self.reader.ids or ""].like(target, IGNORED))

    def _whole(self, row: Any, number: int) -> _Example:
        if _is_conversation(row):
            return self._turns(read_conversation(row, number, "X"), 0, number)
        if isinstance(row, SEQUENCES):
            ids = as_ids(row, number, "X").astype(int).tolist()
        else:
            ids = self._ended(self._begun(check_text(row, number, "X")))
        return _Example(ids, [True] * len(ids))

    def _answered(self, row: Any, answer: Any, number: int) -> _Example:
        if _is_conversation(row):
            if not _is_conversation(answer):
                answer = [{"role": ASSISTANT, "content": answer}]
            messages = [
                *read_conversation(row, number, "X"),
                *read_conversation(answer, number, "y"),
            ]
            return self._turns(messages, len(row), number)
        if isinstance(row, SEQUENCES):
            prompt, rest = (
                as_ids(*a).astype(int).tolist() for a in ((row, number, "X"), (answer, number, "y"))
            )
        else:
            prompt = self._begun(check_text(row, number, "X"))
            # Together, so that the answer does not start as a new text would; but never at the
            # price of the prompt's last token, which is what generation goes on from.
            both = self._begun(row + check_text(answer, number, "y"))
            is_apart = both[: len(prompt)] == prompt and len(both) > len(prompt)
            rest = self._ended(both[len(prompt) :] if is_apart else self._ids(answer))
        prompt = prompt or self.ends[:1]
        return _Example(prompt + rest, [False] * len(prompt) + [True] * len(rest))

    def _turns(self, messages: Conversation, first: int, number: int) -> _Example:
        try:
            ids = self._ids(text := self._template.text(messages))
            spans = list(self._in_tokens(self._template.answers(messages, text, first), text, ids))
        except ValueError as error:
            raise ValueError(f"row {number} of X: {error}") from error
        if not spans:
            raise ValueError(
                f"row {number} has no message with the role {ASSISTANT!r}, so there is nothing to "
                "learn from it. Add the answer, to the conversation or as y."
            )
        is_learned = np.zeros(len(ids), bool)
        for start, stop in spans:
            is_learned[start:stop] = True
        if is_learned[-1] and not any(token in self.ends for token in ids[-2:]):
            return _Example([*ids, self.ends[0]], [*is_learned, True])  # the template has no end
        return _Example(ids, is_learned.tolist())

    def _in_tokens(
        self, spans: Iterable[tuple[int, int]], text: str, ids: list[int]
    ) -> Iterator[tuple[int, int]]:
        """Turn spans of a text into spans of its ids, through the first that the limit cuts.

        Each is tokenized from the last end token on, where that gives the ids of the whole text.
        """
        character = token = 0
        for start, stop in spans:
            own = self._ids(text[character:stop])
            if character and (start < character or own != ids[token : token + len(own)]):
                character, token, own = 0, 0, self._ids(text[:stop])
            following = ids[token : token + len(own)]
            first = token + shared(self._ids(text[character:start]), following)
            yield first, (last := token + shared(own, following))
            if self.reader.limit and last > self.reader.limit:
                return
            end = self.reader.tokenizer.token_of(own[-1]) if own and own[-1] in self.ends else None
            if end and own == following and text.endswith(end, 0, stop):
                character, token = stop - len(end), last - 1


def _rows_of(X: Any, name: str) -> list[Any]:
    is_rows = isinstance(X, list | tuple) or (hasattr(X, "__array__") and np.ndim(X) > 0)
    if not is_rows or not (rows := as_rows(X)) or isinstance(rows[0], Mapping):
        raise ValueError(
            f"{name} has to be a list of texts, or of conversations that are each a list of "
            "messages. Put a single one in a list."
        )
    is_column = all(isinstance(row, list) and len(row) == 1 for row in rows) and hasattr(X, "shape")
    return [row[0] for row in rows] if is_column and not isinstance(rows[0][0], Mapping) else rows


def _is_conversation(row: Any) -> bool:
    return isinstance(row, SEQUENCES) and len(row) > 0 and isinstance(row[0], Mapping)
