"""The examples in the README and the manual run, and the reference is complete."""

import inspect
import pkgutil
import re
import runpy
from pathlib import Path

import pytest

from onnxcustom import OnnxClassifier

from support import untraced

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "_doc").glob("*.md"))]
CODE = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
REFERENCE = re.findall(r"^   ~(\S+)$", (ROOT / "_doc/reference.rst").read_text(), re.MULTILINE)


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if CODE.search(p.read_text()) and p.name != "serving.md"],  # see .ci/servers
    ids=lambda page: page.name,
)
def test_code_blocks(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page.name == "language-models.md":  # a tiny Llama stands in for the one that it builds
        from support.decoders import save_built

        save_built(tmp_path / "smollm2-int4", "int4")
    if page.name == "detection.md":  # and a tiny YOLO, with pictures of squares
        from support import detectors

        (tmp_path / "yolo.onnx").write_bytes(detectors.export("v8").SerializeToString())
        detectors.save_data_set(tmp_path, (24, 8))
    if page.name == "seq2seq.md":  # and tiny ones for Whisper and T5
        from support import encoder_decoders

        encoder_decoders.save_example(tmp_path)
    if page.name == "sound.md":  # and a tiny wav2vec2, with hums and whistles
        from support import sounds

        sounds.save_example(tmp_path)
    if page.name == "ctc.md":  # and a tiny line reader too
        from support import transcribers

        transcribers.save_example(tmp_path)
    (script := tmp_path / "page.py").write_text("\n".join(CODE.findall(page.read_text())))
    with untraced():
        runpy.run_path(str(script), run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", CODE.sub("", page.read_text())):
        assert (page.parent / target).exists(), target


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"_doc/{page.name}" not in readme] == ["index.md"]


def test_the_reference_lists_every_public_name():
    files = (ROOT / "onnxcustom").glob("integrations/[!_]*")
    modules = ["", ".training", ".datasets", ".exceptions", ".extending", ".testing"]
    modules += [f".integrations.{file.stem}" for file in files]
    public = {
        name
        for module in (pkgutil.resolve_name(f"onnxcustom{suffix}") for suffix in modules)
        for name in getattr(module, "__all__", ())
    }
    listed = [path.rpartition(".")[2] for path in REFERENCE]
    assert sorted(listed) == sorted(public)


@pytest.mark.parametrize("path", [path for path in REFERENCE if ".exceptions." not in path])
def test_a_public_name_has_an_example_and_describes_its_parameters(path):
    thing = pkgutil.resolve_name(path)
    text = inspect.cleandoc(thing.__doc__)
    assert "\nExamples\n--------\n>>> " in text
    if "parameters are those of `OnnxClassifier`" in text:
        text += inspect.cleandoc(OnnxClassifier.__doc__)
    entries = re.findall(r"^\**(\w+(?:, \w+)*)(?: : .+)?\n    \S", text, re.MULTILINE)
    parameters = inspect.signature(thing).parameters if callable(thing) else ()
    assert set(parameters) <= set(", ".join(entries).split(", "))


def test_demo(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "_doc/examples/digits.py"))
    shown = capsys.readouterr()
    before, after = map(float, re.findall(r"\d\.\d+", shown.out))
    assert before < 0.9 < 0.96 < after and "100%" in shown.err
