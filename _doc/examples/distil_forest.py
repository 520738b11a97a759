"""Distil a random forest into a small network, and compare accuracy, file size and latency."""

import argparse
import timeit
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import skl2onnx
from sklearn.datasets import load_digits
from sklearn.ensemble import RandomForestClassifier
from sklearn.model_selection import train_test_split

from onnxcustom import MLP, DistilledClassifier, OnnxClassifier

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--trees", type=int, default=200)
parser.add_argument("--epochs", type=int, default=60)
options = parser.parse_args()

X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split((X / 16).astype("f"), y, random_state=0)
forest = RandomForestClassifier(options.trees, random_state=0).fit(X_train, y_train)

# A teacher labels any row, so the student also gets blends of two images, which have no label.
rng = np.random.default_rng(0)
first, second = rng.choice(X_train, (2, 10 * len(X_train)))
rows = np.vstack([X_train, first + rng.uniform(0, 0.5, (len(first), 1)) * (second - first)])
settings = {"learning_rate": 0.01, "batch_size": 200, "max_iter": options.epochs, "tol": None}
student = OnnxClassifier(MLP((64,), standardize=False), random_state=0, **settings)
distilled = DistilledClassifier(student, forest, temperature=1).fit(rows.astype("f"))

models = {
    "forest": skl2onnx.to_onnx(forest, X_train[:1], options={"zipmap": False}),
    "distilled": distilled.to_onnx(),
    "labels_only": student.fit(X_train, y_train).to_onnx(),
}


def measure(path: Path) -> tuple[float, float]:
    """The held-out accuracy, and the seconds for one row on one thread of onnxruntime."""
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, settings)
    labels, _ = session.run(None, {"X": X_test})
    one_row = {"X": X_test[:1]}
    seconds = min(timeit.repeat(lambda: session.run(None, one_row), number=200, repeat=5)) / 200
    return float(np.mean(labels == y_test)), seconds


print(f"{'model':12} {'accuracy':>8} {'size (kB)':>10} {'latency (us)':>13}")
for name, model in models.items():
    onnx.save(model, path := Path(f"{name}.onnx"))
    accuracy, seconds = measure(path)
    print(f"{name:12} {accuracy:8.3f} {path.stat().st_size / 1e3:10.1f} {seconds * 1e6:13.1f}")
