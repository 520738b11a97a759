"""OnnxCTC against PyTorch, transformers, jiwer and PaddleOCR's own steps."""

import json
import math
import pickle
import unicodedata
from itertools import groupby

import jiwer
import numpy as np
import onnx
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from onnx import numpy_helper
from PIL import Image, ImageDraw, ImageFont

from onnxcustom import Head, Images, LoRA, OnnxCTC
from onnxcustom.exceptions import UnsupportedModelError

from support import normal, parse, published, run, sounds, transcribers
from support.fitting import PLAIN
from support.transcribers import HEIGHT, LETTERS, TOKENS, Reader, lines, paddle, reader

TEXTS = ["abba", "", "c", "dd cab aaa d", "ba", "a d"]
SYMBOLS = ["", *LETTERS, " "]
UNTRAINED = {"max_iter": 0}


def scaled(pictures, width=0):
    batch = np.zeros((len(pictures), 3, HEIGHT, max(width, *(x.shape[1] for x in pictures))), "f")
    for place, picture in zip(batch, pictures):
        place[..., : picture.shape[1]] = picture.transpose(2, 0, 1) / 127.5 - 1
    return batch


def losses_of(logits, frames, texts, symbols):
    """PyTorch's loss of each row, as its mean counts it."""
    labels = torch.tensor([symbols.index(c) for c in "".join(texts)], dtype=torch.int64)
    counts = torch.tensor(list(map(len, texts)))
    arguments = logits.log_softmax(2), labels, torch.as_tensor(frames), counts, symbols.index("")
    return torch.nn.functional.ctc_loss(*arguments, reduction="none") / counts.clamp(1)


def check_step(fitted, twin, loss, rate=0.1, prefix=""):
    loss.backward()
    assert fitted.loss_curve_[0] == pytest.approx(loss.item(), 1e-5)
    for name, found in fitted.weights_.items():
        weight = twin.get_parameter(name.removeprefix(prefix))
        assert_allclose(found, (weight - rate * weight.grad).detach(), atol=2e-5, err_msg=name)


def babbling(fitted):
    """Give the last layer weights with which it writes all its characters."""
    last = {k: w for k, w in fitted.weights_.items() if len(fitted.alphabet_) in w.shape}
    return fitted.set_weights({k: normal(*w.shape) * (w.ndim - 1) for k, w in last.items()})


def greedy(scores, symbols):
    return "".join(symbols[i] for i, _ in groupby(scores.argmax(-1))).strip()


def as_paddle_reads(model, picture):
    """RapidOCR's steps, for a picture that has the model's height."""
    (characters,) = (entry.value for entry in model.metadata_props if entry.key == "character")
    scores = run(model, {"x": scaled([picture[..., ::-1]], 320)})["y"][0]
    return greedy(scores, ["", *characters.splitlines(), " "])


@pytest.mark.parametrize(
    ("ending", "blank", "fixed", "params"),
    [
        ("softmax", 0, {}, {}),
        ("frames first", 5, {}, {"batch_size": 3, "accumulate": 2}),
        ("classes first", 2, {"pixels": 90}, {}),
        ("spelt out", 0, {}, {}),
        ("frames first", 0, {"pixels": 90, "rows": 1}, {}),
    ],
)
def test_a_step_equals_pytorchs(ending, blank, fixed, params):
    symbols, X, masses = SYMBOLS[1:], lines(TEXTS), np.arange(1.0, 7)
    symbols.insert(blank, "")
    model = Images(reader(ending, **fixed), mean=0.5, std=0.5)
    params = PLAIN | {"max_iter": 1, "batch_size": 6} | params
    fitted = OnnxCTC(model, alphabet=symbols, **params).fit(X, TEXTS, masses)
    widths = [fixed.get("pixels") or max(x.shape[1], HEIGHT) for x in X]
    logits = (twin := Reader(ending)).logits(torch.tensor(scaled(X, max(widths))))
    losses = losses_of(logits, [math.ceil(n / 2) for n in widths], TEXTS, symbols)
    assert len(fitted.weights_) == 8
    check_step(fitted, twin, losses @ torch.tensor(masses / masses.sum(), dtype=torch.float32))


@pytest.mark.parametrize("width", ["W", 6])
@pytest.mark.parametrize("classes_first", [True, False])
def test_as_many_frames_as_columns_are_told_apart(width, classes_first):
    layer = "z = Conv(x, w)  y = Squeeze(z, two)"
    if not classes_first:
        layer = "s = Squeeze(x, two)  t = Transpose <perm = [0, 2, 1]> (s)  y = MatMul(t, w)"
    w, X = normal(4, 6), normal(3, 4, 1, 6)
    model = parse(
        f"g (float[N,4,1,{width}] x) => (float[N,A,B] y) {{ {layer} }}",
        w=w.T[..., None, None] if classes_first else w,
        two=[2],
    )
    fitted = OnnxCTC(model, alphabet=SYMBOLS, **UNTRAINED).fit(X)
    assert fitted.predict(X) == [greedy(row[:, 0].T @ w, SYMBOLS) for row in X]
    with pytest.raises(ValueError, match=r"no prediction called 'y'.*'text'"):
        fitted.outputs(X, "y")


def test_floats_are_taken_as_they_are_and_a_text_may_fill_its_frames():
    X, y = normal(2, 3, HEIGHT, 10), ["abba", "abcda"]
    fitted = OnnxCTC(reader(), alphabet=SYMBOLS, **PLAIN | {"max_iter": 1}).fit(X, y)
    logits = (twin := Reader()).logits(torch.tensor(X))
    check_step(fitted, twin, losses_of(logits, [5, 5], y, SYMBOLS).mean())
    with pytest.raises(ValueError, match=r"row 1 of y, 'abbba', needs 7 frames, but .* makes 5"):
        fitted.partial_fit(X, ["a", "abbba"])
    with pytest.raises(ValueError, match=r"row 0 of y has the characters \['x'\]"):
        fitted.partial_fit(X, ["x", "a"])


@pytest.mark.parametrize("has_mask", [False, True])
def test_wav2vec2_trains_and_hears_as_in_transformers(has_mask, tmp_path):
    folder, y = transcribers.save_wav2vec2(tmp_path, has_mask), ["it's all", "", "see"]
    samples = [sounds.tone(300 * i, count) for i, count in enumerate([2500, 644, 645], 1)]
    X = list(map(sounds.clip, samples))
    fitted = OnnxCTC(folder, **PLAIN | {"max_iter": 1}).fit(X, y)
    twin = sounds.wav2vec2("Wav2Vec2ForCTC", has_mask)
    extract = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    batch = extract(samples, sampling_rate=sounds.RATE, padding=True, return_tensors="pt")
    frames = twin._get_feat_extract_output_lengths(batch.attention_mask.sum(1))
    logits = twin(batch.input_values, batch.attention_mask if has_mask else None).logits
    symbols = ["", *TOKENS[1:4], " ", *"".join(TOKENS[5:]).lower()]
    assert fitted.alphabet_ == symbols
    assert not any("feature_extractor" in name for name in fitted.weights_)
    assert "model.wav2vec2.feature_projection.projection.weight" in fitted.weights_
    check_step(
        fitted, twin, losses_of(logits.transpose(0, 1), frames, y, symbols).mean(), prefix="model."
    )
    assert fitted.predict(X) == [fitted.predict([x])[0] for x in X]


@pytest.mark.parametrize("y", [["über all", "a-b"], ["ÜBER ALL", "A-B"]])
def test_a_tokenizer_decodes_the_export_as_predict(y, tmp_path):
    folder = transcribers.save_wav2vec2(tmp_path / "old")
    X = [sounds.clip(normal(4000, seed=seed)) for seed in range(2)]
    fitted = babbling(OnnxCTC(folder, max_iter=1).fit(X, y))
    assert fitted.alphabet_[32:] == ["-", y[0][0]]
    assert y[0][0] in fitted.predict(X)[0]
    fitted.export(new := tmp_path / "new")
    assert json.loads((new / "config.json").read_text())["vocab_size"] == 34
    tokenizer, model = (
        transformers.Wav2Vec2CTCTokenizer.from_pretrained(new),
        onnx.load(new / "model.onnx"),
    )
    inputs = transformers.Wav2Vec2FeatureExtractor()([x["array"] for x in X], sampling_rate=16000)
    logits = run(model, {"input_values": np.array(inputs.input_values)})["logits"]
    assert [tokenizer.decode(row) for row in logits.argmax(2)] == fitted.predict(X)
    fitted.export(tmp_path / "alone.onnx")
    for again in (new, tmp_path / "alone.onnx", fitted):
        assert OnnxCTC(again, **UNTRAINED).fit(normal(1, 900)).alphabet_ == fitted.alphabet_
    assert fitted.score(X, [text.swapcase() for text in y]) == fitted.score(X, y)
    with pytest.raises(ValueError, match="stands for a space"):
        OnnxCTC(folder).fit(X, ["a|b", "c"])


NEW_TEXTS = ["aé b", "éd", "c cé", "dab"]


@pytest.fixture(scope="module")
def widened():
    y = [unicodedata.normalize("NFD", text) for text in NEW_TEXTS]
    model = OnnxCTC(Images(paddle(), size=HEIGHT), learning_rate=0.05, max_iter=80, random_state=0)
    return model.fit(lines(NEW_TEXTS), y)


def test_new_characters_come_before_paddles_space(tmp_path):
    widened = babbling(OnnxCTC(paddle(), max_iter=1).fit(lines(NEW_TEXTS), NEW_TEXTS))
    assert widened.alphabet_ == ["", *LETTERS, "é", " "]
    X = lines([*NEW_TEXTS, "ab é" * 15])
    assert {"é", " "} < {*"".join(texts := widened.predict(X))}
    widened.export(tmp_path / "source.onnx", interface="source")
    assert [as_paddle_reads(onnx.load(tmp_path / "source.onnx"), x) for x in X] == texts
    assert pickle.loads(pickle.dumps(widened)).predict(X) == texts
    for again in (widened, tmp_path / "source.onnx"):
        assert OnnxCTC(again, alphabet=LETTERS, **UNTRAINED).fit(X).predict(X) == texts
    start = OnnxCTC(paddle(), **UNTRAINED).fit(X[:4], NEW_TEXTS).weights_["last.weight"]
    assert_allclose(np.delete(start, 5, 0), Reader().last.weight.detach())


@pytest.mark.parametrize("pixels", [None, 40])
@pytest.mark.parametrize("size", [(8, 5), (8, 50), (13, 30), (5, 77), (30, 400)])
def test_the_full_export_resizes_a_line_as_predict_does(size, pixels):
    picture = np.random.default_rng(0).integers(0, 256, (*size, 3), np.uint8)
    model = Images(reader(pixels=pixels), mean=0.5, std=0.1)
    fitted = OnnxCTC(model, alphabet=SYMBOLS, **UNTRAINED).fit([picture])
    scores = run(fitted.to_onnx(), {"x": picture[None]})["y"][0]
    assert len(scores) == math.ceil((pixels or max(HEIGHT * size[1] // size[0], HEIGHT)) / 2)
    assert fitted.predict([picture, *lines(TEXTS)])[0] == greedy(scores, SYMBOLS)


def test_a_line_that_is_too_wide_is_squeezed():
    (picture,), model = lines(["ab" * 9]), Images(reader(pixels=40), mean=0.5, std=0.1)
    fitted = OnnxCTC(model, alphabet=SYMBOLS, **UNTRAINED).fit([picture])
    squeezed = Image.fromarray(picture).resize((40, HEIGHT), Image.Resampling.BILINEAR)
    scores = run(reader(pixels=40), {"x": 5 * scaled([np.array(squeezed)])})["y"][0]
    assert fitted.predict([picture]) == [greedy(scores, SYMBOLS)]


def test_score_equals_jiwers(widened):
    X, y = lines(NEW_TEXTS), ["aé  b", "", " c cédd", "b"]
    assert widened.predict(X) == NEW_TEXTS
    assert widened.score(X, y) == pytest.approx(1 - jiwer.cer(y, NEW_TEXTS))
    assert widened.score([(X[:1], y[:1]), (X[1:], y[1:])]) == widened.score(X, y)
    twice = 1 - jiwer.cer([*y, y[0]], [*NEW_TEXTS, NEW_TEXTS[0]])
    assert widened.score(X, y, [2, 1, 1, 1]) == pytest.approx(twice)


def test_the_forms_of_an_alphabet(tmp_path):
    def symbols(alphabet, model=None, y=None):
        model = OnnxCTC(Images(model or reader(), mean=0), alphabet=alphabet, **UNTRAINED)
        return model.fit(lines(["abc"]), y).alphabet_

    (tmp_path / "keys.txt").write_bytes("\ufeffa\r\nb\r\nc\r\nd\r\n".encode())
    assert symbols(tmp_path / "keys.txt") == symbols(str(tmp_path / "keys.txt")) == SYMBOLS
    assert symbols("abcd ") == symbols(["<blank>", *"abcd "]) == SYMBOLS
    assert symbols(["ch", "e", "\u0301", "x", "y"], y=["ché"]) == [
        "",
        "ch",
        "e",
        "\u0301",
        "x",
        "y",
    ]
    assert symbols(["ch", "c", "e", "<unk>", " "], y=["CHE C"]) == [
        "",
        "CH",
        "C",
        "E",
        "<unk>",
        " ",
    ]
    assert symbols("ABcd ", y=["ab"]) == ["", *"ABcd ab"]
    with pytest.warns(UserWarning, match="in lower case"):
        assert symbols("ABCD ", y=["Abc"]) == SYMBOLS
    last = reader()
    (bias,) = (x for x in last.graph.initializer if x.name == "last.bias")
    bias.CopyFrom(numpy_helper.from_array(np.float32([0, 0, 0, 0, 0, 9]), bias.name))
    assert symbols("abcd ", last, ["x"]) == [*"abcd ", "", "x"]
    for wrong, message in [("ab", "6 columns"), ("abcdef", "without a blank"), (None, "alphabet=")]:
        with pytest.raises(ValueError, match=message):
            symbols(wrong)
    with pytest.raises(ValueError, match="cannot be read"):
        symbols("missing.txt")


@pytest.mark.filterwarnings("ignore:.*PEFT may not")
def test_an_adapter_brings_its_characters(tmp_path):
    X = lines(NEW_TEXTS)
    model = LoRA(paddle(), rank=2, targets="eye*")
    fitted = OnnxCTC(model, learning_rate=0.1, max_iter=3, random_state=0).fit(X, NEW_TEXTS)
    assert {"last.weight", "last.bias"} < fitted.weights_.keys()
    fitted.save_adapter(tmp_path)
    again = OnnxCTC(LoRA(paddle(), adapter=tmp_path), **UNTRAINED).fit(X)
    assert again.alphabet_ == fitted.alphabet_
    assert_allclose(*(run(x.to_onnx(), {"x": X[0][None]})["y"] for x in (again, fitted)), atol=1e-5)


def test_batches_and_a_checkpoint_give_the_same_weights(tmp_path):
    y = ["ab", "c", "d" * 60, "é"]
    X, params = lines(y), PLAIN | {"batch_size": 2}
    whole = OnnxCTC(paddle(), **params).fit(X, y, X_val=X, y_val=y).weights_
    streamed = OnnxCTC(paddle(), **PLAIN | {"batch_size": "auto"})
    streamed = streamed.fit([(X[:2], y[:2]), (X[2:], y[2:])]).weights_
    resumed = OnnxCTC(paddle(), checkpoint=tmp_path, **params | {"max_iter": 1}).fit(X, y)
    resumed = resumed.set_params(max_iter=2).fit(X, y)
    assert OnnxCTC().load_checkpoint(tmp_path).predict(X) == resumed.predict(X)
    for name, weight in streamed.items():
        assert_allclose(resumed.weights_[name], whole[name], atol=1e-6)
        assert_allclose(weight, whole[name], atol=1e-3)


def test_what_cannot_be_trained_is_refused():
    uneven = parse(
        """g (float[N, T, 3] x) => (float[N, F, 3] y) {
            fewer = Resize(x, , scales)  y = MatMul(fewer, w) }""",
        scales=np.float32([1, 0.4, 1]),
        w=normal(3, 3),
    )
    with pytest.raises(UnsupportedModelError, match="steady stride"):
        OnnxCTC(uneven, alphabet="ab").fit(normal(2, 20, 3), ["a", "b"])
    with pytest.raises(ValueError, match="without Head"):
        OnnxCTC(Head(paddle())).fit(lines(["a"]), ["a"])


def test_paddleocrs_own_reader_reads_print():
    texts, X = ["Hello world", "A much longer line than 320 pixels, 2024"], []
    for text in texts:
        X.append(Image.new("RGB", (13 * len(text) + 10, 36), "white"))
        ImageDraw.Draw(X[-1]).text((4, 2), text, "black", ImageFont.load_default(24))
    path = published.MODELS["text detector"].path.replace("_det_", "_rec_")
    found = OnnxCTC(path, **UNTRAINED).fit(X).predict(X)
    assert [x.replace(" ", "") for x in found] == [x.replace(" ", "") for x in texts]
    # Its weights lie in Constant nodes, whose data an adapter's search must not read.
    assert OnnxCTC(LoRA(path), **UNTRAINED).fit(X).predict(X) == found
