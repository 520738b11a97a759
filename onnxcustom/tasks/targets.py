"""The tokens of an encoder-decoder's targets, and those that its decoder is started with."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.greedy import Greedy
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.messages import brief, few, warn
from onnxcustom.processors.base import Processor
from onnxcustom.processors.text.reader import TextProcessor
from onnxcustom.processors.text.tokenizer import Tokenizer

USUAL_LENGTH = 128
"""The most tokens that are written, if no configuration says and no target is half as long."""
_WHISPER_START, _LANGUAGE = "<|startoftranscript|>", re.compile(r"<\|([a-z]{2,3})\|>")
_ENGLISH_ONLY_START = 50257
"""The id of Whisper's start token in its models for English, which take no language."""
_WITH_LANGUAGE_CODES = ("m2m_100", "mbart", "nllb-moe", "plbart", "seamless_m4t")


class Targets(Processor):
    """Reads y for a model. Of Whisper it knows the tokens for the language and the task."""

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self.bundle.companion("tokenizer.json") is None:
            raise ValueError(
                "no tokenizer.json came with the model, to spell y with. Pass tokenizer= with the "
                "path of that file, or with a tokenizers.Tokenizer."
            )
        return TextProcessor(self.bundle).tokenizer

    @cached_property
    def rules(self) -> Greedy:
        config = self.bundle.config
        if config.model_type in _WITH_LANGUAGE_CODES:
            raise UnsupportedModelError(
                f"the model is of the kind {config.model_type!r}, whose tokens for languages are "
                "not supplied. Whisper, T5, BART and TrOCR are."
            )
        rules = config.greedy
        starts = rules.decoder_start_token_id, config.decoder_start_id, self._whisper_start
        start = next((token for token in starts if token is not None), None)
        ends = rules.ends or config.generation_end_ids or config.end_ids or config.decoder_end_ids
        if start is None or not ends:
            raise ValueError(
                "the model's configuration does not say how a text starts and ends. State "
                "decoder_start_token_id and eos_token_id in generation_config.json."
            )
        return replace(rules, decoder_start_token_id=start, eos_token_id=ends)

    @cached_property
    def _whisper_start(self) -> int | None:
        return self.tokenizer.id_of(_WHISPER_START)

    @cached_property
    def languages(self) -> dict[str, int]:
        """The token of each language by its code, if the model is told one."""
        is_told = self.rules.is_multilingual
        if is_told is None:
            is_told = self._whisper_start != _ENGLISH_ONLY_START
        tokens = (
            self.bundle.config.added_tokens if self._whisper_start is not None and is_told else {}
        )
        return {found[1]: i for text, i in tokens.items() if (found := _LANGUAGE.fullmatch(text))}

    def language_token(self, language: str | None) -> int | None:
        """Look up a language, by default the configuration's. None if it is to be detected."""
        if (given := language or self.rules.language) is None:
            return next((x for x in self._forced if x in self.languages.values()), None)
        code = str(given).lower().strip("<|>")
        if not self.languages and (language is None or (code == "en" and self._whisper_start)):
            return None
        if code not in self.languages:
            raise ValueError(
                f"language={given!r} is not the code of one that the model knows: "
                f"{few(self.languages) if self.languages else 'it takes none. Leave it out'}."
            )
        return self.languages[code]

    @property
    def _forced(self) -> list[int]:
        return [token for _, token in self.rules.forced_decoder_ids]

    @cached_property
    def _task(self) -> str:
        translates = self.tokenizer.id_of("<|translate|>") in self._forced
        return self.rules.task or ("translate" if translates else "transcribe")

    @cached_property
    def _after_language(self) -> list[int]:
        texts = [f"<|{self._task}|>"] * bool(self.languages) + ["<|notimestamps|>"]
        tokens = map(self.tokenizer.id_of, texts) if self._whisper_start is not None else ()
        return [token for token in tokens if token is not None]

    def prompt(self, language: int | None) -> list[int]:
        """List the tokens before the text."""
        start = self.rules.decoder_start_token_id
        assert start is not None
        return [start, *[language or 0] * bool(self.languages), *self._after_language]

    @property
    def limit(self) -> int:
        """The most tokens that are written, with those of the prompt."""
        return self._limit_of(self.rules)

    def _limit_of(self, rules: Greedy) -> int:
        start = len(self.prompt(None))
        whole = rules.max_length or USUAL_LENGTH
        wanted = whole if rules.max_new_tokens is None else start + rules.max_new_tokens
        return int(min(wanted, self.positions or wanted))

    @cached_property
    def positions(self) -> int | None:
        return self.bundle.config.decoder_positions

    def encode(self, y: Sequence[str]) -> list[list[int]]:
        """Return the tokens that follow the prompt, through the one that ends each text."""
        is_framed, ends = self._whisper_start is None, self.rules.ends
        rows = [list(x.ids) for x in self.tokenizer.encodings(y, special=is_framed)]
        rows = [ids if ids[-1:] and ids[-1] in ends else [*ids, ends[0]] for ids in rows]
        room = self.positions and self.positions + 1 - len(self.prompt(None))
        for number, ids in enumerate(rows):
            if room and len(ids) > room:
                raise ValueError(
                    f"row {number} of y has {len(ids)} tokens, but the decoder takes {room}: "
                    f"{brief(repr(y[number]), 60)}. Cut that row into several."
                )
        self._warn_of_unknown(y, rows)
        return rows

    def _warn_of_unknown(self, y: Sequence[str], rows: Sequence[Sequence[int]]) -> None:
        tokenizer = self.tokenizer
        lost = [i for i, ids in enumerate(rows) if tokenizer.unknown in ids[:-1]]
        if lost:
            signs = {
                sign for i in lost for sign in y[i] if tokenizer.unknown in tokenizer.bare(sign)
            }
            warn(
                f"The model has no token for {few(sorted(signs))}, so it can never write them. "
                f"They are in {len(lost)} rows of y, such as row {lost[0]}. Spell them otherwise."
            )

    @cached_property
    def _changes(self) -> dict[str, Any]:
        """What the configuration has to say otherwise, for all the targets that were read."""
        return {}

    def allow(self, rows: Sequence[Sequence[int]]) -> None:
        """Note the settings that would forbid these encoded targets. `revised` changes them."""
        new, start = self._changes, len(prompt := self.prompt(None))
        rules = Greedy.of(vars(self.rules) | new)
        longest = max(map(len, rows), default=0)
        if (rules.max_length or rules.max_new_tokens) is None or start + longest > self._limit_of(
            rules
        ):
            wanted = max(USUAL_LENGTH, 2 * longest)  # or else transformers would stop at 20
            new |= {"max_length": min(wanted, self.positions or wanted), "max_new_tokens": None}
        if any(start + len(x) <= max(rules.min_length, start + rules.min_new_tokens) for x in rows):
            new |= {"min_length": 0, "min_new_tokens": None}
        used = {"suppress_tokens": {token for ids in rows for token in ids}}
        used |= {"begin_suppress_tokens": {ids[0] for ids in rows}}
        for key, tokens in used.items():
            if tokens.intersection(old := getattr(rules, key)):
                new[key] = [token for token in old if token not in tokens] or None
        wholes, n = [[*prompt, *ids] for ids in rows], rules.no_repeat_ngram_size
        if n and any(len({*_phrases(ids, n)}) < len(ids) - n + 1 for ids in wholes):
            new |= {"no_repeat_ngram_size": 0}
        bad = [
            x
            for x in rules.bad_words_ids
            if all((*x,) not in _phrases(ids[:-1], len(x)) for ids in wholes)
        ]
        if len(bad) < len(rules.bad_words_ids):
            new |= {"bad_words_ids": bad or None}

    def revised(self) -> Bundle:
        """Return the model with a configuration under which it can write what was allowed."""
        return self._with_settings(self._changes) if self._changes else self.bundle

    def with_language(self, language: str | None) -> Bundle:
        """Return the model with a configuration that makes a server start as `prompt` does."""
        if self.language_token(language) is not None and language is not None:
            new = {"language": language.lower().strip("<|>"), "forced_decoder_ids": None}
            return self._with_settings(new | {"task": self._task})
        if self.languages and not (self.rules.task or self._forced):
            return self._with_settings({"task": self._task})  # or transformers leaves its token out
        return self.bundle

    def _with_settings(self, new: dict[str, Any]) -> Bundle:
        config = self.bundle.config
        usual = vars(Greedy())
        old = config.generation or {k: x for k, x in vars(self.rules).items() if x != usual[k]}
        bundle = self.bundle.with_config(generation=old | new)
        if search := config.genai_search:  # which may have no key that its runtime does not know
            known = {key: x for key, x in new.items() if key in search and x is not None}
            bundle = bundle.with_config(genai_search=search | known)
        return bundle


def _phrases(ids: Sequence[int], length: int) -> Iterator[tuple[int, ...]]:
    return zip(*(ids[i:] for i in range(length)))
