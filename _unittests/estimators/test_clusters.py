"""A search gives the same scores wherever it runs, and its workers keep to their share of cores."""

import os
from contextlib import contextmanager
from unittest import mock

import joblib
import numpy as np
import pytest
from distributed import Client, LocalCluster
from sklearn.model_selection import GridSearchCV

from onnxcustom import MLP, OnnxClassifier
from onnxcustom.runtime import available_threads

from support import normal, watching

X = normal(400, 16)
LABELS = X[:, :3].argmax(1)


def search(n_jobs):
    """The scores, and the threads that the workers gave to a model that is worth several."""

    def threads(learner, X, y):
        with watching.sessions() as made:
            learner.partial_fit(X, y)
        return made[-1][1]

    learner = OnnxClassifier(MLP((256, 256)), max_iter=2, tol=None, random_state=0)
    scoring = {"loss": "neg_log_loss", "threads": threads}
    grid = {"optimizer__beta1": [0.5, 0.9]}
    found = GridSearchCV(
        learner, grid, scoring=scoring, cv=2, n_jobs=n_jobs, refit=False, error_score="raise"
    ).fit(X, LABELS)
    return found.cv_results_["mean_test_loss"], found.cv_results_["mean_test_threads"]


@contextmanager
def dask(**layout):
    local = {"host": "127.0.0.1", "dashboard_address": None}
    http = {"scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"}}
    with (
        mock.patch.dict(os.environ),  # Dask leaves its workers' limits in this process
        LocalCluster(**local, **http, **layout, protocol="tcp") as cluster,
        Client(cluster),
        joblib.parallel_config("dask"),
    ):
        yield


@pytest.fixture(scope="module")
def serial():
    scores, threads = search(None)
    assert scores[0] != scores[1] and (threads == available_threads()).all()
    return scores


@pytest.mark.parametrize(
    "backend",
    [
        lambda: joblib.parallel_config("loky"),
        lambda: joblib.parallel_config("threading"),
        lambda: dask(n_workers=2, threads_per_worker=1),
        lambda: dask(n_workers=1, threads_per_worker=2, processes=False),
    ],
    ids=["processes", "threads", "Dask processes", "Dask threads"],
)
def test_a_search_on_two_workers(backend, serial):
    with backend():
        scores, threads = search(2)
    np.testing.assert_allclose(scores, serial, rtol=1e-6)
    assert threads.max() <= max(1, joblib.cpu_count() // 2)


@pytest.mark.parametrize(
    ("limit", "processes", "expected"),
    [("", 1, 16), ("", 4, 4), ("", 32, 1), ("3", 1, 3), ("6,2", 4, 4), ("64", 1, 16), ("0", 1, 16)],
)
def test_available_threads(limit, processes, expected, monkeypatch):
    monkeypatch.setattr(joblib, "cpu_count", lambda only_physical_cores: 16)
    monkeypatch.setenv("OMP_NUM_THREADS", limit)
    assert available_threads(processes) == expected
