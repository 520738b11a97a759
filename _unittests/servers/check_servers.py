"""Each kind of export gives the estimator's numbers in the library that serves it.

``.ci/servers`` runs this, since optimum needs an older transformers than the other tests have.
"""

import contextlib
import json
import re
import runpy
import subprocess
from pathlib import Path

import numpy as np
import pytest
import transformers
from numpy.testing import assert_allclose
from optimum import onnxruntime as optimum
from sentence_transformers import SentenceTransformer
from servers import folders

from onnxcustom import Head, Images, LoRA, OnnxClassifier, OnnxEmbedder, OnnxRegressor
from onnxcustom.datasets import load_image_folder

HERE = Path(__file__).parent
PAGE = (HERE.parents[1] / "_doc/serving.md").read_text()
TEXTS = ["the film is good", "a bad plot", "the plot is bad in rome", "good", "in paris", "in rome"]
QUICK = {"max_iter": 3, "learning_rate": 0.01, "tol": None, "random_state": 0}


def blocks(language):
    return "\n".join(re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))


@pytest.fixture(scope="module", autouse=True)
def scratch(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("servers")):
        folders.make_all()
        yield


def scores(task, folder, X, **settings):
    """What optimum's pipeline gives each label, in the order of the sorted labels."""
    kind = "Image" if task == "image-classification" else "Sequence"
    model = getattr(optimum, f"ORTModelFor{kind}Classification").from_pretrained(folder)
    assert model.config.architectures[0].endswith(f"For{kind}Classification")
    parts = {"image_processor" if kind == "Image" else "tokenizer": str(folder)}
    rows = transformers.pipeline(task, model, top_k=9, **parts)(X, **settings)
    return [[x["score"] for x in sorted(row, key=lambda x: x["label"])] for row in rows]


def test_the_manual_in_python_and_in_node():
    Path("page.py").write_text(blocks("python"))
    page = runpy.run_path("page.py")
    Path("node_modules").symlink_to(HERE / "node_modules")
    Path("page.mjs").write_text(blocks("js"))
    answers = json.loads(subprocess.check_output(["node", "page.mjs"]))
    texts = page["texts"]
    ours = OnnxClassifier(Head("web-bert"), random_state=0).fit(texts, page["topics"])
    asked = ["the film is good", "in paris"]
    assert [answer["label"] for answer in answers] == ours.predict(asked).tolist()
    assert_allclose([x["score"] for x in answers], ours.predict_proba(asked).max(1), atol=1e-4)
    assert {*page["classifier"].predict(page["files"])} == {"red", "green", "blue"}
    served = [result.probs.data.numpy() for result in page["results"]]
    assert_allclose(served, page["classifier"].predict_proba(page["files"]), atol=0.03)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        ("bert", list("baabba")),
        (Head("bert"), list("baabba")),
        (Head("encoder"), [3, 5, 7, 7, 5, 3]),
        (Head(LoRA("bert", 2)), list("abcabc")),
        (Head("bert"), [["x", "y"], ["y"], ["z"], [], ["x"], ["x", "z"]]),
        (Head("bert", keep_classes=["a", "b"]), list("abcabc")),
    ],
    ids=["own head", "two classes", "bare encoder", "LoRA", "multilabel", "one more class"],
)
def test_optimum_classifies_texts(model, y, tmp_path):
    ours = OnnxClassifier(model, max_length=5, **QUICK).fit(TEXTS, y)
    ours.export(tmp_path)
    served = scores("text-classification", tmp_path, TEXTS, truncation=True)
    assert_allclose(served, ours.predict_proba(TEXTS), atol=1e-5)


def test_optimum_follows_an_order_of_classes_that_was_declared(tmp_path):
    ours = OnnxClassifier("bert", **QUICK).fit(TEXTS, list("baabba"), classes=["b", "a"])
    ours.export(tmp_path)
    assert_allclose(scores("text-classification", tmp_path, TEXTS), ours.predict_proba(TEXTS), 1e-4)


def test_optimum_predicts_numbers(tmp_path):
    ours = OnnxRegressor(Head("bert"), **QUICK).fit(TEXTS, np.arange(6.0))
    ours.export(tmp_path)
    served = scores("text-classification", tmp_path, TEXTS)
    assert_allclose(np.ravel(served), ours.predict(TEXTS), atol=1e-5)


def test_optimum_tags_words(tmp_path):
    words = [text.split() for text in TEXTS]
    tags = [["PLACE" if word in ("paris", "rome") else "O" for word in row] for row in words]
    ours = OnnxClassifier(Head("encoder"), **QUICK).fit(words, tags)
    ours.export(tmp_path)
    model = optimum.ORTModelForTokenClassification.from_pretrained(tmp_path)
    assert model.config.architectures == ["BertForTokenClassification"]
    served = transformers.pipeline("ner", model, tokenizer=str(tmp_path), ignore_labels=[])
    for row, labels, shares in zip(served(TEXTS), ours.predict(words), ours.predict_proba(words)):
        assert [token["entity"] for token in row] == labels
        assert_allclose([token["score"] for token in row], shares.max(1), atol=1e-5)


@pytest.mark.parametrize("settings", [{}, {"mean": 0.3, "std": 0.2}], ids=["as it came", "scaled"])
def test_optimum_classifies_images(settings, tmp_path):
    files, kinds = load_image_folder("photos")
    ours = OnnxClassifier(Head(Images("vit", **settings)), **QUICK).fit(files, kinds)
    ours.export(tmp_path)
    served = scores("image-classification", tmp_path, [*map(str, files)])
    assert_allclose(served, ours.predict_proba(files), atol=5e-3)


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("minilm", {"pooling": "cls", "normalize": False}),
        (Head("minilm"), {"n_components": 6}),
        ("encoder", {}),
        (Head("encoder"), {"n_components": 6}),
    ],
    ids=["another pooling", "a projection", "no modules", "a projection and no modules"],
)
def test_sentence_transformers_embeds(model, settings, tmp_path):
    ours = OnnxEmbedder(model, **QUICK | settings).fit(TEXTS, list("abbacc"))
    ours.export(tmp_path)
    served = SentenceTransformer(str(tmp_path), backend="onnx")
    assert_allclose(served.encode(TEXTS), vectors := ours.transform(TEXTS), atol=1e-5)
    assert served.get_sentence_embedding_dimension() == vectors.shape[1]
