"""Tune all-MiniLM-L6-v2, as downloaded, to find a function's code from a line that describes it.

Needs the extras ``hub`` and ``text``, and no PyTorch. ``--peer`` does the same with
sentence-transformers. The functions are by the developers of scikit-learn and SciPy (BSD 3-Clause),
and are read from the installed source: it trains on SciPy's, and searches scikit-learn's.
"""

import argparse
import ast
import re
from pathlib import Path

import numpy as np
import scipy
import sklearn

from onnxcustom import LoRA, OnnxEmbedder

MODEL = "hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx"
TOKENS, BATCH, RATE = 48, 32, 5e-5


def functions(library, count):
    """Pairs of a docstring's first line and the code without it. No text comes twice."""
    files = sorted(Path(library.__file__).parent.rglob("*.py"))
    pairs, seen = [], set()
    for file in np.random.default_rng(0).permutation(files):
        if {"tests", "externals"}.intersection(file.parts):
            continue
        for node in ast.walk(ast.parse(file.read_bytes())):
            text = isinstance(node, ast.FunctionDef) and ast.get_docstring(node)
            if (
                text
                and len(node.body) > 1
                and re.fullmatch(r"(\S+ ){3,}\S+\.", text.split("\n")[0])
            ):
                node.body, node.decorator_list = node.body[1:], []
                pair = text.split("\n")[0], " ".join(ast.unparse(node).split())
                pairs += [pair] * seen.isdisjoint(pair)
                seen.update(pair)
        if len(pairs) >= count:
            break
    return pairs[:count]


def with_onnxcustom(train, test, lora):
    embedder = OnnxEmbedder(MODEL, max_length=TOKENS, batch_size=BATCH, learning_rate=RATE)
    if lora:  # the same steps in less memory
        embedder.set_params(model=LoRA(MODEL), learning_rate=1e-3, batch_size=16, accumulate=2)
    embedder.set_params(max_iter=0, tol=None, random_state=0).fit(train)
    print(f"before: {embedder.score(test):.3f}")
    embedder.set_params(max_iter=1).fit(train)
    print(f"after: {embedder.score(test):.3f}")


def with_sentence_transformers(train, test):
    import torch
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import evaluation, losses

    queries, documents = (dict(enumerate(column)) for column in zip(*test))
    evaluator = evaluation.InformationRetrievalEvaluator(
        queries, documents, {i: {i} for i in queries}
    )
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
    model.max_seq_length = TOKENS
    print(f"before: {evaluator(model)['cosine_ndcg@10']:.3f}")
    torch.manual_seed(0)
    loss = losses.MultipleNegativesRankingLoss(model.train())
    optimizer = torch.optim.Adam(model.parameters(), RATE)
    for picks in torch.randperm(len(train)).split(BATCH):
        optimizer.zero_grad()
        columns = zip(*(train[i] for i in picks))
        loss([model.preprocess(list(texts)) for texts in columns], None).backward()
        optimizer.step()
    print(f"after: {evaluator(model)['cosine_ndcg@10']:.3f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=384, help="pairs to train on, and to search")
    parser.add_argument("--peer", action="store_true", help="train with sentence-transformers")
    parser.add_argument("--lora", action="store_true", help="train only adapters")
    options = parser.parse_args()
    train, test = functions(scipy, options.rows), functions(sklearn, options.rows)
    print(f"{len(train)} pairs to train on, {len(test)} to search; the score is nDCG@10")
    if options.peer:
        with_sentence_transformers(train, test)
    else:
        with_onnxcustom(train, test, options.lora)


if __name__ == "__main__":
    main()
