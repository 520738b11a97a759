"""What a generation configuration says for greedy search, as transformers reads each key."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

_UNFOLLOWED = {
    "encoder_no_repeat_ngram_size": 0, "encoder_repetition_penalty": 1, "guidance_scale": 1,
    "exponential_decay_length_penalty": None, "sequence_bias": None, "stop_strings": None,
    "force_words_ids": None, "return_timestamps": False,
}  # fmt: skip
"""Keys that change what greedy search writes, each with the value that does not."""


@dataclass(frozen=True)
class Greedy:
    """Lengths count the tokens that the decoder is started with, unless they are of new tokens."""

    decoder_start_token_id: int | None = None
    eos_token_id: int | Sequence[int] = ()
    max_length: int | None = None
    max_new_tokens: int | None = None
    min_length: int = 0
    min_new_tokens: int = 0
    forced_bos_token_id: int | None = None
    forced_eos_token_id: int | Sequence[int] = ()
    suppress_tokens: Sequence[int] = ()
    begin_suppress_tokens: Sequence[int] = ()
    bad_words_ids: Sequence[Sequence[int]] = ()
    no_repeat_ngram_size: int = 0
    repetition_penalty: float = 1
    language: str | None = None
    task: str | None = None
    forced_decoder_ids: Sequence[Sequence[int]] = ()
    """An older way to state Whisper's language and task: their tokens, by position."""
    is_multilingual: bool | None = None

    @classmethod
    def of(cls, file: Mapping[str, Any] | None) -> Greedy:
        stated = {key: value for key, value in (file or {}).items() if value is not None}
        if odd := [key for key, idle in _UNFOLLOWED.items() if stated.get(key, idle) != idle]:
            raise ValueError(f"it sets {odd}, which we do not follow")
        return cls(**{f.name: stated[f.name] for f in fields(cls) if f.name in stated})

    @property
    def ends(self) -> list[int]:
        return list(map(int, np.ravel(self.eos_token_id)))

    def choose(self, ids: list[int], logits: np.ndarray, *, start: int, limit: int) -> int | None:
        """Pick the token after these `ids`, of which `start` were given. None ends the text."""
        if len(ids) == limit - 1 and np.size(self.forced_eos_token_id):
            return None
        if len(ids) == 1 and self.forced_bos_token_id is not None:
            return self.forced_bos_token_id
        scores, penalty = logits.astype(np.float32), self.repetition_penalty
        if penalty != 1:
            scores[ids] = np.where(scores[ids] < 0, scores[ids] * penalty, scores[ids] / penalty)
        banned, n = list(self.suppress_tokens), self.no_repeat_ngram_size
        phrases = [ids[i : i + n] for i in range(len(ids) - n + 1)] if n else []
        phrases += [
            list(x) for x in self.bad_words_ids if list(x) not in ([end] for end in self.ends)
        ]
        banned += [last for *rest, last in phrases if ids[len(ids) - len(rest) :] == rest]
        if len(ids) == start + (start == 1 and self.forced_bos_token_id is not None):
            banned += self.begin_suppress_tokens
        if len(ids) < max(self.min_length, start + self.min_new_tokens):
            banned += self.ends
        scores[[token for token in banned if token < len(scores)]] = -np.inf
        return None if (token := int(scores.argmax())) in self.ends else token
