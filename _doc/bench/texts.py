"""Real text of real lengths: the prose that opens each docstring of scikit-learn and SciPy.

It is by the developers of those libraries (BSD 3-Clause), and is read from the installed source.
"""

import ast
import json
import re
from pathlib import Path

import numpy as np
from cases import Case

SECTION = re.compile(r"\n[^\n]+\n *-{3,}")
CORPUS = "docstrings.json"


def write_corpus(path: Path) -> None:
    """Each text once, whatever its length, with the number of its library. Tests are left out."""
    import scipy
    import sklearn

    found = {}
    for label, library in enumerate((sklearn, scipy)):
        root = Path(library.__file__).parent
        for file in sorted(root.rglob("*.py")):
            if "tests" in file.relative_to(root).parts:
                continue
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.FunctionDef | ast.ClassDef):
                    prose = SECTION.split("\n" + (ast.get_docstring(node) or ""))[0]
                    found[" ".join(prose.split())] = label
    path.write_text(json.dumps([pair for pair in found.items() if pair[0]]))


def sample(case: Case, cache: Path) -> tuple[list[str], np.ndarray]:
    """Texts drawn at random, and their labels."""
    corpus = json.loads((cache / CORPUS).read_text())
    texts, labels = zip(*(corpus[i] for i in np.random.default_rng(0).permutation(len(corpus))))
    if case.recompute:  # a word is at least one token
        words, (length,) = " ".join(texts).split(), case.shape
        texts = [" ".join(words[row * length :][:length]) for row in range(case.rows)]
    return list(texts[: case.rows]), np.array(labels[: case.rows])


def tokenize(case: Case, texts: list[str], folder: str) -> list[list[int]]:
    """For PyTorch. A language model also learns to end each text."""
    from tokenizers import Tokenizer

    tokenizer, (limit,) = Tokenizer.from_file(f"{folder}/tokenizer.json"), case.shape
    tokenizer.no_padding()
    tokenizer.enable_truncation(limit)
    end = [tokenizer.token_to_id("<|im_end|>")] if case.kind == "language" else []
    return [(encoded.ids + end)[:limit] for encoded in tokenizer.encode_batch(texts)]


def by_length(case: Case, ids: list[list[int]]) -> np.ndarray:
    """Batches of rows of like length, in a random order."""
    batches = np.argsort([len(row) for row in ids], kind="stable").reshape(-1, case.batch)
    return np.random.default_rng(0).permutation(batches)


def describe(case: Case, cache: Path, folder: str) -> str:
    ids = tokenize(case, sample(case, cache)[0], folder)
    lengths = np.array([len(row) for row in ids])
    padding, grouped = (
        1 - batches.mean() / batches.max(1).mean()
        for batches in (lengths.reshape(-1, case.batch), lengths[by_length(case, ids)])
    )
    return (
        f"{case.name}: {lengths.mean():.0f} tokens a row, {len(set().union(*ids)):,} distinct; "
        f"{padding:.0%} of a batch is padding, or {grouped:.0%} when grouped by length."
    )
