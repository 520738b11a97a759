"""A callback that writes training curves for TensorBoard. It needs the ``tensorboard`` extra."""

from __future__ import annotations

import os
import time
import uuid
from pathlib import Path
from typing import Any

from onnxcustom.fitting.run import Record

try:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.proto.summary_pb2 import Summary
    from tensorboard.summary.writer.record_writer import RecordWriter
except ImportError as error:
    raise ImportError("The TensorBoard callback needs: pip install tensorboard") from error

__all__ = ["TensorBoard"]


class TensorBoard:
    """Write each column of ``history_`` as a curve ``epoch/<column>``.

    Inside a Pipeline or a search, each fit gets a subfolder, which TensorBoard shows as a run.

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
        # One file serves all the calls of partial_fit. Processes never share one.
        self._files: dict[tuple[int, Path], Path] = {}

    def setup(self, estimator: Any, context: Any) -> None:
        if not hasattr(type(estimator), "history_"):
            raise TypeError(
                f"{type(estimator).__name__} has no training curves. Set the TensorBoard callback "
                "on the onnxcustom estimator inside it."
            )

    def teardown(self, estimator: Any, context: Any) -> None:
        pass

    def on_fit_task_begin(self, estimator: Any, context: Any) -> None:
        pass

    def on_fit_task_end(self, estimator: Any, context: Any) -> None:
        if hasattr(context, "record"):
            self._write("epoch", context.record, context.parent)

    def on_step_end(self, estimator: Any, context: Any, record: Record) -> None:
        self._write("step", record, context.parent)

    def _write(self, axis: str, record: Record, fit: Any) -> None:
        values = [
            Summary.Value(tag=f"{axis}/{name}", simple_value=value)
            for name, value in record.items()
            if name not in ("epoch", "step")
        ]
        events = [Event(wall_time=time.time(), step=record[axis], summary=Summary(value=values))]
        folder = Path(self.log_dir, *_place(fit))
        name = f"events.out.tfevents.{time.time():.6f}.{uuid.uuid4().hex[:8]}"
        path = self._files.setdefault((os.getpid(), folder), folder / name)
        if not path.exists():
            folder.mkdir(parents=True, exist_ok=True)
            events.insert(0, Event(wall_time=time.time(), file_version="brain.Event:2"))
        with path.open("ab") as file:
            for event in events:
                RecordWriter(file).write(event.SerializeToString())


def _place(task: Any) -> list[str]:
    """The way to a task from the outermost fit."""
    if task.parent is None:
        return []
    return [*_place(task.parent), f"{task.source_task_name or task.task_name}-{task.task_id}"]
