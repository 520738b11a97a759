"""An adapter's folder, as each version wrote it, loads with its head.

To write the folder of a new version: PYTHONPATH=_unittests python <this file> <folder>
"""

import sys
from pathlib import Path

import numpy as np

from onnxcustom import Head, LoRA, OnnxClassifier

from support import parse

DATA = Path(__file__).parents[1] / "data"
X = np.sin(np.arange(36, dtype=np.float32) ** 2).reshape(9, 4)
Y = np.array(list("abc") * 3)


def encoder():
    text = "g (float[N, 4] x) => (float[N, 5] h) { m = MatMul(x, w)  h = Tanh(m) }"
    model = parse(text, w=np.cos(np.arange(20, dtype=np.float32) ** 2).reshape(4, 5))
    model.graph.node[0].name = "/body/dense/MatMul"
    return model


def test_version_1():
    recipe = LoRA(encoder(), adapter=DATA / "adapter_1")
    learner = OnnxClassifier(recipe, max_iter=0).fit(X, Y)
    expected = np.load(DATA / "adapter_1/probabilities.npy")
    np.testing.assert_allclose(learner.predict_proba(X), expected, atol=1e-5)


if __name__ == "__main__":
    fitted = OnnxClassifier(Head(LoRA(encoder(), rank=2)), learning_rate=0.1, max_iter=9, tol=None)
    fitted.fit(X, Y).save_adapter(sys.argv[1])
    np.save(Path(sys.argv[1], "probabilities.npy"), fitted.predict_proba(X))
