"""An adapter's folder, as each version wrote it, loads with its head, and holds no more.

To write the folder of a new version: PYTHONPATH=_unittests python <this file> <folder>
"""

import sys
from pathlib import Path

import numpy as np

from onnxcustom import Head, Images, LoRA, OnnxClassifier

from support import normal, parse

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


def test_the_constants_of_an_outer_recipe_are_not_saved(tmp_path):
    text = """g (float[N, 3, 2, 2] x) => (float[N, 5] h) {
        f = Flatten(x)  m = MatMul(f, w)  h = Tanh(m) }"""
    model = parse(text, w=normal(12, 5))
    model.graph.node[1].name = "/dense/MatMul"
    images = np.random.default_rng(0).integers(0, 256, (9, 2, 2, 3), np.uint8)

    def fitted(epochs, adapter=None):
        recipe = Images(Head(LoRA(model, adapter=adapter)), mean=[0.5] * 3, std=[0.2] * 3)
        return OnnxClassifier(recipe, max_iter=epochs, tol=None).fit(images, Y)

    (learner := fitted(3)).save_adapter(tmp_path)
    found = fitted(0, tmp_path).predict_proba(images)
    np.testing.assert_allclose(found, learner.predict_proba(images), atol=1e-6)


if __name__ == "__main__":
    fitted = OnnxClassifier(Head(LoRA(encoder(), rank=2)), learning_rate=0.1, max_iter=9, tol=None)
    fitted.fit(X, Y).save_adapter(sys.argv[1])
    np.save(Path(sys.argv[1], "probabilities.npy"), fitted.predict_proba(X))
