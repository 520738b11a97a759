"""What a `Head` with no settings reads, and how it pools that."""

import json

import numpy as np
import onnx
import pytest

from onnxcustom import Head

from support import normal, parse
from support.fitting import classifier, close, labels, regressor
from support.twins import network

WORDS, IDS = normal(9, 4), labels(12, 6, classes=9)
LENGTHS = 1 + labels(12, classes=6)
MASK = (np.arange(6) < LENGTHS[:, None]).astype(np.int64)
TOKENS = np.tanh(WORDS[IDS])
ENCODER = parse(
    """g (int64[N,T] ids, int64[N,T] attention_mask) => (float[N,T,4] last_hidden_state)
    { e = Gather(words, ids) last_hidden_state = Tanh(e) }""",
    words=WORDS,
)
MEAN = (TOKENS * MASK[..., None]).sum(1) / LENGTHS[:, None]


def check_reads(model, X, features, y=None):
    learner = regressor(Head(model), max_iter=0).fit(X, normal(12, 2) if y is None else y)
    head = learner.weights_
    close(learner.predict(X), features @ head["head.weight"] + head["head.bias"])


@pytest.mark.parametrize(
    ("file", "config", "features"),
    [
        ("config.json", {}, MEAN),
        ("config.json", {"model_type": "vit"}, TOKENS[:, 0]),
        ("config.json", {"architectures": ["GPT2LMHeadModel"]}, TOKENS[range(12), LENGTHS - 1]),
        ("1_Pooling/config.json", {"pooling_mode_cls_token": True}, TOKENS[:, 0]),
    ],
    ids=["plain", "class token", "decoder", "sentence-transformers"],
)
def test_tokens_are_pooled_as_the_configuration_says(file, config, features, tmp_path):
    onnx.save(ENCODER, tmp_path / "model.onnx")
    (tmp_path / file).parent.mkdir(exist_ok=True)
    if file != "config.json":
        (tmp_path / "modules.json").write_text('[{"type": "Pooling", "path": "1_Pooling"}]')
    (tmp_path / file).write_text(json.dumps(config))
    check_reads(tmp_path, {"ids": IDS, "attention_mask": MASK}, features)


def test_the_last_token_is_found_behind_padding_on_the_left():
    X = {"ids": IDS, "attention_mask": MASK[:, ::-1].copy()}
    learner = regressor(Head(ENCODER, pooling="last"), max_iter=0).fit(X, normal(12, 2))
    head = learner.weights_
    close(learner.predict(X), TOKENS[:, -1] @ head["head.weight"] + head["head.bias"])


def test_a_target_for_each_token_is_not_pooled():
    X = {"ids": IDS, "attention_mask": MASK}
    check_reads(ENCODER, X, TOKENS, normal(12, 6, 2))
    assert classifier(Head(ENCODER)).fit(X, IDS % 3).predict(X).shape == (12, 6)
    assert classifier(Head(ENCODER)).fit(X, labels(12)).predict(X).shape == (12,)


def test_an_image_is_averaged():
    kernel, images = normal(4, 2, 1, 1), normal(12, 2, 3, 5)
    model = parse("g (float[N,2,H,W] x) => (float[N,4,H,W] z) { z = Conv(x, w) }", w=kernel)
    check_reads(model, images, images.mean((2, 3)) @ kernel[..., 0, 0].T)


def test_a_layer_of_logits_is_replaced_and_an_embedding_is_built_on():
    X, model = normal(12, 4), network()
    w = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    hidden = np.tanh(X @ w["w1"] + w["b1"])
    check_reads(model, X, hidden)
    model.graph.output[0].name = model.graph.node[-1].output[0] = "image_embeds"
    check_reads(model, X, hidden @ w["w2"] + w["b2"])
