"""The setting that says where and how often a run is saved."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass
from pathlib import Path

from onnxcustom.configurable import Configurable

_EPOCH = re.compile(r"epoch-(\d{6}|[1-9]\d{6,})\.checkpoint")


@dataclass(repr=False, eq=False)
class Checkpoint(Configurable):
    """Where and how often ``fit`` saves its run, to resume it from there.

    Parameters
    ----------
    folder : str or path
        It is made if it does not exist, and holds one run.
    every : int, default=1
        Save after each epoch whose number is a multiple of this, and after the last.
    keep : int or None, default=2
        How many of the latest checkpoints to keep; None keeps all. With 1 there is none to fall
        back on if that one is damaged.

    Examples
    --------
    >>> import tempfile
    >>> from onnxcustom import OnnxRegressor
    >>> from onnxcustom.training import Checkpoint
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     checkpoint = Checkpoint(folder, every=2, keep=None)
    ...     learner = OnnxRegressor(max_iter=5, tol=None, checkpoint=checkpoint)
    ...     _ = learner.fit([[0.0], [1.0]], [0.0, 1.0])
    ...     checkpoint.epochs()
    [2, 4, 5]
    """

    folder: str | os.PathLike[str]
    every: int = 1
    keep: int | None = 2

    def epochs(self) -> list[int]:
        """The epochs that the folder has a checkpoint of, in order."""
        files = Path(self.folder).expanduser().glob("epoch-*")
        names = (_EPOCH.fullmatch(path.name) for path in files)
        return sorted(int(name[1]) for name in names if name)
