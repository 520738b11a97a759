"""A titled table, as text and as HTML."""

from __future__ import annotations

from html import escape
from itertools import starmap
from typing import NamedTuple

_SIZE_COLUMN = 2
_MAX_OPEN_ROWS = 20


class Section(NamedTuple):
    """A section of a description. Sizes are aligned to the right, and all else to the left."""

    title: str
    rows: list[tuple[str, ...]]

    def text(self) -> str:
        columns = [[_printable(cell) for cell in column] for column in zip(*self.rows)]
        for i, column in enumerate(columns):
            pad, width = str.rjust if i == _SIZE_COLUMN else str.ljust, max(map(len, column))
            column[:] = [pad(cell, width) for cell in column]
        return "\n".join([self.title, *("  ".join(["", *row]).rstrip() for row in zip(*columns))])

    def html(self) -> str:
        if not self.rows:
            return f'<div style="font-weight: bold">{self.title}</div>'
        rows = "".join(f"<tr>{''.join(starmap(_cell, enumerate(row)))}</tr>" for row in self.rows)
        return (
            f"<details{' open' if len(self.rows) <= _MAX_OPEN_ROWS else ''}>"
            f'<summary style="font-weight: bold">{self.title}</summary>'
            '<div style="max-height: 32em; overflow: auto; margin: 0.2em 1em 0.5em">'
            f'<table style="margin: 0; font: 90% monospace">{rows}</table></div></details>'
        )


def _cell(column: int, text: str) -> str:
    side = "right" if column == _SIZE_COLUMN else "left"
    # Only the first column, which may hold sentences, wraps.
    wrap = ";white-space:nowrap" if column else ""
    return f'<td style="text-align:{side};padding:.1em .6em{wrap}">{escape(text)}</td>'


def _printable(text: str) -> str:
    """Escape a name from a file, so that it cannot steer a terminal."""
    return text if text.isprintable() else repr(text)
