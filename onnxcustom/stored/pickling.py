"""The stored form of an estimator: its parameters, and its run as bytes, arrays and plain data.

It names no internal class, but it does hold the names of the tasks, of their fields and those of
`Bundle`, and the roles of the state's keys. A new field needs a default. Any other change needs a
new `FORMAT`, a migration, and a fixture.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import fields, replace
from typing import Any, get_type_hints

import numpy as np

from onnxcustom.analysis.verdicts import Verdicts
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.data.rows import Field
from onnxcustom.fitting.run import Choices, Run
from onnxcustom.fitting.warm_start import Optimizer
from onnxcustom.step.state import State
from onnxcustom.stored import migrations
from onnxcustom.stored.schema import conforms
from onnxcustom.training.base import check_format

FORMAT = 3
PROGRESS = ("state", "weights", "optimizer", "history", "verdicts")
"""The fields of a run that each epoch may change."""
NOT_STORED = {"stored": False}
"""The metadata of a task's field that each call sets again from the parameters."""
_TASKS: dict[str, Any] = {}
_NESTED = "onnxcustom.task"
"""The one key of a dict that stands for a task within another."""


def register_task(kind: type) -> None:
    _TASKS[_name_of(kind)] = kind


def _name_of(kind: type) -> str:
    return kind.__name__ if _is_ours(kind) else f"{kind.__module__}.{kind.__qualname__}"


def _is_ours(kind: type) -> bool:
    return kind.__module__.startswith("onnxcustom.")


def _plain_task(task: Any, without: Collection[str]) -> tuple[str, dict[str, Any]]:
    names = (f.name for f in fields(task) if f.metadata != NOT_STORED and f.name not in without)
    own = {name: getattr(task, name) for name in names}
    inner = {k: {_NESTED: _plain_task(x, without)} for k, x in own.items() if _is_task(x)}
    return _name_of(type(task)), own | inner


def _is_task(value: Any) -> bool:
    return _name_of(type(value)) in _TASKS


def _read_task(kind: str, own: dict[str, Any]) -> Any:
    kind, own = migrations.upgraded_task(kind, own, _NESTED)
    nested = (name for name, x in own.items() if isinstance(x, dict) and _NESTED in x)
    return _TASKS[kind](**own | {name: _read_task(*own[name][_NESTED]) for name in nested})


def to_state(
    attributes: Mapping[str, Any], run: Run | None, without: Collection[str] = ()
) -> dict[str, Any]:
    """Write an estimator as plain data, `without` some fields of its task."""
    state = {"format": FORMAT, "attributes": dict(attributes)}
    if run is not None:
        state["run"] = {
            "source": {field.name: getattr(run.bundle, field.name) for field in fields(Bundle)},
            "task": _plain_task(run.task, without),
            "fields": {key: tuple(field) for key, field in run.fields.items()},
            "seed": run.seed,
            "choices": vars(run.choices),
            "start": run.start,
            "best_epoch": run.best_epoch,
            **plain_progress(run),
        }
    return state


def from_state(state: Mapping[str, Any], estimator: Any) -> tuple[dict[str, Any], Run | None]:
    """Read an estimator's attributes, and its run if it was fitted."""
    check_format(type(estimator).__name__, state["format"], FORMAT)
    attributes = dict(state["attributes"])
    if (stored := state.get("run")) is None:
        return attributes, None
    bundle = migrations.upgraded_bundle(stored["source"])
    params = getattr(attributes.get("student"), "__dict__", attributes)
    columns = {key: Field(*field) for key, field in stored["fields"].items()}
    progress = read_progress(stored, bundle, params)
    run = Run(bundle, _read_task(*stored["task"]), stored["seed"], columns, **progress)
    choices = Choices(**stored.get("choices", vars(migrations.earlier_choices(estimator))))
    ending = {"start": stored.get("start"), "best_epoch": stored.get("best_epoch")}
    return attributes, replace(run, choices=choices, **ending)


def plain_progress(run: Run) -> dict[str, Any]:
    """Write the `PROGRESS` of a run as plain data. Inferred verdicts are inferred again."""
    optimizer = run.optimizer
    return {
        "state": plain_state(run.state),
        "weights": run.weights,
        "optimizer": (optimizer.update, optimizer.average, *optimizer.weights),
        "history": run.history,
    } | ({"verdicts": vars(run.verdicts)} if type(run.verdicts) is Verdicts else {})


def plain_state(state: State) -> dict[tuple[str, str], np.ndarray]:
    return {(key.weight, key.role): array for key, array in state.items()}


def read_progress(stored: Mapping[str, Any], bundle: Bundle, params: Any) -> dict[str, Any]:
    """Read the fields of a run from their `plain_progress`, in any format."""
    optimizer = stored["optimizer"]
    return {
        "state": migrations.upgraded_state(stored["state"], bundle.arrays),
        "weights": stored["weights"],
        "optimizer": Optimizer(*optimizer[:2], weights=optimizer[2:]),  # type: ignore[misc]
        "history": list(stored["history"]),
        "verdicts": Verdicts.read(stored["verdicts"])
        if "verdicts" in stored
        else migrations.inferred_verdicts(stored["weights"], bundle, params),
    }


def from_file(state: Mapping[str, Any], estimator: Any) -> tuple[dict[str, Any], Run]:
    """Read a fitted estimator that is stored without its parameters, and check all of it."""
    check_format(type(estimator).__name__, state["format"], FORMAT)
    schema = {
        "seed": int,
        "state": dict[Any, np.ndarray],
        "weights": tuple[str, ...],
        "optimizer": tuple[str, ...],
        "history": list[dict[str, Any]],
        "source": dict[str, Any],
        "task": tuple[str, dict[str, Any]],
        "fields": dict[str, tuple[str, tuple[int | str, ...]]],
    }
    is_whole = conforms(state, {"attributes": dict[str, Any], "run": schema})
    if not is_whole or any(name[-1:] != "_" or name[0] == "_" for name in state["attributes"]):
        raise ValueError("it does not hold what a fitted estimator does.")
    attributes, run = from_state(state, estimator)
    assert run is not None
    if not conforms(vars(run.bundle), get_type_hints(Bundle)):
        raise ValueError("its model is damaged.")
    run.bundle.check()
    graph = run.bundle.structure().graph
    tensors = {name for node in graph.node for name in node.output} | {x.name for x in graph.input}
    _check_task(run.task, tensors | run.bundle.arrays.keys())
    return attributes, run


def _check_task(task: Any, tensors: set[str]) -> None:
    """Raise unless a task, and each that it is made of, is whole and is about this model."""
    hints = get_type_hints(type(task)) if _is_ours(type(task)) else {}  # others' may be any
    if not conforms(vars(task), {f.name: hints.get(f.name, Any) for f in fields(task)}):
        raise ValueError("its task is damaged.")
    np.dtype(getattr(task, "dtype", float))  # raises if it names no type
    if strangers := {*task.tensors} - tensors:
        raise ValueError(f"its task is about {sorted(map(str, strangers))}, which the model lacks.")
    for part in filter(_is_task, [*vars(task).values(), *getattr(task, "supervised", {}).values()]):
        _check_task(part, tensors)
