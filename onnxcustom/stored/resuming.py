"""What an estimator puts in its checkpoints, and how it takes a run up again from them."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, replace
from typing import Any

import numpy as np

from onnxcustom.data.rows import SOFT, Rows
from onnxcustom.exceptions import CheckpointError
from onnxcustom.fitting.course import Course, Observer, Outcome
from onnxcustom.fitting.run import Patience, Run
from onnxcustom.graph.types import widened
from onnxcustom.step.settings import is_lbfgs
from onnxcustom.stored import fingerprint, pickling
from onnxcustom.stored.folder import Document, Folder
from onnxcustom.training.base import check_format

logger = logging.getLogger("onnxcustom")
_LEFT_OUT = ("max_iter", "verbose", "device", "n_threads", "checkpoint", "random_state", "student")
"""Of a run's identity. A random state counts by its seed, and a student by its own parameters."""


@contextmanager
def keeper_of(estimator: Any, data: Mapping[str, Any]) -> Iterator[Keeper | None]:
    """What looks after the checkpoints of a call of ``fit`` with this data, if it has any."""
    if estimator.checkpoint is None:
        yield None
        return
    if estimator.warm_start:
        raise ValueError(
            "checkpoint cannot be combined with warm_start: each says where fit goes on from. To "
            "train a checkpointed run for longer, raise max_iter."
        )
    if is_lbfgs(estimator.optimizer):
        raise ValueError(
            "checkpoint cannot be combined with optimizer='lbfgs', whose state SciPy does not give "
            "out. Use warm_start, and pickle the estimator between fits."
        )
    estimator._configure()  # a bad parameter is not to be reported as another run
    folder = Folder(estimator.checkpoint)
    with folder.locked():
        yield Keeper(estimator, folder, data)


class Keeper(Observer):
    """Resumes one call of ``fit`` from a locked folder, and saves it there."""

    def __init__(self, estimator: Any, folder: Folder, data: Mapping[str, Any]) -> None:
        self._estimator, self._folder = estimator, folder
        self._identity = {"estimator": type(estimator).__name__}
        for owner in dict.fromkeys([estimator._settings_holder(), estimator]):
            self._identity |= fingerprint.of_parameters(owner, _LEFT_OUT)
        self._identity |= {k: fingerprint.of_data(a) for k, a in data.items() if a is not None}
        self._saved = folder.latest()
        self.seed: int | None = None
        """The seed to use in place of a random one."""
        self.stopped = False
        """Whether a callback has ended the run, and would presumably do so again."""
        if self._saved is not None:
            theirs, ours = self._saved["identity"], self._identity
            self._refuse([name for name in ours | theirs if ours.get(name) != theirs.get(name)])
            if estimator.random_state is None:
                self.seed = self._saved["seed"]

    def _refuse(self, differences: list[str]) -> None:
        if differences:
            raise CheckpointError(
                f"{self._folder.path} holds another run, which differs in "
                f"{', '.join(differences)}. Choose another folder, or empty it to start again."
            )

    def resume(self, run: Run, rows: Rows) -> tuple[Run, int]:
        """A new run, brought as far as the folder has it; and the epochs that are left."""
        saved, self._saved = self._saved, None
        self._answers = _some_answers(rows)
        if saved is not None:
            self._refuse(["random_state"] * (saved["seed"] != run.seed))
            self._refuse(["teachers"] * (not _agree(saved["answers"], self._answers)))
        if saved is None or not self._has_model(saved):
            self._folder.write_model(self._label(run) | {"fitted": _fitted(self._estimator, run)})
        if saved is not None:
            saved = self._within_max_iter(saved)
            self.stopped = saved["stopped"] and hasattr(self._estimator, "_skl_callbacks")
            run = _continued(run, saved)
            logger.info("resuming from epoch %d in %s", saved["epoch"], self._folder.path)
        self._last_saved = len(run.history)
        return run, 0 if self.stopped else self._estimator.max_iter - self._last_saved

    def _has_model(self, saved: Document) -> bool:
        try:
            _model_of(saved, self._folder)
        except CheckpointError:
            return False
        return True

    def _within_max_iter(self, saved: Document) -> Document:
        limit = self._estimator.max_iter
        if saved["epoch"] <= limit:
            return saved
        if limit not in self._folder.epochs():
            raise CheckpointError(
                f"the run in {self._folder.path} is at epoch {saved['epoch']}, which is past "
                f"max_iter={limit}. Raise max_iter, or choose another folder."
            )
        return self._folder.read(limit)

    def _label(self, run: Run) -> Document:
        return {"identity": self._identity, "seed": run.seed, "answers": self._answers}

    def on_epoch_start(self, course: Course) -> None:
        # Not at the end of the epoch before: only now is it known that no callback has stopped it.
        if course.epochs_done % self._folder.every == 0:
            self._save(course, stopped=False)

    def on_end(self, course: Course, ending: Outcome) -> None:
        if ending != "interrupted":  # which may be in the middle of an epoch
            self._save(course, stopped=ending == "stopped")

    def _save(self, course: Course, *, stopped: bool) -> None:
        if (epoch := course.epochs_done) > self._last_saved:
            run = course.snapshot()
            progress = {name: getattr(run, name) for name in pickling.PROGRESS}
            ending = {"epoch": epoch, "patience": vars(run.patience), "stopped": stopped}
            self._folder.write(epoch, self._label(run) | ending | progress)
            self._last_saved = epoch


def _some_answers(rows: Rows) -> np.ndarray | None:
    """Fitted teachers are known by what they say, since the objects hold timings and caches."""
    if SOFT not in rows.fields:
        return None
    return rows.take(np.unique(np.linspace(0, len(rows) - 1, 32, dtype=int)))[SOFT]


def _agree(theirs: Any, ours: Any) -> bool:
    """Whether answers are equal but for rounding."""
    if theirs is None or ours is None or theirs.shape != ours.shape:
        return theirs is ours
    return bool(np.abs(theirs - ours).max() <= 1e-4 * np.abs(ours).max())


def load(estimator: Any, folder: Folder, epoch: int | None) -> dict[str, Any]:
    """The attributes that the estimator had at an epoch, or would have if fit ended now."""
    saved = folder.latest() if epoch is None else folder.read(epoch)
    if saved is None:
        raise CheckpointError(f"there is no checkpoint in {folder.path}.")
    if (kind := saved["identity"].get("estimator")) != type(estimator).__name__:
        raise CheckpointError(f"{folder.path} was written by {kind}. Load it with one of those.")
    state, loss = _model_of(saved, folder)["fitted"], estimator._loss()
    try:
        check_format(kind, state["format"], pickling.FORMAT)
        pickling.check_state(state)
        state["run"]["task"][1]["loss"] = loss
        attributes = pickling.from_state(state, kind)
        pickling.check_task((run := attributes["_run"]).task, run.source)
    except (ValueError, TypeError, LookupError, AttributeError, SyntaxError) as error:
        raise CheckpointError(f"the model in {folder.path} cannot be loaded: {error}") from error
    run = _continued(run, saved)
    return attributes | {"_run": run.ended(run.patience.best_state if epoch is None else None)}


def _fitted(estimator: Any, run: Run) -> Document:
    """The stored form of the estimator, less its parameters: they may be objects of any kind."""
    learned = {name: value for name, value in vars(estimator).items() if name.endswith("_")}
    state = pickling.to_state(learned | {"_run": run})
    del state["run"]["task"][1]["loss"]
    return state


def _model_of(saved: Document, folder: Folder) -> Document:
    try:
        model = folder.read_model()
        if any(model[key] != saved[key] for key in ("identity", "seed")):
            raise CheckpointError(f"the model in {folder.path} is that of another run.")
    except CheckpointError as error:
        raise CheckpointError(f"{error} Resuming the run with fit writes it again.") from None
    return model


def _continued(run: Run, saved: Document) -> Run:
    arrays, state = run.source.arrays, saved["state"]
    patience = Patience(*(saved["patience"][field.name] for field in fields(Patience)))
    misfits = [name for name in saved["weights"] if name not in arrays or name not in state]
    for name, array in (*state.items(), *(patience.best_state or {}).items()):
        misfits += [name] * (not _fits(name, array, arrays))
    if misfits:
        raise CheckpointError(f"the checkpoint's tensor {misfits[0]!r} does not fit the model.")
    return replace(run, patience=patience, **{name: saved[name] for name in pickling.PROGRESS})


def _fits(name: str, array: np.ndarray, arrays: Mapping[str, np.ndarray]) -> bool:
    """The state is made of the model's tensors, of those with a suffix, and of lone numbers."""
    if name not in arrays and array.shape == ():
        return array.dtype.kind in "fi"
    like = arrays.get(name, arrays.get(name.rpartition(".")[0]))
    return like is not None and (array.shape, array.dtype) == (like.shape, widened(like.dtype))
