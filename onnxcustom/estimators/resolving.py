"""Turning each "auto" among an estimator's parameters into a value, once the data is known."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from functools import cache, partial
from typing import Any

from onnxcustom.configurable import Configurable
from onnxcustom.data.batches import Stream
from onnxcustom.data.rows import Rows
from onnxcustom.estimators import conflicts
from onnxcustom.estimators.route import Route
from onnxcustom.fitting.defaults import Call, as_parameters, choose_settings
from onnxcustom.fitting.job import Job
from onnxcustom.fitting.run import Choices
from onnxcustom.models import MLP
from onnxcustom.step.parameters import STAND_INS, is_auto
from onnxcustom.step.settings import Settings
from onnxcustom.tasks.base import Task

_FIT = "fit"


def resolve_for_fit(
    route: Route, rows: Rows, stream: Stream[Any] | None, has_val: bool, stored: Choices | None
) -> None:
    """Choose the settings of a fit. Those that a checkpoint has `stored` stand."""
    gather, params = route.reducer.gather, route.params
    counts, share = gather(len(rows)), 0 if stream else params["validation_fraction"]
    lengths: Any = gather(stream and stream.length)
    with_lbfgs = params | {"optimizer": "lbfgs"}, route.given.replace(optimizer="lbfgs")
    call = Call(
        is_fit=True,
        rows=None if stream else max(counts),
        batches=None if None in lengths else max(lengths),
        is_repeatable=all(gather(stream is None or stream.reader.is_repeatable)),
        held_out=math.inf if has_val else share * min(counts),
        allows_lbfgs=conflicts.find(*with_lbfgs, *route.circumstances) is None,
        misfit=cache(partial(route.trainer.misfit, rows, route.reducer)),
    )
    earlier = stored or route.trainer.run.choices
    standing = earlier.values if stored or not earlier.purpose else {}
    resolve(route, params, rows, call, replace(earlier, values=standing), _FIT)
    route.trainer.resolved_for = _FIT


def resolve_for_steps(route: Route, method: str, rows: Rows, *, is_stream: bool = False) -> None:
    """Choose the settings of training that has no end. Later calls keep them."""
    if route.trainer.resolved_for == (method, is_stream):
        return
    params, earlier = route.params, route.trainer.run.choices
    purpose = _purpose(params)
    standing = dict(earlier.values) if earlier.purpose in ("", purpose) else {}
    if is_stream or standing.get("batch_size") is None:
        standing.pop("batch_size", None)
    if method == "training_step" and is_auto(params["precondition"]):
        unscaled = {"precondition": False}  # its rows only set the types, so nothing is measured
        params = params | unscaled
        standing = unscaled if standing.get("precondition") else standing | unscaled
    call = Call(is_fit=False, rows=None if is_stream else len(rows))
    resolve(route, params, rows, call, replace(earlier, values=standing), purpose)
    route.trainer.resolved_for = method, is_stream


def resolve(
    route: Route, params: dict[str, Any], rows: Rows, call: Call, standing: Choices, purpose: str
) -> None:
    """Give each "auto" a value, unless one is `standing`. Equal ones keep the compiled step."""
    trainer, values = route.trainer, standing.values
    if any(is_auto(params[name]) and name not in values for name in STAND_INS):
        has_loss = route.task.has_loss(rows)
        values = (
            choose_settings(params, _job(route, rows), call) if has_loss else STAND_INS
        ) | values
    values = {name: values[name] for name in STAND_INS if is_auto(route.params[name])}
    choices = Choices(values, "" if standing.values and not standing.purpose else purpose)
    trainer.chosen = chosen_settings(params, choices)
    if trainer.resolved_for is None or values != trainer.run.choices.values:
        settings = Settings.of(whole := params | trainer.chosen)
        if not _is_same(task := route.task.configured(whole), route.task):
            route.task = task  # else the objective that the job was measured on still serves
        if route.task.compares_rows:  # the loop takes one large batch, which the task runs in parts
            size = settings.batch_size * settings.accumulate
            settings = settings.replace(batch_size=size, accumulate=1)
        trainer.settings = settings
    trainer.run = replace(trainer.run, task=route.task, choices=choices)


def _is_same(task: Task, other: Task) -> bool:
    """Tell whether two tasks differ in nothing but which copy of a component they hold."""

    def is_same(a: Any, b: Any) -> bool:
        is_copy = isinstance(a, Configurable) and type(a) is type(b)
        return a is b or (is_copy and vars(a).keys() == vars(b).keys() and have_same(a, b, vars(a)))

    def have_same(a: Any, b: Any, names: Iterable[str]) -> bool:
        return all(is_same(getattr(a, name), getattr(b, name)) for name in names)

    return type(task) is type(other) and have_same(task, other, (f.name for f in fields(task)))


def chosen_settings(params: Mapping[str, Any], choices: Choices) -> dict[str, Any]:
    """Return the parameters that may be "auto", each as it was given or as it has been chosen."""
    chosen = as_parameters(choices.values)
    return {k: chosen.get(k, params[k]) if is_auto(params[k]) else params[k] for k in STAND_INS}


def _job(route: Route, rows: Rows) -> Job:
    """Measure the job. A weight is new until it has been trained."""
    run, head = route.trainer.run, route.trainer.run.bundle.head
    new = () if head.get("is_restored") else head.get("names", ())
    new = {*new, *run.bundle.fresh} - {*run.bundle.replaced}
    new = run.bundle.arrays if isinstance(route.params["model"], MLP | None) else new
    job = route.trainer.job(rows, frozenset(() if run.history else new))
    return replace(job, row_bytes=max(route.reducer.gather(job.row_bytes)))


def _purpose(params: Mapping[str, Any]) -> str:
    """Write down the parameters that the choices for ``partial_fit`` depend on."""
    optimizer = params["optimizer"]
    kind = optimizer if isinstance(optimizer, str) else type(optimizer).__name__
    autos = [name for name in STAND_INS if is_auto(params[name])]
    return repr([autos, kind, params["trainable"], params["frozen"], params["relative_steps"]])
