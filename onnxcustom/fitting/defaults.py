"""What each "auto" becomes: two short tables, and no search. ``_doc/settings.md`` shows them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from onnxcustom.fitting.job import ADAPTER, NEW, PRETRAINED, Job, Misfit
from onnxcustom.step.parameters import GUARD, is_auto, is_lbfgs
from onnxcustom.training import Adam, AdamW, BaseLearningUpdate, CosineDecay, RMSprop, Warmup
from onnxcustom.training.names import choose

SMALL, HUGE = 10**6, 5 * 10**7
"""Sizes of a model, in values."""
RATES = {  # the peak rate of Adam, in a model that is: small, large, huge, a vision transformer
    NEW: (1e-2, 1e-2, 1e-2, 3e-3),
    ADAPTER: (3e-3, 2e-3, 2e-3, 1e-3),
    PRETRAINED: (1e-3, 1e-4, 5e-5, 1e-5),
}
JOB_RATES = {
    "ctc": {NEW: 3e-3, ADAPTER: 1e-3, PRETRAINED: 1e-4},
    "detection": {NEW: 1e-2, ADAPTER: 2e-3, PRETRAINED: 2e-3},
    "segmentation": {NEW: 3e-3, ADAPTER: 2e-3, PRETRAINED: 1e-3},
    "segmentation by a transformer": {NEW: 3e-3, ADAPTER: 1e-3, PRETRAINED: 6e-5},  # SegFormer's
    "seq2seq": {ADAPTER: 1e-3, PRETRAINED: 5e-5},
    "speech": {ADAPTER: 1e-3, PRETRAINED: 5e-5},
    "T5": {ADAPTER: 3e-3, PRETRAINED: 5e-4},  # whose weights are far larger
}
"""In place of those, for the jobs that have rates of their own."""
PRECONDITIONED_RATES = {"one layer": 0.1, "more": 0.01}
"""For every role. About the share of their spread by which a step moves the outputs."""
CAUTIOUS_ROWS, MOST_LICENCE = 400, 10
"""A fit multiplies those by its rows over 400, or by its typical `Misfit` if that is more."""


class Pace(NamedTuple):
    batch_size: int
    steps: int
    """What the epochs should add up to, within their limits."""
    epochs: tuple[int, int]


PACES = {
    "given rate": Pace(200, 3000, (10, 200)),  # a small model, as scikit-learn would train it
    "new table": Pace(32, 1500, (100, 300)),  # a new MLP, or a table's model that is lost
    "new": Pace(32, 1500, (30, 300)),  # a new head alone, or another small model that is lost
    "table": Pace(32, 2000, (5, 20)),
    "small": Pace(32, 300, (3, 30)),
    "large": Pace(16, 50, (3, 8)),
    "language": Pace(8, 30, (2, 3)),
    "ctc": Pace(8, 50, (3, 30)),
    "detection": Pace(4, 1000, (10, 100)),
    "seq2seq": Pace(8, 60, (3, 10)),
    "T5": Pace(8, 60, (3, 10)),
    "speech": Pace(4, 18, (3, 6)),
    "segmentation": Pace(8, 400, (10, 100)),
}
WARMUP_SHARE, WARMUP_STEPS = 0.1, 20
ENDLESS = 0.5
"""The share of the peak rate where no decay will follow, as in ``partial_fit``."""
UNSCALED_UPDATE = 10
"""How many times Adam's rate an update gets that does not divide by the size of the gradient."""
DECAY_ROWS, MOST_DECAY = 500, 0.3
"""A new MLP could learn a small table by heart, so its weights decay by (500 / rows) ** 2."""
MEMORY = 2 << 30
"""Bytes for the activations of a batch. A fixed number keeps a fit the same on every machine."""
LEAST_HELD_OUT = 10
LBFGS_ITERATIONS, LBFGS_MOST_ROWS, LBFGS_ROWS_PER_VALUE = 1000, 10**6, 5


@dataclass(frozen=True)
class Call:
    """How the estimator has been called."""

    is_fit: bool
    """Otherwise nothing tells when training will end."""
    rows: int | None
    """Those of the process that has the most. None if they come in batches."""
    batches: int | None = None
    """How many of those an epoch has, if that is known."""
    is_repeatable: bool = True
    held_out: float = 0
    """How many rows there would be to validate on."""
    allows_lbfgs: bool = False
    misfit: Callable[[], Misfit] = Misfit


def choose_settings(params: Mapping[str, Any], job: Job, call: Call) -> dict[str, Any]:
    """Choose a value for each parameter that is "auto", as plain data for `as_parameters`."""
    given = {name for name, value in params.items() if not is_auto(value)}
    may_guard = call.is_fit and "max_iter" not in given and call.held_out >= LEAST_HELD_OUT
    is_guarded = may_guard and not job.starts_anew
    chosen: dict[str, Any] = {"early_stopping": GUARD if is_guarded else False}
    if params["scoring"] is not None:
        chosen["early_stopping"] = may_guard
    is_free = given.isdisjoint(["optimizer", "learning_rate", "batch_size", "max_iter"])
    if is_lbfgs(params["optimizer"]) or (is_free and _suits_lbfgs(job, call)):
        chosen |= {"optimizer": "lbfgs", "learning_rate": None, "clip_norm": None}
        chosen |= {"max_iter": LBFGS_ITERATIONS, "batch_size": PACES["given rate"].batch_size}
        chosen["precondition"] = is_free and job.is_dense_table
    else:
        chosen |= _for_steps(params, given, job, call)
    return {name: value for name, value in chosen.items() if name not in given}


def _suits_lbfgs(job: Job, call: Call) -> bool:
    """Tell whether to use L-BFGS. Its optimum on few rows is worse than a model in service."""
    if not (call.allows_lbfgs and job.is_linear and job.is_smooth and call.rows):
        return False
    if job.starts_anew or call.rows >= max(10 * job.features, LBFGS_ROWS_PER_VALUE * job.size):
        return call.rows <= LBFGS_MOST_ROWS
    return call.rows >= 2 * job.size and call.misfit().is_lost


def _for_steps(params: Mapping[str, Any], given: set[str], job: Job, call: Call) -> dict[str, Any]:
    has_rate = "learning_rate" in given
    optimizer = params["optimizer"] if "optimizer" in given else "adam"
    is_adaptive = isinstance(choose("optimizer", optimizer, BaseLearningUpdate), Adam | RMSprop)
    # On raw columns, a new MLP starts too far off for steps in the units of its outputs.
    is_fresh = job.is_new and (job.is_standardized or not job.is_linear)
    suits_units = job.is_dense_table and not is_fresh and is_adaptive
    is_plain = has_rate or params["relative_steps"] or not suits_units
    precondition = params["precondition"] if "precondition" in given else not is_plain

    is_small = (job.size < SMALL or job.is_table) and not job.is_language_model
    will_train = call.is_fit and params["max_iter"] != 0
    is_unknown = will_train and is_small and not (has_rate or job.starts_anew)
    misfit = call.misfit() if is_unknown else Misfit()
    pace = PACES[_kind(job, has_rate, misfit.is_lost)]
    batch_size = params["batch_size"] if "batch_size" in given else _batch_size(pace, job, call)
    batches = call.batches if call.rows is None else math.ceil(call.rows / (batch_size or math.inf))
    updates = max(1, math.ceil((batches or pace.steps) / params["accumulate"]))
    epochs = min(max(math.ceil(pace.steps / updates), pace.epochs[0]), pace.epochs[1])

    decays = call.is_fit and batches is not None
    factor = (1 if decays else ENDLESS) * (1 if is_adaptive else UNSCALED_UPDATE)
    rates = _peaks(job, misfit, precondition)
    if precondition and decays and not job.starts_anew:
        licence = max((call.rows or CAUTIOUS_ROWS) / CAUTIOUS_ROWS, misfit.typical)
        factor *= MOST_LICENCE if misfit.is_lost else min(licence, MOST_LICENCE)
    if precondition and not call.is_fit and call.rows:  # a step on fewer rows is noisier
        factor *= math.sqrt(min(call.rows / pace.batch_size, 1))
    peaks = {pattern: float(f"{rate * factor:.3g}") for pattern, rate in rates.items()}
    is_unregularized = not has_rate and params["penalty"] is None and not job.is_linear
    if job.is_new and job.is_standardized and is_unregularized and call.is_fit and call.rows:
        optimizer = {"weight_decay": float(f"{min((DECAY_ROWS / call.rows) ** 2, MOST_DECAY):.2g}")}
    return {
        "optimizer": optimizer,
        "learning_rate": {"peaks": peaks, "decays": decays},
        "max_iter": epochs if call.is_fit and call.is_repeatable else 1,
        "batch_size": batch_size,
        "clip_norm": None if has_rate or (job.is_table and is_adaptive) else 1.0,
        "precondition": precondition,
    }


def _peaks(job: Job, misfit: Misfit, precondition: bool) -> dict[str, float]:
    if precondition:
        return {"*": PRECONDITIONED_RATES["one layer" if job.is_linear else "more"]}
    if job.name in JOB_RATES:
        rates = JOB_RATES[job.name]
        if job.is_vision_transformer:
            rates = JOB_RATES.get(f"{job.name} by a transformer", rates)
        return {pattern: rates[role] for pattern, role in job.patterns.items()}
    size = (job.size >= SMALL) + (job.size >= HUGE)
    column = -1 if size and job.is_vision_transformer else size
    roles = {"*": ADAPTER} if misfit.is_lost else job.patterns
    return {pattern: RATES[role][column] for pattern, role in roles.items()}


def _kind(job: Job, has_rate: bool, is_lost: bool) -> str:
    is_cheap = job.size < SMALL or job.is_table or job.trains_only_a_head
    if job.name in PACES:
        return job.name
    if job.is_language_model:
        return "language"
    if has_rate and is_cheap:
        return "given rate"
    if is_lost or (job.roles == {NEW} and is_cheap):
        return "new table" if job.is_table else "new"
    return "table" if job.is_table else "small" if job.size < SMALL else "large"


def _batch_size(pace: Pace, job: Job, call: Call) -> int | None:
    if call.rows is None:
        return None
    size = pace.batch_size
    if call.is_fit and job.is_table:  # a step on few rows of a table is mostly overhead
        size = max(size, min(call.rows // 200, 256))
    return max(min(size, MEMORY // max(job.row_bytes, 1)), 1 + job.compares_rows)


def as_parameters(chosen: Mapping[str, Any]) -> dict[str, Any]:
    """Turn what `choose_settings` gave into values that an estimator's parameters take."""
    if isinstance(chosen.get("optimizer"), Mapping):
        chosen = {**chosen, "optimizer": AdamW(**chosen["optimizer"])}
    if not isinstance(plan := chosen.get("learning_rate"), Mapping):
        return dict(chosen)
    schedules = {
        pattern: Warmup(CosineDecay(peak), WARMUP_SHARE)
        if plan["decays"]
        else Warmup(peak, WARMUP_STEPS)
        for pattern, peak in plan["peaks"].items()
    }
    return {**chosen, "learning_rate": schedules if len(schedules) > 1 else schedules["*"]}
