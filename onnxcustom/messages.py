"""Parts of error messages, and warnings that point at the user's code."""

from __future__ import annotations

import difflib
import inspect
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

FEW = 8
_OWN_FRAMES = ("onnxcustom.", "sklearn.callback.")


def few(items: Iterable[Any], limit: int = FEW) -> str:
    """A list as Python prints it, cut short so that a message fits on a screen."""
    listed = items.tolist() if isinstance(items, np.ndarray) else list(items)
    shown = ", ".join(brief(repr(item), 100) for item in listed[:limit])
    return f"[{shown}]" + (f" and {len(listed) - limit:,} more" if len(listed) > limit else "")


def brief(text: str, limit: int = 600) -> str:
    """A text of any length, such as another library's error, less its middle if it is long."""
    return text if len(text) <= limit else f"{text[: limit * 2 // 3]} ... {text[-limit // 3 :]}"


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line that called this package, however deep the estimator's own calls go."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith(_OWN_FRAMES):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, level)


def hint(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the names nearest to a misspelt one."""
    nearest = difflib.get_close_matches(str(name), dict.fromkeys(known), n=5, cutoff=0)
    return f"The nearest names are {few(nearest)[1:-1]}." if nearest else "There is none."
