"""The files that onnxruntime's own tools write: trained, exported, and served by those tools."""

import numpy as np
import onnx
import onnxruntime_genai as genai
import pytest
import torch

from onnxcustom import Head, LoRA, OnnxClassifier, gradient

from support import deployed, normal, run
from support.deployed import generated

TEXTS = np.array([[1, 5, 9, 13, 17, 21], [1, 6, 30, 8, 0, 0], [1, 7, 40, 41, 3, 0]])
TOKENS = {"input_ids": TEXTS, "attention_mask": (TEXTS > 0).astype(np.int64)}
NEXT = np.where(np.roll(TEXTS, -1, 1) > 1, np.roll(TEXTS, -1, 1), -100)


@pytest.fixture(scope="module")
def reciter():
    """The 4-bit Llama, taught to continue each text from its first two tokens."""
    learner = OnnxClassifier(
        LoRA(deployed.llama_by_genai("int4")),
        output="logits",
        learning_rate=0.01,
        max_iter=40,
        tol=None,
        random_state=0,
    )
    return learner.fit(TOKENS, NEXT)


def test_genai_generates_what_the_4_bit_llama_was_taught(reciter, tmp_path):
    original = deployed.llama_by_genai("int4")
    reciter.export(tmp_path)
    assert {p.name for p in tmp_path.iterdir()} == {p.name for p in original.iterdir()}
    before, after = (genai.Model(str(folder)) for folder in (original, tmp_path))
    for text in (row[row > 0].tolist() for row in TEXTS):
        assert generated(before, text[:2], len(text)) != text
        assert generated(after, text[:2], len(text)) == text
    old, new = (onnx.load(folder / "model.onnx").graph for folder in (original, tmp_path))
    stored = {tensor.name: tensor.raw_data for tensor in new.initializer}
    assert all(stored[tensor.name] == tensor.raw_data for tensor in old.initializer)


def test_genai_switches_an_adapter_on(reciter, tmp_path):
    untrained = OnnxClassifier(reciter.model, output="logits", max_iter=0).fit(TOKENS, NEXT)
    untrained.export(tmp_path, adapters="inputs")
    reciter.save_adapter(tmp_path / "texts.onnx_adapter")
    adapters = genai.Adapters(model := genai.Model(str(tmp_path)))
    adapters.load(str(tmp_path / "texts.onnx_adapter"), "texts")
    text = TEXTS[0].tolist()
    assert generated(model, text[:2], 6) != text
    assert generated(model, text[:2], 6, (adapters, "texts")) == text


def test_the_builders_llama_has_pytorchs_gradients_on_a_padded_batch():
    module, path = deployed.llama(), deployed.llama_by_genai("fp32")
    g = normal(3, 6, deployed.WORDS) * TOKENS["attention_mask"][..., None].astype(np.float32)
    module(**{k: torch.tensor(x) for k, x in TOKENS.items()}).logits.backward(torch.tensor(g))
    empty = np.zeros((3, 2, 0, 16), np.float32)
    past = {f"past_key_values.{i}.{part}": empty for i in (0, 1) for part in ("key", "value")}
    found = run(gradient(path, outputs="logits"), TOKENS | past | {"logits_grad": g})
    attention = module.model.layers[0].self_attn
    joined = torch.cat([getattr(attention, f"{part}_proj").weight.grad for part in "qkv"])
    np.testing.assert_allclose(
        found["model.layers.0.attn.qkv_proj.MatMul.weight_grad"], joined.T, atol=1e-4
    )
    assert "cos_cache_grad" not in found


def test_the_optimized_bert_trains_as_the_plain_one_does():
    X, y = deployed.bert_inputs(12, 6), np.arange(12) % 3
    plain, optimized = (
        OnnxClassifier(
            Head(model, pooling="mean"), optimizer="sgd", max_iter=3, tol=None, random_state=0
        )
        .set_params(learning_rate=0.1)
        .fit(X, y)
        for model in (deployed.exported_bert(), deployed.optimized_bert())
    )
    assert sum(w.size for w in plain.weights_.values()) == sum(
        w.size for w in optimized.weights_.values()
    )
    exported = optimized.to_onnx()
    assert {"Attention", "EmbedLayerNormalization"} < {n.op_type for n in exported.graph.node}
    np.testing.assert_allclose(run(exported, X)["probabilities"], plain.predict_proba(X), atol=1e-4)
