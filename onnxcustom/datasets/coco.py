"""Pictures and their boxes in COCO's format: one JSON file for a whole split."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from onnxcustom.data.boxes import Boxes, clip_row
from onnxcustom.datasets.annotated import places, read_categories, read_json
from onnxcustom.messages import brief, few, warn
from onnxcustom.processors.picture_files import Header, read_header

_FORM = "Give 'bbox' as x, y, width, height in the picture's own pixels."
_SLACK = 1.05
"""Up to this share of a side, a box only pokes out."""
_MIRRORED_X, _MIRRORED_Y, _TRANSPOSED = (2, 3, 7, 8), (3, 4, 6, 7), (5, 6, 7, 8)
"""What each EXIF orientation does to the stored picture, in this order."""


def load_coco(
    json_file: str | os.PathLike[str], images: str | os.PathLike[str] | None = None
) -> tuple[list[Path], list[dict[str, Any]]]:
    """Read pictures and their boxes in COCO's format. It needs the extra ``images``.

    A polygon with no ``bbox``, or a box with CVAT's ``rotation``, becomes the box round it. Boxes
    are clipped to their picture, and dropped if no area is left. If the stated widths and heights
    are those before EXIF's rotation, the boxes are turned with the pictures.

    Parameters
    ----------
    json_file : path
        The annotations, or a folder that has only one such file.
    images : path, optional
        The folder of the pictures. By default they are looked for beside the file, and in the
        folders that COCO, CVAT and Label Studio use.

    Returns
    -------
    X : list of Path
        The pictures in the file's order, with those that have no annotation.
    y : list of dict
        For each one, ``"boxes"`` as x1, y1, x2, y2 in pixels of the upright picture, their names
        as ``"labels"``, ``iscrowd`` as ``"crowd"``, and all the names, in the order of their ids,
        as ``"classes"``.

    Raises
    ------
    ValueError
        For an annotation that is no box, or is plainly in other units. It gives the file and the
        annotation's id.

    Examples
    --------
    >>> import json, pathlib, tempfile
    >>> from PIL import Image
    >>> from onnxcustom.datasets import load_coco
    >>> coco = {
    ...     "images": [{"id": 1, "file_name": "1.jpg", "width": 200, "height": 100}],
    ...     "categories": [{"id": 18, "name": "dog"}],
    ...     "annotations": [{"id": 1, "image_id": 1, "category_id": 18, "bbox": [75, 25, 50, 50]}],
    ... }
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     root = pathlib.Path(folder)
    ...     Image.new("RGB", (200, 100)).save(root / "1.jpg")
    ...     _ = (root / "train.json").write_text(json.dumps(coco))
    ...     X, y = load_coco(root / "train.json")
    >>> y[0]["boxes"].tolist(), y[0]["labels"].tolist()
    ([[75.0, 25.0, 125.0, 75.0]], ['dog'])
    """
    source = _find_file(Path(json_file).expanduser().absolute())
    coco = read_json(source)
    entries = _records(coco, "images", ("id", "file_name"), source)
    if not entries:
        raise ValueError(f"{source} lists no 'images'. Pass a file in COCO's format that has some.")
    annotations = _records(coco, "annotations", ("image_id", "category_id"), source)
    names = _read_names(coco.get("categories"), annotations, source)
    groups = _group(annotations, entries, source)
    folders = _usual_folders(source) if images is None else [Path(images).expanduser().absolute()]
    X = _find_pictures([str(entry["file_name"]) for entry in entries], folders, source)
    headers = list(map(read_header, X))
    classes, y = tuple(dict.fromkeys(names.values())), []
    turns = _find_turns(entries, headers, source)
    sizes = [h.size[::-1] if turn in _TRANSPOSED else h.size for h, turn in zip(headers, turns)]
    _check_not_corners(groups, sizes, source)
    for group, size, turn in zip(groups, sizes, turns):
        y.append(_read_row(group, names, size, turn, source)._replace(classes=classes)._asdict())
    return X, y


def _find_file(path: Path) -> Path:
    if not path.is_dir():
        return path
    found = sorted([*path.glob("[!.]*.json"), *path.glob("annotations/[!.]*.json")])
    if len(found) != 1:
        has = few(str(x.relative_to(path)) for x in found) if found else "no JSON file"
        raise ValueError(f"'{path}' has {has}. Pass the file with the annotations of one split.")
    return found[0]


def _records(coco: Any, key: str, needed: Sequence[str], source: Path) -> list[dict[str, Any]]:
    records = (coco.get(key) or []) if isinstance(coco, dict) else None
    if not isinstance(records, list):
        raise ValueError(f"{source} has no list of '{key}'. Export it in COCO's format.")
    for record in records:
        if not isinstance(record, dict) or any(record.get(name) is None for name in needed):
            raise ValueError(
                f"{source} has {brief(repr(record), 200)} among its '{key}'. Give each of them "
                f"{few(needed)}."
            )
    return records


def _read_names(categories: Any, annotations: Sequence[Any], source: Path) -> dict[str, str]:
    """Name each category's id, less the unused parent of them all that Roboflow adds as 0."""
    names = {str(number): name for number, name in read_categories(categories, source).items()}
    parents = {entry.get("supercategory") for entry in categories if int(entry["id"])}
    if parents == {names.get("0", "")} and all(str(a["category_id"]) != "0" for a in annotations):
        names.pop("0", None)
    return names


def _group(annotations: Sequence[Any], entries: Sequence[Any], source: Path) -> list[list[Any]]:
    """List the annotations of each picture."""
    groups: dict[str, list[Any]] = {}
    for entry in entries:
        if str(entry["id"]) in groups:
            raise ValueError(f"{source} has two images of the id {entry['id']}. Give each its own.")
        groups[str(entry["id"])] = []
    for annotation in annotations:
        if (key := str(annotation["image_id"])) not in groups:
            raise ValueError(
                f"{_describe(annotation, source)} is of no picture in 'images'. Add the picture, "
                "or delete the annotation."
            )
        groups[key].append(annotation)
    return list(groups.values())


def _usual_folders(source: Path) -> list[Path]:
    folders = [source.parent, source.parent / "images"]
    if source.parent.name.lower() == "annotations":  # as in annotations/instances_val2017.json
        root, split = source.parent.parent, source.stem.split("_", 1)[-1]
        folders += [root / "images" / split, root / split, root / "images", root]
    return folders


def _find_pictures(written: Sequence[str], folders: Sequence[Path], source: Path) -> list[Path]:
    """Find each file_name. Label Studio writes a path on its server, or the end of a URL."""
    pictures, owners = [], dict[Path, str]()
    for name in written:
        spellings = (name, unquote(name.rpartition("?d=")[2].partition("?")[0]))
        found = next((x for s in spellings for x in places(s, folders) if x.is_file()), None)
        if found is None:
            raise ValueError(
                f"{source} names the picture '{brief(name, 200)}', which is in none of "
                f"{few(map(str, folders))}. Pass the folder of the pictures as images=."
            )
        if owners.setdefault(found, name) != name:
            raise ValueError(
                f"{source} names '{owners[found]}' and '{name}', but only '{found}' is there for "
                "both. Pass the folder at which those paths start as images=."
            )
        pictures.append(found)
    return pictures


def _find_turns(entries: Sequence[Any], headers: Sequence[Header], source: Path) -> list[int]:
    """Find the orientation to apply to each picture's boxes, which is 1 if they are upright.

    The stated size tells, unless it is the same both ways. Then the other pictures do.
    """
    told: dict[int, bool] = {}
    for number, (entry, (size, orientation)) in enumerate(zip(entries, headers)):
        if not (entry.get("height") and entry.get("width")):
            continue
        stated = tuple(round(float(entry[side])) for side in ("height", "width"))
        stored = size[::-1] if orientation in _TRANSPOSED else size
        if stated not in (size, stored):
            raise ValueError(
                f"{source} says that '{entry['file_name']}' is {stated[1]} wide and {stated[0]} "
                f"high, but it is {size[1]} by {size[0]}. Use the pictures that were annotated, "
                "or scale the boxes and the stated sizes to these."
            )
        if size != stored:
            told[number] = stated == stored
    verdicts = set(told.values())
    unsure = [n for n, header in enumerate(headers) if header.orientation > 1 and n not in told]
    if unsure and len(verdicts) != 1:
        warn(
            f"{source} does not show whether its boxes were drawn before or after EXIF turned "
            f"{few(entries[n]['file_name'] for n in unsure)}. They are taken to be upright: check "
            "them with DetectionDisplay."
        )
    return [h.orientation if told.get(n, verdicts == {True}) else 1 for n, h in enumerate(headers)]


def _describe(annotation: Mapping[str, Any], source: Path) -> str:
    return f"{source}: annotation {annotation.get('id')} (of image {annotation['image_id']})"


def _check_not_corners(
    groups: Sequence[Sequence[Any]], sizes: Sequence[tuple[int, int]], source: Path
) -> None:
    """Raise if nearly all boxes fit their pictures as x1, y1, x2, y2, and many do not otherwise."""
    boxed = [(x, size) for group, size in zip(groups, sizes) for x in group if x.get("bbox")]
    try:
        boxes = np.array([x["bbox"] for x, _ in boxed], np.float64).reshape(len(boxed), 2, 2)
    except (TypeError, ValueError):
        return  # that is refused when it is read
    low, high = (boxes / np.reshape([size[::-1] for _, size in boxed], (-1, 1, 2))).swapaxes(0, 1)
    fits = ((low <= high) & (high <= _SLACK)).all(axis=1)
    overflows = (low + high > _SLACK).any(axis=1)
    if overflows.sum() >= max(2, len(boxed) / 10) and fits.mean() >= 0.95:
        raise ValueError(
            f"{_describe(boxed[overflows.argmax()][0], source)} reaches out of its picture, as "
            f"{overflows.sum()} of the {len(boxed)} boxes do. They would fit as x1, y1, x2, y2, so "
            f"they are in other units. {_FORM}"
        )


def _read_row(
    group: Sequence[Any], names: Mapping[str, str], size: tuple[int, int], turn: int, source: Path
) -> Boxes:
    for annotation in group:
        if str(annotation["category_id"]) not in names:
            raise ValueError(
                f"{_describe(annotation, source)} has the category_id {annotation['category_id']}, "
                f"but 'categories' has only {few(map(int, names))}. Add it there."
            )
    row = Boxes(
        np.reshape([_read_corners(annotation, source) for annotation in group], (-1, 4)),
        np.array([names[str(annotation["category_id"])] for annotation in group], str),
        np.array([annotation.get("iscrowd") in (1, "1") for annotation in group], bool),
    )
    height, width = size
    row = clip_row(row, size, lambda box: _describe(group[box], source), _FORM)
    x1, y1, x2, y2 = row.boxes.T
    if turn in _MIRRORED_X:
        x1, x2 = width - x2, width - x1
    if turn in _MIRRORED_Y:
        y1, y2 = height - y2, height - y1
    turned = (y1, x1, y2, x2) if turn in _TRANSPOSED else (x1, y1, x2, y2)
    return row._replace(boxes=np.stack(turned, axis=1))


def _enclose_turned(corners: np.ndarray, degrees: float) -> np.ndarray:
    """Return the corners of the box round this one, once it is turned about its centre."""
    angle, half = np.radians(degrees), (corners[1] - corners[0]) / 2
    reach = abs(np.cos(angle)) * half + abs(np.sin(angle)) * half[::-1]
    return np.stack([corners[0] + half - reach, corners[0] + half + reach])


def _read_corners(annotation: Mapping[str, Any], source: Path) -> np.ndarray:
    """Return the top left and the bottom right corner of the box, or else of the polygons."""
    try:
        bbox, outline = annotation.get("bbox"), annotation.get("segmentation")
        has_outline = (
            any(outline) if isinstance(outline, list) else outline and annotation.get("area")
        )
        if bbox and not (has_outline and 0 in bbox[2:]):
            corners = np.array(bbox, np.float64).reshape(2, 2).cumsum(axis=0)
            attributes = annotation.get("attributes")
            degrees = attributes.get("rotation") if isinstance(attributes, dict) else None
            if degrees and isinstance(degrees, int | float) and (corners[1] > corners[0]).all():
                corners = _enclose_turned(corners, degrees)
        else:
            points = np.hstack(annotation["segmentation"]).astype(np.float64).reshape(-1, 2)
            corners = np.stack([points.min(axis=0), points.max(axis=0)])
        if np.isfinite(corners).all() and (corners[1] >= corners[0]).all():
            return corners
    except (KeyError, TypeError, ValueError):
        pass
    raise ValueError(
        f"{_describe(annotation, source)} has the bbox {brief(repr(annotation.get('bbox')), 80)}, "
        f"which is no box. {_FORM}"
    )
