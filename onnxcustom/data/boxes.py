"""The boxes of each picture, which are a detector's y."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from onnxcustom.data.containers import python_rows, unwrapped
from onnxcustom.data.frames import column_names, is_missing
from onnxcustom.messages import brief, few

MOST_CLASSES = 100_000
"""A larger number cannot be meant as the place of a class among them all."""
_ROW = '{"boxes": [[x1, y1, x2, y2], ...], "labels": [...]}'
_IN_PIXELS = "Give x1, y1, x2, y2 in the picture's own pixels, upright by EXIF."
_MAX_SHARE = 1.1  # shares may poke out too
_MAX_GAP, _MAX_OVERHANG = 0.25, 1.0
"""How far outside its picture a box may start, and how far it may reach, as shares of the side."""


class Boxes(NamedTuple):
    """The objects in one picture."""

    boxes: np.ndarray
    """(n, 4) float64: x1, y1, x2, y2 in the picture's own pixels."""
    labels: np.ndarray
    """(n,) strings or int64."""
    crowd: np.ndarray
    """(n,) bool: whether the box holds many objects, which have no boxes of their own."""
    classes: tuple[Any, ...] | None = None
    """All the classes of the data set, in its own order."""


def read_boxes(y: Any) -> list[Boxes]:
    """Check y, which has a dict for each picture.

    All rows get one kind of label, also the empty ones, and share one tuple of classes.
    """
    given = _list_rows(y)
    rows = [_read_row(row, f"row {number} of y") for number, row in enumerate(given)]
    kinds = {row.labels.dtype.kind: n for n, row in enumerate(rows) if len(row.labels)}
    if len(kinds) > 1:
        raise ValueError(
            f"row {kinds['U']} of y has names as labels, but row {kinds['i']} has numbers. Use "
            "names in all rows, or numbers in all."
        )
    classes = _shared_classes(rows)
    is_named = "U" in kinds or bool(classes and isinstance(classes[0], str))
    none = np.empty(0, str if is_named else np.int64)
    return [Boxes(r.boxes, r.labels if len(r.labels) else none, r.crowd, classes) for r in rows]


def clipped(rows: Sequence[Boxes], sizes: Any) -> list[Boxes]:
    """Clip each row's boxes to its picture. `sizes` has a height and a width for each."""
    if len(rows) != len(sizes):
        raise ValueError(
            f"X has {len(sizes)} pictures, but y has {len(rows)} rows. Give a row for each "
            "picture, and None for one with no boxes."
        )
    return [
        clip_row(row, size, f"box {{}} in row {number} of y".format, _IN_PIXELS)
        for number, (row, size) in enumerate(zip(rows, sizes))
    ]


def clip_row(row: Boxes, size: Any, describe: Callable[[int], str], mend: str) -> Boxes:
    """Clip boxes to a picture of this height and width, and drop those left with no area.

    Raise if they are plainly in other units. `describe` says where a box came from.
    """
    height, width = map(int, size)
    sides, boxes = np.array([width, height] * 2), row.boxes
    shares, real = boxes / sides, _has_area(boxes)
    starts_outside = (shares[:, :2] > 1 + _MAX_GAP) | (shares[:, 2:] < -_MAX_GAP)
    reaches_far = (shares[:, :2] < -_MAX_OVERHANG) | (shares[:, 2:] > 1 + _MAX_OVERHANG)
    picture = f"picture, which is {width} wide and {height} high"
    if (far := real & (starts_outside | reaches_far).any(axis=1)).any():
        raise ValueError(f"{describe(int(far.argmax()))} lies far outside its {picture}. {mend}")
    if real.any() and max(height, width) > 2 and np.abs(boxes[real]).max() <= _MAX_SHARE:
        raise ValueError(
            f"{describe(int(real.argmax()))} lies within the first pixel of its {picture}, and no "
            f"box there is larger, so they are in other units. {mend}"
        )
    boxes = boxes.clip(0, sides)
    kept = _has_area(boxes)
    return Boxes(boxes[kept], row.labels[kept], row.crowd[kept], row.classes)


def _has_area(boxes: np.ndarray) -> np.ndarray:
    return np.all(boxes[:, 2:] > boxes[:, :2], axis=1)


def _list_rows(y: Any) -> list[Any]:
    y = y if isinstance(y, list | tuple) else unwrapped(y)
    if isinstance(y, list | tuple):
        return list(y)
    if (names := column_names(y)) and "boxes" in names:
        return [dict(zip(names, row)) for row in zip(*(python_rows(y[name]) for name in names))]
    if isinstance(y, Mapping | str) or not hasattr(y, "__len__"):
        raise ValueError(
            f"y must be a list with a dict for each picture, as in [{_ROW}], not "
            f"{brief(repr(y), 80)}."
        )
    return python_rows(y)


def _is_absent(value: Any) -> bool:
    return not hasattr(value, "__len__") and is_missing(value)


def _read_row(row: Any, where: str) -> Boxes:
    row = row._asdict() if isinstance(row, Boxes) else row
    if _is_absent(row) or (isinstance(row, list | tuple | Mapping) and not row):
        row = {"boxes": None}
    if not isinstance(row, Mapping) or "boxes" not in row:
        found = f"has the keys {few(row)}" if isinstance(row, Mapping) else f"is {row!r}"
        raise ValueError(f"{where} {brief(found, 200)}. Give {_ROW}, or None for no boxes.")
    parts = {key: value for key, value in row.items() if not _is_absent(value)}
    boxes = _read_corners(parts.get("boxes", []), where)
    labels = _python(parts.get("labels", []))
    crowd = _python(parts.get("crowd", parts.get("iscrowd", [False] * len(boxes))))
    for key, values in (("labels", labels), ("crowd", crowd)):
        if not isinstance(values, list) or len(values) != len(boxes):
            found = (
                str(len(values)) if isinstance(values, list) else f"only {brief(repr(values), 60)}"
            )
            raise ValueError(
                f"{where} has {len(boxes)} boxes, but {found} under '{key}'. Give a list with one "
                "for each box."
            )
    if any(flag not in (0, 1) for flag in crowd):
        raise ValueError(f"{where} has {few(crowd)} under 'crowd'. Give True or False for each.")
    return Boxes(boxes, _read_labels(labels, where), np.array(crowd, bool), parts.get("classes"))


def _python(value: Any) -> Any:
    """Convert arrays and tensors, at any depth, to lists and Python's own numbers."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(map(_python, value)) if isinstance(value, list | tuple | range) else value


def _read_corners(given: Any, where: str) -> np.ndarray:
    try:
        boxes = np.array(_python(given), np.float64)
    except (TypeError, ValueError):
        boxes = np.zeros(())
    if boxes.shape[:1] == (0,):
        return np.empty((0, 4))
    if boxes.shape[1:] != (4,):
        raise ValueError(
            f"{where} has the boxes {brief(repr(_python(given)), 120)}. Give four numbers for each "
            "box, as in [[x1, y1, x2, y2]]."
        )
    if (bad := ~np.isfinite(boxes).all(axis=1)).any():
        raise ValueError(
            f"{where} has the box {boxes[bad][0].tolist()}, with NaN or infinity. Mend it, or "
            "leave it out."
        )
    if (bad := (boxes[:, 2:] < boxes[:, :2]).any(axis=1)).any():
        raise ValueError(
            f"{where} has the box {boxes[bad][0].tolist()}, in which x2 < x1 or y2 < y1. If boxes "
            "are x, y, width, height, convert them all to x, y, x + width, y + height."
        )
    return boxes


def _read_labels(labels: list[Any], where: str) -> np.ndarray:
    numbers = [label for label in labels if not isinstance(label, str)]
    for label in numbers:
        if not isinstance(label, Real) or not float(label).is_integer():
            raise ValueError(
                f"{where} has the label {brief(repr(label), 60)}. Give a name or a whole number."
            )
    if 0 < len(numbers) < len(labels):
        raise ValueError(f"{where} mixes names with numbers: {few(labels)}. Use only one kind.")
    return np.array(labels, np.int64 if numbers else str)


def _shared_classes(rows: Sequence[Boxes]) -> tuple[Any, ...] | None:
    """Return the classes that the rows state, which must agree, and hold every label."""
    stated = {id(r.classes): n for n, r in enumerate(rows) if r.classes is not None}
    found: dict[tuple[Any, ...], int] = {}
    for number in stated.values():
        where, names = f"'classes' in row {number} of y", _python(rows[number].classes)
        if not isinstance(names, list) or len(set(_read_labels(names, where))) < len(names):
            raise ValueError(f"{where} is {brief(repr(names), 200)}. List each class once.")
        found.setdefault(tuple(names), number)
    if not found:
        return None
    (classes, first), *others = found.items()
    if others:
        raise ValueError(
            f"row {first} of y has the classes {few(classes)}, but row {others[0][1]} has "
            f"{few(others[0][0])}. Give all rows the same 'classes', or leave that key out."
        )
    known = set(classes)
    for number, row in enumerate(rows):
        if unknown := sorted(set(row.labels.tolist()) - known):
            raise ValueError(
                f"row {number} of y has the labels {few(unknown)}, which are not among its classes "
                f"{few(classes)}. Give labels as 'classes' spells them, or add them there."
            )
    return classes
