"""The progress bar, for a terminal or a notebook."""

from __future__ import annotations

import io
import sys
from collections.abc import Mapping
from html import escape
from textwrap import shorten
from typing import Any

from tqdm import tqdm

from onnxcustom.fitting.monitor import Monitor, Observer, Outcome
from onnxcustom.fitting.run import Record
from onnxcustom.printing import InFull

_METER = "{percentage:3.0f}%|{bar}|"
_LAYOUT = "{desc} " + _METER + " {elapsed}<{remaining}{postfix}"


class ProgressBar(Observer):
    """Shows the epoch, the losses, the score, the learning rate and the time left."""

    def __init__(self, settings: Mapping[str, Any]) -> None:
        """Take the `settings`, which are printed first."""
        self._settings = settings

    def on_start(self, monitor: Monitor, epochs: int) -> None:
        if listed := ", ".join(f"{k}={InFull(value)!r}" for k, value in self._settings.items()):
            print(listed, file=sys.stdout if _in_notebook() else sys.stderr)
        self._last_epoch = monitor.epochs_done + epochs
        self._batches, self._validation = 0, ""
        kind = _NotebookBar if _in_notebook() else _TerminalBar
        title = f"epoch {monitor.epochs_done}/{self._last_epoch}"
        self._bar = kind(desc=title, total=epochs, bar_format=_LAYOUT, miniters=0)

    def on_epoch_start(self, monitor: Monitor) -> None:
        if not monitor.patience.epochs:
            self._validation = _validation_of(monitor.patience.start or {})

    def on_steps(self, monitor: Monitor, count: int, record: Record) -> bool:
        self._batches += count
        # A stream with no length shows how many batches it has only at the end of an epoch.
        share = self._batches / monitor.batches_per_epoch
        self._show(record, len(monitor.records) + share if share < 1 else self._bar.n)
        return False

    def on_epoch(self, monitor: Monitor, record: Record) -> bool:
        self._batches = 0
        self._validation = _validation_of(record)
        self._show(record, len(monitor.records))
        return False

    def on_end(self, monitor: Monitor, outcome: Outcome) -> None:
        if hasattr(self, "_bar") and self._bar.n < self._bar.total:
            self._bar.bar_format = _LAYOUT.replace("<{remaining}", f" {outcome}")

    def close(self) -> None:
        if hasattr(self, "_bar"):
            self._bar.close()

    def _show(self, record: Record, epochs: float) -> None:
        status = f"loss={record['loss']:.4g}{self._validation}"
        if "learning_rate" in record:
            status += f", rate={record['learning_rate']:.3g}"
        self._bar.set_description_str(f"epoch {record['epoch']}/{self._last_epoch}", refresh=False)
        self._bar.set_postfix_str(status, refresh=False)
        self._bar.n = epochs
        self._bar.update(0)  # draws, at most ten times a second


def _validation_of(record: Record) -> str:
    return "".join(f", {k}={record[k]:.4g}" for k in ("val_loss", "val_score") if k in record)


class _TerminalBar(tqdm):
    monitor_interval = 0  # the monitor is a thread, which would outlive the fit

    def __init__(self, **options: Any) -> None:
        super().__init__(nrows=20, **options)  # or nothing shows on a terminal that tells no size

    def __str__(self) -> str:
        if (self.ncols or 0) < 1:
            return self._line(self.bar_format)
        if (line := super().__str__()).endswith(self.postfix or ""):
            return str(line)
        # tqdm has cut the line to the terminal's width, which may turn 1e-08 into 1e-0.
        fields = self._line(self.bar_format.replace(_METER, ""))
        return shorten(fields, self.ncols, placeholder="", break_long_words=False)

    def _line(self, layout: str) -> str:
        return str(self.format_meter(**self.format_dict | {"bar_format": layout, "ncols": None}))


class _NotebookBar(_TerminalBar):
    """One output that is replaced in place. Unlike a widget, it is saved with the notebook."""

    def __init__(self, **options: Any) -> None:
        self._output: Any = None
        super().__init__(file=io.StringIO(), **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        from IPython.display import display

        left, _, right = self._line(self.bar_format.replace("{bar}", "")).split("|")
        bar = f'<progress value="{self.n:g}" max="{self.total}" style="width: 7em"></progress>'
        html = f'<div style="font: 13px/2 monospace">{escape(left)} {bar}{escape(right)}</div>'
        views = {"text/plain": left + right, "text/html": html}
        if self._output is None:
            self._output = display(views, raw=True, display_id=True)
        else:
            self._output.update(views, raw=True)


def _in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")
