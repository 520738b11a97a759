"""The penalty on the distance from the starting weights, and which weights those are."""

import pickle

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from onnxcustom.training import L2, Proximal

from support import normal
from support.fitting import classifier, labels, stored, torch_fit
from support.twins import assert_close, network, torch_twin

X, Y, ALPHA = normal(12, 4), labels(12), 2.0


def torch_epochs(twin, start, epochs, trained=("w1", "b1", "w2", "b2")):
    """The twin after plain SGD on the loss and the penalty."""
    weights = {name: getattr(twin, name) for name in trained}

    def loss(logits, y):
        distance = sum(((w - torch.tensor(start[k])) ** 2).sum() for k, w in weights.items())
        return F.cross_entropy(logits, y) + ALPHA / 2 * distance

    torch_fit(twin, torch.optim.SGD(weights.values(), 0.1), X, Y, loss, epochs)
    return twin


def after(epochs):
    return torch_epochs(torch_twin(network()), stored(network()), epochs)


def test_the_start_is_the_models_through_more_calls_and_a_pickle():
    learner = classifier(network(), penalty=Proximal(ALPHA)).fit(X, Y)
    assert_close(learner.weights_, after(2))
    learner = pickle.loads(pickle.dumps(learner.partial_fit(X, Y)))
    assert_close(learner.set_params(warm_start=True).fit(X, Y).weights_, after(5))
    assert_close(learner.set_params(warm_start=False).fit(X, Y).weights_, after(2))


def test_a_resumed_checkpoint_keeps_the_start(tmp_path):
    params = {"penalty": Proximal(ALPHA), "checkpoint": tmp_path}
    classifier(network(), **params).fit(X, Y)
    assert_close(classifier(network(), **params, max_iter=4).fit(X, Y).weights_, after(4))
    loaded = classifier(network(), penalty=Proximal(ALPHA)).load_checkpoint(tmp_path)
    assert_close(loaded.partial_fit(X, Y).weights_, after(5))


def test_a_penalty_that_is_set_later_starts_from_the_weights_of_that_time():
    learner = classifier(network()).fit(X, Y)
    start, twin = learner.weights_, torch_twin(learner.to_onnx())
    learner.set_params(penalty=Proximal(ALPHA)).partial_fit(X, Y)
    assert_close(learner.weights_, torch_epochs(twin, start, 1))


def test_the_start_outlasts_a_spell_of_being_frozen():
    learner = classifier(network(), penalty=Proximal(ALPHA)).fit(X, Y)
    learner.set_params(frozen="?1").partial_fit(X, Y).set_params(frozen=None).partial_fit(X, Y)
    start = stored(network())
    twin = torch_epochs(after(2), start, 1, trained=("w2", "b2"))
    assert_close(learner.weights_, torch_epochs(twin, start, 1))


def test_lbfgs_finds_the_point_where_the_loss_and_the_penalty_balance():
    model, x = network(dtype=np.float64), X.astype(float)
    learner = classifier(model, penalty=Proximal(ALPHA), warm_start=True).fit(x, Y)
    learner.set_params(optimizer="lbfgs", max_iter=2).fit(x, Y).set_params(max_iter=50).fit(x, Y)
    twin = torch_twin(learner.to_onnx())
    F.cross_entropy(twin(x), torch.from_numpy(Y)).backward()
    pulls = {
        name: ALPHA * (start - learner.weights_[name]) for name, start in stored(model).items()
    }
    assert_close(pulls, {name: w.grad.numpy() for name, w in twin.named_parameters()}, 1e-6)


def test_a_portable_step_carries_the_start_and_other_penalties_have_none():
    step = classifier(network(), penalty="proximal").fit(X, Y).training_step(X, Y)
    np.testing.assert_array_equal(step.state["b2.penalty.start"], stored(network())["b2"])
    plain = classifier(network(), penalty="l2").training_step(X, Y)
    assert not any("start" in name for name in plain.state)


def test_on_its_own_it_needs_a_start_of_the_weights_shape():
    with pytest.raises(TypeError, match="needs start="):
        Proximal()([1.0])
    with pytest.raises(TypeError, match="does not take start="):
        L2()([1.0], start=[1.0])
    with pytest.raises(ValueError, match="the start has the shape"):
        Proximal()([1.0, 2.0], start=[1.0])
    assert [i.name for i in Proximal().to_onnx().graph.input] == ["weight", "start"]
