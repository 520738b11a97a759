"""Fine-tune all-MiniLM-L6-v2, as downloaded, to tell a sentence from its shuffled words.

Needs ``huggingface_hub`` and ``tokenizers``, and no PyTorch. The sentences are by the developers of
scikit-learn and SciPy (BSD 3-Clause), and are read from the installed source of those libraries.
With ``--file`` it trains a quantized or a fused file, and tests the export in that same format.
"""

import argparse
import json
import re
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
import scipy
import sklearn
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from onnxcustom import Head, LoRA, OnnxClassifier

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
SENTENCE = re.compile(r'(?<=[."] )[A-Z][a-z]*(?: [a-z]+){5,11}(?=\. )')
TOKENS = 14


def sentences():
    """Those of 6 to 12 plain words, each once."""
    found = set()
    for library in (sklearn, scipy):
        for file in Path(library.__file__).parent.rglob("*.py"):
            found.update(SENTENCE.findall(" ".join(file.read_text("utf-8").split())))
    return sorted({sentence.lower() for sentence in found})


def labelled(texts, rng):
    """Every second text has its words shuffled."""
    labels = np.resize(["in order", "shuffled"], len(texts))
    shuffled = [" ".join(rng.permutation(text.split())) for text in texts]
    return np.where(labels == "shuffled", shuffled, texts).tolist(), labels


def encode(texts):
    """An array for each of the model's inputs."""
    settings = json.loads(Path(hf_hub_download(REPOSITORY, "tokenizer.json")).read_bytes())
    settings["truncation"]["max_length"], settings["padding"]["strategy"] = TOKENS, "BatchLongest"
    tokenizer = Tokenizer.from_str(json.dumps(settings))
    if hasattr(tokenizer, "compile"):  # from tokenizers 1.0 on
        tokenizer = tokenizer.compile()
    encoded = tokenizer.encode_batch(texts)
    return {
        "input_ids": np.array([e.ids for e in encoded]),
        "attention_mask": np.array([e.attention_mask for e in encoded]),
        "token_type_ids": np.array([e.type_ids for e in encoded]),
    }


def model_file(kind, folder):
    """One that is published, or one that a tool of onnxruntime makes of the float file."""
    if kind == "int8":
        return hf_hub_download(REPOSITORY, "onnx/model_quantized.onnx")
    path, made = hf_hub_download(REPOSITORY, "onnx/model.onnx"), str(Path(folder, "model.onnx"))
    if kind == "4-bit":
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantizer = MatMulNBitsQuantizer(path, block_size=32)
        quantizer.process()
        quantizer.model.save_model_to_file(made)
    elif kind == "fused":
        from onnxruntime.transformers.optimizer import optimize_model

        optimize_model(path, "bert", num_heads=12, hidden_size=384).save_model_to_file(made)
    return path if kind == "float" else made


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1000, help="sentences to train on")
    parser.add_argument("--file", choices=["float", "int8", "4-bit", "fused"], default="float")
    options, rng = parser.parse_args(), np.random.default_rng(0)
    rows, folder = options.rows, tempfile.TemporaryDirectory()
    texts, labels = labelled(rng.permutation(sentences())[: rows + rows // 2], rng)
    X, y, X_test, y_test = encode(texts[:rows]), labels[:rows], encode(texts[rows:]), labels[rows:]
    print(f"{len(y)} sentences to train on, {len(y_test)} to test on")

    path = model_file(options.file, folder.name)
    model = Head(LoRA(path, rank=8), pooling="mean", mask="attention_mask")
    learner = OnnxClassifier(model, batch_size=16, tol=None, warm_start=True, random_state=0)

    # First the head alone. The frozen encoder runs once, however many epochs there are.
    learner.set_params(trainable="head.*", learning_rate=3e-3, max_iter=30).fit(X, y)
    print(f"before: {learner.score(X_test, y_test):.3f}")

    # Then the head and the adapters together.
    learner.set_params(trainable=None, learning_rate=1e-3, max_iter=2).fit(X, y)
    export = learner.to_onnx().SerializeToString()
    session = onnxruntime.InferenceSession(export)
    (predicted,) = session.run(["label"], X_test)
    print(f"after: {np.mean(predicted == y_test):.3f}")
    print(f"export: {len(export) / 1e6:.0f} MB")
    folder.cleanup()


if __name__ == "__main__":
    main()
