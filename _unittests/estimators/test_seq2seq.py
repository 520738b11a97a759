"""What needs no optimum. ``servers/check_seq2seq.py`` has its exports, of four families."""

import pickle

import numpy as np
import onnxruntime_genai as genai
import pytest
import soundfile
import torch

from onnxcustom import LoRA, OnnxSeq2Seq
from onnxcustom.bundle.variants import choose_files

from support import encoder_decoders, untraced
from support.fitting import PLAIN

TEXTS, Y = ["the cat", "a dog runs far", "hi", "sun"], ["le chat", "un chien", "salut", "soleil"]
LEARNING = {"max_iter": 60, "learning_rate": 0.01, "random_state": 0}


def tone(pitch, seconds=1.0):
    samples = np.sin(2 * np.pi * pitch * np.arange(16000 * seconds) / 16000, dtype=np.float32)
    return {"array": samples / 2, "sampling_rate": 16000}


CLIPS = [tone(pitch, 29) for pitch in (200, 700, 2000, 5000)]


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    with untraced():
        folder = tmp_path_factory.mktemp("genai") / "whisper"
        return folder, *encoder_decoders.by_genai(folder)


@pytest.fixture(scope="module")
def heard(whisper):
    with untraced():
        return OnnxSeq2Seq(whisper[0], language="fr", **LEARNING).fit(CLIPS, Y)


def test_whisper_from_genai_takes_the_steps_of_transformers(whisper):
    folder, model, (tokenizer, extractor) = whisper
    features = extractor([x["array"] for x in CLIPS], sampling_rate=16000, return_tensors="pt")
    rows = [torch.tensor([30, 33, 34, *ids, 27]) for ids in tokenizer(Y).input_ids]
    labels = torch.nn.utils.rnn.pad_sequence(rows, True, -100)
    model.model.encoder.embed_positions.requires_grad_(False)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := model(**features, labels=labels).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    fitted = OnnxSeq2Seq(folder, language="fr", **PLAIN | {"max_iter": 3}).fit(CLIPS, Y)
    np.testing.assert_allclose(fitted.loss_curve_, losses, 2e-4)
    embedding = model.proj_out.weight.detach()
    (tied,) = (w for w in fitted.weights_.values() if sorted(w.shape) == [16, 35])
    np.testing.assert_allclose(tied, embedding, atol=1e-4)


def test_genai_serves_the_export(whisper, heard, tmp_path):
    heard.export(tmp_path)
    model, (tokenizer, extractor) = genai.Model(str(tmp_path)), whisper[2]
    for clip, text in zip(CLIPS[:2], heard.predict(CLIPS[:2])):
        features = extractor(clip["array"], sampling_rate=16000, return_tensors="np").input_features
        inputs = genai.NamedTensors()
        inputs["audio_features"], inputs["input_ids"] = features, np.int32([[28, 30, 33, 34]])
        generator = genai.Generator(model, genai.GeneratorParams(model))
        generator.set_inputs(inputs)
        while not generator.is_done():
            generator.generate_next_token()
        assert tokenizer.decode(generator.get_sequence(0), True) == text in Y


def test_a_long_clip_is_refused_in_fit_and_transcribed_whole(whisper, heard, tmp_path):
    parts = CLIPS[0]["array"], np.zeros(8000), CLIPS[3]["array"]
    soundfile.write(path := tmp_path / "long.flac", np.concatenate(parts), 16000)
    assert heard.predict([path, CLIPS[1]]) == ["le chat soleil", "un chien"]
    with pytest.raises(ValueError, match=r"long\.flac"):
        OnnxSeq2Seq(whisper[0]).fit([path], ["le chat soleil"])


def test_text_to_text_with_no_cache(tmp_path):
    encoder_decoders.by_torch(folder := tmp_path / "t5")
    fitted = OnnxSeq2Seq(LoRA(folder), **LEARNING).fit(TEXTS, Y, X_val=TEXTS, y_val=Y)
    assert fitted.history_[-1]["val_loss"] < 0.7 * fitted.history_[0]["val_loss"]
    fitted.export(tmp_path / "tuned")
    texts = pickle.loads(pickle.dumps(fitted)).predict(TEXTS)
    assert OnnxSeq2Seq(tmp_path / "tuned", max_iter=0).fit(TEXTS).predict(TEXTS) == texts
    assert [fitted.predict([text])[0] for text in TEXTS] == texts
    batches = [(TEXTS[:3], Y[:3]), (TEXTS[3:], Y[3:])]
    assert fitted.score(batches) == fitted.score(TEXTS, Y)
    assert OnnxSeq2Seq(folder, **LEARNING).fit(batches).predict(TEXTS) == Y


HUB = [
    f"onnx/{stem}{end}.onnx"
    for stem in ("decoder_model_merged", "decoder_with_past_model", "encoder_model")
    for end in ("", "_q4", "_quantized")
]


def test_the_files_of_one_precision_are_chosen():
    assert choose_files(HUB, "", "") == HUB[::3]
    assert choose_files(HUB, "onnx/encoder_model_q4.onnx", "") == HUB[1::3]
    assert choose_files(HUB[2::3], "onnx", "") == HUB[2::3]
    with pytest.raises(ValueError, match="Give the path of one's decoder"):
        choose_files(HUB[1:-3] + HUB[-2:], "", "")
