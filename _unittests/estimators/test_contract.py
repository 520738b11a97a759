"""What `fit`, `partial_fit` and `predict` promise."""

import gc
import pickle
import subprocess
import sys

import numpy as np
import onnx
import onnx.reference
import pandas as pd
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from onnxcustom import MLP, OnnxClassifier, OnnxRegressor
from onnxcustom import training as t
from onnxcustom.runtime import bindings, sessions

from support import by_hand, normal, parse, run
from support.listening import FailsLast
from support.twins import assert_close, network

X = normal(70, 4)
NUMBERS = X @ normal(4, 3)
LABELS = NUMBERS.argmax(1)
QUICK = {"batch_size": 32, "max_iter": 3, "tol": None, "learning_rate": 0.05, "random_state": 0}


def classifier(model=None, **params):
    return OnnxClassifier(network() if model is None else model, **QUICK | params)


def with_oracle(kind, optimizer):
    params = {"optimizer": optimizer, "learning_rate": 0.1, "batch_size": 32, "max_iter": 2}
    model = network(dtype=np.float64)
    oracle = by_hand.ByHand(model, **params)
    return kind(model, shuffle=False, tol=None, **params), oracle


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("optimizer", ["adam", "lbfgs"])
def test_with_no_epochs_it_is_fitted_with_the_weights_as_they_are(optimizer):
    fitted = OnnxRegressor(network(), optimizer=optimizer, max_iter=0).fit(X, NUMBERS)
    assert fitted.history_ == [] and fitted.weights_
    np.testing.assert_allclose(fitted.predict(X), run(network(), {"x": X})["y"], atol=1e-6)


def assert_same(a, b):
    assert_close(a.weights_, b.weights_, atol=0)


def test_fit_starts_afresh_and_leaves_its_arguments_alone():
    model, x, y = network(), X.copy(), LABELS.copy()
    learner = classifier(model).fit(-X, LABELS[::-1]).fit(x, y)
    assert_same(learner, classifier().fit(X, LABELS))
    assert model == network() and (x == X).all() and (y == LABELS).all()


@pytest.mark.parametrize("form", [bytes, str, None])
def test_a_model_is_bytes_or_a_path(form, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(network(), path)
    model = {bytes: path.read_bytes(), str: str(path), None: path}[form]
    learner = classifier(model).fit(X, LABELS)
    path.unlink()
    assert_same(pickle.loads(pickle.dumps(learner)), classifier().fit(X, LABELS))


def test_the_seed_decides():
    first, again, other = (classifier(MLP(), random_state=s).fit(X, LABELS) for s in (1, 1, 2))
    assert_same(first, again)
    assert first.loss_curve_ != other.loss_curve_


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_three_epochs_a_new_process_and_three_more_equal_six(dtype, tmp_path):
    x, schedule = X.astype(dtype), t.Warmup(t.ReduceOnPlateau(0.5, patience=0, threshold=0.5), 4)
    learner = classifier(MLP((7,)), max_iter=6, learning_rate=schedule, average=t.EMA(0.9))
    straight = clone(learner).fit(x, LABELS)
    for _ in range(3):
        learner.partial_fit(x, LABELS)
    path = tmp_path / "learner.pkl"
    path.write_bytes(pickle.dumps((learner, x, LABELS)))
    script = """import pickle, sys, pathlib
path = pathlib.Path(sys.argv[1])
learner, X, y = pickle.loads(path.read_bytes())
for _ in range(3):
    learner.partial_fit(X, y)
assert "torch" not in sys.modules
path.write_bytes(pickle.dumps(learner))"""
    subprocess.run([sys.executable, "-c", script, path], check=True)
    resumed = pickle.loads(path.read_bytes())
    assert_same(resumed, straight)
    assert resumed.loss_curve_ == straight.loss_curve_
    assert resumed.weights_["layer0.weight"].dtype == dtype


def test_warm_start_goes_on():
    learner = classifier(warm_start=True).fit(X, LABELS).fit(X, LABELS)
    assert_same(learner, classifier(max_iter=6).fit(X, LABELS))
    assert learner.n_iter_ == 6
    with pytest.raises(ValueError, match="model or output has changed"):
        learner.set_params(model=MLP()).fit(X, LABELS)


def test_settings_may_change_between_calls():
    learner = classifier(trainable=["*2"]).partial_fit(X, LABELS)
    head = learner.weights_
    assert set(head) == {"w2", "b2"}
    learner.set_params(trainable=None, frozen=["w2", "b2"], optimizer="sgd", loss="hinge")
    weights = learner.partial_fit(X, LABELS).weights_
    assert (weights["w2"] == head["w2"]).all() and len(weights) == 4
    learner.set_params(learning_rate=0).partial_fit(X, LABELS)
    assert_close(learner.weights_, weights, atol=0)
    assert (run(learner.to_onnx(), {"x": X})["y"].argmax(1) == learner.predict(X)).all()


def test_an_average_that_is_switched_on_leaves_the_optimizer_and_the_schedule_alone():
    plain, averaged = (classifier(learning_rate=t.Exponential(0.1, 0.8)) for _ in range(2))
    for average in (None, "ema", "swa", None):
        plain.partial_fit(X, LABELS)
        averaged.set_params(average=average).partial_fit(X, LABELS)
        assert_close(averaged.raw_weights_, plain.weights_)
        if average == "swa":  # of one epoch, with nothing left of the average before
            assert_close(averaged.weights_, plain.weights_)


def test_an_error_after_the_last_epoch_takes_it_out_of_the_history():
    learner = classifier().partial_fit(X, LABELS).set_callbacks(FailsLast())
    with pytest.raises(InterruptedError):
        learner.partial_fit(X, LABELS)
    assert learner.n_iter_ == 1


def test_partial_fit_with_declared_classes():
    names = np.array(["cat", "ant", "bee"])[LABELS]
    cats = names == "cat"
    learner = classifier(MLP(())).partial_fit(X[cats], names[cats], classes=["cat", "bee", "ant"])
    assert learner.classes_.tolist() == ["ant", "bee", "cat"]
    for _ in range(30):
        learner.partial_fit(X, names)
    assert learner.score(X, names) > 0.9
    before = learner.weights_
    with pytest.raises(ValueError, match=r"\['dog'\], which are not among"):
        learner.partial_fit(X[:2], ["cat", "dog"])
    with pytest.raises(ValueError, match="not the same as before"):
        learner.partial_fit(X[:1], ["cat"], classes=["cat", "dog"])
    assert_close(learner.weights_, before, atol=0)
    assert (run(learner.to_onnx(), {"X": X})["label"] == learner.predict(X)).all()


def test_the_moments_are_kept_when_the_other_classes_turn_up():
    x, names = X.astype(float), np.array(["ant", "bee", "cat"])
    learner, oracle = with_oracle(OnnxClassifier, "adam")
    for rows in (LABELS == 2, LABELS < 2):
        learner.partial_fit(x[rows], names[::-1][LABELS[rows]], classes=names[::-1])
        oracle.partial_fit(x[rows], LABELS[rows], None)
    assert_close(learner.weights_, oracle.weights, 1e-7)


def test_sessions_are_reused_and_the_state_is_bound_once(monkeypatch):
    learner = classifier().partial_fit(X, LABELS)
    learner.predict(X)
    monkeypatch.setattr(sessions.ort, "InferenceSession", None)
    bound, bind = set(), bindings.Binding.bind
    monkeypatch.setattr(bindings.Binding, "bind", lambda s, i: (bound.update(i), bind(s, i)))
    for rows in (1, 7, 70):
        learner.partial_fit(X[:rows], LABELS[:rows]).predict_proba(X[:rows])
    assert len(bound) == 2  # X and y


@pytest.mark.parametrize("ending", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("scale", [0.5, 300])
def test_it_trains_on_the_logits(ending, scale):
    plain = classifier(network(scale=scale)).fit(X, LABELS)
    assert_same(classifier(network(ending=ending, scale=scale)).fit(X, LABELS), plain)
    assert np.isfinite(plain.loss_curve_).all()


def test_probabilities_made_in_an_unknown_way():
    body = "z = MatMul(x, w)  e = Exp(z)  s = ReduceSum(e, axes)  r = Reciprocal(s)  y = Mul(e, r)"
    text = "g (float[N,4] x) => (float[N,3] y) {{ {} }}"
    odd = parse(text.format(body), w=normal(4, 3), axes=[1])
    plain = parse(text.format("y = MatMul(x, w)"), w=normal(4, 3))
    assert_close(*(classifier(m).fit(X, LABELS).weights_ for m in (odd, plain)))


def test_a_column_of_targets_is_not_broadcast():
    flat, column = (OnnxRegressor(network(1), **QUICK).fit(X, y) for y in (X[:, 0], X[:, :1]))
    assert_same(flat, column)
    assert flat.predict(X[:1]).shape == (1,) and column.predict(X[:1]).shape == (1, 1)


def test_a_weight_of_two_is_the_row_repeated():
    counts = np.arange(70) % 3
    learner = classifier(batch_size=200, penalty=t.L2(0.1), class_weight="balanced")
    repeated = clone(learner).fit(X.repeat(counts, 0), LABELS.repeat(counts))
    assert_close(learner.fit(X, LABELS, counts).weights_, repeated.weights_)
    assert learner.loss_curve_ == pytest.approx(repeated.loss_curve_, rel=1e-5)


def test_a_batch_without_weight_changes_nothing():
    learner = classifier(optimizer="sgd", shuffle=False)
    expected = clone(learner).fit(X[32:], LABELS[32:])
    assert_close(learner.fit(X, LABELS, np.arange(70) >= 32).weights_, expected.weights_)
    assert_close(learner.partial_fit(X, LABELS, sample_weight=0).weights_, expected.weights_)


@pytest.mark.parametrize("shuffle", [False, True])
def test_any_memory_layout(shuffle, tmp_path):
    np.save(tmp_path / "x.npy", X)
    expected = classifier(shuffle=shuffle).fit(X, LABELS)
    for x in (
        np.asfortranarray(X),
        X.repeat(2, 0).repeat(2, 1)[::2, ::2],
        np.load(tmp_path / "x.npy", mmap_mode="r"),
        X.astype(">f8"),
        X.tolist(),
        sparse.csc_matrix(X),
        pd.DataFrame(X),
        {"x": X},
    ):
        learner = classifier(shuffle=shuffle).fit(x, LABELS)
        assert_same(learner, expected)
        assert (learner.predict_proba(x) == expected.predict_proba(X)).all()


def test_results_are_the_callers_to_keep():
    learner = classifier().partial_fit(X, LABELS)
    kept = [learner.predict_proba(X), *learner.weights_.values()]
    copies = [array.copy() for array in kept]
    learner.weights_["w1"][:] = np.nan
    gc.collect()
    learner.partial_fit(X, LABELS).partial_fit(X, LABELS).predict_proba(X)
    assert all((a == b).all() for a, b in zip(kept, copies))


def test_a_short_last_batch_and_then_any_number_of_rows():
    learner, oracle = with_oracle(OnnxRegressor, "sgd")
    learner.fit(X, NUMBERS)
    oracle.fit(X, NUMBERS, None)
    for rows in (1, 7, 100, 300_000, 7):
        x = normal(rows, 4, dtype=float)
        np.testing.assert_allclose(
            learner.predict(x), by_hand.forward(oracle.weights, x)[1], 0, 1e-7
        )


def test_early_stopping_restores_the_best_weights():
    noise = np.random.default_rng(0).integers(0, 3, 40)
    y = np.where(np.arange(70) < 15, noise[0], LABELS)
    learner = classifier(MLP(), early_stopping=True, max_iter=500, tol=1e-4, n_iter_no_change=3)
    learner.fit(X[:40], y[:40], X_val=X[40:], y_val=y[40:])
    losses = pd.DataFrame(learner.history_)["val_loss"]
    assert learner.n_iter_ == losses.argmin() + 5 < 500
    assert log_loss(y[40:], learner.predict_proba(X[40:])) == pytest.approx(losses.min(), rel=1e-4)


def test_validation_data_alone_changes_nothing():
    watched = classifier().fit(X, LABELS, X_val=X[:9], y_val=LABELS[:9])
    assert_same(watched, classifier().fit(X, LABELS))
    assert all("val_loss" in record for record in watched.history_)


def test_early_stopping_sets_rows_aside_even_with_a_rare_class():
    y = np.where(np.arange(70) == 0, 2, LABELS % 2)
    learner = classifier(early_stopping=True, validation_fraction=0.5).fit(X, y)
    assert "val_loss" in learner.history_[0]
    assert learner.loss_curve_ != classifier().fit(X, y).loss_curve_


def test_stopping_and_the_convergence_warning(recwarn):
    assert classifier(tol=10, max_iter=50, n_iter_no_change=2).fit(X, LABELS).n_iter_ == 4
    assert classifier(learning_rate=0, max_iter=50).fit(X, LABELS).n_iter_ == 50
    assert not recwarn
    with pytest.warns(ConvergenceWarning, match="max_iter=3"):
        classifier(tol=1e-4).fit(X, LABELS)


def test_progress_bar(capsys):
    classifier().fit(X, LABELS)
    assert capsys.readouterr() == ("", "")
    learner = classifier(verbose=1).fit(X, LABELS, X_val=X, y_val=LABELS)
    shown = capsys.readouterr().err
    assert "epoch 3/3 100%" in shown and f"loss={learner.loss_curve_[-1]:.4g}, val_loss" in shown


def test_grid_search_in_a_pipeline():
    pipeline = make_pipeline(StandardScaler(), OnnxClassifier(optimizer="sgd", **QUICK))
    grid = {
        "onnxclassifier__optimizer__momentum": [0, 0.9],
        "onnxclassifier__model__hidden_layer_sizes": [(), (8,)],
    }
    search = GridSearchCV(pipeline, grid, cv=2).fit(X, LABELS)
    assert len(set(search.cv_results_["mean_test_score"])) > 2
    best = search.best_estimator_[-1]
    by_hand = OnnxClassifier(best.model, optimizer=best.optimizer, **QUICK)
    assert_same(best, by_hand.fit(StandardScaler().fit_transform(X), LABELS))


def test_each_fold_of_a_search_starts_from_the_given_weights():
    learner, oracle = with_oracle(OnnxRegressor, "adam")
    learner.set_params(warm_start=True).fit(-X, NUMBERS)
    scoring, rates = "neg_mean_squared_error", [0.1, 0.01]
    search = GridSearchCV(learner, {"learning_rate": rates}, scoring=scoring, cv=2, refit=False)
    results = search.fit(X, NUMBERS).cv_results_
    for fold, (train, test) in enumerate(KFold(2).split(X)):
        for rate, score in zip(rates, results[f"split{fold}_test_score"]):
            oracle.params["learning_rate"] = rate
            oracle.fit(X[train], NUMBERS[train], None)
            errors = by_hand.forward(oracle.weights, X[test])[1] - NUMBERS[test]
            assert -score == pytest.approx(np.mean(errors**2))


def test_floats_and_ids_as_columns_of_a_frame():
    model = parse(
        """g (float[N,2] features, int64[N] id) => (float[N,1] y) {
            e = Gather(table, id)  p = MatMul(features, w)  y = Add(p, e)
        }""",
        table=np.zeros((5, 1), "f"),
        w=np.zeros((2, 1), "f"),
    )
    frame = pd.DataFrame({"a": X[:, 0], "id": np.arange(70) % 5, "b": X[:, 1]})
    y = frame["a"] - 2 * frame["b"] + frame["id"] % 2
    learner = OnnxRegressor(model, **QUICK | {"max_iter": 60})
    assert cross_val_score(learner, frame, y, cv=2).min() > 0.99
    by_position = clone(learner).fit(frame[["a", "b", "id"]].to_numpy(), y)
    assert_same(learner.fit(frame, y), by_position)
    with pytest.raises(ValueError, match="same order"):
        learner.predict(frame[["b", "id", "a"]])
    with pytest.raises(ValueError, match="fractions"):
        learner.predict(frame.assign(id=0.5))
    with pytest.raises(ValueError, match=r"cannot run on this data.*Gather"):
        learner.partial_fit(frame.assign(id=np.arange(70) // 10), y)
    assert_same(
        learner.partial_fit(frame, y),
        by_position.partial_fit(frame[["a", "b", "id"]].to_numpy(), y),
    )


def test_poisson_gives_an_mlp_a_positive_output():
    counts = np.random.default_rng(0).poisson(np.exp(X[:, 0]))
    learner = OnnxRegressor(MLP(()), loss="poisson", **QUICK | {"max_iter": 80}).fit(X, counts)
    assert learner.weights_["layer0.weight"][0] == pytest.approx(1, abs=0.2)
    with pytest.raises(ValueError, match="negative"):
        learner.fit(X, -counts)


@pytest.mark.parametrize("loss", ["hinge", "squared_error", "kl_divergence", "cosine"])
@pytest.mark.parametrize("y", [LABELS, LABELS == 0, NUMBERS > 0], ids=["many", "two", "multilabel"])
def test_a_classifier_learns_with_other_losses(loss, y):
    if loss == "cosine" and y is not LABELS:
        loss = "huber"  # the cosine of one logit is a constant
    assert classifier(MLP(), loss=loss, max_iter=40).fit(X, y).score(X, y) > 0.85


def test_training_step_is_fit_on_any_runtime():
    learner = classifier(shuffle=False, learning_rate=t.Exponential(0.05, 0.9), max_iter=1)
    step = learner.training_step(X, LABELS)
    with pytest.raises(NotFittedError):
        learner.predict(X)
    onnx.checker.check_model(step.model, full_check=True)
    reference, state = onnx.reference.ReferenceEvaluator(step.model), step.state
    for start in (0, 32, 64):
        batch = {"x": X[start : start + 32], "target": LABELS[start : start + 32]}
        results = reference.run([f"{name}_next" for name in state], state | batch)
        state = dict(zip(state, results))
    weights = learner.fit(X, LABELS).weights_
    assert_close(weights, {name: state[name] for name in weights})
    assert_close(learner.training_step(X, LABELS).state, state, atol=1e-4)
