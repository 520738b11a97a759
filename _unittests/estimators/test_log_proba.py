"""``predict_log_proba``, behind each kind of ending."""

import numpy as np
import pytest
import skl2onnx
from scipy.special import log_expit, log_softmax
from sklearn.linear_model import LogisticRegression, SGDClassifier

from onnxcustom import OnnxClassifier

from support import normal, parse, watching
from support.fitting import classifier, close, labels

X, W = normal(12, 4), normal(4, 3)
FAR = 200 * X


def linear(ending, w=W):
    text = f"g (float[N,4] x) => (float[N,{w.shape[1]}] y) {{ z = MatMul(x, w) y = {ending}(z) }}"
    return classifier(parse(text, w=w), max_iter=0)


@pytest.mark.parametrize(
    ("learner", "y", "expected"),
    [
        (linear("Softmax"), labels(12), log_softmax(FAR @ W, axis=1)),
        (linear("Sigmoid"), labels(12), log_softmax(log_expit(FAR @ W), axis=1)),
        (linear("Sigmoid"), labels(12, 3, classes=2), log_expit(FAR @ W)),
        (linear("Sigmoid", W[:, :1]), labels(12, classes=2), log_expit(FAR @ W[:, :1] * [-1, 1])),
    ],
    ids=["softmax", "one against the rest", "multilabel", "one logit"],
)
def test_it_is_exact_where_probabilities_round_to_zero(learner, y, expected):
    assert not learner.fit(X, y).predict_proba(FAR).all()
    close(learner.predict_log_proba(FAR), expected)
    close(np.exp(learner.predict_log_proba(X)), learner.predict_proba(X))


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize(
    "model", [LogisticRegression(), SGDClassifier("modified_huber", alpha=1, random_state=0)]
)
def test_it_agrees_with_scikit_learn(model, classes):
    model.fit(X, y := labels(12, classes=classes))
    learner = OnnxClassifier(skl2onnx.to_onnx(model, X[:1]), max_iter=0).fit(X, y)
    close(np.exp(learner.predict_log_proba(3 * X)), model.predict_proba(3 * X))


def test_its_columns_are_the_sorted_classes_and_it_keeps_its_session():
    learner = linear("Identity").fit(X, labels(12), classes=[2, 0, 1])
    close(learner.predict_log_proba(X), np.log(learner.predict_proba(X)))
    with watching.sessions() as made:
        learner.predict_log_proba(X), learner.predict(X)
    assert not made and not hasattr(learner, "decision_function")
