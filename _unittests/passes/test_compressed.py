"""Frozen matrices stay compressed while gradients pass through them."""

import numpy as np
import onnx
import pytest

from onnxcustom import LoRA, gradient
from onnxcustom.runtime import Session

from support import normal, parse, quantized
from support.fitting import classifier, labels

WIDTH, DEPTH = 48, 4
X = normal(6, WIDTH)
FORMATS = {
    "4 bits": quantized.nbits,
    "4 bits in QDQ": lambda model: quantized.nbits(model, "QDQ"),
    "dynamic": quantized.dynamic,
    "QDQ": lambda model: quantized.static(model, X),
    "QOperator": lambda model: quantized.static(model, X, "QOperator"),
}


def deep():
    layers = (f"[n{i}] m{i} = MatMul(h{i}, w{i})  h{i + 1} = Tanh(m{i})" for i in range(DEPTH))
    body = " ".join(layers).replace("h0", "x").replace(f"h{DEPTH}", "y")
    weights = {f"w{i}": normal(WIDTH, WIDTH, seed=i) / 7 for i in range(DEPTH)}
    return parse(f"g (float[N, {WIDTH}] x) => (float[N, {WIDTH}] y) {{ {body} }}", **weights)


def graphs_in(graph):
    yield graph
    for inner in (a.g for node in graph.node for a in node.attribute if a.HasField("g")):
        yield from graphs_in(inner)


def check_compressed(model):
    """After the runtime has folded what it can, no matrix is stored or computed ahead in floats."""
    folded = quantized.optimized(model)
    stored = {t.name: t for graph in graphs_in(folded.graph) for t in graph.initializer}
    large = {name for name, t in stored.items() if np.prod(t.dims) >= WIDTH * WIDTH // 2}
    assert large and onnx.TensorProto.FLOAT not in {stored[name].data_type for name in large}
    for node in (node for graph in graphs_in(folded.graph) for node in graph.node):
        assert large.isdisjoint(node.input) or {*node.input} - {*stored, ""}, node


@pytest.mark.parametrize("form", FORMATS)
def test_in_a_fit(form, monkeypatch):
    models, compile_ = [], Session._compile
    monkeypatch.setattr(Session, "_compile", lambda s: models.append(s.model) or compile_(s))
    classifier(LoRA(FORMATS[form](deep()), rank=2), max_iter=1).fit(X, labels(6))
    check_compressed(onnx.load_from_string(max(models, key=len)))


@pytest.mark.parametrize("form", FORMATS)
def test_in_a_gradient(form):
    check_compressed(gradient(FORMATS[form](deep()), "x"))
