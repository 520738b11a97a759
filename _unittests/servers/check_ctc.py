"""A wav2vec2 that optimum exported is trained, and its pipeline then writes what predict does."""

import json

import jiwer
import numpy as np
import pytest
import transformers
from optimum.exporters.onnx import main_export
from optimum.onnxruntime import ORTModelForCTC

from onnxcustom import LoRA, OnnxCTC

from support import normal, sounds
from support.transcribers import TOKENS


@pytest.fixture(scope="module", params=[False, True], ids=["with specials", "specials added"])
def folder(request, tmp_path_factory):
    """Many a tokenizer adds <s> and </s> after its vocabulary, where the model has no column."""
    source, folder = (tmp_path_factory.mktemp(name) for name in ("torch", "onnx"))
    tokens = ["<pad>", "-", ".", *TOKENS[3:]] if request.param else TOKENS
    (source / "vocab.json").write_text(json.dumps({x: i for i, x in enumerate(tokens)}))
    tokenizer = transformers.Wav2Vec2CTCTokenizer(source / "vocab.json")
    parts = tokenizer, transformers.Wav2Vec2FeatureExtractor()
    for part in (transformers.Wav2Vec2ForCTC(sounds.wav2vec2().config), *parts):
        part.save_pretrained(source)
    main_export(str(source), folder, "automatic-speech-recognition", do_validation=False)
    for part in parts:
        part.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("y", "recipe"),
    [(["IT'S ALL", "SEE"], str), (["über all", "née"], str), (["ÜBER ALL", "NÉE"], LoRA)],
)
def test_optimums_pipeline_writes_what_predict_does(folder, y, recipe, tmp_path):
    X = [sounds.clip(normal(count)) for count in (9000, 7777)]
    fitted = OnnxCTC(recipe(folder), max_iter=2, random_state=0).fit(X, y)
    last = {k: w for k, w in fitted.weights_.items() if w.shape[-1] == len(fitted.alphabet_)}
    fitted.set_weights({k: normal(*w.shape) * (w.ndim - 1) for k, w in last.items()})
    fitted.export(tmp_path)
    served = ORTModelForCTC.from_pretrained(tmp_path)
    served.main_input_name = "input_values"  # the pipeline asks for it, and optimum lacks it
    listen = transformers.pipeline(
        "automatic-speech-recognition",
        served,
        tokenizer=transformers.AutoTokenizer.from_pretrained(tmp_path),
        feature_extractor=transformers.AutoFeatureExtractor.from_pretrained(tmp_path),
    )
    texts = [listen(np.array(x["array"]))["text"] for x in X]
    assert y[0][0] in "".join(texts)
    assert fitted.predict(X) == texts
    assert fitted.score(X, y) == pytest.approx(1 - jiwer.cer(y, texts))
