"""What an estimator puts in its checkpoints, and how it takes a run up again from them."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxcustom.analysis.verdicts import patterns_text
from onnxcustom.configurable import with_earlier_defaults
from onnxcustom.data.rows import SOFT, Rows
from onnxcustom.exceptions import CheckpointError
from onnxcustom.fitting.defaults import as_parameters
from onnxcustom.fitting.monitor import Monitor, Observer, Outcome
from onnxcustom.fitting.run import Choices, Patience, Run
from onnxcustom.graph.types import widened
from onnxcustom.step.parameters import TABLE, is_auto
from onnxcustom.step.state import Key
from onnxcustom.stored import fingerprint, pickling
from onnxcustom.stored.folder import Document, Folder
from onnxcustom.stored.migrations import earlier_choices, state_of
from onnxcustom.stored.schema import conforms
from onnxcustom.training.base import check_format

logger = logging.getLogger("onnxcustom")
_START = {"epoch": int, "val_loss": float}
_DAMAGED_CHOICES = "the checkpoint's record of its settings is damaged."
_LEFT_OUT = ["student", *(name for name, row in TABLE.items() if not row.identifies_run)]


@dataclass(frozen=True)
class Origin:
    """How a saved run began. The same script begins it so again, whatever has changed since."""

    weights: tuple[str, ...] = ()
    is_merged: bool = False
    """Whether it has trained merged tensors as one, as the first release did."""
    has_earlier_defaults: bool = False
    choices: Choices | None = None
    rates: dict[str, Any] = field(default_factory=dict)
    """``learning_rate`` as the run had it, if a default inside that has changed."""


def _identity(estimator: Any, earlier: bool, overrides: Mapping[str, Any]) -> dict[str, str]:
    """Digest the parameters that make a run the one it is."""
    identity = {"estimator": type(estimator).__name__}
    for owner in dict.fromkeys([estimator._options, estimator]):
        identity |= fingerprint.of_parameters(owner, _LEFT_OUT, earlier, overrides)
    return identity


def _as_it_began(estimator: Any, saved: Document | None) -> tuple[dict[str, str], Origin]:
    """Work out the identity of an estimator by the defaults that a saved run began with."""
    if saved is None:
        return _identity(estimator, False, {}), Origin()
    options, earlier = estimator._options, saved.get("earlier_defaults", True)
    origin = Origin(tuple(saved["weights"]), _is_merged(saved), earlier, _choices(saved, options))
    if not earlier:
        return _identity(estimator, False, {}), origin
    given = {"model": options.model, "learning_rate": options.learning_rate}
    autos = {k: x for k, x in options._earlier_defaults.items() if is_auto(getattr(options, k))}
    old = with_earlier_defaults(given) | autos
    identity = _identity(estimator, True, old)
    if "learning_rate" in autos:
        return identity, origin
    if identity.get("learning_rate") == saved["identity"].get("learning_rate"):
        return identity, replace(origin, rates={"learning_rate": old["learning_rate"]})
    del old["learning_rate"]  # a schedule may have asked for "auto" before that was the default
    return _identity(estimator, True, old), origin


def _choices(saved: Document, options: Any) -> Choices:
    if "choices" not in saved:
        return earlier_choices(options)
    if not conforms(saved["choices"], {"values": dict[str, Any], "purpose": str}):
        raise CheckpointError(_DAMAGED_CHOICES)
    try:
        as_parameters(saved["choices"]["values"])
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise CheckpointError(_DAMAGED_CHOICES) from error
    return Choices(saved["choices"]["values"], saved["choices"]["purpose"])


class Checkpointer(Observer):
    """Resumes one call of ``fit`` from a locked folder, and saves it there."""

    def __init__(
        self, folder: Folder, estimator: Any, data: Mapping[str, Any], *, has_callbacks: bool
    ) -> None:
        self._folder, self._has_callbacks, self._saved = folder, has_callbacks, folder.latest()
        identity, self.origin = _as_it_began(estimator, self._saved)
        identity |= {k: fingerprint.of_data(a) for k, a in data.items() if a is not None}
        self._identity = identity
        self.seed: int | None = None
        """That of the saved run, to use in place of a random one."""
        self.stopped = False
        """Whether a callback has ended the run, and would presumably do so again."""
        if self._saved is not None:
            theirs, self.seed = self._saved["identity"], self._saved["seed"]
            self._refuse([k for k in identity | theirs if identity.get(k) != theirs.get(k)])

    def _refuse(self, differences: list[str]) -> None:
        if differences:
            raise CheckpointError(
                f"{self._folder.path} holds another run, which differs in "
                f"{', '.join(differences)}. Choose another folder, or empty it to start again."
            )

    def classes(self) -> Any:
        """The class of each column in the saved run, if it has any; by output if it has several."""
        if self._saved is None:
            return None
        try:
            _, task = _model_of(self._saved, self._folder)["fitted"]["run"]["task"]
            heads = {k: head.get("classes") for k, head in task.get("heads", {}).items() if head}
        except (CheckpointError, LookupError, TypeError, ValueError, AttributeError):
            return None  # the model's file is lost, and is about to be written again
        return task.get("classes", heads)

    def resume(
        self, run: Run, rows: Rows, attributes: Mapping[str, Any], max_iter: int
    ) -> tuple[Run, int]:
        """A new run, brought as far as the folder has it; and the epochs that are left.

        `attributes` are those of the estimator, of which the fitted ones are saved.
        """
        saved, self._saved = self._saved, None
        self._answers, self._files = _some_answers(rows), rows.digest_of_files()
        if saved is not None:
            self._refuse(["random_state"] * (saved["seed"] != run.seed))
            self._refuse(["the files of X"] * (saved.get("files") != self._files))
            self._refuse(["teachers"] * (not _agree(saved["answers"], self._answers)))
        if saved is None or not self._has_model(saved):
            self._folder.write_model(self._label(run) | {"fitted": _fitted(attributes, run)})
        if saved is not None:
            saved = self._within(saved, max_iter)
            self.stopped = saved["stopped"] and self._has_callbacks
            run = _continued(run, saved)
            logger.info("resuming from epoch %d in %s", saved["epoch"], self._folder.path)
        self._last_saved = len(run.history)
        return run, 0 if self.stopped else max_iter - self._last_saved

    def _has_model(self, saved: Document) -> bool:
        try:
            _model_of(saved, self._folder)
        except CheckpointError:
            return False
        return True

    def _within(self, saved: Document, limit: int) -> Document:
        if saved["epoch"] <= limit:
            return saved
        if limit not in self._folder.epochs():
            raise CheckpointError(
                f"the run in {self._folder.path} is at epoch {saved['epoch']}, which is past "
                f"max_iter={limit}. Raise max_iter, or choose another folder."
            )
        return self._folder.read(limit)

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
            status |= {"kept": run.weights} if self.origin.is_merged else {}
            status["choices"] = vars(run.choices)
            status["earlier_defaults"] = self.origin.has_earlier_defaults
            self._folder.write(epoch, self._label(run) | status | pickling.plain_progress(run))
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


def load(folder: Folder, epoch: int | None, estimator: Any) -> tuple[dict[str, Any], Run]:
    """The fitted attributes and the run at an epoch, or as they would be if fit ended now."""
    owner, loss = type(estimator).__name__, estimator._loss()
    saved = folder.latest() if epoch is None else folder.read(epoch)
    if saved is None:
        raise CheckpointError(f"there is no checkpoint in {folder.path}.")
    if (kind := saved["identity"].get("estimator")) != owner:
        raise CheckpointError(f"{folder.path} was written by {kind}. Load it with one of those.")
    state = _model_of(saved, folder)["fitted"]
    try:
        check_format(kind, state["format"], pickling.FORMAT)
        pickling.check_state(state)
        state["run"]["task"][1]["loss"] = loss
        attributes, run = pickling.from_state(state, kind)
        assert run is not None
        pickling.check_task(run.task, run.bundle)
    except (ValueError, TypeError, LookupError, AttributeError, SyntaxError) as error:
        raise CheckpointError(f"the model in {folder.path} cannot be loaded: {error}") from error
    run = replace(_continued(run, saved), choices=_choices(saved, estimator._options))
    return attributes, run.ended(run.patience, restore_best=epoch is None)


def _fitted(attributes: Mapping[str, Any], run: Run) -> Document:
    """The stored form of the estimator, less its parameters: they may be objects of any kind."""
    learned = {name: value for name, value in attributes.items() if name.endswith("_")}
    state = pickling.to_state(learned, run)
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
    is_default = saved["identity"].keys().isdisjoint(["trainable", "frozen"])
    patterns = patterns_text(None, None) if is_default else ""
    arrays, progress = run.bundle.arrays, pickling.read_progress(saved, run.bundle, patterns)
    patience = _patience_of(saved)
    if patience.best_state is not None:
        patience = replace(patience, best_state=state_of(patience.best_state, arrays))
    misfits = [Key(name) for name in saved["weights"] if Key(name) not in progress["state"]]
    for key, array in (*progress["state"].items(), *(patience.best_state or {}).items()):
        misfits += [key] * (not _fits(key, array, arrays))
    if misfits:
        raise CheckpointError(
            f"the checkpoint's tensor {str(misfits[0])!r} does not fit the model."
        )
    return replace(run, patience=patience, **progress)


def _patience_of(saved: Document) -> Patience:
    stored = saved["patience"]
    best_epoch, start = stored.get("best_epoch"), stored.get("start")  # release 0.1 had neither
    parts = stored.get("best_parts")
    is_whole = conforms(best_epoch, int | None) and conforms(parts, np.ndarray | None)
    if not (is_whole and (start is None or conforms(start, _START))):
        raise CheckpointError("the checkpoint's state of early stopping is damaged.")
    progress = stored["best_loss"], stored["stale_epochs"], stored["best_state"], saved["epoch"]
    return Patience(*progress, best_epoch, start, parts)


def _is_merged(saved: Document) -> bool:
    """Whether release 0.1 began the run. Its state had plain names for keys."""
    return "kept" in saved or any(isinstance(key, str) for key in saved["state"])


def _fits(key: Key, array: np.ndarray, arrays: Mapping[str, np.ndarray]) -> bool:
    """What is kept for one of the model's tensors is like it. All else is a lone number."""
    if not key.weight:
        return bool(key.role) and array.shape == () and array.dtype.kind in "fi"
    if (like := arrays.get(key.weight)) is None:
        return False
    dtype = np.float32 if like.dtype.kind in "iu" else widened(like.dtype)  # codes have copies
    return bool(array.shape == like.shape and array.dtype == dtype)
