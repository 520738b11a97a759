"""Digests that tell whether two runs are the same one.

They are taken of what the user gave, never of anything computed from it, so they do not change
with the platform or with the inside of this library. Stored checkpoints depend on them.
"""

from __future__ import annotations

import hashlib
import inspect
import json
import math
import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from numbers import Real
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import onnx
from google.protobuf.message import Message
from scipy import sparse

from onnxcustom.adapters import peft
from onnxcustom.bundle import storage, variants
from onnxcustom.bundle.loading import load
from onnxcustom.configurable import MODELS, Defaults, defaults_of, is_learner
from onnxcustom.data.containers import DatasetImage, DatasetSound, dataset_kind, is_clip, unwrapped
from onnxcustom.data.deferred import deferred
from onnxcustom.data.frames import column_names, to_array
from onnxcustom.data.nested import as_rows, is_nested, is_uneven
from onnxcustom.processors.text.tokenizing import tokenizer_files

_REMARKS = {"doc_string", "metadata_props", "producer_name", "producer_version", "value_info"}
"""Fields that mean nothing to training, and that may differ between two exports of a model."""
_CHUNK_ELEMENTS = 1 << 20


def of_parameters(
    owner: Any,
    ignored: Collection[str] = (),
    changed: Defaults = {},  # noqa: B006
    overrides: Mapping[str, Any] = {},
) -> dict[str, str]:
    """Digest each parameter that is not at its default, so that new ones can be added.

    `changed` has the defaults that a stored run began with, where today's are others.
    """
    defaults = {k: p.default for k, p in inspect.signature(type(owner)).parameters.items()}
    defaults |= defaults_of(owner, changed)
    digests = {}
    for name, value in owner.get_params(deep=False).items():
        if name not in ignored:
            plain, default = _plain(overrides.get(name, value), name, changed), defaults[name]
            if default is inspect.Parameter.empty or plain != _plain(default, name, changed):
                digests[name] = _digest(plain)
    return digests


def of_data(data: Any) -> str:
    """Digest an array, sparse matrix, DataFrame or dict of those, whatever its layout."""
    data = unwrapped(data) if dataset_kind(data) else data
    data = data.open() if isinstance(data, DatasetSound) else data
    if is_clip(data) and isinstance(data.get("bytes"), bytes):
        return hashlib.sha256(data["bytes"]).hexdigest()
    if isinstance(data, Mapping):
        return _digest({str(key): of_data(item) for key, item in data.items()})
    if sparse.issparse(data):
        matrix = data.tocsr()
        if not matrix.has_canonical_format:
            matrix = matrix.copy()
            matrix.sum_duplicates()
        parts = matrix.shape, matrix.indptr, matrix.indices, matrix.data
        return _digest([of_data(part) for part in parts])
    if hasattr(data, "__dask_graph__") and (by_block := deferred(data, "the data")) is not None:
        return _of_array(by_block)
    if (names := column_names(data)) is not None:
        return _digest([[str(name), _of_column(data[name])] for name in names])
    if isinstance(data, set | frozenset):  # whose order differs between processes
        return of_data(sorted(data, key=repr))
    if is_uneven(data) or (is_nested(data) and not isinstance(data, list | tuple)):
        rows = data if isinstance(data, list | tuple) else to_array(data, object).tolist()
        return _digest([of_data(row) for row in rows])
    if _has_no_text_form(data) or _differ_in_shape(data):
        return _digest([of_data(row) for row in as_rows(data)])
    if not isinstance(getattr(data, "dtype", None), np.dtype) or hasattr(data, "iloc"):
        data = to_array(data, object if _is_of_strings(data) else None)
    if data.dtype.names:
        return of_data({name: data[name] for name in data.dtype.names})
    return _of_array(data)


def _of_column(column: Any) -> str:
    return of_data(column) if _has_no_text_form(column) else _of_array(to_array(column))


def _has_no_text_form(data: Any) -> bool:
    """Tell whether the rows are sets, clips or a dataset's images, which ``str`` confuses."""
    is_column = isinstance(data, list | tuple) or len(getattr(data, "shape", ())) == 1
    rows = data.iloc[:1] if is_column and hasattr(data, "iloc") else data[:1] if is_column else ()
    if any(isinstance(row, set | frozenset | DatasetImage) for row in rows):
        return True
    firsts = [row[0] if isinstance(row, list | tuple) and row else row for row in rows]
    if not any(isinstance(x, str | os.PathLike) or is_clip(x) for x in firsts):
        return False
    rows = as_rows(data)  # clips may follow paths, and may come in pairs
    return any(is_clip(x) for row in rows for x in (row if type(row) in (list, tuple) else [row]))


def _differ_in_shape(data: Any) -> bool:
    """Tell whether data is a list of pictures or masks that could not be stacked."""
    rows = data if isinstance(data, list | tuple) else ()
    shapes = {x.size if hasattr(x, "getbands") else getattr(x, "shape", ()) for x in rows}
    return len(shapes - {()}) > 1


def _is_of_strings(data: Any) -> bool:
    """Tell whether data is strings, each of which would take the longest's room in an array."""
    return isinstance(data, list | tuple) and all(isinstance(item, str) for item in data)


def _digest(plain: Any) -> str:
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()


def _of_array(array: Any) -> str:
    """Read in chunks, since the array may be on the disk, and larger than the memory."""
    textual = array.dtype.kind in "OUST"
    dtype = np.dtype(np.int64) if array.dtype.kind in "iu" else array.dtype
    digest = hashlib.sha256(json.dumps(["text" if textual else dtype.name, array.shape]).encode())
    array = array if array.shape else np.atleast_1d(array)
    rows = max(1, _CHUNK_ELEMENTS // max(math.prod(array.shape[1:]), 1))
    for start in range(0, array.shape[0], rows):
        part = np.asarray(array[start : start + rows])
        if textual:
            digest.update("".join(f"{item}\0" for item in part.ravel().tolist()).encode())
        else:
            little = dtype.newbyteorder("<") if dtype.byteorder == ">" else dtype
            digest.update(np.ascontiguousarray(part, little).tobytes())
    return digest.hexdigest()


def _of_model(model: Any) -> Any:
    try:
        return _of_message(*load(model))
    except ValueError as error:
        with suppress(ValueError, TypeError):  # the folder of an encoder and its decoders
            return [_of_message(*load(file)) for file in variants.find_files(model)]
        raise error


def _plain(value: Any, name: str, changed: Defaults) -> Any:
    """Write the value of the parameter with this name as JSON."""
    if name == "tokenizer" and value is not None:
        return {k: hashlib.sha256(file).hexdigest() for k, file in tokenizer_files(value).items()}
    if name == "adapter" and value is not None:
        files = filter(Path.exists, map(peft.locate(value).joinpath, peft.FILES))
        return {file.name: hashlib.sha256(file.read_bytes()).hexdigest() for file in files}
    if isinstance(value, onnx.ModelProto | bytes | os.PathLike) or (
        isinstance(value, str) and name in MODELS
    ):
        return _of_model(value)
    if name == "model" and is_learner(value):
        return _of_message(value._as_bundle().to_onnx({}), None)
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, Real | np.bool_):
        return float(value).hex()
    if isinstance(value, Mapping) and name == "learning_rate":  # whose order counts
        return _plain(list(value.items()), name, changed)
    if isinstance(value, Mapping):
        return {str(key): _plain(item, name, changed) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return _plain(sorted(value), name, changed)
    if isinstance(value, list | tuple):
        return [_plain(item, name, changed) for item in value]
    if isinstance(value, np.ndarray):
        return _plain(value.tolist(), name, changed)
    if hasattr(value, "fit"):
        return "estimator"  # a teacher, which only its answers can describe
    if hasattr(value, "get_params"):
        return [type(value).__name__, of_parameters(value, (), changed)]
    return getattr(value, "__qualname__", None) or joblib.hash(value)


def _of_message(message: Any, origin: Path | None) -> Any:
    if isinstance(message, bytes):
        return message.hex()
    if not isinstance(message, Message):
        return message
    if isinstance(message, onnx.TensorProto):
        return [message.name, _of_array(storage.read(message.name, message, origin))]
    fields = {}
    for field, value in message.ListFields():
        if field.name == "opset_import":
            fields[field.name] = sorted({(entry.domain, entry.version) for entry in value})
        elif field.name not in _REMARKS and field.full_name != "onnx.GraphProto.name":
            items = [value] if isinstance(value, Message | str | bytes | Real) else value
            fields[field.name] = [_of_message(item, origin) for item in items]
    return _digest(fields)
