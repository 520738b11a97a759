"""What the step does to save memory changes no result."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from onnxcustom.compiler.program import Program
from onnxcustom.graph import Next
from onnxcustom.step import stepper
from onnxcustom.training import SGD, BaseLearningUpdate

from support import normal, parse
from support.fitting import close, regressor, same_weights, stored, torch_fit

X, Y = normal(12, 256), normal(12, 256, seed=1)
WEIGHTS = {"u": normal(256, 256) / 16, "v": normal(256, 256, seed=1) / 16}
MODEL = parse(
    "g (float[N,256] x) => (float[N,256] y) { h = MatMul(x, u) y = MatMul(h, v) }", **WEIGHTS
)


@dataclass
class Lagging(BaseLearningUpdate):
    """Reads its slot after the next one could have been written."""

    slots = ("sum",)

    def update(self, weight, g, rate, sum_):
        following = sum_ + g
        return weight - rate * (following * 2 - sum_), following


@pytest.fixture
def shared(monkeypatch):
    """The names of the buffers that a run both reads and writes."""
    names, bound = set(), Program.bound

    def spy(program, inputs, outputs):
        names.update(str(key) for key, buffer in inputs.items() if outputs[Next(key)] is buffer)
        return bound(program, inputs, outputs)

    monkeypatch.setattr(Program, "bound", spy)
    return names


@pytest.mark.parametrize("steps_per_run", [1, 2, 3])
def test_large_sums_are_overwritten_and_follow_pytorch(shared, monkeypatch, steps_per_run):
    monkeypatch.setattr(stepper.Stepper, "steps_per_run", lambda *_: steps_per_run)
    ours = regressor(MODEL, optimizer=SGD(0.9), n_threads=2).fit(X, Y)
    u, v = (torch.tensor(array, requires_grad=True) for array in WEIGHTS.values())
    torch_fit(lambda x: x @ u @ v, torch.optim.SGD([u, v], 0.1, 0.9), X, Y, F.mse_loss)
    same_weights(ours.weights_, {"u": u, "v": v})
    assert shared == {"u.velocity", "v.velocity"}


def test_a_slot_that_is_read_twice_keeps_two_buffers(shared):
    regressor(MODEL, optimizer=Lagging()).fit(X, Y)
    assert not shared


def test_the_runtime_leaves_the_arrays_that_it_borrows_alone():
    """It folds the scale and the normalisation into the frozen filters."""
    ones = np.ones(64, "f")
    model = parse(
        """g (float[N,64,3,3] x) => (float[N,2] y) {
            c = Conv(x, filters) m = Mul(c, scale) n = BatchNormalization(m, two, one, one, two)
            f = Flatten(n) y = MatMul(f, head) }""",
        **{"filters": normal(64, 64, 3, 3) / 24, "scale": normal(64, 1, 1), "head": normal(64, 2)},
        **{"one": ones, "two": 2 * ones},
    )
    images = normal(12, 64, 3, 3)
    learner = regressor(model, trainable="head", learning_rate=1e-3).fit(images, Y[:, :2])
    learner.predict(images)
    close(stored(learner.to_onnx())["filters"], stored(model)["filters"], 0)


def test_an_empty_weight_trains_beside_others():
    model = parse(
        "g (float[N,2] x) => (float[N,2] y) { e = ReduceSum(u) m = Mul(x, w) y = Add(m, e) }",
        **{"w": normal(2), "u": normal(3, 0)},
    )
    both, alone = (regressor(model, trainable=k).fit(X[:, :2], Y[:, :2]) for k in ("[uw]", "w"))
    close(both.weights_["w"], alone.weights_["w"])
