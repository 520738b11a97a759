"""Turning each "auto" among an estimator's parameters into a value, once the data is known."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

from onnxcustom.data.batches import Stream
from onnxcustom.data.rows import Rows
from onnxcustom.estimators import conflicts
from onnxcustom.estimators.preparation import Preparation
from onnxcustom.fitting.defaults import Call, as_parameters, choose_settings
from onnxcustom.fitting.job import Job
from onnxcustom.fitting.run import Choices
from onnxcustom.models import MLP
from onnxcustom.step.parameters import STAND_INS, is_auto
from onnxcustom.step.reducer import ALONE, Reducer


class Resolving(Preparation):
    """The part of an estimator that chooses its settings, between reading the data and training."""

    def _resolve_for_fit(
        self,
        rows: Rows,
        stream: Stream[Any] | None,
        circumstances: Sequence[str],
        has_validation: bool,
        reducer: Reducer,
        stored: Choices | None,
        overrides: dict[str, Any],
    ) -> None:
        """Choose the settings of a fit. Those that a checkpoint has `stored` stand.

        `overrides` are parameters as its run had them, where a default inside them has changed.
        """
        params, counts = self._params() | overrides, reducer.gather(len(rows))
        share = 0 if stream else params["validation_fraction"]
        lengths: Any = reducer.gather(stream and stream.length)
        call = Call(
            is_fit=True,
            rows=None if stream else max(counts),
            batches=None if None in lengths else max(lengths),
            is_repeatable=all(reducer.gather(stream is None or stream.reader.is_repeatable)),
            held_out=math.inf if has_validation else share * min(counts),
            allows_lbfgs=self._allows_lbfgs(circumstances),
            misfit=cache(partial(self._trainer.misfit, rows, reducer)),
        )
        earlier = stored or self._trainer.run.choices
        kept = earlier.values if stored or not earlier.purpose else {}
        self._resolve(params, rows, call, replace(earlier, values=kept), "fit", reducer)

    def _resolve_for_steps(self, method: str, rows: Rows, *, is_stream: bool = False) -> None:
        """Choose the settings of training that has no end. Later calls keep them."""
        if self._trainer.resolved_for == (method, is_stream):
            return
        params, earlier = self._params(), self._trainer.run.choices
        purpose = _purpose(params)
        kept = dict(earlier.values) if earlier.purpose in ("", purpose) else {}
        if is_stream or kept.get("batch_size") is None:
            kept.pop("batch_size", None)
        if method == "training_step" and is_auto(params["precondition"]):
            # Its rows only set the types, so there is nothing to measure on.
            params, kept = (
                params | {"precondition": False},
                {} if kept.get("precondition") else kept,
            )
            kept["precondition"] = False
        call = Call(is_fit=False, rows=None if is_stream else len(rows))
        self._resolve(params, rows, call, replace(earlier, values=kept), purpose, ALONE)
        self._trainer.resolved_for = method, is_stream

    def _resolve(
        self,
        params: Mapping[str, Any],
        rows: Rows,
        call: Call,
        kept: Choices,
        purpose: str,
        reducer: Reducer,
    ) -> None:
        values = dict(kept.values)
        if any(is_auto(params[name]) and name not in values for name in STAND_INS):
            job = self._job(rows, reducer)
            values = (STAND_INS if job is None else choose_settings(params, job, call)) | values
        values = {name: values[name] for name in STAND_INS if is_auto(self._params()[name])}
        is_inherited = bool(kept.values) and not kept.purpose
        self._apply(Choices(values, "" if is_inherited else purpose), params)

    def _job(self, rows: Rows, reducer: Reducer) -> Job | None:
        """Measure the job, if the rows have a loss. A weight is new until it has been trained."""
        run, model = self._trainer.run, self._options.model
        is_drawn = not run.bundle.head.get("is_restored")
        new = run.bundle.head.get("names", ()) if is_drawn else ()
        new = run.bundle.arrays if model is None or isinstance(model, MLP) else new
        job = self._trainer.job(rows, frozenset(() if run.history else new))
        return replace(job, row_bytes=max(reducer.gather(job.row_bytes)))

    def _apply(self, choices: Choices, params: Mapping[str, Any]) -> None:
        """Train by these choices from now on. Equal ones keep the compiled step."""
        trainer, whole = self._trainer, {**params, **as_parameters(choices.values)}
        self._chosen = {name: whole[name] for name in STAND_INS}
        if trainer.resolved_for is None or choices.values != trainer.run.choices.values:
            task = replace(self._task, **self._task_settings())
            trainer.resolve(self._settings_of(whole), task)
        trainer.continue_from(replace(trainer.run, choices=choices))
        trainer.resolved_for = ()

    def _show(self, choices: Choices) -> None:
        """Set `settings_` for a run that was stored without it."""
        params, stored = self._params(), as_parameters(choices.values)
        self._chosen = {
            k: stored.get(k, params[k]) if is_auto(params[k]) else params[k] for k in STAND_INS
        }

    def _allows_lbfgs(self, circumstances: Sequence[str]) -> bool:
        params = self._params() | {"optimizer": "lbfgs"}
        return (
            conflicts.find(params, self._trainer.given.replace(optimizer="lbfgs"), *circumstances)
            is None
        )


def _purpose(params: Mapping[str, Any]) -> str:
    """Write down the parameters that the choices for ``partial_fit`` depend on."""
    optimizer = params["optimizer"]
    kind = optimizer if isinstance(optimizer, str) else type(optimizer).__name__
    autos = [name for name in STAND_INS if is_auto(params[name])]
    return repr([autos, kind, params["trainable"], params["frozen"], params["relative_steps"]])
