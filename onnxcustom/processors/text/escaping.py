"""Telling the special tokens that a template writes from those that were typed in a message."""

from __future__ import annotations

import re
import secrets
from collections.abc import Iterable
from typing import Any

from onnxcustom.processors.text.tokenizer import Tokenizer

NONCE = f"q{secrets.token_hex(8)}"
"""Letters that no text holds, and that a template's filters leave as they are."""


class Escaper:
    """In an escaped text, a special token is one, and a typed one is spelled by its number."""

    def __init__(self, tokenizer: Tokenizer, ends: Iterable[str]) -> None:
        self._tokenizer, self._aliases = tokenizer, {end: end for end in ends} | tokenizer.aliases
        self._escapes = {token: f"{NONCE}{i}e" for i, token in enumerate(self._aliases)}
        self._spellings = self._aliases | {escape: token for token, escape in self._escapes.items()}
        self.special = any_of(self._aliases)
        self._either = re.compile(f"{self.special.pattern}|{NONCE}[0-9]+e")

    def escape(self, value: Any) -> Any:
        """Escape a text, or every text in some lists and dicts."""
        if isinstance(value, str):
            return self.special.sub(lambda found: self._escapes[found[0]], value)
        if isinstance(value, dict):
            return {self.escape(key): self.escape(item) for key, item in value.items()}
        return [self.escape(item) for item in value] if isinstance(value, list) else value

    def ids(self, escaped: str) -> list[int]:
        """Tokenize an escaped text in one piece, as a token can bear on the spaces beside it."""
        text = self._either.sub(lambda found: self._spellings[found[0]], escaped)
        return self._tokenizer.ids(text, as_text=True)


def any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    """Compile a pattern for the longest of these tokens."""
    return re.compile("|".join(map(re.escape, sorted(tokens, key=len, reverse=True))) or "(?!)")
