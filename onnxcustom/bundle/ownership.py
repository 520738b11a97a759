"""Which of the files that an export would replace are its model's own.

No file says whose it is, so that is told from what lies there: the earlier model by its tensors,
its data by what the graphs refer to, and a companion by the models that would read it.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import DecodeError

from onnxcustom.atomic import not_ours
from onnxcustom.bundle import folders, storage
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.config import LABEL_COUNTS, TIMM_LABELS

_ADDED = re.compile(r"^(base\.)*(head|images)[./]|[./]lora_|^same_targets_and_labels_")
"""The names of what the recipes add to a model."""
_VARIANT = re.compile(r"[_.-](b?fp?16|q?u?int\d|quant|q\d|bnb4|O\d|optimized).*")
"""What the name of a quantized or an optimized copy ends in."""
_LAST_LAYER = 2
"""The tensors that grow with the classes: a matrix and a bias."""
_FITTED_OPERATORS = ("Linear", "SVM", "TreeEnsemble")
"""How the operators begin that hold what they have learned in attributes."""
_LABELS = ("id2label", "label2id", "problem_type", *LABEL_COUNTS, *TIMM_LABELS)
_IDENTITY = ("model_type", "_name_or_path", "num_hidden_layers")
_OTHER_FORMATS = (
    "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin",
    "pytorch_model.bin.index.json", "tf_model.h5", "flax_model.msgpack",
)  # fmt: skip
"""Models that transformers reads with the configuration beside them."""


def check_file(path: Path, data_path: str) -> None:
    """Raise unless a model may be written at a path that the user named, with any data file."""
    check_not_cached(path)
    if data_path:
        _check_data(path.parent / data_path, path, _read_model(path))


def check_folder(
    folder: Path,
    models: Mapping[str, onnx.ModelProto],
    data_paths: Mapping[str, Sequence[str]],
    companions: Mapping[str, bytes],
) -> None:
    """Raise unless all that a model's graphs and files would replace in a folder is its own."""
    paths = [folder / name for name in models]
    for name, path in zip(models, paths):
        check_not_cached(path)
        earlier = _read_model(path)
        if path.is_file() and (earlier is None or not _is_same_model(earlier, models[name])):
            raise not_ours(path, "another model")
        for data_path in data_paths.get(name, ()):
            _check_data(path.parent / data_path, path, earlier)
    changed = [folder / k for k, data in companions.items() if _would_change(folder / k, data)]
    if not changed:
        return
    own = {
        _resolve_entry(file) for path in paths for file in folders.find_companions(path, folder)[1]
    }
    for file in changed:
        if file.name == "config.json" and file.parent in (folder, *(p.parent for p in paths)):
            is_own = _is_same_config(file, companions[file.relative_to(folder).as_posix()])
        else:
            is_own = _resolve_entry(file) in own
        if not (is_own and any(map(Path.is_file, paths))):
            raise not_ours(file, "another model's or program's")
    entries = {_resolve_entry(file): file for file in changed}
    for other in _list_readers(folder):
        if not any(_leads_to(other, path) for path in paths):
            for read in folders.find_companions(other)[1]:
                if shared := entries.get(_resolve_entry(read)) or entries.get(read.resolve()):
                    raise not_ours(shared, f"also read by '{other}'")


def find_stale(folder: Path, bundle: Bundle, data_paths: Mapping[str, Sequence[str]]) -> list[str]:
    """List what an earlier export has left in a folder, and this one has to take away.

    Raise for another file that would stay, and would change how the model is read.
    """
    stale, path = [], folder / bundle.path
    for name in bundle.files:
        earlier, beside = _read_model(folder / name), Path(name).parent
        for data in {*(storage.list_external_files(earlier) if earlier else ())}:
            if folders.is_inside(data) and data not in data_paths.get(name, ()):
                with suppress(FileExistsError):  # another model reads it
                    _check_data(folder / beside / data, folder / name, earlier)
                    stale.append((beside / data).as_posix())
    if not path.is_file():
        return stale
    found = folders.read_layout(path, folder)[1]
    left = {name: data for name, data in found.items() if name not in bundle.companions}
    is_alone = not any(
        _resolve_entry(other) != _resolve_entry(path) for other in _list_readers(folder)
    )
    made = _find_made(replace(bundle, companions=left)) if is_alone else []
    for name in left.keys() - made if bundle.companions else ():
        joined = replace(bundle, companions={**bundle.companions, name: left[name]})
        if bundle.config.list_differences(joined.config):
            raise FileExistsError(
                f"'{folder / name}' would stay, and change how the model is read, which did not "
                "come with it. Nothing was written. Choose another folder, or move that file away."
            )
    return stale + made


def _find_made(left: Bundle) -> list[str]:
    """Find the files that hold nothing but what an export writes where the source has none."""
    config, made = left.config, dict[str, bytes]()
    for facts in (["max_tokens"], ["pooling", "pooling_width", "modules"]):
        if all(values := {fact: config.get(fact) for fact in facts}.values()):
            files = replace(left, companions={}).with_config(**dict(zip(facts, values))).companions
            made |= files if files.items() <= left.companions.items() else {}
    return list(made)


def _list_readers(folder: Path) -> list[Path]:
    """List the models in a folder, of any format, that may read its configuration."""
    others = (folder / name for name in _OTHER_FORMATS)
    return [path for path in (*folders.list_models(folder), *others) if path.is_file()]


def list_variants(folder: Path, name: str) -> list[str]:
    """List a folder's other files of the model `name`: those of another precision or format."""
    path, stem = folder / name, _VARIANT.sub("", Path(name).stem)
    return sorted(
        other.relative_to(folder).as_posix()
        for other in _list_readers(folder)
        if other.name in _OTHER_FORMATS or _VARIANT.sub("", other.stem) == stem
        if not _leads_to(other, path) and other.parent in (folder, path.parent)
    )


def check_not_cached(path: Path) -> None:
    """Raise for a path in a hub's snapshot, which every program takes for the published model."""
    for parent in _resolve_entry(path).parents:
        if parent.name == "snapshots" and parent.parent.name.startswith("models--"):
            raise FileExistsError(
                f"'{path}' is in the hub's cache, where it would pass for the published model. "
                "Nothing was written. Choose another folder."
            )


def _check_data(data: Path, path: Path, earlier: onnx.ModelProto | None) -> None:
    """Raise if a data file exists, unless the model that is being replaced is its only reader."""
    if not data.is_file():
        return
    # A model's data lies in its own folder or below it.
    places = {path.parent.resolve(), *_resolve_entry(data).parents[:3]}
    for other in sorted(model for place in places for model in folders.list_models(place, 1)):
        if not _leads_to(other, path) and _refers_to(_read_model(other), other, data):
            raise not_ours(data, f"the external data of '{other}'")
    if not _refers_to(earlier, path, data):
        raise not_ours(data, f"not the external data of '{path}'")


def _refers_to(model: onnx.ModelProto | None, path: Path, data: Path) -> bool:
    names = [] if model is None else storage.list_external_files(model)
    return any(_leads_to(path.parent / name, data) for name in names)


def _resolve_entry(path: Path) -> Path:
    """Return the place that a rename replaces: a link to a file is not followed."""
    return path.parent.resolve() / path.name


def _leads_to(path: Path, target: Path) -> bool:
    """Tell whether replacing `target` changes what is read at `path`."""
    return _resolve_entry(target) in (_resolve_entry(path), Path(os.path.realpath(path)))


def _read_model(path: Path) -> onnx.ModelProto | None:
    try:
        model = onnx.ModelProto.FromString(path.read_bytes())
    except (OSError, DecodeError):
        return None
    return model if model.HasField("graph") else None


def _is_same_model(old: onnx.ModelProto, new: onnx.ModelProto) -> bool:
    """Tell whether two models have the same tensors, but for what training and recipes change."""
    before, after = dict(_list_base_tensors(old)), dict(_list_base_tensors(new))
    had, has = {*before, *_list_fitted_operators(old)}, {*after, *_list_fitted_operators(new)}
    # A head takes the place of the layers after the tensor that it reads.
    is_cut = (had < has and _has_head(old)) or (has < had and _has_head(new))
    shared = before.keys() & after.keys()
    resized = [name for name in shared if before[name] != after[name]]
    if not (is_cut or had == has) or len(resized) > _LAST_LAYER:
        return False
    matrices = [name for name in resized if sum(n > 1 for n in before[name][1:]) > 1]
    changes = [m != n for name in matrices for m, n in zip(before[name], after[name])]
    if sum(changes) > 1:  # more classes change one axis of one matrix
        return False
    if len(resized) < len(shared):
        return True
    return old.producer_name == new.producer_name and _list_inputs(old) == _list_inputs(new)


def _list_base_tensors(model: onnx.ModelProto) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield the name, and the type and shape, of each weight that no recipe has made."""
    if model.producer_name == "onnxcustom":  # an MLP, which is all a recipe's
        return
    holders = storage.holders(model)
    nodes = (node for scope in storage.scopes(model) for node in scope.node)
    # An exporter stores equal weights once, and training parts them.
    copies = {
        x.output[0]: holders[x.input[0]]
        for x in nodes
        if x.op_type == "Identity" and x.input[0] in holders
    }
    for name, tensor in (copies | holders).items():
        is_array = isinstance(tensor, onnx.TensorProto) and tensor.dims
        if is_array and tensor.data_type != tensor.INT64 and not _ADDED.search(name):
            yield re.sub(r"^(base\.)+", "", name), (tensor.data_type, *tensor.dims)


def _list_fitted_operators(model: onnx.ModelProto) -> set[str]:
    return {n.op_type for n in model.graph.node if n.op_type.startswith(_FITTED_OPERATORS)}


def _has_head(model: onnx.ModelProto) -> bool:
    return any(tensor.name.startswith("head.") for tensor in model.graph.initializer)


def _list_inputs(model: onnx.ModelProto) -> list[tuple[str, list[int]]]:
    stored = {tensor.name for tensor in model.graph.initializer}
    fed = (x for x in model.graph.input if x.name not in stored)
    return [(x.name, [dim.dim_value for dim in x.type.tensor_type.shape.dim]) for x in fed]


def _would_change(path: Path, data: bytes) -> bool:
    if not path.is_file() or (old := path.read_bytes()) == data:
        return False
    return (content := _parse_json(old)) is None or content != _parse_json(data)


def _is_same_config(path: Path, data: bytes) -> bool:
    """Tell whether a config.json is the one in `data`, perhaps with other labels or settings."""
    old, new = _parse_json(path.read_bytes()), _parse_json(data)
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return False
    keeps_all = all(key in new or key in _LABELS for key in old)
    is_told = keeps_all or "model_type" in old
    return is_told and all(old.get(key) == new.get(key) for key in _IDENTITY)


def _parse_json(data: bytes) -> Any:
    try:
        return json.loads(data)
    except ValueError:
        return None
