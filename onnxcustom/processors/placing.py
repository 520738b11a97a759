"""Resizing a picture with Pillow, to the pixels that the nodes of `Images` would give."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxcustom.bundle.pictures import Resizing
from onnxcustom.graph.resampling import UNSMOOTHED

_BYTE = np.dtype(np.uint8)
_Span = tuple[int, int, int]
"""The first and the end of the pixels that are kept of a resized side, and its whole length."""


def place(image: Any, resizing: Resizing) -> np.ndarray:
    """Resize a picture as the model's nodes would, and lay it where they take it from unchanged."""
    if resizing.mode == "line":
        resizing = replace(resizing, size=resizing.size_of(image.height, image.width), ready=None)
    sides = resizing.ready or resizing.size
    if (image.height, image.width) == sides:
        return np.atleast_3d(image)
    spans, target = [], []
    layouts = resizing.lay_out(image.height, image.width), resizing.lay_out(*sides)
    for (length, offset), (_, margin), size in zip(*layouts, resizing.size):
        first, end = max(-offset, 0), min(length, size - offset)
        spans.append((first, end, length))
        target.append(slice(first + offset - margin, end + offset - margin))
    if resizing.filter in UNSMOOTHED:
        pixels = np.atleast_3d(image)
        for axis in (1, 0):
            pixels = _sampled(pixels, axis, spans[axis], resizing.filter)
    else:  # each band alone, since Pillow would weigh the colours of RGBA by their alpha
        parts = image.split() if image.mode == "RGBA" else [image]
        pixels = np.dstack([_smoothed(part, spans, resizing.filter) for part in parts])
    canvas = np.zeros((*sides, pixels.shape[2]), _BYTE)
    if resizing.mode in ("pad", "line"):
        canvas[:] = resizing.fill
    canvas[tuple(target)] = pixels
    return canvas


def _smoothed(image: Any, spans: Sequence[_Span], kind: str) -> Any:
    from PIL import Image

    (top, bottom, tall), (left, right, wide) = spans
    x0, x1 = (edge * image.width / wide for edge in (left, right))
    y0, y1 = (edge * image.height / tall for edge in (top, bottom))
    method, width = Image.Resampling[kind.upper()], right - left
    # One side at a time: Pillow rounds in between, and its own order depends on its version.
    image = image.resize((width, image.height), method, (x0, 0, x1, image.height))
    return image.resize((width, bottom - top), method, (0, y0, width, y1))


def _sampled(pixels: np.ndarray, axis: int, span: _Span, kind: str) -> np.ndarray:
    """Resample an axis by a filter that Pillow lacks, with the float32 positions of the nodes."""
    first, end, length = span
    step = np.float32(pixels.shape[axis]) / np.float32(length)
    new = (np.arange(first, end, dtype=np.float32) + 0.5) * step
    if kind == "nearest":
        return pixels.take(new.astype(int), axis, mode="clip")
    before = np.floor(new - 0.5)
    share = (new - 0.5 - before).reshape(-1, *[1] * (2 - axis))
    a, b = (pixels.take(before.astype(int) + i, axis, mode="clip") for i in (0, 1))
    return np.asarray(a * (1 - share) + b * share + 0.5, _BYTE)
