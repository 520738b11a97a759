"""A tokenizer of the ``tokenizers`` library, used alike in its versions before and since 1.0.

Since 1.0 an encoding has ids and segments, and no offsets, so all else is told from those.
"""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

from onnxcustom.messages import brief

_BLOCK = 1024
"""Texts that are tokenized at a time. An encoding is many times the size of its ids."""


def library() -> Any:
    try:
        import tokenizers
    except ImportError as error:
        raise ImportError("Text needs tokenizers: pip install 'onnxcustom[text]'.") from error
    return tokenizers


class Tokenizer:
    """Splits texts into tokens, without the padding and truncation that its file was saved with."""

    def __init__(self, file: bytes, limit: int | None = None) -> None:
        self._file, load = file, library().Tokenizer.from_str
        cut = {"max_length": limit, "strategy": "LongestFirst", "direction": "Right", "stride": 0}
        try:
            settings = json.loads(file) | {"padding": None, "truncation": cut if limit else None}
            tokenizer = load(json.dumps(settings))
            self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        except Exception as error:  # the library has no class of its own
            raise ValueError(f"the tokenizer cannot be read: {brief(str(error))}") from error

    def cutting_at(self, limit: int) -> Tokenizer:
        """Return a tokenizer that keeps the special tokens, and cuts the longer of a pair."""
        return Tokenizer(self._file, limit)

    def encodings(self, texts: Sequence[Any], *, special: bool = True) -> Iterator[Any]:
        """Encode each text or pair, as an object with its ``ids`` and ``type_ids``."""
        for start in range(0, len(texts), _BLOCK):
            block = list(texts[start : start + _BLOCK])
            yield from self._tokenizer.encode_batch(block, add_special_tokens=special)

    def ids(self, text: str, *, as_text: bool = False) -> list[int]:
        """Encode a text without its `frame`. With `as_text`, special tokens in it stay text."""
        own = self._plain if as_text else self
        return list(own._tokenizer.encode(text, add_special_tokens=False).ids)

    @cached_property
    def _plain(self) -> Tokenizer:
        return Tokenizer(json.dumps(_with_specials_hidden(json.loads(self._file))).encode())

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens before a text, and those after it."""
        whole, bare = list(self._tokenizer.encode("a").ids), self.ids("a")
        start = next(i for i in range(len(whole) + 1) if whole[i : i + len(bare)] == bare)
        return whole[:start], whole[start + len(bare) :]

    @cached_property
    def space(self) -> str:
        """What has to precede a word, for it to get the tokens that it has within a text."""
        return "" if self.ids("a b") == self.ids("a") + self.ids("b") else " "

    def id_of(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found

    def token_of(self, number: int) -> str | None:
        found: str | None = self._tokenizer.id_to_token(number)
        return found

    @cached_property
    def aliases(self) -> dict[str, str]:
        """How each special token is spelled, for ``ids(as_text=True)`` to take it as that token."""
        added = [x["content"] for x in json.loads(self._file)["added_tokens"] if x.get("special")]
        return {text: self._plain.token_of(self.id_of(text) or 0) or text for text in added}

    def text(self, ids: Sequence[int], *, special: bool = False) -> str:
        """Decode tokens, by default without the special ones."""
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=not special))


def _with_specials_hidden(file: dict[str, Any]) -> dict[str, Any]:
    """Rename the special tokens, so that no text spells one. They keep their ids.

    The library's ``encode_special_tokens`` is not enough: a vocabulary such as T5's has "</s>" as
    a piece too. One that is also a plain word or a character stays in the vocabulary.
    """
    added, model = file.get("added_tokens") or [], dict(file["model"])
    specials = {token["content"] for token in added if token.get("special")}
    stem = hashlib.sha256(repr(sorted(specials)).encode()).hexdigest()[:16]
    names = {text: f"{stem}{i}_" for i, text in enumerate(sorted(specials))}
    vocabulary = model["vocab"]
    words = {text for text in specials if len(text) == 1 or text.isalpha()} & dict(
        vocabulary
    ).keys()
    names = {text: name for text, name in names.items() if text not in words}
    if isinstance(vocabulary, dict):
        model["vocab"] = {names.get(text, text): number for text, number in vocabulary.items()}
    else:
        model["vocab"] = [[names.get(text, text), score] for text, score in vocabulary]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        pairs = ((m, m.split(" ") if isinstance(m, str) else m) for m in model["merges"])
        model["merges"] = [m for m, (a, b) in pairs if names.keys().isdisjoint((a, b, a + b))]
    kept = (token for token in added if token["content"] not in words)
    added = [token | {"content": names.get(token["content"], token["content"])} for token in kept]
    return file | {"model": model, "added_tokens": added}
