"""Paths of the form ``hf://owner/name[@revision][/path]``, fetched into the hub's own cache."""

from __future__ import annotations

import glob
import posixpath
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any, TypeGuard
from urllib.parse import unquote

from onnxcustom.bundle import folders

_ADDRESS = re.compile(r"hf://([^/@]+/[^/@]+)(?:@(refs/pr/\d+|[^/]+))?(?:/(.*?))?/?")


def is_address(given: Any) -> TypeGuard[str]:
    return isinstance(given, str) and given.startswith("hf://")


@dataclass(frozen=True)
class Address:
    """A file or a folder in a repository of the Hugging Face hub."""

    repository: str
    revision: str | None
    path: str

    @classmethod
    def parse(cls, text: str) -> Address:
        if (found := _ADDRESS.fullmatch(text)) is None:
            raise ValueError(
                f"{text!r} names no repository. Write it as 'hf://owner/name/onnx/model.onnx'."
            )
        repository, revision, path = found.groups()
        return cls(repository, revision and unquote(revision), path or "")

    def __str__(self) -> str:
        revision = f"@{self.revision}" if self.revision else ""
        return f"hf://{self.repository}{revision}/{self.path}".rstrip("/")

    def fetch(self, patterns: Iterable[str]) -> Path:
        """Download the files that match, and give the place of this address on the disk."""
        snapshot = _import_hub().snapshot_download(
            self.repository, revision=self.revision, allow_patterns=list(patterns)
        )
        return Path(snapshot, self.path)

    def fetch_folder(self, names: Iterable[str]) -> Path:
        """Download these files of the folder at this address."""
        return self.fetch(glob.escape(posixpath.join(self.path, name)) for name in names)

    def fetch_model(self) -> tuple[Path, Path | None, Address]:
        """Download the model at this address, and its companions.

        Gives its file, the place of this address if it is a folder's, and the address of the
        folder in which its external data would be.
        """
        model = self
        if not self.path.lower().endswith(".onnx"):
            model = replace(self, path=posixpath.join(self.path, self._find_only_model()))
        own = posixpath.dirname(model.path)
        places = {glob.escape(place) for place in (own, posixpath.dirname(own), self.path)}
        companions = [posixpath.join(at, name) for at in places for name in folders.COMPANIONS]
        path = model.fetch([glob.escape(model.path), *companions])
        if not path.is_file():
            models = [name for name in self._list_files() if name.lower().endswith(".onnx")]
            raise FileNotFoundError(
                f"there is no file '{model}'. The repository's models are {models}."
            )
        below = len(PurePosixPath(model.path).parts) - len(PurePosixPath(self.path).parts)
        return path, path.parents[below - 1] if below else None, replace(self, path=own)

    def _find_only_model(self) -> str:
        start = posixpath.join(self.path, "")
        names = [name.removeprefix(start) for name in self._list_files() if name.startswith(start)]
        return folders.pick_only_model(names, str(self))

    def _list_files(self) -> list[str]:
        return list(_import_hub().list_repo_files(self.repository, revision=self.revision))


def _import_hub() -> ModuleType:
    try:
        import huggingface_hub
    except ImportError as error:
        raise ImportError(
            "an hf:// path needs huggingface_hub. Install it with: pip install huggingface_hub"
        ) from error
    return huggingface_hub
