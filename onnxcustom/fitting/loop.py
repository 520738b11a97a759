"""The loop over batches behind ``fit``, ``partial_fit`` and a warm start."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, pairwise, repeat
from typing import NamedTuple

import numpy as np

from onnxcustom.data.batches import Batches, InMemory, read_ahead
from onnxcustom.data.deferred import blocks
from onnxcustom.data.rows import Arrays, Rows, generalise, target_key
from onnxcustom.exceptions import ConvergenceError
from onnxcustom.fitting.monitor import Monitor, Outcome
from onnxcustom.fitting.run import Record, Run
from onnxcustom.fitting.sessions import SessionCache
from onnxcustom.step.lengths import blaming_long_rows
from onnxcustom.step.objective import LOSS, mass_of, mean_of
from onnxcustom.step.parameters import ONE_RATE
from onnxcustom.step.reducer import Reducer
from onnxcustom.step.settings import ALL_ROWS, Settings
from onnxcustom.step.state import FIT_ORIGIN, FIT_SPAN, UPDATES, Key
from onnxcustom.step.stepper import FIRST_LOSS, Stepper, rate_of

_BLOW_UP = 1e3
"""A loss this many times that of the starting weights is divergence, though it is finite."""


class _Part(NamedTuple):
    """Rows as they were given, a stepper that suits their sizes, and the rows as it reads them."""

    given: Rows
    stepper: Stepper
    prepared: Rows


class _Stack(NamedTuple):
    """Batches for one run of the stepper. A process whose rows have run out has None."""

    arrays: Arrays | None = None
    steps: int = 1
    given: Rows | None = None
    """The rows that they were cut from."""
    has_more: bool = False


class Loop:
    """A `Solver` that takes the fused step on one batch after another.

    With several processes, an epoch has as many steps as the longest of them has batches, and
    every decision is taken from numbers that all of them have.
    """

    def __init__(
        self,
        run: Run,
        sessions: SessionCache,
        settings: Settings,
        batches: Batches[Rows],
        reducer: Reducer,
        *,
        may_stop: bool,
    ) -> None:
        self.run, self._sessions, self._settings = run, sessions, settings
        self._batches, self._reducer, self._may_stop = batches, reducer, may_stop
        first = batches.first()
        self._constants = first.constants
        # Batches are read one ahead, so the newest stepper may not yet be the one with the state.
        self._stepper = self._newest = self._stepper_for(first)
        if self._stepper.holds is not run.state:  # as the last call has left it
            self.run = self.run.prepared_for(self._stepper.step)
            self._stepper.write(self.run.state)
        self.learned_keys = self._stepper.step.learned_keys
        count = (batches.length or 1) * math.ceil(len(first) / (batches.size or len(first)))
        self.batches_per_epoch = max(reducer.gather(count))
        self._epoch = len(run.history)
        self._usual_loss: float | None = None
        self._worst_loss, self._worst_rows = -math.inf, first

    def current(self, keys: Sequence[Key] | None = None) -> Run:
        stepper = self._stepper
        if keys is None and not stepper.is_finite():
            raise _diverged(
                "the weights or the optimizer's state are no longer finite", self._epoch
            )
        state = self.run.state | stepper.read(keys)
        if keys is None:
            stepper.holds = state
        return replace(self.run, state=state)

    def advance(self, monitor: Monitor, epochs: int) -> Outcome:
        if self._settings.spans_fit and epochs:
            self._span(monitor.patience.epochs, epochs)
        parts = self._batches.map(self._part)
        for _ in range(epochs):
            if self._may_stop and monitor.has_settled:
                break
            if self._run_epoch(parts, monitor):
                return "stopped"
        return "converged" if monitor.has_settled else "out of epochs"

    def _span(self, done: int, left: int) -> None:
        """Tell the schedules how long the fit is, of which some epochs may be in a checkpoint."""
        if self._batches.length is None:
            raise ValueError(
                "learning_rate spans the fit, but the batches do not tell how many they are. Give "
                "them a __len__, or give the schedule a number of steps."
            )
        per_epoch = math.ceil(self.batches_per_epoch / self._settings.accumulate)
        span = {FIT_SPAN: np.array((done + left) * per_epoch, np.int64)}
        self._stepper.write(span if done else span | {FIT_ORIGIN: self.run.state[UPDATES]})

    def _stepper_for(self, rows: Rows, last: Stepper | None = None) -> Stepper:
        """Return a stepper for these rows. A size is compiled in until it is seen to vary."""
        fields = generalise(self.run.fields, rows.fields)
        if last is not None and (fields, rows.constants) == (self.run.fields, self._constants):
            return last
        self.run, self._constants = replace(self.run, fields=fields), rows.constants
        is_all = self._may_stop and isinstance(self._batches, InMemory)  # not a call of partial_fit
        stepper = self._sessions.stepper(
            self.run, self._settings, rows, self._reducer, is_all=is_all
        )
        if last is not None and {*stepper.step.learned_keys} != {*last.step.learned_keys}:
            raise ValueError(
                "the batches take branches of the model that have different weights. Train each "
                "branch in a call of its own, with partial_fit or warm_start."
            )
        return stepper

    def _part(self, rows: Rows) -> _Part:
        self._newest = self._stepper_for(rows, self._newest)
        with blaming_long_rows(self.run.bundle, rows):
            return _Part(rows, self._newest, self._newest.prepared(rows))

    def _run_epoch(self, parts: Batches[_Part], monitor: Monitor) -> bool:
        """Run one epoch. Return whether an observer wants to stop."""
        monitor.start_epoch()
        self._epoch, began = monitor.epochs_done + 1, time.perf_counter()
        totals: Counter[str] = Counter()
        done, stops = 0, False
        for stack in chain(self._stacks(parts, singly=monitor.per_step), repeat(_Stack())):
            ends_epoch = not self._reducer.any(stack.has_more)
            summary = self._step(stack, done, ends_epoch)
            totals.update(summary)
            done += stack.steps
            if monitor.is_watched:
                record = self._record(summary, summary)
                if monitor.per_step:
                    record["step"] = int(self._stepper.read([UPDATES])[UPDATES])
                stops = monitor.report_steps(stack.steps, record)
            if stops or ends_epoch:
                break
        self.batches_per_epoch = done
        record = self._record(totals, summary)
        record["step_time"] = (time.perf_counter() - began) / done
        self._end_epoch(record, monitor)
        return monitor.report_epoch(record) or stops

    def _stacks(self, parts: Batches[_Part], *, singly: bool) -> Iterator[_Stack]:
        """Yield this process's batches of one epoch."""
        for part, following in pairwise(chain(parts, [None])):
            assert part is not None
            if part.stepper is not self._stepper:
                part.stepper.write(self._stepper.read())
                self._stepper = part.stepper
            size, order = min(parts.size or ALL_ROWS, len(part.given)), None
            if parts.size and self._settings.shuffle:
                rng = np.random.default_rng([self.run.seed, self._epoch - 1])
                order = part.prepared.grouped(part.given.shuffled(rng), size, rng)
            at_once = 1 if singly or not parts.size else part.stepper.steps_per_run(part.prepared)
            left = math.ceil(len(part.given) / size)
            stacks = part.prepared.batches(size, at_once, order)
            has_files = any(len(column.files) for column in part.prepared.columns.values())
            # Files are decoded on a thread while the step runs; a cached trunk has none left.
            for arrays in read_ahead(stacks) if has_files and not part.prepared.compute else stacks:
                left -= (count := len(next(iter(arrays.values()))))
                yield _Stack(arrays, count, part.given, left > 0 or following is not None)

    def _step(self, stack: _Stack, done: int, ends_epoch: bool) -> dict[str, float]:
        is_last = None
        if (accumulate := self._settings.accumulate) > 1:
            is_last = (done + 1 + np.arange(stack.steps)) % accumulate == 0
            is_last[-1] |= ends_epoch
        with blaming_long_rows(self.run.bundle, stack.given or self._worst_rows):
            summary = self._stepper.run(stack.arrays, is_last)
        if not math.isfinite(summary[LOSS]):
            raise _diverged(f"the loss became {summary[LOSS]}", self._epoch)
        if self._usual_loss is None:
            self._usual_loss = summary[FIRST_LOSS]
        if stack.given is not None and summary[FIRST_LOSS] > self._worst_loss:
            self._worst_loss, self._worst_rows = summary[FIRST_LOSS], stack.given
        return summary

    def _record(self, totals: Mapping[str, float], last: Mapping[str, float]) -> Record:
        """Make a record: the losses from some summaries' `totals`, the rates from the `last`."""
        terms = self._stepper.step.gradient.objective.terms
        masses = {name: totals[mass_of(name)] or 1.0 for name in terms}
        record = {"epoch": self._epoch, "loss": totals[LOSS] / next(iter(masses.values()))}
        if len(masses) > 1:
            record |= {f"loss_{name}": totals[mean_of(name)] / m for name, m in masses.items()}
        names = [rate_of(update.group.name) for update in self._stepper.step.updates]
        return record | {rate_of(ONE_RATE): last[names[0]]} | {name: last[name] for name in names}

    def _end_epoch(self, record: Record, monitor: Monitor) -> None:
        stepper, average = self._stepper, self._stepper.step.average
        self._check_blow_up(record["loss"])
        if average is not None and average.is_due(self._epoch):
            stepper.write(average.after_epoch(stepper.read(self.learned_keys)))
        monitor.close_epoch(record)
        for update in {update.group.name: update for update in stepper.step.updates}.values():
            if watched := update.watched.values():
                loss = record["val_loss" if "val_loss" in record else "loss"]
                stepper.write(update.observed(loss, stepper.read(watched)))

    def _check_blow_up(self, loss: float) -> None:
        if loss <= _BLOW_UP * max(self._usual_loss or 0, 1):
            return
        # The first batch may just have been an easy one, or the targets may be large. A stream may
        # not be read again, so it is judged on its worst batch.
        rows = self._worst_rows
        before = self._sessions.validate(self.run, self._settings, [rows], self._reducer)[0][""]
        targets = [column for key, column in rows.columns.items() if key.startswith(target_key())]
        parts = (part for y in targets if y.dtype.kind == "f" for part in blocks(y))
        floor = max([1, *(np.mean(np.square(part, dtype=float)) for part in parts)])
        self._usual_loss = max(before, *self._reducer.gather(floor), self._usual_loss or 0)
        if loss > _BLOW_UP * self._usual_loss:
            raise _diverged(f"the loss grew from {before:.3g} to {loss:.3g}", self._epoch)


def _diverged(symptom: str, epoch: int) -> ConvergenceError:
    return ConvergenceError(
        f"training diverged in epoch {epoch}: {symptom}. Lower learning_rate, scale the features "
        "(StandardScaler), or set clip_norm. The learner is unchanged."
    )
