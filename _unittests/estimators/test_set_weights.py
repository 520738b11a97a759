"""``set_weights`` gives what a model that was saved with those weights would."""

import pickle

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError

import onnxcustom as oc
from onnxcustom import training as t

from support import normal, parse, run, watching
from support.fitting import classifier, labels, stored
from support.twins import assert_close, network

X, Y, OTHER = normal(12, 4), labels(12), network(scale=0.2)
NEW = stored(OTHER)


@pytest.mark.parametrize("params", [{}, {"penalty": t.Proximal(2.0)}, {"average": t.EMA(0.5)}])
def test_it_predicts_exports_and_trains_on_without_compiling(params):
    learner = classifier(network(), **params).partial_fit(X, Y)
    learner.predict(X)
    given = {name: array.astype(float) for name, array in NEW.items()}
    with watching.sessions() as made:
        assert learner.set_weights(given) is learner
        given["w1"][:] = np.nan
        probabilities, export = learner.predict_proba(X), learner.to_onnx()
        copy = pickle.loads(pickle.dumps(learner))
        learner.partial_fit(X, Y)
    assert not made
    expected = classifier(OTHER, max_iter=0, **params).fit(X, Y)
    np.testing.assert_allclose(probabilities, expected.predict_proba(X), atol=1e-6)
    assert_close(stored(export), NEW, atol=0)
    for found in (learner, copy.partial_fit(X, Y)):
        assert_close(found.raw_weights_, classifier(OTHER, **params).partial_fit(X, Y).raw_weights_)


def test_the_other_weights_and_the_optimizer_are_left_alone():
    plain, learner = (classifier(network(), optimizer="adam").partial_fit(X, Y) for _ in range(2))
    learner.set_weights({"b2": plain.weights_["b2"].tolist()})
    assert_close(*(m.partial_fit(X, Y).weights_ for m in (plain, learner)), atol=0)


def test_a_weight_that_has_since_been_frozen():
    learner = classifier(network()).partial_fit(X, Y).set_params(frozen="w1").partial_fit(X, Y)
    found = learner.set_weights(NEW).partial_fit(X, Y).weights_
    assert_close(found, NEW | classifier(OTHER, frozen="w1").partial_fit(X, Y).weights_)


@pytest.fixture(scope="module")
def fitted():
    return classifier(network(), frozen="b1").fit(X, Y)


@pytest.mark.parametrize(
    ("name", "array", "message"),
    [
        ("w3", NEW["w2"], "no weight 'w3'.*nearest.*'w2'"),
        ("b1", NEW["b1"], "not trained"),
        ("w2", NEW["w2"].T, r"shape \(5, 3\), not \(3, 5\)"),
        ("b2", 0.0, "shape"),
        ("b2", [0, np.nan, 0], "NaN"),
        ("b2", [0, 1e39, 0], "too large for float32"),
        ("b2", ["0", "1", "2"], "real numbers"),
        ("b2", np.ones(3, complex), "real numbers"),
    ],
)
def test_a_mistake_changes_nothing(fitted, name, array, message):
    before = fitted.weights_
    with pytest.raises(ValueError, match=message):
        fitted.set_weights({"w1": NEW["w1"], name: array})
    assert_close(fitted.weights_, before, atol=0)


def test_it_needs_a_fit_and_a_dict(fitted):
    with pytest.raises(NotFittedError):
        classifier(network()).set_weights(NEW)
    with pytest.raises(ValueError, match="dict of arrays"):
        fitted.set_weights(list(NEW.values()))


def test_weights_have_to_fit_the_type_that_they_are_stored_in():
    text = "g (float16[N,4] x) => (float16[N,3] y) { y = MatMul(x, w) }"
    learner = classifier(parse(text, w=normal(4, 3).astype("f2")), max_iter=0).fit(X, Y)
    with pytest.raises(ValueError, match="too large for float16"):
        learner.set_weights({"w": np.full((4, 3), 1e5)})


@pytest.mark.parametrize(
    ("learner", "y"),
    [
        (oc.OnnxLearner(network(), max_iter=0), normal(12, 3)),
        (oc.OnnxEmbedder(network(), max_iter=0, normalize=False), None),
        (oc.DistilledRegressor(oc.OnnxRegressor(network(), max_iter=0), network()), None),
    ],
)
def test_every_kind_of_estimator(learner, y):
    learner.fit(X, y).set_weights(NEW)
    found = learner.transform(X) if hasattr(learner, "transform") else learner.predict(X)
    np.testing.assert_allclose(found, run(OTHER, {"x": X})["y"], atol=1e-6)
