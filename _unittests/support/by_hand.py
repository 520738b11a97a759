"""`twins.network` trained in NumPy, from the formulas in the manual and nothing of the library."""

from collections import Counter

import numpy as np
from onnx import numpy_helper
from scipy.special import log_softmax

PARAMS = {
    **{"optimizer": "sgd", "learning_rate": 0.1, "decay": 1, "momentum": 0, "penalty": 0},
    **{"clip_norm": None, "average": None, "frozen": [], "batch_size": 4, "accumulate": 1},
    **{"max_iter": 1, "warm_start": False},
}


class ByHand:
    """Labels are fitted by the log loss, and numbers by the squared error."""

    def __init__(self, model, **params):
        self.start = {w.name: numpy_helper.to_array(w) for w in model.graph.initializer}
        self.params, self.weights = PARAMS | params, None

    def fit(self, X, y, sample_weight):
        if not self.params["warm_start"]:
            self.weights = None
        for _ in range(self.params["max_iter"]):
            self.partial_fit(X, y, sample_weight)

    def partial_fit(self, X, y, sample_weight):
        p = self.params
        if self.weights is None:
            self.weights, self.losses, self.trained = dict(self.start), [], set()
            self.owner = self.averaging = None
        names = [name for name in self.weights if name not in p["frozen"]]
        self.trained.update(names)
        if self.owner != p["optimizer"]:
            self.owner, self.moments, self.averages, self.names = p["optimizer"], {}, {}, names
            self.steps, self.taken = 0, Counter()
        if p["optimizer"] == "sgd" and not p["momentum"]:
            self.moments = {}
        if {*self.names} - {*names}:
            self.averages = {}
        elif self.averages:
            self.averages = {name: self.weights[name] for name in names} | self.averages
        if self.names != names:
            self.names, self.steps = names, 0
        if self.averaging != (p["average"] is None):
            self.averaging, self.averages = p["average"] is None, {}
        masses = np.ones(len(X)) if sample_weight is None else sample_weight
        size, total = p["batch_size"] * p["accumulate"], 0
        for rows in (slice(start, start + size) for start in range(0, len(X), size)):
            total += masses[rows].sum() * self.step(X[rows], y[rows], masses[rows], names)
        self.losses.append(total / masses.sum())

    def step(self, X, y, masses, names):
        p, w = self.params, self.weights
        loss, gradients = objective(w, X, y, masses / masses.sum())
        for name in {"w1", "w2"}.intersection(names):
            loss += p["penalty"] / 2 * np.sum(w[name] ** 2)
            gradients[name] += p["penalty"] * w[name]
        norm = np.sqrt(sum(np.sum(gradients[name] ** 2) for name in names))
        scale = min(1, (p["clip_norm"] or np.inf) / (norm + 1e-6))
        rate = p["learning_rate"] * p["decay"] ** self.steps
        self.steps += 1
        self.taken.update(names)
        for name in names:
            w[name] = w[name] - rate * self.direction(name, scale * gradients[name])
            if p["average"] is not None:
                before = self.averages.get(name, w[name])
                self.averages[name] = p["average"] * before + (1 - p["average"]) * w[name]
        return loss

    def direction(self, name, g):
        first, second = self.moments.get(name, (0, 0))
        if self.params["optimizer"] == "sgd":
            velocity = self.params["momentum"] * first + g
            self.moments[name] = velocity if self.params["momentum"] else 0, 0
            return velocity
        first, second = self.moments[name] = 0.9 * first + 0.1 * g, 0.999 * second + 0.001 * g * g
        steps = self.taken[name]
        return first / (1 - 0.9**steps) / (np.sqrt(second / (1 - 0.999**steps)) + 1e-8)

    @property
    def learned(self):
        return self.weights | self.averages


def forward(w, X):
    hidden = np.tanh(X @ w["w1"] + w["b1"])
    return hidden, hidden @ w["w2"] + w["b2"]


def objective(w, X, y, shares):
    hidden, z = forward(w, X)
    if y.ndim == 1:
        logs, is_label = log_softmax(z, axis=1), np.eye(3)[y]
        losses, g = -(logs * is_label).sum(1), np.exp(logs) - is_label
    else:
        losses, g = ((z - y) ** 2).mean(1), 2 * (z - y) / 3
    g = g * shares[:, None]
    inner = g @ w["w2"].T * (1 - hidden**2)
    gradients = {"w1": X.T @ inner, "b1": inner.sum(0), "w2": hidden.T @ g, "b2": g.sum(0)}
    return shares @ losses, gradients
