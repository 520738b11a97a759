"""From a run to a `TrainingStep` that trains elsewhere, and its state back into the run."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from onnxcustom.analysis.constants import STANDARDIZING
from onnxcustom.analysis.verdicts import Verdicts
from onnxcustom.compiler.gpu.float32 import round_to_float32
from onnxcustom.compiler.pipeline import Stage, Target, run_passes
from onnxcustom.compiler.program import exported
from onnxcustom.configurable import Defaults
from onnxcustom.data.rows import Arrays, Rows, input_key, target_key
from onnxcustom.exceptions import CheckpointError
from onnxcustom.fitting.run import Choices, Run
from onnxcustom.fitting.sessions import SessionCache
from onnxcustom.graph import Function, Next
from onnxcustom.messages import brief, few
from onnxcustom.passes.compressed import with_late_dequantization
from onnxcustom.passes.simplify import simplify
from onnxcustom.runtime import Device
from onnxcustom.step.graph import StepGraph
from onnxcustom.step.objective import LOSS
from onnxcustom.step.settings import Settings
from onnxcustom.step.state import Key
from onnxcustom.stored import migrations
from onnxcustom.training.portable import TrainingStep

_TARGETS = {"cpu": Device(), "gpu": Device("gpu")}
_FOR_GPU = onnx.StringStringEntryProto(key="onnxcustom.target", value="gpu")
"""Marks the model of a step whose state is float32 where the learner's is float64."""
_VERDICTS, _CHOICES = "onnxcustom.verdicts", "onnxcustom.choices"
_STATISTICS = "onnxcustom.statistics"
"""The keys of a step's metadata: JSON, for the learner that takes the step's state back."""


def portable_step(run: Run, settings: Settings, rows: Rows, target: str) -> TrainingStep:
    if target not in list(_TARGETS):
        raise ValueError(f"target must be 'cpu' or 'gpu', not {target!r}.")
    step, device = _step(run, settings, rows), _TARGETS[target]
    function, names = step.function, _names(step)
    inputs = {name: function.inputs[key] for key, name in names.items()}
    outputs = {f"{names[key]}_next": function.outputs[Next(key)] for key in step.buffers}
    whole = Function(inputs, outputs | {LOSS: function.outputs[LOSS]})
    whole = whole.rewritten(lambda results: with_late_dequantization(simplify(results)))
    if not device.is_host:
        whole = run_passes(Stage.RUN, whole, Target(device))
    model = exported(whole, device=device)
    model.metadata_props.extend([] if device.is_host else [_FOR_GPU])
    arrays = run.bundle.arrays
    for key, plain in {
        _VERDICTS: vars(step.gradient.choice.verdicts),
        _CHOICES: vars(run.choices),
        _STATISTICS: {name: arrays[name].tolist() for name in STANDARDIZING if name in arrays},
    }.items():
        model.metadata_props.add(key=key, value=json.dumps(plain))
    known = run.prepared_for(step).state
    state = {names[key]: known[key].copy() for key in step.buffers}
    state |= {k: round_to_float32(a) for k, a in state.items() if a.dtype != whole.inputs[k].dtype}
    return TrainingStep(model, state, _labels(run, rows), _frozen_digest(run, step))


def read_step(given: Any) -> TrainingStep:
    """Return a step, or load the one that is saved in a folder."""
    if isinstance(given, str | os.PathLike):
        return TrainingStep.load(given)
    if not isinstance(given, TrainingStep):
        raise ValueError(
            f"expected a TrainingStep or its folder, not {type(given).__name__}. Put new arrays "
            "into the step that they came from with step.state.update(arrays)."
        )
    return given


def with_state(given: TrainingStep, run: Run, settings: Settings, rows: Rows, params: Any) -> Run:
    """Give a run the state of a step, once that is seen to fit."""
    run = replace(run, verdicts=_verdicts_of(given, run, params))
    step = _step(run, settings, rows)
    run, state = run.prepared_for(step), {k: np.array(a) for k, a in given.state.items()}
    if given.classes != (labels := _labels(run, rows)):
        raise CheckpointError(
            f"the step has the classes {brief(str(given.classes), 200)}, the learner "
            f"{brief(str(labels), 200)}."
        )
    names = _names(step)
    expected = {names[key]: run.state[key] for key in step.buffers}
    if _FOR_GPU in given.model.metadata_props:
        doubles = {name for name, array in expected.items() if array.dtype == np.float64}
        state |= {k: a.astype(float) for k, a in state.items() if k in doubles and a.dtype == "f"}
    _check_state(state, expected)
    if given.frozen_digest != _frozen_digest(run, step):
        raise CheckpointError(
            "the step was made from a model whose untrained tensors differ from this one's. Use "
            "the same model, and for a recipe the same random_state."
        )
    return replace(run, state=run.state | {key: state[names[key]] for key in step.buffers})


def origin_of(step: TrainingStep, estimator: Any) -> tuple[Choices, Defaults]:
    """Read what each "auto" was for a step, and its defaults where today's are others."""
    with _reading(_CHOICES):
        if (plain := _metadata(step, _CHOICES)) is None:
            return migrations.earlier_choices(estimator), migrations.DEFAULTS
        return Choices(dict(plain["values"]), plain["purpose"]), {}


def as_in_step(step: TrainingStep, run: Run) -> Run:
    """Give a new run the step's order of classes, and the statistics that it standardized by."""
    classes = step.classes if isinstance(step.classes, dict) else {}  # the file may be damaged
    order: Any = classes.get("target")
    if isinstance(own := run.task.plain.column_classes, dict):
        order = {name: classes.get(f"target.{name}", order) for name in own}
    bundle, known = run.bundle, run.bundle.arrays.keys() & STANDARDIZING
    with _reading(_STATISTICS):
        arrays = {
            name: np.array(numbers, bundle.arrays[name].dtype)
            for name, numbers in (_metadata(step, _STATISTICS) or {}).items()
            if name in known and len(numbers) == bundle.arrays[name].size
        }
    bundle = bundle.resized(bundle.structure(), arrays) if arrays else bundle
    return replace(run, bundle=bundle, task=run.task.reordered(order))


def _verdicts_of(step: TrainingStep, run: Run, params: Any) -> Verdicts:
    with _reading(_VERDICTS):
        if (plain := _metadata(step, _VERDICTS)) is not None:
            return Verdicts.read(plain)
    trained = (name for name in step.state if name in run.bundle.arrays)
    return migrations.inferred_verdicts(trained, run.bundle, params)


def _metadata(step: TrainingStep, key: str) -> Any:
    return next((json.loads(x.value) for x in step.model.metadata_props if x.key == key), None)


@contextmanager
def _reading(key: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AttributeError) as error:
        raise CheckpointError(f"the step's metadata {key!r} is damaged.") from error


def _check_state(state: Arrays, expected: Arrays) -> None:
    if state.keys() != expected.keys():
        raise CheckpointError(
            f"the state lacks {few(sorted(expected.keys() - state.keys()))} and has "
            f"{few(sorted(state.keys() - expected.keys()))} to spare. Give the learner the "
            "model, optimizer, average and trainable weights that the step was made with."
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


def _step(run: Run, settings: Settings, rows: Rows) -> StepGraph:
    gradient = SessionCache().gradient(replace(run, fields=dict(rows.fields)), settings, rows)
    return StepGraph(gradient, run.seed, run.earlier_updates(gradient), pack=False)


def _names(step: StepGraph) -> dict[Any, str]:
    """Name each input of the step. A name that is taken gets a number: ``w#2``."""
    columns: dict[str, str] = {}
    for column in step.gradient.objective.function.inputs:
        if (name := _input_name(column)) in columns.values():
            raise ValueError(f"the step would have two inputs called {name!r}. Rename the model's.")
        columns[column] = name
    names, taken = {}, {LOSS, *columns.values()}
    for key in sorted(step.buffers, key=lambda key: bool(key.role)):  # the model's own names first
        name, count = str(key), 1
        while not taken.isdisjoint({name, f"{name}_next"}):
            count += 1
            name = f"{key}#{count}"
        names[key] = name
        taken |= {name, f"{name}_next"}
    return {**{key: names[key] for key in step.buffers}, **columns}


def _input_name(key: str) -> str:
    if not key.startswith(target_key()):
        return key.removeprefix(input_key(""))
    return "target" + key.removeprefix(target_key())


def _labels(run: Run, rows: Rows) -> dict[str, list[Any]]:
    if (classes := run.task.plain.column_classes) is None:
        return {}
    labels = {}
    for output, array in (classes if isinstance(classes, Mapping) else {"": classes}).items():
        key = target_key(output if target_key(output) in rows.fields else "")
        labels[_input_name(key)] = array.tolist()
    return labels


def _frozen_digest(run: Run, step: StepGraph) -> str:
    digest = hashlib.sha256()
    for name, array in sorted({**run.bundle.arrays, **run.raw}.items()):
        if Key(name) not in step.buffers and array.dtype != object:
            digest.update(name.encode() + array.tobytes())
    return digest.hexdigest()
