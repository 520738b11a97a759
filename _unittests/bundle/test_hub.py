"""``hf://`` paths, with no network: the cache is built here."""

import huggingface_hub
import onnx
import pytest

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.hub import Address

from support import normal, parse


@pytest.fixture
def snapshot(tmp_path, monkeypatch, request):
    """The folder of the branch "main" of owner/name, with a model and its external data."""
    repository = tmp_path / f"{getattr(request, 'param', 'models')}--owner--name"
    (folder := repository / "snapshots" / ("a" * 40)).joinpath("onnx").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(folder.name)
    model = parse("g (float[N,2] x) => (float[N,2] y) { y = MatMul(x, w) }", w=normal(2, 2))
    onnx.save(model, folder / "onnx/net.onnx", save_as_external_data=True, size_threshold=0)
    (folder / "tokenizer.json").write_text("{}")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return folder


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("hf://a/b/", ("a/b", None, "", "model")),
        ("hf://models/a/b@v1/onnx/", ("a/b", "v1", "onnx", "model")),
        ("hf://a/b@refs/pr/3/m.onnx", ("a/b", "refs/pr/3", "m.onnx", "model")),
        ("hf://spaces/a/b@x%2Fy/m.onnx", ("a/b", "x/y", "m.onnx", "space")),
        ("hf://datasets/a/b@refs/convert/onnx/m", ("a/b", "refs/convert/onnx", "m", "dataset")),
    ],
)
def test_an_address_is_parsed_as_the_hub_does(text, expected):
    assert Address.parse(text) == Address(*expected) == Address.parse(str(Address(*expected)))


@pytest.mark.parametrize("text", ["hf://", "hf://name", "hf://buckets/a/b/m.onnx", "hf://a/b/../m"])
def test_what_is_no_place_in_a_repository_is_refused(text):
    with pytest.raises(ValueError, match=text):
        Address.parse(text)


@pytest.mark.parametrize("end", ["", "/onnx", "@main/onnx/net.onnx", f"@{'a' * 40}"])
def test_the_cache_serves_offline(snapshot, end):
    bundle = Bundle.load(f"hf://owner/name{end}")
    assert (bundle.path, list(bundle.companions)) == ("onnx/net.onnx", ["tokenizer.json"])
    assert (bundle.arrays["w"] == normal(2, 2)).all()


@pytest.mark.parametrize("snapshot", ["spaces"], indirect=True)
def test_the_type_of_the_repository_counts(snapshot):
    assert Bundle.load("hf://spaces/owner/name").path == "onnx/net.onnx"
    with pytest.raises(FileNotFoundError, match="HF_HUB_OFFLINE"):
        Bundle.load("hf://owner/name")


def test_a_file_that_is_not_cached_is_named(snapshot):
    with pytest.raises(FileNotFoundError, match=r"name/other\.onnx.*onnx/net\.onnx"):
        Bundle.load("hf://owner/name/other.onnx")
