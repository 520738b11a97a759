"""Sessions and their tensors can be freed in any order, and their memory comes back."""

import gc
import subprocess
import sys
from pathlib import Path

import pytest
from sklearn.base import clone

from onnxcustom import ForwardBackward, OnnxRegressor

from support import normal, parse
from support.devices import DEVICE, close

ANY_ORDER = """if True:
    import gc, itertools, pickle
    import numpy as np
    from onnxcustom import MLP, ForwardBackward, OnnxRegressor, training
    from support import normal, parse
    from support.devices import DEVICE, close

    X, w = normal(6, 3), normal(3, 2)
    layer = parse("g (float[N,3] x) => (float[N,2] y) { y = MatMul(x, w) }", w=w)

    def entangled():
        # Each one's result is bound as an input of the next.
        passes, update = ForwardBackward(layer, device=DEVICE), training.SGD().to(DEVICE)
        y = passes.forward({"x": X})["y"]
        gradient = passes.backward({"y": y})["w"]
        state = update(update.start(passes.weights["w"]), gradient, 0.1)
        passes.set_weights({"w": state["weight"]})
        return {"passes": passes, "update": update, "gradient": gradient, "state": state}

    def check(parts):
        if "gradient" in parts:
            close(parts["gradient"].numpy(), X.T @ X @ w)
        if "state" in parts:
            close(parts["state"]["weight"].numpy(), w - 0.1 * X.T @ X @ w)

    for order in itertools.permutations(entangled()):
        parts = entangled()
        for name in order:
            del parts[name]
            check(parts)
    for names in itertools.permutations(["passes", "update"]):  # by the collector
        parts = entangled()
        cycle = [parts.pop(name) for name in names]
        cycle.append(cycle)
        del cycle
        gc.collect()
        check(parts)

    fitted = OnnxRegressor(MLP((3,)), max_iter=1, device=DEVICE).fit(X, X[:, 0])
    expected, copy = fitted.predict(X), pickle.loads(pickle.dumps(fitted))
    del fitted
    close(copy.predict(X), expected)

    left = entangled()  # for the interpreter to free as it exits, with `parts` and `copy`
    left["cycle"] = left, copy.partial_fit(X, X[:, 0])
"""


def test_nothing_crashes_in_any_order_of_freeing_or_at_exit():
    folder = Path(__file__).parents[1]
    done = subprocess.run([sys.executable, "-c", ANY_ORDER], cwd=folder, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()


def test_results_that_are_empty_or_sequences_outlive_their_session():
    text = """g (float[N,2] x) => (float[N,2] y, seq(float[1,2]) rows) {
        y = Neg(x)
        rows = SplitToSequence(y) }"""
    passes = ForwardBackward(parse(text), ["x"], outputs=["y"], device=DEVICE)
    some, none = (passes.predict({"x": x}) for x in (normal(3, 2), normal(0, 2)))
    del passes
    gc.collect()
    close(some["y"].numpy(), -normal(3, 2))
    assert some["rows"].is_tensor_sequence() and none["y"].shape() == [0, 2]


def resident_megabytes():
    gc.collect()
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmRSS")) / 1024


@pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
def test_memory_does_not_grow_over_many_fits(request):
    """A software adapter's memory is the process's. Each session holds the frozen 4 MB."""
    text = "g (int64[N] ids) => (float[N,16] y) { e = Gather(frozen, ids) y = MatMul(e, w) }"
    model = parse(text, frozen=normal(1 << 16, 16), w=normal(16, 16))
    learner = OnnxRegressor(model, trainable=["w"], max_iter=1, tol=None, device=DEVICE)
    ids, y, used = [5, 60000, 7, 5], normal(4, 16), []
    gc.freeze()  # which makes each collection quick
    request.addfinalizer(gc.unfreeze)
    for _ in range(40):
        clone(learner).fit(ids, y).predict(ids)
        used.append(resident_megabytes())
    assert min(used[-5:]) - max(used[5:10]) < 40  # of the 200 that the sessions between have held
