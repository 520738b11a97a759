"""MLP's scaling and dropout."""

import pickle

import numpy as np
import onnxruntime
import pytest
import torch
from scipy import sparse
from sklearn.compose import TransformedTargetRegressor
from sklearn.linear_model import PoissonRegressor
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from onnxcustom import (
    MLP,
    DistilledRegressor,
    OnnxClassifier,
    OnnxEmbedder,
    OnnxLearner,
    OnnxRegressor,
    describe,
)
from onnxcustom.training import L2, BaseLearningLoss, Huber

from support.fitting import classifier, close, regressor, same_weights, stored

RNG = np.random.default_rng(0)
Z = RNG.normal(size=(120, 4))
X = Z * [900, 0.01, 30, 0] + [2000, 0.5, 1970, 7]
Y = 3e5 + 6e4 * (Z[:, 0] + np.abs(Z[:, 1]) - Z[:, 2] / 2)
SCALED = MLP((8,), standardize=True)


def statistics(learner):
    return {k.partition(".")[2]: a for k, a in stored(learner.to_onnx()).items() if "stand" in k}


@pytest.mark.parametrize("loss", ["squared_error", "huber", "quantile"])
def test_standardize_takes_the_steps_of_the_scaled_pipeline(loss):
    y = np.c_[Y, Z[:, 1] / 1000]
    settings = {"loss": loss, "penalty": L2(0.01), "learning_rate": 0.05}
    inner = make_pipeline(StandardScaler(), regressor(MLP((8,)), **settings))
    pipeline = TransformedTargetRegressor(inner, transformer=StandardScaler()).fit(X, y)
    learner = regressor(SCALED, **settings).fit(X, y)
    same_weights(learner.weights_, pipeline.regressor_[-1].weights_, 1e-9)
    close(learner.loss_curve_, pipeline.regressor_[-1].loss_curve_, 1e-9)
    session = onnxruntime.InferenceSession(learner.to_onnx().SerializeToString())
    close(session.run(None, {"X": X})[0], pipeline.predict(X), 1e-9)


def test_raw_float32_prices_with_the_default_settings():
    raw = X.astype(np.float32)
    learner = OnnxRegressor(MLP(standardize=True), tol=None, random_state=0).fit(raw, Y)
    assert learner.score(raw, Y) > 0.95
    assert learner.predict(raw).dtype == np.float32


def test_a_classifier_scales_only_x():
    y = Z[:, 1] > 0
    learner = classifier(SCALED).fit(X, y)
    pipeline = make_pipeline(StandardScaler(), classifier(MLP((8,)))).fit(X, y)
    close(learner.predict_proba(X), pipeline.predict_proba(X), 1e-9)
    assert statistics(learner).keys() == {"X_mean", "X_std"}


@pytest.mark.parametrize("form", ["weights", "sparse", "batches", "teachers", "learner"])
def test_statistics_are_of_all_the_rows(form):
    w = np.r_[np.zeros(40), RNG.random(80)]
    learner = regressor(SCALED, max_iter=0, batch_size="auto")
    if form == "batches":
        learner.fit([(X[i : i + 30], Y[i : i + 30], w[i : i + 30]) for i in range(0, 120, 30)])
    elif form == "teachers":
        teacher = regressor(SCALED, max_iter=0).fit(X, Y)
        learner, y = DistilledRegressor(learner, teacher).fit(X, None, w), teacher.predict(X)
    elif form == "learner":
        learner = OnnxLearner(SCALED, max_iter=0).fit(X, {"prediction": Y}, w)
    else:
        learner.fit(sparse.csr_array(X) if form == "sparse" else X, Y, w)
    both = StandardScaler().fit(np.c_[X, y if form == "teachers" else Y], sample_weight=w)
    found = statistics(learner)
    close(np.r_[found["X_mean"], found["y_mean"]], both.mean_, 1e-9)
    close(np.r_[found["X_std"], found["y_std"]], both.scale_, 1e-9)


def test_an_embedder_scales_its_items():
    embedder = OnnxEmbedder(SCALED, max_iter=0).fit(np.stack([X, X + 1], axis=1))
    close(statistics(embedder)["X_mean"], X.mean(axis=0))


def test_statistics_stay_through_later_calls_and_in_the_export():
    learner = regressor(SCALED, learning_rate=0.01).partial_fit(X[:60], Y[:60])
    first, export = statistics(learner), learner.to_onnx()
    learner = pickle.loads(pickle.dumps(learner)).partial_fit(X[60:], Y[60:])
    same_weights(statistics(learner), first, 0)
    assert set(describe(export).fixed) == {f"standardize.{name}" for name in first}
    again = regressor(export, learning_rate=0.01).partial_fit(X[60:], Y[60:])
    same_weights(again.weights_, learner.weights_, 1e-9)


def test_counts_are_scaled_but_not_centred():
    y = np.round(5e4 * np.exp(Z[:, 0] / 2))
    linear = OnnxRegressor(MLP((), standardize=True), loss="poisson", optimizer="lbfgs", tol=1e-9)
    expected = PoissonRegressor(alpha=0, solver="newton-cholesky").fit(Z, y).predict(Z)
    close(linear.fit(X, y).predict(X), expected, 1e-3)


def test_a_loss_of_the_users_sees_y_as_it_was_given():
    class Capped(BaseLearningLoss):
        def loss(self, prediction, target):
            return abs(prediction - target) / (target + 1e5)

    learner = regressor(SCALED, loss=Capped(), learning_rate=0, max_iter=1).fit(X, Y)
    close(learner.loss_curve_[0], np.mean(np.abs(learner.predict(X) - Y) / (Y + 1e5)))


def test_a_step_brings_its_own_statistics():
    learner = regressor(SCALED).fit(X, Y)
    loaded = regressor(SCALED).load_state(learner.training_step(X, Y), X[:9], Y[:9])
    np.testing.assert_allclose(loaded.predict(X), learner.predict(X))


def test_dense_rows_are_standardized_by_default_and_sparse_ones_are_not():
    def fixed(rows, **params):
        return set(describe(OnnxRegressor(max_iter=0, **params).fit(rows, Y).to_onnx()).fixed)

    assert len(fixed(X)) == 4 and not fixed(sparse.csr_array(X))
    assert fixed(X, loss=Huber(5.0)) == {"standardize.X_mean", "standardize.X_std"}


def test_dropout_has_the_expected_loss_of_torch_and_is_off_in_predictions():
    rows, y = np.tile(Z[:20], (500, 1)), np.zeros(10_000)
    model = MLP((6, 5), dropout=0.4, standardize=False)
    learner = regressor(model, learning_rate=0, max_iter=1, batch_size=2000).fit(rows, y)
    weights = {name: torch.from_numpy(array) for name, array in learner.weights_.items()}

    def forward(training):
        z = torch.from_numpy(rows)
        for i in range(3):
            z = torch.dropout(z.relu(), 0.4, training) if i else z
            z = z @ weights[f"layer{i}.weight"] + weights[f"layer{i}.bias"]
        return z.numpy()

    torch.manual_seed(0)
    noisy, plain = np.mean(forward(True) ** 2), np.mean(forward(False) ** 2)
    assert abs(learner.loss_curve_[0] - noisy) < 0.2 * (noisy - plain)
    session = onnxruntime.InferenceSession(learner.to_onnx().SerializeToString())
    close(session.run(None, {"X": rows})[0], forward(False), 1e-9)
    close(learner.predict(rows), forward(False).ravel(), 1e-9)


def test_both_can_be_searched():
    learner = OnnxClassifier(learning_rate=0.02, max_iter=15, tol=None, random_state=0)
    grid = {"model__standardize": [False, True], "model__dropout": [0.1]}
    search = GridSearchCV(learner, grid, cv=2, refit=False).fit(X, Z[:, 1] > 0)
    assert search.best_params_["model__standardize"]
    assert search.best_score_ > 0.85


@pytest.mark.parametrize(
    ("model", "data", "message"),
    [
        (MLP(dropout=1), (X, Y), r"dropout must be a number in \[0, 1\)"),
        (MLP(standardize="y"), (X, Y), "standardize must be True, False or"),
        (SCALED, (X[:1], Y[:1]), "from 1 sample"),
        (SCALED, (X, Y[:9]), "inconsistent numbers of samples"),
        (SCALED, (X, Y, np.zeros(120)), "every sample weight is zero"),
        (SCALED, (X * [1, np.nan, 1, 1], Y), "X contains NaN"),
        (SCALED, (X, Y * np.inf), "y contains infinity"),
    ],
)
def test_refusals(model, data, message):
    with pytest.raises(ValueError, match=message):
        regressor(model).fit(*data)
