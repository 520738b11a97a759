"""Train a converted scikit-learn model further, pickle it, export it, and run it elsewhere."""

import pickle
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import skl2onnx
from sklearn.datasets import load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from onnxcustom import OnnxClassifier

X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split(X.astype("f"), y, random_state=0)


def accuracy(path: Path) -> float:
    """On the held-out rows, with nothing but onnxruntime."""
    labels, _ = onnxruntime.InferenceSession(path).run(None, {"X": X_test})
    return float(np.mean(labels == y_test))


# The file that we start from: a pipeline that was trained for only five epochs.
pipeline = make_pipeline(StandardScaler(), MLPClassifier(max_iter=5, random_state=0))
with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
    pipeline.fit(X_train, y_train)
before, after = Path("digits.onnx"), Path("digits_trained.onnx")
onnx.save(skl2onnx.to_onnx(pipeline, X_train[:1]), before)

learner = OnnxClassifier(before, random_state=0, verbose=1)
learner.fit(X_train, y_train)
reloaded = pickle.loads(pickle.dumps(learner))
onnx.save(reloaded.to_onnx(), after)

print(f"accuracy before: {accuracy(before):.3f}  ({before})")
print(f"accuracy after:  {accuracy(after):.3f}  ({after})")
