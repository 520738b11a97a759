"""The one owner of what a fitted estimator has: its run, its settings and its sessions."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from onnxcustom.analysis.choice import choose
from onnxcustom.data.batches import Batches, InMemory
from onnxcustom.data.rows import Rows
from onnxcustom.fitting.job import Job, Misfit, job_of, misfit_of
from onnxcustom.fitting.lbfgs import Lbfgs
from onnxcustom.fitting.loop import Loop
from onnxcustom.fitting.monitor import Monitor, Observer, Outcome, Solver
from onnxcustom.fitting.replacing import with_replaced_weights
from onnxcustom.fitting.run import Record, Run
from onnxcustom.fitting.sessions import SessionCache
from onnxcustom.fitting.validation import Validation
from onnxcustom.fitting.warnings import warnings_for
from onnxcustom.frontend.copies import numbers_of
from onnxcustom.processors.reader import Processors, Reader
from onnxcustom.runtime import available_threads
from onnxcustom.step.preconditioning import is_measured, measured
from onnxcustom.step.reducer import ALONE, Reducer
from onnxcustom.step.settings import Settings
from onnxcustom.step.state import Key


@dataclass(eq=False, repr=False)
class Trainer:
    """Trains a run further, and predicts with it."""

    run: Run
    processors: Processors
    origin: Any = None
    """A snapshot of the parameters that the model was made from, which training cannot change."""
    sessions: SessionCache = field(default_factory=SessionCache)
    snapshot: Any = None
    """A snapshot of the parameters that `given` was read from."""
    given: Settings = field(default_factory=Settings)
    """The settings with a stand-in for each "auto"."""
    settings: Settings = field(default_factory=Settings)
    """The settings in which each "auto" is resolved; until then, the `given` ones."""
    resolved_for: Any = None
    """The kind of call that they were resolved for."""
    chosen: dict[str, Any] = field(default_factory=dict)
    """What the parameters that may be "auto" were in the last call."""
    _measured_for: Settings | None = None

    def configure(self, settings: Settings, snapshot: Any, task: Any) -> None:
        """Take other settings, and the task with the loss that goes with them."""
        self.run, self.given, self.settings = replace(self.run, task=task), settings, settings
        self.snapshot, self.resolved_for = snapshot, None

    def job(self, rows: Rows, new: frozenset[str]) -> Job:
        """Measure what the defaults go by. `new` names the weights that are still random."""
        objective, choice = self.sessions.objective(self._run_on(rows), self.settings, rows)
        return job_of(objective, choice, rows, self.run.task.plain, new)

    def misfit(self, rows: Rows, reducer: Reducer) -> Misfit:
        """Measure how the model does on some of these rows, against a guess."""
        # A model that cannot be trained is refused before any of it is run.
        self.sessions.gradient(self._run_on(rows), self.settings, rows)
        return misfit_of(self.run, rows, lambda row: self.loss(InMemory(row, 1)), reducer)

    def measure(self, rows: Rows, reducer: Reducer = ALONE) -> None:
        """Measure what ``precondition`` needs, until that has seen enough rows."""
        run = self.run
        is_same_choice = self._measured_for is self.settings
        if not self.settings.precondition or (is_same_choice and is_measured(run.state, ())):
            return
        objective, choice = self.sessions.objective(self._run_on(rows), self.settings, rows)
        choice.check()
        if not is_measured(run.state, choice.names):
            found = measured(run.state, objective, choice.names, rows, reducer)
            self.run = replace(run, state=run.state | found)
        self._measured_for = self.settings

    def _run_on(self, rows: Rows) -> Run:
        return replace(self.run, fields=dict(rows.fields))

    def continue_from(self, run: Run) -> None:
        """Take over a run of the same model: from a checkpoint, a saved step or another process."""
        if run.verdicts != self.run.verdicts:
            self.sessions.release_training()
        self.run = run

    @contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Leave the trainer as it was, if the block raises."""
        before, epochs = dict(vars(self)), len(self.run.history)
        try:
            yield
        except BaseException:
            self.__dict__.update(before)
            del self.run.history[epochs:]  # the one part of a run that grows in place
            raise

    def check_imputed(self, reader: Reader) -> None:
        """Raise unless the model imputes each NaN that the reader has met since the last check."""
        while reader.with_nan:
            self.sessions.check_imputed(self.run, reader.with_nan.pop())

    def train(
        self,
        batches: Batches[Rows],
        epochs: int,
        validation: Validation | None,
        observers: Sequence[Observer],
        reducer: Reducer,
        *,
        may_stop: bool,
        keep_sessions: bool,
    ) -> tuple[Outcome, list[str]]:
        """Run up to this many more epochs; fewer if the loss has settled and it `may_stop`.

        Return how that has ended, and the warnings that it calls for.
        """
        settings, sessions, rows = self.settings, self.sessions, batches.first()
        self.measure(rows, reducer)
        if not reducer.is_alone:
            share = available_threads(reducer.neighbours())
            settings = settings.replace(n_threads=settings.n_threads or share)
        solver: Solver
        if settings.lbfgs:
            run = self._run_on(rows)
            solver = Lbfgs(run, *sessions.objective(run, settings, rows), settings, rows)
        else:
            solver = Loop(self.run, sessions, settings, batches, reducer, may_stop=may_stop)
        validate = partial(self._validated, validation, settings, reducer) if validation else None
        competes = validation is not None and validation.start_competes
        monitor = Monitor(solver, settings, validate, observers, reducer, start_competes=competes)
        is_scored = validation is not None and validation.score is not None
        outcome = monitor.follow(epochs, validates_start=is_scored or settings.restores)
        if not (keep_sessions and reducer.is_alone):
            sessions.release_training()  # before the state is copied out, to lower the peak
        self.run = monitor.finish(restore_best=outcome != "interrupted")
        return outcome, list(warnings_for(monitor, self.run, settings, rows))

    def _validated(
        self, validation: Validation, settings: Settings, reducer: Reducer, run: Run
    ) -> tuple[Record, np.ndarray]:
        data, recurs = validation.batches, validation.batches.size is not None
        losses, parts = self.sessions.validate(run, settings, data, reducer, recurs=recurs)
        record = {"val_loss": losses.pop("")}
        if len(losses) > 1:
            record |= {f"val_loss_{name}": loss for name, loss in losses.items()}
        return record | ({"val_score": validation.score(run)} if validation.score else {}), parts

    def take_weights(self, rows: Rows) -> None:
        """Take the weights as they are, in place of training on rows that have no loss."""
        run, settings = self._run_on(rows), self.settings
        network = self.sessions.network(run, rows)
        graph, results = (
            network.graph,
            network.originals(run.task.plain.predictions(network).values()),
        )
        patterns = settings.trainable, settings.frozen
        names = choose(graph, results, network.bundle, *patterns, verdicts=run.verdicts).names
        state = {Key(name): numbers_of(graph.stored[name]) for name in names} | run.state
        self.run = replace(run, state=state, weights=tuple(dict.fromkeys((*run.weights, *names))))

    def set_weights(self, weights: Any) -> None:
        """Replace trained tensors. The sessions take those as inputs, so they still serve."""
        self.run = with_replaced_weights(self.run, weights)
        if not {*weights} <= {*self.run.optimizer.weights, *self.run.raw.keys() - self.run.weights}:
            self.sessions.release_training()  # a weight that has been frozen is a constant there

    def loss(self, batches: Batches[Rows]) -> float:
        """Compute the weighted sum of the task's losses, without the penalty."""
        return self.sessions.validate(self.run, self.settings, batches, ALONE)[0][""]
