"""Conversations in a JSON or JSON Lines file."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from onnxcustom.processors.text.chat import check_answered, is_message, read_row

_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
"""Files that were joined have a byte-order mark where each began."""
_ONE_LINE = re.compile(r"\{[^\n]*+\s*+(\Z|(?<=\n)[\[{])")
"""A row that another follows on the next line. If it is cut short, the parser stumbles later."""
_DECODER = json.JSONDecoder()


def load_chats(path: str | os.PathLike[str]) -> list[Any]:
    """Read the rows of a JSON Lines file, or of a JSON list, for `OnnxLanguageModel`.

    Parameters
    ----------
    path : path
        A file whose rows are in any form that `OnnxLanguageModel` takes, such as
        ``{"messages": [...]}`` or ``{"prompt": ..., "completion": ...}``.

    Returns
    -------
    list
        The rows as they are in the file.

    Raises
    ------
    ValueError
        For a row that is no JSON, in no such form, or without an answer to learn. It gives the
        file and the line.

    Examples
    --------
    >>> import pathlib, tempfile
    >>> from onnxcustom.datasets import load_chats
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     path = pathlib.Path(folder, "train.jsonl")
    ...     _ = path.write_text('{"prompt": "2 + 2 =", "completion": " 4"}')
    ...     load_chats(path)
    [{'prompt': '2 + 2 =', 'completion': ' 4'}]
    """
    data = Path(path).expanduser().read_bytes()
    try:
        text = data.decode(encoding := json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = error.object[: error.start].decode(encoding, "replace").count("\n") + 1
        raise ValueError(
            f"{path}, line {line}: this is not UTF-8. Save the file as that."
        ) from None
    rows = []
    try:
        for start, row in _rows(text):
            try:
                check_answered(read_row(row))
            except ValueError as error:
                raise ValueError(f"{path}, line {_line(text, start)}: {error}") from None
            rows.append(row)
    except json.JSONDecodeError as error:
        raise ValueError(f"{path}, line {error.lineno}: this is not JSON: {error.msg}.") from None
    if not rows:
        raise ValueError(f"{path} has no rows.")
    return rows


def _rows(text: str) -> Iterator[tuple[int, Any]]:
    """Yield each row with its offset: the items of the file's only list, or else its values."""
    values = list(_values(text, 0))
    only = values[0][1] if len(values) == 1 else None
    if isinstance(only, list) and not any(is_message(x) or isinstance(x, int) for x in only[:1]):
        position = values[0][0]
        for _ in only:
            start = _skip(text, position + 1)  # past the bracket or the comma
            row, end = _DECODER.raw_decode(text, start)
            position = _skip(text, end)
            yield start, row
    else:
        yield from values


def _values(text: str, position: int) -> Iterator[tuple[int, Any]]:
    while (start := _skip(text, position)) < len(text):
        try:
            value, position = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            is_cut = _ONE_LINE.match(text, start)
            raise json.JSONDecodeError(error.msg, text, start if is_cut else error.pos) from None
        yield start, value


def _skip(text: str, position: int) -> int:
    found = _SPACE.match(text, position)
    return found.end() if found else position


def _line(text: str, position: int) -> int:
    return text.count("\n", 0, position) + 1
