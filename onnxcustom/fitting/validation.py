"""The losses of a model in inference mode, for validation and scores."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxcustom.compiler.evaluator import Evaluator
from onnxcustom.compiler.pipeline import Stage, Target, run_passes
from onnxcustom.compiler.trunk import find_trunk
from onnxcustom.data.batches import Batches
from onnxcustom.data.rows import Arrays, Rows
from onnxcustom.fitting.run import Run
from onnxcustom.graph import Values
from onnxcustom.step.objective import Objective, mass_of, mean_of
from onnxcustom.step.state import Key

_LEAST_COMPARED = 8
"""Rows. A smaller part would have too few negatives."""


@dataclass(frozen=True)
class Validation:
    """How the epochs of a call are judged."""

    batches: Batches[Rows]
    score: Callable[[Run], float] | None
    """Greater is better. Early stopping goes by it, in place of the loss."""
    start_competes: bool
    """Whether early stopping may restore the starting weights. Random ones are not worth it."""


class Validator:
    """Measures an objective, for whatever values the `learned` tensors take.

    With `recurring` rows, such as are measured after each epoch, a frozen trunk is run only once.
    A loss that compares rows takes those in batches of `batch_size`, which are mixed as in training
    but are the same each time. Other rows are one batch. With `parts`, recurring rows are
    measured in at least so many batches, as far as there are rows for them.
    """

    def __init__(
        self,
        objective: Objective,
        learned: Values,
        target: Target,
        recurring: Rows | None,
        batch_size: int,
        parts: int,
    ) -> None:
        self._batch_size = None
        if recurring is not None and (objective.compares_rows or parts > 1):
            each = math.ceil(len(recurring) / parts)
            is_apart = not objective.compares_rows
            self._batch_size = each if is_apart else min(batch_size, max(each, _LEAST_COMPARED))
        self._shares = {name: term.share for name, term in objective.terms.items()}
        function, self._trunk = objective.function, None
        if recurring is not None:
            self._trunk = objective.network.find_shared_trunk(function, learned, recurring, target)
            function = self._trunk.cut(function) if self._trunk else function
        function = run_passes(Stage.LOSS, function.opened(learned), target)
        function = run_passes(Stage.FORWARD, function, target)
        if recurring is not None and self._trunk is None:
            self._trunk = find_trunk(function, recurring, target)
            function = self._trunk.cut(function) if self._trunk else function
        group = None if objective.compares_rows else objective.group_size
        self._evaluator = Evaluator(function, target, group, objective.compares_rows)
        self._seen: tuple[weakref.ref[Rows], Rows] | None = None

    def __call__(self, rows: Rows, learned: Mapping[Key, np.ndarray]) -> Iterator[Arrays]:
        """Yield the means and masses of one chunk of the rows after another."""
        if self._trunk is not None:
            if self._seen is None or self._seen[0]() is not rows:
                self._seen = weakref.ref(rows), self._trunk(rows)
            rows = self._seen[1]
        if (size := self._batch_size) is None:
            return self._evaluator(rows, learned)
        order = rows.shuffled(np.random.default_rng(0))
        batches = (rows.select(order[start : start + size]) for start in range(0, len(rows), size))
        return (chunk for batch in batches for chunk in self._evaluator(batch, learned))

    def losses(self, chunks: Sequence[Arrays]) -> dict[str, float]:
        """Compute the mean of each term over the chunks, and their weighted sum as ``""``."""
        means = {}
        for name in self._shares:
            values = np.array([chunk[mean_of(name)] for chunk in chunks], float)
            masses = np.array([chunk[mass_of(name)] for chunk in chunks], float)
            means[name] = float(values @ masses / masses.sum()) if masses.any() else 0.0
        return means | {"": sum(self._shares[name] * mean for name, mean in means.items())}

    def by_part(self, chunks: Sequence[Arrays]) -> np.ndarray:
        """List the weighted sum of the terms, and the first term's mass, for each chunk."""
        shares, mass = self._shares.items(), mass_of(next(iter(self._shares)))
        pairs = [(sum(s * c[mean_of(name)] for name, s in shares), c[mass]) for c in chunks]
        return np.array(pairs, float)
