"""Which classes a detector gets, and which of its old ones each starts from."""

from __future__ import annotations

import unicodedata
from collections.abc import Sequence
from typing import Any

from onnxcustom.messages import few

_MOST_CLASSES = 100_000


def choose_classes(
    seen: Sequence[Any], stated: Sequence[Any] | None, names: list[Any] | None, count: int
) -> tuple[list[Any], list[int | None]]:
    """Return the classes, and for each its column among the model's `count`, if it has one.

    Classes that are `stated` are taken as they are. Otherwise the model keeps all its own if it
    knows every label that was `seen`, so that its servers' numbers stay right.
    """
    given = list(seen if stated is None else stated)
    if not given:
        return names or list(range(count)), list(range(count))
    if not isinstance(given[0], str):
        return _by_number(given, stated is not None, count)
    if names is None:  # then only the order can tell
        is_same = stated is not None and len(given) == count
        return given, [i if is_same else None for i in range(len(given))]
    old = {_spelling(name): column for column, name in reversed(list(enumerate(names)))}
    if stated is None and all(_spelling(name) in old for name in given):
        own = {old[_spelling(name)]: name for name in given}
        return [own.get(i, str(name)) for i, name in enumerate(names)], list(range(count))
    if stated is None:
        given.sort(key=lambda name: old.get(_spelling(name), count))
    return given, [old.get(_spelling(name)) for name in given]


def _by_number(given: list[int], is_stated: bool, count: int) -> tuple[list[int], list[int | None]]:
    if not is_stated and not 0 <= min(given) <= max(given) < _MOST_CLASSES:
        raise ValueError(
            f"y's labels {few(given)} cannot be the numbers of the detector's classes. Give names, "
            "or list the labels with classes=."
        )
    classes = given if is_stated else list(range(max(count, max(given) + 1)))
    return classes, [i if 0 <= i < count else None for i in classes]


def _spelling(name: Any) -> str:
    return unicodedata.normalize("NFC", str(name))
