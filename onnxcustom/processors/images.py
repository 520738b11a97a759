"""Pictures, or the paths of their files, as a column for a model that takes raw pictures."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.pictures import Resizing
from onnxcustom.data.arrays import as_numbers, check_cast
from onnxcustom.data.columns import Deferred, Picks, as_column
from onnxcustom.data.containers import DatasetImage
from onnxcustom.data.frames import column_names, to_array
from onnxcustom.data.rows import Rows, input_key
from onnxcustom.frontend.pictures import resizing_of
from onnxcustom.graph.resampling import UNSMOOTHED
from onnxcustom.graph.types import Type
from onnxcustom.messages import brief
from onnxcustom.processors.base import Processor

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_KEPT = 1 << 28
"""Bytes of decoded pictures."""
_ORIENTATION = 0x0112  # EXIF's tag
_BYTE = np.dtype(np.uint8)
_Span = tuple[int, int, int]
"""The first and the end of the pixels that are kept of a resized side, and its whole length."""


class ImageProcessor(Processor):
    """Takes the part of X for the input of `Images`, if the model has that."""

    @cached_property
    def resizing(self) -> Resizing | None:
        return resizing_of(self.bundle)

    def read(self, X: Any, y: Any = None) -> Mapping[str, Any] | None:
        if self.resizing is None or (name := self.resizing.input) not in X:
            return None
        label = f"X[{name!r}]" if len(X) > 1 else "X"
        return {**X, name: as_column(_read(X[name], self.resizing, self.types[name], label))}


@dataclass(frozen=True, eq=False)
class _Pictures(Deferred):
    """Pictures that are brought to one size as they are read."""

    items: Any = ()


def sizes_of(rows: Rows, bundle: Bundle) -> np.ndarray:
    """Return the height and the width that each row's picture has of its own, upright."""
    resizing = resizing_of(bundle)
    assert resizing is not None
    column = rows.columns[input_key(resizing.input)]
    items = column.items if isinstance(column, _Pictures) else column
    if isinstance(items, list):
        return np.array([_size_of(item) for item in items])
    return np.tile(items.shape[1:3], (len(column), 1))


def _size_of(item: Any) -> tuple[int, ...]:
    """Only the header of a file is read."""
    if isinstance(item, np.ndarray):
        return item.shape[:2]
    with _opened(item) as image:
        is_turned = image.getexif().get(_ORIENTATION) in (5, 6, 7, 8)
        return (image.width, image.height) if is_turned else (image.height, image.width)


@contextmanager
def _opened(item: Any) -> Iterator[Any]:
    """Open one picture with Pillow, and name it in any error."""
    try:
        from PIL import Image
    except ImportError as error:
        raise ImportError(
            "Files, and pictures that differ in size or have other channels than the model, are "
            "read with Pillow: pip install 'onnxcustom[images]'."
        ) from error
    if isinstance(item, np.ndarray):
        item = Image.fromarray(np.asarray(item[..., 0] if item.shape[2] == 1 else item, _BYTE))
    try:
        if isinstance(item, Path):
            with Image.open(item) as opened:
                yield opened
        else:
            yield item.open() if isinstance(item, DatasetImage) else item
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(
            f"'{item}' cannot be read as a picture: {brief(str(error))}. Mend it, or leave it out."
        ) from error


def _read(data: Any, resizing: Resizing, known: Type, name: str) -> Any:
    """Return uint8 rows with the channels last. A stack that the model can take is not copied."""
    if isinstance(data, str | os.PathLike) or _is_of_pillow(data):
        raise ValueError(
            f"{name} must be a list of pictures or paths, not {brief(repr(data), 200)} alone. Pass "
            "[path] for one file, or sorted(Path(folder).glob('*/*.jpg')) for many."
        )
    items, channels = _items(data, name), (known.shape or ())[-1]
    assert isinstance(channels, int)
    if isinstance(items, list):
        items = [_item(item, f"row {row} of {name}") for row, item in enumerate(items)]
        if not items:
            raise ValueError(f"{name} has no rows.")
        if all(isinstance(x, np.ndarray) and x.shape == items[0].shape for x in items):
            items = Deferred(_stacker(items), (len(items), *items[0].shape), _BYTE)
    if not isinstance(items, list) and items.shape[-1] == channels:
        return items

    known_rows: dict[int, np.ndarray | None] = {}

    def load(item: Any, row: int = -1) -> np.ndarray:
        """Keep a picture that is read a second time, as in training, while there is room."""
        if (picture := known_rows.get(row)) is None:
            picture = _prepared(item, resizing, _MODES[channels])
            known_rows[row] = picture if row in known_rows and row * picture.size < _KEPT else None
        return picture

    sides = resizing.ready or resizing.size
    if resizing.mode == "free":
        sides = load(items[0] if isinstance(items, list) else items[:1][0]).shape[:2]

    def read(picks: Picks) -> np.ndarray:
        rows = np.arange(len(items))[picks]
        chosen = [items[row] for row in rows] if isinstance(items, list) else list(items[picks])
        pictures = list(map(load, chosen, rows))
        for row, picture in zip(rows, pictures):
            if picture.shape[:2] != sides:
                raise ValueError(
                    f"row {row} of {name} has the size {picture.shape[:2]}, but row 0 has {sides}. "
                    "The model's image processor neither crops nor pads them to one size. Pass "
                    'resize="pad" or "stretch" to Images, or pictures of one size at a time.'
                )
        return np.array(pictures)

    files = [x for x in items if isinstance(x, Path)] if isinstance(items, list) else []
    shape, edges = (len(items), *sides, channels), getattr(items, "edges", ())
    return _Pictures(read, shape, _BYTE, edges, files, items)


def _stacker(arrays: Sequence[np.ndarray]) -> Any:
    return lambda picks: np.stack([arrays[row] for row in np.arange(len(arrays))[picks]])


def _items(data: Any, name: str) -> Any:
    """Return a list of the rows; or, of an array of numbers, the stack."""
    if isinstance(data, list | tuple):
        return list(data)
    if column_names(data) is not None or not hasattr(data, "__dask_graph__"):
        data = data if isinstance(data, np.ndarray) else to_array(data)
        if data.dtype.kind in "OUT" and data.ndim and data.shape[1:] in ((), (1,)):
            return list(data.ravel())
        if data.dtype.kind in "OUT":
            raise ValueError(f"{name} must have one picture or path in each row, not {data.shape}.")
    return _checked(as_numbers(data, name), name, stacked=True)


def _item(item: Any, where: str) -> Any:
    """Check one picture: a file's path, an image of Pillow's, or an array with channels."""
    if isinstance(item, str | os.PathLike):
        if not (path := Path(item).expanduser()).is_file():
            raise ValueError(f"there is no file '{brief(str(item))}', which is in {where}.")
        return path
    if _is_of_pillow(item) or isinstance(item, DatasetImage):
        return item
    if not (isinstance(item, list) or hasattr(item, "shape")) or np.ndim(item) < 2:
        raise ValueError(f"{where} must be a picture or a path, not {brief(repr(item), 80)}.")
    return _checked(np.asarray(item), where, stacked=False)


def _checked(pixels: Any, name: str, *, stacked: bool) -> Any:
    shape, own = pixels.shape, pixels.shape[stacked:]
    if stacked and len(own) == 2 and own[1] in _MODES:
        raise ValueError(f"{name} has the shape {shape} of one picture. Pass [picture].")
    if not (len(own) == 2 or (len(own) == 3 and own[2] in _MODES)) or 0 in shape:
        advice = f" Move them last, with np.moveaxis(X, {int(stacked)}, -1)."
        raise ValueError(
            f"{name} has the shape {shape}, but a picture is (height, width, channels), with 1, 3 "
            f"or 4 channels.{advice if len(own) == 3 and own[0] in _MODES else ''}"
        )
    if pixels.dtype.kind not in "iu":
        raise ValueError(
            f"{name} is {pixels.dtype}, but the model takes raw pixels, as uint8 from 0 to 255, "
            "and scales them itself. Pass them as they were before scaling, with .astype('uint8')."
        )
    if pixels.dtype != _BYTE:
        check_cast(pixels, _BYTE, name)
    return pixels.reshape(*shape, 1) if len(own) == 2 else pixels


def _is_of_pillow(item: Any) -> bool:
    return hasattr(item, "getbands")


def _prepared(item: Any, resizing: Resizing, mode: str) -> np.ndarray:
    """Load one picture, upright, in this mode and in the shape that the nodes do not resample."""
    with _opened(item) as opened:
        image = _converted(opened, mode)
    if resizing.mode == "free":
        return np.atleast_3d(image)
    return _placed(image, resizing)


def _find_clear_colour(image: Any) -> Any:
    """Find the transparent colour. Pillow scales a PNG's pixels to 8 bits, but not this colour."""
    clear = image.info.get("transparency")
    if clear is None or image.format != "PNG" or not image.tile:
        return clear
    packing = image.tile[0][3]
    if packing == "RGB;16B":
        return tuple(level >> 8 for level in clear)
    top = {"L;2": 3, "L;4": 15}.get(packing)
    return clear * 255 // top if top and clear <= top else clear


def _converted(image: Any, mode: str) -> Any:
    """Convert a picture as a viewer would. ``convert`` clips deep ones, and drops the alpha."""
    from PIL import Image, ImageOps

    file_format, clear = image.format, _find_clear_colour(image)
    image = ImageOps.exif_transpose(image)  # a copy
    if clear is not None:
        image.info["transparency"] = clear
    if image.mode.startswith("I;16") or (image.mode == "I" and file_format in ("PNG", "PPM")):
        deep = np.asarray(image)
        image = Image.fromarray(np.round(deep / 257).astype(_BYTE))
        if clear is not None:  # it names one of the deep levels
            image.putalpha(Image.fromarray((deep != clear).astype(_BYTE) * 255))
    elif image.mode in ("I", "F"):
        low, high = np.min(image), np.max(image)
        if not 0 <= low <= high <= 255 or (image.mode == "F" and 0 < high <= 1):
            raise ValueError(f"its 32-bit values go from {low:g} to {high:g}, not from 0 to 255")
    if image.has_transparency_data and mode != "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return (image.convert("RGB") if image.mode == "LAB" else image).convert(mode)


def _placed(image: Any, resizing: Resizing) -> np.ndarray:
    """Resize a picture as the model's nodes would, and lay it where they take it from unchanged."""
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
    if resizing.mode == "pad":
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


def load_upright(data: Any, limit: int) -> tuple[list[np.ndarray], int]:
    """Load the first pictures as a model sees them, but in their own sizes. Count them all."""
    from PIL import Image

    if isinstance(data, str | os.PathLike) or _is_of_pillow(data):
        raise ValueError("X must be a list of pictures or paths. Pass [picture] for one.")
    items, pictures = _items(data, "X"), []
    for row in range(min(len(items), limit)):
        item = _item(items[row], f"row {row} of X")
        if isinstance(item, np.ndarray):
            item = Image.fromarray(np.asarray(item[..., 0] if item.shape[2] == 1 else item, _BYTE))
        if isinstance(item, Path):
            with item.open("rb") as file, Image.open(file) as opened:
                image = _converted(opened, "RGB")
        else:
            image = _converted(item.open() if isinstance(item, DatasetImage) else item, "RGB")
        pictures.append(np.asarray(image))
    return pictures, len(items)
