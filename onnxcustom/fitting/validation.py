"""The losses of a model in inference mode, for validation and scores."""

from __future__ import annotations

import weakref
from collections.abc import Iterator, Mapping

from onnxcustom.compiler.evaluator import Evaluator
from onnxcustom.compiler.trunk import find_trunk
from onnxcustom.data.rows import Arrays, Rows
from onnxcustom.graph import Value
from onnxcustom.graph.rewriting import substitute
from onnxcustom.passes.modes import for_inference
from onnxcustom.step.objective import Objective
from onnxcustom.step.settings import Settings


class Judge:
    """Gives the mean and the mass of each term, for whatever values the `learned` tensors take.

    With `recurring` rows, such as are judged after each epoch, a frozen trunk is run only once.
    """

    def __init__(
        self,
        objective: Objective,
        learned: Mapping[str, Value],
        settings: Settings,
        recurring: Rows | None,
    ) -> None:
        self.shares = {name: term.share for name, term in objective.terms.items()}
        outputs = {f"mean.{name}": value for name, value in objective.losses.items()}
        outputs |= {f"mass.{name}": value for name, value in objective.masses.items()}
        free = {name: Value(value.type) for name, value in learned.items()}
        opened = dict(zip(learned.values(), free.values()))
        data, results = objective.data, for_inference(substitute(outputs.values(), opened))
        self._trunk = (
            None
            if recurring is None
            else find_trunk(results, data, recurring, settings.device, settings.n_threads)
        )
        if self._trunk is not None:
            data, results = self._trunk.cut(results)
        outputs = dict(zip(outputs, results))
        self._evaluator = Evaluator(data, free, outputs, settings.device, settings.n_threads)
        self._seen: tuple[weakref.ref[Rows], Rows] | None = None

    def __call__(self, rows: Rows, arrays: Arrays) -> Iterator[Arrays]:
        """The means and masses of one chunk of the rows after another."""
        if self._trunk is not None:
            if self._seen is None or self._seen[0]() is not rows:
                self._seen = weakref.ref(rows), self._trunk(rows)
            rows = self._seen[1]
        return self._evaluator(rows, arrays)
