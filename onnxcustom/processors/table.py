"""A table as X: an array or a frame, whose columns are dealt out to the model's inputs."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from scipy import sparse

from onnxcustom.analysis.inputs import row_axes, rows_first
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.data.arrays import as_numbers
from onnxcustom.data.frames import column_names, is_by_name
from onnxcustom.data.nested import check_even, shape_of
from onnxcustom.frontend.defaults import has_default
from onnxcustom.graph.types import Type
from onnxcustom.messages import brief, few
from onnxcustom.processors.base import Processor
from onnxcustom.processors.frame_columns import FrameColumns

RESHAPE = (
    "Reshape your data with X.reshape(-1, 1) if it has a single feature, "
    "or with X.reshape(1, -1) if it is a single sample."
)


class TableProcessor(Processor):
    """Takes whatever is not by input name yet."""

    def __init__(
        self, bundle: Bundle, max_length: int | None = None, constants: Collection[str] = ()
    ) -> None:
        super().__init__(bundle, max_length, constants)
        axes = row_axes(self.types)
        self._columns = FrameColumns(bundle)
        self._row_types = {
            name: rows_first(known, axes[name])
            for name, known in self.types.items()
            if known.shape != () and name not in constants
        }
        self._widths = {name: width_of(known) for name, known in self._row_types.items()}
        self._optional = {name for name, known in self.types.items() if has_default(name, known)}

    def read(self, X: Any, y: Any = None) -> Mapping[str, Any] | None:
        if is_by_name(X):
            return None
        if not (widths := self._wanted(X)):
            raise ValueError("constants has a value for every input, which leaves none for X.")
        if column_names(X) is not None:
            return self._columns.deal(X, widths)
        return self._by_position(X, widths) if len(widths) > 1 else dict.fromkeys(widths, X)

    def picks_by_name(self, X: Any) -> bool:
        """Tell whether X is a frame with a column for each input, so that others play no part."""
        if column_names(X) is None:
            return False
        return len(self._columns.named(X, widths := self._wanted(X))) == len(widths)

    def required_ranks(self) -> dict[str, int | None]:
        """Return the declared rank of each input that X has to fill."""
        types = {k: known for k, known in self._row_types.items() if k not in self._optional}
        return {k: None if known.shape is None else len(known.shape) for k, known in types.items()}

    def _wanted(self, X: Any) -> dict[str, int]:
        """Return the widths of the inputs that an array or a frame has to fill."""
        widths = self._widths
        if not self._optional:
            return widths
        if all(widths.values()) and shape_of(X)[1:] == (sum(widths.values()),):
            return widths
        absent = self._optional.difference(column_names(X) or ())
        return {name: width for name, width in widths.items() if name not in absent} or widths

    def _by_position(self, X: Any, widths: Mapping[str, int]) -> dict[str, Any]:
        if not hasattr(X, "__dask_graph__"):
            check_even(X, "X")
            X = X.tocsr() if sparse.issparse(X) else np.asarray(X)
        if not all(widths.values()) or X.shape[1:] != (sum(widths.values()),):
            types = {name: self.types[name] for name in widths}
            raise ValueError(
                f"the model has the inputs {brief(str(types))}, which an array of shape "
                f"{X.shape} does not fill. Pass a dict of arrays by input name, or a DataFrame."
            )
        edges = np.cumsum([0, *widths.values()])
        return {name: X[:, edges[i] : edges[i + 1]] for i, name in enumerate(widths)}


def width_of(known: Type) -> int:
    """Count how many columns an input takes; 0 if that is not fixed."""
    dims: Any = (None,) if known.shape is None else known.shape[1:]
    return math.prod(dims) if all(isinstance(d, int) for d in dims) else 0


def as_matrix(X: Any) -> Any:
    """Return X as the numbers that a new `MLP` takes."""
    if is_by_name(X):
        if set(X) != {"X"}:
            raise ValueError(f"MLP has one input, 'X', but got {few(X)}. Pass a matrix.")
        X = X["X"]
    check_even(X, "X")
    array = as_numbers(X, "X")
    if array.ndim != 2:
        advice = RESHAPE if array.ndim < 2 else "Flatten each row."
        raise ValueError(f"Expected a 2D array for MLP, got the shape {array.shape}. {advice}")
    if array.shape[1] == 0:
        raise ValueError(
            f"Found array with 0 feature(s) (shape={array.shape}) while a minimum of 1 is required."
        )
    return array
