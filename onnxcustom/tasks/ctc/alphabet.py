"""What each of a model's columns writes: texts as labels, labels as texts, and new characters."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

BLANK = ""
_BREAKS = re.compile(r"\r\n|[\t\n\v\f\r\x1c-\x1e\x85\u2028\u2029]")


def normalize(text: str) -> str:
    """Compose a text's accents, make one line of it, and drop its outer spaces."""
    return _BREAKS.sub(" ", unicodedata.normalize("NFC", text)).strip()


def _is_cased(symbol: str) -> bool:
    """Tell whether a symbol has one twin in the other case, which ß and <unk> have not."""
    twin = symbol.swapcase()
    return twin != symbol and twin.swapcase() == symbol and not symbol.startswith(("<", "["))


def find_case(symbols: Iterable[str]) -> str | None:
    """Return "upper" or "lower", if there are letters among the symbols and all have that case."""
    letters = (x for symbol in symbols if _is_cased(symbol) for x in symbol if _is_cased(x))
    cases = {"upper" if letter.isupper() else "lower" for letter in letters}
    return cases.pop() if len(cases) == 1 else None


def recase(symbols: Iterable[str], case: str | None) -> list[str]:
    """Put the letters among the symbols in a case, if one is given."""
    return [getattr(x, case)() if case and _is_cased(x) else x for x in symbols]


@dataclass(frozen=True)
class Alphabet:
    """The symbol of each column. One whose letters have a single case takes texts in any."""

    symbols: Sequence[str]

    @cached_property
    def case(self) -> str | None:
        return find_case(self.symbols)

    @cached_property
    def _columns(self) -> dict[str, int]:
        exact = {symbol: i for i, symbol in enumerate(self.symbols) if symbol != BLANK}
        return {unicodedata.normalize("NFC", symbol): i for symbol, i in exact.items()} | exact

    @cached_property
    def _pieces(self) -> re.Pattern[str]:
        long = sorted((x for x in self._columns if len(x) > 1), key=len, reverse=True)
        return re.compile("|".join([*map(re.escape, long), "."]), re.I if self.case else 0)

    def split(self, text: str) -> list[str]:
        """Split a normalized text into symbols, and the characters that the alphabet lacks."""
        pieces = []
        for piece in recase(self._pieces.findall(text), self.case):
            parts = piece if piece in self._columns else unicodedata.normalize("NFD", piece)
            pieces += list(parts) if parts != piece and not self.lacks(parts) else [piece]
        return pieces

    def lacks(self, pieces: Iterable[str]) -> list[str]:
        return sorted({piece for piece in pieces if piece not in self._columns})

    def encode(self, pieces: Iterable[str]) -> np.ndarray:
        return np.array([self._columns[piece] for piece in pieces], np.int64)

    def decode(self, columns: np.ndarray) -> str:
        """Write the best column of each frame, without repeats and blanks."""
        kept = columns[np.diff(columns, prepend=-1) != 0]
        return unicodedata.normalize("NFC", "".join(self.symbols[i] for i in kept)).strip()

    def in_case_of(self, words: Iterable[str]) -> Alphabet:
        """Give an alphabet of a single case the one that most letters of these words have."""
        letters = [letter.isupper() for word in words for letter in word if _is_cased(letter)]
        if self.case is None or not letters:
            return self
        return Alphabet(recase(self.symbols, "upper" if np.mean(letters) > 0.5 else "lower"))
