"""Running parts of a model on a few rows, to learn the sizes that its types do not tell."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from onnxcustom.compiler.pipeline import Stage, Target, run_passes
from onnxcustom.compiler.program import Program
from onnxcustom.data.rows import Rows
from onnxcustom.graph import Function, Value, Values

_ROWS = 5


class Sample:
    """A few rows for the inputs `data`."""

    def __init__(self, data: Values, rows: Rows) -> None:
        self._data = data
        chosen = np.arange(_ROWS) % len(rows)
        self.columns = replace(rows, fields={key: rows.fields[key] for key in data}).take(chosen)

    def probe(self, value: Value, count: int = _ROWS) -> np.ndarray:
        """Compute a value in inference mode, on the first `count` rows."""
        function = run_passes(Stage.FORWARD, Function(self._data, {"result": value}), Target())
        feeds = {key: array[:count] for key, array in self.columns.items()}
        return Program(function, Target())(feeds)["result"]
