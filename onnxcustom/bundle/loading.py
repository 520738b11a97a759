"""Reading a model from a proto, bytes, a file, a folder or a hub, with errors that say why not."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Protocol

import onnx
from google.protobuf.message import DecodeError

from onnxcustom.bundle import folders, hub, storage, validation
from onnxcustom.exceptions import UnsupportedModelError


class Learner(Protocol):
    """A fitted estimator of ours, which stands for its export. `Bundle.load` takes one."""

    def _as_bundle(self) -> Any: ...


ModelLike = onnx.ModelProto | bytes | str | os.PathLike[str] | Learner


def load(model: ModelLike) -> tuple[onnx.ModelProto, Path | None]:
    """Return a private copy of a model, and its path, beside which external data would be."""
    if isinstance(model, onnx.ModelProto):
        validation.check(model, "the model")
        proto = onnx.ModelProto()
        proto.CopyFrom(model)
        return proto, None
    if isinstance(model, bytes):
        return _parse(model, "the model"), None
    if isinstance(model, str | os.PathLike):
        path, _ = locate(model)
        return _read(path), path
    raise TypeError(
        f"a model is an onnx.ModelProto, its bytes or its path, not {type(model).__name__}. "
        "Export it to ONNX first; from_sklearn does that for a scikit-learn estimator. Only the "
        "fitted estimators of onnxcustom are taken as they are."
    )


def locate(model: str | os.PathLike[str]) -> tuple[Path, Path | None]:
    """Find a model's file on the disk; and the folder, if it is a folder that was given."""
    if hub.is_address(model):
        address = hub.Address.parse(model)
        path, given, beside = address.fetch_model()
        if locations := storage.list_external_files(_read(path)):
            beside.fetch_folder(locations)
        return path, given
    path = Path(model).expanduser()
    return (folders.find_model(path), path) if path.is_dir() else (path, None)


def _read(path: Path) -> onnx.ModelProto:
    return _parse(path.read_bytes(), f"the model file '{path}'")


def _parse(data: bytes, what: str) -> onnx.ModelProto:
    if not data:
        raise ValueError(f"{what} is empty. Get a whole copy of the file.")
    if data.startswith(b"version https://git-lfs"):
        raise ValueError(f"{what} is a Git LFS pointer, not the model. Run 'git lfs pull'.")
    try:
        proto = onnx.ModelProto.FromString(data)
    except DecodeError as error:
        if "MaxDepth" in str(error):
            raise UnsupportedModelError(validation.TOO_DEEP) from error
        raise ValueError(
            f"{what} is truncated, damaged, or not an ONNX model. Get a whole copy of the file."
        ) from error
    validation.check(proto, what)
    return proto
