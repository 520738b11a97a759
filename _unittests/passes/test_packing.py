"""Skipping the tokens that nothing reads changes no result, and no gradient."""

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from onnxcustom import Head, OnnxRegressor
from onnxcustom.passes.packing.groups import MIN_ROWS

from support import normal, parse, watching, zoo
from support.fitting import close, regressor, same_weights, torch_fit, torch_run

LENGTH, ROWS = 7, 2 * MIN_ROWS + 2
"""The last batch has fewer rows than there are groups."""
SIZES = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
SIZES |= {"intermediate_size": 24, "initializer_range": 0.3}
ENCODERS = {
    "bert": lambda: transformers.BertConfig(attn_implementation="sdpa", **SIZES),
    "llama": lambda: transformers.LlamaConfig(num_key_value_heads=2, use_cache=False, **SIZES),
    "mpnet": lambda: transformers.MPNetConfig(**SIZES),  # it learns a bias for each distance
}


def padded():
    """Padding on the right, but for a row with it on the left, one with a hole, and a full one."""
    rng = np.random.default_rng(0)
    mask = (np.arange(LENGTH) < rng.integers(1, LENGTH, (ROWS, 1))).astype(np.int64)
    mask[1], mask[2, :3], mask[3] = mask[1, ::-1], [1, 0, 1], 1
    return {"ids": rng.integers(2, 20, (ROWS, LENGTH)), "attention_mask": mask}


X, Y = padded(), normal(ROWS, 16)


class Pooled(nn.Module):
    def __init__(self, name, pooling):
        super().__init__()
        self.pooling = pooling
        if name in ENCODERS:
            self.encoder, self.words = transformers.AutoModel.from_config(ENCODERS[name]()), None
        else:  # with its heads folded into the batch, and the tokens first
            self.encoder, self.words = nn.TransformerEncoderLayer(16, 4, 24), nn.Embedding(20, 16)

    def forward(self, ids, mask):
        if self.words is None:
            x = self.encoder(input_ids=ids, attention_mask=mask)[0]
        else:
            x = self.encoder(self.words(ids.T), src_key_padding_mask=mask == 0).transpose(0, 1)
        if self.pooling == "first":
            return x[:, 0]
        return (x * mask[..., None].float()).sum(1) / mask.sum(1, keepdim=True)


def operators(made):
    return [node.op_type for graph, _ in made for node in watching.nodes_in(graph)]


@pytest.mark.parametrize(
    ("name", "pooling"),
    [("bert", "first"), ("llama", "mean"), ("mpnet", "mean"), ("torch", "first")],
)
def test_a_fit_and_its_predictions_are_those_of_pytorch(name, pooling):
    torch.manual_seed(0)
    module = Pooled(name, pooling).eval()
    axes = ("batch",) if name == "torch" else ("batch", "tokens")
    model = zoo.to_onnx(module, {k: v[:2] for k, v in X.items()}, False, axes)
    learner = regressor(model, optimizer="sgd", learning_rate=0.05, batch_size=MIN_ROWS, max_iter=1)
    with watching.sessions() as training:
        learner.fit(X, Y)
    with watching.sessions() as predicting:
        found = learner.predict(X)
    assert {"NonZero", "TopK"} <= {*operators(training)} and "NonZero" in operators(predicting)
    assert operators(training).count("Softmax") == 3 * operators(predicting).count("Softmax")

    optimizer = torch.optim.SGD(module.parameters(), 0.05)
    torch_fit(module, optimizer, X, Y, nn.functional.mse_loss, epochs=1, batch_size=MIN_ROWS)
    close(found, torch_run(module, X), 1e-3)


def attention(bias="Mul(off, low)", pooled="Mul(h, column)", weights="Identity(p)", extra=""):
    text = f"""g (int64[N,T] ids, int64[N,T] attention_mask) => (float[N,16] y) {{
        m = Cast <to = 1> (attention_mask)  column = Unsqueeze(m, last)  row = Unsqueeze(m, middle)
        off = Sub(one, row)  bias = {bias}
        x = Gather(table, ids)  q = MatMul(x, wq)  k = MatMul(x, wk)  v = MatMul(x, wv)
        keys = Transpose <perm = [0, 2, 1]> (k)  scores = MatMul(q, keys)  z = Add(scores, bias)
        p = Softmax(z)  a = {weights}  mixed = MatMul(a, v)  h = MatMul(mixed, wo)  {extra}
        kept = {pooled}  y = ReduceSum <keepdims = 0> (kept, middle)
    }}"""
    learned = {f"w{name}": 0.3 * normal(16, 16, seed=i) for i, name in enumerate("qkvo")}
    numbers = {"one": 1, "low": -1e4, "mild": -2, "ratio": 0.25}
    known = {name: np.float32(number) for name, number in numbers.items()}
    known |= {"last": [2], "middle": [1], "on": np.array(True), "table": normal(20, 16)}
    return parse(text, **learned, **{k: v for k, v in known.items() if k in text})


@pytest.mark.parametrize(
    "model",
    [
        attention(),
        attention(weights="Dropout(p, ratio, on)"),
        attention(bias="Mul(off, mild)"),
        attention(pooled="Identity(h)"),
        attention(weights="Add(p, ratio)"),
        attention(extra="all = ReduceMean(h, middle)  c = Sub(h, all)", pooled="Mul(c, column)"),
        attention(extra="s = ReduceSum(scores, last)  c = Add(h, s)", pooled="Mul(c, column)"),
    ],
    ids=[
        "masked",
        "dropout",
        "a mild bias hides no key",
        "the pooling reads the padding",
        "hidden keys get some weight after all",
        "tokens meet outside attention",
        "the scores are read elsewhere",
    ],
)
def test_padding_is_skipped_only_where_it_has_no_effect(model, monkeypatch):
    rows = X | {"attention_mask": X["attention_mask"] * (np.arange(ROWS) != 4)[:, None]}

    def fit():
        learner = regressor(model, optimizer="sgd", learning_rate=1e-4, batch_size=MIN_ROWS)
        return learner.fit(rows, Y), learner.predict(rows)

    packed, found = fit()
    watching.without_pass(monkeypatch, "packing")
    watching.without_pass(monkeypatch, "inference_packing")
    plain, expected = fit()
    same_weights(packed.weights_, plain.weights_, 1e-5)
    close(packed.loss_curve_, plain.loss_curve_, 1e-5)
    close(found, expected, 1e-3)


def test_a_frozen_trunk_is_still_run_once():
    learner = OnnxRegressor(Head(attention()), trainable="head.*", max_iter=2, tol=None)
    with watching.sessions() as made:
        learner.fit(X, Y)
    each = [operators([session]) for session in made]
    assert ["Softmax" in found for found in each if "Scan" in found] == [False]
    assert any("NonZero" in found for found in each)
