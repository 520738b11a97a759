"""A whole training loop from `ForwardBackward` and the components, all on OrtValues.

It gives the weights that ``fit`` gives, and binds no buffer after its first steps.
"""

import itertools

import numpy as np
import onnx.parser
from onnx.numpy_helper import from_array
from onnxruntime import OrtValue
from sklearn.datasets import load_digits

from onnxcustom import ForwardBackward, OnnxClassifier
from onnxcustom.training import L2, Adam, LogLoss, Step

EPOCHS, BATCH = 10, 64
X, y = load_digits(return_X_y=True)
X, y = (X[: 28 * BATCH] / 16).astype("f"), y[: 28 * BATCH]

model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 21]>
    digits (float[N, 64] X) => (float[N, 10] logits) {
        z = Gemm(X, w1, b1)
        h = Tanh(z)
        logits = Gemm(h, w2, b2)
    }
""")
rng = np.random.default_rng(0)
for name, shape in {"w1": (64, 32), "b1": (32,), "w2": (32, 10), "b2": (10,)}.items():
    model.graph.initializer.append(from_array(rng.normal(0, 0.1, shape).astype("f"), name))

passes = ForwardBackward(model)
loss, penalty, schedule, adam = LogLoss(), L2(1e-3), Step(0.01, steps=100, gamma=0.5), Adam()


def buffer(*shape, dtype=np.float32):
    return OrtValue.ortvalue_from_shape_and_type(list(shape), dtype)


class Workspace:
    """All that a step writes. Steps alternate between two: no buffer may be read and written."""

    def __init__(self):
        shapes = {name: weight.shape() for name, weight in passes.weights.items()}
        self.outputs = {"logits": buffer(BATCH, 10)}
        self.loss = buffer(), buffer(BATCH, 10)
        self.gradients = {name: buffer(*shape) for name, shape in shapes.items()}
        self.penalties = {name: (buffer(), buffer(*shapes[name])) for name in ("w1", "w2")}
        self.rate = buffer(dtype=np.float64)
        self.states = {name: adam.start(weight) for name, weight in passes.weights.items()}


def step(rows, labels, old, new):
    passes.set_weights({name: state["weight"] for name, state in old.states.items()})
    logits = passes.forward({"X": rows}, out=new.outputs)["logits"]
    value, by_logits = loss(logits, labels, out=new.loss)
    gradients = passes.backward({"logits": by_logits}, out=new.gradients)
    rate = schedule(old.states["w1"]["step"], out=new.rate)
    for name, g in gradients.items():
        if name in new.penalties:  # biases have none
            _, g = penalty(old.states[name]["weight"], g, out=new.penalties[name])
        adam(old.states[name], g, rate, out=new.states[name])
    return value


rows, labels = buffer(BATCH, 64), buffer(BATCH, dtype=np.int64)
turns = itertools.cycle(itertools.permutations([Workspace(), Workspace()]))
binds = []
for epoch in range(1, EPOCHS + 1):
    for start in range(0, len(X), BATCH):
        rows.update_inplace(X[start : start + BATCH])
        labels.update_inplace(y[start : start + BATCH])
        old, new = next(turns)
        value = step(rows, labels, old, new)
    binds.append(sum(part.n_binds for part in (passes, loss, penalty, schedule, adam)))
    print(f"epoch {epoch}: last batch's loss {value.numpy():.4f}, {binds[-1]} binds so far")
passes.set_weights({name: state["weight"] for name, state in new.states.items()})

fitted = OnnxClassifier(
    model, penalty=penalty, optimizer=adam, learning_rate=schedule,
    max_iter=EPOCHS, batch_size=BATCH, shuffle=False, tol=None,
).fit(X, y)  # fmt: skip
gap = max(abs(passes.weights[name].numpy() - w).max() for name, w in fitted.weights_.items())
print(f"largest difference from fit: {gap:.1e}")
