"""Models written to the disk, and run from there by onnxruntime alone."""

import json
import os
import pickle

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from sklearn.exceptions import NotFittedError

from onnxcustom import Head, LoRA, OnnxClassifier, OnnxRegressor
from onnxcustom.bundle import exporting

from support import normal

X, Y = normal(12, 20), normal(12, 2)
QUICK = {"max_iter": 2, "tol": None, "random_state": 0}
COMPANIONS = {
    "config.json": '{"model_type": "bert"}',
    "tokenizer.json": '{"model": "é"}',
    "modules.json": "[]",
    "1_Pooling/config.json": "{}",
}


@pytest.fixture(scope="module")
def fitted():
    return OnnxRegressor(**QUICK).fit(X, Y)


@pytest.fixture
def original(tmp_path, fitted):
    """A folder as a hub has it, with external data."""
    for name, text in (COMPANIONS | {"README.md": "Not needed."}).items():
        (path := tmp_path / "original" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
    (path := tmp_path / "original/onnx/net.onnx").parent.mkdir()
    onnx.save(fitted.to_onnx(), path, save_as_external_data=True, location="net.onnx_data")
    return tmp_path / "original"


def contents(folder):
    files = filter(os.path.isfile, folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def predicted(path):
    return ort.InferenceSession(str(path)).run(None, {"X": X})[0]


def test_a_file_stands_alone(tmp_path, original):
    learner = OnnxRegressor(original, **QUICK).fit(X, -Y)
    learner.export(str(tmp_path / "new/model.onnx"))
    assert list(contents(tmp_path / "new")) == ["model.onnx"]
    np.testing.assert_allclose(predicted(tmp_path / "new/model.onnx"), learner.predict(X), 1e-5)


@pytest.mark.parametrize("recipe", [lambda model: model, lambda model: Head(LoRA(model))])
def test_a_folder_is_laid_out_as_the_source_was_even_once_that_is_gone(tmp_path, original, recipe):
    stored = pickle.dumps(OnnxRegressor(recipe(original), **QUICK).fit(X, -Y))
    before = contents(original.rename(tmp_path / "moved"))
    (learner := pickle.loads(stored)).export(tmp_path / "new")
    after = contents(tmp_path / "new")
    assert after.keys() == before.keys() - {"README.md"}
    changed = {name for name in COMPANIONS if after[name] != before[name]}
    assert changed == ({"config.json"} if isinstance(learner.model, Head) else set())
    served = predicted(tmp_path / "new/onnx/net.onnx")
    np.testing.assert_allclose(served, learner.predict(X), 1e-5, 1e-6)


def test_a_model_may_be_exported_over_its_source(original, monkeypatch):
    before, learner = contents(original), OnnxRegressor(original, **QUICK).fit(X, -Y)
    monkeypatch.chdir(original / "onnx")
    learner.export("..")
    assert contents(original).keys() == before.keys()
    np.testing.assert_allclose(predicted("net.onnx"), learner.predict(X), 1e-5)


@pytest.mark.parametrize(("path", "file"), [("big.onnx", "big.onnx"), ("", "model.onnx")])
def test_a_model_too_large_for_one_file_gets_external_data(
    tmp_path, fitted, monkeypatch, path, file
):
    monkeypatch.setattr(exporting, "LARGEST_FILE", 4000)
    fitted.export(tmp_path / path)
    assert sorted(contents(tmp_path)) == [file, f"{file}.data"]
    np.testing.assert_allclose(predicted(tmp_path / file), fitted.predict(X), 1e-5)
    assert onnx.load(tmp_path / file).graph.node == fitted.to_onnx().graph.node


@pytest.mark.parametrize("path", ["", "onnx/net.onnx"])
def test_a_failed_export_leaves_the_old_one(original, monkeypatch, path):
    def full(descriptor):
        raise OSError("No space left on device")

    before, learner = contents(original), OnnxRegressor(original, **QUICK).fit(X, -Y)
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        learner.export(original / path)
    assert contents(original) == before


def test_a_new_heads_classes_take_the_place_of_the_old_ones(tmp_path, original):
    config = {"model_type": "bert", "id2label": {"0": "no", "1": "yes"}, "label2id": {"no": 0}}
    (original / "config.json").write_text(json.dumps(config))
    OnnxClassifier(Head(original), **QUICK).fit(X, list("cab") * 4).export(tmp_path / "new")
    assert json.loads((tmp_path / "new/config.json").read_bytes()) == {
        "model_type": "bert",
        "id2label": {"0": "a", "1": "b", "2": "c"},
        "label2id": {"a": 0, "b": 1, "c": 2},
    }


def test_what_cannot_be_exported_is_refused(tmp_path, fitted):
    with pytest.raises(NotFittedError):
        OnnxRegressor().export(tmp_path)
    for path in ("", None, "hf://owner/name"):
        with pytest.raises(ValueError, match="a file or a folder on the disk"):
            fitted.export(path)
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(NotADirectoryError, match="is a file"):
        fitted.export(tmp_path / "notes")
    assert contents(tmp_path) == {"notes": b"mine"}
