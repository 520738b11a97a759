"""SciPy's L-BFGS over the loss and the gradient of all the rows. An iteration is an epoch."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import minimize

from onnxcustom.analysis.choice import Choice
from onnxcustom.compiler.evaluator import Evaluator
from onnxcustom.compiler.program import Program
from onnxcustom.compiler.trunk import find_trunk
from onnxcustom.data.rows import BATCH, Rows
from onnxcustom.exceptions import ConvergenceError
from onnxcustom.fitting.monitor import Monitor, Outcome
from onnxcustom.fitting.run import Run
from onnxcustom.fitting.warm_start import Optimizer
from onnxcustom.graph import Function
from onnxcustom.step.gradient import differentiate
from onnxcustom.step.objective import LOSS, Objective, mass_of, mean_of
from onnxcustom.step.preconditioning import step_scales
from onnxcustom.step.settings import Settings
from onnxcustom.step.state import GRADIENT, START, Key, State

_AIM = 0.01
"""Training ends early at a gradient of this share of ``tol``. At ``tol`` itself, which is enough
not to warn, a linear model's probabilities can still be off by tens of times as much."""


class _Point(NamedTuple):
    """The objective at some weights."""

    weights: State
    loss: float
    terms: dict[str, float]
    gradient: np.ndarray

    @property
    def slope(self) -> float:
        return float(np.abs(self.gradient).max())

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss + self.slope)


class _FullBatch:
    """The objective as a function of one float64 vector. Its memory does not grow with the rows."""

    def __init__(
        self, run: Run, objective: Objective, choice: Choice, settings: Settings, rows: Rows
    ) -> None:
        target = settings.target()
        masses = {key: objective.function.outputs[key] for key in map(mass_of, objective.terms)}
        counter = Evaluator(Function(objective.function.inputs, masses), target)
        part = objective.as_part_of(_sums(counter, [rows], {}))
        self.gradient = gradient = differentiate(part, choice, settings, run.initial)
        if gradient.is_random or gradient.statistics:
            raise ValueError(
                "optimizer='lbfgs' cannot be combined with Dropout or BatchNormalization in "
                "training mode, since it needs the same loss each time. Choose another "
                "optimizer."
            )
        self.start, self._terms = gradient.weights, list(objective.terms)
        function = gradient.function
        if (trunk := find_trunk(function, rows, target)) is not None:
            function, rows = trunk.cut(function), trunk(rows)
        self._loss = Evaluator(function, target, objective.group_size)
        self._batches = [rows]
        if any(BATCH not in term.losses.shape[:1] for term in objective.terms.values()):
            # One number for a whole batch may depend on which rows are together.
            edges = range(settings.batch_size, len(rows), settings.batch_size)
            self._batches = [rows.select(part) for part in np.split(np.arange(len(rows)), edges)]
        scales = step_scales(run.state, self.start) if settings.precondition else {}
        self.scales = _flat([scales.get(key, np.ones(w.shape)) for key, w in self.start.items()])
        """The vector holds the weights over these."""
        penalty = gradient.penalty()
        self._penalty = None if penalty is None else Program(penalty, replace(target, n_threads=1))
        keys = (key for key in (penalty.inputs if penalty else ()) if key.role == START)
        self.starts = {key: run.state.get(key, self.start[Key(key.weight)]) for key in keys}

    def __call__(self, vector: np.ndarray) -> _Point:
        weights, rest = {}, vector * self.scales
        with np.errstate(all="ignore"):  # a trial step may overflow
            for key, like in self.start.items():
                weights[key] = rest[: like.size].reshape(like.shape).astype(like.dtype)
                rest = rest[like.size :]
            sums = _sums(self._loss, self._batches, weights)
            penalty = self._penalty(weights | self.starts) if self._penalty else {}
            for key, array in penalty.items():
                sums[key] = sums[key] + array
        terms = {name: float(sums[mean_of(name)]) for name in self._terms}
        gradient = _flat([sums[Key(name, GRADIENT)] for name, _ in weights]) * self.scales
        return _Point(weights, float(sums[LOSS]), terms, gradient)


def _sums(evaluator: Evaluator, batches: Sequence[Rows], weights: State) -> dict[Any, np.ndarray]:
    sums: dict[Any, np.ndarray] = {}
    for rows in batches:
        for chunk in evaluator(rows, weights):
            sums = {key: np.add(sums.get(key, 0), a, dtype=float) for key, a in chunk.items()}
    return sums


def _flat(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.ravel(array) for array in arrays], dtype=float)


class Lbfgs:
    """A `Solver`. Its estimate of the curvature lives in SciPy, so each call starts a new one."""

    batches_per_epoch = 1

    def __init__(
        self, run: Run, objective: Objective, choice: Choice, settings: Settings, rows: Rows
    ) -> None:
        self._evaluate = evaluate = _FullBatch(run, objective, choice, settings, rows)
        self._settings, weights = settings, evaluate.start
        self.run = run.with_optimizer(Optimizer("lbfgs"), evaluate.gradient, evaluate.starts)
        self.learned_keys = list(weights)
        self._first = self._point = self._evaluate(self._vector(weights))
        if not self._first.is_finite:
            raise ConvergenceError(
                f"the loss ({self._first.loss}) or its gradient is not finite at the first "
                "weights. Scale the features (StandardScaler). The learner is unchanged."
            )

    def current(self, keys: Sequence[Key] | None = None) -> Run:
        return replace(self.run, state=self.run.state | self._point.weights)

    def advance(self, monitor: Monitor, epochs: int) -> Outcome:
        if not epochs:  # SciPy would take one iteration
            return "out of epochs"
        trial, began = self._point, time.perf_counter()
        outcome: Outcome | None = None

        def objective(vector: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal trial
            if (trial := self._evaluate(vector)).is_finite:
                return trial.loss, trial.gradient
            # SciPy takes an infinite loss for the end. From a worse one it steps back.
            return self._point.loss + abs(self._point.loss) + 1, np.zeros_like(vector)

        def accept(vector: np.ndarray) -> None:
            nonlocal began, outcome
            if not trial.is_finite:
                raise StopIteration
            if self._iteration(trial, time.perf_counter() - began, monitor):
                outcome = "stopped"
            elif monitor.has_settled and (self._settings.stops_early or self._is_flat(_AIM)):
                outcome = "converged"
            if outcome:
                raise StopIteration
            began = time.perf_counter()

        limits = {"maxiter": epochs, "maxfun": sys.maxsize, "maxls": 50, "gtol": 0, "ftol": 0}
        start = self._vector(self._point.weights)
        minimize(objective, start, method="L-BFGS-B", jac=True, callback=accept, options=limits)
        return outcome or self._own_outcome(len(monitor.records) == epochs)

    def _vector(self, weights: State) -> np.ndarray:
        return np.asarray(_flat(list(weights.values())) / self._evaluate.scales)

    def _iteration(self, point: _Point, seconds: float, monitor: Monitor) -> bool:
        """Move to a point. Return whether an observer wants to stop."""
        # Only now: the search for a point can fail, and would leave an epoch without an end.
        monitor.start_epoch()
        self._point = point
        record = {"epoch": monitor.epochs_done + 1, "loss": point.loss}
        if len(point.terms) > 1:
            record |= {f"loss_{name}": loss for name, loss in point.terms.items()}
        record["step_time"] = seconds
        monitor.close_epoch(record)
        return monitor.report_epoch(record)

    def _is_flat(self, share: float = 1) -> bool:
        return self._point.slope <= share * (self._settings.tol or 0)

    def _own_outcome(self, is_out_of_epochs: bool) -> Outcome:
        """Tell why SciPy has stopped."""
        if self._is_flat():
            return "converged"
        if is_out_of_epochs:
            return "out of epochs"
        # It found no lower loss. That is expected once rounding hides what there is to gain.
        epsilon = max(np.finfo(weight.dtype).eps for weight in self._point.weights.values())
        scale = max(self._first.slope, abs(self._point.loss))
        return "converged" if self._point.slope <= scale * epsilon ** (1 / 3) else "stalled"
