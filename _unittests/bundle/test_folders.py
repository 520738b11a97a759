"""Models given as a folder or on a hub, and the files that come with them."""

import shutil
import sys

import huggingface_hub
import numpy as np
import onnx
import pytest

from onnxcustom import Head, LoRA, OnnxRegressor
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.models.recipe import LastLayer, Problem

X = np.random.default_rng(0).normal(size=(12, 20)).astype(np.float32)
CONFIG = '{"model_type": "bert"}'


@pytest.fixture(scope="module")
def model():
    return OnnxRegressor(max_iter=1, tol=None, random_state=0).fit(X, X[:, :2]).to_onnx()


def lay_out(folder, model, *paths, **texts):
    for name in paths:
        (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
        if name.endswith(".onnx"):
            onnx.save(model, path)
        else:
            path.write_text(texts.get(path.stem, name))
    return folder


HUB = ("config.json", "tokenizer.json", "modules.json", "1_Pooling/config.json")


@pytest.mark.parametrize("given", ["", "onnx", "onnx/net.onnx"])
def test_a_hubs_layout_is_kept_however_it_is_named(tmp_path, model, given):
    strangers = ("README.md", "model.safetensors", "data/config.json", "onnx/._net.onnx")
    lay_out(tmp_path, model, "onnx/net.onnx", *HUB, *strangers, config=CONFIG)
    source = Bundle.load(tmp_path / given)
    assert (source.path, sorted(source.companions)) == ("onnx/net.onnx", sorted(HUB))


def test_the_nearest_companion_is_the_models(tmp_path, model):
    lay_out(tmp_path, model, "onnx/net.onnx", "onnx/tokenizer.json", *HUB)
    source = Bundle.load(tmp_path / "onnx/net.onnx")
    assert source.companion("tokenizer.json") == b"onnx/tokenizer.json"
    assert source.companion("modules.json") == b"modules.json"
    assert source.companion("vocab.txt") is None


def test_a_whole_folder_takes_nothing_from_above(tmp_path, model):
    lay_out(tmp_path, model, "int4/model.onnx", "int4/genai_config.json", *HUB)
    source = Bundle.load(tmp_path / "int4")
    assert (source.path, list(source.companions)) == ("model.onnx", ["genai_config.json"])


def test_unrelated_files_stay_behind(tmp_path, model):
    names = ("config.json", "vocab.txt", "app/config.json", "app/net.onnx")
    lay_out(tmp_path, model, *names, config='{"password": "1234"}')
    source = Bundle.load(tmp_path / "app/net.onnx")
    assert (source.path, source.companions) == ("net.onnx", {})


def test_a_folder_with_several_models_is_refused_with_their_list(tmp_path, model):
    lay_out(tmp_path, model, "onnx/a.onnx", "onnx/b.onnx")
    with pytest.raises(ValueError, match=r"2 models: onnx/a\.onnx, onnx/b\.onnx"):
        OnnxRegressor(tmp_path).fit(X, X[:, :2])


def test_recipes_keep_the_companions(tmp_path, model):
    lay_out(tmp_path, model, "onnx/net.onnx", "tokenizer.json")
    problem = Problem(None, lambda rank: LastLayer(1), np.random.default_rng(0))
    source = Head(LoRA(tmp_path)).build(problem)
    assert (source.path, list(source.companions)) == ("onnx/net.onnx", ["tokenizer.json"])


def test_a_model_on_the_hub_comes_with_its_tokenizer():
    source = Bundle.load("hf://Xenova/all-MiniLM-L6-v2/onnx/model_quantized.onnx")
    assert source.path == "onnx/model_quantized.onnx"
    assert {"config.json", "tokenizer.json"} <= source.companions.keys()


@pytest.mark.parametrize(
    ("address", "message"),
    [
        ("hf://Xenova/all-MiniLM-L6-v2", r"models: .*onnx/model_quantized\.onnx"),
        ("hf://Xenova/all-MiniLM-L6-v2/model.onnx", r"no file .* models are .*onnx/model\.onnx"),
        ("hf://Xenova", "names no repository"),
    ],
)
def test_an_address_without_one_model_is_refused(address, message):
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        Bundle.load(address)


def test_the_hubs_client_is_asked_for_by_name(monkeypatch):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(ImportError, match="pip install huggingface_hub"):
        Bundle.load("hf://owner/name/model.onnx")


def test_external_data_is_downloaded_with_its_model(tmp_path, model, monkeypatch):
    """The hub is a folder here, from which only what is asked for is copied."""
    remote = lay_out(tmp_path / "remote", model, "int4/genai_config.json", "fp32/model.onnx")
    copy = onnx.load_from_string(model.SerializeToString())
    onnx.save(copy, remote / "int4/model.onnx", save_as_external_data=True, location="m[1].data")
    names = [path.relative_to(remote).as_posix() for path in remote.rglob("*.*")]

    def download(repository, repo_type, revision, allow_patterns):
        assert (repository, revision) == ("owner/name", "v1")
        for name in huggingface_hub.utils.filter_repo_objects(names, allow_patterns=allow_patterns):
            (tmp_path / "cache" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(remote / name, tmp_path / "cache" / name)
        return str(tmp_path / "cache")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", lambda *_, **__: names)
    source = Bundle.load("hf://owner/name@v1/int4")
    assert (source.data_path, list(source.companions)) == ("m[1].data", ["genai_config.json"])
    assert source.to_onnx({}).graph.initializer == Bundle.load(model).to_onnx({}).graph.initializer
    assert not (tmp_path / "cache/fp32").exists()
