"""An export has the inputs and outputs of its source, and says all that training has changed."""

import ast
import json
import pickle
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression

from onnxcustom import Head, Images, LoRA, OnnxClassifier, OnnxEmbedder, OnnxRegressor

from support import normal, parse, texts
from support.released import PICTURES, convolutional

X, WORDS = normal(12, 4), np.array(list("cab") * 4)
QUICK = {"max_iter": 2, "learning_rate": 0.05, "tol": None, "random_state": 0}
BERT = {"model_type": "bert", "architectures": ["BertModel"]}


def network(ending="out = Identity(z)", outputs="float[N,2] out", width=2):
    text = (
        f"g (float[N,4] x) => ({outputs}) {{ h = Gemm(x, u) a = Tanh(h) z = Gemm(a, v) {ending} }}"
    )
    return parse(text, u=normal(4, 5), v=normal(5, width))


def folder(path, model, **files):
    path.mkdir()
    onnx.save(model, path / "model.onnx")
    for name, content in files.items():
        (path / f"{name}.json").write_text(json.dumps(content))
    return path


def encoder(path, **files):
    texts.tokenizer().save(str(folder(path, texts.encoder(), **files) / "tokenizer.json"))
    return path


def served(path, **feeds):
    session = ort.InferenceSession(path)
    return dict(zip([x.name for x in session.get_outputs()], session.run(None, feeds)))


def config(path, name="config"):
    return json.loads((path / f"{name}.json").read_text())


def reopened(path, X, y, kind=OnnxClassifier):
    return kind(path, max_iter=0).fit(X, y)


@pytest.mark.parametrize(
    "y", [WORDS, WORDS == "a", np.array([7, 3, 5] * 4)], ids=["3", "2", "ints"]
)
@pytest.mark.parametrize(
    ("ending", "outputs", "link"),
    [
        ("out = Identity(z)", "float[N,2] out", lambda z: softmax(z, 1)),
        ("out = Softmax(z)", "float[N,2] out", lambda p: p),
        ("out = LogSoftmax(z)", "float[N,2] out", np.exp),
        ("p = Softmax(z) out = Cast<to=10>(p)", "float16[N,2] out", lambda p: p),
        (
            "out = Softmax(z) best = ArgMax<axis=1>(z)",
            "float[N,2] out, int64[N,1] best",
            lambda p: p,
        ),
    ],
    ids=["logits", "softmax", "logs", "float16", "with a column"],
)
def test_each_output_keeps_its_name_and_its_meaning(ending, outputs, link, y, tmp_path):
    learner = OnnxClassifier(Head(source := network(ending, outputs)), **QUICK).fit(X, y)
    learner.export(path := tmp_path / "m.onnx", interface="source")
    onnx.checker.check_model(path, full_check=True)
    before, after = served(source.SerializeToString(), x=X), served(path, x=X)
    assert [(k, a.dtype, a.ndim) for k, a in after.items()] == [
        (k, a.dtype, a.ndim) for k, a in before.items()
    ]
    assert_allclose(link(after["out"]), learner.predict_proba(X), atol=1e-3)
    if "best" in after:
        assert (learner.classes_[after["best"].ravel()] == learner.predict(X)).all()
    assert (reopened(path, X, y).predict(X) == learner.predict(X)).all()


def test_one_score_for_two_classes_stays_one(tmp_path):
    learner = OnnxClassifier(Head(network(outputs="float[N,1] out", width=1)), **QUICK)
    learner.fit(X, WORDS == "a").export(path := tmp_path / "m.onnx", interface="source")
    assert_allclose(expit(served(path, x=X)["out"]), learner.predict_proba(X)[:, 1:], atol=1e-6)


@pytest.mark.parametrize("y", [WORDS, np.tile([3.0, 1.0, 2.0], 4)], ids=["words", "floats"])
def test_skl2onnxs_label_and_map_have_the_new_classes(y, tmp_path):
    import skl2onnx

    source = skl2onnx.to_onnx(LogisticRegression().fit(X, np.arange(12) % 4), X)
    learner = OnnxClassifier(Head(source), **QUICK).fit(X, y)
    learner.export(path := tmp_path / "m.onnx", interface="source")
    labels, rows = served(path, X=X).values()
    assert (labels == learner.predict(X)).all()
    shares = [[row[label] for label in learner.classes_] for row in rows]
    assert_allclose(shares, learner.predict_proba(X), atol=1e-6)
    for kind, other in ((OnnxClassifier, [{"a"}, {"b", "c"}, set()] * 4), (OnnxRegressor, X[:, 0])):
        with pytest.raises(ValueError, match=r"can hold what the new head .*interface='full'"):
            kind(Head(source), **QUICK).fit(X, other).export(path, interface="source")


def test_a_file_over_its_source_rewrites_the_labels_and_one_beside_it_is_refused(tmp_path):
    stated = BERT | {"id2label": {"0": "no", "1": "yes"}}
    source = folder(tmp_path / "in", network(), config=stated)
    learner = OnnxClassifier(Head(source), **QUICK).fit(X, WORDS)
    bare = OnnxClassifier(network(), **QUICK).fit(X, ["yes", "no"] * 6, classes=["yes", "no"])
    for fitted in (learner, bare):
        with pytest.raises(FileExistsError, match=r"its labels.*Export to a folder"):
            fitted.export(source / "tuned.onnx", interface="source")
    assert config(source) == stated and not (source / "tuned.onnx").exists()
    learner.export(source / "model.onnx", interface="source")
    assert [*config(source)["id2label"].values()] == list("abc")


@pytest.mark.parametrize("place", ["alone.onnx", "in/beside.onnx"])
def test_a_file_keeps_its_length_and_its_pooling(place, tmp_path):
    (reviews, y), path = texts.reviews(), tmp_path / place
    settings = {"prompts": {"query": "good "}, "default_prompt_name": "query"}
    files = {"sentence_bert_config": {"max_seq_length": 9}, "config": BERT}
    source = encoder(tmp_path / "in", config_sentence_transformers=settings, **files)
    source, opening = source / "model.onnx", {"max_iter": 0, "tokenizer": source / "tokenizer.json"}
    (learner := OnnxClassifier(Head(source), max_length=4, **QUICK).fit(reviews, y)).export(path)
    again = OnnxClassifier(path, **opening).fit(reviews, y)
    assert_allclose(again.predict_proba(reviews), learner.predict_proba(reviews), atol=1e-6)
    for chosen in ({}, {"pooling": "max", "normalize": False, "prompt": None, "max_length": 4}):
        (embedder := OnnxEmbedder(source, max_iter=0, **chosen).fit(reviews)).export(path)
        (again := OnnxEmbedder(path, **opening).fit(reviews)).export(
            out := tmp_path / str(len(chosen))
        )
        for other in (again, reopened(out, reviews, None, OnnxEmbedder)):
            assert_allclose(other.transform(reviews), embedder.transform(reviews), atol=1e-6)
        assert not onnx.load(next(out.glob("*.onnx"))).metadata_props


@pytest.mark.parametrize("place", ["m.onnx", "out"])
def test_a_model_that_gives_one_vector_keeps_it_unnormalised(place, tmp_path):
    (embedder := OnnxEmbedder(network(), normalize=False, max_iter=0).fit(X)).export(
        tmp_path / place
    )
    assert_allclose(
        reopened(tmp_path / place, X, None, OnnxEmbedder).transform(X), embedder.transform(X)
    )


def test_an_embedder_without_modules_gets_them(tmp_path):
    (reviews, y), source = texts.reviews(), encoder(tmp_path / "in", config=BERT)
    OnnxEmbedder(Head(source), n_components=3, **QUICK).fit(reviews, y).export(
        out := tmp_path / "o"
    )
    assert [x["path"] for x in config(out, "modules")] == ["", "1_Pooling", "2_Normalize"]
    assert config(out, "1_Pooling/config")["word_embedding_dimension"] == 3


@pytest.mark.parametrize("place", ["", "model.onnx"])
def test_an_untrained_copy_that_stays_is_named(place, tmp_path):
    source = folder(tmp_path / "in", network(), config=BERT | {"problem_type": "regression"})
    onnx.save(network(), source / "model_quantized.onnx")
    with pytest.warns(UserWarning, match=r"one of \['model_quantized.onnx'\] gets the model as"):
        OnnxRegressor(source / "model.onnx", **QUICK).fit(X, X[:, :2]).export(source / place)
    assert onnx.load(source / "model_quantized.onnx") == network()


def test_an_encoder_keeps_its_features_and_gains_logits(tmp_path):
    (reviews, y), source = texts.reviews(), encoder(tmp_path / "in", config=BERT)
    learner = OnnxClassifier(Head(source), max_length=6, **QUICK).fit(reviews, y)
    learner.export(out := tmp_path / "out")
    assert [x.name for x in onnx.load(out / "model.onnx").graph.output] == ["hidden", "logits"]
    assert config(out)["architectures"] == ["BertForSequenceClassification"]
    assert [*config(out)["id2label"].values()] == learner.classes_.tolist()
    long = [" ".join(reviews[:3])]
    for again in (reopened(out, reviews, y), reopened(learner, reviews, y)):
        assert_allclose(again.predict_proba(long), learner.predict_proba(long), atol=1e-6)
    OnnxClassifier(Head(out), **QUICK).fit(reviews, np.arange(len(y)) % 3).export(out)
    assert [x.name for x in onnx.load(out / "model.onnx").graph.output] == ["hidden", "logits"]
    assert len(config(out)["id2label"]) == 3


def test_the_length_comes_back_from_a_checkpoint(tmp_path):
    (reviews, y), run = texts.reviews(), tmp_path / "run"
    learner = OnnxClassifier(Head(encoder(tmp_path / "in")), max_length=4, checkpoint=run, **QUICK)
    expected = learner.fit(reviews, y).predict_proba(reviews)
    assert_allclose(OnnxClassifier().load_checkpoint(run).predict_proba(reviews), expected)


def test_images_give_the_input_and_its_preprocessing_back(tmp_path):
    text = "g (float[N,3,6,6] pixel_values) => (float[N,4] logits) { c = Conv(pixel_values, k)"
    text += " p = GlobalAveragePool(c) f = Flatten(p) logits = Gemm(f, w) }"
    model = parse(text, k=normal(4, 3, 3, 3), w=normal(4, 4))
    steps = {"image_processor_type": "ViTImageProcessor", "size": {"height": 6, "width": 6}}
    steps |= {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    source = folder(tmp_path / "in", model, config=BERT, preprocessor_config=steps)
    pictures = PICTURES[:, :6, :6]
    learner = OnnxClassifier(Head(Images(source)), **QUICK).fit(pictures, WORDS)
    for fitted in (pickle.loads(pickle.dumps(learner)), reopened(learner, pictures, WORDS)):
        fitted.export(out := tmp_path / "out", interface="full")
        assert config(out, "preprocessor_config")["do_normalize"] is False
        fitted.export(out)
        exported = onnx.load(out / "model.onnx")
        assert exported.graph.input == model.graph.input and not exported.metadata_props
        assert config(out, "preprocessor_config") == steps
        pixels = pictures.transpose(0, 3, 1, 2).astype(np.float32) / 127.5 - 1
        logits = served(out / "model.onnx", pixel_values=pixels)["logits"]
        assert_allclose(softmax(logits, 1), learner.predict_proba(pictures), atol=1e-5)


def test_images_that_the_server_would_prepare_otherwise_are_refused(tmp_path):
    steps = {"image_processor_type": "ViTImageProcessor", "size": {"height": 6, "width": 6}}
    source = folder(tmp_path / "in", convolutional(), preprocessor_config=steps)
    learner = OnnxClassifier(Head(Images(source, resize="pad")), **QUICK).fit(PICTURES, WORDS)
    with pytest.raises(ValueError, match=r"resize='pad'.*interface='full'"):
        learner.export(tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_adapters_can_be_switched_in_the_sources_interface(tmp_path):
    first, second = (
        OnnxClassifier(Head(LoRA(network(), 2)), **QUICK).fit(X, word == WORDS) for word in "ab"
    )
    first.export(tmp_path / "m.onnx", "inputs", interface="source")
    second.save_adapter(tmp_path / "b.onnx_adapter")
    (adapter := ort.LoraAdapter()).Load(str(tmp_path / "b.onnx_adapter"))
    (options := ort.RunOptions()).add_active_adapter(adapter)
    (logits,) = ort.InferenceSession(tmp_path / "m.onnx").run(None, {"x": X}, options)
    assert_allclose(softmax(logits, 1), second.predict_proba(X), atol=1e-6)


NAMED = {
    "transformers": ({"id2label": dict(enumerate("cab"))}, lambda c: [*c["id2label"].values()]),
    "timm": ({"pretrained_cfg": {}, "label_names": list("cab")}, lambda c: c["label_names"]),
}


@pytest.mark.parametrize("library", [*NAMED, "ultralytics"])
def test_names_of_classes_are_read_and_written(library, tmp_path):
    model, (settings, read) = (
        network(outputs="float[N,3] out", width=3),
        NAMED.get(library, ({}, 0)),
    )
    if not settings:
        onnx.helper.set_model_props(model, {"names": "{0: 'c', 1: 'a', 2: 'b'}"})
    source, out = folder(tmp_path / "in", model, config=settings), tmp_path / "out"
    columns = served(source / "model.onnx", x=X)["out"].argmax(1)
    assert (reopened(source, X, WORDS).predict(X) == np.array(list("cab"))[columns]).all()
    other = np.tile(list("wxyz"), 3)
    for learner, y, names in (
        (OnnxClassifier(source, **QUICK).fit(X, WORDS, classes=list("bca")), WORDS, "bca"),
        (OnnxClassifier(Head(source), **QUICK).fit(X, other), other, "wxyz"),
    ):
        learner.export(out, interface="source")
        (*entries,) = onnx.load(out / "model.onnx").metadata_props
        written = read(config(out)) if read else [*ast.literal_eval(entries[0].value).values()]
        assert written == list(names)
        assert (reopened(out, X, y).predict(X) == learner.predict(X)).all()


def test_the_kind_of_problem_and_the_number_of_labels_follow_y(tmp_path):
    stated = BERT | {"problem_type": "single_label_classification", "id2label": {0: "n", 1: "p"}}
    source, out = folder(tmp_path / "in", network(), config=stated), tmp_path / "out"
    for learner, y, problem, count in (
        (OnnxClassifier, (normal(12, 3) > 0) * 1, "multi_label_classification", 3),
        (OnnxRegressor, X[:, 0], "regression", 1),
        (OnnxClassifier, WORDS, "single_label_classification", 3),
    ):
        learner(Head(source), **QUICK).fit(X, y).export(out)
        assert (config(out)["problem_type"], len(config(out)["id2label"])) == (problem, count)
        assert served(out / "model.onnx", x=X)["out"].shape == (12, count)


def test_nothing_stays_from_an_earlier_export(tmp_path):
    (reviews, _), source, out = texts.reviews(), encoder(tmp_path / "in"), tmp_path / "out"
    model = onnx.load(source / "model.onnx")
    (words,) = (tensor for tensor in model.graph.initializer if tensor.name == "words")
    words.CopyFrom(onnx.numpy_helper.from_array(normal(64, 8), "words"))
    for location in ("first.bin", "second.bin"):
        onnx.save(
            deepcopy(model), source / "model.onnx", save_as_external_data=True, location=location
        )
        settings = {"pooling": "cls", "max_length": 4} if location == "first.bin" else {}
        (learner := OnnxEmbedder(source, max_iter=0, **settings).fit(reviews)).export(out)
    assert {path.name for path in out.rglob("*")} == {"model.onnx", "second.bin", "tokenizer.json"}
    assert_allclose(
        reopened(out, reviews, None, OnnxEmbedder).transform(reviews), learner.transform(reviews)
    )

    (out / "sentence_bert_config.json").write_text('{"max_seq_length": 3}')
    with pytest.raises(FileExistsError, match=r"sentence_bert_config.json' would stay"):
        learner.export(out)


def test_data_that_outgrows_its_files_gets_more_and_is_counted(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxcustom.bundle.exporting._LARGEST_CHUNK", 5000)
    text = "g (float[N,32] x) => (float[N,32] y) { h = MatMul(x, a) y = MatMul(h, b) }"
    stated = BERT | {"transformers.js_config": {"use_external_data_format": {"model": 1, "b": 4}}}
    source = folder(
        tmp_path / "in", parse(text, a=normal(32, 32), b=-normal(32, 32)), config=stated
    )
    (learner := OnnxRegressor(source, max_iter=0).fit(x := normal(2, 32), x)).export(
        out := tmp_path / "o"
    )
    assert sorted(p.name for p in out.glob("*data*")) == ["model.onnx_data", "model.onnx_data_1"]
    counts = config(out)["transformers.js_config"]["use_external_data_format"]
    assert (counts["model.onnx"], counts["b"]) == (2, 4)
    assert_allclose(served(out / "model.onnx", x=x)["y"], learner.predict(x), atol=1e-4)


def test_an_output_that_a_head_cuts_off_is_named(tmp_path):
    model = network("out = Tanh(z)", "float[N,5] a, float[N,2] out")
    learner = OnnxClassifier(Head(model, output="a"), **QUICK).fit(X, WORDS)
    with pytest.warns(UserWarning, match=r"lacks the model's outputs \['out'\]"):
        learner.export(tmp_path / "m.onnx", interface="source")


def test_a_run_of_the_last_release_exports_as_it_did(tmp_path):
    stored = Path(__file__).parents[1] / "data/released_2/images.pkl"
    learner = pickle.loads(stored.read_bytes())
    with pytest.raises(ValueError, match="no record of the inputs and outputs"):
        learner.export(tmp_path, interface="source")
    learner.export(tmp_path)
    assert (served(tmp_path / "model.onnx", x=PICTURES)["label"] == learner.predict(PICTURES)).all()
