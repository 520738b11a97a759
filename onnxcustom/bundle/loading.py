"""Reading a model from a proto, bytes, a file, a folder or a hub, with errors that say why not."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from onnxcustom.bundle import folders, hub, storage, validation, wire
from onnxcustom.bundle.duplicates import Duplicates
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.graph.types import numpy_dtype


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
        return _parse(path.read_bytes(), _named(path)), path
    raise TypeError(
        f"a model is an onnx.ModelProto, its bytes or its path, not {type(model).__name__}. "
        "Export it to ONNX first; from_sklearn does that for a scikit-learn estimator. Only the "
        "fitted estimators of onnxcustom are taken as they are."
    )


def load_apart(
    path: Path, earlier: Duplicates | None = None
) -> tuple[onnx.ModelProto, dict[int, np.ndarray]]:
    """Read a model's file, and straight into arrays its large initializers, by their positions.

    Those are left without data in the model. An `earlier` array stands for an equal one.
    """
    arrays = {}
    with path.open("rb") as file:
        data, spans = wire.read_without_weights(file)
        proto = _parse(data, _named(path))
        for position, (start, end) in spans.items():
            tensor = proto.graph.initializer[position]
            stored = storage.read_bytes(file, start, end - start)
            if _is_plain(tensor, len(stored)):
                array = stored.view(numpy_dtype(tensor.data_type)).reshape(tensor.dims)
                arrays[position] = array if earlier is None else earlier.first(array)
            else:
                tensor.raw_data = stored.tobytes()
    return proto, arrays


def _is_plain(tensor: onnx.TensorProto, size: int) -> bool:
    """Tell whether so many bytes of raw data are a sound tensor, as NumPy would lay it out."""
    kind, dims = tensor.data_type, tensor.dims
    if not tensor.UNDEFINED < kind < tensor.BFLOAT16 or kind == tensor.STRING:
        return False
    is_whole = not (storage.is_external(tensor) or tensor.HasField("segment"))
    fills = min(dims, default=0) > 0 and math.prod(dims) * numpy_dtype(kind).itemsize == size
    return is_whole and fills and size >= wire.LARGE


def locate(model: str | os.PathLike[str]) -> tuple[Path, Path | None]:
    """Find a model's file on the disk; and the folder, if it is a folder that was given."""
    if hub.is_address(model):
        address = hub.Address.parse(model)
        path, given, beside = address.fetch_model()
        with path.open("rb") as file:
            outline = _parse(wire.read_without_weights(file)[0], _named(path))
        if locations := storage.list_external_files(outline):
            beside.fetch_folder(locations)
        return path, given
    path = Path(model).expanduser()
    return (folders.find_model(path), path) if path.is_dir() else (path, None)


def _named(path: Path) -> str:
    return f"the model file '{path}'"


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
