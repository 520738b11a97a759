"""The TensorBoard callback, read back by TensorBoard."""

import pickle
import subprocess
import sys

import joblib
import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV, cross_validate
from sklearn.pipeline import make_pipeline
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.backend.event_processing.event_multiplexer import EventMultiplexer

from onnxcustom import MLP, OnnxRegressor
from onnxcustom.integrations.tensorboard import TensorBoard

from support import normal
from support.listening import Listener

X, Y = normal(40, 3), normal(40)


def learner():
    return OnnxRegressor(MLP((4,)), max_iter=3, tol=None, batch_size=16, random_state=0)


def curves(folder):
    reader = EventAccumulator(str(folder)).Reload()
    return {
        tag: [(event.step, event.value) for event in reader.Scalars(tag)]
        for tag in reader.Tags()["scalars"]
    }


def expected(records, axis):
    return {
        f"{axis}/{name}": [(record[axis], np.float32(record[name])) for record in records]
        for name in records[0].keys() - {"epoch", "step"}
    }


def test_the_curves_are_the_history(tmp_path):
    fitted = learner().set_params(scoring="r2").set_callbacks(TensorBoard(tmp_path / "logs"))
    fitted.fit(X, Y, X_val=X, y_val=Y)
    found = curves(tmp_path / "logs")
    assert found == expected(fitted.history_, "epoch")
    assert found["epoch/val_score"][-1] == (3, pytest.approx(fitted.score(X, Y)))


def test_steps_and_partial_fit_share_one_file(tmp_path):
    listener = Listener(per_step=True)
    fitted = learner().set_callbacks(TensorBoard(tmp_path, per_step=True), listener)
    fitted.fit(X, Y).partial_fit(X, Y)
    assert curves(tmp_path) == expected(fitted.history_, "epoch") | expected(listener.steps, "step")
    assert len(list(tmp_path.iterdir())) == 1


def test_each_fit_of_a_search_is_a_run(tmp_path):
    watched = learner().set_callbacks(TensorBoard(tmp_path))
    GridSearchCV(make_pipeline(watched), {"onnxregressor__max_iter": [1, 2]}, cv=2).fit(X, Y)
    reader = EventMultiplexer().AddRunsFromDirectory(str(tmp_path)).Reload()
    lengths = sorted(len(reader.Scalars(run, "epoch/loss")) for run in reader.Runs())
    assert lengths in ([1, 1, 1, 2, 2], [1, 1, 2, 2, 2])


@pytest.mark.parametrize(
    "wrap", [lambda learner: learner, make_pipeline], ids=["alone", "pipeline"]
)
@pytest.mark.parametrize("n_jobs", [1, 3])
def test_each_fold_is_a_run(tmp_path, wrap, n_jobs):
    watched = wrap(learner().set_callbacks(TensorBoard(tmp_path, per_step=True)))
    with joblib.parallel_config("threading"):
        folds = cross_validate(watched, X, Y, cv=3, n_jobs=n_jobs, return_estimator=True)
    fitted = [fold if isinstance(fold, OnnxRegressor) else fold[0] for fold in folds["estimator"]]
    runs = {path.parent for path in tmp_path.rglob("events.*")}
    assert sorted(curves(run)["epoch/loss"] for run in runs) == sorted(
        expected(fold.history_, "epoch")["epoch/loss"] for fold in fitted
    )


def test_training_that_goes_on_extends_its_own_run(tmp_path):
    first, second = (learner().set_callbacks(TensorBoard(tmp_path)) for _ in range(2))
    for _ in range(2):
        first.partial_fit(X, Y), second.partial_fit(X, -Y)
    second = pickle.loads(pickle.dumps(second)).partial_fit(X, Y)
    assert curves(tmp_path) == expected(first.history_, "epoch")
    assert curves(tmp_path / "fit-2") == expected(second.history_, "epoch")


def test_it_is_refused_on_a_pipeline(tmp_path):
    with pytest.raises(TypeError, match="on the onnxcustom estimator inside"):
        make_pipeline(learner()).set_callbacks(TensorBoard(tmp_path)).fit(X, Y)


def test_it_imports_neither_pytorch_nor_tensorflow():
    code = "import sys, onnxcustom.integrations.tensorboard; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"torch", "tensorflow"}.isdisjoint(modules)
