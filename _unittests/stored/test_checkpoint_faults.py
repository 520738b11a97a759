"""Checkpoints through damaged files, full disks, kills and rival runs."""

import errno
import itertools
import multiprocessing
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from onnxcustom.exceptions import CheckpointError
from onnxcustom.stored import archive
from onnxcustom.training import Checkpoint

from support.listening import Listener
from support.resumable import EVERYTHING, X, Y, assert_same, contents, learner

FORK = multiprocessing.get_context("spawn" if sys.platform == "win32" else "fork")
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs fork and signals")


def damage(path):
    path.write_bytes(path.read_bytes()[:-100])


def test_a_damaged_checkpoint_gives_way_to_the_one_before(tmp_path):
    learner(tmp_path, max_iter=3).fit(X, Y)
    damage(tmp_path / "epoch-000003.checkpoint")
    with pytest.raises(CheckpointError, match="damaged"):
        learner(tmp_path).load_checkpoint(epoch=3)
    with pytest.warns(UserWarning, match="damaged.* Falling back to epoch 2"):
        resumed = learner(Checkpoint(tmp_path, every=10)).fit(X, Y)
    assert_same(resumed, learner().fit(X, Y))
    assert Checkpoint(tmp_path).epochs() == [2, 6]


def edit(path, change):
    """The file keeps a right checksum."""
    change(document := archive.read(path))
    archive.write(path, document)


@pytest.mark.parametrize("changes", [{"history": []}, {"state": None}, {"weights": ()}])
def test_a_checkpoint_of_another_form_gives_way_too(tmp_path, changes):
    learner(tmp_path, max_iter=3).fit(X, Y)
    edit(tmp_path / "epoch-000003.checkpoint", lambda saved: saved.update(changes))
    with pytest.warns(UserWarning, match="damaged.* Falling back to epoch 2"):
        assert_same(learner(tmp_path).fit(X, Y), learner().fit(X, Y))


def test_a_moment_of_another_shape_is_not_broadcast(tmp_path):
    learner(tmp_path, max_iter=1).fit(X, Y)
    moment = {("layer0.weight", "sum"): np.zeros((1, 5), "f")}
    edit(tmp_path / "epoch-000001.checkpoint", lambda saved: saved["state"].update(moment))
    with pytest.raises(CheckpointError, match=r"'layer0\.weight\.sum' does not fit"):
        learner(tmp_path).fit(X, Y)


def test_a_model_file_sets_no_parameter(tmp_path):
    learner(tmp_path, max_iter=1).fit(X, Y)
    edit(tmp_path / "model.checkpoint", lambda saved: saved["fitted"]["attributes"].update(tol=1))
    with pytest.raises(CheckpointError, match="cannot be loaded"):
        learner(tmp_path).load_checkpoint()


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
