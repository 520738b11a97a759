"""Files of plain data and arrays, written whole or not at all, and read without pickle.

The manual's page of stored formats has the layout. Every format keeps the first line and the
digest at the end, which is how a newer file is told from a damaged one.
"""

from __future__ import annotations

import hashlib
import json
import math
import operator
from collections.abc import Mapping
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from onnxcustom import atomic
from onnxcustom.exceptions import CheckpointError

FORMAT = 3
_MAGIC = b"onnxcustom checkpoint "
_DIGEST_SIZE = hashlib.sha256().digest_size


class Damaged(CheckpointError):
    """A file is not as it was written."""


def write(path: Path, document: Any) -> None:
    """Put the file in place once all of it is on the disk."""
    buffers: list[np.ndarray] = []
    header = json.dumps(_encode(document, buffers), separators=(",", ":"))
    lines = b"%s%d\n%s\n" % (_MAGIC, FORMAT, header.encode())
    digest = hashlib.sha256()
    try:
        with atomic.writing_file(path) as file:
            for part in chain([memoryview(lines)], map(_raw, buffers)):
                file.write(part)
                digest.update(part)
            file.write(digest.digest())
    except OSError as error:
        raise CheckpointError(
            f"cannot write {path}: {error.strerror}. The earlier checkpoints are intact; mend "
            "the cause and call fit again to resume."
        ) from error


def is_foreign(path: Path) -> bool:
    """Tell whether a file exists that does not even begin as an archive does."""
    try:
        with path.open("rb") as file:
            return not _MAGIC.startswith(file.read(len(_MAGIC)))
    except OSError:
        return False


def read(path: Path) -> Any:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error.strerror}.") from error
    body = memoryview(data)[:-_DIGEST_SIZE]
    if not data.startswith(_MAGIC) or hashlib.sha256(body).digest() != data[-_DIGEST_SIZE:]:
        raise Damaged(f"{path} is damaged: it does not match its checksum.")
    try:
        return _decoded(data, body, path)
    except (ValueError, TypeError, OverflowError, RecursionError, SyntaxError) as error:
        raise Damaged(f"{path} is damaged: {error}.") from error


def _decoded(data: bytes, body: memoryview, path: Path) -> Any:
    first = data.index(b"\n")
    if (found := int(data[len(_MAGIC) : first])) > FORMAT:
        raise CheckpointError(
            f"{path} was written in format {found} by a newer onnxcustom; this one reads formats "
            f"up to {FORMAT}. Upgrade onnxcustom."
        )
    second = data.index(b"\n", first + 1)
    decoder = _Decoder(body[second + 1 :])
    document = decoder.decode(json.loads(data[first:second]))
    if decoder.rest:
        raise ValueError("it holds more data than it describes")
    return document


def _raw(array: np.ndarray) -> memoryview:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data


def _encode(value: Any, buffers: list[np.ndarray]) -> Any:
    """Encode a value as JSON, with tags for what JSON lacks. Arrays go into `buffers`."""
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list):
        return [_encode(item, buffers) for item in value]
    if isinstance(value, tuple):
        return {"tuple": _encode(list(value), buffers)}
    if isinstance(value, Mapping):
        return {"dict": [_encode(list(pair), buffers) for pair in value.items()]}
    if isinstance(value, bytes):
        buffers.append(np.frombuffer(value, np.uint8))
        return {"bytes": len(value)}
    if isinstance(value, np.ndarray) and value.dtype == object:
        return {"objects": _encode(value.ravel().tolist(), buffers), "shape": value.shape}
    if isinstance(value, np.ndarray):
        buffers.append(value)
        foreign = value.dtype.isbuiltin == 2  # bfloat16 and the like have only their names
        return {"array": value.dtype.name if foreign else value.dtype.str, "shape": value.shape}
    raise CheckpointError(f"a checkpoint holds numbers, strings and arrays, and not {value!r}.")


class _Decoder:
    """Undoes `_encode`, taking the arrays from the payload in the order that it meets them."""

    def __init__(self, payload: memoryview) -> None:
        self.rest = payload

    def _take(self, size: int) -> memoryview:
        if not 0 <= size <= len(self.rest):
            raise ValueError("it describes more data than it holds")
        taken, self.rest = self.rest[:size], self.rest[size:]
        return taken

    def decode(self, value: Any) -> Any:
        match value:
            case list():
                return [self.decode(item) for item in value]
            case {"tuple": items}:
                return tuple(self.decode(items))
            case {"dict": pairs}:
                return dict(self.decode(pairs))
            case {"bytes": size}:
                return bytes(self._take(size))
            case {"objects": items, "shape": shape}:
                return np.fromiter(self.decode(items), object).reshape(shape)
            case {"array": name, "shape": shape}:
                size = math.prod(map(operator.index, shape)) * np.dtype(name).itemsize
                return np.frombuffer(self._take(size), name).reshape(shape).copy()
        return value
