"""One picture as a viewer shows it, from a file, an array or an image of Pillow's."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from onnxcustom.data.containers import DatasetImage
from onnxcustom.messages import brief

_ORIENTATION = 0x0112  # EXIF's tag
_BYTE = np.dtype(np.uint8)


class Header(NamedTuple):
    """A picture's height and width once it is upright, and its EXIF orientation, from 1 to 8."""

    size: tuple[int, int]
    orientation: int


def read_header(item: Any) -> Header:
    """Read the size and the orientation of a picture. A JPEG file is not decoded."""
    if isinstance(item, np.ndarray):
        return Header(item.shape[:2], 1)
    with open_picture(item) as image:
        from PIL import ImageOps

        orientation = image.getexif().get(_ORIENTATION)
        orientation = int(orientation) if orientation in range(1, 9) else 1
        if orientation < 5:
            return Header((image.height, image.width), orientation)
        if image.format in ("JPEG", "MPO"):
            return Header((image.width, image.height), orientation)
        upright = ImageOps.exif_transpose(image)  # Pillow turns some formats as it opens them
        return Header((upright.height, upright.width), orientation)


def load_picture(item: Any, mode: str) -> Any:
    """Decode a picture into an upright image of Pillow's, in this mode."""
    with open_picture(item) as opened:
        return _converted(opened, mode)


@contextmanager
def open_picture(item: Any) -> Iterator[Any]:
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
            # Given a path, Pillow maps a plain TIFF into memory, and overlooks its orientation.
            with item.open("rb") as file, Image.open(file) as opened:
                yield opened
        else:
            yield item.open() if isinstance(item, DatasetImage) else item
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(
            f"'{item}' cannot be read as a picture: {brief(str(error))}. Mend it, or leave it out."
        ) from error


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
