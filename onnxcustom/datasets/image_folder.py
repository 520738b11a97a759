"""Images in a folder for each class."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path
from unicodedata import normalize

import numpy as np

from onnxcustom.messages import few, warn

_SUFFIXES = (
    ".avif", ".bmp", ".gif", ".jfif", ".jp2", ".jpe", ".jpeg", ".jpg", ".pbm", ".pgm", ".png",
    ".pnm", ".ppm", ".tga", ".tif", ".tiff", ".webp",
)  # fmt: skip
_UNREADABLE = (".cr2", ".dcm", ".dng", ".heic", ".heif", ".jxl", ".nef", ".svg")
_OF_THE_SYSTEM = ("$RECYCLE.BIN", "@eaDir", "__MACOSX", "__pycache__")
_SPLITS = {"dev", "eval", "test", "testing", "train", "training", "val", "valid", "validation"}


def load_image_folder(path: str | os.PathLike[str]) -> tuple[list[Path], np.ndarray]:
    """List the images in a folder that has a subfolder for each class. None is opened.

    Hidden files and folders are skipped, and so are files that have no image's suffix.

    Parameters
    ----------
    path : path
        The folder. A class's images may lie at any depth in its subfolder.

    Returns
    -------
    X : list of Path
        The files, sorted, as `Images` takes them.
    y : ndarray of str
        The name of each one's subfolder.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from onnxcustom.datasets import load_image_folder
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     for name in ("cat", "dog"):
    ...         pathlib.Path(folder, name).mkdir()
    ...         _ = pathlib.Path(folder, name, "1.jpg").write_bytes(b"...")
    ...     X, y = load_image_folder(folder)
    >>> [path.name for path in X], y.tolist()
    (['1.jpg', '1.jpg'], ['cat', 'dog'])
    """
    entries = _visible(root := Path(path).expanduser())
    files = {
        entry.name: list(_files(entry, {root.resolve()})) for entry in entries if entry.is_dir()
    }
    images = {name: _having(paths, _SUFFIXES) for name, paths in files.items()}
    classes = [name for name in images if images[name]]
    if not classes:
        raise ValueError(
            f"'{root}' has no subfolder with images. Put those of each class in a folder of its "
            f"name, as in '{root / 'cat' / '1.jpg'}'."
        )
    splits = [name for name in classes if name.lower() in _SPLITS]
    has_folders = any(x.parent != root / name for name in splits for x in images[name])
    if splits == classes or (has_folders and len(splits) > 1):
        raise ValueError(
            f"'{root}' holds the splits {few(splits)}, which are no classes. Pass one of them, "
            f"such as '{root / splits[0]}'."
        )
    left_out = {
        "folders with no image": [name for name in images if not images[name]],
        "images in no class's folder": [x.name for x in _having(entries, _SUFFIXES) if x.is_file()],
        "images of a format that Pillow does not read": [
            str(x.relative_to(root))
            for paths in files.values()
            for x in _having(paths, _UNREADABLE)
        ],
    }
    for what, names in left_out.items():
        if names:
            warn(f"'{root}' has {len(names)} {what}, which are left out: {few(names)}.")
    X = [image for name in classes for image in images[name]]
    if empty := next((image for image in X if not image.stat().st_size), None):
        raise ValueError(f"'{empty}' is empty. Get a whole copy of the file, or delete it.")
    # macOS may store an accent as a character of its own.
    return X, np.array([normalize("NFC", name) for name in classes for _ in images[name]])


def list_images(folder: Path) -> list[Path]:
    """List the images at any depth in a folder, sorted, without the hidden ones."""
    return _having(list(_files(folder, set())), _SUFFIXES)


def _visible(folder: Path) -> list[Path]:
    entries = (entry for entry in folder.iterdir() if not entry.name.startswith("."))
    return sorted((x for x in entries if x.name not in _OF_THE_SYSTEM), key=lambda x: x.name)


def _files(folder: Path, above: set[Path]) -> Iterator[Path]:
    """Yield the files at any depth. Links are followed, unless they lead to a folder `above`."""
    if (real := folder.resolve()) not in above:
        for entry in _visible(folder):
            yield from _files(entry, above | {real}) if entry.is_dir() else [entry]


def _having(paths: list[Path], suffixes: tuple[str, ...]) -> list[Path]:
    return [path for path in paths if path.suffix.lower() in suffixes]
