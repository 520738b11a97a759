"""Finding out whether a call of training has left the loss higher than it found it.

The losses of the steps can only raise a suspicion: each is of another batch, with other dropout,
and none follows the last update. The proof is the same batches, with the same dropout, at the
first weights and at the last. The compiled step measures that, so no other session is needed.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import chain, repeat
from typing import NamedTuple

import numpy as np

from onnxcustom.analysis.constants import Y_STD
from onnxcustom.data.rows import Arrays, Rows, target_key
from onnxcustom.fitting.run import Record, Run
from onnxcustom.step.objective import LOSS, mass_of
from onnxcustom.step.reducer import Reducer
from onnxcustom.step.state import MASK_KEY, State
from onnxcustom.step.stepper import FIRST_LOSS, Stepper

_FEWEST_ROWS, _MOST_ROWS = 8, 512
"""The rows that are measured. Past the fewest, measuring ends once the loss is no higher."""
_KEPT_BYTES = 1 << 23
"""Of the latest batches of a stream, which cannot be read again."""
_LONG = 20
"""Steps. Beside this many, a few more to measure with cost little."""
_RECENT = 10
"""The epochs that show how high the loss of a call usually is."""


class Setback(NamedTuple):
    """The objective on the same rows, before a call and after it."""

    before: float
    after: float


class _Sample(NamedTuple):
    rows: Rows
    batch_size: int
    order: np.ndarray | None


class SetbackCheck:
    """Follows the steps of one call. Every process of a job comes to the same result."""

    def __init__(self, start: Run, reducer: Reducer, *, carries_on: bool) -> None:
        """A call `carries_on` if the one before has left it its settings and its state."""
        self._start, self._reducer = start, reducer
        self._usual = [record["loss"] for record in start.history[-_RECENT:]] if carries_on else []
        self._samples: deque[_Sample] = deque()
        self._kept_rows = self._steps = 0
        self._first: Mapping[str, float] = {}
        self._last: Mapping[str, float] = {}

    def note_rows(self, rows: Rows, batch_size: int, order: np.ndarray | None) -> None:
        """Rows that are about to be trained on, as the stepper reads them."""
        self._samples.append(_Sample(rows, batch_size, order))
        self._kept_rows += len(rows)
        room = min(_MOST_ROWS, _KEPT_BYTES // max(rows.row_bytes, 1))
        while len(self._samples) > 1 and self._kept_rows > room:
            self._kept_rows -= len(self._samples.popleft().rows)

    def forget_rows(self) -> None:
        self._samples.clear()
        self._kept_rows = 0

    def note_steps(self, count: int, summary: Mapping[str, float]) -> None:
        self._first, self._last = self._first or summary, summary
        self._steps += count

    def result(self, stepper: Stepper, last: Record, restored: State | None) -> Setback | None:
        """After the `last` epoch, in place of whose tensors others may be `restored`."""
        mass = mass_of(next(iter(stepper.step.gradient.objective.terms)))
        latest = max(last["loss"], self._last[LOSS] / (self._last[mass] or 1))
        is_doubted, stepper.doubted_calls = stepper.doubted_calls > 0, stepper.doubted_calls - 1
        if not self._reducer.any(is_doubted or self._is_suspect(latest)):
            return None
        state = stepper.read()
        try:
            end = replace(self._start, state=self._start.state | state | (restored or {}))
            found = self._measured(stepper, end, mass)
        finally:
            stepper.write(state)
        if found is not None:  # beside the losses that follow, more harm would look usual
            stepper.doubted_calls = _RECENT
        return found

    def _is_suspect(self, latest: float) -> bool:
        first = self._first[FIRST_LOSS]
        if self._usual:
            return _is_higher(max(first, latest), max(self._usual), self._samples[-1].batch_size)
        has_halved = latest < first - abs(first) / 2
        return self._steps == 1 or latest > first or (self._steps >= _LONG and not has_halved)

    def _measured(self, stepper: Stepper, end: Run, mass: str) -> Setback | None:
        start, reducer = self._start, self._reducer
        masks = {key: array for key, array in start.state.items() if key == MASK_KEY}
        is_last = np.array([False]) if stepper.step.settings.accumulate > 1 else None
        is_known = self._steps == 1 and stepper.step.average is None

        def summary(run: Run, batch: Arrays | None) -> Mapping[str, float]:
            stepper.write(run.served | masks)
            return stepper.run(batch, is_last)

        before = after = weight = floor = 0.0
        rows = 0
        for batch in chain(self._batches(), repeat(None)):
            if rows >= _MOST_ROWS or not reducer.any(batch is not None):
                break
            old = self._first if is_known else summary(start, batch)
            before, weight = before + old[LOSS], weight + old[mass]
            after += summary(end, batch)[LOSS]
            rows += sum(reducer.gather(next(iter(batch.values())).shape[1] if batch else 0))
            floor = max(floor, *reducer.gather(_negligible(batch or {}, start)))
            if rows >= _FEWEST_ROWS and after <= before:
                return None
        found = Setback(before / (weight or 1), after / (weight or 1))
        return found if _is_higher(found.after - floor, found.before, rows) else None

    def _batches(self) -> Iterator[Arrays]:
        """Those that were trained on longest ago come first, each once."""
        for rows, size, order in {id(sample.rows): sample for sample in self._samples}.values():
            yield from rows.batches(size, 1, order)


def _is_higher(loss: float, other: float, rows: int) -> bool:
    """Whether a mean over this many rows is higher by more than chance. NaN is higher."""
    return not loss <= other + abs(other) * (0.05 + 1.5 / math.sqrt(rows))


def _negligible(batch: Arrays, run: Run) -> float:
    """A rise that does no harm, even if it multiplies the loss of a model that fits exactly."""

    def for_target(y: np.ndarray) -> float:
        if y.dtype.kind != "f":
            return 0.01
        spread = float(y.std(dtype=float) / np.max(run.source.arrays.get(Y_STD, 1)))
        return 1e-3 * min(spread, spread**2)  # the loss may be of either dimension

    targets = (column for key, column in batch.items() if key.startswith(target_key()))
    return max(map(for_target, targets), default=0)
