"""Encoder-decoders as optimum exports them, against transformers, and served by optimum again."""

import copy
import json
import pickle
import shutil

import jiwer
import numpy as np
import onnx
import pytest
import torch
from onnxruntime.quantization import QuantType, quantize_dynamic
from optimum import onnxruntime as optimum
from PIL import Image

from onnxcustom import Head, LoRA, OnnxSeq2Seq
from onnxcustom.compiler import trunk
from onnxcustom.compiler.trunk import Trunk
from onnxcustom.exceptions import UnsupportedModelError

from support import encoder_decoders
from support.fitting import PLAIN, same_weights

RNG = np.random.default_rng(0)
TEXTS = ["the cat", "a dog runs far", "hi", "sun and moon"]
X = {
    "t5": TEXTS,
    "bart": TEXTS,
    "whisper": np.float32(RNG.normal(size=(4, 80, 1)) + RNG.normal(size=(4, 80, 3000)) / 4),
    "trocr": list(RNG.integers(0, 255, (4, 16, 16, 3), np.uint8)),
}
Y = ["le chat", "un chien", "salut", "soleil"]
SERVERS = {"whisper": optimum.ORTModelForSpeechSeq2Seq, "trocr": optimum.ORTModelForVision2Seq}
LEARNING = {"max_iter": 40, "learning_rate": 0.01, "random_state": 0}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root, known = tmp_path_factory.mktemp("seq2seq"), {}

    def get(kind):
        if kind not in known:
            known[kind] = root / kind, *encoder_decoders.by_optimum(kind, root / kind)
        return known[kind]

    return get


def inputs_of(kind, parts):
    if kind == "whisper":
        return {"input_features": torch.tensor(X[kind])}
    if kind == "trocr":
        return dict(parts[1](list(map(Image.fromarray, X[kind])), return_tensors="pt"))
    return dict(parts[0](TEXTS, padding=True, return_tensors="pt"))


def labels_of(kind, tokenizer):
    rows = [ids if kind != "whisper" else [30, 33, 34, *ids, 27] for ids in tokenizer(Y).input_ids]
    return torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, rows)), True, -100)


def written(server, kind, parts, **settings):
    ids = server.generate(**inputs_of(kind, parts), **settings)
    return [text.strip() for text in parts[0].batch_decode(ids, skip_special_tokens=True)]


def served(kind, folder, **how):
    return SERVERS.get(kind, optimum.ORTModelForSeq2SeqLM).from_pretrained(folder, **how)


def only(folder, target, *names):
    """Copy a folder with some of its decoders."""
    unwanted = [p.name for p in folder.glob("decoder*.onnx") if p.stem not in names]
    return shutil.copytree(folder, target, ignore=lambda *_: unwanted)


@pytest.mark.parametrize("kind", X)
def test_the_loss_and_the_steps_are_those_of_transformers_in_every_copy(kind, made, tmp_path):
    folder, model, parts = made(kind)
    model, inputs, labels = copy.deepcopy(model), inputs_of(kind, parts), labels_of(kind, parts[0])
    before = {name: w.detach().clone() for name, w in model.named_parameters()}
    losses, start = [], model.config.decoder_start_token_id
    tokens = torch.nn.functional.pad(labels[:, :-1].clamp(min=0), (1, 0), value=start)
    if kind == "whisper":
        model.model.encoder.embed_positions.requires_grad_(False)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        logits = model(**inputs, decoder_input_ids=tokens).logits
        losses.append(torch.nn.functional.cross_entropy(logits.mT, labels))
        losses[-1].backward()
        optimizer.step()
    fitted = OnnxSeq2Seq(folder, **PLAIN, language="fr" if kind == "whisper" else None).fit(
        X[kind], Y
    )
    np.testing.assert_allclose(fitted.loss_curve_, torch.stack(losses).detach(), 1e-4)
    ours = list(fitted.weights_.values())
    for name, weight in model.named_parameters():
        step = (weight - before[name]).abs().max().item()
        views = [weight.detach().numpy(), weight.detach().numpy().T]
        gaps = (abs(w - x).max() for w in ours for x in views if w.shape == x.shape)
        assert step < 1e-6 or min(gaps) < 1e-2 * step + 1e-7, name

    fitted.export(tmp_path)
    assert {*tmp_path.glob("*.onnx")} == {tmp_path / file.name for file in folder.glob("*.onnx")}
    how = {"return_dict_in_generate": True, "output_logits": True, "min_new_tokens": 4}
    how |= {"max_new_tokens": 4} | ({"language": "fr"} if kind == "whisper" else {})
    expected = torch.stack(model.generate(**inputs, **how).logits)
    for merged, cached in ((True, True), (False, True), (False, False)):
        server = served(kind, tmp_path, use_merged=merged, use_cache=cached)
        found = server.generate(**inputs, **how, use_cache=cached).logits
        np.testing.assert_allclose(torch.stack(found), expected, atol=2e-3)


@pytest.mark.parametrize("kind", X)
@pytest.mark.parametrize(
    "decoders",
    [["decoder_model"], ["decoder_model_merged"], ["decoder_model", "decoder_with_past_model"]],
)
def test_predict_writes_what_transformers_does(kind, decoders, made, tmp_path):
    """For Whisper that includes detecting the language, and for BART the penalties."""
    folder, model, parts = made(kind)
    untrained = OnnxSeq2Seq(only(folder, tmp_path / "some", *decoders), max_iter=0).fit(X[kind])
    expected = written(model, kind, parts)
    assert untrained.predict(X[kind]) == expected
    assert untrained.predict(X[kind][2:3]) == expected[2:3]
    assert untrained.score(X[kind], Y) == pytest.approx(1 - jiwer.cer(Y, expected))


@pytest.mark.parametrize("kind", X)
def test_lora_is_served_and_opens_again(kind, made, tmp_path):
    folder, _, parts = made(kind)
    source = only(folder, tmp_path / "merged", "decoder_model_merged")
    fitted = OnnxSeq2Seq(LoRA(source, 4), **LEARNING).fit(X[kind], Y)
    assert all("lora_" in name for name in fitted.weights_)
    assert fitted.loss_curve_[-1] < 0.7 * fitted.loss_curve_[0]
    for _ in range(2):
        fitted.export(out := tmp_path / "tuned")
    onnx.checker.check_model(out / "decoder_model_merged.onnx")
    texts = fitted.predict(X[kind])
    assert written(served(kind, out), kind, parts) == texts
    fitted.save_adapter(tmp_path / "adapter")
    for model in (out, fitted, LoRA(source, adapter=tmp_path / "adapter")):
        assert OnnxSeq2Seq(model, max_iter=0).fit(X[kind], Y).predict(X[kind]) == texts
    assert pickle.loads(pickle.dumps(fitted)).predict(X[kind]) == texts


@pytest.mark.parametrize("recipe", [LoRA, str])
@pytest.mark.parametrize("decoders", [["_model_merged"], ["_model", "_with_past_model"]])
def test_quantized_files_beside_the_float_ones(recipe, decoders, made, tmp_path):
    folder, _, parts = made("t5")
    source = shutil.copytree(folder, tmp_path / "source")
    for stem in ("encoder_model", *(f"decoder{name}" for name in decoders)):
        quantize_dynamic(
            *(source / f"{stem}{end}.onnx" for end in ("", "_quantized")),
            **{"weight_type": QuantType.QUInt8, "extra_options": {"EnableSubgraph": True}},
        )
    chosen = recipe(source / "encoder_model_quantized.onnx")
    fitted = OnnxSeq2Seq(chosen, **LEARNING | {"max_iter": 80}).fit(TEXTS, Y)
    assert fitted.loss_curve_[-1] < 0.5 * fitted.loss_curve_[0]
    with pytest.raises(FileExistsError, match="would keep the old weights"):
        fitted.export(source)
    fitted.export(out := tmp_path / "tuned")
    assert all("_quantized" in file.name for file in out.glob("*.onnx"))
    server = served("t5", out, use_merged=len(decoders) == 1)
    rows = (server.generate(**parts[0]([text], return_tensors="pt"))[0] for text in TEXTS)
    assert [parts[0].decode(ids, True).strip() for ids in rows] == fitted.predict(TEXTS)


@pytest.mark.parametrize("kind", ["whisper", "t5"])
def test_a_frozen_encoder_runs_once_for_all_epochs(kind, made, monkeypatch):
    folder, calls, real = made(kind)[0], [], Trunk.__call__
    monkeypatch.setattr(Trunk, "__call__", lambda *x: calls.append(found := real(*x)) or found)
    params = PLAIN | {"frozen": "/encoder/*", "max_iter": 3}
    cached = OnnxSeq2Seq(folder, **params).fit(X[kind], Y)
    assert len(calls) == 1 and calls[0].compute is None
    assert not any(name.startswith("encoder") for name in cached.weights_)
    monkeypatch.setattr(trunk, "_is_heavy", lambda node: False)
    same_weights(cached.weights_, OnnxSeq2Seq(folder, **params).fit(X[kind], Y).weights_, 1e-3)


def test_a_checkpoint_resumes_with_all_the_files(made, tmp_path):
    folder = made("bart")[0]
    whole = OnnxSeq2Seq(folder, **PLAIN).fit(TEXTS, Y)
    OnnxSeq2Seq(folder, **PLAIN | {"max_iter": 1}, checkpoint=tmp_path / "run").fit(TEXTS, Y)
    resumed = OnnxSeq2Seq(folder, **PLAIN, checkpoint=tmp_path / "run").fit(TEXTS, Y)
    same_weights(resumed.weights_, whole.weights_, 0)
    resumed.export(tmp_path / "out")
    assert len([*tmp_path.glob("out/*.onnx")]) == 4


def test_the_configuration_is_changed_where_it_would_forbid_the_targets(made, tmp_path):
    folder, _, parts = made("whisper")
    y = ["a baby", "zebra and a baby by the way", "", "be"]  # b and z are suppressed
    fitted = OnnxSeq2Seq(folder, language="de", **LEARNING | {"max_iter": 150}).fit(X["whisper"], y)
    fitted.export(tmp_path)
    assert (
        written(served("whisper", tmp_path), "whisper", parts) == fitted.predict(X["whisper"]) == y
    )
    assert json.loads((tmp_path / "generation_config.json").read_text())["language"] == "de"


def test_later_calls_change_the_configuration_too_and_the_source_may_be_replaced(made, tmp_path):
    folder, _, parts = made("bart")
    source, y = (
        shutil.copytree(folder, tmp_path / "bart"),
        ["banana", "the quick brown fox", *Y[2:]],
    )
    fitted = OnnxSeq2Seq(source, **LEARNING | {"max_iter": 1}, warm_start=True).fit(
        TEXTS, ["abc"] * 4
    )
    assert fitted.set_params(max_iter=200).fit(TEXTS, y).predict(TEXTS) == y
    fitted.export(source)
    assert written(served("bart", source), "bart", parts) == y


def test_the_export_has_the_language_that_predict_uses(made, tmp_path):
    fitted = OnnxSeq2Seq(made("whisper")[0], language="en", max_iter=0).fit(X["whisper"], Y)
    for language in ("fr", None):
        fitted.set_params(language=language).export(tmp_path)
        assert (
            json.loads((tmp_path / "generation_config.json").read_text()).get("language")
            == language
        )


def test_errors_name_the_cause(made, tmp_path):
    folder = made("bart")[0]
    for params, y, message in [
        ({"language": "en"}, Y, "takes none"),
        ({"model": made("whisper")[0], "language": "French"}, Y, r"\['en', 'fr', 'de'\]"),
        ({}, None, "fit needs y"),
        ({}, [1, 2, 3, 4], "row 0 of y is 1"),
        ({}, ["a", "b" * 40, "c", "d"], "row 1 of y has 42 tokens"),
        ({}, Y[:3], "y has 3"),
        ({"model": Head(folder)}, Y, "without Head"),
        ({"model": tmp_path}, Y, "no encoder with a decoder"),
    ]:
        with pytest.raises(ValueError, match=message):
            OnnxSeq2Seq(folder).set_params(**params).fit(TEXTS, y)
    with pytest.warns(UserWarning, match=r"no token for \['!'\]"):
        fitted = OnnxSeq2Seq(folder, max_iter=0).fit(TEXTS, ["a", "b!", "c", "d"])
    with pytest.raises(ValueError, match="Export it to a folder"):
        fitted.export(tmp_path / "one.onnx")
    with pytest.raises(UnsupportedModelError, match="apart from the tied"):
        OnnxSeq2Seq(LoRA(folder, targets="lm_head")).fit(TEXTS, Y)
    mixed = shutil.copytree(folder, tmp_path / "mixed")
    OnnxSeq2Seq(folder, **PLAIN).fit(TEXTS, Y).export(tmp_path / "other")
    shutil.copy(tmp_path / "other/decoder_with_past_model.onnx", mixed)
    with pytest.raises(UnsupportedModelError, match=r"with_past_model\.onnx has the weight"):
        OnnxSeq2Seq(mixed).fit(TEXTS, Y)
