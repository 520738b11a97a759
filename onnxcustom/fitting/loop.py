"""The loop over batches behind ``fit``, ``partial_fit`` and a warm start."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from onnxcustom.data.deferred import blocks
from onnxcustom.data.rows import Arrays, Rows, generalise, target_key
from onnxcustom.data.stream import Stream
from onnxcustom.exceptions import ConvergenceError
from onnxcustom.fitting.course import Course, Observer, Outcome
from onnxcustom.fitting.run import Record, Run
from onnxcustom.fitting.sessions import Engine
from onnxcustom.runtime.buffers import download
from onnxcustom.step.graph import APPLY, AVERAGE, AVERAGE_COUNT, SCHEDULE, STEP
from onnxcustom.step.settings import Settings

_BLOW_UP = 1e3
"""A loss this many times that of the starting weights is divergence, though it is finite."""


class Loop(Course):
    """Takes the fused step on one batch after another."""

    def __init__(
        self,
        run: Run,
        engine: Engine,
        settings: Settings,
        rows: Rows,
        validation: Rows | Stream | None,
    ) -> None:
        self._given = rows
        run = replace(run, fields=generalise(run.fields, rows.fields))
        self.stepper = engine.stepper(run, settings, rows)
        super().__init__(self._resumed(run), engine, settings, validation)
        self._rows = self.stepper.prepared(rows)
        self.batches_per_epoch = math.ceil(len(rows) / settings.batch_size)
        self._first_loss: float | None = None

    def _resumed(self, run: Run) -> Run:
        """Put the run's state into the stepper, unless it is there from the last call."""
        stepper = self.stepper
        if stepper.holds is not run.state:
            run = run.prepared_for(stepper.step)
            stepper.write(run.state)
        stepper.holds = None
        return run

    def _current(self, names: Sequence[str] | None = None) -> Run:
        if names is None and not self.stepper.is_finite():
            raise self._diverged("the weights or the optimizer's state are no longer finite")
        state = self._start.state | self.stepper.read(names)
        return replace(self._start, state=state)

    def finish(self, *, restore_best: bool) -> Run:
        run = super().finish(restore_best=restore_best)
        if self.patience.best_state is None:
            self.stepper.holds = run.state
        return run

    def _advance(self, epochs: int, observers: Sequence[Observer], may_stop: bool) -> Outcome:
        for _ in range(epochs):
            if may_stop and self._has_settled():
                break
            if self._epoch(observers):
                return "stopped"
        return "converged" if self._has_settled() else "out of epochs"

    def _epoch(self, observers: Sequence[Observer]) -> bool:
        """Returns whether an observer wants to stop."""
        for observer in observers:
            observer.on_epoch_start(self)
        began, per_step = time.perf_counter(), any(observer.per_step for observer in observers)
        totals: Counter[str] = Counter()
        done = stops = 0
        for batches in self._stacks(singly=per_step):
            count, summary = len(next(iter(batches.values()))), self._step(batches)
            totals.update(summary)
            done += count
            if observers:
                record = self._record(summary, summary["learning_rate"])
                if per_step:
                    record["step"] = int(self.stepper.read([STEP])[STEP])
                if stops := sum(observer.on_steps(self, count, record) for observer in observers):
                    break
        record = self._record(totals, summary["learning_rate"])
        record["step_time"] = (time.perf_counter() - began) / done
        self._close_epoch(record)
        return bool(stops + sum(observer.on_epoch(self, record) for observer in observers))

    def _stacks(self, *, singly: bool) -> Iterator[Arrays]:
        """The batches of one epoch, stacked for the stepper."""
        settings, rows, order, done = self.settings, self._rows, None, 0
        if settings.shuffle:
            order = self._given.shuffled(
                np.random.default_rng([self._start.seed, self.epochs_done])
            )
        at_once = 1 if singly else self.stepper.steps_per_run(rows)
        for batches in rows.batches(settings.batch_size, at_once, order):
            if settings.accumulate > 1:
                numbers = done + np.arange(len(next(iter(batches.values())))) + 1
                is_last, done = numbers == self.batches_per_epoch, numbers[-1]
                batches[APPLY] = (numbers % settings.accumulate == 0) | is_last
            yield batches

    def _step(self, batches: Arrays) -> dict[str, float]:
        summary = self.stepper.run(batches)
        if not math.isfinite(summary["loss"]):
            raise self._diverged(f"the loss became {summary['loss']}")
        if self._first_loss is None:
            self._first_loss = summary["first loss"]
        return summary

    def _record(self, totals: Counter[str] | dict[str, float], rate: float) -> Record:
        masses = {name: totals[f"mass.{name}"] or 1.0 for name in self.stepper.step.gradient.losses}
        record = {
            "epoch": self.epochs_done + 1,
            "loss": totals["loss"] / next(iter(masses.values())),
        }
        if len(masses) > 1:
            record |= {f"loss_{name}": totals[f"mean.{name}"] / m for name, m in masses.items()}
        return record | {"learning_rate": rate}

    def _close_epoch(self, record: Record) -> None:
        self._check_blow_up(record["loss"])
        self._average_epoch()
        super()._close_epoch(record)
        self._observe(record["loss" if self.validation is None else "val_loss"])

    def _learned_names(self) -> list[str]:
        gradient = self.stepper.step.gradient
        names = [*gradient.weights, *gradient.statistics]
        if self.settings.average is None:
            return names
        return [*names, *(f"{name}.{AVERAGE}" for name in names), AVERAGE_COUNT]

    def _average_epoch(self) -> None:
        average = self.settings.average
        if average is None or self.epochs_done + 1 < (average.start_epoch or math.inf):
            return
        state = self.stepper.read(self._learned_names())
        count = state[AVERAGE_COUNT]
        averages: Arrays = {AVERAGE_COUNT: count + 1}
        for name, array in state.items():
            if (key := f"{name}.{AVERAGE}") in state:
                result = average(state[key].ravel(), array.ravel(), count)
                averages[key] = download(result).reshape(array.shape)
        self.stepper.write(averages)

    def _observe(self, loss: float) -> None:
        """Tell a schedule that watches the loss."""
        if names := list(self.settings.schedule.start()):
            state = self.stepper.read(SCHEDULE + name for name in names)
            following = self.settings.schedule.observe(
                loss, {k: state[SCHEDULE + k] for k in names}
            )
            self.stepper.write({SCHEDULE + k: download(v) for k, v in following.items()})

    def _check_blow_up(self, loss: float) -> None:
        if loss <= _BLOW_UP * max(self._first_loss or 0, 1):
            return
        # The first batch may just have been an easy one, or the targets may be large.
        before = self.engine.losses(self._start, self.settings, self._given)[""]
        targets = [c for key, c in self._given.columns.items() if key.startswith(target_key())]
        parts = (part for y in targets if y.dtype.kind == "f" for part in blocks(y))
        floor = max([1, *(np.mean(np.square(part, dtype=float)) for part in parts)])
        self._first_loss = max(before, floor, self._first_loss or 0)
        if loss > _BLOW_UP * self._first_loss:
            raise self._diverged(f"the loss grew from {before:.3g} to {loss:.3g}")

    def _diverged(self, symptom: str) -> ConvergenceError:
        return ConvergenceError(
            f"training diverged in epoch {self.epochs_done + 1}: {symptom}. Lower learning_rate, "
            "scale the features (StandardScaler), or set clip_norm. The learner is unchanged."
        )
