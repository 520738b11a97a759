"""Pictures, or the paths of their files, as a column for a model that takes raw pictures."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from onnxcustom.bundle.pictures import Resizing
from onnxcustom.data.arrays import as_numbers, check_cast
from onnxcustom.data.columns import Deferred, Picks, as_column
from onnxcustom.data.containers import DatasetImage
from onnxcustom.data.frames import column_names, to_array
from onnxcustom.frontend.pictures import resizing_of
from onnxcustom.graph.types import Type
from onnxcustom.messages import brief
from onnxcustom.processors.base import Processor

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_BYTE = np.dtype(np.uint8)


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

    def read(picks: Picks) -> np.ndarray:
        if isinstance(items, list):
            chosen = [items[row] for row in np.arange(len(items))[picks]]
        else:
            chosen = list(items[picks])
        return np.array([_prepared(item, resizing, _MODES[channels]) for item in chosen])

    files = [x for x in items if isinstance(x, Path)] if isinstance(items, list) else []
    shape = len(items), *resizing.size, channels
    return Deferred(read, shape, _BYTE, getattr(items, "edges", ()), files)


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
    """Load one picture, upright, in this mode and at the model's size."""
    try:
        from PIL import Image, ImageOps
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
                image = _converted(ImageOps.exif_transpose(opened), mode, opened.format)
        else:
            image = item.open() if isinstance(item, DatasetImage) else item
            image = _converted(ImageOps.exif_transpose(image), mode, image.format)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(
            f"'{item}' cannot be read as a picture: {brief(str(error))}. Mend it, or leave it out."
        ) from error
    # Each band alone, since Pillow would weigh the colours of RGBA by their alpha.
    parts = image.split() if mode == "RGBA" else [image]
    return np.dstack([_resized(part, resizing) for part in parts])


def _converted(image: Any, mode: str, file_format: str | None) -> Any:
    """Convert a picture as a viewer would. ``convert`` clips deep ones, and drops the alpha."""
    from PIL import Image

    if image.mode.startswith("I;16") or (image.mode == "I" and file_format in ("PNG", "PPM")):
        image = Image.fromarray(np.round(np.asarray(image) / 257).astype(_BYTE))
    elif image.mode in ("I", "F"):
        low, high = np.min(image), np.max(image)
        if not 0 <= low <= high <= 255 or (image.mode == "F" and 0 < high <= 1):
            raise ValueError(f"its 32-bit values go from {low:g} to {high:g}, not from 0 to 255")
    if image.has_transparency_data and mode != "RGBA":
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return (image.convert("RGB") if image.mode == "LAB" else image).convert(mode)


def _resized(image: Any, resizing: Resizing) -> Any:
    """Resize a picture as the model's own nodes would. They leave the result as it is."""
    from PIL import Image

    (height, width), (tall, wide) = resizing.size, resizing.canvas
    if image.size == (width, height):
        return image
    if resizing.keep_aspect:
        tall, wide = (
            max(tall, image.height * wide // image.width),
            max(wide, image.width * tall // image.height),
        )
    left, top = (wide - width) // 2, (tall - height) // 2
    x0, x1 = (edge * image.width / wide for edge in (left, left + width))
    y0, y1 = (edge * image.height / tall for edge in (top, top + height))
    kind = Image.Resampling[resizing.filter.upper()]
    # One side at a time: Pillow rounds in between, and its own order depends on its version.
    image = image.resize((width, image.height), kind, (x0, 0, x1, image.height))
    return image.resize((width, height), kind, (0, y0, width, y1))
