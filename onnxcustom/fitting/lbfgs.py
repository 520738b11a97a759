"""SciPy's L-BFGS over the loss and the gradient of all the rows. An iteration is an epoch."""

from __future__ import annotations

import math
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from onnxcustom.compiler.compiling import compile_graph
from onnxcustom.compiler.evaluator import Evaluator
from onnxcustom.compiler.trunk import find_trunk
from onnxcustom.data.rows import BATCH, Arrays, Rows
from onnxcustom.data.stream import Stream
from onnxcustom.exceptions import ConvergenceError
from onnxcustom.fitting.course import Course, Observer, Outcome
from onnxcustom.fitting.run import Run
from onnxcustom.fitting.sessions import Engine
from onnxcustom.graph import Value
from onnxcustom.graph.rewriting import substitute
from onnxcustom.step.network import Network
from onnxcustom.step.objective import Gradient, Objective
from onnxcustom.step.settings import Settings

_AIM = 0.01
"""Training ends early at a gradient of this share of ``tol``. At ``tol`` itself, which is enough
not to warn, a linear model's probabilities can still be off by tens of times as much."""


class _Point(NamedTuple):
    """The objective at some weights."""

    weights: Arrays
    loss: float
    terms: dict[str, float]
    gradient: np.ndarray

    @property
    def slope(self) -> float:
        return float(np.abs(self.gradient).max())

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss + self.slope)


class _ChunkShare(Objective):
    """What a chunk of the rows adds to the objective of them all."""

    def __init__(self, network: Network, run: Run, settings: Settings, rows: Rows) -> None:
        super().__init__(network, run.task, run.fields)
        masses = Evaluator(self.data, {}, self.masses, settings.device, settings.n_threads)
        self._whole = _sums(masses, [rows], {})

    def parts(self, losses: Mapping[str, Value]) -> dict[str, Value]:
        return {
            name: loss * self.masses[name] / (float(self._whole[name]) or 1.0)
            for name, loss in losses.items()
        }

    def total(self, losses: Mapping[str, Value]) -> Value:
        return super().total(self.parts(losses))


class _FullBatch:
    """The objective as a function of one float64 vector. Its memory does not grow with the rows."""

    def __init__(self, network: Network, run: Run, settings: Settings, rows: Rows) -> None:
        objective = _ChunkShare(network, run, settings, rows)
        gradient = Gradient(objective, settings)
        if gradient.is_random or gradient.statistics:
            raise ValueError(
                "optimizer='lbfgs' cannot be combined with Dropout or BatchNormalization in "
                "training mode, since it needs the same loss each time. Export the model for "
                "inference, or choose another optimizer."
            )
        self.start = {name: network.source.arrays[name] for name in gradient.weights}
        self._terms = list(gradient.losses)
        terms = {f"term.{k}": v for k, v in objective.parts(gradient.losses).items()}
        outputs = _named(gradient.loss, gradient.gradients) | terms
        outputs = dict(zip(outputs, substitute(outputs.values(), gradient.closed)))
        data = objective.data
        if (
            trunk := find_trunk(outputs.values(), data, rows, settings.device, settings.n_threads)
        ) is not None:
            data = {key: Value(value.type) for key, value in trunk.outputs.items()}
            cut = dict(zip(trunk.outputs.values(), data.values()))
            outputs, rows = dict(zip(outputs, substitute(outputs.values(), cut))), trunk(rows)
        self._loss = Evaluator(data, gradient.weights, outputs, settings.device, settings.n_threads)
        self._batches = [rows]
        if any(BATCH not in term.losses.shape[:1] for term in objective.terms.values()):
            # One number for a whole batch may depend on which rows are together.
            edges = range(settings.batch_size, len(rows), settings.batch_size)
            self._batches = [rows.select(part) for part in np.split(np.arange(len(rows)), edges)]
        penalty, pulls = gradient.penalty()
        self._penalty = None
        if penalty is not None:
            self._penalty = compile_graph(gradient.weights, _named(penalty, pulls), settings.device)

    def __call__(self, vector: np.ndarray) -> _Point:
        weights, rest = {}, vector
        with np.errstate(all="ignore"):  # a trial step may overflow
            for name, like in self.start.items():
                weights[name] = rest[: like.size].reshape(like.shape).astype(like.dtype)
                rest = rest[like.size :]
            sums = _sums(self._loss, self._batches, weights)
            for key, array in (self._penalty.run(weights) if self._penalty else {}).items():
                sums[key] = sums[key] + array
        terms = {name: float(sums[f"term.{name}"]) for name in self._terms}
        gradient = _flat([sums[f"gradient.{name}"] for name in weights])
        return _Point(weights, float(sums["objective.value"]), terms, gradient)


def _named(value: Value, gradients: Mapping[str, Value]) -> dict[str, Value]:
    return {"objective.value": value} | {f"gradient.{name}": g for name, g in gradients.items()}


def _sums(evaluator: Evaluator, batches: Sequence[Rows], weights: Arrays) -> Arrays:
    sums: Arrays = {}
    for rows in batches:
        for chunk in evaluator(rows, weights):
            sums = {key: np.add(sums.get(key, 0), a, dtype=float) for key, a in chunk.items()}
    return sums


def _flat(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.concatenate([np.ravel(array) for array in arrays], dtype=float)


class Lbfgs(Course):
    """Its estimate of the curvature lives in SciPy, so each course starts a new one."""

    def __init__(
        self,
        run: Run,
        engine: Engine,
        settings: Settings,
        rows: Rows,
        validation: Rows | Stream | None,
    ) -> None:
        run = replace(run, fields=dict(rows.fields))
        self._evaluate = _FullBatch(engine.network(run, rows), run, settings, rows)
        weights = self._evaluate.start
        trained = tuple(dict.fromkeys((*run.weights, *weights)))
        run = replace(run, state=run.raw | weights, weights=trained, optimizer=("lbfgs",))
        super().__init__(run, engine, settings, validation)
        self._first = self._point = self._evaluate(_flat(list(weights.values())))
        if not self._first.is_finite:
            raise ConvergenceError(
                f"the loss ({self._first.loss}) or its gradient is not finite at the first "
                "weights. Scale the features (StandardScaler). The learner is unchanged."
            )

    def _current(self, names: Sequence[str] | None = None) -> Run:
        return replace(self._start, state=self._start.state | self._point.weights)

    def _learned_names(self) -> list[str]:
        return list(self._point.weights)

    def _advance(self, epochs: int, observers: Sequence[Observer], may_stop: bool) -> Outcome:
        trial, began = self._point, time.perf_counter()
        ending: Outcome | None = None

        def objective(vector: np.ndarray) -> tuple[float, np.ndarray]:
            nonlocal trial
            if (trial := self._evaluate(vector)).is_finite:
                return trial.loss, trial.gradient
            # SciPy takes an infinite loss for the end. From a worse one it steps back.
            return self._point.loss + abs(self._point.loss) + 1, np.zeros_like(vector)

        def accept(vector: np.ndarray) -> None:
            nonlocal began, ending
            if not trial.is_finite:
                raise StopIteration
            if self._iteration(trial, time.perf_counter() - began, observers):
                ending = "stopped"
            elif self._has_settled() and (self.settings.early_stopping or self._is_flat(_AIM)):
                ending = "converged"
            if ending:
                raise StopIteration
            began = time.perf_counter()

        limits = {"maxiter": epochs, "maxfun": sys.maxsize, "maxls": 50, "gtol": 0, "ftol": 0}
        start = _flat(list(self._point.weights.values()))
        minimize(objective, start, method="L-BFGS-B", jac=True, callback=accept, options=limits)
        return ending or self._own_ending(epochs)

    def _iteration(self, point: _Point, seconds: float, observers: Sequence[Observer]) -> bool:
        """Move to a point. Returns whether an observer wants to stop."""
        # Only now: the search for a point can fail, and would leave an epoch without an end.
        for observer in observers:
            observer.on_epoch_start(self)
        self._point = point
        record = {"epoch": self.epochs_done + 1, "loss": point.loss}
        if len(point.terms) > 1:
            record |= {f"loss_{name}": loss for name, loss in point.terms.items()}
        record["step_time"] = seconds
        self._close_epoch(record)
        return bool(sum(observer.on_epoch(self, record) for observer in observers))

    def _is_flat(self, share: float = 1) -> bool:
        return self._point.slope <= share * (self.settings.tol or 0)

    def _own_ending(self, epochs: int) -> Outcome:
        """Why SciPy has stopped."""
        if self._is_flat():
            return "converged"
        if len(self.records) == epochs:
            return "out of epochs"
        # It found no lower loss. That is expected once rounding hides what there is to gain.
        epsilon = max(np.finfo(weight.dtype).eps for weight in self._point.weights.values())
        scale = max(self._first.slope, abs(self._point.loss))
        return "converged" if self._point.slope <= scale * epsilon ** (1 / 3) else "stalled"
