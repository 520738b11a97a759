"""DataParallel on two ranks. One job runs all the cases, since starting it is most of the cost."""

import pickle

import numpy as np
import pytest
from onnx import numpy_helper
from sklearn.base import clone

from onnxcustom import OnnxClassifier
from onnxcustom.exceptions import CheckpointError, ConvergenceError
from onnxcustom.training import Checkpoint

from support import parallel_jobs as jobs
from support.parallel_jobs import BATCH, HELD_OUT, NAMES, OWNER, X
from support.ranks import launch

ERRORS = {
    "bad_data": (ValueError, "infinity"),
    "bad_batch": (ValueError, "cannot run on this data"),
    "bad_callback": (KeyError, "mine"),
    "unpicklable_error": (RuntimeError, "Local: mine"),
    "one_leaves": (RuntimeError, "out of step"),
    "divergence": (ConvergenceError, "diverged"),
    "other_settings": (ValueError, "ranks 0 and 1 differ in learning_rate"),
    "other_arguments": (ValueError, "ranks 0 and 1 differ in sample_weight"),
    "other_columns": (ValueError, "every process the same columns"),
    "lbfgs": (ValueError, "DataParallel cannot be combined with optimizer='lbfgs'"),
    "not_a_learner": (ValueError, "not MLP"),
    "no_batches": (ValueError, "X gave no batches"),
    "other_shard": (CheckpointError, "differs in X"),
}
FITS = [
    *("same_as_one", "given_validation", "own_validation", "mixed_precision", "statistics"),
    *("dropout", "warm_start", "watched", "ctrl_c", "uninterrupted", "resumed", "stream"),
    *("detection", "transcription"),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mpi")


@pytest.fixture(scope="module")
def killed(folder):
    job, _ = launch(jobs.__file__, ["killed"], folder)
    return job.returncode, Checkpoint(folder / "rank0").epochs()


@pytest.fixture(scope="module")
def outcomes(folder, killed):
    job, outcomes = launch(jobs.__file__, [*ERRORS, *FITS, "small_messages"], folder)
    assert job.returncode == 0, job.stderr
    return outcomes


@pytest.fixture
def results(outcomes):
    def of(name):
        for outcome in outcomes[name]:
            if isinstance(outcome, Exception):
                raise outcome
        return outcomes[name]

    return of


def alone(learner, X=X, y=NAMES, weights=None, **held_out):
    """One process on the joined batches."""
    both = np.flatnonzero(OWNER >= 0)
    learner = clone(learner).set_params(batch_size=2 * BATCH)
    return learner.fit(X[both], y[both], None if weights is None else weights[both], **held_out)


def assert_same(first, second, tolerance=0):
    assert first.weights_.keys() == second.weights_.keys()
    for name, weight in first.weights_.items():
        np.testing.assert_allclose(weight, second.weights_[name], rtol=0, atol=tolerance)
    np.testing.assert_allclose(first.loss_curve_, second.loss_curve_, rtol=tolerance)


@pytest.mark.parametrize("case", jobs.SAME_AS_ONE)
def test_equals_one_process_on_the_joined_batches(results, case):
    first, second = (learners[case] for learners in results("same_as_one"))
    expected = alone(*jobs.SAME_AS_ONE[case])
    assert_same(first, second)
    assert_same(first, expected, 2e-5)
    assert type(first) is type(expected)
    np.testing.assert_equal(getattr(first, "classes_", None), getattr(expected, "classes_", None))


def test_a_detector_equals_one_process(results):
    learner, pictures, boxes = jobs.detector(4)
    assert_same(results("detection")[1], learner.fit(pictures, boxes), 2e-5)


def test_a_line_reader_equals_one_process(results):
    learner, lines, texts = jobs.transcriber(4)
    assert_same(results("transcription")[1], learner.fit(lines, texts), 2e-5)


def test_batches_of_unequal_number_equal_one_process_on_them_joined(results):
    first, second = results("stream")
    expected = alone(jobs.classifier(accumulate=2), X_val=X[HELD_OUT], y_val=NAMES[HELD_OUT])
    assert len(jobs.batches_of(0)) < len(jobs.batches_of(1))
    assert_same(first, second)
    assert_same(first, expected, 2e-5)
    assert first.history_[-1]["val_loss"] == pytest.approx(expected.history_[-1]["val_loss"], 2e-5)


def test_each_rank_lacks_a_class_and_the_shards_are_unequal():
    assert [len(set(NAMES[rank == OWNER])) for rank in (0, 1)] == [2, 2]
    assert (OWNER == 0).sum() < (OWNER == 1).sum()


def test_early_stopping_follows_the_loss_on_all_validation_rows(results):
    first, second = results("given_validation")
    expected = alone(jobs.classifier(**jobs.STOPPING), X_val=X[HELD_OUT], y_val=NAMES[HELD_OUT])
    assert expected.n_iter_ < expected.max_iter
    assert_same(first, second)
    assert_same(first, expected, 2e-5)
    for found, record in zip(first.history_, expected.history_):
        assert found["val_loss"] == pytest.approx(record["val_loss"], rel=2e-5)


def test_ranks_agree_with_no_seed_and_their_own_validation_rows(results):
    first, second = results("own_validation")
    assert_same(first, second)
    assert first.n_iter_ < first.max_iter


def test_mixed_precision(results):
    first, second = results("mixed_precision")
    assert_same(first, second)
    assert_same(first, alone(jobs.classifier(precision="mixed")), 5e-3)


def test_running_statistics_are_averaged_by_rows(results):
    mean, variance = np.zeros(6), np.ones(6)
    for start in range(0, (OWNER == 1).sum(), BATCH):
        batches = [b for rank in (0, 1) if len(b := X[rank == OWNER][start : start + BATCH])]
        rows = [len(batch) for batch in batches]
        mean = (mean + np.concatenate(batches).mean(0)) / 2
        variance = (variance + np.average([b.var(0) for b in batches], 0, rows)) / 2
    for learner in results("statistics"):
        stored = {t.name: numpy_helper.to_array(t) for t in learner.to_onnx().graph.initializer}
        np.testing.assert_allclose(
            [stored["mean"], stored["variance"]], [mean, variance], atol=1e-6
        )


def test_ranks_draw_different_dropout_masks(results):
    first, second = results("dropout")
    assert (first == second).all()
    assert len(np.unique(first)) == 3  # an input is kept by no rank, by one, or by both


def test_warm_start(results):
    assert_same(results("warm_start")[1], results("same_as_one")[1]["adam"])


def test_rank_0_alone_watches_and_stops_all(results):
    (first, steps, shown, copy), (second, *other) = results("watched")
    assert_same(first, second)
    assert (steps, first.n_iter_) == (7, 2) and "epoch 2/3" in shown
    assert other == [0, "", None]
    assert type(pickle.loads(copy)) is OnnxClassifier


def test_ctrl_c_on_one_rank_keeps_the_weights_on_all(results):
    first, second = results("ctrl_c")
    assert_same(first, second)
    np.testing.assert_equal(first.weights_, results("watched")[0][0].weights_)


@pytest.mark.parametrize("case", ERRORS)
def test_an_error_ends_every_rank(outcomes, case):
    kind, message = ERRORS[case]
    for error in outcomes[case]:
        assert type(error) is kind and message in str(error), repr(error)


@pytest.mark.parametrize("case", ["bad_data", "bad_batch"])
def test_an_error_says_where_it_comes_from(outcomes, case):
    assert outcomes[case][0].__notes__[-1].startswith("Raised on rank 1:\nTraceback")


def test_resumes_after_a_killed_rank(results, killed, folder):
    status, epochs = killed
    assert status != 0 and epochs == [1, 2]
    (first, heard), (second, _) = results("resumed")
    assert heard == [3, 4] and not (folder / "rank1").exists()
    for learner in (first, second, OnnxClassifier().load_checkpoint(folder / "rank0")):
        assert_same(learner, results("uninterrupted")[0])


def test_what_is_too_large_for_one_message_goes_in_several(results):
    for state, total in results("small_messages"):
        assert state.tolist() == list(range(250)) == (total / 2).tolist()
