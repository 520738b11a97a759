"""What the release 3ef1161 stored opens, predicts the same, and goes on training."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from onnxcustom.training import CosineDecay

from support.released import ADAPTERS, JOBS, STEPS, STOPPED_AT, UNFINISHED, answers

STORED = Path(__file__).parents[1] / "data" / "released_2"
EXPECTED = dict(np.load(STORED / "expected.npz"))
pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")


@pytest.fixture(autouse=True)
def scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def check(learner, X, key, atol=1e-5):
    assert_allclose(answers(learner, X), EXPECTED[key], atol=atol, rtol=1e-4)


def check_learns(learner, X, y):
    before = answers(learner, X)
    assert abs(answers(learner.partial_fit(X, y), X) - before).max() > 1e-6


@pytest.mark.parametrize("name", JOBS)
def test_a_pickle(name):
    _, X, y = JOBS[name]()
    learner = pickle.loads((STORED / f"{name}.pkl").read_bytes())
    rounding = 5e-3 * (name == "float16")  # that release predicted from the unrounded copies
    check(learner, X, name, 1e-5 + rounding)
    assert learner.n_iter_ == 2 and learner.to_onnx().graph.node
    check(learner.partial_fit(X, y), X, f"{name}.further", 1e-4 + rounding)


@pytest.mark.parametrize("name", UNFINISHED)
def test_an_unfinished_checkpoint(name):
    folder = shutil.copytree(STORED / f"{name}.checkpoint", "run")
    learner, X, y = JOBS[name]()
    check(learner.load_checkpoint(folder), X, f"{name}.unfinished")
    assert learner.n_iter_ == STOPPED_AT
    check_learns(learner, X, y)

    finished = JOBS[name](random_state=0, checkpoint=folder)[0].fit(X, y)
    assert_allclose(finished.loss_curve_, EXPECTED[f"{name}.losses"], rtol=1e-3)
    check(finished, X, f"{name}.finished", 1e-3)


@pytest.mark.parametrize("name", STEPS)
def test_a_training_step(name):
    learner, X, y = JOBS[name](random_state=0)
    check(learner.load_state(STORED / f"{name}.step", X, y), X, f"{name}.step")
    check_learns(learner, X, y)


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapter(name):
    _, X, y = JOBS[name]()
    learner = ADAPTERS[name](STORED / f"{name}.adapter").fit(X, y)
    check(learner, X, name)
    check_learns(learner, X, y)


def test_a_step_is_loaded_by_a_script_whose_schedule_has_another_default_now():
    learner, X, y = JOBS["mlp"](random_state=0, learning_rate=CosineDecay(1e-3))
    check(learner.load_state(STORED / "mlp.step", X, y), X, "mlp.step")
    assert learner.learning_rate.steps == "auto"
