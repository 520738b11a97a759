"""Logits in pieces give the loss and the gradients of whole ones, as PyTorch computes them."""

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from onnxcustom import LoRA, OnnxLanguageModel
from onnxcustom.compiler import logits
from onnxcustom.passes.memory import output_layer
from onnxcustom.training import LogLoss

from support import normal, parse, watching
from support.decoders import save_built, save_decoder
from support.fitting import PLAIN, classifier, close, same_weights, stored

WORDS = 37
ENDINGS = {
    "plain": ("logits = MatMul(h, w)", lambda h, p: h @ p["w"]),
    "biased": ("z = MatMul(h, w)  logits = Add(z, b)", lambda h, p: h @ p["w"] + p["b"]),
    "tied": ("t = Transpose(table)  logits = MatMul(h, t)", lambda h, p: h @ p["table"].T),
    "capped": (
        "z = MatMul(h, w)  t = Tanh(z)  logits = Mul(t, b)",
        lambda h, p: torch.tanh(h @ p["w"]) * p["b"],
    ),
    "mixing tokens": (
        "z = MatMul(h, w)  logits = CumSum(z, one)",
        lambda h, p: (h @ p["w"]).cumsum(1),
    ),
}
RNG = np.random.default_rng(0)
IDS, TAGS = RNG.integers(0, WORDS, (2, 7, 5))
TAGS[RNG.random(TAGS.shape) < 0.4] = -100
TAGS[4:6] = -100  # a batch with nothing to learn


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(output_layer, "WIDE", 30)
    monkeypatch.setattr(logits, "PIECE", 150)


def tagger(ending):
    arrays = {"table": normal(WORDS, 6), "w": normal(6, WORDS, seed=1), "b": normal(WORDS)}
    arrays = {k: a for k, a in (arrays | {"one": 1}).items() if k == "table" or f" {k})" in ending}
    start = "e = Gather(table, ids)  h = Tanh(e)"
    return parse(
        f"g (int64[N,T] ids) => (float[N,T,{WORDS}] logits) {{ {start} {ending} }}", **arrays
    )


def scans(made):
    return sum(n.op_type == "Scan" for graph, _ in made for n in watching.nodes_in(graph))


@pytest.mark.parametrize(("ending", "smoothing"), [*((e, 0) for e in ENDINGS), ("biased", 0.2)])
def test_a_fit_and_its_validation_follow_pytorch(ending, smoothing):
    text, finish = ENDINGS[ending]
    model, shares = tagger(text), np.array([1, 2, 0, 1, 1, 1, 3], np.float32)
    floats = {k: a for k, a in stored(model).items() if a.dtype == np.float32}
    weights = {k: torch.tensor(a, requires_grad=True) for k, a in floats.items()}

    def loss(rows, shares):
        z = finish(torch.tanh(weights["table"][IDS[rows]]), weights).transpose(1, 2)
        y = torch.tensor(TAGS[rows])
        each = torch.tensor(shares[rows, None]) * (y >= 0)
        losses = F.cross_entropy(z, y, reduction="none", label_smoothing=smoothing)
        return (losses * each).sum() / each.sum().clamp(min=1e-9)

    optimizer = torch.optim.SGD(weights.values(), lr=0.1)
    for start in [0, 2, 4, 6] * 2:
        optimizer.zero_grad()
        loss(slice(start, start + 2), shares).backward()
        optimizer.step()
    ours = classifier(model, batch_size=2, loss=LogLoss(smoothing))
    with watching.sessions() as made:
        ours.fit(IDS, TAGS, shares, X_val=IDS, y_val=TAGS, classes=np.arange(WORDS))
    assert scans(made) == (1 if ending == "mixing tokens" else 3)  # one is that of the steps
    same_weights(ours.weights_, weights)
    close(ours.history_[-1]["val_loss"], loss(slice(None), np.ones(7, np.float32)))


@pytest.mark.parametrize(("kind", "targets"), [("int4", None), ("with past", "*")])
def test_a_decoder_learns_the_same_as_from_whole_logits(kind, targets, tmp_path, monkeypatch):
    folder = (save_built if kind == "int4" else save_decoder)(tmp_path, kind)

    def fit():
        ours = OnnxLanguageModel(LoRA(folder, rank=2, targets=targets), **PLAIN)
        with watching.sessions() as made:
            ours.fit(["w7 w8", "w9", "w10 w11 w12 w13"], ["w20 w21 w22", "w23 w24", "w25"])
        return ours.weights_, scans(made)

    weights, more = fit()
    watching.without_pass(monkeypatch, "logit_gradients")
    expected, fewer = fit()
    assert more == fewer + 1
    same_weights(weights, expected)
