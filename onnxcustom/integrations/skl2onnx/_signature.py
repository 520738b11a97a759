"""The inputs that a converted model gets, from a sample of the data."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import sparse
from sklearn.compose import ColumnTransformer
from sklearn.impute import SimpleImputer

from onnxcustom.data.frames import column_names, columns_of, is_missing, to_array
from onnxcustom.integrations.skl2onnx._parts import parts_of, steps_of


@dataclass(frozen=True)
class Input:
    name: Any
    """The column's own name, of which skl2onnx makes an identifier."""
    dtype: np.dtype[Any]
    row: tuple[int, ...] = (1,)


def takes_columns(estimator: Any, sample: Any) -> bool:
    """Whether each column is to be an input, in place of one matrix of them all."""
    if column_names(sample) is not None and isinstance(steps_of(estimator)[0], ColumnTransformer):
        return True
    if column_names(sample) is None and (sparse.issparse(sample) or to_array(sample).ndim != 2):
        return False
    return any(_dtype(values).kind == "O" for _, values in _columns(sample))


def signatures(estimator: Any, sample: Any) -> Iterator[list[Input]]:
    """The inputs in the sample's own types, then in plainer ones: many operators have few types."""
    own = _by_column(estimator, sample) if takes_columns(estimator, sample) else [_whole(sample)]
    seen = []
    for kinds, dtype in (("", float), ("f", np.float32), ("fiub", float), ("fiub", np.float32)):
        cast = [replace(x, dtype=np.dtype(dtype)) if x.dtype.kind in kinds else x for x in own]
        if cast not in seen:
            seen.append(cast)
            yield cast


def _whole(sample: Any) -> Input:
    first = sample if sparse.issparse(sample) else to_array(sample)
    if first.ndim == 1 and _dtype(first).kind == "O":
        return Input("X", np.dtype(object), ())
    return Input("X", np.dtype(float if first.dtype == np.float64 else np.float32), first.shape[1:])


def _by_column(estimator: Any, sample: Any) -> list[Input]:
    """In the order of the estimator's own columns. One that it drops may be left out."""
    dtypes = {name: _dtype(values) for name, values in _columns(sample)}
    names = list(dtypes)
    if column_names(sample) is not None:
        names = list(getattr(estimator, "feature_names_in_", names))
    inputs = [Input(name, dtypes.get(name, np.dtype(np.float32))) for name in names]
    imputed = _imputed(estimator, names)
    return [
        replace(x, dtype=np.dtype(np.float32)) if x.dtype.kind in "iub" and x.name in imputed else x
        for x in inputs
    ]


def _imputed(estimator: Any, names: list[Any]) -> set[Any]:
    """The columns that may have NaN one day, though they are integers in the sample."""

    def imputes(step: Any) -> bool:
        return any(isinstance(part, SimpleImputer) for part in parts_of(step))

    first = steps_of(estimator)[0]
    if not isinstance(first, ColumnTransformer):
        return set(names) if imputes(first) else set()
    found = set()
    for _, step, chosen in first.transformers_:
        if imputes(step):
            listed = names[chosen] if isinstance(chosen, slice) else np.ravel(chosen).tolist()
            found |= {name if isinstance(name, str) else names[name] for name in listed}
    return found


def _columns(sample: Any) -> Iterator[tuple[Any, np.ndarray]]:
    if column_names(sample) is not None:
        return columns_of(sample)
    matrix = np.array(sample, object) if isinstance(sample, list) else to_array(sample)
    return ((f"x{i}", values) for i, values in enumerate(matrix.T))


def _dtype(values: np.ndarray) -> np.dtype[Any]:
    """The type of a column's input. Dates and the like can only be in a column that is dropped."""
    if values.dtype.kind in "OTU":
        present = [value for value in values.tolist() if not is_missing(value)]
        is_text = not present or any(isinstance(value, str) for value in present)
        return np.dtype(object if is_text else float)
    return values.dtype if values.dtype.kind in "fiub" else np.dtype(np.float32)
