"""Threads, forks, workers and signals."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV, cross_val_score

from onnxcustom import MLP, OnnxClassifier, OnnxRegressor
from onnxcustom.runtime import available_threads

from support import normal, watching

X = normal(200, 16)
LABELS = X[:, :3].argmax(1)
QUICK = {"max_iter": 3, "tol": None, "random_state": 0}
PRELUDE = """
import numpy as np
from onnxcustom import MLP, OnnxRegressor
X = np.random.default_rng(0).standard_normal((600, 64), "f")
"""


def test_n_jobs_and_the_global_seed_do_not_matter():
    learner = OnnxClassifier(MLP((64,)), batch_size=32, **QUICK)
    scores = []
    for n_jobs in (1, 2):
        np.random.seed(n_jobs)  # noqa: NPY002
        scores.append(cross_val_score(learner, X, LABELS, cv=2, n_jobs=n_jobs).tolist())
    assert scores[0] == scores[1]


def test_workers_keep_to_joblibs_thread_limit():
    def threads(learner, X, y):
        with watching.sessions() as made:
            learner.partial_fit(X, y).predict(X)
        return max(n_threads for _, n_threads in made)

    learner = OnnxClassifier(MLP((512, 512)), **QUICK)
    search = GridSearchCV(learner, {}, scoring=threads, cv=2, n_jobs=2, refit=False).fit(X, LABELS)
    assert search.best_score_ <= max(1, available_threads() // 2)


def test_predict_from_eight_threads():
    learner = OnnxRegressor(n_threads=2, **QUICK).fit(X, X[:, :2])
    parts = [X[i : 2 * i + 1] for i in range(64)]
    with ThreadPoolExecutor(8) as pool:
        found = list(pool.map(learner.predict, parts * 4))
    for part, prediction in zip(parts * 4, found):
        assert (prediction == learner.predict(part)).all()


@pytest.mark.skipif(sys.platform == "win32", reason="no fork")
def test_a_forked_child_predicts_trains_and_drops_the_learner():
    script = """
import gc, os
learner = OnnxRegressor(MLP((256, 256)), n_threads=2, random_state=0).partial_fit(X, X)
expected = learner.predict(X)
if (child := os.fork()) == 0:
    same = (learner.predict(X) == expected).all()
    falls = learner.partial_fit(X, X).loss_curve_[1] < learner.loss_curve_[0]
    del learner
    gc.collect()
    os._exit(0 if same and falls else 1)
assert os.waitpid(child, 0)[1] == 0
assert (learner.predict(X) == expected).all()
"""
    subprocess.run([sys.executable, "-c", PRELUDE + script], check=True, timeout=120)


@pytest.mark.skipif(sys.platform == "win32", reason="no SIGINT")
@pytest.mark.parametrize("hidden", [(8,), (2048, 2048)], ids=["quick steps", "slow steps"])
def test_ctrl_c_keeps_the_weights(hidden):
    script = f"""
import logging, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
logging.basicConfig(stream=sys.stdout, level=logging.DEBUG, force=True)
learner = OnnxRegressor(MLP({hidden}), max_iter=10**9, tol=None, batch_size=600, learning_rate=1e-4)
learner.fit(X, X)
assert learner.n_iter_ >= 2 and np.mean((learner.predict(X) - X) ** 2) < learner.loss_curve_[0]
"""
    command = [sys.executable, "-u", "-c", PRELUDE + script]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as job:
        next(line for line in job.stdout if "'epoch': 2" in line)
        job.send_signal(signal.SIGINT)
        _, errors = job.communicate(timeout=120)
    assert job.returncode == 0 and "Training was interrupted" in errors
