"""Fine-tune all-MiniLM-L6-v2, as downloaded, to tell which library a docstring comes from.

Needs ``huggingface_hub`` and ``tokenizers``, and no PyTorch. The texts are the first paragraphs of
the docstrings in the installed NumPy, SciPy, scikit-learn and ONNX.
"""

import argparse
import ast
import importlib.util
import json
from pathlib import Path

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from onnxcustom import Head, LoRA, OnnxClassifier

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
LIBRARIES = ("numpy", "scipy", "sklearn", "onnx")
TOKENS = 32


def paragraphs(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            words = (ast.get_docstring(node) or "").partition("\n\n")[0].split()
            if len(words) >= 5:
                yield " ".join(words)


def docstrings(rows):
    """Texts and their libraries, to train on and to test on. No file or text is in both."""
    rng, seen, train, test = np.random.default_rng(0), set(), [], []
    for library in LIBRARIES:
        folder = Path(importlib.util.find_spec(library).origin).parent
        files = sorted(
            f for f in folder.rglob("*.py") if "tests" not in f.relative_to(folder).parts
        )
        remaining = iter(rng.permutation(files))
        for part, count in ((test, rows // 2), (train, rows)):
            texts = []
            for file in remaining:
                # At most 20 from a file, so that no large one stands for its whole library.
                texts += [text for text in dict.fromkeys(paragraphs(file)) if text not in seen][:20]
                seen.update(texts)
                if len(texts) >= count // len(LIBRARIES):
                    break
            part += [(text, library) for text in texts[: count // len(LIBRARIES)]]
    return zip(*train), zip(*test)


def encode(texts):
    """An array for each of the model's inputs."""
    settings = json.loads(Path(hf_hub_download(REPOSITORY, "tokenizer.json")).read_bytes())
    settings["truncation"]["max_length"], settings["padding"]["strategy"] = TOKENS, "BatchLongest"
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0 on
        tokenizer = tokenizer.compile()
    encoded = tokenizer.encode_batch(list(texts))
    return {
        "input_ids": np.array([e.ids for e in encoded]),
        "attention_mask": np.array([e.attention_mask for e in encoded]),
        "token_type_ids": np.array([e.type_ids for e in encoded]),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1200, help="texts to train on")
    (texts, y), (test_texts, y_test) = docstrings(parser.parse_args().rows)
    X, X_test = encode(texts), encode(test_texts)
    print(f"{len(y)} texts to train on, {len(y_test)} to test on")

    path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    model = Head(LoRA(path, rank=8), pooling="mean", mask="attention_mask")
    learner = OnnxClassifier(model, batch_size=32, tol=None, warm_start=True, random_state=0)

    # First the head alone. The frozen encoder runs once, however many epochs there are.
    learner.set_params(trainable="head.*", learning_rate=3e-3, max_iter=30).fit(X, y)
    print(f"before: {learner.score(X_test, y_test):.3f}")

    # Then the head and the adapters together.
    learner.set_params(trainable=None, learning_rate=1e-3, max_iter=3).fit(X, y)
    session = onnxruntime.InferenceSession(learner.to_onnx().SerializeToString())
    (predicted,) = session.run(["label"], X_test)
    print(f"after: {np.mean(predicted == y_test):.3f}")


if __name__ == "__main__":
    main()
