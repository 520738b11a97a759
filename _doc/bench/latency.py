"""What is not a steady step: start-up, single calls, and growth with the size of the problem."""

import timeit

import numpy as np
import onnx.parser
from huggingface_hub import hf_hub_download
from sklearn.base import clone
from sklearn.neural_network import MLPClassifier

from onnxcustom import MLP, Head, OnnxClassifier

rng = np.random.default_rng(0)
X, y = rng.standard_normal((200_000, 64), np.float32), np.arange(200_000) % 10
# The work that scikit-learn's MLP does.
mlp, settings = MLP(standardize=False), {"learning_rate": 1e-3, "batch_size": 200}


def best(call, number=1, repeat=3):
    return min(timeit.repeat(call, number=number, repeat=repeat)) / number


def one_epoch(model, X, y, repeat=3):
    learner = OnnxClassifier(model, max_iter=1, tol=None, **settings)
    return best(lambda: clone(learner).fit(X, y), repeat=repeat)


def chain(layers):
    nodes = " ".join(f"a{i} = MatMul(h{i}, w{i}) h{i + 1} = Tanh(a{i})" for i in range(layers))
    header = '<ir_version: 10, opset_import: ["": 21]>'
    text = f"{header} g (float[N,10] h0) => (float[N,10] h{layers}) {{ {nodes} }}"
    model = onnx.parser.parse_model(text)
    for i in range(layers):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.eye(10, dtype="f"), f"w{i}"))
    return model


print(f"fit of one step, MLP, first in the process: {one_epoch(mlp, X[:32], y[:32], 1):.3f} s")
minilm = Head(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), pooling="mean")
ids = rng.integers(2000, 20000, (16, 64))
tokens = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
print(f"fit of one step, MiniLM: {one_epoch(minilm, tokens, y[:16], 1):.1f} s")
for learner in (OnnxClassifier(mlp, **settings), MLPClassifier()):
    learner.partial_fit(X[:32], y[:32], classes=range(10))
    step = best(lambda m=learner: m.partial_fit(X[:32], y[:32]), 300, 5)
    guess = best(lambda m=learner: m.predict(X[:1]), 300, 5)
    name = type(learner).__name__
    print(f"{name}: partial_fit of 32 rows {step * 1e6:.0f} µs, predict of 1 {guess * 1e6:.0f} µs")
few, many = (one_epoch(mlp, X[:n], y[:n]) for n in (20_000, 200_000))
print(f"10x the rows (200,000): {many / few:.1f}x the time")
few, many = (one_epoch(chain(n), X[:32, :10], y[:32], 2) for n in (100, 1000))
print(f"10x the nodes (2,000): {many / few:.1f}x the time")
