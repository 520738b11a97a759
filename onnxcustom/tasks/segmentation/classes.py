"""Which values of the masks are classes, which are ignored, and which channel scores each."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any

import numpy as np

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.messages import brief, few
from onnxcustom.processors.masks import MOST_LEVELS, WHITE, Survey
from onnxcustom.step.parameters import is_auto

logger = logging.getLogger("onnxcustom")
_LEVELS_APART = 32
"""Values that are all so far apart were chosen to be seen, as greys."""


@dataclass(frozen=True)
class Channels:
    """The value in the masks, and perhaps the name, of each class of a model."""

    values: list[int]
    names: list[str] | None = None


def read_ignore_index(given: Any) -> tuple[int, ...] | None:
    """Check the ``ignore_index`` parameter. None stands for "auto"."""
    if is_auto(given):
        return None
    listed = [] if given is None else given if isinstance(given, list | tuple | set) else [given]
    if not all(isinstance(value, Integral) and not isinstance(value, bool) for value in listed):
        raise ValueError(
            f"ignore_index must be 'auto', None, a whole number or a list of those, not {given!r}."
        )
    return tuple(sorted(map(int, listed)))


def read_classes(given: Any) -> Channels:
    """Check the ``classes`` argument: values, names for the values from 0, or names by value."""
    listed = list(given) if np.iterable(given) and not isinstance(given, str) else []
    listed = sorted(listed) if isinstance(given, set | frozenset) else listed
    names = [str(given[value]) for value in listed] if isinstance(given, Mapping) else None
    if names is None and all(isinstance(name, str) for name in listed):
        listed, names = list(range(len(listed))), list(map(str, listed))
    are_whole = all(isinstance(value, Integral | np.bool_) for value in listed)
    if not are_whole or len(listed) < 2 or len({*listed}) < len(listed):
        raise ValueError(
            "classes must list two or more different values of the masks, or the names of the "
            f"values from 0, or be a dict of names by value; not {brief(repr(given), 80)}."
        )
    return Channels(list(map(int, listed)), names)


def find_own_channels(bundle: Bundle, width: int, *, is_reduced: bool) -> Channels:
    """Read the classes that a model has. Those of a reduced one are numbered from 1."""
    count, labels = max(width, 2), list(map(str, bundle.config.get("labels") or ()))
    values = list(range(is_reduced, count + is_reduced))
    is_named = len(labels) == count and labels != [f"LABEL_{i}" for i in range(count)]
    if is_named:
        with suppress(ValueError):  # an export names a class by its value, for want of a name
            if len({*map(int, labels)}) == count:
                values, is_named = list(map(int, labels)), False
    return Channels(_read_fitted_values(bundle, count) or values, labels if is_named else None)


def _read_fitted_values(bundle: Bundle, count: int) -> list[int] | None:
    """Read the value of each class in the masks that a model was fitted on, if it tells."""
    known = bundle.classes
    values: list[int] = bundle.config.class_numbers
    if known is not None and known.dtype.kind in "biu":
        values = list(map(int, known))
    return values if len(values) == count else None


def choose_channels(
    bundle: Bundle, width: int, survey: Survey, declared: Channels | None, ignored: Any
) -> tuple[Channels, list[int | None]]:
    """Choose the classes, and for each the old one that it starts from, if any."""
    if declared is None:
        seen = _find_classes(bundle, width, survey, ignored)
    elif both := [value for value in declared.values if value in (ignored or ())]:
        raise ValueError(f"{few(both)} cannot be in both classes and ignore_index.")
    else:
        seen = declared.values
    old = find_own_channels(
        bundle, width, is_reduced=bundle.config.reduces_labels and 0 not in seen
    )
    names = declared.names if declared else None
    is_fitted = _read_fitted_values(bundle, len(old.values)) is not None
    if declared is None and {*seen} <= {*old.values}:
        # Values with gaps are the model's own numbers. A run from its first may be any classes.
        if seen != old.values[:-1][: len(seen)] or is_fitted:
            seen = old.values
        else:
            logger.warning(
                "OnnxSegmenter: the masks have %d classes, so the model's other %d are dropped. To "
                "keep them, list them all, as in classes=range(%d).",
                len(seen),
                len(old.values) - len(seen),
                len(old.values),
            )
    if names and old.names and not {*names}.isdisjoint(old.names):
        return Channels(seen, names), [_find(old.names, name) for name in names]
    if len(seen) == len(old.values) and not (is_fitted and {*seen} == {*old.values}):
        return Channels(seen, names or old.names), list(range(len(seen)))
    sources = [_find(old.values, value) for value in seen]
    are_own = declared is not None or {*old.values} <= {*seen}
    if names is None and old.names and are_own:
        names = [f"LABEL_{i}" if k is None else old.names[k] for i, k in enumerate(sources)]
    return Channels(seen, names), sources


def _find(items: Sequence[Any], item: Any) -> int | None:
    return items.index(item) if item in items else None


def _find_classes(bundle: Bundle, width: int, survey: Survey, ignored: Any) -> list[int]:
    """List the values of the masks that are not ignored. Raise where that would be a guess."""
    values, config = sorted(survey.places), bundle.config
    if survey.shaded or len(values) > max(MOST_LEVELS, width + 2):
        raise ValueError(
            f"the mask {survey.shaded or survey.places[values[len(values) // 2]]} has shades of "
            "grey, as smoothed edges do, and each would be a class. Apply a threshold, and resize "
            "masks with the nearest filter. If they are classes, list them with classes=."
        )
    if ignored is None:
        values = [value for value in values if value >= 0]
        is_binary = values in ([0, 1], [0, WHITE])
        if config.reduces_labels and 0 in values and not is_binary:
            raise ValueError(
                "the model's image processor has do_reduce_labels, by which 0 is ignored and 1 is "
                "its first class. Pass ignore_index=0 if your masks are numbered so. If 0 is a "
                "class, such as the background, pass ignore_index=255."
            )
        ignored = [] if config.ignored_label in (None, WHITE) else [config.ignored_label]
        if WHITE in values and not is_binary and _is_white_ignored(bundle, width, survey):
            ignored += [WHITE]
    elif config.reduces_labels and 0 in ignored:
        ignored = [*ignored, WHITE]
    if len(seen := [value for value in values if value not in ignored]) < 2:
        cause = " by the model's semantic_loss_ignore_index" * (config.ignored_label in ignored)
        left_out = sorted(survey.places.keys() - {*seen})
        raise ValueError(
            f"a segmenter needs two classes, but the masks have {seen}"
            f"{f', and {left_out} ignored{cause}' * bool(left_out)}. List the values of all the "
            "classes with classes=."
        )
    return seen


def _is_white_ignored(bundle: Bundle, width: int, survey: Survey) -> bool:
    """Tell whether 255 marks unlabelled pixels among class numbers, or is one grey of several."""
    own = find_own_channels(bundle, width, is_reduced=False).values
    others = sorted(value for value in survey.places if value >= 0 and value != WHITE)
    if (WHITE in own and {*others} <= {*own}) or not others:
        return False
    are_numbers = others[-1] <= max(width, 2 * len(others)) or {*others} <= {*own}
    are_greys = np.diff([*others, WHITE]).min() >= _LEVELS_APART
    if are_numbers and not are_greys and survey.has_white_beside_class:
        return True
    raise ValueError(
        f"the masks have the values {few(others)}, and {survey.places[WHITE]} has 255, which may "
        "be a class or may mark pixels with no label. Pass ignore_index=255 to leave those out, or "
        "ignore_index=None for a class of its own. If it stands for 1, mend the masks."
    )


def list_ignored(bundle: Bundle, classes: Sequence[int], survey: Survey) -> tuple[int, ...]:
    """List what "auto" ignores from now on, apart from negative values.

    With two classes, a 255 that comes only later may well stand for the second. It is then refused.
    """
    config, ignored = bundle.config, set[int]()
    if WHITE in survey.places or len(classes) > 2:
        ignored |= {WHITE}
    ignored |= {config.ignored_label} - {None, WHITE}  # type: ignore[arg-type]
    return tuple(sorted((ignored | ({0} if config.reduces_labels else set())) - {*classes}))


def with_classes(bundle: Bundle, channels: Channels, width: int) -> Bundle:
    """Note the classes in a bundle, and make its configuration say them."""
    config, values, names = bundle.config, channels.values, channels.names
    is_reduced = config.reduces_labels and values == list(range(1, len(values) + 1))
    if config.reduces_labels and not is_reduced:
        bundle = bundle.with_config(reduces_labels=False)
    is_numbered = is_reduced or values == list(range(len(values)))
    labels = names or [f"LABEL_{i}" if is_numbered else str(x) for i, x in enumerate(values)]
    if (numbers := [] if is_numbered else values) != config.class_numbers:
        bundle = bundle.with_config(class_numbers=numbers or None)
    bundle = replace(bundle, classes=np.array(values))
    if width == 1 or labels == config.get("labels"):  # a lone channel has no label for each class
        return bundle
    if config.states("labels") or config.get("model_type"):
        return bundle.with_config(labels=labels)
    return bundle if is_numbered and not names else bundle.with_config(names=labels)
