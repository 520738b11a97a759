"""Writing a model to the disk, as one file or as the folder that it came in."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping
from pathlib import Path

import onnx
from google.protobuf.message import EncodeError

from onnxcustom.atomic import writing_file, writing_folder
from onnxcustom.bundle import hub, ownership, storage
from onnxcustom.bundle.bundle import Bundle

LARGEST_FILE = onnx.checker.MAXIMUM_PROTOBUF
_SMALL = 1024
"""Bytes. Smaller tensors stay in the model, since the runtime's shape inference reads them."""
_PAGE = 4096


def destination(path: str | os.PathLike[str]) -> Path:
    """Check a path that a user gave for something to be written at."""
    if not isinstance(path, str | os.PathLike) or path == "" or hub.is_address(path):
        raise ValueError(f"path must be that of a file or a folder on the disk, not {path!r}.")
    return Path(path).expanduser()


def export(model: onnx.ModelProto, bundle: Bundle, path: Path) -> None:
    """Write `model`, which was made from `bundle`. It may lose the data of its tensors."""
    if bundle.graphs:
        raise ValueError(f"the model is the graphs {list(bundle.files)}, not one. Export them all.")
    if path.suffix.lower() != ".onnx":
        export_folder({bundle.path: model}, bundle, path)
    elif path.is_dir():
        raise IsADirectoryError(f"'{path}' is a folder, but its name is that of a model's file.")
    else:
        _export_file(model, path)


def _export_file(model: onnx.ModelProto, path: Path) -> None:
    whole = _serialize(model)
    data_path = f"{path.name}.data" if whole is None else ""
    ownership.check_file(path, data_path)
    if whole is None:
        with writing_folder(path.parent, key=path.name) as draft:
            _write_with_external_data(model, draft / path.name, data_path)
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        with writing_file(path) as file:
            file.write(whole)


def export_folder(models: Mapping[str, onnx.ModelProto], bundle: Bundle, folder: Path) -> None:
    """Write a model for each of a bundle's graphs, and its companions, whole or not at all."""
    wholes, data_paths = {}, {}
    for path, (_, data_path) in bundle.files.items():
        if data_path or (whole := _serialize(models[path])) is None:
            data_paths[path] = data_path or f"{posixpath.basename(path)}.data"
        else:
            wholes[path] = whole
    ownership.check_folder(folder, models, data_paths, bundle.companions)
    with writing_folder(folder, key=bundle.path) as draft:
        for path, data in {**bundle.companions, **wholes}.items():
            _make_parents(draft / path).write_bytes(data)
        for path, data_path in data_paths.items():
            _write_with_external_data(models[path], _make_parents(draft / path), data_path)


def _serialize(model: onnx.ModelProto) -> bytes | None:
    """Serialize a model; None if it is too large, which some versions of protobuf would not say."""
    if sum(len(tensor.raw_data) for tensor in _list_tensors(model)) > LARGEST_FILE:
        return None
    try:
        whole: bytes = model.SerializeToString()
    except (EncodeError, ValueError):
        return None
    return whole if len(whole) <= LARGEST_FILE else None


def _write_with_external_data(model: onnx.ModelProto, path: Path, data_path: str) -> None:
    """Write a model and its data. ``onnx.save`` refuses a name in the working directory."""
    with _make_parents(path.parent / data_path).open("wb") as file:
        for tensor in _list_tensors(model):
            if len(data := tensor.raw_data) > _SMALL:
                file.write(bytes(-file.tell() % _PAGE))  # so that a runtime can map it
                entries = {"location": data_path, "offset": file.tell(), "length": len(data)}
                file.write(data)
                storage.clear(tensor)
                tensor.data_location = tensor.EXTERNAL
                for key, value in entries.items():
                    tensor.external_data.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString())


def _list_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [h for h in storage.holders(model).values() if isinstance(h, onnx.TensorProto)]


def _make_parents(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path
