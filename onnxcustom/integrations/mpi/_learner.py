"""What a learner does differently as one rank of several."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any, ClassVar

import joblib
import numpy as np
from sklearn.base import is_regressor
from sklearn.utils import check_random_state

from onnxcustom.data.labels import read_labels, seen_classes
from onnxcustom.data.rows import Arrays, Rows, target_key
from onnxcustom.estimators.base import OnnxEstimator
from onnxcustom.integrations.mpi._loop import RankLoop
from onnxcustom.integrations.mpi._ranks import Ranks
from onnxcustom.runtime import available_threads
from onnxcustom.stored import fingerprint
from onnxcustom.stored.resuming import Keeper
from onnxcustom.tasks.several import named_targets

_MAY_DIFFER = ("verbose", "device", "n_threads", "checkpoint", "random_state", "model")
"""The model is compared once it is built."""
_PROGRESS = ("state", "weights", "optimizer", "history", "patience")


def fit_as_rank(learner: OnnxEstimator, ranks: Ranks, *args: Any, **kwargs: Any) -> None:
    """Call the learner's own ``fit``, with the hooks of `_Rank` in place while it runs."""
    kind, verbose = type(learner), learner.verbose
    learner.__class__ = type(kind.__name__, (_Rank, kind), {"_ranks": ranks, "_kind": kind})
    learner.verbose = verbose if ranks.rank == 0 else 0
    try:
        learner.fit(*args, **kwargs)
    finally:
        learner.__class__, learner.verbose = kind, verbose


class _Rank(OnnxEstimator):
    _ranks: ClassVar[Ranks]
    _kind: ClassVar[type[OnnxEstimator]]

    def __reduce__(self) -> Any:
        """A callback's copy or pickle is a plain learner."""
        return object.__new__, (self._kind,), self.__getstate__()

    def _keeper(self, data: dict[str, Any]) -> AbstractContextManager[Keeper | None]:
        """Rank 0 keeps the checkpoints, and knows the run by every rank's data."""
        self._refuse_lbfgs("DataParallel")
        given = {name: array is not None for name, array in data.items()}
        self._agree(fingerprint.of_parameters(self, _MAY_DIFFER) | given)
        if not self._ranks.first(self.checkpoint is not None):
            return nullcontext()
        digests = {
            name: self._ranks.gather(fingerprint.of_data(array))
            for name, array in data.items()
            if given[name]
        }
        return super()._keeper(digests) if self._ranks.rank == 0 else nullcontext()

    def _agree(self, own: Mapping[str, Any]) -> None:
        first, *others = self._ranks.gather(own)
        for rank, other in enumerate(others, 1):
            if names := [name for name in {**first, **other} if first.get(name) != other.get(name)]:
                raise ValueError(
                    f"ranks 0 and {rank} differ in {', '.join(names)}. Give every rank the same "
                    "learner, and the same arguments with the same columns."
                )

    def _start(self, X: Any, y: Any, classes: Any, seed: int | None) -> Rows:
        if seed is None:
            seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        classes = None if is_regressor(self) else self._classes(y)
        return super()._start(X, y, classes, self._ranks.first(seed))

    def _classes(self, y: Any) -> Any:
        """The labels of all ranks, for each target that could be labels."""
        targets, seen = named_targets(y, getattr(y, "columns", ())), {}
        for name, target in (targets or {"": y}).items():
            with suppress(ValueError):
                seen[name] = seen_classes(read_labels(target), None)
        shards = self._ranks.gather(seen)
        classes = {
            name: np.unique(np.concatenate([shard[name] for shard in shards]))
            for name in seen
            if all(name in shard for shard in shards)
        }
        return classes.get("") if targets is None else classes or None

    def _class_weights(self, targets: Arrays, weights: np.ndarray | None) -> np.ndarray | None:
        """Balance the classes of all ranks, as one row for each class with its total weight."""
        if isinstance(getattr(self, "class_weight", None), str):
            y, count = targets[target_key()], len(self._task.classes)
            spread = np.broadcast_to(1.0 if weights is None else weights, y.T.shape).T
            weights = np.sum(self._ranks.gather(np.bincount(y[y >= 0], spread[y >= 0], count)), 0)
            targets = {target_key(): np.arange(count)}
        return super()._class_weights(targets, weights)

    def _train(self, rows: Any, validation: Any, epochs: int, *args: Any, **kw: Any) -> str:
        """Start from where rank 0 is, which may have resumed from a checkpoint."""
        source = self._run.source
        self._agree({
            "model": joblib.hash([source.skeleton, dict(source.arrays)]),
            "classes": repr(np.asarray(getattr(self, "classes_", None)).tolist()),
            "columns": list(getattr(self, "feature_names_in_", ())),
        })  # fmt: skip
        progress = {name: getattr(self._run, name) for name in _PROGRESS}
        progress, epochs = self._ranks.first((progress, epochs))
        self._run = replace(self._run, **progress)
        return str(super()._train(rows, validation, epochs, *args, **kw))

    def _course(self, rows: Any, validation: Any) -> RankLoop:
        threads = available_threads(self._ranks.neighbours())
        settings = replace(self._settings, n_threads=self.n_threads or threads)
        return RankLoop(self._ranks, self._run, settings, rows, validation)
