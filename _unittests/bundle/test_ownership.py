"""What is written into a folder replaces only the model's own files."""

import json
import os
import re
import shutil

import numpy as np
import onnx
import pytest
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression
from sklearn.tree import DecisionTreeClassifier

from onnxcustom import MLP, Head, Images, LoRA, OnnxClassifier, OnnxEmbedder, OnnxRegressor
from onnxcustom.bundle import exporting
from onnxcustom.exceptions import CheckpointError

from support import normal, parse, texts

X, Y = normal(12, 20), np.arange(12) % 3
AS_IS = {"max_iter": 0, "random_state": 0}
CONFIG = {"model_type": "bert", "id2label": {"0": "a", "1": "b", "2": "c"}}


def network(width=30):
    text = """g (float[N,20] x) => (float[N,3] y) {
        ["/fc/MatMul"] m = MatMul(x, u)  h = Tanh(m)  ["/out/Gemm"] y = Gemm(h, w, b) }"""
    return parse(text, u=normal(20, width), w=normal(width, 3), b=normal(3))


def stranger():
    return parse("g (float[N,20] x) => (float[N,30] y) { y = MatMul(x, v) }", v=normal(20, 30))


def put(path, content):
    """A model's large tensors go to weights.bin."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, onnx.ModelProto):
        onnx.save(content, path, save_as_external_data=True, location="weights.bin")
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content))


@pytest.fixture
def source(tmp_path):
    files = {"onnx/model.onnx": network(), "config.json": CONFIG, "tokenizer.json": "words"}
    for name, content in (files | {"vocab.txt": "a b", "1_Pooling/config.json": {}}).items():
        put(tmp_path / "source" / name, content)
    return tmp_path / "source"


def fitted(model, y=Y):
    return OnnxClassifier(model, **AS_IS).fit(X, y)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_refused(write, folder, name, error=FileExistsError):
    before = contents(folder)
    with pytest.raises(error, match=rf"^'?{re.escape(str(folder / name))}"):
        write(folder)
    assert contents(folder) == before


@pytest.mark.parametrize("has_export", [False, True])
@pytest.mark.parametrize("config", [{"database": "orders"}, {"model_type": "gpt2"}, "a: 1", [1]])
def test_a_foreign_configuration_is_kept(tmp_path, source, config, has_export):
    learner = fitted(source)
    if has_export:
        learner.export(tmp_path / "app")
    put(tmp_path / "app/config.json", config)
    assert_refused(learner.export, tmp_path / "app", "config.json")


@pytest.mark.parametrize(
    "name",
    ["tokenizer.json", "vocab.txt", "1_Pooling/config.json", "onnx/weights.bin", "onnx/model.onnx"],
)
def test_a_foreign_file_of_any_other_name_is_kept(tmp_path, source, name):
    put(tmp_path / "app" / name, "mine")
    assert_refused(fitted(source).export, tmp_path / "app", name)


@pytest.mark.parametrize("other", [stranger, lambda: network(40)])
@pytest.mark.parametrize("recipe", [lambda model: model, lambda model: Head(model, replace=False)])
def test_another_model_of_the_same_name_is_kept(tmp_path, source, other, recipe):
    put(tmp_path / "app/onnx/model.onnx", other())
    assert_refused(fitted(recipe(source)).export, tmp_path / "app", "onnx/model.onnx")


def test_another_kind_of_model_from_scikit_learn_is_kept(tmp_path):
    """These hold what they have learned in attributes, so no tensor tells them apart."""
    linear = to_onnx(LogisticRegression().fit(X, Y), X[:1])
    for model in (linear, Head(linear), linear, Head(linear, keep_classes=True), linear):
        fitted(model).export(tmp_path)
    onnx.save(to_onnx(DecisionTreeClassifier().fit(X, Y), X[:1]), tmp_path / "model.onnx")
    assert_refused(fitted(linear).export, tmp_path, "model.onnx")


def test_a_new_network_replaces_only_one_for_the_same_inputs(tmp_path):
    for width in (4, 5):
        fitted(MLP((width, width))).export(tmp_path)
    narrow = OnnxRegressor(**AS_IS).fit(X[:, :2], Y)
    assert_refused(narrow.export, tmp_path, "model.onnx")


@pytest.mark.parametrize("by_link", [False, True])
def test_data_that_another_model_reads_is_kept(source, by_link):
    learner, other = fitted(source / "onnx/model.onnx"), source / "onnx/old.onnx"
    shutil.copy(source / "onnx/model.onnx", other)
    if by_link:
        other.write_bytes(other.read_bytes().replace(b"weights.bin", b"aliased.bin"))
        (source / "onnx/aliased.bin").symlink_to("weights.bin")
    assert_refused(learner.export, source, "onnx/weights.bin")


def test_a_named_file_is_replaced_but_not_a_renamed_models_data(tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "LARGEST_FILE", 2000)
    learner = fitted(network())
    put(tmp_path / "big.onnx", stranger())
    for _ in range(2):
        learner.export(tmp_path / "big.onnx")
    (tmp_path / "big.onnx").rename(tmp_path / "first.onnx")
    assert_refused(lambda folder: learner.export(folder / "big.onnx"), tmp_path, "big.onnx.data")


@pytest.mark.parametrize("other", ["onnx/model_quantized.onnx", "model.safetensors"])
def test_labels_that_another_model_reads_are_kept(source, other):
    put(source / other, "Its columns are a, b and c.")
    fitted(source / "onnx/model.onnx", np.array(list("abc"))[Y]).export(source)
    assert_refused(fitted(Head(source / "onnx/model.onnx"), Y % 2).export, source, "config.json")


def test_every_recipe_replaces_its_source_and_its_earlier_exports(tmp_path, source):
    names = np.array(list("abcd"))[np.arange(12) % 4]
    exports = [
        (fitted(Head(source, keep_classes=True), names), "auto"),
        (fitted(Head(LoRA(source), replace=True), Y % 2), "inputs"),
        (fitted(LoRA(Head(source))), "branch"),
        (OnnxRegressor(Head(source, output="m"), **AS_IS).fit(X, Y), "auto"),
        (fitted(source, names[Y]), "auto"),
    ]
    for learner, adapters in exports * 2:
        learner.export(source, adapters)
        learner.export(tmp_path / "new", adapters)
        for name in ("config.json", "onnx/model.onnx", "onnx/weights.bin"):
            assert (source / name).read_bytes() == (tmp_path / "new" / name).read_bytes()
    fitted(Head(source)).export(source)
    fitted(Head(source), Y % 2).export(source)


def test_a_model_that_takes_raw_pictures_replaces_its_source(tmp_path):
    text = "g (float[N,3,4,4] x) => (float[N,3] y) { f = Flatten(x)  y = MatMul(f, w) }"
    put(tmp_path / "model.onnx", parse(text, w=normal(48, 3)))
    model = Images(tmp_path, mean=[0.5] * 3, std=[0.2] * 3)
    OnnxClassifier(model, **AS_IS).fit(np.zeros((12, 4, 4, 3), np.uint8), Y).export(tmp_path)


def test_an_embedder_replaces_its_own_pooling(tmp_path):
    for pooling in ("cls", "mean"):
        embedder = OnnxEmbedder(texts.encoder(), tokenizer=texts.tokenizer(), pooling=pooling)
        embedder.set_params(**AS_IS).fit(["good", "bad"]).export(tmp_path)
    assert json.loads((tmp_path / "1_Pooling/config.json").read_text())["pooling_mode_mean_tokens"]


@pytest.mark.parametrize("place", ["links", "models--owner--name/snapshots/1234"])
def test_what_a_link_leads_to_is_kept_and_so_is_a_hubs_cache(tmp_path, source, place):
    learner, before = fitted(Head(source), Y % 2), contents(source)
    shutil.copytree(source, folder := tmp_path / place, copy_function=os.symlink)
    if place == "links":
        learner.export(folder)
    else:
        assert_refused(learner.export, folder, "onnx/model.onnx")
    assert contents(source) == before


def test_an_adapter_replaces_only_one_of_the_same_model(tmp_path):
    for rank in (2, 3):
        fitted(LoRA(network(), rank=rank)).save_adapter(tmp_path)
    assert_refused(fitted(LoRA(network(40))).save_adapter, tmp_path, "adapter_config.json")
    put(tmp_path / "adapter_config.json", {"voltage": 230})
    assert_refused(fitted(LoRA(network())).save_adapter, tmp_path, "adapter_config.json")


@pytest.mark.parametrize("name", ["manifest.json", "state.bin", "step.onnx"])
def test_a_training_step_keeps_foreign_files(tmp_path, name):
    put(tmp_path / name, {"name": "A web app"})
    assert_refused(OnnxClassifier(network()).training_step(X, Y).save, tmp_path, name)


def test_a_training_step_keeps_another_models(tmp_path):
    OnnxRegressor().training_step(X[:, :2], Y).save(tmp_path)
    assert_refused(OnnxClassifier(network()).training_step(X, Y).save, tmp_path, "manifest.json")


def test_a_checkpoint_keeps_another_programs(tmp_path):
    put(tmp_path / "model.checkpoint", "mine")
    put(tmp_path / "lock", "")

    def fit(folder):
        OnnxClassifier(network(), max_iter=1, tol=None, checkpoint=folder).fit(X, Y)

    assert_refused(fit, tmp_path, "model.checkpoint", CheckpointError)
