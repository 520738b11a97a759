"""The speed-up of DataParallel on two ranks of one thread each, over a plain fit on one thread.

Run it on a quiet machine: ``python data_parallel.py [--case wide] [--rounds 5]``. Every process
takes batches of the case's size, so two ranks take half as many steps through the same rows.
"""

import argparse
import json
import shutil
import subprocess
import sys
import sysconfig
import time
from statistics import median

import numpy as np
from cases import CASES

from onnxcustom import MLP, OnnxClassifier

EPOCHS, STEPS = 4, 16


def learner_and_data(case):
    X, y = case.data()
    rows = np.arange(STEPS * case.batch) % case.rows
    settings = {"learning_rate": case.rate, "batch_size": case.batch, "max_iter": EPOCHS}
    model = MLP(case.hidden, standardize=False)
    learner = OnnxClassifier(model, tol=None, n_threads=1, random_state=0, **settings)
    return learner, X[rows], y[rows]


def milliseconds(learner):
    """For a step. The first epoch is left out, since it also warms the buffers up."""
    return 1e3 * median(record["step_time"] for record in learner.history_[1:])


def alone(case):
    learner, X, y = learner_and_data(case)
    print(json.dumps({"step alone": milliseconds(learner.fit(X, y))}))


def as_rank(case):
    from mpi4py import MPI

    from onnxcustom.integrations.mpi import DataParallel

    comm, (learner, X, y) = MPI.COMM_WORLD, learner_and_data(case)
    own = slice(comm.rank, None, comm.size)
    fitted = DataParallel(learner).fit(X[own], y[own]).estimator_
    flat, times = np.zeros(sum(w.size for w in fitted.weights_.values()), np.float32), []
    for _ in range(20):
        comm.Barrier()
        began = time.perf_counter()
        comm.Allreduce(MPI.IN_PLACE, flat)
        times.append(1e3 * (time.perf_counter() - began))
    if comm.rank == 0:
        print(json.dumps({"step on two ranks": milliseconds(fitted), "all-reduce": median(times)}))


def compare(case, rounds):
    own = [sys.executable, __file__, "--case", case.name, "--role"]
    mpiexec = shutil.which("mpiexec", path=sysconfig.get_path("scripts")) or "mpiexec"
    results = [
        json.loads(subprocess.check_output([*own, "alone"]))
        | json.loads(subprocess.check_output([mpiexec, "-n", "2", *own, "rank"]))
        for _ in range(rounds)
    ]
    for name in results[0]:
        print(f"{name:18} {median(result[name] for result in results):8.2f} ms")
    gains = [2 * result["step alone"] / result["step on two ranks"] for result in results]
    print(f"{'speed-up':18} {median(gains):8.2f}x  ({min(gains):.2f} to {max(gains):.2f})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    mlps = [name for name, case in CASES.items() if case.kind == "mlp"]
    parser.add_argument("--case", default="wide", choices=mlps)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--role", choices=["alone", "rank"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.role is None:
        compare(CASES[options.case], options.rounds)
    else:
        {"alone": alone, "rank": as_rank}[options.role](CASES[options.case])
