"""Hugging Face datasets, and the nested columns of polars and Arrow, as lists, arrays and frames.

Every argument with rows passes through `unwrapped`, so other code knows only the plain forms.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxcustom.data.frames import column_names, is_by_name, to_array

_STREAMED = (
    "a streamed dataset gives single rows, which would be taken for batches. Load it without "
    "streaming=True; or pass batches, as in "
    "((b['text'], b['label']) for b in dataset.iter(batch_size=32))."
)
_SPLITS = "a DatasetDict holds several splits. Pass one of them, such as dataset['train']."
_REFUSED = {
    "IterableDataset": _STREAMED,
    "IterableColumn": _STREAMED,
    "DatasetDict": _SPLITS,
    "IterableDatasetDict": _SPLITS,
}


@dataclass(frozen=True, repr=False)
class DatasetImage:
    """An image in a dataset. It is decoded when it is needed, as all may not fit in memory."""

    column: Any
    row: int

    def open(self) -> Any:
        return self.column[self.row]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.asarray(self.open(), dtype)

    def __repr__(self) -> str:
        return f"row {self.row} of the column {self.column.column_name}"


@dataclass(frozen=True)
class DatasetSound:
    """A clip in a dataset's audio column, whose `table` has the format "arrow"."""

    table: Any
    row: int

    def open(self) -> dict[str, Any] | None:
        """Read the ``bytes`` and the ``path`` that are stored, without decoding them."""
        entry: dict[str, Any] | None = self.table[self.row].column(0)[0].as_py()
        return entry


def is_clip(item: Any) -> bool:
    """Tell whether a row is a clip of sound, in one of the forms that datasets have."""
    if isinstance(item, Mapping):
        return item.keys() >= {"array", "sampling_rate"} or item.keys() == {"bytes", "path"}
    return isinstance(item, DatasetSound)


def unwrapped(data: Any) -> Any:
    """Convert a dataset to a frame, and its column or a nested one to a list or an array.

    So are the values of a dict. Anything else is returned as it is.
    """
    if (kind := dataset_kind(data)) in _REFUSED:
        raise ValueError(_REFUSED[kind])
    if kind == "Dataset":
        return _of_dataset(data)
    if kind == "Column":
        return _of_dataset_column(data)
    if is_by_name(data):
        parts = {name: unwrapped(part) for name, part in data.items()}
        return data if all(parts[name] is part for name, part in data.items()) else parts
    return _of_nested(data) if _is_nested_column(data) else data


def dataset_kind(data: Any) -> str | None:
    """Name the class of the ``datasets`` package that data is, without importing that."""
    bases = (base for base in type(data).__mro__ if base.__module__.startswith("datasets."))
    return next((b.__name__ for b in bases if b.__name__ in ("Dataset", "Column", *_REFUSED)), None)


def nested_inputs(X: Any, names: Collection[str]) -> Any:
    """Take a model's inputs out of a frame that has lists for them, as a tokenized dataset does."""
    columns = {name: X[name] for name in column_names(X) or () if name in names}
    firsts = (row for column in columns.values() for row in python_rows(column[:1]))
    if not any(isinstance(row, list | np.ndarray) for row in firsts):
        return X
    return {name: _of_nested(column) for name, column in columns.items()}


def python_rows(column: Any) -> list[Any]:
    """List the rows of an array, a column or a frame, with lists and dicts as Python's own."""
    if _is_nested_column(column):
        return list(column.to_pylist() if hasattr(column, "to_pylist") else column.to_list())
    if not hasattr(column, "iloc") and (names := column_names(column)):
        parts = [column[name] for name in names]
        if any(map(_is_nested_column, parts)):
            return list(map(list, zip(*map(python_rows, parts))))
    rows = list(to_array(column, object).tolist())
    return rows if isinstance(column, np.ndarray) and column.ndim > 1 else list(map(_plain, rows))


def _plain(value: Any, in_struct: bool = False) -> Any:
    """Undo pandas' reading of Arrow's lists as arrays. A row of numbers may stay an array."""
    if isinstance(value, np.ndarray) and (in_struct or value.dtype == object):
        value = value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item, True) for key, item in value.items()}
    if isinstance(value, list) and value and not isinstance(value[0], str | int | float):
        return [_plain(item, in_struct) for item in value]
    return value


def _is_nested_column(data: Any) -> bool:
    if column_names(data) is not None or isinstance(data, Mapping):
        return False
    if hasattr(data, "to_pylist"):
        return bool(getattr(data.type, "storage_type", data.type).num_fields)
    return hasattr(data, "to_list") and getattr(data.dtype, "is_nested", bool)()


def _of_nested(column: Any) -> Any:
    """Stack vectors and images into an array. Lists of ids stay lists, even if of one length."""
    with suppress(ValueError, IndexError):
        first = np.array(python_rows(column[:1])[0])
        if first.size and (
            first.dtype.kind == "f" or (first.dtype.kind in "iu" and first.ndim > 1)
        ):
            return _stacked(np.asarray(column))
    return python_rows(column)


def _stacked(rows: Any) -> np.ndarray:
    rows = np.asarray(rows)
    if rows.dtype == object and not rows.ndim:
        raise ValueError("a row is missing")
    return np.stack(list(map(_stacked, rows))) if rows.dtype == object else rows


def _of_dataset(dataset: Any) -> Any:
    import pandas as pd  # datasets needs it

    if dataset.format["type"] == "custom":
        columns = {name: _of_transformed(rows) for name, rows in dataset[:].items()}
    else:
        shown = dataset.format["columns"]
        names = dataset.column_names if dataset.format["output_all_columns"] else shown
        columns = {name: _of_dataset_column(dataset.with_format(None)[name]) for name in names}
    return pd.DataFrame(
        {k: list(x) if getattr(x, "ndim", 1) > 1 else x for k, x in columns.items()}
    )


def _of_dataset_column(column: Any) -> Any:
    """Read what is stored, whatever the format, which only chooses a type. A transform counts."""
    source, name = column.source, column.column_name
    if dataset_kind(source) == "Column":
        return [row and row[name] for row in _of_dataset_column(source)]
    if source.format["type"] == "custom":
        return _of_transformed(column[:])
    own, feature = source.select_columns(name), column.features
    if type(feature).__name__ == "Image" and feature.decode:
        images = own.with_format(None)[name]
        return [DatasetImage(images, row) for row in range(len(own))]
    if type(feature).__name__ == "Audio":
        table = own.with_format("arrow")
        return [DatasetSound(table, row) for row in range(len(own))]
    if not _is_of_numbers(feature):
        return own.with_format(None)[:][name]
    stored = own.with_format("arrow")[:][name]
    return _of_nested(stored) if _is_nested_column(stored) else to_array(stored)


def _is_of_numbers(feature: Any) -> bool:
    while hasattr(feature, "feature"):
        feature = feature.feature
    return str(getattr(feature, "dtype", "")).startswith(("float", "double", "int", "uint", "bool"))


def _of_transformed(rows: Any) -> Any:
    """Convert what a dataset's transform gives, which may be PyTorch's tensors."""
    if hasattr(rows, "shape"):
        return np.asarray(rows)
    rows = [np.asarray(row) if hasattr(row, "shape") else row for row in rows]
    shapes = {getattr(row, "shape", None) for row in rows}
    return np.stack(rows) if len(shapes) == 1 and None not in shapes else rows
