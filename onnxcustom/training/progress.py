"""The progress bar."""

from __future__ import annotations

from onnxcustom.training.course import Course, Observer
from onnxcustom.training.run import Record


class ProgressBar(Observer):
    """Shows the epoch, the losses, the learning rate and the time left."""

    def on_start(self, course: Course, epochs: int) -> None:
        from tqdm.auto import tqdm  # slow to import

        self._last_epoch = course.epochs_done + epochs
        self._validation = ""
        layout = "{desc} {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        self._bar = tqdm(total=epochs * course.batches_per_epoch, bar_format=layout)

    def on_steps(self, course: Course, count: int, record: Record) -> bool:
        self._show(record)
        self._bar.update(count)
        return False

    def on_epoch(self, course: Course, record: Record) -> bool:
        if "val_loss" in record:
            self._validation = f", val_loss={record['val_loss']:.4g}"
        self._show(record)
        self._bar.update(len(course.records) * course.batches_per_epoch - self._bar.n)
        return False

    def _show(self, record: Record) -> None:
        status = f"loss={record['loss']:.4g}{self._validation}"
        if "learning_rate" in record:
            status += f", rate={record['learning_rate']:.3g}"
        self._bar.set_description_str(f"epoch {record['epoch']}/{self._last_epoch}", refresh=False)
        self._bar.set_postfix_str(status, refresh=False)

    def close(self) -> None:
        if hasattr(self, "_bar"):
            self._bar.close()
