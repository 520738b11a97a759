"""A model whose weights release 0.1 chose otherwise: it trained the window, and the norms as one.

``python -m support.chosen_before FOLDER``, run with that release, writes what the tests open.
"""

import pickle
import sys
from pathlib import Path

import numpy as np

from onnxcustom import OnnxRegressor

from support import normal, parse

X, Y = normal(8, 16), normal(8, 2)


def learner(**settings):
    model = parse(
        """g (float[N, 16] x) => (float[N, 2] y) {
            "two.weight" = Identity("one.weight")
            s = Mul(x, window)  a = MatMul(s, w)  b = LayerNormalization(a, "one.weight")
            c = Mul(b, factor)  d = Add(c, shift)
            e = MatMul(d, v)  f = LayerNormalization(e, "two.weight")  y = MatMul(f, u)
        }""",
        header=', producer_name: "pytorch"',
        **{"one.weight": np.ones(3, np.float32), "window": np.hanning(16).astype(np.float32)},
        **{"w": normal(16, 3), "v": normal(3, 3), "u": normal(3, 2)},
        **{"factor": normal(1), "shift": normal(1, seed=1)},
    )
    plain = {"learning_rate": 0.05, "max_iter": 2, "tol": None, "shuffle": False, "random_state": 0}
    return OnnxRegressor(model, **plain | settings)


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    fitted = learner(checkpoint=folder / "checkpoint").fit(X, Y).set_params(checkpoint=None)
    (folder / "learner.pkl").write_bytes(pickle.dumps(fitted))
    fitted.training_step(X, Y).save(folder / "step")
    np.savez(folder / "after_4_epochs.npz", **learner(max_iter=4).fit(X, Y).weights_)
