"""A model's file without the bytes of its large initializers, found in protobuf's wire format.

Parsing the whole file would copy each weight three times on its way to an array.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import BinaryIO, NamedTuple

import onnx

LARGE = 1 << 14
"""Bytes. Smaller tensors stay in the message."""
_VARINT, _DELIMITED, _FIXED_SIZES = 0, 2, {1: 8, 5: 4}
_GRAPH = onnx.ModelProto.DESCRIPTOR.fields_by_name["graph"].number << 3 | _DELIMITED
_INITIALIZER = onnx.GraphProto.DESCRIPTOR.fields_by_name["initializer"].number << 3 | _DELIMITED
_RAW_DATA = onnx.TensorProto.DESCRIPTOR.fields_by_name["raw_data"].number << 3 | _DELIMITED


class Span(NamedTuple):
    """Some bytes of a file."""

    start: int
    end: int


def read_without_weights(file: BinaryIO) -> tuple[bytes, dict[int, Span]]:
    """Read a model, but only locate the ``raw_data`` of large initializers, by their positions.

    A pipe or a damaged file is read whole, which leaves it to protobuf to judge.
    """
    if not file.seekable():
        return file.read(), {}
    spans: list[Span | None] = []

    def raw_data(content: Span) -> None:
        spans[-1] = content

    def tensor(content: Span) -> bytes:
        spans.append(None)
        if content.end - content.start < LARGE:
            return _read(file, content)
        return _edited(file, content, _RAW_DATA, raw_data)

    def graph(content: Span) -> bytes:
        return _edited(file, content, _INITIALIZER, tensor)

    try:
        data = _edited(file, Span(0, file.seek(0, 2)), _GRAPH, graph)
    except ValueError:
        file.seek(0)
        return file.read(), {}
    return data, {position: span for position, span in enumerate(spans) if span}


def _edited(file: BinaryIO, message: Span, tag: int, edit: Callable[[Span], bytes | None]) -> bytes:
    """Read a message in which each field with this tag has other content, or is left out."""
    parts, position = [], message.start
    for start, content in _find_fields(file, message, tag):
        parts.append(_read(file, Span(position, start)))
        if (new := edit(content)) is not None:
            parts += [_encode(tag), _encode(len(new)), new]
        position = content.end
    return b"".join([*parts, _read(file, Span(position, message.end))])


def _find_fields(file: BinaryIO, message: Span, tag: int) -> Iterator[tuple[int, Span]]:
    """Yield where each field with this tag starts, and where its content lies."""
    start = message.start
    while start < message.end:
        file.seek(start)
        found = _decode(file)
        if (kind := found & 7) in (_VARINT, _DELIMITED):
            length = _decode(file) * (kind == _DELIMITED)
        elif not (length := _FIXED_SIZES.get(kind, 0)):
            raise ValueError("a field is of an unknown kind")
        if (end := (first := file.tell()) + length) > message.end:
            raise ValueError("a field is longer than its message")
        if found == tag:
            yield start, Span(first, end)
        start = end


def _read(file: BinaryIO, span: Span) -> bytes:
    file.seek(span.start)
    return file.read(span.end - span.start)


def _decode(file: BinaryIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        (byte,) = file.read(1)
        number |= (byte & 127) << shift
        if byte < 128:
            return number
    raise ValueError("a number has no end")


def _encode(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _encode(number >> 7)
