"""A callback that writes training curves for TensorBoard. It needs the ``tensorboard`` extra."""

from __future__ import annotations

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

from sklearn.callback import FitCallback

from onnxcustom.fitting.run import Record

try:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter
except ImportError as error:
    raise ImportError("The TensorBoard callback needs: pip install tensorboard") from error

__all__ = ["TensorBoard"]
_EVENTS = "events.out.tfevents"
_files: WeakKeyDictionary[Any, dict[tuple[int, Path], Path]] = WeakKeyDictionary()
"""Where a call of ``fit`` writes, and where an estimator last did, by process and folder."""


class TensorBoard(FitCallback):
    """Write each column of ``history_`` as a curve ``epoch/<column>``.

    Each fit is a run of its own in TensorBoard. Inside a Pipeline or a search it gets a subfolder;
    and where a folder holds a run already, as with the folds of a cross-validation, the next go to
    ``fit-2``, ``fit-3`` and so on in it. Training that goes on from an earlier fit extends its run.

    Parameters
    ----------
    log_dir : str or path
        The folder of the event files. It is made if it does not exist.
    per_step : bool, default=False
        Whether to write each batch's losses and learning rate too, as ``step/<column>``.

    Examples
    --------
    >>> import tempfile
    >>> from onnxcustom import OnnxRegressor
    >>> from onnxcustom.integrations.tensorboard import TensorBoard
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     learner = OnnxRegressor(max_iter=3, tol=None).set_callbacks(TensorBoard(folder))
    ...     learner.fit([[0.0], [1.0]], [0.0, 1.0]).n_iter_
    3
    """

    def __init__(self, log_dir: str | os.PathLike[str], *, per_step: bool = False) -> None:
        self.log_dir = log_dir
        self.per_step = per_step

    def setup(self, estimator: Any, context: Any) -> None:
        """Refuse an estimator that has no ``history_``."""
        if not hasattr(type(estimator), "history_"):
            raise TypeError(
                f"{type(estimator).__name__} has no training curves. Set the TensorBoard callback "
                "on the onnxcustom estimator inside it."
            )

    def teardown(self, estimator: Any, context: Any) -> None:
        """Do nothing: no file is held open."""

    def on_fit_task_begin(self, estimator: Any, context: Any) -> None:
        """Do nothing: an epoch is written when it ends."""

    def on_fit_task_end(self, estimator: Any, context: Any) -> None:
        """Write the epoch's record."""
        if hasattr(context, "record"):
            self._write("epoch", context.record, estimator, context.parent)

    def on_step_end(self, estimator: Any, context: Any, record: Record) -> None:
        """Write the batch's record."""
        self._write("step", record, estimator, context.parent)

    def _write(self, axis: str, record: Record, estimator: Any, fit: Any) -> None:
        values = [
            Summary.Value(tag=f"{axis}/{name}", simple_value=value)
            for name, value in record.items()
            if name not in ("epoch", "step")
        ]
        events = [Event(wall_time=time.time(), step=record[axis], summary=Summary(value=values))]
        path = _file(Path(self.log_dir, *_place(fit)), estimator, fit, goes_on=record["epoch"] > 1)
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("ab") as file:
            if file.tell() == 0:
                events.insert(0, Event(wall_time=time.time(), file_version="brain.Event:2"))
            for event in events:
                RecordWriter(file).write(event.SerializeToString())


def _file(folder: Path, estimator: Any, fit: Any, *, goes_on: bool) -> Path:
    """One file serves all the calls of ``partial_fit``. Processes never share one."""
    key, current, last = (
        (os.getpid(), folder),
        _files.setdefault(fit, {}),
        _files.setdefault(estimator, {}),
    )
    if key not in current:
        if not goes_on:
            last[key] = _new_run(folder)
        elif key not in last:  # it was pickled, or resumes from a checkpoint
            *_, latest = folder, *takewhile(_has_run, _runs(folder))
            last[key] = latest / f"{_EVENTS}.{time.time():.6f}.{uuid.uuid4().hex[:8]}"
        current[key] = last[key]
    return current[key]


def _new_run(folder: Path) -> Path:
    """The first file of a run. Of processes that race for a folder, one gets to create it."""
    runs = _runs(folder)
    while True:
        if not _has_run(run := next(runs)):
            run.mkdir(parents=True, exist_ok=True)
            with suppress(FileExistsError):
                (path := run / f"{_EVENTS}.0").touch(exist_ok=False)
                return path


def _runs(folder: Path) -> Iterator[Path]:
    return (folder if number == 1 else folder / f"fit-{number}" for number in count(1))


def _has_run(folder: Path) -> bool:
    return any(folder.glob(f"{_EVENTS}.*"))


def _place(task: Any) -> list[str]:
    """The way to a task from the outermost fit."""
    if task.parent is None:
        return []
    return [*_place(task.parent), f"{task.source_task_name or task.task_name}-{task.task_id}"]
