"""Facts are read from the places that the table gives, and written back to them."""

import json
from dataclasses import replace

import pytest

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.pictures import Resizing

from support import parse

BARE = Bundle.load(parse("g (float[N] x) => (float[N] y) { y = Relu(x) }"))


def with_files(files):
    texts = {k: x if isinstance(x, str) else json.dumps(x) for k, x in files.items()}
    return replace(BARE, path="onnx/m.onnx", companions={k: x.encode() for k, x in texts.items()})


@pytest.mark.parametrize(
    "facts",
    [
        {"labels": ["no", "yes"], "problem_type": "regression", "architectures": ("Bert",)},
        {"context_length": 9, "genai_type": "llama", "generation_end_ids": [1, 2]},
        {"modules": [("Pooling", "2_Pooling")], "pooling": ("cls", "max"), "pooling_width": 8},
        {"chat_template": "{{ é }}", "columns": ["a", "b"]},
        {"resizing": Resizing("x", (2, 3), (4, 4), True, "bicubic")},
    ],
)
def test_what_is_written_is_read(facts):
    assert not any(getattr(BARE.config, name) for name in facts)
    config = BARE.with_config(**facts).config
    assert {name: getattr(config, name) for name in facts} == facts


def test_every_copy_of_a_fact_is_rewritten_and_nothing_else():
    old = {"n_positions": 5, "id2label": {"0": "a"}, "num_labels": 1, "other": 0}
    bundle = with_files({"config.json": old, "onnx/config.json": old | {"n_positions": 4}})
    assert bundle.config.max_positions == 4
    for data in bundle.with_config(max_positions=7, labels=["b", "c"]).companions.values():
        assert json.loads(data) == {
            "n_positions": 7,
            "id2label": {"0": "b", "1": "c"},
            "label2id": {"b": 0, "c": 1},
            "num_labels": 2,
            "other": 0,
        }


@pytest.mark.parametrize("damaged", ["{", "[1]"])
def test_a_damaged_file_harms_only_its_own_facts(damaged):
    config = with_files(
        {"special_tokens_map.json": damaged, "config.json": {"pad_token_id": 3}}
    ).config
    assert config.padding_id == 3 and config.get("special_tokens") is None
    with pytest.raises(ValueError, match=r"special_tokens_map\.json cannot be read"):
        assert config.special_tokens
