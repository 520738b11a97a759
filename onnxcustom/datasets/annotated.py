"""What the readers of annotated pictures share: finding and reading their files."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from typing import Any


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
