"""Reading a model from a proto, bytes or a path, with errors that say what is wrong with it."""

from __future__ import annotations

import os
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError

ModelLike = onnx.ModelProto | bytes | str | os.PathLike[str]


def load(model: ModelLike) -> tuple[onnx.ModelProto, Path | None]:
    """A private copy of the model, and the folder where its external data would be."""
    if isinstance(model, onnx.ModelProto):
        proto, folder, what = onnx.ModelProto(), None, "the model"
        proto.CopyFrom(model)
    elif isinstance(model, bytes):
        proto, folder, what = _parse(model, "the model"), None, "the model"
    elif isinstance(model, str | os.PathLike):
        path = Path(model).expanduser()
        what = f"the model file '{path}'"
        if path.is_dir():
            raise ValueError(f"'{path}' is a folder. Give the path of the .onnx file in it.")
        proto, folder = _parse(path.read_bytes(), what), path.parent
    else:
        raise TypeError(
            f"a model is an onnx.ModelProto, its bytes or its path, not {type(model).__name__}. "
            "Export it to ONNX first; from_sklearn does that for a scikit-learn estimator."
        )
    if not proto.graph.output or not proto.opset_import:
        missing = "opset" if proto.graph.output else "graph with outputs"
        raise ValueError(f"{what} has no {missing}: it is empty, truncated, or not an ONNX model.")
    return proto, folder


def _parse(data: bytes, what: str) -> onnx.ModelProto:
    if not data:
        raise ValueError(f"{what} is empty. Export or download it again.")
    if data.startswith(b"version https://git-lfs"):
        raise ValueError(f"{what} is a Git LFS pointer, not the model. Run 'git lfs pull'.")
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise ValueError(
            f"{what} is truncated, damaged, or not an ONNX model. Export or download it again."
        ) from error
