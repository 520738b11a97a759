"""The runs behind ``data/released_2``: one of each job, in each form that users store.

``python -m support.released FOLDER``, run with the release 3ef1161, writes that folder.
"""

import contextlib
import json
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx

import onnxcustom as oc
from onnxcustom import training as t

from support import normal, parse, run, texts

QUICK = {"max_iter": 2, "tol": None, "batch_size": 6, "learning_rate": 0.01, "random_state": 0}
ROWS, LABELS = normal(12, 4), np.array(list("abc") * 4)
TEXTS, SENTIMENTS = texts.reviews(12)
PICTURES = np.random.default_rng(0).integers(0, 256, (12, 9, 7, 3), np.uint8)
IDS = np.random.default_rng(0).integers(1, 8, (12, 4)) * (np.arange(4) <= np.c_[0:12] % 4)
STOPPED_AT = 3


def folder(name, model, **settings):
    """A model's folder in the working directory, so that no absolute path is stored."""
    (path := Path(name)).mkdir(exist_ok=True)
    onnx.save(model, path / "model.onnx")
    texts.tokenizer().save(str(path / "tokenizer.json"))
    (path / "tokenizer_config.json").write_text(json.dumps(settings))
    return name


def decoder():
    text = """g (int64[N,T] input_ids) => (float[N,T,16] logits) { e = Gather(words, input_ids)
        ["/mlp/up/MatMul"] h = MatMul(e, up)  a = Tanh(h)
        ["/lm_head/MatMul"] logits = MatMul(a, head) }"""
    model = parse(text, words=normal(16, 4), up=normal(4, 6), head=normal(6, 16))
    return folder("decoder", model, eos_token="[SEP]")


def encoder():
    model = texts.encoder()
    next(node for node in model.graph.node if "query" in node.input).name = "/self/query/MatMul"
    return folder("encoder", model)


def dense(kind="float", dtype=np.float32):
    text = f"""g ({kind}[N,4] x) => ({kind}[N,3] y) {{
        h = Gemm(x, u, b)  a = Tanh(h)  y = MatMul(a, v) }}"""
    weights = {"u": normal(4, 5), "b": normal(5), "v": normal(5, 3)}
    return parse(text, **{name: w.astype(dtype) for name, w in weights.items()})


def convolutional():
    text = """g (float[N,3,6,6] x) => (float[N,4] y) {
        c = Conv(x, k)  r = Relu(c)  p = GlobalAveragePool(r)  y = Flatten(p) }"""
    return parse(text, k=normal(4, 3, 3, 3) / 4)


def judged_otherwise():
    """That release trained its padding row, `scale` and `pick`, and left its class token out."""
    text = """g (int64[2,4] ids) => (float[2,2] y) <int64[3] shape = {2, 1, 4}> {
        e = Gather(words, ids)  first = Expand(token, shape)  all = Concat<axis=1>(first, e)
        f = Cast<to=1>(codes)  w = Mul(f, scale)  h = MatMul(all, w)  a = Tanh(h)
        m = ReduceMean<axes=[1], keepdims=0>(a)  z = MatMul(m, v)  y = MatMul(z, pick) }"""
    return parse(
        text,
        17,
        words=normal(8, 4) * (np.arange(8) > 0)[:, None],
        token=normal(1, 1, 4),
        codes=(40 * normal(4, 6)).astype(np.int8),
        scale=0.01 + abs(normal(1, 6)) / 100,
        v=normal(6, 4),
        pick=np.eye(4, dtype=np.float32)[:, ::2],
    )


def adapted_encoder(**lora):
    return oc.Head(oc.LoRA(encoder(), **lora), pooling="mean")


JOBS = {
    "embedder": lambda **p: (oc.OnnxEmbedder(encoder(), **p), list(zip(TEXTS, TEXTS[2:])), None),
    "language": lambda **p: (oc.OnnxLanguageModel(oc.LoRA(decoder(), rank=2), **p), TEXTS, None),
    "text": lambda **p: (oc.OnnxClassifier(adapted_encoder(rank=2), **p), TEXTS, SENTIMENTS),
    "images": lambda **p: (
        oc.OnnxClassifier(oc.Head(oc.Images(convolutional(), std=0.5, augment=True)), **p),
        PICTURES,
        LABELS,
    ),
    "proximal": lambda **p: (oc.OnnxClassifier(dense(), penalty=t.Proximal(2), **p), ROWS, LABELS),
    "contrastive": lambda **p: (
        oc.OnnxEmbedder(dense(), loss=t.SupervisedContrastive(), **p),
        ROWS,
        LABELS,
    ),
    "mlp": lambda **p: (oc.OnnxClassifier(oc.MLP((3,)), **p), 1 + 2 * ROWS, LABELS),
    "float16": lambda **p: (oc.OnnxRegressor(dense("float16", "e"), **p), ROWS, normal(12, 3)),
    "judged_otherwise": lambda **p: (oc.OnnxRegressor(judged_otherwise(), **p), IDS, normal(12, 2)),
}
UNFINISHED = ("mlp", "text", "judged_otherwise")
"""Their checkpoints are of a fit with default settings."""
STEPS = ("proximal", "mlp", "judged_otherwise")
ADAPTERS = {
    "text": lambda path: oc.OnnxClassifier(adapted_encoder(adapter=path), max_iter=0),
    "language": lambda path: oc.OnnxLanguageModel(oc.LoRA(decoder(), adapter=path), max_iter=0),
}


def answers(learner, X):
    match learner:
        case oc.OnnxLanguageModel():
            return np.array([learner.score([text]) for text in X[:4]])
        case oc.OnnxEmbedder():
            return learner.transform(X if X is ROWS else TEXTS)
    return getattr(learner, "predict_proba", learner.predict)(X)


def _stepped(step, X, y):
    """The step after an update in plain onnxruntime."""
    name, target = (x.name for x in step.model.graph.input if x.name not in step.state)
    y = np.searchsorted(step.classes[target], y) if step.classes else y
    results = run(step.model, step.state | {name: X, target: y})
    step.state.update({key: results[f"{key}_next"] for key in step.state})
    return step


def _write(root):
    expected = {}
    for name, job in JOBS.items():
        learner, X, y = job(**QUICK)
        (root / f"{name}.pkl").write_bytes(pickle.dumps(learner.fit(X, y)))
        expected[name] = answers(learner, X)
        if name in ADAPTERS:
            learner.save_adapter(root / f"{name}.adapter")
        expected[f"{name}.further"] = answers(learner.partial_fit(X, y), X)
        if name in STEPS:
            step = _stepped(job(random_state=0)[0].training_step(X, y), X, y)
            step.save(root / f"{name}.step")
            learner = job(random_state=0)[0].load_state(step, X, y)
            expected[f"{name}.step"] = answers(learner, X)
        if name in UNFINISHED:
            path = root / f"{name}.checkpoint"
            learner = job(random_state=0, checkpoint=t.Checkpoint(path, keep=None))[0].fit(X, y)
            expected[f"{name}.finished"] = answers(learner, X)
            expected[f"{name}.losses"] = np.array(learner.loss_curve_)
            for file in path.iterdir():
                if file.stem not in ("model", f"epoch-{STOPPED_AT:06}"):
                    file.unlink()
            expected[f"{name}.unfinished"] = answers(job()[0].load_checkpoint(path), X)
            (path / "lock").unlink(missing_ok=True)
    np.savez(root / "expected.npz", **expected)


if __name__ == "__main__":
    (target := Path(sys.argv[1]).resolve()).mkdir()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        _write(target)
