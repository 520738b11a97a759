"""Blaming rows that are longer than a model's table of positions, and not the model."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from onnxcustom.analysis.positions import longest_rows
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.data.rows import Field, Rows, input_key
from onnxcustom.frontend.tracing import declared_inputs, trace
from onnxcustom.graph.types import Symbol
from onnxcustom.step.arguments import Arguments

_LENGTH = "length"


@contextmanager
def blaming_long_rows(bundle: Bundle, rows: Rows) -> Iterator[None]:
    """Replace an error by one about the rows' length, if they are too long."""
    try:
        yield
    except ValueError as error:
        if (message := _excess(bundle, rows)) is None:
            raise
        raise ValueError(message) from error


def _excess(bundle: Bundle, rows: Rows) -> str | None:
    types = declared_inputs(bundle.structure())
    padded = {k: Field(rows.fields[k].dtype, c.shape[1:]) for k, c in rows.ragged.items()}
    lengths = {
        name: field.shape[0]
        for name, known in types.items()
        if (field := {**rows.fields, **padded}.get(input_key(name)))
        if field.shape and known.shape
        if isinstance(known.shape[1], Symbol) and isinstance(field.shape[0], int)
    }
    if not lengths:
        return None
    name = max(lengths, key=lengths.__getitem__)
    length = lengths[name]
    longest = {input_key(other) for other in lengths if lengths[other] == length}
    fields = {
        key: Field(dtype, (_LENGTH, *shape[1:]) if key in longest else shape)
        for key, (dtype, shape) in rows.fields.items()
    }
    limit = None
    with suppress(ValueError):  # then the model fails at any length
        arguments = Arguments(
            types, fields, rows.constants, padding_position=bundle.config.padding_position
        )
        limit = longest_rows(trace(bundle, arguments.inputs).outputs.values(), Symbol((_LENGTH,)))
    if limit is None or length <= limit:
        return None
    return (
        f"the rows of {name!r} are too long: they have {length:,} positions, and the model takes "
        f"at most {limit:,}. Truncate them{' with max_length' * bool(padded)}, or split "
        "them into several rows."
    )
