"""A folder of checkpoints: which files it has, and who may write to it."""

from __future__ import annotations

import logging
import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np

from onnxcustom.atomic import UNFINISHED
from onnxcustom.exceptions import CheckpointError
from onnxcustom.messages import brief, few
from onnxcustom.stored import archive
from onnxcustom.stored.history import BLOCK, History
from onnxcustom.stored.locking import lock
from onnxcustom.stored.schema import conforms
from onnxcustom.training.base import check_number
from onnxcustom.training.checkpoints import Checkpoint

logger = logging.getLogger("onnxcustom")


Document = dict[str, Any]


_STATE = dict[tuple[str, str] | str, np.ndarray]
"""By weight and role; in format 1, by those two joined."""
_LABEL = {"identity": dict[str, str], "seed": int, "answers": np.ndarray | None}


_MODEL_SCHEMA = _LABEL | {"fitted": dict}


_EPOCH_SCHEMA = _LABEL | {
    "epoch": int,
    "patience": {
        "best_loss": float,
        "stale_epochs": int,
        "best_state": _STATE | None,
    },
    "stopped": bool,
    "state": _STATE,
    "weights": tuple[str, ...],
    "optimizer": tuple[str, ...],
    "history": list[dict[str, float]],
}


class Folder:
    """Reads and writes the files of a `Checkpoint`, or of a path."""

    def __init__(self, given: Any) -> None:
        checkpoint = given if isinstance(given, Checkpoint) else Checkpoint(given)
        if not isinstance(checkpoint.folder, str | os.PathLike) or checkpoint.folder == "":
            raise ValueError(f"checkpoint must be a folder's path or a Checkpoint, not {given!r}.")
        check_number("Checkpoint's every", checkpoint.every, "[1, inf)", Integral)
        if checkpoint.keep is not None:
            check_number("Checkpoint's keep", checkpoint.keep, "[1, inf)", Integral)
        self.path = Path(checkpoint.folder).expanduser().absolute()
        self.every, self._keep = checkpoint.every, checkpoint.keep
        self.epochs = Checkpoint(self.path).epochs
        self._model = self.path / "model.checkpoint"
        self.history = History(self.path)
        self._damaged: list[int] = []
        self._whole: list[int] | None = None
        """The epochs on the disk, which only the holder of the lock changes."""

    def _file(self, epoch: int) -> Path:
        return self.path / f"epoch-{epoch:06d}.checkpoint"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder against other writers. Readers need no lock: files appear whole."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            held = lock(self.path / "lock")
        except OSError as error:
            message = f"cannot keep checkpoints in {self.path}: {error.strerror}."
            raise CheckpointError(message) from error
        if held is None:
            raise CheckpointError(
                f"another run is writing to {self.path}. Wait for it to end, or give each run a "
                "folder of its own."
            )
        with held:
            for path in self.path.glob(f"*.checkpoint{UNFINISHED}"):
                _remove(path)
            yield

    def read(self, epoch: int) -> Document:
        """Read an epoch's checkpoint, with the whole history."""
        if epoch not in (epochs := self.epochs()):
            raise CheckpointError(
                f"{self.path} has no checkpoint of epoch {epoch}, only {few(epochs)}."
            )
        document = _read(path := self._file(epoch), _EPOCH_SCHEMA)
        latest = document["history"]
        is_whole = document["weights"] and latest and all("loss" in record for record in latest)
        earlier = epoch - len(latest)
        if not (is_whole and document["epoch"] == epoch and earlier >= 0 and earlier % BLOCK == 0):
            raise archive.Damaged(f"{path} is damaged: it is not a run of {epoch} epochs.")
        return document | {"history": self.history.read(earlier) + latest}

    def latest(self) -> Document | None:
        """Read the last checkpoint that is whole, with a warning if there were later ones."""
        faults: list[str] = []
        for epoch in reversed(epochs := self.epochs()):
            try:
                document = self.read(epoch)
            except archive.Damaged as error:
                faults.append(str(error))
                self._damaged.append(epoch)
                continue
            except CheckpointError:
                if self.epochs() == epochs:
                    raise
                return self.latest()  # a run that is under way has replaced it
            if faults:
                message = f"{brief(' '.join(faults))} Falling back to epoch {epoch}."
                warnings.warn(message, stacklevel=2)
            return document
        if faults:
            raise CheckpointError(
                f"{brief(' '.join(faults))} There is no earlier checkpoint. To start again, empty "
                "the folder or choose another."
            )
        return None

    def write(self, epoch: int, document: Document) -> None:
        """Save a checkpoint, and only then remove those that are too old or damaged.

        The document's history starts where the sealed one ends.
        """
        latest = self.history.seal(document["history"])
        archive.write(self._file(epoch), document | {"history": latest})
        logger.info("saved epoch %d in %s", epoch, self.path)
        damaged, self._damaged = set(self._damaged) - {epoch}, []
        if self._whole is None:
            self._whole = [n for n in self.epochs() if n not in damaged and n != epoch]
        self._whole.append(epoch)
        surplus = self._whole[: -self._keep] if self._keep else []
        del self._whole[: len(surplus)]
        for old in (*damaged, *surplus):
            if not _remove(self._file(old)) and old in surplus:
                self._whole.insert(0, old)

    def read_model(self) -> Document:
        """Read what the epochs have in common."""
        return _read(self._model, _MODEL_SCHEMA)

    def write_model(self, document: Document) -> None:
        # Beside the epochs of a run, it is that run's own file, damaged.
        if archive.is_foreign(self._model) and not self.epochs():
            raise CheckpointError(
                f"{self._model} would be overwritten, but it is another program's. Choose another "
                "folder, or move that file away."
            )
        archive.write(self._model, document)


def _read(path: Path, schema: Document) -> Document:
    if not conforms(document := archive.read(path), schema):
        raise archive.Damaged(f"{path} is damaged: it does not hold what a checkpoint does.")
    return dict(document)


def _remove(path: Path) -> bool:
    try:
        path.unlink(missing_ok=True)
    except OSError as error:  # on Windows, a reader has it open; the next save tries again
        logger.warning("cannot remove %s: %s", path, error.strerror)
        return False
    return True
