"""What the processes of a data-parallel fit settle between them, each having some of the rows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import joblib
import numpy as np

from onnxcustom.fitting.run import Run
from onnxcustom.step.parameters import TABLE
from onnxcustom.step.reducer import Reducer
from onnxcustom.stored import fingerprint, pickling

_MAY_DIFFER = [name for name, row in TABLE.items() if not row.same_on_ranks]


def agree_on_call(reducer: Reducer, learner: Any, data: Mapping[str, Any]) -> None:
    given = {name: argument is not None for name, argument in data.items()}
    _agree(reducer, fingerprint.of_parameters(learner, _MAY_DIFFER) | given)


def digests(reducer: Reducer, data: Mapping[str, Any]) -> dict[str, list[str]]:
    """Digest each process's data, which stands for all of it in a checkpoint's identity."""
    return {k: reducer.gather(fingerprint.of_data(a)) for k, a in data.items() if a is not None}


def common_start(reducer: Reducer, learner: Any, run: Run, epochs: int) -> tuple[Run, int]:
    """Share the run of rank 0, which may have resumed a checkpoint, and the epochs left."""
    _agree(reducer, {
        "model": joblib.hash([run.bundle.skeleton, dict(run.bundle.arrays)]),
        "classes": repr(np.asarray(run.task.column_classes).tolist()),
        "columns": list(getattr(learner, "feature_names_in_", ())),
    })  # fmt: skip
    progress = {name: getattr(run, name) for name in (*pickling.PROGRESS, "patience")}
    progress, epochs = reducer.first((progress, epochs))
    return replace(run, **progress), epochs


def _agree(reducer: Reducer, own: Mapping[str, Any]) -> None:
    first, *others = reducer.gather(own)
    for rank, other in enumerate(others, 1):
        if names := [name for name in {**first, **other} if first.get(name) != other.get(name)]:
            raise ValueError(
                f"ranks 0 and {rank} differ in {', '.join(names)}. Give every rank the same "
                "learner, and the same arguments with the same columns."
            )
