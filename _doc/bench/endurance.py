"""Memory, threads and open files over 1,000 fits and 100,000 calls of ``partial_fit``. Linux only.

python _doc/bench/endurance.py [--fits N] [--calls N]
"""

import argparse
import ctypes
import gc
import itertools
import os
import sys
import tempfile
from pathlib import Path

import numpy as np

from onnxcustom import MLP, OnnxClassifier

X = np.random.default_rng(0).standard_normal((256, 20), np.float32)
Y = X[:, :3].argmax(1)
REPORTS = 10


def fit(number):
    """A new learner. The graphs differ, so that a cache which keeps them all would show."""
    model = MLP((16 + number % 97,), standardize=False)
    learner = OnnxClassifier(model, learning_rate=1e-3, max_iter=2, tol=None, n_threads=2)
    match number % 5:
        case 0:
            learner.fit(X, Y)
        case 1:
            learner.set_params(early_stopping=True, average="ema", optimizer="sgd").fit(X, Y)
        case 2:
            learner.set_params(optimizer="lbfgs").fit(X, Y)
        case 3:
            learner.fit([(X[:100], Y[:100]), (X[100:], Y[100:])])
        case 4:
            with tempfile.TemporaryDirectory() as folder:
                learner.set_params(checkpoint=folder).fit(X, Y)
    learner.predict(X)


def history_bytes(learner):
    """What the records and their numbers take, in Python's blocks of 16 bytes."""
    record = learner.history_[-1]
    sizes = [sys.getsizeof(item) for item in (record, *record.values())]
    return learner.n_iter_ * (8 + sum(size + -size % 16 for size in sizes))


def resident_bytes():
    """Without garbage, and without the free pages that the C library holds on to."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def report(done, history=0):
    threads, files = (len(list(Path("/proc/self", kind).iterdir())) for kind in ("task", "fd"))
    resident = resident_bytes()
    megabytes = (f"{size / 1e6:.1f}" for size in (resident, history, resident - history))
    print("", f"{done:,}", *megabytes, threads, files, "", sep=" | ", flush=True)


def endure(title, count, work, history=lambda: 0):
    print(f"\n | {title} | resident MB | history MB | the rest MB | threads | open files |")
    print(" |---|---|---|---|---|---|")
    report(0)
    for start, stop in itertools.pairwise(np.linspace(0, count, REPORTS + 1, dtype=int).tolist()):
        for number in range(start, stop):
            work(number)
        report(stop, history())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=1000)
    parser.add_argument("--calls", type=int, default=100_000)
    options = parser.parse_args()
    endure("fits", options.fits, fit)
    learner = OnnxClassifier(MLP((32,), standardize=False), learning_rate=1e-3, n_threads=2)

    def step(number):
        rows = slice(number % 200, number % 200 + 1 + number % 31)
        learner.partial_fit(X[rows].copy(), Y[rows], classes=[0, 1, 2])
        if number % 10 == 0:
            learner.predict(X[rows].copy())

    endure("partial_fit calls", options.calls, step, lambda: history_bytes(learner))
    learner = None
    report(options.calls)


if __name__ == "__main__":
    main()
