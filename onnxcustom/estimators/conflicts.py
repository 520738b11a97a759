"""The settings, methods and kinds of data that cannot go together, whatever the model is."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any

from onnxcustom.step.settings import Settings
from onnxcustom.training import L1, ElasticNet

Params = Mapping[str, Any]


def _is_kinked(penalty: Any) -> bool:
    return isinstance(penalty, L1) or (isinstance(penalty, ElasticNet) and penalty.l1_ratio > 0)


# fact: (the parameter that it is about, whether it holds)
_FACTS: dict[str, tuple[str, Callable[[Params, Settings], Any]]] = {
    "accumulation": ("accumulate", lambda p, s: p["accumulate"] > 1),
    "average": ("average", lambda p, s: s.average is not None),
    "average by epoch": ("average", lambda p, s: s.average and s.average.start_epoch is not None),
    "balancing": ("class_weight", lambda p, s: isinstance(p.get("class_weight"), str)),
    "batch size": ("batch_size", lambda p, s: p["batch_size"] not in ("auto", None)),
    "checkpoint": ("checkpoint", lambda p, s: p["checkpoint"] is not None),
    "clipping": ("clip_norm", lambda p, s: s.clip_norm is not None),
    "early stopping": ("early_stopping", lambda p, s: s.restores),
    "kinked penalty": ("penalty", lambda p, s: _is_kinked(s.penalty)),
    "lbfgs": ("optimizer", lambda p, s: s.lbfgs),
    "low precision": ("precision", lambda p, s: s.precision != "full"),
    "no epochs": ("max_iter", lambda p, s: p["max_iter"] == 0),
    "preconditioning": ("precondition", lambda p, s: s.precondition),
    "rate by epoch": (
        "learning_rate",
        lambda p, s: any(r.start() for r in s.learning_rate.values()),
    ),
    "rate over the fit": ("learning_rate", lambda p, s: s.spans_fit),
    "relative steps": ("relative_steps", lambda p, s: s.relative_steps is not None),
    "schedule": (
        "learning_rate",
        lambda p, s: not isinstance(p["learning_rate"], Real | str | None),
    ),
    "scoring": ("scoring", lambda p, s: p["scoring"] is not None),
    "warm start": ("warm_start", lambda p, s: p["warm_start"]),
}

_NO_STEPS = "L-BFGS takes no steps on batches. Use fit, or another optimizer"
_BY_EPOCH = "it acts between epochs. Use one that goes by steps, such as EMA or CosineDecay"
_NO_END = "it cannot know when training will end. Give the schedule a number of steps"
_AS_DICT = "Pass a dict, such as one from compute_class_weight"

# Each side is one of the facts, or else a circumstance that the caller of `check` names.
_CONFLICTS = (
    ("lbfgs", "kinked penalty", "it needs a smooth penalty, such as L2"),
    ("lbfgs", "schedule", "it sizes its own steps"),
    ("lbfgs", "relative steps", "it sizes its own steps"),
    ("lbfgs", "clipping", "it needs the exact gradient"),
    ("lbfgs", "low precision", "it needs the exact gradient"),
    ("lbfgs", "average", "it leaves no noise to average out"),
    ("lbfgs", "accumulation", "it takes all the rows at once already"),
    ("lbfgs", "batches", "it needs all the rows at once"),
    ("partial_fit", "lbfgs", _NO_STEPS),
    ("partial_fit", "early stopping", "it is one epoch"),
    ("partial_fit", "rate over the fit", _NO_END),
    ("partial_fit", "scoring", "it has no validation data. Use fit with warm_start and X_val"),
    ("partial_fit", "balancing", f"it sees only part of y. {_AS_DICT}"),
    (
        "partial_fit",
        "checkpoint",
        "that holds a run on one set of data. Set checkpoint=None, and pickle the estimator "
        "between calls",
    ),
    ("preconditioning", "relative steps", "each sets the size of a weight's steps"),
    ("load_state", "lbfgs", _NO_STEPS),
    ("training_step", "lbfgs", _NO_STEPS),
    ("training_step", "accumulation", "it is one batch"),
    ("training_step", "average by epoch", _BY_EPOCH),
    ("training_step", "rate by epoch", _BY_EPOCH),
    ("training_step", "rate over the fit", _NO_END),
    ("a checkpoint", "no epochs", "there is no epoch to save. To open one, use load_checkpoint"),
    ("DataParallel", "lbfgs", _NO_STEPS),
    ("DataParallel", "scoring", "the scores of the ranks' rows do not add up to that of all"),
    ("DataParallel", "in-batch negatives", "each process would see only its own. Use accumulate"),
    ("lbfgs", "in-batch negatives", "it has no batches. Choose another optimizer"),
    (
        "accumulation",
        "in-batch negatives of a stream",
        "each batch would see only its own. Pass the rows themselves, or larger batches",
    ),
    (
        "a checkpoint",
        "warm start",
        "each says where fit goes on from. To train a checkpointed run for longer, raise max_iter",
    ),
    (
        "a checkpoint",
        "lbfgs",
        "SciPy does not give out its state. Use warm_start, and pickle the estimator between fits",
    ),
    *(
        ("checkpoint", batches, "nothing tells whether they are the same when a run resumes. Use "
         "warm_start, and pickle the estimator between fits")
        for batches in ("batches", "batches in X_val")
    ),
    ("balancing", "batches", f"it needs all of y at once. {_AS_DICT}"),
    ("balancing", "batches in X_val", f"it needs all of y at once. {_AS_DICT}"),
    ("batch size", "batches", "each batch is one step, as it comes. Leave it at 'auto'"),
    ("scoring", "batches in X_val", "a scorer needs all the rows at once. Pass them as arrays"),
    ("scoring", "fit without validation data", "pass X_val, or set early_stopping=True"),
    ("early stopping", "batches without X_val", "no rows can be set aside. Pass X_val"),
)  # fmt: skip


def check(params: Params, settings: Settings, *circumstances: str) -> None:
    """Raise if these parameters conflict with each other, or with how they are about to be used."""
    if (conflict := find(params, settings, *circumstances)) is not None:
        raise ValueError(conflict)


def find(params: Params, settings: Settings, *circumstances: str) -> str | None:
    """Describe the first conflict, if there is one."""
    holding = {fact for fact, (_, holds) in _FACTS.items() if holds(params, settings)}
    holding.update(circumstances)

    def shown(side: str) -> str:
        return f"{(name := _FACTS[side][0])}={params[name]!r}" if side in _FACTS else side

    for first, second, reason in _CONFLICTS:
        if first in holding and second in holding:
            return f"{shown(first)} cannot be combined with {shown(second)}: {reason}."
    return None
