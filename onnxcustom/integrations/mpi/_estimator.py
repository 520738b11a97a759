"""The public face of data-parallel training."""

from __future__ import annotations

from copy import copy
from typing import Any, Self

from sklearn.base import clone

from onnxcustom.configurable import Configurable
from onnxcustom.estimators.base import OnnxEstimator, arguments
from onnxcustom.estimators.callbacks import callbacks_of
from onnxcustom.integrations.mpi._ranks import Ranks


class DataParallel(Configurable):
    """Train one model on the rows of all the ranks of an MPI job.

    Every rank calls `fit` with its own rows. In each step it takes ``batch_size`` of them, and the
    update is that of one process on all those batches joined.

    Parameters
    ----------
    learner : OnnxClassifier, OnnxRegressor or OnnxLearner
        The same on every rank. ``random_state``, ``checkpoint``, ``verbose`` and the callbacks are
        those of rank 0; ``device`` and ``n_threads`` are each rank's own.
    comm : mpi4py.MPI.Intracomm, optional
        By default ``COMM_WORLD``.

    Attributes
    ----------
    estimator_ : OnnxClassifier, OnnxRegressor or OnnxLearner
        A fitted copy of `learner`, with the same weights on every rank. It does not need MPI.

    Examples
    --------
    >>> import numpy as np
    >>> from mpi4py import MPI
    >>> from onnxcustom import MLP, OnnxRegressor
    >>> from onnxcustom.integrations.mpi import DataParallel
    >>> X = np.random.default_rng(MPI.COMM_WORLD.rank).normal(size=(100, 1))
    >>> learner = OnnxRegressor(MLP(()), optimizer="sgd", learning_rate=0.1, max_iter=50, tol=None)
    >>> DataParallel(learner).fit(X, 3 * X[:, 0]).estimator_.predict([[2.0]]).round(2)
    array([6.])
    """

    estimator_: Any

    def __init__(self, learner: Any, comm: Any = None) -> None:
        self.learner = learner
        self.comm = comm

    def fit(
        self,
        X: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        X_val: Any = None,
        y_val: Any = None,
    ) -> Self:
        """Train as the learner's ``fit`` does. An error on one rank is raised on all of them.

        Parameters
        ----------
        X, y, sample_weight, X_val, y_val
            This rank's rows or batches, of which there must be at least one. Ranks may differ in
            how many they have.

        Returns
        -------
        self
        """
        with Ranks(self.comm).together() as ranks:
            learner = self._fresh()
            learner.set_callbacks(*callbacks_of(self.learner) if ranks.rank == 0 else ())
            learner._train("fit", arguments(X, y, sample_weight, X_val, y_val), ranks)
        self.estimator_ = learner
        return self

    def _fresh(self) -> Any:
        if not isinstance(self.learner, OnnxEstimator) or hasattr(self.learner, "teachers"):
            raise ValueError(
                "learner must be one of this package's estimators, and no distilled one, not "
                f"{type(self.learner).__name__}."
            )
        learner = clone(self.learner)
        if not learner.warm_start:
            return learner
        last: Any = getattr(self, "estimator_", self.learner)
        return copy(last).set_params(**learner.get_params(deep=False))
