"""The features of a clip, as transformers' feature extractors compute them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import fft, sparse

from onnxcustom.bundle.config import Config
from onnxcustom.graph.types import Type

_OWN_FEATURES = "Compute the features yourself, and pass them as an array."
_WAVEFORM_MODELS = (
    "data2vec-audio", "hubert", "sew", "sew-d", "unispeech", "unispeech-sat", "wav2vec2",
    "wav2vec2-conformer", "wavlm",
)  # fmt: skip


@dataclass(frozen=True)
class Extractor:
    """Turns samples into a row of the model's input. The fields are transformers' settings."""

    sampling_rate: int = 16000

    fixed: ClassVar[Mapping[str, Any]] = {}
    """The settings of which only this value is followed."""
    shortest: ClassVar[int] = 1
    """The fewest samples that give features."""

    @property
    def window(self) -> int | None:
        """The most samples that a row holds, if there is a limit."""
        return None

    @property
    def shape(self) -> tuple[int | None, ...]:
        """That of a row, with None for the clip's own length."""
        return (None,)

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        raise NotImplementedError


@dataclass(frozen=True)
class Waveform(Extractor):
    """wav2vec2's: the samples themselves, standardized before any padding."""

    do_normalize: bool = True
    padding_value: float = 0.0

    fixed: ClassVar = {"feature_size": 1, "padding_side": "right"}

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        if not self.do_normalize:
            return samples
        return np.asarray((samples - samples.mean()) / np.sqrt(samples.var() + 1e-7))


@dataclass(frozen=True)
class LogMel(Extractor):
    """Whisper's: the log-mel spectrogram of a window that is filled up with silence."""

    feature_size: int = 80
    hop_length: int = 160
    chunk_length: int = 30
    n_fft: int = 400

    fixed: ClassVar = {"dither": 0, "padding_side": "right", "padding_value": 0}

    @property
    def window(self) -> int:
        return int(self.chunk_length * self.sampling_rate)

    @property
    def shape(self) -> tuple[int, int]:
        return self.feature_size, (self.window - self.n_fft % 2) // self.hop_length

    @cached_property
    def _filters(self) -> Any:
        """Slaney's: linear up to 1 kHz, which is mel 15, and each of the same area."""
        step = np.log(6.4) / 27
        mels = np.linspace(0, 15 + np.log(8) / step, self.feature_size + 2)
        edges = np.where(mels < 15, mels * 1000 / 15, 1000 * np.exp(step * (mels - 15)))
        bins = np.linspace(0, self.sampling_rate // 2, self.n_fft // 2 + 1)
        return sparse.csr_array(_triangles(edges, bins) * (2 / (edges[2:] - edges[:-2]))[:, None])

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        size, hop = self.n_fft, self.hop_length
        padded = np.pad(np.pad(samples, (0, self.window - len(samples))), size // 2, "reflect")
        heard = min(self.shape[1], (len(samples) + size) // hop + 1)  # the other frames are silent
        frames = sliding_window_view(padded, size)[::hop][:heard] * np.hanning(size + 1)[:-1]
        levels = np.full(self.shape, -10, np.float32)
        levels[:, :heard] = np.log10(np.maximum(self._filters @ _power(frames, size).T, 1e-10))
        return np.asarray((np.maximum(levels, levels.max() - 8) + 4) / 4)


@dataclass(frozen=True)
class FilterBank(Extractor):
    """AST's: Kaldi's log filter bank, on frames of 25 ms that start every 10 ms."""

    num_mel_bins: int = 128
    max_length: int = 1024
    do_normalize: bool = True
    mean: float = -4.2677393
    std: float = 4.5689974

    # At other rates, transformers' frames depend on whether torchaudio is installed.
    fixed: ClassVar = {"sampling_rate": 16000}
    shortest: ClassVar = 400
    _HOP: ClassVar = 160
    _FFT: ClassVar = 512

    @property
    def window(self) -> int:
        return self.shortest + self.max_length * self._HOP - 1

    @property
    def shape(self) -> tuple[int, int]:
        return self.max_length, self.num_mel_bins

    @cached_property
    def _filters(self) -> Any:
        """Triangles on the mel scale, from 20 Hz up. The scale's factor cancels."""
        bins = np.log1p(np.linspace(0, self.sampling_rate / 2, self._FFT // 2 + 1) / 700)
        edges = np.linspace(np.log1p(20 / 700), bins[-1], self.num_mel_bins + 2)
        return sparse.csr_array(_triangles(edges, bins))

    def __call__(self, samples: np.ndarray) -> np.ndarray:
        frames = sliding_window_view(samples.astype(float), self.shortest)[:: self._HOP]
        frames = frames - frames.mean(axis=1, keepdims=True)
        frames[:, 1:] -= 0.97 * frames[:, :-1]  # the window is 0 at the first sample
        energies = self._filters @ _power(frames * np.hanning(self.shortest), self._FFT).T
        levels = np.zeros(self.shape, np.float32)
        levels[: len(frames)] = np.log(np.maximum(energies.T, np.finfo(np.float32).eps))
        return (levels - self.mean) / (2 * self.std) if self.do_normalize else levels


_CLASSES: dict[str, type[Extractor]] = {
    "ASTFeatureExtractor": FilterBank,
    "Wav2Vec2FeatureExtractor": Waveform,
    "WhisperFeatureExtractor": LogMel,
}
_USUAL_CLASSES = {
    "audio-spectrogram-transformer": "ASTFeatureExtractor",
    "whisper": "WhisperFeatureExtractor",
    **dict.fromkeys(_WAVEFORM_MODELS, "Wav2Vec2FeatureExtractor"),
}


def _triangles(edges: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """Weigh the bins for each filter, which spans three successive edges."""
    return np.array([np.interp(bins, three, [0, 1, 0]) for three in sliding_window_view(edges, 3)])


def _power(frames: np.ndarray, size: int) -> np.ndarray:
    spectrum = fft.rfft(frames, size)
    return np.asarray(spectrum.real**2 + spectrum.imag**2)


def choose_extractor(config: Config, known: Type) -> Extractor:
    """Make the extractor that a model's configuration describes, for an input of this type."""
    kind, stated = config.get("model_type") or config.get("genai_type"), config.feature_extractor
    row = (known.shape or ())[1:]
    if stated is None and kind == "whisper":  # all have the same settings, but for the mels
        stated = {"feature_size": row[0]} if row and isinstance(row[0], int) else {}
    if stated is None:
        raise ValueError(
            "X is sound, but the model came with no preprocessor_config.json that gives its "
            "sampling rate and its features. Pass the model's whole folder, with that file in it."
        )
    name = stated.get("feature_extractor_type") or _USUAL_CLASSES.get(kind)
    if (extractor := _CLASSES.get(str(name))) is None:
        raise ValueError(
            f"the model's feature_extractor_type is {name!r}, but only {', '.join(_CLASSES)} are "
            f"known. {_OWN_FEATURES}"
        )
    settings = {f.name: stated[f.name] for f in fields(extractor) if f.name in stated}
    odd = [key for key, usual in extractor.fixed.items() if stated.get(key, usual) != usual]
    for key in odd + [key for key, x in settings.items() if not isinstance(x, int | float)]:
        raise ValueError(
            f"the model's {name} has {key}={stated[key]!r}, which is not followed. {_OWN_FEATURES}"
        )
    found = extractor(**settings)
    sizes = (m == n for m, n in zip(found.shape, row) if m and isinstance(n, int))
    if known.shape is not None and (len(row) != len(found.shape) or not all(sizes)):
        raise ValueError(
            f"the model's {name} gives rows of the shape {found.shape}, but the model takes "
            f"{known}. Put its own preprocessor_config.json beside it."
        )
    return found
