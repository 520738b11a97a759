"""Parts of error messages."""

from __future__ import annotations

import difflib
from collections.abc import Iterable
from typing import Any

import numpy as np

FEW = 8


def few(items: Iterable[Any], limit: int = FEW) -> str:
    """A list as Python prints it, cut short so that a message fits on a screen."""
    listed = items.tolist() if isinstance(items, np.ndarray) else list(items)
    shown = ", ".join(brief(repr(item), 100) for item in listed[:limit])
    return f"[{shown}]" + (f" and {len(listed) - limit:,} more" if len(listed) > limit else "")


def brief(text: str, limit: int = 600) -> str:
    """A text of any length, such as another library's error, less its middle if it is long."""
    return text if len(text) <= limit else f"{text[: limit * 2 // 3]} ... {text[-limit // 3 :]}"


def hint(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the names nearest to a misspelt one."""
    nearest = difflib.get_close_matches(str(name), dict.fromkeys(known), n=5, cutoff=0)
    return f"The nearest names are {few(nearest)[1:-1]}." if nearest else "There is none."
