"""One clip of sound, from a file, its bytes or an array: its header, its samples, its pieces."""

from __future__ import annotations

import hashlib
import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from importlib import import_module
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from onnxcustom.data.containers import DatasetSound, is_clip
from onnxcustom.messages import brief

WITH_RATE = "{'array': samples, 'sampling_rate': rate}"
_MOST_CHANNELS = 64
_UNKNOWN_LENGTH = 1 << 62
"""libsndfile gives the largest integer for a stream whose header was never completed."""
_SLACK, _PAUSE = 0.1, 0.2
"""Seconds: by which an MP3's header may overstate its length, and of a pause to cut in."""


@dataclass(frozen=True, eq=False)
class Clip:
    """The `count` samples from `start` on, at the source's own `rate`. None is read until asked."""

    source: Path | bytes | DatasetSound | np.ndarray
    name: str
    rate: float
    count: int
    start: int = 0

    def __repr__(self) -> str:
        return self.name

    @property
    def seconds(self) -> float:
        return self.count / self.rate

    def length(self, rate: float) -> int:
        """Count the samples that `load` gives at this rate."""
        return max(1, int(self.count * rate / self.rate + 0.5))

    def load(self, rate: float) -> np.ndarray:
        """Read the samples as one channel of float32, at this rate."""
        if isinstance(self.source, np.ndarray):
            channels = _scaled(self.source[self.start : self.start + self.count])
        else:
            with _opened(self.source, self.name) as file:
                if self.start:
                    file.seek(self.start)
                channels = file.read(self.count, "float32", always_2d=True)
        if len(channels) < max(1, self.count - _SLACK * self.rate):
            raise ValueError(f"{self.name} ends before its header says. Mend it, or leave it out.")
        if not np.isfinite(samples := channels.mean(axis=1)).all():
            raise ValueError(f"{self.name} holds NaN or infinity. Mend it, or leave it out.")
        if rate != self.rate:
            samples = _library("soxr").resample(samples, self.rate, rate)
        length = self.length(rate)
        return np.pad(samples[:length], (0, max(0, length - len(samples))))

    def pieces(self, seconds: float) -> Iterator[Clip]:
        """Cut the clip into pieces of at most `seconds`, each in a pause in its last sixth."""
        rest, most = self, int(seconds * self.rate)
        while rest.count > most:
            first, last = most - most // 6, min(most, rest.count - most // 30)  # leave no crumb
            near = replace(rest, start=rest.start + first, count=max(1, last - first))
            energy = np.cumsum(np.square(near.load(self.rate), dtype=float))
            span = min(int(_PAUSE * self.rate), near.count // 2)
            cut = first + span // 2 + int(np.argmin(energy[span:] - energy[: near.count - span]))
            yield replace(rest, count=cut)
            rest = replace(rest, start=rest.start + cut, count=rest.count - cut)
        yield rest

    def identity(self) -> bytes:
        """Digest the clip, such that the same one in another row gives the same."""
        source: Any = _stored(self.source)
        if isinstance(source, Path):
            source = os.fsencode(source)
        elif isinstance(source, np.ndarray):
            source = source.tobytes()
        return hashlib.sha256(source).digest() + repr((self.rate, self.start, self.count)).encode()


def is_sound(item: Any) -> bool:
    """Tell whether a row of X has a form that `read_clip` takes."""
    return isinstance(item, str | os.PathLike | Clip) or is_clip(item)


def read_clip(item: Any, where: str) -> Clip:
    """Check one row of X, and read its header."""
    if isinstance(item, Clip):
        return item
    if not is_sound(item):
        raise ValueError(f"{where} must be a path or {WITH_RATE}, not {brief(repr(item), 80)}.")
    entry = item.open() if isinstance(item, DatasetSound) else item
    entry = {"path": entry} if isinstance(entry, str | os.PathLike) else entry or {}
    if entry.get("array") is not None:
        clip = _of_array(entry["array"], entry.get("sampling_rate"), where)
    else:
        source, name = _find_source(entry, where)
        with _opened(source, name) as file:
            is_held = isinstance(item, DatasetSound) and isinstance(source, bytes)
            clip = Clip(item if is_held else source, name, file.samplerate, file.frames)
    if not 0 < clip.count < _UNKNOWN_LENGTH:
        fault = "does not state its length" if clip.count else "is empty"
        raise ValueError(f"{clip.name} {fault}. Mend it, or leave it out.")
    return clip


def _find_source(entry: Any, where: str) -> tuple[Path | bytes, str]:
    path = entry.get("path")
    name = f"'{brief(str(path))}' ({where})" if path else where
    if entry.get("bytes") is not None:
        return bytes(entry["bytes"]), name
    if path is None:
        raise ValueError(f"{where} has no sound. Fill it in, or leave it out.")
    if not (file := Path(path).expanduser()).is_file():
        raise ValueError(f"there is no file '{brief(str(path))}', which is in {where}.")
    return file, name


def _of_array(array: Any, rate: Any, name: str) -> Clip:
    if isinstance(rate, bool) or not isinstance(rate, Real) or not 0 < float(rate) < np.inf:
        raise ValueError(f"{name} needs a 'sampling_rate' in Hz, such as 16000, not {rate!r}.")
    samples = np.asarray(array)
    if samples.dtype.kind != "f" and samples.dtype.name not in ("uint8", "int8", "int16", "int32"):
        raise ValueError(
            f"{name} is {samples.dtype}, whose full scale is not known. Pass floats from -1 to 1, "
            "or PCM in its own type, such as int16."
        )
    if samples.ndim not in (1, 2) or (samples.ndim == 2 and min(samples.shape) > _MOST_CHANNELS):
        raise ValueError(
            f"{name} has the shape {samples.shape}, but a clip is (samples,), (samples, channels) "
            "or (channels, samples)."
        )
    samples = np.atleast_2d(samples)
    samples = samples.T if samples.shape[0] < samples.shape[1] else samples
    return Clip(samples, name, float(rate), len(samples) if samples.size else 0)


def _scaled(samples: np.ndarray) -> np.ndarray:
    """Bring integer PCM to the range from -1 to 1."""
    if samples.dtype.kind == "f":
        return np.asarray(samples, np.float32)
    scaled = np.asarray(samples, np.float32) / np.float32(2 ** (8 * samples.itemsize - 1))
    return scaled - 1 if samples.dtype.kind == "u" else scaled


def _stored(source: Any) -> Any:
    return (source.open() or {})["bytes"] if isinstance(source, DatasetSound) else source


@contextmanager
def _opened(source: Any, name: str) -> Iterator[Any]:
    """Open a file with soundfile, and name it in any error."""
    soundfile, source = _library("soundfile"), _stored(source)
    try:
        with soundfile.SoundFile(io.BytesIO(source) if type(source) is bytes else source) as file:
            yield file
    except (soundfile.SoundFileError, OSError, TypeError) as error:  # TypeError: a .raw file
        raise ValueError(
            f"{name} cannot be read as sound: {brief(str(error)).rstrip('.')}. Convert it to WAV "
            "or FLAC, or leave it out."
        ) from error


def _library(name: str) -> Any:
    try:
        return import_module(name)
    except ImportError as error:
        raise ImportError(
            "Sound is decoded by soundfile and resampled by soxr: pip install 'onnxcustom[audio]'."
        ) from error
