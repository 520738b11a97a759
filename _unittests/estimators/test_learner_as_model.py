"""A fitted learner stands for its export, wherever a model is taken."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import GridSearchCV

import onnxcustom as oc
from onnxcustom.exceptions import CheckpointError

from support import normal, texts
from support.fitting import PLAIN, classifier, close, labels, regressor, same_weights
from support.twins import network

X, Y = normal(12, 4), labels(12)


@pytest.fixture(scope="module")
def old():
    return classifier(network()).fit(X, Y)


@pytest.mark.parametrize(
    "recipe", [lambda m: m, FrozenEstimator, oc.LoRA, lambda m: oc.Head(m, replace=True)]
)
def test_it_trains_as_its_export_does_through_clones_and_pickles(old, recipe):
    before, export = old.weights_, old.to_onnx()
    learner = clone(classifier(recipe(old), max_iter=1)).fit(X, Y)
    learner = pickle.loads(pickle.dumps(learner)).partial_fit(X, Y)
    expected = classifier(export if recipe is FrozenEstimator else recipe(export)).fit(X, Y)
    same_weights(learner.weights_, expected.weights_, 0)
    same_weights(old.weights_, before, 0)


def test_functions_take_it(old):
    export = old.to_onnx()
    assert oc.describe(old) == oc.describe(export)
    assert oc.gradient(old) == oc.gradient(export)
    oc.ForwardBackward(old)


def test_a_search_leaves_students_and_teachers_fitted(old):
    teacher = oc.OnnxLearner(old, **PLAIN | {"max_iter": 0}).fit(X, Y)
    distilled = oc.DistilledClassifier(classifier(old), [old, teacher])
    found = GridSearchCV(distilled, {"alpha": [0.9]}, cv=2, error_score="raise").fit(X, Y)
    expected = oc.DistilledClassifier(classifier(old.to_onnx()), old.to_onnx(), alpha=0.9)
    same_weights(found.best_estimator_.weights_, expected.fit(X, Y).weights_)
    clone(distilled).set_params(student__model__max_iter=7)
    assert old.max_iter == PLAIN["max_iter"]


def test_it_brings_classes_that_its_graph_does_not_name(tmp_path):
    order = ["oak", "ash", "elm"]
    y = np.array(order)[Y]
    first = classifier(network()).fit(X, y, classes=order)
    second = classifier(first, max_iter=0).fit(X[:1], y[:1])
    close(second.predict_proba(X), first.predict_proba(X), 0)
    assert (second.predict(X) == first.predict(X)).all()
    saved = classifier(first, checkpoint=tmp_path).fit(X, y)
    assert (clone(saved).load_checkpoint().predict(X) == saved.predict(X)).all()
    wider = classifier(oc.Head(first, keep_classes=True), max_iter=0).fit(X[:2], ["yew", "ash"])
    assert wider.classes_.tolist() == ["ash", "elm", "oak", "yew"]
    assert (wider.predict(X) == first.predict(X)).all()


def test_it_brings_its_tokenizer_and_pooling():
    reviews, y = texts.reviews(8)
    settings = {"tokenizer": texts.tokenizer(), "pooling": "first", "normalize": False}
    first = oc.OnnxEmbedder(texts.encoder(), **PLAIN | settings).fit(reviews, y)
    second = oc.OnnxEmbedder(first, max_iter=0, normalize=False).fit(reviews)
    close(second.transform(reviews), first.transform(reviews))


def test_it_knows_the_order_of_its_columns():
    frame = pd.DataFrame(X, columns=list("abcd"))
    first = regressor(oc.MLP(()), max_iter=0).fit(frame, X[:, 0])
    regressor(first, max_iter=0).fit(frame, X[:, 0])
    with pytest.raises(ValueError, match="same order"):
        regressor(oc.LoRA(first)).fit(frame[list("dcba")], X[:, 0])


def test_another_fit_is_another_model(old, tmp_path):
    other = clone(old).fit(X[::-1], Y[::-1])
    with pytest.raises(ValueError, match="has changed since the last fit"):
        classifier(old).fit(X, Y).set_params(model=other).partial_fit(X, Y)
    classifier(old, checkpoint=tmp_path).fit(X, Y)
    assert classifier(old, checkpoint=tmp_path, max_iter=3).fit(X, Y).n_iter_ == 3
    with pytest.raises(CheckpointError, match="differs in model"):
        classifier(other, checkpoint=tmp_path).fit(X, Y)


def test_it_has_to_be_fitted():
    with pytest.raises(NotFittedError, match="given as a model is not fitted"):
        classifier(oc.OnnxClassifier()).fit(X, Y)
