"""Parts of error messages."""

from __future__ import annotations

import difflib
from collections.abc import Iterable


def hint(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the names nearest to a misspelt one."""
    nearest = difflib.get_close_matches(str(name), dict.fromkeys(known), n=5, cutoff=0)
    return (
        f"The nearest names are {', '.join(map(repr, nearest))}." if nearest else "There is none."
    )
