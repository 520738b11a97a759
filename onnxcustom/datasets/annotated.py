"""What the readers of annotated pictures share: finding and reading their files."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from onnxcustom.messages import brief

_ORIENTATION = 0x0112  # EXIF's tag


class Header(NamedTuple):
    """A picture's height and width once it is upright, and its EXIF orientation, from 1 to 8."""

    size: tuple[int, int]
    orientation: int


def read_header(path: Path) -> Header:
    """Read the size and the orientation of a picture. A JPEG file is not decoded."""
    try:
        from PIL import Image, ImageOps
    except ImportError as error:
        raise ImportError("Pillow reads the pictures: pip install 'onnxcustom[images]'.") from error
    try:
        # Given a path, Pillow maps a plain TIFF into memory, and then overlooks its orientation.
        with path.open("rb") as file, Image.open(file) as image:
            orientation = image.getexif().get(_ORIENTATION)
            orientation = int(orientation) if orientation in range(1, 9) else 1
            if orientation < 5:
                return Header((image.height, image.width), orientation)
            if image.format in ("JPEG", "MPO"):
                return Header((image.width, image.height), orientation)
            upright = ImageOps.exif_transpose(image)  # Pillow turns some formats as it opens them
            return Header((upright.height, upright.width), orientation)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(
            f"'{path}' cannot be read as a picture: {brief(str(error))}. Mend it, or leave it out."
        ) from error


def read_text(path: Path) -> str:
    """Read a file in UTF-8, with or without a byte-order mark."""
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8. Save the file as that.") from None


def read_json(path: Path) -> Any:
    """Read a JSON file, and name it if it is damaged."""
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON in UTF-8: {error}. Export it again.") from None


def read_categories(categories: Any, path: Path) -> dict[int, str]:
    """Return the name of each of COCO's categories, in the order of their ids."""
    try:
        pairs = sorted({(int(entry["id"]), str(entry["name"])) for entry in categories})
    except (KeyError, TypeError, ValueError):
        raise ValueError(
            f"{path} has no list of 'categories', each with a number as 'id' and a 'name'. Add it."
        ) from None
    if len(names := dict(pairs)) < len(pairs):
        twice = next(number for number, name in pairs if names[number] != name)
        raise ValueError(f"{path} has two categories with the id {twice}. Give each its own.")
    return names


def places(written: str, folders: Sequence[Path], shortest: int = 1) -> Iterator[Path]:
    """Yield where a path that was written on another machine may lead, the likeliest first.

    That is the whole path in each folder, and then ever shorter ends of it, down to `shortest`
    parts.
    """
    parts = PurePosixPath(written.replace("\\", "/")).parts
    for start in range(max(len(parts) - shortest, 0) + 1):
        for folder in folders:
            yield folder.joinpath(*parts[start:])
