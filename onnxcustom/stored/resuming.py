"""What an estimator puts in its checkpoints, and how it takes a run up again from them."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from onnxcustom.configurable import Defaults, defaults_of, with_defaults
from onnxcustom.data.rows import SOFT, Rows
from onnxcustom.exceptions import CheckpointError
from onnxcustom.fitting.defaults import as_parameters
from onnxcustom.fitting.monitor import Monitor, Observer, Outcome
from onnxcustom.fitting.run import Choices, Patience, Run
from onnxcustom.graph.types import widened
from onnxcustom.step.parameters import TABLE, is_auto
from onnxcustom.step.state import Key
from onnxcustom.stored import fingerprint, migrations, pickling
from onnxcustom.stored.folder import Document, Folder
from onnxcustom.stored.schema import conforms

logger = logging.getLogger("onnxcustom")
_NOT_IDENTIFYING = ["student", *(name for name, row in TABLE.items() if not row.identifies_run)]
"""A student counts by its own parameters."""
_SCHEMA = {
    "defaults": Defaults,
    "choices": {"values": dict[str, Any], "purpose": str},
    "patience": {"best_epoch": int | None, "best_parts": np.ndarray | None},
}


@dataclass(frozen=True)
class Beginning:
    """How a saved run began, as plain data. It begins so again, whatever has changed since."""

    seed: int
    choices: Choices
    model: Document | None
    """The estimator before its first epoch; None if that file is lost."""
    shapes: dict[str, tuple[int, ...]]
    """Those of the weights that it has trained."""
    defaults: Defaults
    """The defaults that it began with, where today's are others."""
    is_tied: bool
    """Whether it trained the tensors that an exporter merged as one."""
    rates: Defaults
    """Those of the `defaults` that its learning rate went by."""


def _identity(estimator: Any, defaults: Defaults, rates: Defaults) -> dict[str, str]:
    """Digest the parameters that make a run the one it is."""
    options, identity = estimator._options, {"estimator": type(estimator).__name__}
    then = {k: x for k, x in defaults_of(options, defaults).items() if is_auto(vars(options)[k])}
    then["model"] = with_defaults(options.model, defaults)
    then.setdefault("learning_rate", with_defaults(options.learning_rate, rates))
    for owner in dict.fromkeys([options, estimator]):
        identity |= fingerprint.of_parameters(owner, _NOT_IDENTIFYING, defaults, then)
    return identity


def _upgraded(saved: Document, estimator: Any) -> Document:
    """Bring an epoch's checkpoint to today's format, and check what the folder has not."""
    saved = migrations.upgraded_epoch(saved, estimator)
    start = saved["patience"]["start"]
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        as_parameters(saved["choices"]["values"])
        if conforms(saved, _SCHEMA) and (
            start is None or conforms(start, {"epoch": int, "val_loss": float})
        ):
            return saved
    raise CheckpointError(
        "the checkpoint's record of its settings or of early stopping is damaged."
    )


class Checkpointer(Observer):
    """Resumes one call of ``fit`` from a locked folder, and saves it there."""

    def __init__(
        self, folder: Folder, estimator: Any, data: Mapping[str, Any], *, has_callbacks: bool
    ) -> None:
        self._folder, self._has_callbacks, self._estimator = folder, has_callbacks, estimator
        self._saved = saved = (latest := folder.latest()) and _upgraded(latest, estimator)
        self.stopped = False
        """Whether a callback has ended the run, and would presumably do so again."""
        self.beginning: Beginning | None = None
        rates = defaults = saved["defaults"] if saved else {}
        identity, theirs = _identity(estimator, defaults, rates), saved["identity"] if saved else {}
        if defaults and identity.get("learning_rate") != theirs.get("learning_rate"):
            # A schedule may have asked for "auto" before that was the default.
            identity = _identity(estimator, defaults, rates := {})
        identity |= {k: fingerprint.of_data(a) for k, a in data.items() if a is not None}
        self._identity = identity
        self._origin = {"defaults": defaults, "ties_equal_tensors": False}
        if saved:
            self._refuse([k for k in identity | theirs if identity.get(k) != theirs.get(k)])
            self._origin["ties_equal_tensors"] = ties = saved["ties_equal_tensors"]
            state = migrations.upgraded_state(saved["state"], saved["weights"])
            shapes = {k: state[Key(k)].shape for k in saved["weights"] if Key(k) in state}
            known = saved["seed"], _choices(saved), self._whole_model(saved), shapes
            self.beginning = Beginning(*known, defaults, ties, rates)

    def _whole_model(self, saved: Document) -> Document | None:
        with suppress(CheckpointError):
            read_model(model := _model_of(saved, self._folder), self._estimator, self._folder.path)
            return model
        return None

    def _refuse(self, differences: list[str]) -> None:
        if differences:
            raise CheckpointError(
                f"{self._folder.path} holds another run, which differs in "
                f"{', '.join(differences)}. Choose another folder, or empty it to start again."
            )

    def resume(self, run: Run, rows: Rows, max_iter: int) -> tuple[Run, int]:
        """Bring a new run as far as the folder has it. Return it with the epochs that are left."""
        saved, self._saved = self._saved, None
        has_model, self.beginning = self.beginning and self.beginning.model, None
        self._answers, self._files = _some_answers(rows), rows.digest_of_files()
        if saved is not None:
            self._refuse(["random_state"] * (saved["seed"] != run.seed))
            self._refuse(["the files of X"] * (saved.get("files") != self._files))
            self._refuse(["teachers"] * (not _agree(saved["answers"], self._answers)))
        if not has_model:  # without the parameters and the loss, which may be objects of any kind
            fitted = {k: value for k, value in vars(self._estimator).items() if k.endswith("_")}
            state = pickling.to_state(fitted, run, without=["loss"])
            self._folder.write_model(self._label(run) | {"fitted": state})
        if saved is not None:
            saved = self._within(saved, max_iter)
            self.stopped = saved["stopped"] and self._has_callbacks
            run = _continued(run, saved, self._estimator)
            logger.info("resuming from epoch %d in %s", saved["epoch"], self._folder.path)
        self._last_saved = len(run.history)
        return run, 0 if self.stopped else max_iter - self._last_saved

    def _within(self, saved: Document, limit: int) -> Document:
        if saved["epoch"] <= limit:
            return saved
        if limit not in self._folder.epochs():
            raise CheckpointError(
                f"the run in {self._folder.path} is at epoch {saved['epoch']}, which is past "
                f"max_iter={limit}. Raise max_iter, or choose another folder."
            )
        return _upgraded(self._folder.read(limit), self._estimator)

    def _label(self, run: Run) -> Document:
        label = {"identity": self._identity, "seed": run.seed, "answers": self._answers}
        return label | ({"files": self._files} if self._files else {})

    def on_epoch_start(self, monitor: Monitor) -> None:
        # Not at the end of the epoch before: only now is it known that no callback has stopped it.
        if monitor.epochs_done % self._folder.every == 0:
            self._save(monitor, stopped=False)

    def on_end(self, monitor: Monitor, outcome: Outcome) -> None:
        if outcome != "interrupted":  # which may be in the middle of an epoch
            self._save(monitor, stopped=outcome == "stopped")

    def _save(self, monitor: Monitor, *, stopped: bool) -> None:
        if (epoch := monitor.epochs_done) > self._last_saved:
            run = monitor.snapshot(skipped=self._folder.history.sealed)
            best = run.patience.best_state
            patience = vars(run.patience) | {"best_state": best and pickling.plain_state(best)}
            status = {"epoch": epoch, "patience": patience, "stopped": stopped}
            status |= self._origin | {"choices": vars(run.choices)}
            self._folder.write(epoch, self._label(run) | status | pickling.plain_progress(run))
            self._last_saved = epoch


def _some_answers(rows: Rows) -> np.ndarray | None:
    """Sample the teachers' answers, which identify them: the objects hold timings and caches."""
    if SOFT not in rows.fields:
        return None
    return rows.take(np.unique(np.linspace(0, len(rows) - 1, 32, dtype=int)))[SOFT]


def _agree(theirs: Any, ours: Any) -> bool:
    """Tell whether answers are equal but for rounding."""
    if theirs is None or ours is None or theirs.shape != ours.shape:
        return theirs is ours
    return bool(np.abs(theirs - ours).max() <= 1e-4 * np.abs(ours).max())


def load(folder: Folder, epoch: int | None, estimator: Any) -> tuple[dict[str, Any], Run]:
    """Load the fitted attributes and the run at an epoch, or as they would be if fit ended now."""
    saved = folder.latest() if epoch is None else folder.read(epoch)
    if saved is None:
        raise CheckpointError(f"there is no checkpoint in {folder.path}.")
    if (kind := saved["identity"].get("estimator")) != type(estimator).__name__:
        raise CheckpointError(f"{folder.path} was written by {kind}. Load it with one of those.")
    saved = _upgraded(saved, estimator)
    attributes, run = read_model(_model_of(saved, folder), estimator, folder.path)
    run = replace(_continued(run, saved, estimator), choices=_choices(saved))
    return attributes, run.ended(run.patience, restore_best=epoch is None)


def read_model(model: Document, estimator: Any, where: Any) -> tuple[dict[str, Any], Run]:
    """Read the fitted attributes and the run before its first epoch, with the estimator's loss."""
    try:
        attributes, run = pickling.from_file(model, estimator)
        return attributes, replace(run, task=run.task.with_loss(estimator._options.loss))
    except (ValueError, TypeError, LookupError, AttributeError, SyntaxError) as error:
        raise CheckpointError(f"the model in {where} cannot be loaded: {error}") from error


def _choices(saved: Document) -> Choices:
    return Choices(saved["choices"]["values"], saved["choices"]["purpose"])


def _model_of(saved: Document, folder: Folder) -> Document:
    try:
        model = folder.read_model()
        if any(model[key] != saved[key] for key in ("identity", "seed")):
            raise CheckpointError(f"the model in {folder.path} is that of another run.")
    except CheckpointError as error:
        raise CheckpointError(f"{error} Resuming the run with fit writes it again.") from None
    return dict(model["fitted"])


def _continued(run: Run, saved: Document, estimator: Any) -> Run:
    params = {k: value for k, value in vars(estimator._options).items() if k in saved["identity"]}
    arrays, progress = run.bundle.arrays, pickling.read_progress(saved, run.bundle, params)
    known = {field.name: saved["patience"].get(field.name) for field in fields(Patience)}
    patience = Patience(**known | {"epochs": saved["epoch"]})
    if patience.best_state is not None:
        patience = replace(
            patience, best_state=migrations.upgraded_state(patience.best_state, arrays)
        )
    misfits = [Key(name) for name in saved["weights"] if Key(name) not in progress["state"]]
    for key, array in (*progress["state"].items(), *(patience.best_state or {}).items()):
        misfits += [key] * (not _fits(key, array, arrays))
    if misfits:
        raise CheckpointError(
            f"the checkpoint's tensor {str(misfits[0])!r} does not fit the model."
        )
    return replace(run, patience=patience, **progress)


def _fits(key: Key, array: np.ndarray, arrays: Mapping[str, np.ndarray]) -> bool:
    """Tell whether a tensor of the state is like its weight, or is a lone number if it has none."""
    if not key.weight:
        return bool(key.role) and array.shape == () and array.dtype.kind in "fi"
    if (like := arrays.get(key.weight)) is None:
        return False
    dtype = np.float32 if like.dtype.kind in "iu" else widened(like.dtype)  # codes have copies
    return bool(array.shape == like.shape and array.dtype == dtype)
