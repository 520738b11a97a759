"""Saving, resuming and loading runs. The reference is always the run that was not interrupted."""

import errno
import itertools
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import time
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
from onnxcustom.training import EMA, SGD, SWA, Checkpoint, CosineDecay, ReduceOnPlateau, archive

from support import checkpointed, normal, parse
from support.listening import Listener
from support.twins import network

X = normal(70, 4)
Y = np.array(["a", "b", "c"])[X[:, :3].argmax(1)]
NOISY = parse(
    """g (float[N,4] X) => (float[N,3] z) {
        h = MatMul(X, w)
        n, m, v = BatchNormalization <training_mode = 1> (h, scale, bias, mean, variance)
        d = Dropout(n, ratio, training)
        z = MatMul(d, u)
    }""",
    w=normal(4, 8), u=normal(8, 3), scale=np.ones(8, "f"), bias=np.zeros(8, "f"),
    mean=np.zeros(8, "f"), variance=np.ones(8, "f"), ratio=np.float32(0.25), training=True,
)  # fmt: skip
EVERYTHING = {
    "model": NOISY,
    "learning_rate": ReduceOnPlateau(0.3, patience=0, factor=0.7),
    "average": EMA(0.5),
    "early_stopping": True,
}
FORK = multiprocessing.get_context("spawn" if sys.platform == "win32" else "fork")
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and signals")


def learner(checkpoint=None, **params):
    defaults = {"model": MLP((5,)), "max_iter": 6, "tol": None, "batch_size": 16, "random_state": 0}
    return OnnxClassifier(checkpoint=checkpoint, **defaults | params)


def assert_same(found, expected):
    assert found.to_onnx() == expected.to_onnx()
    np.testing.assert_equal(found.raw_weights_, expected.raw_weights_)
    assert [r | {"step_time": 0} for r in found.history_] == [
        r | {"step_time": 0} for r in expected.history_
    ]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def damage(path):
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    "params",
    [
        {},
        EVERYTHING,
        {"model": Head(LoRA(network(), rank=2), output="h")},
        {"optimizer": SGD(momentum=0.9), "average": SWA(2), "learning_rate": CosineDecay(0.1, 25)},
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
    whole = OnnxLearner(network(), loss=loss, max_iter=4, tol=None, random_state=0).fit(X, y)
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


def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path):
    learner(tmp_path, max_iter=3).fit(X, Y)
    damage(tmp_path / "epoch-000003.checkpoint")
    with pytest.raises(CheckpointError, match="damaged"):
        learner(tmp_path).load_checkpoint(epoch=3)
    with pytest.warns(UserWarning, match="damaged.* Falling back to epoch 2"):
        resumed = learner(Checkpoint(tmp_path, every=10)).fit(X, Y)
    assert_same(resumed, learner().fit(X, Y))
    assert Checkpoint(tmp_path).epochs() == [2, 6]


def test_a_run_is_not_restarted_when_all_is_damaged(tmp_path):
    learner(tmp_path, max_iter=2).fit(X, Y)
    for path in tmp_path.glob("epoch-*"):
        damage(path)
    with pytest.raises(CheckpointError, match="no earlier checkpoint"):
        learner(tmp_path).fit(X, Y)


@pytest.mark.parametrize("harm", [damage, Path.unlink])
def test_fit_mends_the_model_file(tmp_path, harm):
    whole = learner(tmp_path).fit(X, Y)
    harm(tmp_path / "model.checkpoint")
    with pytest.raises(CheckpointError, match="writes it again"):
        learner(tmp_path).load_checkpoint()
    assert_same(learner(tmp_path).fit(X, Y).load_checkpoint(), whole)


def test_a_newer_format_is_neither_read_nor_replaced(tmp_path, monkeypatch):
    learner(tmp_path, max_iter=1).fit(X, Y)
    with monkeypatch.context() as patch:
        patch.setattr(archive, "FORMAT", archive.FORMAT + 1)
        learner(tmp_path, max_iter=2).fit(X, Y)
    with pytest.raises(CheckpointError, match="Upgrade onnxcustom"):
        learner(tmp_path).fit(X, Y)


def test_a_full_disk_costs_no_checkpoint(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    checkpoint = Checkpoint(tmp_path, keep=1)
    learner(checkpoint, max_iter=2).fit(X, Y)
    before = contents(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with pytest.raises(CheckpointError, match="No space left"):
            learner(checkpoint).fit(X, Y)
    assert contents(tmp_path) == before
    assert_same(learner(checkpoint).fit(X, Y), learner().fit(X, Y))


def exit_code(work):
    """Of a forked child."""
    child = FORK.Process(target=work)
    child.start()
    child.join(120)
    child.kill()
    child.join()
    return child.exitcode


@posix
def test_a_write_that_the_system_cuts_short(tmp_path):
    def work():
        import resource

        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        with pytest.raises(CheckpointError, match="File too large"):
            learner(tmp_path).fit(X, Y)

    learner(tmp_path, max_iter=2).fit(X, Y)
    before = contents(tmp_path)
    assert exit_code(work) == 0
    assert contents(tmp_path) == before


@posix
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize(
    ("owner", "name", "survived"),
    [
        (archive, "_raw", 60),
        (os, "fsync", 3),
        (os, "fsync", 4),
        (os, "replace", 2),
        (os, "unlink", 3),
    ],
)
def test_sigkill_at_each_stage_of_a_save(tmp_path, owner, name, survived):
    def work():
        calls, real = itertools.count(), getattr(owner, name)

        def mortal(*args):
            if next(calls) == survived:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*args)

        setattr(owner, name, mortal)
        script.fit(X, Y)

    script = learner(Checkpoint(tmp_path, keep=1), **EVERYTHING)
    assert [exit_code(work), exit_code(work)] == [-signal.SIGKILL] * 2
    assert script.checkpoint.epochs()
    assert_same(script.fit(X, Y), learner(**EVERYTHING).fit(X, Y))
    assert not list(tmp_path.glob("*.unfinished"))


@posix
@pytest.mark.filterwarnings("error::UserWarning")
def test_sigkill_at_any_moment(tmp_path):
    script = learner(tmp_path, max_iter=150, **EVERYTHING)
    for delay in np.random.default_rng(0).uniform(0, 0.01, 6):
        seen = Checkpoint(tmp_path).epochs()[-1:]
        child = FORK.Process(target=script.fit, args=(X, Y))
        child.start()
        while child.is_alive() and Checkpoint(tmp_path).epochs()[-1:] <= seen:
            time.sleep(0.001)
        time.sleep(delay)
        child.kill()
        child.join()
        assert script.load_checkpoint().n_iter_ > 0
    assert_same(script.fit(X, Y), learner(max_iter=150, **EVERYTHING).fit(X, Y))


def test_a_second_run_may_read_but_not_write(tmp_path):
    class Second(Listener):
        def on_fit_task_end(self, estimator, context):
            with pytest.raises(CheckpointError, match="another run is writing"):
                learner(tmp_path).fit(X, Y)
            if context.task_id == 2:
                self.epochs = learner(tmp_path).load_checkpoint().history_

    second = Second()
    first = learner(tmp_path, max_iter=3).set_callbacks(second).fit(X, Y)
    assert second.epochs == first.history_[:2]


@posix
def test_the_lock_dies_with_its_process_though_a_child_lives_on(tmp_path):
    (ready, say_ready), (done, say_done) = os.pipe(), os.pipe()

    class Forking(Listener):
        def on_fit_task_begin(self, estimator, context):
            os.close(say_done)
            if os.fork() == 0:
                os.write(say_ready, b".")
            os.read(done, 1)
            os._exit(0)

    first = FORK.Process(target=learner(tmp_path).set_callbacks(Forking()).fit, args=(X, Y))
    first.start()
    os.close(say_ready)
    try:
        assert os.read(ready, 1)
        with pytest.raises(CheckpointError, match="another run is writing"):
            learner(tmp_path).fit(X, Y)
        first.kill()
        first.join()
        assert learner(tmp_path).fit(X, Y).n_iter_ == 6
    finally:
        for descriptor in (ready, done, say_done):
            os.close(descriptor)


@pytest.mark.parametrize("name", checkpointed.RUNS)
def test_format_1_is_loaded_and_resumed(tmp_path, name):
    fit, folder = checkpointed.RUNS[name], tmp_path / name
    shutil.copytree(Path(__file__).parents[1] / "data" / "checkpoints_1" / name, folder)
    early, whole = fit(max_iter=checkpointed.STORED_EPOCHS), fit(max_iter=6)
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
