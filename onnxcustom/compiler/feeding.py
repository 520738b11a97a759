"""What is done to rows ahead of a function that reads them in every epoch."""

from __future__ import annotations

from dataclasses import replace

from onnxcustom.compiler.pipeline import Target
from onnxcustom.compiler.trunk import find_trunk
from onnxcustom.data.rows import Rows
from onnxcustom.graph import Function
from onnxcustom.passes.sparse import with_sparse_inputs


class Feed:
    """Splits a frozen trunk off a function; or else gives it sparse columns by their non-zeros."""

    def __init__(self, whole: Function, rows: Rows, target: Target) -> None:
        self._trunk = find_trunk(whole, rows, target)
        if self._trunk is None:
            # Nothing reads the strings, or there would be a trunk. And they cannot be bound.
            numbers = {key: x for key, x in whole.inputs.items() if x.dtype != object}
            whole = Function(numbers, whole.outputs)
            self.function, self._packings = with_sparse_inputs(whole, rows.sparse_keys)
        else:
            self.function = self._trunk.cut(whole)

    def prepare(self, rows: Rows) -> Rows:
        """The rows as `function` reads them."""
        if self._trunk is not None:
            return self._trunk(rows)
        return replace(rows, packings=self._packings) if self._packings else rows
