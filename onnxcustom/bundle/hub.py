"""Paths of the form ``hf://[type/]owner/name[@revision][/path]``, fetched into the hub's cache."""

from __future__ import annotations

import glob
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import Any, TypeGuard

from onnxcustom.bundle import folders


def is_address(given: Any) -> TypeGuard[str]:
    return isinstance(given, str) and given.startswith("hf://")


@dataclass(frozen=True)
class Address:
    """A file or a folder in a repository of the Hugging Face hub."""

    repository: str
    revision: str | None
    path: str
    kind: str = "model"
    """The type of the repository."""

    @classmethod
    def parse(cls, text: str) -> Address:
        try:
            uri = _import_hub().parse_hf_uri(text.rstrip("/"))
        except ValueError as error:
            raise ValueError(
                f"{text!r} names no repository: {error} Write it as "
                "'hf://owner/name/onnx/model.onnx'."
            ) from error
        if uri.type == "bucket":
            raise ValueError(f"{text!r} is in a bucket, which has no cache. Download it first.")
        if ".." in uri.path_in_repo.split("/"):
            raise ValueError(f"{text!r} has '..' in it. Give the path from the repository's root.")
        return cls(uri.id, uri.revision, uri.path_in_repo, uri.type)

    def __str__(self) -> str:
        uri = _import_hub().HfUri(self.kind, self.repository, self.revision, self.path).to_uri()
        return str(uri).replace("hf://models/", "hf://", 1)

    def fetch(self, patterns: Iterable[str]) -> Path:
        """Download the files that match, and give the place of this address on the disk."""
        snapshot = _import_hub().snapshot_download(
            self.repository,
            repo_type=self.kind,
            revision=self.revision,
            allow_patterns=list(patterns),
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
            models = [name for name in self.list_files() if name.lower().endswith(".onnx")]
            raise FileNotFoundError(
                f"there is no file '{model}'. The repository's models are {models}."
            )
        below = len(PurePosixPath(model.path).parts) - len(PurePosixPath(self.path).parts)
        return path, path.parents[below - 1] if below else None, replace(self, path=own)

    def _find_only_model(self) -> str:
        start = posixpath.join(self.path, "")
        names = [name.removeprefix(start) for name in self.list_files() if name.startswith(start)]
        return folders.pick_only_model(names, str(self))

    def list_files(self) -> list[str]:
        """List the repository's files; or, if the hub does not answer, those in the cache."""
        hub = _import_hub()
        try:
            return list(
                hub.list_repo_files(self.repository, repo_type=self.kind, revision=self.revision)
            )
        except Exception:  # the client knows which failures the cache may stand in for
            snapshot = replace(self, path="").fetch([])
            files = (path for path in snapshot.rglob("*") if path.is_file())
            return [path.relative_to(snapshot).as_posix() for path in files]


def _import_hub() -> ModuleType:
    try:
        import huggingface_hub
        from huggingface_hub import parse_hf_uri  # noqa: F401
    except ImportError as error:
        raise ImportError(
            "an hf:// path needs huggingface_hub 1.13 or later. Install it with: "
            "pip install huggingface_hub --upgrade"
        ) from error
    return huggingface_hub
