"""Saving, resuming and loading runs. The reference is always the run that was not interrupted."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning

from onnxcustom import (
    MLP,
    DistilledClassifier,
    Head,
    LoRA,
    OnnxClassifier,
    OnnxLearner,
    OnnxRegressor,
)
from onnxcustom.exceptions import CheckpointError
from onnxcustom.stored import archive
from onnxcustom.training import SGD, SWA, Checkpoint, CosineDecay

from support import checkpointed, normal
from support.listening import Listener
from support.resumable import EVERYTHING, X, Y, assert_same, contents, learner
from support.twins import network


@pytest.mark.parametrize(
    "params",
    [
        {},
        EVERYTHING,
        {"model": Head(LoRA(network(), rank=2), output="h")},
        {"optimizer": SGD(momentum=0.9), "average": SWA(2), "learning_rate": CosineDecay(0.1, 99)},
        {"precision": "mixed", "accumulate": 2, "class_weight": "balanced", "frozen": "layer0.*"},
    ],
)
def test_a_resumed_run_equals_the_whole_one(tmp_path, params):
    first = learner(tmp_path, max_iter=3, **params).fit(X, Y)
    listener = Listener()
    resumed = learner(str(tmp_path), verbose=1, n_threads=1, **params).set_callbacks(listener)
    assert_same(resumed.fit(X, Y), learner(**params).fit(X, Y))
    assert [record["epoch"] for record in listener.epochs] == [4, 5, 6]
    assert resumed.history_[:3] == first.history_


def test_without_a_random_state_the_stored_seed_is_taken(tmp_path):
    params = {"random_state": None, "early_stopping": True, "frozen": "layer0.*"}
    learner(tmp_path / "a", max_iter=2, **params | {"random_state": 5}).fit(X, Y)
    resumed = learner(tmp_path / "a", **params).fit(X, Y)
    assert_same(resumed, learner(**params | {"random_state": 5}).fit(X, Y))


def test_several_tasks(tmp_path):
    y = {"y": Y, "h": normal(70, 5)}
    loss = {"y": "log_loss", "h": ("huber", 0.5)}
    params = {"learning_rate": 1e-3, "max_iter": 4, "tol": None, "random_state": 0}
    whole = OnnxLearner(network(), loss=loss, **params).fit(X, y)
    resumed = clone(whole).set_params(checkpoint=tmp_path, max_iter=2).fit(X, y)
    assert_same(resumed.set_params(max_iter=4).fit(X, y), whole)
    assert OnnxLearner(loss=loss).load_checkpoint(tmp_path).score(X, y) == whole.score(X, y)


def test_teachers_are_known_by_their_answers(tmp_path):
    def distilled(teacher_epochs=2, **params):
        teacher = learner(max_iter=teacher_epochs).fit(X, Y)  # with other timings in its history
        return DistilledClassifier(learner(**params), teacher).fit(X)

    distilled(checkpoint=tmp_path, max_iter=3)
    assert_same(distilled(checkpoint=tmp_path).load_checkpoint(), distilled())
    with pytest.raises(CheckpointError, match="differs in teachers"):
        distilled(3, checkpoint=tmp_path)


def test_every_and_keep(tmp_path):
    checkpoint = Checkpoint(tmp_path / "new" / "folder", every=2, keep=3)
    assert checkpoint.epochs() == []
    clone(pickle.loads(pickle.dumps(learner(checkpoint, max_iter=9)))).fit(X, Y)
    assert checkpoint.epochs() == [6, 8, 9]


@pytest.mark.parametrize("params", [{}, {"early_stopping": True}])
def test_a_run_that_has_converged_does_not_train_on(tmp_path, params):
    params = params | {"tol": 10, "n_iter_no_change": 2}
    first = learner(Checkpoint(tmp_path, every=3), **params).fit(X, Y)
    before = contents(tmp_path)
    assert first.n_iter_ == 4
    assert_same(learner(tmp_path, max_iter=50, **params).fit(X, Y), first)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("stop", [{"stop_epoch": 2}, {"stop_step": 7}])
def test_a_run_that_a_callback_stopped_goes_on_only_without_callbacks(tmp_path, stop):
    first = learner(tmp_path, tol=0).set_callbacks(Listener(**stop)).fit(X, Y)
    assert first.n_iter_ == 2
    assert_same(clone(first).fit(X, Y), first)
    with pytest.warns(ConvergenceWarning):
        assert clone(first).set_callbacks().fit(X, Y).n_iter_ == 6


def test_ctrl_c_in_an_epoch_saves_none_of_it(tmp_path):
    with pytest.warns(UserWarning, match="interrupted"):
        learner(tmp_path).set_callbacks(Listener(stop_step=13, error=KeyboardInterrupt)).fit(X, Y)
    assert Checkpoint(tmp_path).epochs() == [1, 2]
    np.testing.assert_equal(learner(tmp_path).fit(X, Y).weights_, learner().fit(X, Y).weights_)


def test_a_lower_max_iter(tmp_path):
    learner(tmp_path).fit(X, Y)
    assert_same(learner(tmp_path, max_iter=5).fit(X, Y), learner(max_iter=5).fit(X, Y))
    with pytest.raises(CheckpointError, match="past max_iter=2"):
        learner(tmp_path, max_iter=2).fit(X, Y)
    assert Checkpoint(tmp_path).epochs() == [5, 6]


@pytest.mark.parametrize(
    ("name", "params", "data"),
    [
        ("model", {"model": MLP((6,))}, {}),
        ("learning_rate", {"learning_rate": 0.5}, {}),
        ("batch_size", {"batch_size": "auto"}, {}),
        ("random_state", {"random_state": 1}, {}),
        ("X", {}, {"X": X + np.eye(70, 4, -69, "f")}),
        ("y", {}, {"y": Y[::-1]}),
        ("sample_weight", {}, {"sample_weight": np.arange(70)}),
        ("X_val, y_val", {}, {"X_val": X, "y_val": Y}),
    ],
)
def test_another_run_is_refused(tmp_path, name, params, data):
    learner(tmp_path, max_iter=1).fit(X, Y)
    before, other = contents(tmp_path), learner(tmp_path, **params)
    with pytest.raises(CheckpointError, match=rf"another run, which differs in {name}\."):
        other.fit(**{"X": X, "y": Y} | data)
    assert contents(tmp_path) == before
    assert not hasattr(other, "weights_")


def test_loading_needs_neither_the_model_nor_the_data_nor_pickle(tmp_path, monkeypatch):
    frame, labels = pd.DataFrame(X, columns=[*"pqrs"]), pd.Series(Y)
    whole = learner(Checkpoint(tmp_path, keep=None), **EVERYTHING).fit(frame, labels)
    for name in ("load", "loads", "Unpickler"):
        monkeypatch.delattr(pickle, name)
    loaded = OnnxClassifier().load_checkpoint(tmp_path)
    assert_same(loaded, whole)
    assert loaded.feature_names_in_.tolist() == [*"pqrs"]
    np.testing.assert_array_equal(loaded.predict(frame), whole.predict(frame), strict=True)


def test_a_given_epoch_is_loaded_and_can_be_trained_on(tmp_path):
    loaded = learner(Checkpoint(tmp_path, keep=None)).fit(X, Y).load_checkpoint(epoch=2)
    assert_same(loaded, learner(max_iter=2).fit(X, Y))
    loaded.set_params(checkpoint=None, warm_start=True, max_iter=4)
    assert_same(pickle.loads(pickle.dumps(loaded)).fit(X, Y), learner().fit(X, Y))


def test_what_cannot_be_loaded(tmp_path):
    with pytest.raises(CheckpointError, match="no checkpoint in"):
        learner(tmp_path).load_checkpoint()
    learner(tmp_path).fit(X, Y)
    with pytest.raises(CheckpointError, match=r"epoch 1, only \[5, 6\]"):
        learner(tmp_path).load_checkpoint(epoch=1)
    with pytest.raises(CheckpointError, match="written by OnnxClassifier"):
        OnnxRegressor().load_checkpoint(tmp_path)


@pytest.mark.parametrize("version", range(1, archive.FORMAT + 1))
@pytest.mark.parametrize("name", checkpointed.RUNS)
def test_each_format_is_loaded_and_resumed(tmp_path, name, version):
    fit, folder = checkpointed.RUNS[name], tmp_path / name
    shutil.copytree(Path(__file__).parents[1] / "data" / f"checkpoints_{version}" / name, folder)
    then = {"model": MLP((3,), standardize=False)} if name == "recipe" and version < 3 else {}
    early, whole = fit(max_iter=checkpointed.STORED_EPOCHS, **then), fit(max_iter=6, **then)
    loaded, resumed = type(early)().load_checkpoint(folder), fit(max_iter=6, checkpoint=folder)
    assert resumed.history_[: loaded.n_iter_] == loaded.history_
    for found, expected in ((loaded, early), (resumed, whole)):
        np.testing.assert_allclose(found.loss_curve_, expected.loss_curve_, 1e-9)
        for key, weight in expected.weights_.items():
            np.testing.assert_allclose(found.weights_[key], weight, 1e-9)
        assert found.predict(checkpointed.X).shape == (24,)


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"warm_start": True}, "checkpoint cannot be combined with warm_start"),
        ({"optimizer": "lbfgs"}, "checkpoint cannot be combined with optimizer='lbfgs'"),
        ({"checkpoint__every": 0}, "every must be an integer"),
        ({"checkpoint__keep": 0}, "keep must be an integer"),
        ({"checkpoint": True}, "checkpoint must be a folder"),
        ({"batch_size": 0}, "batch_size must be"),
    ],
)
def test_bad_settings_are_refused_before_the_folder_is_made(tmp_path, params, message):
    with pytest.raises(ValueError, match=message):
        learner(Checkpoint(tmp_path / "run")).set_params(**params).fit(X, Y)
    assert not list(tmp_path.iterdir())


def test_partial_fit_and_a_file_for_a_folder_are_refused(tmp_path):
    with pytest.raises(ValueError, match="partial_fit cannot be combined with checkpoint"):
        learner(tmp_path).partial_fit(X, Y)
    (tmp_path / "file").touch()
    with pytest.raises(CheckpointError, match="cannot keep checkpoints in"):
        learner(tmp_path / "file").fit(X, Y)
