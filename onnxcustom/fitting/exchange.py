"""From a run to a `TrainingStep` that trains elsewhere, and its state back into the run."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnxcustom.data.rows import WEIGHT, Arrays, Rows, input_key, target_key
from onnxcustom.exceptions import CheckpointError
from onnxcustom.fitting.run import Run
from onnxcustom.fitting.sessions import Engine
from onnxcustom.graph.export import to_model
from onnxcustom.passes.simplify import simplify
from onnxcustom.step.graph import Step
from onnxcustom.step.settings import Settings
from onnxcustom.training.portable import TrainingStep


def portable_step(run: Run, settings: Settings, rows: Rows, classes: Any = None) -> TrainingStep:
    """`classes` is the estimator's ``classes_``, if it has any."""
    step = _step(run, settings, rows)
    inputs = dict(step.state)
    for key, value in step.data.items():
        if (name := _input_name(key)) in inputs:
            raise ValueError(f"the step would have two inputs called {name!r}. Rename the model's.")
        inputs[name] = value
    names = [*(f"{name}_next" for name in step.next), "loss"]
    outputs = dict(zip(names, simplify([*step.next.values(), step.metrics["loss"]])))
    known = run.prepared_for(step).state
    state = {name: known[name].copy() for name in step.state}
    labels = _labels(classes, rows)
    return TrainingStep(to_model(inputs, outputs), state, labels, _frozen_digest(run, step))


def with_state(given: Any, run: Run, settings: Settings, rows: Rows, classes: Any) -> Run:
    """The run with the state of a `TrainingStep` or its folder, once that is seen to fit."""
    if isinstance(given, str | os.PathLike):
        given = TrainingStep.load(given)
    if not isinstance(given, TrainingStep):
        raise ValueError(
            f"expected a TrainingStep or its folder, not {type(given).__name__}. Put new arrays "
            "into the step that they came from with step.state.update(arrays)."
        )
    step = _step(run, settings, rows)
    run, state = run.prepared_for(step), {k: np.array(a) for k, a in given.state.items()}
    if given.classes != (labels := _labels(classes, rows)):
        raise CheckpointError(f"the step has the classes {given.classes}, the learner {labels}.")
    _check_state(state, {name: run.state[name] for name in step.state})
    if given.frozen_digest != _frozen_digest(run, step):
        raise CheckpointError(
            "the step was made from a model whose untrained tensors differ from this one's. Use "
            "the same model, and for a recipe the same random_state."
        )
    return replace(run, state=run.state | state)


def _check_state(state: Arrays, expected: Arrays) -> None:
    if state.keys() != expected.keys():
        raise CheckpointError(
            f"the state lacks {sorted(expected.keys() - state.keys())} and has "
            f"{sorted(state.keys() - expected.keys())} to spare. Give the learner the model, "
            "optimizer, average and trainable weights that the step was made with."
        )
    for name, array in state.items():
        if (array.dtype, array.shape) != ((own := expected[name]).dtype, own.shape):
            raise CheckpointError(
                f"{name!r} is {array.dtype}{list(array.shape)} in the state, and "
                f"{own.dtype}{list(own.shape)} in the learner."
            )
        if not np.isfinite(array).all():
            raise CheckpointError(
                f"{name!r} is not finite: training has diverged. Lower learning_rate, scale the "
                "features, or set clip_norm."
            )


def _step(run: Run, settings: Settings, rows: Rows) -> Step:
    if settings.accumulate > 1:
        raise ValueError("training_step cannot be combined with accumulate: it is one batch.")
    by_epoch = {
        "average": settings.average is not None and settings.average.start_epoch is not None,
        "learning_rate": bool(settings.schedule.start()),
    }
    if names := [name for name, acts in by_epoch.items() if acts]:
        raise ValueError(
            f"training_step cannot be combined with this {names[0]}, which acts between epochs. "
            "Use one that goes by steps, such as EMA or CosineDecay."
        )
    return Engine().step(replace(run, fields=dict(rows.fields)), settings, rows, packed=False)


def _input_name(key: str) -> str:
    if key.startswith(input_key("")) or key == WEIGHT:
        return key.removeprefix(input_key(""))
    return "target" + key.removeprefix(target_key())


def _labels(classes: Any, rows: Rows) -> dict[str, list[Any]]:
    if classes is None:
        return {}
    labels = {}
    for output, array in (classes if isinstance(classes, Mapping) else {"": classes}).items():
        key = target_key(output if target_key(output) in rows.fields else "")
        labels[_input_name(key)] = array.tolist()
    return labels


def _frozen_digest(run: Run, step: Step) -> str:
    digest = hashlib.sha256()
    for name, array in sorted({**run.source.arrays, **run.raw}.items()):
        if name not in step.state and array.dtype != object:
            digest.update(name.encode() + array.tobytes())
    return digest.hexdigest()
