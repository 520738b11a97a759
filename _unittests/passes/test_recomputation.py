"""``recompute=True`` learns the same, in less memory."""

import subprocess
import sys
from collections import Counter
from unittest import mock

import numpy as np
import pytest
import torch

from onnxcustom import MLP, Head, LoRA, OnnxLanguageModel
from onnxcustom.graph.builder import nodes_of
from onnxcustom.passes.memory import attention, recomputation

from support import deployed, normal, parse, watching, zoo
from support.decoders import save_built, save_decoder
from support.fitting import PLAIN, classifier, close, labels, regressor, same_weights


@pytest.fixture(autouse=True)
def short_pieces(monkeypatch):
    monkeypatch.setattr(attention, "QUERIES", 3)


def added_by_recompute(estimator, *data):
    """Checks that it changes no result. Gives the operators that it adds."""
    fits = []
    for recompute in (False, True):
        with watching.sessions() as made:
            estimator.set_params(recompute=recompute).fit(*data)
        found = Counter(n.op_type for graph, _ in made for n in watching.nodes_in(graph))
        fits.append((estimator.weights_, estimator.loss_curve_, found))
    (weights, losses, usual), (again, same, more) = fits
    same_weights(again, weights)
    close(same, losses)
    return more - usual


@pytest.mark.parametrize("name", ["resnet", "unet", "gru", "llama"])
def test_architectures(name):
    X = zoo.inputs(name, 6)
    y = normal(*zoo.module(name)(*map(torch.from_numpy, X.values())).shape)
    assert added_by_recompute(regressor(zoo.export(name, False), learning_rate=0.01), X, y)


@pytest.mark.parametrize("precision", ["full", "mixed"])
def test_a_copy_has_the_masks_of_its_original(precision):
    ours = classifier(MLP((9,) * 6, dropout=0.3), precision=precision)
    assert added_by_recompute(ours, normal(10, 5), labels(10))["BitwiseXor"]


def test_running_statistics_move_once():
    layer = """p{0} = MatMul(h{0}, w)  h{1} = Tanh(n{0})
        n{0}, m{0}, v{0} = BatchNormalization <training_mode = 1> (p{0}, s, b, a{0}, c{0})"""
    body = " ".join(layer.format(i, i + 1) for i in range(5))
    running = {f"{kind}{i}": np.ones(4, "f") for kind in "ac" for i in range(5)}
    text = f"g (float[N,4] h0) => (float[N,4] h5) {{ {body} }}"
    ours = regressor(parse(text, w=normal(4, 4), s=normal(4), b=normal(4), **running))
    X, Y = normal(8, 4), normal(8, 4, seed=1)
    usual = ours.fit(X, Y).predict(X)
    assert added_by_recompute(ours, X, Y)["Tanh"]
    close(ours.predict(X), usual)


@pytest.mark.parametrize("kind", ["int4", "with past"])
def test_a_decoder_attends_in_pieces(kind, tmp_path):
    folder = (save_built if kind == "int4" else save_decoder)(tmp_path, kind)
    rows = [list(range(3, 3 + length)) for length in (11, 2, 7, 5, 3)]
    assert added_by_recompute(OnnxLanguageModel(LoRA(folder, rank=2), **PLAIN), rows)["Scan"] >= 4


@pytest.mark.parametrize("batch", [4, 16])  # the larger is cut into groups of like length
def test_an_encoder_attends_in_pieces(batch):
    ours = classifier(Head(deployed.exported_bert(), pooling="mean"), batch_size=batch, max_iter=1)
    assert added_by_recompute(ours, deployed.bert_inputs(18, 8), labels(18))["Scan"] >= 4


def test_the_indices_of_packed_tokens_do_not_tie_the_blocks_together():
    layer = """q{0} = MatMul(h{0}, w)  k{0} = Transpose <perm = [0, 2, 1]> (q{0})
        s{0} = MatMul(q{0}, k{0})  b{0} = Add(s{0}, bias)  p{0} = Softmax(b{0})
        o{0} = MatMul(p{0}, q{0})  m{0} = MatMul(o{0}, w)  h{1} = Tanh(m{0})"""
    body = " ".join(layer.format(i, i + 1) for i in range(8))
    text = f"""g (float[N,T,4] h0, float[N,1,T] bias, float[N,T,1] mask) => (float[N,T,4] y)
        {{ {body}  y = Mul(h8, mask) }}"""
    mask = np.tri(4, 5, 1, "f")
    X = {"h0": normal(4, 5, 4), "bias": (mask[:, None] - 1) * 1e9, "mask": mask[..., None]}
    with mock.patch.object(
        recomputation, "make_control_token", wraps=recomputation.make_control_token
    ) as waits:
        added_by_recompute(regressor(parse(text, w=normal(4, 4) / 2)), X, X["h0"])
    # Each Softmax has a sum in its gradient. The first block waits for those of the later ones.
    sums = [sum(n.op_type == "ReduceSum" for n in nodes_of(c.args)) for c in waits.call_args_list]
    assert sums[-1] - sums[0] > len(sums) + 3  # each signal has a sum too


def test_a_4_bit_decoder_computes_its_gates_again_unasked(tmp_path, monkeypatch):
    ours = OnnxLanguageModel(LoRA(save_built(tmp_path, "int4"), rank=2), **PLAIN)

    def fit():
        with watching.sessions() as made:
            ours.fit([[3, 4, 5, 6], [7, 8]])
        return Counter(n.op_type for graph, _ in made for n in watching.nodes_in(graph))

    found, weights = fit(), ours.weights_
    watching.without_pass(monkeypatch, "cheap_recomputation")
    added = found - fit()
    assert added["Sigmoid"] and not added["MatMulNBits"] and not added["Softmax"]
    same_weights(weights, ours.weights_)


@pytest.mark.parametrize("keys", ["T", 1])
@pytest.mark.parametrize(
    "layer",
    [
        "o = Attention <is_causal = 1> (q, x, x)",
        "t = Transpose <perm = [0, 1, 3, 2]> (x)  s = MatMul(q, t)  biased = Add(s, bias)"
        " p = Softmax(biased)  d = Dropout(p, ratio, on)  o = MatMul(d, x)",
    ],
)
def test_attention_that_is_fused_or_has_dropout(layer, keys):
    text = f"""g (float[N,2,T,4] x, float[N,1,{keys},T] bias) => (float[N,2,T,4] y)
        <float ratio = {{0.3}}, bool on = {{1}}> {{ q = MatMul(x, w)  {layer}  y = Add(o, q) }}"""
    X = {"x": normal(6, 2, 7, 4), "bias": normal(6, 1, 7 if keys == "T" else 1, 7)}
    ours = regressor(parse(text, 23, w=normal(4, 4)))
    assert added_by_recompute(ours, X, normal(6, 2, 7, 4, seed=1))["Scan"]


def test_an_exported_step_recomputes_in_standard_operators():
    X, y = normal(4, 5), labels(4)
    usual, again = (
        classifier(MLP((9,) * 6), recompute=choice).training_step(X, y) for choice in (False, True)
    )
    assert len(again.model.graph.node) > len(usual.model.graph.node)
    assert {node.domain for node in again.model.graph.node} == {""}


def test_it_is_true_or_false():
    with pytest.raises(ValueError, match="recompute must be True or False"):
        classifier(None, recompute="blocks").fit(normal(4, 5), labels(4))


PEAKS = """
import numpy as np
from onnxcustom import MLP, OnnxRegressor
def peak():
    return next(int(x.split()[1]) for x in open("/proc/self/status") if x.startswith("VmHWM"))
X = np.ones((40_000, 4), "f")
for rows, recompute in ((10, True), (40_000, True), (40_000, False)):
    OnnxRegressor(
        MLP((32,) * 48, standardize=False), learning_rate=1e-3,
        batch_size=rows, max_iter=1, tol=None, n_threads=1, recompute=recompute
    ).fit(X[:rows], X[:rows, 0])
    print(peak())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_deep_model_takes_far_less_memory():
    printed = subprocess.run([sys.executable, "-c", PEAKS], capture_output=True, check=True).stdout
    idle, again, usual = map(int, printed.split())
    assert again - idle < 0.6 * (usual - idle)
