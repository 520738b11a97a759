"""`ForwardBackward` and the components, whose buffers the caller holds and writes to."""

import pickle

import numpy as np
import pytest

from onnxcustom import ForwardBackward
from onnxcustom import training as t
from onnxcustom.runtime import resolve_device
from onnxcustom.runtime.buffers import download, overwrite, upload

from support import normal, parse
from support.devices import DEVICE, close

X, Y = normal(6, 3), np.array([0, 1, 1, 0, 1, 0])
LAYER = parse("g (float[N,3] x) => (float[N,2] y) { z = MatMul(x, w) y = Tanh(z) }", w=normal(3, 2))


def loop(device, update):
    """Two states take turns, so each binding is used again after its buffers have changed."""
    passes, loss, update = ForwardBackward(LAYER, device=device), t.LogLoss(), update.to(device)
    state, spare = (update.start(passes.weights["w"]) for _ in range(2))
    loss.to(device)
    for _ in range(5):
        y = passes.forward({"x": X})["y"]
        _, g = loss(y, Y)
        state, spare = update(state, passes.backward({"y": g})["w"], 0.1, out=spare), state
        passes.set_weights({"w": state["weight"]})
    assert {x.device_name() == "cpu" for x in (y, g, state["weight"])} == {device == "cpu"}
    assert download(state["step"]) == 5
    return download(pickle.loads(pickle.dumps(passes)).weights["w"])


@pytest.mark.parametrize("update", [t.SGD(0.9), t.Adam(), t.RMSprop()], ids=repr)
def test_a_loop_stays_on_the_device(update):
    close(loop(DEVICE, update), loop("cpu", update))


def test_a_write_to_a_bound_input_is_seen_wherever_its_node_runs():
    text = "g (float[2,2] a, float[2] b) => (float c, float[2] d) { c = Det(a) d = Neg(b) }"
    passes, device = ForwardBackward(parse(text), ["a", "b"], device=DEVICE), resolve_device(DEVICE)
    inputs = {"a": upload(np.eye(2, dtype="f"), device), "b": upload(np.ones(2, "f"), device)}
    out = {"c": upload(np.zeros((), "f"), device), "d": upload(np.zeros(2, "f"), device)}
    for scale in (2, 3):
        overwrite(inputs["a"], scale * np.eye(2))
        overwrite(inputs["b"], np.full(2, scale))
        passes.forward(inputs, out=out)
        passes.discard()
        close(download(out["c"]), scale**2)
        close(download(out["d"]), [-scale, -scale])
