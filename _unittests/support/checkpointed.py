"""The runs behind the stored checkpoints. ``python -m support.checkpointed FOLDER`` writes them.

Their data and weights are exact in binary, so they are the same on every platform.
"""

import sys
from pathlib import Path

import numpy as np

from onnxcustom import MLP, OnnxClassifier, OnnxRegressor
from onnxcustom.training import EMA, SGD, Checkpoint, ReduceOnPlateau

from support import parse

STORED_EPOCHS = 3
X = (np.arange(48).reshape(24, 2) * 7 % 16 - 8) / 8


def recipe(model=None, **params):
    learner = OnnxClassifier(
        model or MLP((3,)), learning_rate=ReduceOnPlateau(0.125, patience=0), average=EMA(0.5),
        early_stopping=True, batch_size=8, shuffle=False, tol=None, random_state=0, **params,
    )  # fmt: skip
    y = np.where(X[:, 0] > 0, "yes", "no")
    return learner.fit(X[:16], y[:16], X_val=X[16:], y_val=y[16:])


def model(**params):
    text = "g (double[N,2] X) => (double[N,1] y) { y = Gemm <alpha = 0.5> (X, w, b) }"
    learner = OnnxRegressor(
        parse(text, w=[[0.5], [-0.25]], b=[0.0]), optimizer=SGD(momentum=0.5), learning_rate=0.125,
        penalty="l2", batch_size=8, shuffle=False, tol=None, **params,
    )  # fmt: skip
    return learner.fit(X, X[:, 0] - X[:, 1], np.arange(24) % 3)


RUNS = {"recipe": recipe, "model": model}

if __name__ == "__main__":
    for name, fit in RUNS.items():
        folder = Path(sys.argv[1], name)
        fit(checkpoint=Checkpoint(folder, keep=1), max_iter=STORED_EPOCHS)
        (folder / "lock").unlink()
