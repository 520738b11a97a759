"""How a row of the table in `config` is read from a model's files, and written back to them."""

from __future__ import annotations

import ast
import json
import posixpath
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, Self, TypeVar, overload

import onnx

from onnxcustom.graph.builder import uncollected
from onnxcustom.messages import brief

T = TypeVar("T")
METADATA = "metadata"
"""Stands for the file in a place that is an entry of the graph's metadata."""
_VERBATIM = ("character",)
"""The entries of the metadata that are plain text, whatever they look like."""
_DAMAGE = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError)


@dataclass(frozen=True)
class Files:
    """A model's companions and metadata. Each is parsed only when a fact in it is asked for."""

    companions: Mapping[str, bytes]
    folder: str
    """The model's own, among the paths of the companions."""
    skeleton: bytes
    _parsed: dict[str, Any] = field(default_factory=dict, init=False)

    def find_copies(self, file: str) -> list[str]:
        """List the paths of a file: beside the model, which is the one read, and in the root."""
        paths = dict.fromkeys([posixpath.join(self.folder, file), file])
        return [path for path in paths if path in self.companions]

    def look_up(self, file: str, key: str) -> Any:
        """Return the value at a dotted key of a file, or with no key all of it; None if absent."""
        if file == METADATA and key in _VERBATIM:
            return self._metadata.get(key)
        if file == METADATA:
            return _parse_entry(self._metadata.get(key) or "null")
        if file not in self._parsed:
            copies = self.find_copies(file)
            self._parsed[file] = _parse(file, self.companions[copies[0]]) if copies else None
        value = self._parsed[file]
        for step in filter(None, key.split(".")):
            value = None if value is None else value.get(step)
        return value

    @cached_property
    def _metadata(self) -> dict[str, str]:
        return {e.key: e.value for e in onnx.ModelProto.FromString(self.skeleton).metadata_props}


class Fact(Generic[T]):
    """A typed attribute of `Files`.

    A place is ``file:dotted.key``, or a whole file; ``{0.name}`` in it is another attribute. `read`
    is given the value in the first place that has one, or None. With `merge`, every place is read,
    and the results are joined by it. `write` turns a file's old content and a value into its new
    content, where setting the key is not enough. `mend` ends the error for a damaged file.
    """

    def __init__(
        self,
        read: Callable[[Any], T],
        *places: str,
        merge: Callable[[T, T], T] | None = None,
        write: Callable[[Any, Any], Any] | None = None,
        mend: str = "remove it",
    ) -> None:
        self._read, self._merge, self._write, self._mend = read, merge, write, mend
        self._places = [place.partition(":")[::2] for place in places]

    @overload
    def __get__(self, files: None, owner: type) -> Self: ...
    @overload
    def __get__(self, files: Files, owner: type) -> T: ...
    def __get__(self, files: Files | None, owner: type) -> Self | T:
        if files is None:
            return self
        found = self._read(None)
        try:
            for file, key in self._resolve(files):
                if (value := files.look_up(file, key)) is not None:
                    if self._merge is None:
                        return self._read(value)
                    found = self._merge(found, self._read(value))
        except _DAMAGE as error:
            raise ValueError(
                f"{f'{key} in ' * bool(key)}the model's {file} cannot be read: "
                f"{brief(repr(error), 200)}. Mend it, or {self._mend}."
            ) from error
        return found

    def _resolve(self, files: Files) -> list[tuple[str, str]]:
        return [(file.format(files), key) for file, key in self._places]

    def find_stated(self, files: Files) -> Iterator[tuple[str, str]]:
        """Yield the file and the key of each place that holds a value, sound or not."""
        for file, key in self._resolve(files):
            try:
                if files.look_up(file, key) is not None:
                    yield file, key
            except _DAMAGE:
                continue

    def write(self, files: Files, value: Any) -> tuple[dict[str, bytes], bytes]:
        """Return the companions and the skeleton with a value in each place that has one.

        If none has, it goes in the first place.
        """
        companions, skeleton = dict(files.companions), files.skeleton
        for file, key in list(self.find_stated(files)) or self._resolve(files)[:1]:
            if file == METADATA:
                self.write_metadata(model := onnx.ModelProto.FromString(skeleton), value)
                skeleton = model.SerializeToString()
                continue
            for position, path in enumerate(files.find_copies(file) or [file]):
                try:
                    new = self._patch(_parse(file, companions.get(path, b"{}")), key, value)
                except _DAMAGE:
                    if position:  # only the copy that is read has to give way
                        continue
                    new = self._patch({}, key, value)
                text = json.dumps(new, indent=2) if file.endswith(".json") else new
                companions[path] = text.encode()
        return companions, skeleton

    def _patch(self, old: Any, key: str, value: Any) -> Any:
        return self._write(old, value) if self._write else _with_key(old, key, value)

    def write_metadata(self, model: onnx.ModelProto, value: Any) -> None:
        """Set the fact's entry in a model's metadata."""
        key = next(key for file, key in self._places if file == METADATA)
        entries = [entry for entry in model.metadata_props if entry.key == key]
        new = self._patch(None, "", value)
        for entry in entries or [model.metadata_props.add(key=key)]:
            entry.value = new if isinstance(new, str) else json.dumps(new)
            if new is None:
                model.metadata_props.remove(entry)


def _parse_entry(text: str) -> Any:
    """Parse JSON; or a literal of Python's, as Ultralytics writes; or else take the text."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, RecursionError, MemoryError):
            return parse(text)
    return text


def _parse(file: str, data: bytes) -> Any:
    if file.endswith(".json"):
        with uncollected():  # a vocabulary is many small lists
            return json.loads(data or b"{}")
    return data.decode("utf-8-sig").replace("\r\n", "\n")


def _with_key(old: Any, key: str, value: Any) -> Any:
    first, _, rest = key.partition(".")
    return old | {first: _with_key(old.get(first) or {}, rest, value)} if key else value
