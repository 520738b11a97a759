"""The stored form of an estimator: its parameters, and its run as bytes, arrays and plain data.

No internal class is named in it, so those are free to change. A change to this layout needs a
new `FORMAT`, a migration in `from_state`, and a fixture.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, get_type_hints

import numpy as np

from onnxcustom.data.rows import Field
from onnxcustom.fitting.run import Run
from onnxcustom.frontend.source import Source
from onnxcustom.stored.conformity import conforms
from onnxcustom.training.base import check_format

FORMAT = 1
TASKS: dict[str, Any] = {}
"""The task classes, by the name that they are stored under."""
PROGRESS = ("state", "weights", "optimizer", "history")
"""The fields of a run that each epoch may change."""
_REBUILT = ("_run", "_engine", "_inputs", "_settings", "_settings_key")
_DURING_FIT = ("_callback_fit_ctx", "_skl_callbacks_to_teardown")


def stored_task(cls: Any) -> Any:
    """Let a task be pickled. Its fields must be plain data or public components."""
    TASKS[cls.__name__] = cls
    return cls


def to_state(attributes: Mapping[str, Any]) -> dict[str, Any]:
    state = {
        "format": FORMAT,
        "attributes": {k: v for k, v in attributes.items() if k not in _REBUILT + _DURING_FIT},
    }
    if (run := attributes.get("_run")) is not None:
        source = run.source
        state["run"] = {
            "source": {
                "skeleton": source.skeleton,
                "arrays": dict(source.arrays),
                "mirrored": dict(source.mirrored),
                "adapted": dict(source.adapted),
                "frozen": source.frozen,
            },
            "task": (type(run.task).__name__, dict(vars(run.task))),
            "fields": {key: tuple(field) for key, field in run.fields.items()},
            **{name: getattr(run, name) for name in ("seed", *PROGRESS)},
        }
    return state


def check_state(state: Mapping[str, Any]) -> None:
    """Raise unless this has the form of a fitted estimator without its parameters."""
    run = {
        **{name: get_type_hints(Run)[name] for name in ("seed", *PROGRESS)},
        "source": get_type_hints(Source),
        "task": tuple[str, dict[str, Any]],
        "fields": dict[str, tuple[str, tuple[int | str, ...]]],
    }
    is_whole = conforms(state, {"attributes": dict[str, Any], "run": run})
    if not is_whole or any(name[-1:] != "_" or name[0] == "_" for name in state["attributes"]):
        raise ValueError("it does not hold what a fitted estimator does.")
    Source(**state["run"]["source"]).check()


def check_task(task: Any, source: Source) -> None:
    """Raise unless a task, and each that it is made of, is whole and is about this model."""
    if not conforms(vars(task), get_type_hints(type(task))):
        raise ValueError("its task is damaged.")
    np.dtype(getattr(task, "dtype", float))  # raises if it names no type
    graph = source.structure().graph
    tensors = {name for node in graph.node for name in node.output} | {x.name for x in graph.input}
    about = [task.output] if hasattr(task, "output") else [*task.heads, *task.outputs]
    if strangers := {*about} - tensors - source.arrays.keys():
        raise ValueError(f"its task is about {sorted(strangers)}, which the model lacks.")
    for part in getattr(task, "supervised", {}).values():
        check_task(part, source)


def from_state(state: Mapping[str, Any], owner: str) -> dict[str, Any]:
    check_format(owner, state["format"], FORMAT)
    attributes = dict(state["attributes"])
    if (stored := state.get("run")) is not None:
        kind, task = stored["task"]
        attributes["_run"] = Run(**{
            **stored,
            "source": Source(**stored["source"]),
            "task": TASKS[kind](**task),
            "fields": {key: Field(*field) for key, field in stored["fields"].items()},
            "history": list(stored["history"]),
        })  # fmt: skip
    return attributes
