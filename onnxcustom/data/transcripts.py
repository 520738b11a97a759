"""A y that is a text for each row."""

from __future__ import annotations

from typing import Any

from onnxcustom.data.nested import SEQUENCES, as_rows
from onnxcustom.messages import brief


def read_transcripts(y: Any) -> list[str]:
    """Check that y has a string for each row. A column of one may hold them."""
    if isinstance(y, str | bytes) or not hasattr(y, "__len__"):
        raise ValueError(f"y must be a list with a string for each row, not {brief(repr(y), 60)}.")
    texts = [x[0] if isinstance(x, SEQUENCES) and len(x) == 1 else x for x in as_rows(y)]
    for number, text in enumerate(texts):
        if not isinstance(text, str):
            raise ValueError(
                f"row {number} of y is {brief(repr(text), 60)}, not a string. Give '' for no text, "
                "and read a column of digits as strings."
            )
    return list(map(str, texts))
