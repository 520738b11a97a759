"""Which classes a detector gets, and which of its old ones each starts from."""

from __future__ import annotations

import logging
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import Any

from onnxcustom.bundle.config import Config
from onnxcustom.data.boxes import MOST_CLASSES
from onnxcustom.messages import few

logger = logging.getLogger("onnxcustom")


def choose_classes(
    seen: Sequence[Any], stated: Sequence[Any] | None, config: Config, count: int
) -> tuple[list[Any], list[int | None]]:
    """Return the classes, and for each its column among the model's `count`, if it has one.

    Classes that are `stated` are taken as they are. Otherwise the model keeps all its own if it
    knows every label that was `seen`, so that its servers' numbers stay right.
    """
    given = list(seen if stated is None else stated)
    names = config.labels if len(config.labels) == count else None
    numbers = config.class_numbers if len(config.class_numbers) == count else None
    if not given:
        return numbers or names or list(range(count)), list(range(count))
    if not isinstance(given[0], str):
        return _by_number(given, stated is not None, numbers or list(range(count)))
    if names is None:  # then only the order can tell
        if stated is not None and len(given) == count:
            return given, list(range(count))
        logger.warning(
            "OnnxDetector: the model does not name its %d classes, so %s all start as new ones. "
            "If they are its own, list all %d in its order with classes=.",
            count,
            few(given),
            count,
        )
        return given, [None] * len(given)
    old = _match_names(given, names)
    if stated is None and len(old) == len(given):
        own = {column: name for name, column in old.items()}
        return [own.get(i, str(name)) for i, name in enumerate(names)], list(range(count))
    if stated is None:
        given.sort(key=lambda name: old.get(name, count))
    return given, [old.get(name) for name in given]


def _by_number(
    given: list[int], is_stated: bool, own: list[int]
) -> tuple[list[int], list[int | None]]:
    """Match labels to the model's `own` numbers, which by default are its columns."""
    columns = {number: column for column, number in enumerate(own)}
    if is_stated:
        classes = given
    elif own != list(range(len(own))):
        classes = own + [number for number in given if number not in columns]
    elif 0 <= min(given) <= max(given) < MOST_CLASSES:
        classes = list(range(max(len(own), max(given) + 1)))
    else:
        raise ValueError(
            f"y's labels {few(given)} cannot be the numbers of the detector's classes. Give names, "
            "or list the labels with classes=."
        )
    return classes, [columns.get(number) for number in classes]


def _match_names(given: Sequence[str], names: Sequence[Any]) -> dict[str, int]:
    """Find the column of each name. Case and outer spaces count only where they tell two apart."""
    exact = {_spelling(name): column for column, name in reversed(list(enumerate(names)))}
    loose = {_folded(name): column for name, column in exact.items()}
    ours, theirs = Counter(map(_folded, given)), Counter(map(_folded, exact))
    found = {x: loose[key] for x in given if ours[key := _folded(x)] == theirs[key] == 1}
    return found | {x: exact[key] for x in given if (key := _spelling(x)) in exact}


def _spelling(name: Any) -> str:
    return unicodedata.normalize("NFC", str(name))


def _folded(name: str) -> str:
    return _spelling(name).strip().casefold()
