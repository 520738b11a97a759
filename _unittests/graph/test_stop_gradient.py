import numpy as np
import onnxruntime
import pytest

from onnxcustom.graph import op
from onnxcustom.training import BaseLearningLoss

from support import normal, parse
from support.fitting import regressor


class Weighted(BaseLearningLoss):
    """A squared error in which one of the two factors is only a weight."""

    def loss(self, prediction, target):
        return op.StopGradient(prediction - target) * (prediction - target)


X, Y = normal(8, 3), normal(8)


def learner(loss, rate):
    model = parse("g (float[N,3] x) => (float[N,1] y) { y = MatMul(x, w) }", w=normal(3, 1))
    return regressor(model, loss=loss, learning_rate=rate, max_iter=3, batch_size=4)


def test_it_halves_the_gradient_of_a_square_and_keeps_its_value():
    halved, whole = (
        learner(*x).fit(X, Y, X_val=X, y_val=Y) for x in ((Weighted(), 0.2), (Square(), 0.1))
    )
    np.testing.assert_allclose(halved.weights_["w"], whole.weights_["w"], rtol=1e-5)
    assert halved.history_[-1]["val_loss"] == pytest.approx(whole.history_[-1]["val_loss"], 1e-5)


class Square(BaseLearningLoss):
    def loss(self, prediction, target):
        return (prediction - target) * (prediction - target)


def test_a_step_has_no_node_for_it():
    step = learner(Weighted(), 0.1).training_step(X, Y)
    assert {node.domain for node in step.model.graph.node} == {""}
    onnxruntime.InferenceSession(step.model.SerializeToString())
