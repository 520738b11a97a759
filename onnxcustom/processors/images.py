"""Pictures, or the paths of their files, as a column for a model that takes raw pictures."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from onnxcustom.bundle.pictures import Resizing
from onnxcustom.data.arrays import as_numbers, check_cast
from onnxcustom.data.columns import Deferred, Picks, as_column
from onnxcustom.data.containers import DatasetImage
from onnxcustom.data.frames import column_names, to_array
from onnxcustom.data.rows import Rows, input_key
from onnxcustom.frontend.pictures import resizing_of
from onnxcustom.graph.types import Type
from onnxcustom.messages import brief
from onnxcustom.processors.base import Processor
from onnxcustom.processors.lines import Lines
from onnxcustom.processors.picture_files import load_picture, read_header
from onnxcustom.processors.placing import place

_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
_KEPT = 1 << 28
"""Bytes of decoded pictures."""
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


@dataclass(frozen=True, eq=False)
class _Pictures(Deferred):
    """Pictures that are brought to one size as they are read."""

    items: Any = ()


def sizes_of(rows: Rows, resizing: Resizing) -> np.ndarray:
    """Return the height and the width that each row's picture has of its own, upright."""
    column = rows.columns[input_key(resizing.input)]
    items = column.items if isinstance(column, _Pictures) else column
    if isinstance(items, list):
        return np.array([read_header(item).size for item in items])
    return np.tile(items.shape[1:3], (len(column), 1))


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
    if not isinstance(items, list) and items.shape[-1] == channels and resizing.mode != "line":
        return items

    known_rows: dict[int, np.ndarray | None] = {}

    def load(item: Any, row: int = -1) -> np.ndarray:
        """Keep a picture that is read a second time, as in training, while there is room."""
        if (picture := known_rows.get(row)) is None:
            picture = _prepared(item, resizing, _MODES[channels])
            known_rows[row] = picture if row in known_rows and row * picture.size < _KEPT else None
        return picture

    files = [x for x in items if isinstance(x, Path)] if isinstance(items, list) else []
    if resizing.mode == "line":
        return _as_lines(items, load, resizing, files)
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

    shape, edges = (len(items), *sides, channels), getattr(items, "edges", ())
    return _Pictures(read, shape, _BYTE, edges, files, items)


def _as_lines(items: Any, load: Any, resizing: Resizing, files: Sequence[Path]) -> Lines:
    is_list = isinstance(items, list)
    sizes = [read_header(x).size for x in items] if is_list else [items.shape[1:3]] * len(items)
    widths = np.array([resizing.size_of(*size)[1] for size in sizes])
    return Lines(
        np.empty(0, _BYTE),
        0 * widths,
        widths,
        resizing.fill,
        None if resizing.is_open_line else resizing.size[1],
        load=lambda row: load(items[row] if is_list else np.asarray(items[row : row + 1])[0], row),
        files=files,
        height=resizing.size[0],
    )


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
    image = load_picture(item, mode)
    if resizing.mode == "free":
        return np.atleast_3d(image)
    return place(image, resizing)


def load_upright(data: Any, limit: int) -> tuple[list[np.ndarray], int]:
    """Load the first pictures as a model sees them, but in their own sizes. Count them all."""
    if isinstance(data, str | os.PathLike) or _is_of_pillow(data):
        raise ValueError("X must be a list of pictures or paths. Pass [picture] for one.")
    items = _items(data, "X")
    first = (_item(items[row], f"row {row} of X") for row in range(min(len(items), limit)))
    return [np.asarray(load_picture(item, "RGB")) for item in first], len(items)
