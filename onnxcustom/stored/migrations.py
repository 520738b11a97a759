"""Turning what earlier releases stored into today's data. No other folder knows of them.

Format 1 of pickles, checkpoints and steps is that of the first release, and format 2 that of 0.1.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from onnxcustom.analysis.verdicts import Verdicts
from onnxcustom.analysis.weights import Weight, select
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.configurable import WHEN_ABSENT, Defaults, defaults_of, parts_of, snapshot_of
from onnxcustom.fitting.run import Choices
from onnxcustom.models.interface import UNKNOWN
from onnxcustom.step.state import Key, State

DEFAULTS: Defaults = {
    "OnnxEstimator": {
        "optimizer": "adam",
        "learning_rate": 1e-3,
        "max_iter": 200,
        "clip_norm": None,
        "early_stopping": False,
    },
    "OnnxLanguageModel": {"max_iter": 3},
    "MLP": {"standardize": False},
    "Head": {"pooling": None, "replace": False},
    "CosineDecay": {"steps": 1000},
}
"""What the parameters that are now "auto" by default were in formats 1 and 2."""
WHEN_ABSENT.update(DEFAULTS)
_AUTO_MEANT: Defaults = {
    "OnnxEstimator": {"batch_size": 200, "precondition": False},
    "OnnxLanguageModel": {"batch_size": 8},
}
_GENERAL = (
    "optimizer.step", "optimizer.unit.", "schedule.", "average.count", "accumulated.weight",
    "dropout.key", "loss_scale.value", "loss_scale.good_steps",
)  # fmt: skip
"""How the names of the numbers that belong to no tensor start."""
_WRAPPERS = {
    "TaughtClassification": ("Classification", ("dtype", "temperature", "unnamed", "taught")),
    "TaughtRegression": ("Regression", ()),
}
"""The tasks of distillation were subclasses of the student's, with these fields and ``alpha``."""


def earlier_choices(estimator: Any) -> Choices:
    """Return what an estimator's "auto" stood for in formats 1 and 2, which stored no choices."""
    return Choices(defaults_of(estimator, DEFAULTS) | defaults_of(estimator, _AUTO_MEANT))


def upgraded_epoch(saved: dict[str, Any], estimator: Any) -> dict[str, Any]:
    """Fill in what an epoch's checkpoint lacks in formats 1 and 2."""
    patience = dict.fromkeys(["best_epoch", "start", "best_parts"]) | saved["patience"]
    # Format 1 had plain names for keys, and format 2 marked a run that began in it.
    is_first = "kept" in saved or any(isinstance(key, str) for key in saved["state"])
    defaults = DEFAULTS if saved.get("earlier_defaults", True) else {}
    lacking = {"defaults": defaults, "choices": vars(earlier_choices(estimator))}
    return lacking | {"ties_equal_tensors": is_first} | saved | {"patience": patience}


def upgraded_bundle(stored: Mapping[str, Any]) -> Bundle:
    """Rebuild a stored bundle. Its field ``kept`` has given way to the run's verdicts."""
    bundle = Bundle(**{name: value for name, value in stored.items() if name != "kept"})
    is_changed = "source" not in stored and (bundle.head or b"images.given" in bundle.skeleton)
    return replace(bundle, source=UNKNOWN) if is_changed else bundle


def upgraded_task(kind: str, fields: dict[str, Any], nested: str) -> tuple[str, dict[str, Any]]:
    """Have a task of distillation wrap the student's, which goes under the key `nested`."""
    if kind not in _WRAPPERS:
        return kind, fields
    student, names = _WRAPPERS[kind]
    own = {name: value for name, value in fields.items() if name in ("alpha", *names)}
    inner = student, {name: value for name, value in fields.items() if name not in own}
    return f"Distilled{student}", own | {"output": fields["output"], "student": {nested: inner}}


def upgraded_state(stored: Mapping[Any, np.ndarray], tensors: Container[str]) -> State:
    """Return a stored state by key. `tensors` are the names in the model."""
    return {
        _parsed(name, array, tensors) if isinstance(name, str) else Key(*name): array
        for name, array in stored.items()
    }


def _parsed(name: str, array: np.ndarray, tensors: Container[str]) -> Key:
    """Split a key of format 1 into a tensor's name, the longest that fits, and a role."""
    weight = name
    while weight and weight not in tensors:
        weight = weight.rpartition(".")[0]
    is_general = name.startswith(_GENERAL) and weight != name and array.shape == ()
    return Key("", name) if is_general or not weight else Key(weight, name[len(weight) + 1 :])


@dataclass(frozen=True)
class InferredVerdicts(Verdicts):
    """Those of a run that recorded only what it trained. They are whole once a model is judged.

    What its patterns would choose today, but it did not train, stays fixed. Every release took a
    float layer's matrix for a weight, though: if one is among those, the user has chosen anew.
    """

    patterns: tuple[Any, Any] = (None, None)
    """Its ``trainable`` and ``frozen``."""
    trunk: tuple[str, ...] = ()
    """The weights that its recipe has frozen."""

    def applied(self, weights: Mapping[str, Weight]) -> dict[str, Weight]:
        weights, chosen = super().applied(weights), list[str]()
        with suppress(ValueError, TypeError):  # they were set after the fit, and fit reports it
            chosen = select(weights, *self.patterns)
        known = {*self.reasons, *(self.trunk if self.patterns[0] is None else ())}
        others = [name for name in chosen if name not in known]
        if any(weights[name].is_plain_matrix for name in others):
            return weights
        return weights | {k: replace(weights[k], reason="the run began without it") for k in others}


def inferred_verdicts(trained: Iterable[str], bundle: Bundle, params: Any) -> Verdicts:
    """Stand in for the verdicts that formats 1 and 2 lack. `params` are the run's, if known."""
    if not (reasons := dict.fromkeys(trained, "")):
        return Verdicts()
    patterns = params.get("trainable"), params.get("frozen")
    return InferredVerdicts(reasons, patterns=patterns, trunk=bundle.frozen)


def is_snapshot_of(value: Any, snapshot: Any) -> bool:
    """Tell whether a stored snapshot still holds. It need not know of later parameters."""
    if not isinstance(value, BaseEstimator):
        return value is snapshot or bool(snapshot_of(value) == snapshot)
    match snapshot:
        case (str(kind), tuple(pairs)) if kind == type(value).__name__:
            return all(is_snapshot_of(parts_of(value).get(name), old) for name, old in pairs)
    return False
