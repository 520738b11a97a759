"""A grid search over a head on a frozen MiniLM, against encoding once and searching a linear model.

    python _doc/bench/search.py [--threads N] [entrant ...]

Each entrant runs in a new process, and its time includes its imports and the loading of the model.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import texts
from cases import CASES
from files import CACHE, download

REPOSITORY, FILE = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"
CASE = replace(CASES["minilm-text"], rows=300)
LENGTH, FOLDS = 512, 3


def encode_once(X: list[str], y: np.ndarray, threads: int) -> float:
    import onnxruntime
    from sklearn.linear_model import LogisticRegression
    from sklearn.model_selection import GridSearchCV
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(download(REPOSITORY, "tokenizer.json")))
    tokenizer.enable_truncation(LENGTH)
    tokenizer.enable_padding()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(download(REPOSITORY, FILE), options)
    features, order = np.empty((len(X), 384)), np.argsort([len(text) for text in X])
    for batch in np.array_split(order, len(X) // 16):  # of like length, so with little padding
        encoded = tokenizer.encode_batch([X[i] for i in batch])
        ids, mask = np.array([[e.ids for e in encoded], [e.attention_mask for e in encoded]])
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        tokens = session.run(None, feeds)[0] * mask[..., None]
        features[batch] = tokens.sum(1) / mask.sum(1, keepdims=True)
    grid = {"C": np.logspace(-2, 3, 6)}
    return (
        GridSearchCV(LogisticRegression(max_iter=1000), grid, cv=FOLDS).fit(features, y).best_score_
    )


def search_a_head(X: list[str], y: np.ndarray, threads: int) -> float:
    from sklearn.model_selection import GridSearchCV

    from onnxcustom import Head, OnnxClassifier

    settings = {"n_threads": threads, "random_state": 0}
    head = OnnxClassifier(Head(f"hf://{REPOSITORY}/{FILE}"), trainable="head.*", **settings)
    grid = {"learning_rate": [3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 1e-1]}
    return GridSearchCV(head, grid, cv=FOLDS, error_score="raise").fit(X, y).best_score_


ENTRANTS = {"encode-once": encode_once, "onnxcustom": search_a_head}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entrants", nargs="*", default=list(ENTRANTS))
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--here", action="store_true", help="run one entrant in this process")
    arguments = parser.parse_args()
    if arguments.here:
        score = ENTRANTS[arguments.entrants[0]](*texts.sample(CASE, CACHE), arguments.threads)
        print(json.dumps([time.process_time(), score]))
        return
    CACHE.mkdir(parents=True, exist_ok=True)
    if not (CACHE / texts.CORPUS).exists():
        texts.write_corpus(CACHE / texts.CORPUS)
    download(REPOSITORY, "config.json", "tokenizer.json", FILE)
    print("| entrant | seconds | CPU seconds | best accuracy |\n|---|---|---|---|")
    for name in arguments.entrants:
        command = [sys.executable, __file__, name, "--here", f"--threads={arguments.threads}"]
        began = time.perf_counter()
        job = subprocess.run(command, capture_output=True, text=True)
        if job.returncode:
            raise SystemExit(f"{name} failed:\n{job.stderr}")
        seconds, (cpu, score) = time.perf_counter() - began, json.loads(job.stdout)
        print(f"| {name} | {seconds:.1f} | {cpu:.1f} | {score:.3f} |", flush=True)


if __name__ == "__main__":
    main()
