"""Short, repeatable fits, and the same steps taken by PyTorch."""

import numpy as np
import torch
from onnx import numpy_helper
from torch.nn import functional as F

from onnxcustom import OnnxClassifier, OnnxRegressor

PLAIN = {
    **{"optimizer": "sgd", "learning_rate": 0.1, "max_iter": 2, "batch_size": 4},
    **{"shuffle": False, "tol": None, "random_state": 0},
}


def classifier(model, **params):
    return OnnxClassifier(model, **PLAIN | params)


def regressor(model, **params):
    return OnnxRegressor(model, **PLAIN | params)


def labels(*shape, classes=3):
    """Labels in which every class comes up."""
    y = np.arange(np.prod(shape)) % classes
    return np.random.default_rng(0).permutation(y).reshape(shape)


def stored(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def cross_entropy(logits, y):
    """With the classes on the last axis."""
    return F.cross_entropy(logits.flatten(0, -2), y.flatten())


def torch_fit(forward, optimizer, X, y, loss=cross_entropy, epochs=2, batch_size=4):
    """Take the steps that `PLAIN` describes."""
    columns = [torch.from_numpy(a) for a in (*(X.values() if isinstance(X, dict) else [X]), y)]
    for _ in range(epochs):
        for *inputs, target in zip(*(column.split(batch_size) for column in columns)):
            optimizer.zero_grad()
            loss(forward(*inputs), target).backward()
            optimizer.step()


def torch_run(forward, X):
    with torch.no_grad():
        return forward(*map(torch.from_numpy, X.values() if isinstance(X, dict) else [X])).numpy()


def close(actual, expected, tolerance=1e-4):
    if isinstance(expected, torch.Tensor):
        expected = expected.detach().numpy()
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance / 10)


def same_weights(actual, expected, tolerance=1e-4):
    assert actual.keys() == expected.keys()
    for name, weight in expected.items():
        close(actual[name], weight, tolerance)
