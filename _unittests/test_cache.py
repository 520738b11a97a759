"""What the clones in a search share, and that they come to the same results without it."""

import gc
import multiprocessing
import os
import weakref
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.model_selection import GridSearchCV

from onnxcustom import Head, OnnxClassifier
from onnxcustom.bundle import reuse
from onnxcustom.cache import CACHE, LIMIT
from onnxcustom.compiler import evaluator, program, shared_trunk
from onnxcustom.step import batching

from support import normal, parse, session, texts
from support.damage import linux

X, Y = texts.reviews(12)
X = [f"{' '.join(['ann'] * (i % 3) + ['rome'] * (i // 3))} {text}" for i, text in enumerate(X)]


@pytest.fixture(autouse=True)
def tiny_models_are_shared(monkeypatch):
    monkeypatch.setattr(reuse, "LEAST_MODEL", 1)
    monkeypatch.setattr(shared_trunk, "LEAST_MODEL", 1)
    monkeypatch.setattr(shared_trunk, "_POSITIONS", 1)
    monkeypatch.setattr(shared_trunk, "_PER_THREAD", 1)


@pytest.fixture
def counts(monkeypatch):
    """Count the traces of the model, the sessions of its trunk, and the rows that those run."""
    seen = Counter()
    trace, compile_, call = batching.trace, evaluator.Program, program.Program.__call__

    def traced(*arguments):
        seen["traces"] += 1
        return trace(*arguments)

    def compiled(function, *arguments):
        seen["sessions"] += "X.input_ids" in function.inputs
        return compile_(function, *arguments)

    def called(self, feeds):
        seen["rows"] += len(feeds["X.input_ids"]) if "X.input_ids" in self.inputs else 0
        return call(self, feeds)

    monkeypatch.setattr(batching, "trace", traced)
    monkeypatch.setattr(evaluator, "Program", compiled)
    monkeypatch.setattr(program.Program, "__call__", called)
    return seen


def head(model=None, **settings):
    usual = {"max_iter": 3, "tol": None, "random_state": 0, "n_threads": 1, "learning_rate": 0.1}
    usual |= {"trainable": "head.*", "tokenizer": texts.tokenizer(), "max_length": texts.POSITIONS}
    return OnnxClassifier(Head(model or texts.encoder()), **usual | settings)


def outcome(seed=0, rows=slice(None), **settings):
    fitted = head(random_state=seed, **settings).fit(X[rows], Y[rows])
    losses = [record.get("val_loss", record["loss"]) for record in fitted.history_]
    results = *fitted.weights_.values(), fitted.predict_proba(X), losses
    return np.concatenate([np.ravel(result) for result in results])


def strips(scale=1):
    """A layer on six positions of each row, with a matrix large enough to be external data."""
    text = "m (float[N,6,32] x) => (float[N,6,32] h) { z = MatMul(x, w) h = Tanh(z) }"
    return parse(text, w=scale * normal(32, 32))


def on_strips(model):
    return head(model, tokenizer=None, max_length=None)


def test_a_search_traces_compiles_and_encodes_once(counts):
    grid = {"learning_rate": [0.01, 0.1], "random_state": [0, 1]}
    GridSearchCV(head(), grid, cv=2, error_score="raise").fit(X, Y)
    assert counts == {"traces": 1, "sessions": 1, "rows": len(X)}


def test_validation_finds_the_rows_of_training(counts):
    head(early_stopping=True).fit(X, Y, X_val=X[:4], y_val=Y[:4])
    assert counts == {"traces": 1, "sessions": 1, "rows": len(X)}


def test_short_texts_run_together_and_are_known_as_a_whole(counts, monkeypatch):
    monkeypatch.setattr(shared_trunk, "_POSITIONS", 32)
    for seed in range(2):
        head(random_state=seed).fit(X, Y)
    assert counts["rows"] == 1 + len(X)  # the first is also run alone, for the types
    head().fit(X[:-1], Y[:-1])
    assert counts["rows"] == 2 * len(X)


@pytest.mark.parametrize("positions", [1, 32])
@pytest.mark.parametrize(
    "settings",
    [{}, {"early_stopping": True, "validation_fraction": 0.3}, {"trainable": "head.bias"}],
)
def test_no_bit_depends_on_what_ran_before(settings, positions, monkeypatch):
    monkeypatch.setattr(shared_trunk, "_POSITIONS", positions)
    outcome(1, slice(3, None))
    after_another, again = outcome(**settings), outcome(**settings)
    monkeypatch.setenv(LIMIT, "0")
    assert_array_equal([after_another, again], [outcome(**settings)] * 2)
    assert CACHE.size == 0


def test_it_trains_and_predicts_as_the_whole_model_does(monkeypatch):
    fitted = head().fit(X, Y)
    (exported,) = session(fitted.to_onnx()).run(["probabilities"], texts.by_hand(X))
    assert_allclose(fitted.predict_proba(X), exported, atol=1e-5)
    shared = outcome()
    monkeypatch.setattr(reuse, "LEAST_MODEL", 1 << 30)
    monkeypatch.setattr(shared_trunk, "LEAST_MODEL", 1 << 30)
    assert_allclose(shared, outcome(), atol=1e-5)


@pytest.mark.parametrize("is_external", [False, True])
def test_a_changed_file_or_row_is_not_served_stale(is_external, tmp_path):
    path, x, weights = tmp_path / "model.onnx", normal(12, 6, 32), []
    for scale in (1, 1, 2):
        (tmp_path / "data").unlink(missing_ok=True)
        onnx.save(strips(scale), path, save_as_external_data=is_external, location="data")
        for file in tmp_path.iterdir():
            os.utime(file, (0, 0))
        fitted = on_strips(path).fit(x, Y)
        weights.append(fitted._trainer.run.bundle.arrays["w"])
        x[5, -1] += 1
        pooled = np.tanh(x @ (scale * normal(32, 32))).mean(1)
        z = pooled @ fitted.weights_["head.weight"] + fitted.weights_["head.bias"]
        assert_allclose(fitted.predict_proba(x)[:, 1:], 1 / (1 + np.exp(-z)), atol=1e-5)
    assert weights[0] is weights[1] is not weights[2]


def test_threads_get_the_results_of_a_serial_run(monkeypatch):
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(outcome, range(4)))
    monkeypatch.setenv(LIMIT, "0")
    assert_array_equal(together, [outcome(seed) for seed in range(4)])


@linux
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_the_shared_trunk_on_new_rows():
    x = normal(12, 6, 32)
    fitted = on_strips(strips()).set_params(n_threads=2).fit(x, Y)
    context = multiprocessing.get_context("fork")
    results = context.Queue()
    child = context.Process(target=lambda: results.put(fitted.fit(-x, Y).predict_proba(x)))
    child.start()
    try:
        assert_array_equal(results.get(timeout=60), fitted.fit(-x, Y).predict_proba(x))
    finally:
        child.kill()
        child.join()


def test_what_was_used_longest_ago_gives_way(monkeypatch):
    monkeypatch.setenv(LIMIT, "1")
    third = np.zeros(300_000, np.uint8)
    for key in "abc":
        CACHE.put(key, key, 0, [third])
    assert third.nbytes < CACHE.size < 2 * third.nbytes
    for key in "xy":
        CACHE.put(key, key, third.nbytes)
    assert CACHE.get("a") == "a"
    CACHE.put("z", "z", third.nbytes)
    CACHE.put("too large", 0, 1 << 20)
    assert [key for key in [*"abcxyz", "too large"] if CACHE.get(key) is not None] == [*"ayz"]
    assert CACHE.size <= 1 << 20


@pytest.mark.parametrize(("megabytes", "is_kept"), [("1", False), ("8", True)])
def test_a_model_outlives_its_estimators_only_within_the_bound(megabytes, is_kept, monkeypatch):
    monkeypatch.setenv(LIMIT, megabytes)
    text = "m (float[N,6,600] x) => (float[N,6,600] h) { z = MatMul(x, w) h = Tanh(z) }"
    fitted = on_strips(parse(text, w=normal(600, 600) / 30)).fit(x := normal(12, 6, 600), Y)
    fitted.predict(x)
    weight = weakref.ref(fitted._trainer.run.bundle.arrays["w"])
    del fitted
    gc.collect()
    assert (weight() is not None) == is_kept


def test_a_bound_that_is_no_number_is_refused(monkeypatch):
    monkeypatch.setenv(LIMIT, "1GB")
    with pytest.raises(ValueError, match=f"{LIMIT} must be a whole number of megabytes"):
        head().fit(X, Y)
