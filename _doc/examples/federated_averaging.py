"""Train one classifier across clients that each keep their rows, and see only a few digits.

In each round every client starts from the shared weights, trains on its own rows, and sends back
weights. Their mean is the next shared model. With Proximal this is FedProx; --alpha=0 is FedAvg.
"""

import argparse

import numpy as np
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from onnxcustom import MLP, OnnxClassifier
from onnxcustom.training import Proximal

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--clients", type=int, default=5)
parser.add_argument("--rounds", type=int, default=40)
parser.add_argument("--epochs", type=int, default=3, help="of each client in each round")
parser.add_argument("--alpha", type=float, default=0.01, help="the pull to the shared weights")
options = parser.parse_args()

X, y = load_digits(return_X_y=True)
X_train, X_test, y_train, y_test = train_test_split((X / 16).astype("f"), y, random_state=0)
shards = np.array_split(np.argsort(y_train), options.clients)

# The server needs one row, for the sizes, and the list of classes.
server = OnnxClassifier(MLP((64,), standardize=False), max_iter=0, random_state=0)
server.fit(np.zeros((1, 64), "f"), [0], classes=range(10))

client = OnnxClassifier(
    server,
    optimizer="sgd",
    learning_rate=0.1,
    penalty=Proximal(options.alpha),
    batch_size=20,
    max_iter=options.epochs,
    tol=None,
    warm_start=True,
    random_state=0,
)
clients = [clone(client).fit(X_train[rows], y_train[rows]) for rows in shards]
print(f"one client alone: {max(client.score(X_test, y_test) for client in clients):.3f}")

for _ in range(options.rounds):
    updates, sizes = [client.weights_ for client in clients], [len(rows) for rows in shards]
    shared = {
        name: np.average([update[name] for update in updates], axis=0, weights=sizes)
        for name in updates[0]
    }
    for client, rows in zip(clients, shards):
        # This compiles nothing, and the shared weights become the point that Proximal pulls to.
        client.set_weights(shared).fit(X_train[rows], y_train[rows])

server.set_weights(shared)
print(f"after {options.rounds} rounds: {server.score(X_test, y_test):.3f}")
