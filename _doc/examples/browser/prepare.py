"""Save what index.html trains on: the step of a digits classifier, and the digits."""

import json
from pathlib import Path

from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from onnxcustom import MLP, OnnxClassifier

X, y = load_digits(return_X_y=True)
X, X_test, y, y_test = train_test_split(X.astype("f") / 16, y, train_size=1400, random_state=0)
learner = OnnxClassifier(
    MLP((64,), standardize=False),
    learning_rate=0.005,
    batch_size=64,
    max_iter=20,
    tol=None,
    shuffle=False,
    random_state=0,
)


def prepare(folder):
    learner.training_step(X, y, target="gpu").save(folder)  # WebAssembly runs it too
    data = {"pixels": X.ravel().tolist(), "labels": y.tolist()}
    plan = {"epochs": learner.max_iter, "batchSize": learner.batch_size}
    (folder / "data.json").write_text(json.dumps(data | plan))


if __name__ == "__main__":
    prepare(Path(__file__).parent / "digits")
