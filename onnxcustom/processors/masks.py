"""A segmenter's y: a mask of class numbers for each picture, read when it is needed."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from onnxcustom.data.containers import DatasetImage
from onnxcustom.data.frames import column_names, to_array
from onnxcustom.messages import brief
from onnxcustom.processors.picture_files import open_picture

WHITE = 255
MOST_LEVELS = 200
"""A mask with more different values holds shades, and not classes."""
_FEW_LEVELS = 8
Colours = dict[int, tuple[int, ...]]


@dataclass
class Survey:
    """What some masks hold."""

    places: dict[int, str] = field(default_factory=dict)
    """Each value, and the first mask that has it."""
    sizes: Counter[tuple[int, ...]] = field(default_factory=Counter)
    dtype: np.dtype[Any] = field(default_factory=lambda: np.dtype(bool))
    has_white_beside_class: bool = False
    """Whether one mask has both 255 and another value above 0."""
    shaded: str = ""
    """The first mask that seems to hold shades of grey."""

    @classmethod
    def of_all(cls, surveys: Iterable[Survey]) -> Survey:
        whole = cls()
        for part in surveys:
            whole.places = part.places | whole.places
            whole.sizes.update(part.sizes)
            whole.dtype = np.promote_types(whole.dtype, part.dtype)
            whole.has_white_beside_class |= part.has_white_beside_class
            whole.shaded = whole.shaded or part.shaded
        return whole


class Masks:
    """Arrays, paths or Pillow's images. Only their `survey` is kept in memory."""

    def __init__(self, y: Any) -> None:
        if isinstance(y, str | os.PathLike) or hasattr(y, "getbands"):
            raise ValueError("y must be a list of masks or paths. Pass [mask] for one.")
        if column_names(y) is not None or len(getattr(y, "shape", ())) == 1:
            y = list(to_array(y, object).ravel())
        if not (isinstance(y, list | tuple) or len(getattr(y, "shape", ())) > 2):
            given = f"of shape {y.shape}" if hasattr(y, "shape") else brief(repr(y), 80)
            raise ValueError(
                f"y must have a mask for each picture, as an array or a path, but is {given}."
            )
        if not len(y):
            raise ValueError("y has no masks.")
        self._items = y

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, row: int) -> np.ndarray:
        return self._read(row)[0]

    def name(self, row: int) -> str:
        item = self._items[row]
        return f"'{item}'" if isinstance(item, str | os.PathLike) else f"row {row} of y"

    @property
    def files(self) -> list[Path]:
        items = self._items if isinstance(self._items, list | tuple) else ()
        return [Path(x).expanduser() for x in items if isinstance(x, str | os.PathLike)]

    @property
    def survey(self) -> Survey:
        return self._surveyed[0]

    @cached_property
    def _surveyed(self) -> tuple[Survey, list[tuple[int, ...]]]:
        """Read each mask once, which checks it."""
        indices: dict[tuple[int, ...], tuple[set[int], str]] = {}
        sizes = []

        def look(row: int) -> Survey:
            (mask, palette), name = self._read(row), self.name(row)
            sizes.append(mask.shape)
            values, counts = _count_values(mask)
            for colour in {palette[value] for value in values if value in palette}:
                own = {index for index in palette if palette[index] == colour}
                known, other = indices.setdefault(colour, (own, name))
                if known.isdisjoint(own):
                    raise ValueError(
                        f"the palettes of {other} and {name} give the colour {colour} different "
                        "indices, so those are no class numbers. Save the masks with one palette."
                    )
            beside = WHITE in values and any(value not in (0, WHITE) for value in values)
            shaded = name if _is_shaded(mask, counts) else ""
            places = dict.fromkeys(values, name)
            return Survey(places, Counter([mask.shape]), mask.dtype, beside, shaded)

        return Survey.of_all(map(look, range(len(self)))), sizes

    def check_size(self, row: int, picture: Any) -> None:
        """Raise unless a mask has the height and the width of its picture."""
        own, size = self._surveyed[1][row], tuple(map(int, picture))
        if own != size:
            advice = "Resize the mask, with the nearest filter."
            if own == size[::-1]:
                advice = "Pictures are turned upright by their EXIF tag; turn the mask too."
            raise ValueError(
                f"the mask {self.name(row)} has the height and width {own}, but its picture has "
                f"{size}. {advice}"
            )

    def _read(self, row: int) -> tuple[np.ndarray, Colours]:
        item, name, palette = self._items[row], self.name(row), Colours()
        if isinstance(item, str | os.PathLike):
            item = Path(item).expanduser()
        if isinstance(item, Path | DatasetImage) or hasattr(item, "getbands"):
            item, palette = _decode(item, name)
        return _as_mask(np.asarray(item), name), palette


def _decode(item: Any, name: str) -> tuple[np.ndarray, Colours]:
    """Decode a file upright, into the numbers that it stores and any palette."""
    with open_picture(item) as image:
        from PIL import ImageOps

        is_lossy, upright = image.format in ("JPEG", "MPO"), ImageOps.exif_transpose(image)
    if is_lossy:
        raise ValueError(
            f"the mask {name} is a JPEG file, whose compression changes the values. Pass arrays of "
            "classes, such as np.asarray(Image.open(path).convert('L')) > 127, or PNG files."
        )
    pixels = np.asarray(upright)
    if upright.mode in ("LA", "PA", "RGBA"):
        if (pixels[..., -1] != WHITE).any():
            raise ValueError(
                f"the mask {name} has transparent pixels, whose class is not clear. Save it with "
                "one channel, of class numbers."
            )
        pixels = pixels[..., :-1]
    levels = (upright.getpalette() or []) if upright.mode == "P" else []
    return pixels, dict(enumerate(zip(levels[::3], levels[1::3], levels[2::3])))


def _as_mask(array: np.ndarray, name: str) -> np.ndarray:
    if array.ndim == 3 and array.shape[0] == 1 and array.shape[2] != 1:
        array = array[0]
    elif array.ndim == 3 and array.shape[2] in (1, 3):
        if (array != array[..., :1]).any():
            raise ValueError(
                f"the mask {name} has colours. Turn each colour into the number of its class, or "
                "save the masks as palette PNGs."
            )
        array = array[..., 0]
    if array.ndim != 2 or not array.size or array.dtype.kind not in "biuf":
        raise ValueError(
            f"the mask {name} must be a path, or class numbers of shape (height, width), but is "
            f"{array.dtype} of shape {array.shape}."
        )
    if array.dtype.kind == "f" and not (np.isfinite(array) & (array == array.round())).all():
        raise ValueError(f"the mask {name} has values that are no whole numbers, so no classes.")
    return array.astype(array.dtype.newbyteorder("="), copy=False)


def _count_values(mask: np.ndarray) -> tuple[list[int], np.ndarray]:
    if mask.dtype.kind in "bu" and mask.itemsize <= 2:  # much quicker than sorting
        counts = np.bincount(mask.ravel())
        return np.flatnonzero(counts).tolist(), counts[counts > 0]
    values, counts = np.unique(mask, return_counts=True)
    return list(map(int, values)), counts


def _is_shaded(mask: np.ndarray, counts: np.ndarray) -> bool:
    """Tell a mask with smoothed edges: two values fill it, and most others have no area."""
    if len(counts) > MOST_LEVELS:
        return True
    if len(counts) <= _FEW_LEVELS or counts[0] + counts[-1] < mask.size / 2:
        return False
    corner = mask[1:, 1:]
    is_solid = (corner == mask[:-1, 1:]) & (corner == mask[1:, :-1]) & (corner == mask[:-1, :-1])
    return len(np.unique(corner[is_solid])) < len(counts) / 2
