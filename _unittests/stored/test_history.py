"""A long run's history is written in linear size, and its loss costs no weights."""

import math
from pathlib import Path

import pytest

from onnxcustom.stored import archive, history
from onnxcustom.training import Checkpoint

from support.resumable import X, Y, assert_same, learner

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


@pytest.mark.parametrize("keep", [2, None])
def test_ten_times_the_epochs_write_and_list_ten_times_as_much(tmp_path, monkeypatch, keep):
    sizes, listed = [], []

    def write(path, document, real=archive.write):
        real(path, document)
        sizes.append(path.stat().st_size)

    def epochs(checkpoint, real=Checkpoint.epochs):
        listed.extend(found := real(checkpoint))
        return found

    def written(count):
        sizes.clear()
        learner(Checkpoint(tmp_path / str(count), keep=keep), max_iter=count).fit(X, Y)
        return sum(sizes)

    monkeypatch.setattr(archive, "write", write)
    monkeypatch.setattr(Checkpoint, "epochs", epochs)
    assert written(500) < 11 * written(50)
    assert len(listed) < 550


@pytest.mark.parametrize("every", [1, 7, 200])
def test_a_run_resumes_across_blocks(tmp_path, every):
    checkpoint = Checkpoint(tmp_path, every=every)
    for epochs in (49, 50, 51, 160):
        resumed = learner(checkpoint, max_iter=epochs).fit(X, Y)
    assert_same(resumed, learner(max_iter=160).fit(X, Y))
    assert learner(checkpoint).load_checkpoint().history_ == resumed.history_
    assert len(checkpoint.epochs()) == 2


def test_a_file_with_the_whole_history_resumes(tmp_path, monkeypatch):
    """As version 1 wrote them."""
    with monkeypatch.context() as patch:
        patch.setattr(history.History, "seal", lambda self, records: records)
        learner(Checkpoint(tmp_path, every=60), max_iter=60).fit(X, Y)
    resumed = learner(tmp_path, max_iter=62).fit(X, Y).load_checkpoint()
    assert_same(resumed, learner(max_iter=62).fit(X, Y))


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: path.write_bytes(b"")])
def test_lost_records_cost_no_weights(tmp_path, harm):
    checkpoint = Checkpoint(tmp_path, every=50)
    learner(checkpoint, max_iter=110).fit(X, Y)
    harm(tmp_path / "history-000050.checkpoint")
    with pytest.warns(UserWarning, match="history-000050.*NaN"):
        learner(checkpoint, max_iter=112).fit(X, Y)
    found = learner(checkpoint).load_checkpoint().loss_curve_
    assert all(map(math.isnan, found[:50]))
    assert found[50:] == learner(max_iter=112).fit(X, Y).loss_curve_[50:]
