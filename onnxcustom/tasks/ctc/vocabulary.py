"""Where an alphabet is kept: in the estimator's parameter, the metadata or ``vocab.json``."""

from __future__ import annotations

import os
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.config import Config
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.messages import brief, few
from onnxcustom.tasks.ctc.alphabet import BLANK, find_case, recase

_BLANKS = (BLANK, "<blank>", "[blank]", "blank", "<blk>", "[ctcblank]", "<pad>", "[pad]")
"""In the order in which they are looked for."""
_PHONEMES = "Wav2Vec2PhonemeCTCTokenizer"


def read_parameter(alphabet: Any) -> list[str]:
    """List the entries of a string, a sequence, or a file with one on each line."""
    is_text = isinstance(alphabet, str)
    # Path.is_file would raise for a long alphabet.
    is_file = is_text and (alphabet.endswith(".txt") or os.path.isfile(alphabet))  # noqa: PTH113
    if is_file or isinstance(alphabet, os.PathLike):
        try:
            text = Path(alphabet).expanduser().read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            raise ValueError(f"alphabet: '{alphabet}' cannot be read as UTF-8: {error}.") from error
        return text.rstrip("\n").split("\n")
    entries = list(alphabet) if isinstance(alphabet, str | list | tuple | np.ndarray) else []
    if not entries or not all(isinstance(entry, str | None) for entry in entries):
        raise ValueError(
            "alphabet must be a string, a list of strings or the path of a file, in the order of "
            f"the model's columns; not {brief(repr(alphabet), 80)}."
        )
    return [str(entry or BLANK) for entry in entries]


def find_entries(config: Config, given: Any) -> list[str] | None:
    """List the alphabet that is given, or is in the metadata. It may lack the blank."""
    stated = config.alphabet or config.characters
    if given is None:
        return stated
    entries, rest = read_parameter(given), (x.lower() for x in stated or ())
    has_grown = len(entries) < len(stated or ()) and all(x.lower() in rest for x in entries)
    return stated if has_grown else entries  # an export may have gained characters since


def as_symbols(entries: Sequence[str], width: int) -> list[str]:
    """Give each column a symbol. One entry too few is returned as it is: the model has to tell."""
    lowered = [entry.lower() for entry in entries]
    blank = next((lowered.index(name) for name in _BLANKS if name in lowered), None)
    if blank is not None and len(entries) == width:
        return [BLANK if i == blank else entry for i, entry in enumerate(entries)]
    if BLANK not in entries and len(entries) in (width - 1, width - 2):
        return list(entries) if len(entries) == width - 1 else [BLANK, *entries, " "]
    raise ValueError(
        f"the alphabet has {len(entries):,} entries, {'with' if BLANK in entries else 'without'} a "
        f"blank, but the model has {width:,} columns. Give it the model's own alphabet: one entry "
        "for each column, with '' for the blank; or all but the blank; or PaddleOCR's dictionary, "
        "which lacks the blank and the space. New characters are taken from y."
    )


def _tokens(config: Config) -> dict[int, str]:
    """Read the token of each id as transformers does, which adds its special ones at the end."""
    vocabulary = config.vocabulary or {}
    vocabulary = vocabulary.get(config.vocabulary_language, vocabulary)
    if not all(isinstance(number, int) for number in vocabulary.values()):
        raise ValueError(
            f"the model's vocab.json has the languages {few(vocabulary)}. State the one that was "
            "exported as target_lang in tokenizer_config.json."
        )
    added = config.added_vocabulary | {x["content"]: x["id"] for x in config.declared_tokens}
    return {number: token for token, number in (vocabulary | added).items()}


def _marks(config: Config) -> dict[str, str]:
    """Map the tokens that stand for something else to that."""
    special = config.special_tokens
    return {special.get("pad_token", "<pad>"): BLANK, special.get("word_delimiter_token", "|"): " "}


def read_vocabulary(config: Config, width: int = 0) -> list[str]:
    """List the symbols of ``vocab.json``, at least `width` of them."""
    if not config.vocabulary:
        raise ValueError(
            "the model does not say what its columns write: no vocab.json came with it, and its "
            "metadata has no 'character'. Pass alphabet=."
        )
    if config.tokenizer_class == _PHONEMES:
        raise UnsupportedModelError(f"{_PHONEMES} is not followed. Pass alphabet= with its tokens.")
    tokens, marks = _tokens(config), _marks(config)
    unknown = config.special_tokens.get("unk_token", "<unk>")
    listed = [tokens.get(i, unknown) for i in range(max(width, max(tokens) + 1))]
    symbols = [marks.get(token, token) for token in listed]
    if BLANK not in symbols and config.padding_id in tokens:
        symbols[config.padding_id] = BLANK
    if BLANK not in symbols[: width or None]:
        raise ValueError(
            f"the model's vocab.json lacks the pad token {next(iter(marks))!r}, which is the "
            "blank. State the right pad_token in tokenizer_config.json, or pass alphabet=."
        )
    return recase(symbols, "lower" if config.tokenizer_settings.get("do_lower_case") else None)


def check_writable(config: Config, new: Container[str]) -> None:
    """Refuse a new character that the tokenizer would read as a mark of its own."""
    for token, meaning in _marks(config).items() if config.vocabulary else ():
        if token in new:
            raise ValueError(
                f"y has {token!r}, which stands for {'a space' if meaning else 'the blank'} in the "
                "model's vocab.json. Write y as plain text, with spaces between its words."
            )


def write_alphabet(bundle: Bundle, symbols: list[str], is_paddle: bool) -> Bundle:
    """State the symbols wherever the model's servers look, or else in metadata of our own."""
    config, is_stated = bundle.config, False
    if symbols[0] == BLANK and (is_paddle or config.states("characters")):
        characters = symbols[1 : -1 if symbols[-1] == " " else None]  # RapidOCR adds the space
        if characters != config.characters:
            bundle = bundle.with_config(characters=characters)
        is_stated = symbols[-1] == " "
    elif config.get("vocabulary"):
        bundle, is_stated = _write_vocabulary(bundle, symbols), True
    if config.get("vocabulary_size") not in (None, len(symbols)):
        bundle = bundle.with_config(vocabulary_size=len(symbols))
    return bundle if is_stated and not config.alphabet else bundle.with_config(alphabet=symbols)


def _write_vocabulary(bundle: Bundle, symbols: list[str]) -> Bundle:
    config = bundle.config
    if config.tokenizer_class == _PHONEMES or read_vocabulary(config)[: len(symbols)] == symbols:
        return bundle
    old, marks = _tokens(config), {meaning: token for token, meaning in _marks(config).items()}
    lowers = (find_case(old.values()), find_case(symbols)) == ("upper", "lower")
    listed = [marks.get(x, x) for x in recase(symbols, "upper" if lowers else None)]
    vocabulary: dict[Any, Any] = {token: number for number, token in enumerate(listed)}
    if config.vocabulary_language in config.vocabulary:
        vocabulary = config.vocabulary | {config.vocabulary_language: vocabulary}
    bundle, settings = bundle.with_config(vocabulary=vocabulary), config.tokenizer_settings
    if lowers != settings.get("do_lower_case", False):
        bundle = bundle.with_config(tokenizer_settings=settings | {"do_lower_case": lowers})
    return bundle
