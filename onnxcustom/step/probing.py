"""Running parts of a model on a few rows, where its types do not tell enough."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxcustom.compiler.pipeline import Stage, Target, run_passes
from onnxcustom.compiler.program import Program
from onnxcustom.data.rows import BATCH, Rows
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.graph import Function, Node, Value
from onnxcustom.graph.builder import nodes_of

Values = Mapping[str, Value]
MAX_EXPORTED_ROWS = 1_000_000
"""Twice as many rows are made up, whatever the data has."""


class Sample:
    """A few rows for the inputs `data`, of a model that was exported for `exported_rows`."""

    def __init__(self, data: Values, rows: Rows, exported_rows: int) -> None:
        if exported_rows > MAX_EXPORTED_ROWS:
            raise UnsupportedModelError(
                f"the model was exported for batches of {exported_rows:,} rows, and the limit is "
                f"{MAX_EXPORTED_ROWS:,}. Export it with a dynamic first axis."
            )
        self._data, self._exported_rows = data, exported_rows
        chosen = np.arange(2 * max(exported_rows, 2) + 1) % len(rows)
        self._columns = replace(rows, fields={key: rows.fields[key] for key in data}).take(chosen)

    def probe(self, value: Value, count: int | None = None) -> np.ndarray:
        """A value in inference mode, on the first `count` rows or on all."""
        return self._run(self._data, value, [slice(count)])[0]

    def _run(self, data: Values, value: Value, parts: list[slice]) -> list[np.ndarray]:
        function = run_passes(Stage.FORWARD, Function(dict(data), {"result": value}), Target())
        program = Program(function, Target())
        feeds = ({key: array[part] for key, array in self._columns.items()} for part in parts)
        return [program(feed)["result"] for feed in feeds]

    def check_any_batch(
        self, value: Value, as_exported: Callable[[Values], Value], freed: Sequence[Node]
    ) -> None:
        """Raise unless a value gives for two batches at once what the export gives for each."""
        rows = self._exported_rows
        fixed = {k: Value(v.type.with_shape([rows, *v.shape[1:]])) for k, v in self._data.items()}
        parts = self._run(fixed, as_exported(fixed), [slice(rows), slice(rows, 2 * rows)])
        expected = np.concatenate([part.ravel() for part in parts])
        try:
            found = self.probe(value, 2 * rows).ravel()
            close = 1e-3 * np.abs(expected).max(initial=1e-3)
            if found.shape == expected.shape and np.allclose(found, expected, 0, close, True):
                return
            problem = f"it gives other results for {2 * rows}{culprit(value, freed)}"
        except ValueError as error:
            failed = re.search(r"running (\w+) node\. Name:'(.*?)_\d+'", str(error))
            cause = "{} (node {!r}) fails".format(*failed.groups()) if failed else error
            problem = f"with {2 * rows}, {cause}"
        raise UnsupportedModelError(
            f"the model was exported for batches of {rows} row(s), and {problem}. "
            "Export it with a dynamic first axis."
        )


def culprit(value: Value, freed: Sequence[Node]) -> str:
    """Where the rows get lost on the way to a value, as the end of a sentence."""

    def has_rows(tensor: Value) -> bool:
        return BATCH in (tensor.type.shape or ())

    for node in nodes_of([value]):
        y = node.output
        if y.type.is_float and not has_rows(y) and any(map(has_rows, node.inputs)):
            return f", because of {node}"
    return f", perhaps because of {freed[0]}" if freed else ""
