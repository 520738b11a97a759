"""Writing a model to the disk, as one file or as the folder that it came in."""

from __future__ import annotations

import math
import os
import posixpath
import re
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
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
_LARGEST_CHUNK = 2 * 10**9
"""Bytes. A browser cannot hold a larger file in one buffer."""
_TYPE_SUFFIX = re.compile(r"(_(fp16|int8|uint8|quantized|q\d+(f16)?|bnb4))?\.onnx$")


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
            _write_with_external_data(model, draft / path.name, [data_path])
    else:
        path.parent.mkdir(parents=True, exist_ok=True)
        with writing_file(path) as file:
            file.write(whole)


def export_folder(models: Mapping[str, onnx.ModelProto], bundle: Bundle, folder: Path) -> None:
    """Write a model for each of a bundle's graphs, and its companions, whole or not at all."""
    wholes, data_paths = {}, {}
    for path, (_, data_path) in bundle.files.items():
        stated = _count_data_files(bundle, path)
        if not (data_path or stated) and (whole := _serialize(models[path])) is not None:
            wholes[path] = whole
        elif stated is None:
            data_paths[path] = [data_path or f"{posixpath.basename(path)}.data"]
        else:
            name, size = posixpath.basename(path), _count_bytes(models[path])
            count = max(stated, math.ceil(size / _LARGEST_CHUNK), 1)
            data_paths[path] = [f"{name}_data{f'_{i}' * bool(i)}" for i in range(count)]
            bundle = (
                bundle if count == stated else bundle.with_config(transformers_js={name: count})
            )
    ownership.check_folder(folder, models, data_paths, bundle.companions)
    stale = ownership.find_stale(folder, bundle, data_paths)
    with writing_folder(folder, key=bundle.path, remove=stale) as draft:
        for path, data in {**bundle.companions, **wholes}.items():
            _make_parents(draft / path).write_bytes(data)
        for path, names in data_paths.items():
            _write_with_external_data(models[path], _make_parents(draft / path), names)


def _count_data_files(bundle: Bundle, path: str) -> int | None:
    """Read how many data files transformers.js fetches for a graph; None if it is not for that."""
    if not isinstance(settings := bundle.config.get("transformers_js"), dict):
        return None
    stated, name = settings.get("use_external_data_format"), posixpath.basename(path)
    if isinstance(stated, dict):  # by the file, or by its name without the type's suffix
        stated = stated.get(name, stated.get(_TYPE_SUFFIX.sub("", name)))
    return max(int(stated), 0) if isinstance(stated, int) else 0


def _count_bytes(model: onnx.ModelProto) -> int:
    return sum(len(tensor.raw_data) for tensor in _list_tensors(model))


def _serialize(model: onnx.ModelProto) -> bytes | None:
    """Serialize a model; None if it is too large, which some versions of protobuf would not say."""
    if _count_bytes(model) > LARGEST_FILE:
        return None
    try:
        whole: bytes = model.SerializeToString()
    except (EncodeError, ValueError):
        return None
    return whole if len(whole) <= LARGEST_FILE else None


def _write_with_external_data(model: onnx.ModelProto, path: Path, names: Sequence[str]) -> None:
    """Write a model and its data files. ``onnx.save`` refuses a name in the working directory."""
    with ExitStack() as stack:
        files = {k: stack.enter_context(_make_parents(path.parent / k).open("wb")) for k in names}
        for tensor in _list_tensors(model):
            if len(data := tensor.raw_data) > _SMALL:
                name, file = min(files.items(), key=lambda item: item[1].tell())
                file.write(bytes(-file.tell() % _PAGE))  # so that a runtime can map it
                entries = {"location": name, "offset": file.tell(), "length": len(data)}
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
