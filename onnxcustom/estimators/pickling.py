"""The stored form of an estimator: its parameters, and its run as bytes, arrays and plain data.

No internal class is named in it, so those are free to change. A change to this layout needs a
new `FORMAT`, a migration in `from_state`, and a fixture.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from onnxcustom.graph.source import Source
from onnxcustom.training.base import check_format
from onnxcustom.training.rows import Field
from onnxcustom.training.run import Run

FORMAT = 1
TASKS: dict[str, Any] = {}
"""The task classes, by the name that they are stored under."""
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
            **{name: getattr(run, name) for name in ("seed", "state", "weights", "optimizer")},
            "history": run.history,
        }
    return state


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
