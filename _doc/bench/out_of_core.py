"""The private memory that ``fit`` and ``predict`` need as the data grows. Linux only.

    python _doc/bench/out_of_core.py [folder with 4 GB free]

Each case runs in a process of its own. Private memory is ``RssAnon``: it leaves out the pages of
a mapped file, which the system takes back whenever it needs them.
"""

import multiprocessing
import sys
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from scipy import sparse

from onnxcustom import MLP, OnnxClassifier

COLUMNS, BLOCK, BATCH = 1000, 10_000, 200
ROWS = (100_000, 1_000_000)
SPARSE_COLUMNS, NON_ZEROS, SPARSE_ROWS = 100_000, 50, (10_000, 100_000)


def private_megabytes():
    status = Path("/proc/self/status").read_text()
    return int(status.partition("RssAnon:")[2].split()[0]) * 1024 / 1e6


@contextmanager
def sampled():
    """Gives a list that is filled with the private memory, every two milliseconds."""
    samples, done = [private_megabytes()], threading.Event()

    def sample():
        while not done.wait(0.002):
            samples.append(private_megabytes())

    thread = threading.Thread(target=sample)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def read(path, start, count):
    flat = np.fromfile(path, np.float32, count * COLUMNS, offset=start * COLUMNS * 4)
    return flat.reshape(count, COLUMNS)


def label(X):
    return (X[:, 0] > X[:, 1]).astype(np.int8)


class Batches:
    def __init__(self, path, start, stop):
        self.path, self.starts = path, range(start, stop, BATCH)

    def __iter__(self):
        for start in self.starts:
            X = read(self.path, start, BATCH)
            yield X, label(X)


def memory_map(path, rows):
    X = np.memmap(path, np.float32, "r", shape=(rows, COLUMNS))
    return {"X": X, "y": label(X)}, X


def batches(path, rows):
    edge = rows * 9 // 10
    data = {"X": Batches(path, 0, edge), "X_val": Batches(path, edge, rows), "classes": [0, 1]}
    return data, memory_map(path, rows)[1]


def dask_array(path, rows):
    import dask
    import dask.array as da

    parts = [dask.delayed(read)(path, start, BLOCK) for start in range(0, rows, BLOCK)]
    X = da.concatenate([da.from_delayed(part, (BLOCK, COLUMNS), np.float32) for part in parts])
    return {"X": X, "y": memory_map(path, rows)[0]["y"]}, X


def sparse_matrix(path, rows):
    rng, count = np.random.default_rng(0), rows * NON_ZEROS
    columns = rng.integers(SPARSE_COLUMNS, size=count, dtype=np.int32)
    offsets = np.arange(0, count + 1, NON_ZEROS, dtype=np.int32)
    X = sparse.csr_array((rng.random(count, np.float32), columns, offsets), (rows, SPARSE_COLUMNS))
    return {"X": X, "y": X @ rng.standard_normal(SPARSE_COLUMNS, np.float32) > 0}, X


def measure(case, path, rows):
    """The size of X as a dense array in GB, and the private memory before and at the peak in MB."""
    data, X = case(path, rows)
    learner = OnnxClassifier(
        MLP((16,), standardize=False),
        learning_rate=1e-3,
        batch_size=200 if "y" in data else "auto",  # batches bring their own
        max_iter=1,
        tol=None,
        early_stopping=True,
        random_state=0,
    )
    with sampled() as samples:
        learner.fit(**data).predict(X)
    return rows * X.shape[1] * 4 / 1e9, samples[0], max(samples)


def main():
    cases = [(case, rows) for case in (memory_map, batches, dask_array) for rows in ROWS]
    cases += [(sparse_matrix, rows) for rows in SPARSE_ROWS]
    with tempfile.TemporaryDirectory(dir=sys.argv[1] if sys.argv[1:] else None) as folder:
        path, rng = Path(folder) / "X.bin", np.random.default_rng(0)
        with path.open("wb") as file:
            for _ in range(max(ROWS) // BLOCK):
                rng.random((BLOCK, COLUMNS), np.float32).tofile(file)
        print("| data | rows | X if dense, GB | before, MB | peak, MB | added, MB |")
        print("|---|--:|--:|--:|--:|--:|")
        for case, rows in cases:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                size, before, peak = process.submit(measure, case, path, rows).result()
            figures = f"{rows:,} | {size:g} | {before:.0f} | {peak:.0f} | {peak - before:.0f}"
            print(f"| {case.__name__.replace('_', ' ')} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
