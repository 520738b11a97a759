"""A tokenizer of the ``tokenizers`` library, used alike in its versions before and since 1.0.

Since 1.0 an encoding has ids and segments, and no offsets, so all else is told from those.
"""

from __future__ import annotations

import json
import re
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from onnxcustom.bundle.config import Config
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.graph.builder import uncollected
from onnxcustom.messages import brief
from onnxcustom.processors.text.families import with_settings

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

    def __init__(self, file: bytes, config: Config | None = None) -> None:
        self._load, config = library().Tokenizer.from_str, config or Config({}, "", b"")
        self._loaded: dict[tuple[bool, int | None], Any] = {}
        self._file = file
        self._as_text = config.tokenizer_settings.get("split_special_tokens", True)
        side = config.truncation_side
        with _reading():
            content = with_settings(json.loads(file), config)
            self._side = (
                side or (content.get("truncation") or {}).get("direction", "right")
            ).title()
            self._names = _secret_names(content)
            self._rest = {key: part for key, part in content.items() if key != "model"}
            self._parts = {self._is_renamed: _parts(content, self._names if self._as_text else {})}
            self._unknown = content["model"].get("unk_token"), content["model"].get("unk_id")
            del content  # before the garbage collector would go through it

    @property
    def _is_renamed(self) -> bool:
        """Whether the backend that reads a user's texts has other names for special tokens."""
        return bool(self._as_text and self._names)

    def _backend(self, as_text: bool, limit: int | None = None) -> Any:
        """Load the library's tokenizer. With `as_text`, no text spells a special token of it."""
        as_text = as_text and bool(self._names)
        if (key := (as_text, limit)) not in self._loaded:
            cut = {"max_length": limit, "strategy": "LongestFirst", "direction": self._side}
            with _reading():
                if as_text not in self._parts:
                    content = self._rest | {"model": json.loads(self._file)["model"]}
                    self._parts[as_text] = _parts(content, self._names if as_text else {})
                    del content
                rest, model = self._parts[as_text]
                rest = rest | {
                    "padding": None,
                    "truncation": cut | {"stride": 0} if limit else None,
                }
                loaded = self._load(f'{json.dumps(rest)[:-1]}, "model": {model}}}')
                self._loaded[key] = loaded.compile() if hasattr(loaded, "compile") else loaded
        return self._loaded[key]

    def encodings(
        self, texts: Sequence[Any], *, special: bool = True, limit: int | None = None
    ) -> Iterator[Any]:
        """Encode each text or pair of a user's, as an object with its ``ids`` and ``type_ids``.

        A `limit` keeps the `frame`, and cuts the longer of a pair.
        """
        backend = self._backend(self._as_text, limit)
        for start in range(0, len(texts), _BLOCK):
            block = list(texts[start : start + _BLOCK])
            yield from backend.encode_batch(block, add_special_tokens=special)

    def trusted(self, text: str) -> str:
        """Spell a text of the model's own so that `encodings` finds its special tokens."""
        if not (self._is_renamed and text):
            return text
        pattern = "|".join(map(re.escape, sorted(self._names, key=len, reverse=True)))
        return re.sub(pattern, lambda found: self._names[found[0]], text)

    def ids(self, text: str, *, as_text: bool = False) -> list[int]:
        """Encode a text without its `frame`. With `as_text`, special tokens in it stay text."""
        return list(self._backend(as_text).encode(text, add_special_tokens=False).ids)

    def bare(self, text: str) -> list[int]:
        """Encode one text as `encodings` does, without its `frame`."""
        return self.ids(text, as_text=self._as_text)

    @cached_property
    def frame(self) -> tuple[list[int], list[int]]:
        """The special tokens before a text, and those after it."""
        whole, bare = list(self._backend(self._as_text).encode("a").ids), self.bare("a")
        start = next(i for i in range(len(whole) + 1) if whole[i : i + len(bare)] == bare)
        return whole[:start], whole[start + len(bare) :]

    @cached_property
    def space(self) -> str:
        """What has to precede a word, for it to get the tokens that it has within a text."""
        return "" if self.bare("a b") == self.bare("a") + self.bare("b") else " "

    @cached_property
    def unknown(self) -> int | None:
        """The id of the token for what the vocabulary lacks."""
        text, number = self._unknown
        if text is not None:
            number = self._backend(self._as_text).token_to_id(self.trusted(text))
        return None if number is None else int(number)

    @cached_property
    def blanks(self) -> set[int]:
        """The ids that tell nothing of a text: the unknown token, and the mark of a space."""
        found = self.unknown, self._backend(self._as_text).token_to_id("▁")
        return {number for number in found if number is not None}

    def id_of(self, token: str) -> int | None:
        own = self._names.get(token, token) if self._is_renamed else token
        found: int | None = self._backend(self._as_text).token_to_id(own)
        return found

    def token_of(self, number: int) -> str | None:
        found: str | None = self._backend(self._as_text).id_to_token(number)
        return next((text for text, name in self._names.items() if name == found), found)

    @cached_property
    def aliases(self) -> dict[str, str]:
        """How each special token is spelled, for ``ids(as_text=True)`` to take it as that token."""
        added = self._rest["added_tokens"]
        texts = [token["content"] for token in added if token.get("special")]
        return {text: self._names.get(text, text) for text in texts}

    def text(self, ids: Sequence[int], *, special: bool = False) -> str:
        """Decode tokens, by default without the special ones."""
        return str(self._backend(False).decode(list(ids), skip_special_tokens=not special))


@contextmanager
def _reading() -> Iterator[None]:
    try:
        with uncollected():  # a vocabulary is many small lists
            yield
    except UnsupportedModelError:
        raise
    except Exception as error:  # the library has no class of its own
        raise ValueError(f"the tokenizer cannot be read: {brief(str(error))}") from error


def _secret_names(file: Mapping[str, Any]) -> dict[str, str]:
    """Name each special token anew, but for those that are also a character or a plain word."""
    stem, vocabulary = uuid.uuid4().hex, dict(file["model"]["vocab"])
    specials = (token["content"] for token in file["added_tokens"] if token.get("special"))
    return {
        text: f"{stem}{number}x"
        for number, text in enumerate(specials)
        if not (text in vocabulary and (len(text) == 1 or text.isalpha()))
    }


def _parts(file: dict[str, Any], names: Mapping[str, str]) -> tuple[dict[str, Any], str]:
    """Rename tokens, and set the model apart as JSON, which is far smaller than its objects."""
    rest = dict(_renamed(file, names))
    return rest, json.dumps(rest.pop("model"), check_circular=False)


def _renamed(file: dict[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Rename special tokens, which keep their ids. Any others become ordinary pieces.

    The library's ``encode_special_tokens`` is not enough to keep them out of a text: a vocabulary
    such as T5's has "</s>" as a piece too.
    """
    if not names:
        return file
    model, vocabulary = dict(file["model"]), file["model"]["vocab"]
    if isinstance(vocabulary, dict):
        model["vocab"] = {names.get(text, text): number for text, number in vocabulary.items()}
    else:
        model["vocab"] = [[names.get(text, text), score] for text, score in vocabulary]
    if model.get("unk_token") in names:
        model["unk_token"] = names[model["unk_token"]]
    if "merges" in model:
        pairs = ((m, m.split(" ") if isinstance(m, str) else m) for m in model["merges"])
        model["merges"] = [m for m, (a, b) in pairs if names.keys().isdisjoint((a, b, a + b))]
    added = [
        token | {"content": names.get(token["content"], token["content"])}
        for token in file["added_tokens"]
        if token["content"] in names or not token.get("special")
    ]
    return file | {"model": model, "added_tokens": added}
