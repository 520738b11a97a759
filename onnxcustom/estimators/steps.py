"""An estimator's step as a plain ONNX model, and the state of such a step taken back."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from onnxcustom.configurable import with_defaults
from onnxcustom.data.rows import Rows
from onnxcustom.estimators.resolving import resolve_for_steps
from onnxcustom.estimators.route import Route
from onnxcustom.fitting.sessions import SessionCache
from onnxcustom.stored import rebuilding, steps
from onnxcustom.training import TrainingStep

_METHOD = "training_step"


def training_step(estimator: Any, X: Any, y: Any, target: str) -> TrainingStep:
    twin = object.__new__(type(estimator))
    twin.__dict__.update(vars(estimator))
    if estimator.__sklearn_is_fitted__():
        twin._trainer = replace(estimator._trainer)
    route = Route(twin, twin._params(), _METHOD)
    resolve_for_steps(route, _METHOD, rows := route.begin((X, y, None)))
    (trainer := route.trainer).measure(rows)
    return steps.portable_step(trainer.run, trainer.settings, rows, target)


def load_state(estimator: Any, step: TrainingStep, X: Any, y: Any) -> None:
    (choices, defaults), params = steps.origin_of(step, estimator), estimator._params()
    params["learning_rate"] = with_defaults(params["learning_rate"], defaults)
    route = Route(estimator, params, "load_state", _METHOD)

    def load(rows: Rows) -> None:
        trainer = route.trainer
        trainer.run, trainer.resolved_for = replace(trainer.run, choices=choices), None
        trainer.sessions = SessionCache()
        resolve_for_steps(route, _METHOD, rows)
        trainer.measure(rows)
        trainer.continue_from(steps.with_state(step, trainer.run, trainer.settings, rows, params))

    def attempt(model: Any) -> None:
        route.build(model, (X, y, None), None, seed)
        route.adopt(steps.as_in_step(step, route.trainer.run))
        load(route.rows(X, y, None))

    with route.all_or_nothing():
        if not route.is_new:
            return load(route.begin((X, y, None)))
        seed, models = route.seed(), rebuilding.candidates(params["model"], step.state, defaults)
        return rebuilding.first_that_fits(models, attempt)
