"""``predict``, ``transform`` and ``score`` on batches give what they give on all the rows."""

import numpy as np
import pytest
from sklearn.metrics import accuracy_score, mean_absolute_error, r2_score

from onnxcustom import MLP, OnnxClassifier, OnnxLearner, OnnxRegressor
from onnxcustom.exceptions import ProviderError

from support import normal, parse
from support.twins import network

X, Y, LABELS = normal(11, 4), normal(11, 3), np.arange(11) % 3
WEIGHTS = np.r_[0, 0, 0, 0, 1 + np.arange(7)]
QUICK = {"max_iter": 2, "tol": None, "random_state": 0}


def cut(*arrays):
    return [tuple(array[i : i + 4] for array in arrays) for i in range(0, 11, 4)]


@pytest.mark.parametrize(
    "form",
    [
        lambda y: cut(X, y),
        lambda y: cut(X),
        lambda y: [list(batch) for batch in cut(X, y, WEIGHTS)],
        lambda y: (x for (x,) in cut(X)),
        lambda y: iter([({"x": x}, None) for (x,) in cut(X)]),
    ],
    ids=["pairs", "single", "lists", "arrays", "dicts"],
)
def test_predictions(form):
    classifier = OnnxClassifier(network(), **QUICK).fit(X, LABELS)
    regressor = OnnxRegressor(network(), **QUICK).fit(X, Y)
    learner = OnnxLearner(network(), **QUICK).fit(X, Y)
    for call in (
        classifier.predict,
        classifier.predict_proba,
        regressor.predict,
        learner.transform,
    ):
        np.testing.assert_allclose(call(form(Y)), call(X), atol=1e-6)
    np.testing.assert_allclose(learner.predict(form(Y))["y"], learner.predict(X)["y"], atol=1e-6)


@pytest.mark.parametrize("weights", [(), (WEIGHTS,)])
def test_scores(weights):
    given = {"sample_weight": weights[0] if weights else None}
    for kind, y, metric, params in (
        (OnnxClassifier, LABELS, accuracy_score, {}),
        (OnnxRegressor, Y, r2_score, {}),
        (OnnxLearner, Y, mean_absolute_error, {"loss": "absolute_error"}),
    ):
        fitted = kind(network(), **QUICK, **params).fit(X, y)
        expected = (
            -metric(y, fitted.transform(X), **given)
            if params
            else metric(y, fitted.predict(X), **given)
        )
        assert fitted.score(iter(cut(X, y, *weights))) == pytest.approx(expected, 1e-5)


def test_nested_lists_that_are_rows_stay_rows():
    model = parse("g (float[N,2,4] x) => (float[N,2,3] y) { y = MatMul(x, w) }", w=normal(4, 3))
    x = normal(5, 2, 4)
    fitted = OnnxRegressor(model, **QUICK).fit(x, normal(5, 2, 3))
    for rows in (
        [tuple(row) for row in x],
        [list(row) for row in x],
        [tuple(r) for r in x.tolist()],
    ):
        np.testing.assert_array_equal(fitted.predict(rows), fitted.predict(x))


def test_tokens_of_batches_that_differ_in_length():
    text = "g (int64[N,T] ids) => (float[N,T,3] z) { z = Gather(table, ids) }"
    batches = [
        (np.array([[0, 1, 2]]), np.array([[0, 1, -100]])),
        (np.array([[2]]), np.array([[0]])),
    ]
    fitted = OnnxClassifier(parse(text, table=np.eye(3, dtype="f")), **QUICK).fit(batches)
    assert fitted.score(batches) == pytest.approx(2 / 3)
    with pytest.raises(ValueError, match=r"different shapes.*for each batch"):
        fitted.predict(batches)


def test_score_follows_the_present_parameters():
    learner = OnnxLearner(network(), **QUICK).fit(X, Y).set_params(loss="absolute_error")
    assert learner.score(X, Y) == pytest.approx(-mean_absolute_error(Y, learner.transform(X)))
    with pytest.raises(ProviderError):
        learner.set_params(device="cuda:9").score(X, Y)


def test_a_set_of_patterns_that_is_changed_in_place():
    learner = OnnxRegressor(MLP((3, 3)), frozen={"layer0*"}, random_state=0).partial_fit(X, Y)
    before = learner.weights_["layer1.weight"]
    learner.frozen.add("layer1*")
    np.testing.assert_array_equal(learner.partial_fit(X, Y).weights_["layer1.weight"], before)


def test_nested_lists_stay_rows_after_loading_a_checkpoint(tmp_path):
    model = parse("g (float[N,2,4] x) => (float[N,2,3] y) { y = MatMul(x, w) }", w=normal(4, 3))
    x = normal(5, 2, 4)
    fitted = OnnxRegressor(model, checkpoint=tmp_path, **QUICK).fit(x, normal(5, 2, 3))
    loaded = OnnxRegressor().load_checkpoint(tmp_path)
    np.testing.assert_array_equal(loaded.predict([list(row) for row in x]), fitted.predict(x))


def test_an_input_of_the_loss_may_be_absent_after_loading_a_checkpoint(tmp_path):
    text = """g (float[N,4] x, float[N,3] wanted) => (float[N,3] y, float cost) {
        y = MatMul(x, w)  miss = Sub(y, wanted)  cost = ReduceSumSquare<keepdims=0>(miss)
    }"""
    model = parse(text, w=normal(4, 3))
    fitted = OnnxLearner(model, loss={"cost": None}, checkpoint=tmp_path, **QUICK)
    fitted.fit({"x": X, "wanted": Y})
    loaded = OnnxLearner(model, loss={"cost": None}).load_checkpoint(tmp_path)
    np.testing.assert_array_equal(loaded.transform(X), fitted.transform(X))
