"""Showing which of a row's tokens a language model would learn."""

from __future__ import annotations

from html import escape
from itertools import groupby

from onnxcustom.processors.text.template import shared
from onnxcustom.processors.text.tokenizer import Tokenizer
from onnxcustom.processors.text.turns import Example

Pieces = list[tuple[str, bool]]
_SHOWN = 20
"""Rows in a notebook."""
_LEARNED = "background:rgba(0,158,115,.25);color:inherit;text-decoration:underline"


class Preview(list[Pieces]):
    """For each row, the pieces of its sequences, one sequence after another."""

    def __init__(self, rows: list[list[Example]], tokenizer: Tokenizer, limit: int | None) -> None:
        self._limit = limit
        self._rows = [
            [(_pieces(e, tokenizer, limit), len(e.ids) > (limit or len(e.ids))) for e in row]
            for row in rows
        ]
        super().__init__([x for pieces, _ in row for x in pieces] for row in self._rows)

    def _repr_html_(self) -> str:
        blocks = [f'<p>What is learned is <mark style="{_LEARNED}">underlined</mark>.</p>']
        for number, row in enumerate(self._rows[:_SHOWN]):
            blocks += [f"<p><b>Row {number}</b>: nothing is learned</p>"] * (not row)
            for part, (pieces, is_cut) in enumerate(row, 1):
                notes = f", sequence {part} of {len(row)}" * (len(row) > 1)
                notes += f", cut at {self._limit} tokens" * is_cut
                text = "".join(
                    f'<mark style="{_LEARNED}">{escape(x)}</mark>' if is_learned else escape(x)
                    for x, is_learned in pieces
                )
                blocks.append(f"<p><b>Row {number}</b>{notes}</p>")
                blocks.append(f'<pre style="white-space:pre-wrap">\n{text}</pre>')
        if len(self._rows) > _SHOWN:
            blocks.append(f"<p>{len(self._rows) - _SHOWN} more rows are in the list.</p>")
        # The classes keep MathJax from taking "$" for the start of a formula.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(blocks)}</div>'


def _pieces(example: Example, tokenizer: Tokenizer, limit: int | None) -> Pieces:
    """Decode each run of tokens after those before it, since its first space depends on them."""
    flags = [i > 0 and flag for i, flag in enumerate(example.is_learned[:limit])]
    pieces, before, stop = [], "", 0
    for is_learned, run in groupby(flags):
        stop += len(list(run))
        text = tokenizer.text(example.ids[:stop], special=True)
        pieces.append((text[shared(before, text) :], is_learned))
        before = text
    return pieces
