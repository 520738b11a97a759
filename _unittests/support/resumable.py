"""A learner with every kind of state, and the comparison of two runs."""

import numpy as np

from onnxcustom import (
    MLP,
    OnnxClassifier,
)
from onnxcustom.training import EMA, ReduceOnPlateau

from support import normal, parse

X = normal(70, 4)
Y = np.array(["a", "b", "c"])[X[:, :3].argmax(1)]
NOISY = parse(
    """g (float[N,4] X) => (float[N,3] z) {
        h = MatMul(X, w)
        n, m, v = BatchNormalization <training_mode = 1> (h, scale, bias, mean, variance)
        d = Dropout(n, ratio, training)
        z = MatMul(d, u)
    }""",
    w=normal(4, 8), u=normal(8, 3), scale=np.ones(8, "f"), bias=np.zeros(8, "f"),
    mean=np.zeros(8, "f"), variance=np.ones(8, "f"), ratio=np.float32(0.25), training=True,
)  # fmt: skip
EVERYTHING = {
    "model": NOISY,
    "learning_rate": ReduceOnPlateau(0.3, patience=0, factor=0.7),
    "average": EMA(0.5),
    "early_stopping": True,
}


def learner(checkpoint=None, **params):
    defaults = {"model": MLP((5,)), "max_iter": 6, "tol": None, "batch_size": 16, "random_state": 0}
    defaults["learning_rate"] = 1e-3  # "auto" would span max_iter, which the tests raise
    return OnnxClassifier(checkpoint=checkpoint, **defaults | params)


def assert_same(found, expected):
    assert found.to_onnx() == expected.to_onnx()
    np.testing.assert_equal(found.raw_weights_, expected.raw_weights_)
    assert [r | {"step_time": 0} for r in found.history_] == [
        r | {"step_time": 0} for r in expected.history_
    ]


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}
