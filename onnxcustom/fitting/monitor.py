"""The books of one call of training: history, validation, patience, and those who watch."""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, Protocol

import numpy as np

from onnxcustom.fitting.guard import excess
from onnxcustom.fitting.run import Record, Run
from onnxcustom.step.reducer import Reducer
from onnxcustom.step.settings import Settings
from onnxcustom.step.state import Key

logger = logging.getLogger("onnxcustom")

Outcome = Literal["converged", "stopped", "interrupted", "out of epochs", "stalled"]


class Solver(Protocol):
    """Moves the weights, and reports each epoch to a monitor: the loop over batches, or L-BFGS."""

    run: Run
    """The run as the call began. It stays valid, whatever becomes of the call."""
    batches_per_epoch: int
    learned_keys: list[Key]
    """The model's tensors that it changes, with their averages."""

    def current(self, keys: Sequence[Key] | None = None) -> Run:
        """Return the run with its present state, or at least with the tensors of these keys."""

    def advance(self, monitor: Monitor, epochs: int) -> Outcome:
        """Run up to this many epochs."""


class Observer:
    """Watches training. A hook that returns True stops it, once every observer has been called."""

    per_step = False
    """Whether `on_steps` must come after every batch, which is slower."""

    def on_start(self, monitor: Monitor, epochs: int) -> None:
        pass

    def on_epoch_start(self, monitor: Monitor) -> None:
        pass

    def on_steps(self, monitor: Monitor, count: int, record: Record) -> bool:
        """Hear of `count` batches. A stop cuts the epoch short, and it ends as any other."""
        return False

    def on_epoch(self, monitor: Monitor, record: Record) -> bool:
        return False

    def on_end(self, monitor: Monitor, outcome: Outcome) -> None:
        """Hear that training has ended, unless it has failed."""

    def close(self) -> None:
        """Clean up, however training has ended."""


class Monitor:
    """Records and validates each of a solver's epochs, tells the observers, and says when to stop.

    `validate` gives the columns of a record that are measured on the validation data, and the loss
    of each part of that. With `start_competes`, the starting weights count as an epoch.
    """

    def __init__(
        self,
        solver: Solver,
        settings: Settings,
        validate: Callable[[Run], tuple[Record, np.ndarray]] | None,
        observers: Sequence[Observer],
        reducer: Reducer,
        *,
        start_competes: bool,
    ) -> None:
        self._solver, self._settings, self._validate = solver, settings, validate
        self._observers, self._reducer = observers, reducer
        self.is_watched = reducer.any(bool(observers))
        self.per_step = any(observer.per_step for observer in observers)
        self.records: list[Record] = []
        """Those of this call's epochs."""
        self.patience = solver.run.patience
        self._start_competes = start_competes and settings.restores

    @property
    def epochs_done(self) -> int:
        return len(self._solver.run.history) + len(self.records)

    @property
    def batches_per_epoch(self) -> int:
        return self._solver.batches_per_epoch

    @property
    def has_settled(self) -> bool:
        settings = self._settings
        return settings.tol is not None and self.patience.stale_epochs > settings.n_iter_no_change

    def snapshot(self, skipped: int = 0) -> Run:
        """Return the run as it stands, less the first `skipped` records of its history."""
        earlier = self._solver.run.history
        history = earlier[skipped:] + self.records[max(skipped - len(earlier), 0) :]
        return replace(self._solver.current(), history=history, patience=self.patience)

    def follow(self, epochs: int, *, validates_start: bool) -> Outcome:
        """Have the solver run up to this many epochs. Ctrl-C is an outcome, not an error."""
        try:
            try:
                for observer in self._observers:
                    observer.on_start(self, epochs)
                if validates_start and not self.patience.epochs:
                    self._validate_start()
                outcome = self._solver.advance(self, epochs)
            except KeyboardInterrupt:
                outcome = "interrupted"
            for observer in self._observers:
                observer.on_end(self, outcome)
        finally:
            for observer in self._observers:
                observer.close()
        return outcome

    def finish(self, *, restore_best: bool) -> Run:
        run = self._solver.current()
        run.history.extend(self.records)  # in place: a copy at each call would be quadratic
        return run.ended(self.patience, restore_best=restore_best)

    def _validate_start(self) -> None:
        record: Record = {"epoch": self.epochs_done}
        self._judge(record, competes=self._start_competes)
        self.patience = replace(self.patience, start=record)

    def _judge(self, record: Record, *, competes: bool) -> None:
        """Add the validation of the present tensors to a record, and keep them if they are best."""
        if self._validate is None:
            return
        keys = self._solver.learned_keys
        learned = self._solver.current(keys)
        columns, parts = self._validate(learned)
        record |= columns
        if competes and (
            self._passes_guard(parts) if self._settings.guard else self._leads(record)
        ):
            best = {key: learned.state[key] for key in keys}
            self.patience = replace(self.patience, best_state=best, best_epoch=record["epoch"])

    def _passes_guard(self, parts: np.ndarray) -> bool:
        best = self.patience.best_parts
        gap, noise = (0.0, 0.0) if best is None else excess(parts, best)
        if gap <= 0 and np.isfinite(parts).all():
            self.patience = replace(self.patience, best_parts=parts)
        return gap <= noise

    def _leads(self, record: Record) -> bool:
        """Take a record's loss for the lowest so far, if it is."""
        if leads := (loss := self._stopping_loss(record)) < self.patience.best_loss:
            self.patience = replace(self.patience, best_loss=loss)
        return leads

    def _stopping_loss(self, record: Record) -> float:
        if not self._settings.stops_early:
            return float(record["loss"])
        return float(-record["val_score"] if "val_score" in record else record["val_loss"])

    # What a solver calls. A report returns whether an observer, in any process, wants to stop.

    def start_epoch(self) -> None:
        for observer in self._observers:
            observer.on_epoch_start(self)

    def report_steps(self, count: int, record: Record) -> bool:
        votes = [observer.on_steps(self, count, record) for observer in self._observers]
        return self._reducer.any(any(votes))

    def close_epoch(self, record: Record) -> None:
        """Add the validation to an epoch's record, and the record to the history."""
        old = self.patience
        self._judge(record, competes=self._settings.restores)
        loss = self._stopping_loss(record)
        if math.isnan(loss) and "val_score" in record and old.best_state is None:
            raise ValueError(
                "scoring gives NaN on the validation data, so early stopping cannot choose an "
                "epoch. Choose another score, or validate on more rows."
            )
        is_progress = loss <= old.best_loss - (self._settings.tol or 0)
        stale = 0 if is_progress else old.stale_epochs + 1
        self.patience = replace(self.patience, stale_epochs=stale, epochs=old.epochs + 1)
        self._leads(record)
        self.records.append(record)
        logger.debug("epoch ended: %s", record)

    def report_epoch(self, record: Record) -> bool:
        votes = [observer.on_epoch(self, record) for observer in self._observers]
        return self._reducer.any(any(votes))
