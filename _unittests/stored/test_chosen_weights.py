"""A run that release 0.1 stored goes on with the weights that it chose, to the same numbers."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest

from support import run
from support.chosen_before import X, Y, learner
from support.fitting import close, same_weights

STORED = Path(__file__).parents[1] / "data" / "chosen_1"


def check(fitted):
    same_weights(fitted.weights_, dict(np.load(STORED / "after_4_epochs.npz")))
    close(fitted.predict(X), run(fitted.to_onnx(), {"x": X})["y"])


def two_more_epochs(fitted):
    fitted = pickle.loads(pickle.dumps(fitted.partial_fit(X, Y)))
    return fitted.partial_fit(X, Y)


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED / "checkpoint", tmp_path / "checkpoint")


def test_a_new_run_chooses_otherwise():
    old, new = np.load(STORED / "after_4_epochs.npz").keys(), learner().fit(X, Y).weights_.keys()
    assert (old - new, new - old) == ({"window"}, {"two.weight", "factor", "shift"})


def test_a_pickle():
    check(two_more_epochs(pickle.loads((STORED / "learner.pkl").read_bytes())))


def test_a_checkpoint_that_is_resumed_twice(folder):
    learner(checkpoint=folder, max_iter=3).fit(X, Y)
    (folder / "model.checkpoint").unlink()
    check(learner(checkpoint=folder, max_iter=4).fit(X, Y))


def test_a_checkpoint_that_is_loaded(folder):
    check(two_more_epochs(learner().load_checkpoint(folder)))


def test_a_training_step():
    check(two_more_epochs(learner().load_state(STORED / "step", X, Y)))
