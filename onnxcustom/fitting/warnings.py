"""The warnings about a call of training that has wasted its steps."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from onnxcustom.analysis.constants import X_STD
from onnxcustom.data.rows import Rows, input_key
from onnxcustom.fitting.monitor import Monitor
from onnxcustom.fitting.run import Run
from onnxcustom.step.parameters import ONE_RATE
from onnxcustom.step.settings import Settings
from onnxcustom.step.state import FIT_ORIGIN, FIT_SPAN, UPDATES, State
from onnxcustom.step.stepper import rate_of
from onnxcustom.training import BaseLearningRate, Constant

_UNSCALED = 10
"""Standardized features are hardly ever this large."""


def warnings_for(monitor: Monitor, run: Run, settings: Settings, rows: Rows) -> Iterator[str]:
    """Yield the warnings for a call that has ended in this run. `rows` are some of its data."""
    if not monitor.records:
        return
    if settings.precision == "int8" and not settings.device.is_host:
        yield f"precision='int8' is for a CPU. On {settings.device}, the steps were not rounded."
    if (start := run.start) is not None and run.best_epoch == start["epoch"]:
        name, last = "val_score" if "val_score" in start else "val_loss", monitor.records[-1]
        advice = (
            "val_loss did fall, so the score may need more epochs, a higher learning_rate, or "
            "more validation rows to show it."
            if last["val_loss"] < start["val_loss"]
            else f"Unless this data has nothing to teach the model, {_advice(run, settings, rows)}"
        )
        yield (
            f"No epoch beat the starting weights, so they are kept: {name} was "
            f"{start[name]:.3g} at the start, and {last[name]:.3g} at the end. {advice}"
        )
    for pattern, schedule in settings.learning_rate.items():
        is_zero = monitor.records[-1].get(rate_of(pattern)) == 0
        if is_zero and (step := _first_idle_step(schedule, run.state)) is not None:
            name = "learning_rate" + (f"[{pattern!r}]" if pattern != ONE_RATE else "")
            yield (
                f"{name}={schedule!r} reached zero after {step:,} updates, so those after them "
                "have learned nothing. Give it more steps; CosineDecay(steps='auto') spans a fit."
            )


def _advice(run: Run, settings: Settings, rows: Rows) -> str:
    if settings.lbfgs:
        return "it has overfitted. Set a penalty."
    if "learning_rate" in run.choices.values:
        return "it needs more rows, or labels with fewer errors."
    cause = "learning_rate is too high: try a tenth of it."
    if X_STD not in run.bundle.arrays and (largest := _largest_feature(rows)) > _UNSCALED:
        cause += (
            f" X has values as large as {largest:,.0f}. Unless the model scales them, such "
            "unscaled features need a far lower rate; or, for a new model, a StandardScaler or "
            "MLP(standardize=True)."
        )
    operators = {node.op_type for node in run.bundle.structure().graph.node}
    is_folded = "Conv" in operators and not any(k.endswith("Normalization") for k in operators)
    if is_folded and settings.relative_steps is None:
        cause += (
            " The model has convolutions and no normalisation. If that was folded into the "
            "filters, as PyTorch's export does, set relative_steps=True."
        )
    return cause


def _largest_feature(rows: Rows) -> float:
    floats = {
        key: field
        for key, field in rows.fields.items()
        if key.startswith(input_key("")) and np.dtype(field.dtype).kind == "f"
    }
    sample = replace(rows, fields=floats).take(slice(0, 8 if rows.sparse_keys else 32))
    return max((float(np.nanmax(np.abs(x), initial=0)) for x in sample.values()), default=0)


def _first_idle_step(schedule: BaseLearningRate, state: State) -> int | None:
    """Find where a schedule has fallen to zero and stayed. None if it was never above that."""
    if isinstance(schedule, Constant) or schedule.start():
        return None
    span = {"span": state[FIT_SPAN]} if schedule.spans_fit else {}
    done = int(state[UPDATES] - (state[FIT_ORIGIN] if span else 0))

    def is_idle(step: int) -> bool:
        return bool(schedule(step, span).numpy() == 0)

    moving = [step for step in (2**n - 1 for n in range(done.bit_length())) if not is_idle(step)]
    if not moving or not is_idle(done):
        return None
    return bisect_left(range(done), True, lo=moving[-1], key=is_idle)
