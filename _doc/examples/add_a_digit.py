"""Teach a file that reads the digits 0 to 8 to read 9, from that digit's rows and 30 old ones.

The file is an export of scikit-learn's ``MLPClassifier``, and onnxruntime alone scores each result.
"""

import argparse

import numpy as np
import onnxruntime
from skl2onnx import to_onnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from onnxcustom import DistilledClassifier, Head, OnnxClassifier
from onnxcustom.training import Proximal

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--digit", type=int, default=9, help="the one to add")
parser.add_argument("--seed", type=int, default=0)
options = parser.parse_args()
digit, seed = options.digit, options.seed

X, y = load_digits(return_X_y=True)
X, X_test, y, y_test = train_test_split((X / 16).astype("f"), y, stratify=y, random_state=seed)
X_old, y_old = X[y != digit], y[y != digit]
network = MLPClassifier(64, learning_rate_init=0.01, random_state=seed).fit(X_old, y_old)
in_service = to_onnx(network, X[:1])

X_kept, _, y_kept, _ = train_test_split(
    X_old, y_old, train_size=30, stratify=y_old, random_state=seed
)
X_new, y_new = np.vstack([X[y == digit], X_kept]), np.hstack([y[y == digit], y_kept])


def report(title, model):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    is_right = session.run(["output_label"], {"X": X_test})[0] == y_test
    old, new = is_right[y_test != digit].mean(), is_right[y_test == digit].mean()
    print(f"{title:24} old {old:.3f}   new {new:.3f}")


report("in service", in_service)
settings = {"learning_rate": 0.01, "batch_size": 200, "max_iter": 100, "tol": None}
learner = OnnxClassifier(Head(in_service, keep_classes=True), random_state=seed, **settings)
report("keep_classes alone", learner.fit(X_new, y_new).to_onnx())
learner.set_params(class_weight="balanced")
report("with balanced classes", learner.fit(X_new, y_new).to_onnx())
learner.set_params(penalty=Proximal(0.01))
report("with Proximal too", learner.fit(X_new, y_new).to_onnx())
report(
    "with distillation too", DistilledClassifier(learner, in_service).fit(X_new, y_new).to_onnx()
)
