"""Clips of sound, or the paths of their files, as the columns that a model of sound takes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from onnxcustom.data.columns import Column, Deferred, Picks, Ragged, Signals
from onnxcustom.data.containers import is_clip
from onnxcustom.data.frames import column_names, is_by_name
from onnxcustom.data.nested import as_rows, first_row, is_uneven, shape_of
from onnxcustom.processors.base import Processor
from onnxcustom.processors.sound.clips import WITH_RATE, Clip, is_sound, read_clip
from onnxcustom.processors.sound.features import Extractor, Waveform, choose_extractor
from onnxcustom.processors.table import width_of

_INPUTS = ("input_values", "input_features", "audio_features")
_MASK = "attention_mask"
_FLOAT = np.dtype(np.float32)


@dataclass(frozen=True, eq=False)
class _Spectrograms(Deferred):
    clips: Sequence[Clip] = ()


@dataclass(frozen=True, eq=False)
class _Waveforms(Signals):
    clips: Sequence[Clip] = ()


def clips_of(column: Column) -> Sequence[Clip]:
    """Return the clips that a column reads; none if it is not of sound."""
    return column.clips if isinstance(column, _Spectrograms | _Waveforms) else ()


class SoundProcessor(Processor):
    """Takes the part of X for the input of a model of sound, if that part is clips."""

    @cached_property
    def input(self) -> str | None:
        """The input that may take sound, by its name or by the model's configuration."""
        types = {k: known for k, known in self.types.items() if k not in self.constants}
        floats = [k for k, known in types.items() if known.is_float and known.shape != ()]
        if named := [name for name in floats if name in _INPUTS]:
            return named[0]
        return floats[0] if len(floats) == 1 and self._is_configured else None

    @cached_property
    def _is_configured(self) -> bool:
        config = self.bundle.config
        kind = config.get("model_type") or config.get("genai_type")
        return config.get("feature_extractor") is not None or kind == "whisper"

    @cached_property
    def extractor(self) -> Extractor:
        known = self.types[self.input or next(iter(self.types))]
        return choose_extractor(self.bundle.config, known)

    @cached_property
    def window(self) -> int | None:
        """The most samples that a row holds, if the features or the model's input limit them."""
        return self.extractor.window or width_of(self.types[str(self.input)]) or None

    def read(self, X: Any, y: Any = None) -> Mapping[str, Any] | None:
        if (clips := self._read_clips(X)) is None:
            return None
        extractor, name, rate = self.extractor, str(self.input), self.extractor.sampling_rate
        lengths = np.array([clip.length(rate) for clip in clips])
        self._check_lengths(clips, lengths)
        files = [clip.source for clip in clips if isinstance(clip.source, Path)]
        others = X if is_by_name(X) else {}

        def load(row: int) -> np.ndarray:
            return extractor(clips[row].load(rate))

        def stack(picks: Picks) -> list[np.ndarray]:
            return [load(row) for row in np.arange(len(clips))[picks]]

        if not isinstance(extractor, Waveform):
            shape: Any = len(clips), *extractor.shape
            return {**others, name: _Spectrograms(stack, shape, _FLOAT, files=files, clips=clips)}
        starts, width = np.zeros_like(lengths), self.window
        columns: dict[str, Column] = {
            name: _Waveforms(
                np.empty(0, _FLOAT), starts, lengths, extractor.padding_value, width,
                load=load, files=files, clips=clips,
            )
        }  # fmt: skip
        if _MASK in self.types and _MASK not in self.constants:
            if _MASK in others:
                raise ValueError(f"{_MASK!r} is made from the clips' lengths. Take it out of X.")
            columns[_MASK] = Ragged(np.ones(lengths.max(), np.int8), starts, lengths, 0, width)
        return {**others, **columns}

    def split(self, X: Any) -> tuple[Any, np.ndarray] | None:
        """Cut each clip that is longer than the window, at pauses. Return None if X is not sound.

        The results are an X with a row for each piece, in order, and the row that each came from.
        """
        if (clips := self._read_clips(X)) is None:
            return None
        rate, window = self.extractor.sampling_rate, self.window
        cut = [
            [*clip.pieces(window / rate)] if window and clip.length(rate) > window else [clip]
            for clip in clips
        ]
        origins = np.repeat(np.arange(len(clips)), [len(pieces) for pieces in cut])
        rows = [piece for pieces in cut for piece in pieces]
        if not is_by_name(X):
            return rows, origins
        others = {k: x for k, x in X.items() if k != self.input}
        by_row = {k: np.asarray(x)[origins] for k, x in others.items() if np.ndim(x)}
        return others | by_row | {self.input: rows}, origins

    def _read_clips(self, X: Any) -> list[Clip] | None:
        """Read the header of each row. Return None if X is not sound."""
        if self.input is None:
            if not is_by_name(X) and is_clip(first_row(X)) and self.extractor:
                raise ValueError(f"X is sound. Pass it by the name of one of {list(self.types)}.")
            return None
        is_named = is_by_name(X) and not is_clip(X)
        data, label = (X.get(self.input), f"X[{self.input!r}]") if is_named else (X, "X")
        if (names := column_names(data)) and len(names) == 1:
            data = data[names[0]]
        if is_sound(data):
            raise ValueError(f"{label} must be a list of clips or paths. Pass [clip] for one.")
        if not is_sound(first := first_row(data)):
            self._check_not_bare(data, label)
            return None
        if isinstance(first, str) and "input_ids" in self.types and not is_named:
            return None  # the model takes text too
        return [read_clip(item, f"row {row} of {label}") for row, item in enumerate(as_rows(data))]

    def _check_not_bare(self, data: Any, label: str) -> None:
        """Raise if the rows are samples with no rate, and not what the input takes as it is."""
        if data is None or isinstance(data, Column) or not self._is_configured:
            return
        known, shape = self.types[str(self.input)], shape_of(data)
        if known.shape is None or not shape or not shape[0]:
            return
        is_flat = len(shape) == 2 and shape[1] == width_of(known)
        sizes = (m == n for m, n in zip(shape[1:], known.shape[1:]) if isinstance(n, int))
        if is_uneven(data) or not (is_flat or (len(shape) == len(known.shape) and all(sizes))):
            raise ValueError(
                f"{label} does not fit the model's input {self.input!r}, which is {known}. If it "
                f"is sound, an array does not tell its rate: pass a path or {WITH_RATE} for each "
                "row."
            )

    def _check_lengths(self, clips: Sequence[Clip], lengths: np.ndarray) -> None:
        rate, window = self.extractor.sampling_rate, self.window
        frames = None if window else self.bundle.config.get("frames")
        shortest = frames.span if frames else self.extractor.shortest
        for row in np.flatnonzero(lengths < shortest).tolist():
            raise ValueError(
                f"{clips[row]} lasts {clips[row].seconds:.3g} s, but the model needs at least "
                f"{shortest / rate:.3g} s. Leave it out."
            )
        if window and len(long := np.flatnonzero(lengths > window)):
            raise ValueError(
                f"{clips[long[0]]} lasts {clips[long[0]].seconds:.6g} s, but the model hears at "
                f"most {window / rate:.4g} s at a time. Cut it into several rows, or leave it out."
                + f" So it is with {len(long)} clips in all."
                * (len(long) > 1)
            )
