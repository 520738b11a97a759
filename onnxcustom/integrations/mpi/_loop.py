"""The loop on one rank. Every decision is taken from numbers that all the ranks have."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice

import numpy as np

from onnxcustom.data.rows import Arrays, Rows
from onnxcustom.fitting.course import Course, Observer, Outcome
from onnxcustom.fitting.loop import Loop
from onnxcustom.fitting.run import Record, Run
from onnxcustom.fitting.sessions import Engine
from onnxcustom.integrations.mpi._ranks import Ranks
from onnxcustom.integrations.mpi._stepper import IDLE, SplitStep, SplitStepper
from onnxcustom.step.objective import Gradient, Objective
from onnxcustom.step.settings import Settings


class RankLoop(Loop):
    """An epoch has as many steps as the largest shard has batches."""

    def __init__(
        self, ranks: Ranks, run: Run, settings: Settings, rows: Rows, validation: Rows | None
    ) -> None:
        super().__init__(run, _RankEngine(ranks), settings, rows, validation)
        self._ranks = ranks
        self.batches_per_epoch = max(ranks.gather(self.batches_per_epoch))
        self._rows = _Padded(**vars(self._rows), n_batches=self.batches_per_epoch)

    def train(self, epochs: int, observers: Sequence[Observer] = (), *, may_stop: bool) -> Outcome:
        if self._ranks.any(bool(observers)):
            observers = [_Relay(self._ranks, observers)]
        return super().train(epochs, observers, may_stop=may_stop)

    def _check_blow_up(self, loss: float) -> None:
        super()._check_blow_up(loss)
        self._first_loss = max(self._ranks.gather(self._first_loss or 0))  # it may depend on y


class _RankEngine(Engine):
    def __init__(self, ranks: Ranks) -> None:
        super().__init__()
        self._ranks = ranks

    def stepper(self, run: Run, settings: Settings, rows: Rows) -> SplitStepper:
        gradient = Gradient(Objective(self.network(run, rows), run.task, run.fields), settings)
        return SplitStepper(SplitStep(gradient, run.seed, self._ranks), rows, self._ranks)

    def _measured(self, chunks: Iterable[Arrays]) -> list[Arrays]:
        return list(chain.from_iterable(self._ranks.gather(list(chunks))))


@dataclass(frozen=True, kw_only=True)
class _Padded(Rows):
    """Rows whose batches are followed by idle ones."""

    n_batches: int

    def batches(self, size: int, at_once: int, order: np.ndarray | None) -> Iterator[Arrays]:
        idle = ({IDLE: np.empty(1)} for _ in range(self.n_batches))
        return islice(chain(super().batches(size, at_once, order), idle), self.n_batches)


class _Relay(Observer):
    """Calls this rank's observers, and stops every rank if one of them wants to."""

    def __init__(self, ranks: Ranks, observers: Sequence[Observer]) -> None:
        self._ranks, self._observers = ranks, observers
        self.per_step = any(observer.per_step for observer in observers)

    def on_start(self, course: Course, epochs: int) -> None:
        for observer in self._observers:
            observer.on_start(course, epochs)

    def on_epoch_start(self, course: Course) -> None:
        for observer in self._observers:
            observer.on_epoch_start(course)

    def on_steps(self, course: Course, count: int, record: Record) -> bool:
        return self._ranks.any(sum(o.on_steps(course, count, record) for o in self._observers) > 0)

    def on_epoch(self, course: Course, record: Record) -> bool:
        return self._ranks.any(sum(o.on_epoch(course, record) for o in self._observers) > 0)

    def on_end(self, course: Course, ending: Outcome) -> None:
        for observer in self._observers:
            observer.on_end(course, ending)

    def close(self) -> None:
        for observer in self._observers:
            observer.close()
