"""Sound as X, against transformers' feature extractors and PyTorch."""

import json
import pickle
import tracemalloc

import datasets
import numpy as np
import onnx
import pandas as pd
import pyarrow as pa
import pytest
import soundfile
import torch
import transformers
from sklearn.base import clone
from sklearn.model_selection import cross_val_score

from onnxcustom import DistilledClassifier, Head, LoRA, OnnxClassifier, OnnxEmbedder, OnnxRegressor
from onnxcustom.bundle.preprocessing import find_preprocessing
from onnxcustom.data.containers import unwrapped
from onnxcustom.exceptions import CheckpointError
from onnxcustom.models.recipe import bundle_of
from onnxcustom.processors.items import IDENTITIES, joined_items
from onnxcustom.processors.reader import Processors, Reader
from onnxcustom.processors.sound.reader import SoundProcessor
from onnxcustom.stored.fingerprint import of_data
from onnxcustom.training import Checkpoint

from support.sounds import RATE, clip, save_clips, save_wav2vec2, tone, wav2vec2

Whisper, AST = transformers.WhisperFeatureExtractor, transformers.ASTFeatureExtractor
Wav2Vec2 = transformers.Wav2Vec2FeatureExtractor
RAW = {"feature_extractor_type": "Wav2Vec2FeatureExtractor", "do_normalize": False}
SHORT = {"feature_extractor_type": "WhisperFeatureExtractor", "chunk_length": 3}
QUICK = {"max_iter": 1, "batch_size": 4, "learning_rate": 1e-3, "tol": None, "random_state": 0}
pytestmark = pytest.mark.filterwarnings("ignore:At least one mel filter")


def reader_of(folder, settings, shape="N, T", name="input_values", file="preprocessor_config.json"):
    """Make the reader of a model that only has an input and a configuration."""
    text = f"g (float[{shape}] {name}) => (float[{shape}] y) {{ y = Relu({name}) }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    onnx.save(model, folder / "model.onnx")
    (folder / file).write_text(json.dumps(settings))
    return Reader(Processors(bundle_of(folder, None), "test"))


def batch_of(reader, X):
    return next(iter(reader.read(unwrapped(X)).take(slice(None)).values()))


def features(paths, **options):
    """Standardize each clip and then pad them, as transformers' recipes do."""
    extractor = Wav2Vec2(**options)
    rows = extractor([soundfile.read(path)[0] for path in paths], sampling_rate=RATE)
    return extractor.pad(rows, return_tensors="pt")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return save_clips(tmp_path_factory.mktemp("clips"))


@pytest.mark.parametrize(
    ("make", "options", "longest"),
    [
        (Whisper, {}, 480000),
        (Whisper, {"feature_size": 128, "chunk_length": 2}, 32000),
        (Whisper, {"chunk_length": 1, "n_fft": 512, "hop_length": 128}, 15900),
        (AST, {}, 164239),
        (AST, {"num_mel_bins": 40, "max_length": 100, "do_normalize": False}, 16000),
        (Wav2Vec2, {}, 9000),
        (Wav2Vec2, {"do_normalize": False, "padding_value": 1.0}, 9000),
    ],
)
def test_features_equal_transformers(tmp_path, make, options, longest):
    extractor, arrays = make(**options), [tone(440, n) + 0.1 for n in (400, 7001, longest)]
    more = {"padding": True, "return_attention_mask": True} if make is Wav2Vec2 else {}
    name = extractor.model_input_names[0]
    expected = np.array(extractor(arrays, sampling_rate=RATE, **more)[name])
    shape = "N, T" if more else "N, {}, {}".format(*expected.shape[1:])
    reader = reader_of(tmp_path, json.loads(extractor.to_json_string()), shape, name)
    np.testing.assert_allclose(batch_of(reader, [*map(clip, arrays)]), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("file", "settings"),
    [
        ("genai_config.json", {"model": {"type": "whisper"}}),
        ("processor_config.json", {"feature_extractor": Whisper(128).to_dict()}),
    ],
)
def test_whisper_without_a_preprocessor_config(tmp_path, file, settings):
    reader = reader_of(tmp_path, settings, "N, 128, 3000", "audio_features", file)
    expected = Whisper(128)(samples := tone(300, 5000), sampling_rate=RATE).input_features
    np.testing.assert_allclose(batch_of(reader, [clip(samples)]), expected, atol=1e-4)


def test_every_form_of_a_clip_gives_its_samples(tmp_path):
    reader, pcm = reader_of(tmp_path, RAW), (tone(440, 800) * 2**14).astype(np.int16)
    soundfile.write(path := tmp_path / "a.flac", stereo := np.stack([pcm * 2, pcm * 0], 1), RATE)
    stored = [{"bytes": path.read_bytes(), "path": "x.flac"}, {"bytes": None, "path": str(path)}]
    arrays = [pcm, stereo, stereo.T, pcm.astype(np.int32) << 16, (pcm / 2**15).tolist()]
    rows = [path, str(path), *stored, *map(clip, arrays)]
    table = datasets.Dataset(pa.table({"audio": stored})).cast_column("audio", datasets.Audio())
    frame = pd.DataFrame({"file": [str(path)] * 2}, index=[5, 3])
    for X in rows, {"input_values": rows}, table["audio"], table, frame, frame["file"]:
        found = batch_of(reader, X)
        np.testing.assert_array_equal(found, np.broadcast_to(pcm / 2**15, found.shape))
    assert batch_of(reader, [clip(np.uint8([0, 128, 192]))]).tolist() == [[-1, 0, 0.5]]
    assert of_data(table["audio"]) == of_data(stored)


@pytest.mark.parametrize(("suffix", "rate"), [("wav", 8000), ("ogg", 44100), ("mp3", 48000)])
def test_a_file_is_resampled(tmp_path, suffix, rate):
    def wave(rate):
        return 0.5 * np.sin(2 * np.pi * 440 * np.arange(rate // 2) / rate)

    soundfile.write(path := tmp_path / f"a.{suffix}", wave(rate), rate)
    reader = reader_of(tmp_path, RAW)
    assert reader.read([path]).lengths().tolist() == [8000]
    np.testing.assert_allclose(
        batch_of(reader, [path])[0, 500:-500], wave(RATE)[500:-500], atol=0.03
    )


def test_bad_sound_is_named(tmp_path):
    reader = reader_of(tmp_path, SHORT, "N, 80, 300", "input_features")
    (tmp_path / "text.wav").write_text("no sound")
    for name, samples in ("empty", []), ("nan", [0, np.nan]), ("long", np.zeros(48001)):
        soundfile.write(tmp_path / f"{name}.wav", samples, RATE, "FLOAT")
    good = clip(tone(440, 500))
    for row, message in [
        (tmp_path / "text.wav", r"text.wav' \(row 1 of X\) cannot be read"),
        (tmp_path / "empty.wav", "empty.wav.* is empty"),
        (tmp_path / "nan.wav", "nan.wav.* holds NaN"),
        (tmp_path / "long.wav", "long.wav.* at most 3 s"),
        (tmp_path / "absent.wav", "no file .*absent.wav"),
        (None, "row 1 of X must be a path"),
        (clip([1, 2, 3]), "int64, whose full scale"),
        (clip([0.5], None), "needs a 'sampling_rate'"),
    ]:
        with pytest.raises(ValueError, match=message):
            batch_of(reader, [good, row])
    for X in np.zeros((2, 500)), [np.zeros(5), np.zeros(6)], np.zeros(500):
        with pytest.raises(ValueError, match="does not tell its rate"):
            reader.read(X)
    for X in good, "a.wav":
        with pytest.raises(ValueError, match=r"Pass \[clip\]"):
            reader.read(X)
    assert (batch_of(reader, np.ones((2, 80, 300))) == 1).all()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"feature_extractor_type": "ClapFeatureExtractor", "sampling_rate": 48000}, "Clap"),
        (SHORT | {"dither": 0.1}, "dither=0.1"),
        (RAW | {"padding_side": "left"}, "padding_side"),
        (SHORT, r"the shape \(80, 300\)"),
        ({}, "no preprocessor_config.json"),
    ],
)
def test_settings_that_are_not_followed_are_refused(tmp_path, settings, message):
    reader = reader_of(tmp_path, settings)
    with pytest.raises(ValueError, match=message):
        reader.read([clip(tone(440, 500))])
    assert batch_of(reader, np.ones((2, 5))).shape == (2, 5)


def test_the_settings_are_not_taken_for_those_of_pictures(tmp_path):
    assert find_preprocessing(reader_of(tmp_path, AST().to_dict()).processors.bundle) is None


def test_a_long_clip_is_split_in_its_pauses(tmp_path):
    reader, rate = reader_of(tmp_path, SHORT, "N, 80, 300", "input_features"), 22050
    samples = tone(440, 7 * rate, rate)
    for second in 2.7, 5.5:
        samples[int((second - 0.1) * rate) : int((second + 0.1) * rate)] *= 0.01
    soundfile.write(path := tmp_path / "long.wav", samples, rate, "FLOAT")
    X = [clip(samples[:900]), path, clip(np.zeros(48001))]
    pieces, origins = reader.get(SoundProcessor).split(X)
    assert origins.tolist() == [0, 1, 1, 1, 2, 2]
    assert [x.seconds for x in pieces[1:4]] == pytest.approx([2.7, 2.8, 1.5], abs=0.01)
    np.testing.assert_array_equal(np.concatenate([x.load(rate) for x in pieces[1:4]]), samples)
    assert batch_of(reader, pieces).shape == (6, 80, 300)
    assert reader.get(SoundProcessor).split(np.ones((2, 80, 300))) is None


def test_files_are_read_as_needed(tmp_path):
    reader = reader_of(tmp_path, RAW)
    soundfile.write(path := tmp_path / "a.wav", np.zeros(30 * RATE), RATE)
    tracemalloc.start()
    reader.read([path] * 120).take(np.array([7]))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6  # the hour would take 230 MB


def test_batches_have_rows_of_like_length(tmp_path):
    lengths = np.random.default_rng(0).integers(100, 2000, 203)
    rows = reader_of(tmp_path, RAW).read([clip(np.zeros(n)) for n in lengths])
    first, second = (rows.grouped(np.arange(203), 8, np.random.default_rng(i)) for i in (0, 1))
    assert sorted(first) == list(range(203))
    assert sum(b["X.input_values"].size for b in rows.batches(8, 1, first)) < 1.2 * lengths.sum()
    batches = [{frozenset(x) for x in order[:200].reshape(-1, 8)} for order in (first, second)]
    assert len(batches[0] & batches[1]) < 5


def test_clips_that_differ_only_inside_are_told_apart(tmp_path):
    reader, (a, b) = reader_of(tmp_path, RAW), np.zeros((2, 5000))
    b[2500] = 1
    items = [[clip(a), clip(a)], [clip(a.copy()), clip(b)]]
    found = joined_items([*map(reader.read, items)], items).columns[IDENTITIES][:]
    assert (found == found[0, 0]).tolist() == [[True, True], [True, False]]
    for rows in (
        lambda x: [x],
        lambda x: ["a.wav", x],
        lambda x: [(x, x)],
        lambda x: pd.Series([x]),
    ):
        assert of_data(rows(clip(a))) == of_data(rows(clip(a.copy()))) != of_data(rows(clip(b)))


@pytest.mark.parametrize("has_mask", [False, True])
def test_training_and_prediction_equal_pytorchs(tmp_path, data, has_mask):
    (paths, labels), twin = data, wav2vec2(has_mask=has_mask)
    y = np.array([label == "whistle" for label in labels], np.int64)
    learner = OnnxClassifier(
        save_wav2vec2(tmp_path, has_mask=has_mask), optimizer="sgd", learning_rate=0.1, max_iter=2,
        batch_size=12, trainable="*", tol=None,
    ).fit(paths, y, X_val=paths, y_val=y)  # fmt: skip
    optimizer = torch.optim.SGD(twin.parameters(), 0.1)
    for _ in range(2):
        optimizer.zero_grad()
        twin(
            **features(paths, return_attention_mask=has_mask), labels=torch.tensor(y)
        ).loss.backward()
        optimizer.step()
    expected = {f"model.{name}": x.detach().numpy() for name, x in twin.named_parameters()}
    shared = expected.keys() & learner.weights_.keys()
    assert len(shared) > 20
    for name in shared:
        np.testing.assert_allclose(learner.weights_[name], expected[name], atol=2e-5, err_msg=name)
    with torch.no_grad():
        alone = torch.cat([twin(**features([path])).logits for path in paths]).softmax(1).numpy()
    np.testing.assert_allclose(learner.predict_proba(paths), alone, atol=1e-4)
    loss = -np.log(alone[np.arange(12), y]).mean()
    assert learner.history_[-1]["val_loss"] == pytest.approx(loss, abs=1e-4)
    with pytest.raises(ValueError, match=r"row 0 of X lasts .* at least"):
        learner.predict([clip(np.zeros(44))])


def test_a_head_leaves_out_the_padding_that_a_mask_shows(tmp_path, data):
    model = Head(LoRA(save_wav2vec2(tmp_path, "Wav2Vec2Model", has_mask=True)))
    learner = OnnxClassifier(model, **QUICK).fit(*data)
    padded = {k: x.numpy() for k, x in features(data[0], return_attention_mask=True).items()}
    expected = learner.predict_proba(data[0])
    np.testing.assert_allclose(learner.predict_proba(padded), expected, atol=1e-5)
    learner.export(out := tmp_path / "out")
    assert Wav2Vec2.from_pretrained(out).to_dict() == Wav2Vec2.from_pretrained(tmp_path).to_dict()
    for again in pickle.loads(pickle.dumps(learner)), OnnxClassifier(out, max_iter=0).fit(*data):
        np.testing.assert_allclose(again.predict_proba(data[0]), expected, atol=1e-5)


def test_other_jobs_take_sound(tmp_path, data):
    (paths, labels), folder = data, save_wav2vec2(tmp_path / "model", "Wav2Vec2Model")
    clips = [clip(soundfile.read(path)[0]) for path in paths]
    with torch.no_grad():
        twin = wav2vec2("Wav2Vec2Model")
        means = torch.cat([twin(**features([path]))[0].mean(1) for path in paths]).numpy()
    probe = OnnxRegressor(Head(folder), trainable="head.*", **QUICK).fit(clips, np.arange(12.0))
    expected = means @ probe.weights_["head.weight"] + probe.weights_["head.bias"]
    np.testing.assert_allclose(probe.predict(clips), expected.ravel(), atol=1e-4)

    pairs = list(zip(clips[:8], clips[2:]))
    embedder = OnnxEmbedder(folder, **QUICK).fit(pairs, X_val=pairs)
    np.testing.assert_allclose(
        embedder.transform(paths)[:1], embedder.transform(clips[:1]), atol=1e-5
    )

    learner = OnnxClassifier(Head(folder), trainable="head.*", random_state=0)
    assert cross_val_score(learner, paths, labels, cv=2, error_score="raise").min() == 1
    teacher = clone(learner).fit([(paths[:6], labels[:6]), (clips[6:], labels[6:])])
    teacher.export(tmp_path / "teacher")
    student = DistilledClassifier(learner, [teacher, tmp_path / "teacher"]).fit(clips, labels)
    assert student.predict(paths).tolist() == labels


def test_a_checkpoint_knows_files_by_their_contents(tmp_path):
    paths, labels = save_clips(tmp_path / "clips", 4)
    model, checkpoint = save_wav2vec2(tmp_path / "model"), Checkpoint(tmp_path / "run")
    learner = OnnxClassifier(model, checkpoint=checkpoint, **QUICK).fit(paths, labels)
    clone(learner).fit(paths, labels)
    soundfile.write(paths[0], tone(500, 900), RATE, "FLOAT")
    with pytest.raises(CheckpointError):
        clone(learner).fit(paths, labels)


@pytest.mark.parametrize("shape", ["N, 1000", "N, 80, 300"])
def test_an_input_of_a_fixed_size_trains_on_sound(tmp_path, shape):
    reader_of(tmp_path, SHORT if "80" in shape else RAW, shape, "sound")
    X, y = [clip(tone((200, 3000)[i % 2], 700 + i)) for i in range(4)], [0, 1] * 2
    learner = OnnxClassifier(Head(tmp_path), **QUICK).fit(X, y)
    np.testing.assert_allclose(learner.predict_proba(X)[:1], learner.predict_proba(X[:1]), 1e-5)
    with pytest.raises(ValueError, match=r"row 1 of X lasts 4 s"):
        learner.predict([X[0], clip(np.zeros(4 * RATE))])


def test_the_default_batch_goes_by_the_frames_of_the_longest_clip(tmp_path):
    learner = OnnxClassifier(save_wav2vec2(tmp_path), max_iter=0)
    sizes = [
        learner.fit([clip(tone(200, 900)), clip(tone(200, n))], [0, 1]).settings_["batch_size"]
        for n in (8000, 160000)  # attention has 400 x 400 scores for each head, or 8,000 x 8,000
    ]
    assert sizes[0] >= 16 > 2 >= sizes[1]
