"""The stored form of an estimator: its parameters, and its run as bytes, arrays and plain data.

It names no internal class, but it does hold the names of the tasks, of their fields and those of
`Bundle`, and the roles of the state's keys. A new field needs a default. Any other change needs a
new `FORMAT`, a migration, and a fixture.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields, replace
from typing import Any, get_type_hints

import numpy as np

from onnxcustom.analysis.verdicts import Verdicts, patterns_text
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.data.rows import Field
from onnxcustom.fitting.run import Choices, Run
from onnxcustom.fitting.warm_start import Optimizer
from onnxcustom.step.state import State
from onnxcustom.stored.migrations import bundle_of, state_of
from onnxcustom.stored.schema import conforms
from onnxcustom.training.base import check_format

FORMAT = 3
TASKS: dict[str, Any] = {}
"""The task classes, by the name that they are stored under."""
PROGRESS = ("state", "weights", "optimizer", "history", "verdicts")
"""The fields of a run that each epoch may change."""


def stored_task(cls: Any) -> Any:
    """Let a task be pickled. Its fields must be plain data or public components."""
    TASKS[cls.__name__] = cls
    return cls


def to_state(attributes: Mapping[str, Any], run: Run | None) -> dict[str, Any]:
    state = {"format": FORMAT, "attributes": dict(attributes)}
    if run is not None:
        state["run"] = {
            "source": {field.name: getattr(run.bundle, field.name) for field in fields(Bundle)},
            "task": (type(run.task).__name__, dict(vars(run.task))),
            "fields": {key: tuple(field) for key, field in run.fields.items()},
            "seed": run.seed,
            "choices": vars(run.choices),
            "start": run.start,
            "best_epoch": run.best_epoch,
            **plain_progress(run),
        }
    return state


def plain_progress(run: Run) -> dict[str, Any]:
    """The `PROGRESS` of a run as plain data."""
    optimizer = run.optimizer
    return {
        "state": plain_state(run.state),
        "weights": run.weights,
        "optimizer": (optimizer.update, optimizer.average, *optimizer.weights),
        "history": run.history,
        "verdicts": vars(run.verdicts),
    }


def plain_state(state: State) -> dict[tuple[str, str], np.ndarray]:
    return {(key.weight, key.role): array for key, array in state.items()}


def read_progress(stored: Mapping[str, Any], bundle: Bundle, patterns: str) -> dict[str, Any]:
    """The fields of a run, from their `plain_progress` in any format.

    `patterns` is the `patterns_text` of the estimator that stored it, if that is known.
    """
    optimizer = stored["optimizer"]
    if "verdicts" in stored:
        verdicts = Verdicts.read(stored["verdicts"])
    else:
        verdicts = Verdicts.of_trained(stored["weights"], patterns)
    return {
        "state": state_of(stored["state"], bundle.arrays),
        "weights": stored["weights"],
        "optimizer": Optimizer(*optimizer[:2], weights=optimizer[2:]),  # type: ignore[misc]
        "history": list(stored["history"]),
        "verdicts": verdicts,
    }


def check_state(state: Mapping[str, Any]) -> None:
    """Raise unless this has the form of a fitted estimator without its parameters."""
    run = {
        "seed": int,
        "state": dict[Any, np.ndarray],
        "weights": tuple[str, ...],
        "optimizer": tuple[str, ...],
        "history": list[dict[str, Any]],
        "source": dict[str, Any],
        "task": tuple[str, dict[str, Any]],
        "fields": dict[str, tuple[str, tuple[int | str, ...]]],
    }
    is_whole = conforms(state, {"attributes": dict[str, Any], "run": run})
    if not is_whole or any(name[-1:] != "_" or name[0] == "_" for name in state["attributes"]):
        raise ValueError("it does not hold what a fitted estimator does.")
    bundle = bundle_of(state["run"]["source"])
    if not conforms(vars(bundle), get_type_hints(Bundle)):
        raise ValueError("its model is damaged.")
    bundle.check()


def check_task(task: Any, bundle: Bundle) -> None:
    """Raise unless a task, and each that it is made of, is whole and is about this model."""
    if not conforms(vars(task), get_type_hints(type(task))):
        raise ValueError("its task is damaged.")
    np.dtype(getattr(task, "dtype", float))  # raises if it names no type
    graph = bundle.structure().graph
    tensors = {name for node in graph.node for name in node.output} | {x.name for x in graph.input}
    about = [task.output] if hasattr(task, "output") else [*task.heads, *task.outputs]
    if strangers := {*about} - tensors - bundle.arrays.keys():
        raise ValueError(f"its task is about {sorted(strangers)}, which the model lacks.")
    for part in getattr(task, "supervised", {}).values():
        check_task(part, bundle)


def from_state(state: Mapping[str, Any], owner: str) -> tuple[dict[str, Any], Run | None]:
    """The attributes, and the run if the estimator was fitted."""
    check_format(owner, state["format"], FORMAT)
    if (stored := state.get("run")) is None:
        return dict(state["attributes"]), None
    bundle, (kind, task) = bundle_of(stored["source"]), stored["task"]
    progress = read_progress(stored, bundle, _patterns_among(state["attributes"]))
    columns = {key: Field(*field) for key, field in stored["fields"].items()}
    run = Run(bundle, TASKS[kind](**task), stored["seed"], columns, **progress)
    run = replace(run, start=stored.get("start"), best_epoch=stored.get("best_epoch"))
    return dict(state["attributes"]), replace(run, choices=Choices(**stored.get("choices", {})))


def _patterns_among(attributes: Mapping[str, Any]) -> str:
    try:
        return patterns_text(attributes["trainable"], attributes["frozen"])
    except (KeyError, TypeError):  # they are a student's, or fit will refuse them
        return ""
