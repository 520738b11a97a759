"""Pictures and their boxes in the YOLO format: a text file for each, with a line for each box."""

from __future__ import annotations

import math
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

import numpy as np

from onnxcustom.data.boxes import MOST_CLASSES, Boxes, clip_row
from onnxcustom.datasets.annotated import places, read_categories, read_json, read_text
from onnxcustom.datasets.image_folder import list_images
from onnxcustom.messages import brief, few
from onnxcustom.processors.picture_files import read_header

_SPECS = ("data.yaml", "[!.]*.yaml", "[!.]*.yml", "[!.]*.data")
_NAME_FILES = ("classes.txt", "obj.names", "notes.json")
_NO_SPLITS = {"backup", "classes", "download", "flip_idx", "kpt_shape", "names", "nc", "path"}
_SYNONYMS = {"training": "train", "valid": "val", "validation": "val"}
_NULLS = ("", "~", "null")
_FORM = (
    "Give the class number, and then the box's centre x, centre y, width and height, or a "
    "polygon's points, as shares of the picture from 0 to 1."
)
_LONG_FORMS: dict[str, Callable[[list[float]], list[float]]] = {
    "a box with a confidence and a track's id": lambda x: x[5:] if len(x) == 6 else [],
    "a box with key points": lambda x: x[6::3] if len(x) % 3 == 1 else [],
    "several boxes": lambda x: x[4::5] if len(x) % 5 == 4 else [],
}
"""What else may follow a class number, and the values that would then be whole."""


def load_yolo(
    data_yaml: str | os.PathLike[str], split: str = "train"
) -> tuple[list[Path], list[dict[str, Any]]]:
    """Read pictures and their boxes in the YOLO format. It needs the extra ``images``.

    The labels of ``images/1.jpg`` are in ``labels/1.txt``, or beside it. A picture with no such
    file has no boxes. A polygon becomes the box round it. Boxes are clipped to their picture, and
    dropped if no area is left.

    Parameters
    ----------
    data_yaml : path
        The ``data.yaml``, or Darknet's ``obj.data``, or the folder that holds it. A folder with
        only ``classes.txt``, as Label Studio writes it, is all one split, "train".
    split : str, default "train"
        A key of that file. "val", "valid" and "validation" are the same.

    Returns
    -------
    X : list of Path
        The pictures.
    y : list of dict
        For each one, ``"boxes"`` as x1, y1, x2, y2 in pixels of the upright picture, their names
        as ``"labels"``, and all the names, in the order of their numbers, as ``"classes"``.

    Raises
    ------
    ValueError
        For a line that is no box, or is plainly in other units. It gives the file and the line.
        Also for label files of no picture, while some pictures have none.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from PIL import Image
    >>> from onnxcustom.datasets import load_yolo
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     root = pathlib.Path(folder)
    ...     Image.new("RGB", (200, 100)).save(root / "1.jpg")
    ...     _ = (root / "1.txt").write_text("1 0.5 0.5 0.25 0.5")
    ...     _ = (root / "data.yaml").write_text("{train: ., names: [cat, dog]}")
    ...     X, y = load_yolo(root / "data.yaml")
    >>> y[0]["boxes"].tolist(), y[0]["labels"].tolist()
    ([[75.0, 25.0, 125.0, 75.0]], ['dog'])
    """
    source, spec = _read_spec(Path(data_yaml).expanduser().absolute())
    stated = Path(str(spec.get("path", ".")).replace("\\", "/")).expanduser()
    roots = (source.parent / stated, stated.absolute(), source.parent)
    root = next(folder for folder in roots if folder.is_dir())
    names = _read_names(spec, source, root)
    splits = _read_splits(spec)
    found = list(_follow(splits.pop(_choose_split(splits, split, source)), root, source))
    _check_apart(found, splits, root, source)
    X = list(dict.fromkeys(x for entry in found for x in _list_pictures(entry.path)))
    files = [next((x for x in _label_files(picture) if x.is_file()), None) for picture in X]
    if not any(files):
        raise ValueError(
            f"none of the {len(X)} pictures of '{split}' has a label file. Put that of '{X[0]}' "
            f"at '{_label_files(X[0])[0]}', and so on."
        )
    _check_orphans([picture for picture, file in zip(X, files) if file is None])
    if "kpt_shape" not in spec:
        _check_polygons([file for file in files if file])
    classes, y = _list_classes(names, source), []
    for picture, file in zip(X, files):
        row = _read_labels(file, read_header(picture).size, names, "kpt_shape" in spec)
        y.append({"boxes": row.boxes, "labels": row.labels, "classes": classes})
    return X, y


def _read_spec(path: Path) -> tuple[Path, dict[str, Any]]:
    """Find the file that describes the data set, and read its keys that have a value."""
    if path.is_dir():
        patterns = (*_SPECS, *_NAME_FILES)
        found = next(filter(None, (sorted(path.glob(x)) for x in patterns)), [])
        if len(found) != 1:
            has = few(x.name for x in found) if found else "no data.yaml, obj.data or classes.txt"
            raise ValueError(f"'{path}' has {has}. Pass the file that describes the data set.")
        (path,) = found
    text = read_text(path)
    if path.suffix == ".names" and path.with_suffix(".data").is_file():
        return _read_spec(path.with_suffix(".data"))
    if path.name in _NAME_FILES:
        entry = next((x for x in ("train.txt", "images") if (path.parent / x).exists()), ".")
        return path, {"train": entry, "names": path.name}
    if path.suffix == ".data":
        pairs = (line.partition("=") for line in text.splitlines())
        spec = {key.strip(): value.strip() for key, _, value in pairs}
    else:
        spec = _parse_yaml(text, path)
    return path, {key: value for key, value in spec.items() if value not in _NULLS}


def _parse_yaml(text: str, path: Path) -> dict[str, Any]:
    try:
        import yaml
    except ImportError as error:
        raise ImportError("PyYAML reads data.yaml: pip install 'onnxcustom[images]'.") from error
    try:
        # This loader builds only strings, lists and dicts, so "no" and "007" stay names.
        spec = yaml.load(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        raise ValueError(f"{path} is not valid YAML. Mend it: {brief(str(error))}") from None
    if not isinstance(spec, dict):
        raise ValueError(f"{path} has no keys such as 'train' and 'names'. Pass the data.yaml.")
    return spec


def _read_names(spec: Mapping[str, Any], source: Path, root: Path) -> dict[int, str]:
    """Return the name of each class number, in order."""
    names = spec.get("names") or next((x for x in _NAME_FILES if (root / x).is_file()), None)
    if isinstance(names, str):
        names = _read_name_file(_find(names, [root, source.parent], source))
    pairs = list(names.items() if isinstance(names, dict) else enumerate(names or ()))
    if not pairs or not all(str(k).isdecimal() and v and isinstance(v, str) for k, v in pairs):
        raise ValueError(
            f"{source} must name each class, as in 'names: [cat, dog]' or 'names: {{0: cat, 1: "
            f"dog}}', but it has {brief(repr(names), 200) if names else 'no names'}."
        )
    if (count := str(spec.get("nc", ""))).isdecimal() and int(count) != len(pairs):
        raise ValueError(
            f"{source} has 'nc: {count}', but {len(pairs)} names: {few(v for _, v in pairs)}. "
            "Make them agree."
        )
    return dict(sorted((int(number), name) for number, name in pairs))


def _list_classes(names: Mapping[int, str], source: Path) -> tuple[str, ...]:
    """Put each name at its number, so that a detector's numbers are those of the label files."""
    if max(names) >= MOST_CLASSES:
        raise ValueError(f"{source} has the class {max(names)}. Number the classes from 0.")
    classes = tuple(names.get(number, f"unused_{number}") for number in range(max(names) + 1))
    if twice := [name for name, count in Counter(classes).items() if count > 1]:
        raise ValueError(
            f"{source} has several classes with the names {few(twice)}. Give each its own name, "
            "or give their boxes one number."
        )
    return classes


def _read_name_file(path: Path) -> list[str] | dict[int, str]:
    if path.suffix == ".json":
        notes = read_json(path)
        return read_categories(notes.get("categories") if isinstance(notes, dict) else None, path)
    names = [line.strip() for line in read_text(path).rstrip().splitlines()]
    if "" in names:
        raise ValueError(
            f"{path}, line {names.index('') + 1}: this is empty, so the numbers of the classes "
            "after it are in doubt. Delete the line, or write a name there."
        )
    return names


def _read_splits(spec: Mapping[str, Any]) -> dict[str, list[str]]:
    """List the folders and text files that make up each split."""
    return {
        key: list(map(str, value if isinstance(value, list) else [value]))
        for key, value in spec.items()
        if key not in _NO_SPLITS and value and not isinstance(value, dict)
    }


def _choose_split(splits: Mapping[str, Any], split: str, source: Path) -> str:
    def plain(name: str) -> str:
        return _SYNONYMS.get(name.lower(), name.lower())

    key = split if split in splits else next((k for k in splits if plain(k) == plain(split)), None)
    if key is None:
        raise ValueError(
            f"{source} has no split '{split}', only {few(splits)}. Pass one of those, and divide "
            "it with train_test_split if need be."
        )
    return key


def _find(written: str, folders: list[Path], source: Path) -> Path:
    """Find a file or a folder that `source` names, also if the data set has been moved."""
    path = written.replace("\\", "/")
    path = f"{Path.home()}{path[1:]}" if path.startswith("~/") else path
    # Roboflow writes ../train/images for a folder beside the file. Another data set may lie above.
    inside = [folders[0] / path[3:]] if re.fullmatch(r"\.\./[^/]+/images/?", path) else []
    # A folder's last part alone, such as "images", could be that of another split.
    ends = places(path, folders, 1 if Path(path).suffix else 2)
    for place in (*inside, *ends):
        if place.exists():
            return place
    raise ValueError(
        f"{source} names '{brief(written, 200)}', which is not found from '{folders[0]}'. Mend "
        "the path, or export the data set with its pictures."
    )


class _Entry(NamedTuple):
    """A picture or a folder of a split."""

    written: tuple[str, ...]
    """How the description names it; or the list that it is in, and then its line there."""
    path: Path
    is_moved: bool
    """Whether it is not where those say."""


def _follow(entries: Sequence[str], root: Path, source: Path) -> Iterator[_Entry]:
    """Find a split's folders and pictures, and those that its text files list."""
    for entry in entries:
        path = _find(entry, [root], source)
        is_moved = path != root / entry.replace("\\", "/")
        if path.is_dir() or path.suffix.lower() != ".txt":
            yield _Entry((entry,), path, is_moved)
            continue
        if not (lines := [line for _, line in _lines(path)]):
            raise ValueError(f"'{path}' lists no pictures. Add them, one on each line.")
        for line in lines:
            picture = _find(line, folders := [path.parent, root], path)
            is_there = any(picture == folder / line.replace("\\", "/") for folder in folders)
            yield _Entry((entry, line), picture, is_moved or not is_there)


def _check_apart(
    found: Sequence[_Entry], others: Mapping[str, list[str]], root: Path, source: Path
) -> None:
    """Raise if the search for a path that is not there has led to another split's pictures."""
    moved = {os.path.normpath(entry.path): entry for entry in found if entry.is_moved}
    for split, entries in others.items() if moved else ():
        theirs: list[_Entry] = []
        with suppress(ValueError, OSError):  # that split need not be there
            theirs.extend(_follow(entries, root, source))
        for other in theirs:
            own = moved.get(os.path.normpath(other.path))
            if own is not None and own.written != other.written and not _list_alike(own, other):
                raise ValueError(
                    f"{source} leads to '{brief(own.written[-1], 200)}', which is not found from "
                    f"'{root}'. The nearest, '{own.path}', is of the split '{split}'. Mend it."
                )


def _list_alike(own: _Entry, other: _Entry) -> bool:
    """Tell whether two different lists have the same line, and so mean to share a picture."""
    lists = {PureWindowsPath(entry.written[0]).name for entry in (own, other)}
    return len(lists) == 2 and own.written[1:] == other.written[1:] != ()


def _list_pictures(path: Path) -> list[Path]:
    pictures = list_images(path) if path.is_dir() else [path]
    if not pictures:
        raise ValueError(f"'{path}' has no pictures. Export the data set with them, or add them.")
    return pictures


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    """Yield the lines that are not blank, with their numbers."""
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if line.strip():
            yield number, line.strip()


def _label_files(picture: Path) -> list[Path]:
    """List where a picture's labels may be: under "labels" for the last "images", or beside it."""
    beside = picture.with_suffix(".txt")
    for folder in beside.parents:
        if folder.name.lower() in ("images", "jpegimages"):
            rest = beside.relative_to(folder)
            return [*(folder.with_name(x) / rest for x in ("labels", "Labels")), beside]
    return [beside]


def _check_orphans(unlabelled: Sequence[Path]) -> None:
    """Raise if these pictures' labels may be under other names, in files that match no picture."""
    for folder, picture in {x.parent: x for x in reversed(unlabelled)}.items():
        stems = {x.stem for x in folder.iterdir() if x.suffix != ".txt"}
        files = (x for own in _label_files(picture) for x in sorted(own.parent.glob("[!.]*.txt")))
        if orphans := [x for x in files if x.stem not in stems and _has_boxes(x)]:
            raise ValueError(
                f"'{picture}' has no label file, while {few(x.name for x in orphans)} in "
                f"'{orphans[0].parent}' match no picture. Name each as its picture, or delete it."
            )


def _has_boxes(file: Path) -> bool:
    try:
        return any(_parse_line(line, has_keypoints=True) for _, line in _lines(file))
    except ValueError:
        return False


def _check_polygons(files: Sequence[Path]) -> None:
    """Raise if lines that are as long as polygons hold a box and something else.

    Whole numbers tell. A polygon has a 0 or a 1 at the border, but not every one in those places.
    """
    first, forms = "", set(_LONG_FORMS)
    for file in files:
        for number, line in _lines(file):
            try:
                _, *values = map(float, line.split())
            except ValueError:
                continue  # that is refused when it is read
            if not _is_polygon(values):
                continue
            own = {form for form, marks in _LONG_FORMS.items() if _are_whole(marks(values))}
            where = f"{file}, line {number}: '{brief(line, 80)}'"
            if own and max(values) >= 2 and max(values[:4]) <= 1:
                raise _no_polygon(where, own)
            first, forms = first or where, forms & own
    if first and forms:
        raise _no_polygon(first, forms)


def _are_whole(values: Sequence[float]) -> bool:
    return bool(values) and all(value.is_integer() for value in values)


def _no_polygon(where: str, forms: set[str]) -> ValueError:
    return ValueError(
        f"{where} is no polygon, but seems to be {' or '.join(sorted(forms))}. Give each box a "
        "line of five numbers, or for key points add 'kpt_shape' to data.yaml."
    )


def _is_polygon(values: Sequence[float]) -> bool:
    return len(values) >= 6 and len(values) % 2 == 0


def _read_labels(
    file: Path | None, size: tuple[int, int], names: Mapping[int, str], has_keypoints: bool
) -> Boxes:
    lines = list(_lines(file)) if file else []

    def describe(box: int) -> str:
        return f"{file}, line {lines[box][0]}: '{brief(lines[box][1], 80)}'"

    labels, shares = [], np.empty((len(lines), 4))
    for box, (_, line) in enumerate(lines):
        try:
            number, shares[box] = _parse_line(line, has_keypoints)
        except ValueError:
            raise ValueError(f"{describe(box)} is no box. {_FORM}") from None
        if number not in names:
            raise ValueError(
                f"{describe(box)} has the class {number}, but only {few(names)} have names. "
                "Number the classes from 0, and name them all."
            )
        labels.append(names[number])
    row = Boxes(shares * (size[::-1] * 2), np.array(labels, str), np.zeros(len(lines), bool))
    return clip_row(row, size, describe, _FORM)


def _parse_line(line: str, has_keypoints: bool) -> tuple[int, tuple[float, ...]]:
    """Return a line's class number, and its box as x1, y1, x2, y2. Raise if it has no such form."""
    number, *values = map(float, line.split())
    if not (number.is_integer() and all(map(math.isfinite, values))):
        raise ValueError(line)
    if not has_keypoints and _is_polygon(values):
        xs, ys = values[::2], values[1::2]
        return int(number), (min(xs), min(ys), max(xs), max(ys))
    # A fifth value is a confidence, or the id of a track.
    x, y, width, height = values[:4] if has_keypoints or len(values) == 5 else values
    if width < 0 or height < 0:
        raise ValueError(line)
    return int(number), (x - width / 2, y - height / 2, x + width / 2, y + height / 2)
