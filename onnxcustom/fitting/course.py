"""What every way of training shares: history, validation, patience, and those who watch."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from onnxcustom.data.rows import Rows
from onnxcustom.data.stream import Stream
from onnxcustom.fitting.run import Patience, Record, Run
from onnxcustom.fitting.sessions import Engine
from onnxcustom.step.settings import Settings

logger = logging.getLogger("onnxcustom")
Outcome = Literal["converged", "stopped", "interrupted", "out of epochs", "stalled"]


class Observer:
    """Watches a course. A hook that returns True stops it, once every observer has been called."""

    per_step = False
    """Whether `on_steps` must come after every batch, which is slower."""

    def on_start(self, course: Course, epochs: int) -> None:
        pass

    def on_epoch_start(self, course: Course) -> None:
        pass

    def on_steps(self, course: Course, count: int, record: Record) -> bool:
        """After `count` batches. A stop cuts the epoch short, and it ends as any other does."""
        return False

    def on_epoch(self, course: Course, record: Record) -> bool:
        return False

    def on_end(self, course: Course, ending: Outcome) -> None:
        """Unless training has failed."""

    def close(self) -> None:
        """In every case."""


class Course:
    """Carries a run forward. The run that it was given stays valid until `finish`."""

    batches_per_epoch = 1

    def __init__(
        self, run: Run, engine: Engine, settings: Settings, validation: Rows | Stream | None
    ) -> None:
        self.engine, self.settings, self.validation = engine, settings, validation
        self._start = run
        self.records: list[Record] = []
        self.patience = run.patience

    def _advance(self, epochs: int, observers: Sequence[Observer], may_stop: bool) -> Outcome:
        raise NotImplementedError

    def _current(self, names: Sequence[str] | None = None) -> Run:
        """The run with its present state, or at least with the tensors of these names."""
        raise NotImplementedError

    def _learned_names(self) -> list[str]:
        """The model's tensors that this course changes, with their averages."""
        raise NotImplementedError

    @property
    def epochs_done(self) -> int:
        return len(self._start.history) + len(self.records)

    def snapshot(self) -> Run:
        """The run as it stands."""
        history = self._start.history + self.records
        return replace(self._current(), history=history, patience=self.patience)

    def train(self, epochs: int, observers: Sequence[Observer] = (), *, may_stop: bool) -> Outcome:
        """Run up to `epochs` more epochs; fewer if the loss has settled and it `may_stop`."""
        try:
            try:
                for observer in observers:
                    observer.on_start(self, epochs)
                ending = self._advance(epochs, observers, may_stop)
            except KeyboardInterrupt:
                ending = "interrupted"
            for observer in observers:
                observer.on_end(self, ending)
        finally:
            for observer in observers:
                observer.close()
        return ending

    def finish(self, *, restore_best: bool) -> Run:
        run = self._current()
        run.history.extend(self.records)  # in place: a copy at each call would be quadratic
        return run.ended(self.patience.best_state if restore_best else None)

    def _close_epoch(self, record: Record) -> None:
        """Add the validation loss to an epoch's record, and the record to the history."""
        learned = None
        if self.validation is not None:
            learned = self._current(self._learned_names())
            losses = self.engine.losses(learned, self.settings, self.validation, recurs=True)
            record["val_loss"] = losses.pop("")
            if len(losses) > 1:
                record |= {f"val_loss_{name}": loss for name, loss in losses.items()}
        loss = record["val_loss" if self.settings.early_stopping else "loss"]
        old, best = self.patience, self.patience.best_state
        if self.settings.early_stopping and learned is not None and loss < old.best_loss:
            best = {name: learned.state[name] for name in self._learned_names()}
        stale = 0 if loss <= old.best_loss - (self.settings.tol or 0) else old.stale_epochs + 1
        self.patience = Patience(min(old.best_loss, loss), stale, best)
        self.records.append(record)
        logger.debug("epoch ended: %s", record)

    def _has_settled(self) -> bool:
        settings = self.settings
        return settings.tol is not None and self.patience.stale_epochs > settings.n_iter_no_change
