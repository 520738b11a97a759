"""The tensors for a text are those of transformers' tokenizers, over its classes and settings."""

import json
import string

import numpy as np
import onnx
import pytest
import transformers
from tokenizers import Tokenizer
from transformers.models.auto import tokenization_auto as auto

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.processors.text.reader import TextProcessor
from onnxcustom.processors.text.tokenizing import with_tokenizer

from support.texts import encoder

TEXTS = ["Ab é,c 你好", " a  b ", "a b c d e f g h i j k l m n o p q r", "b\nc"]
PAIRS = [("a B", "c"), ("a b c d e f g h i j", "k l m n o p q r s")]
CHARACTERS = [*string.ascii_letters, *",é你好[]<>/|_▁ĠĊ"]
LIMIT = 12
FLAGS = (
    "add_prefix_space", "do_lower_case", "strip_accents", "tokenize_chinese_chars", "legacy",
    "add_bos_token", "add_eos_token", "keep_accents", "split_by_punct",
)  # fmt: skip
# Each flag meets both values of the others that its class reads.
SETTINGS = [
    {},
    dict.fromkeys(FLAGS[:7], True) | {"truncation_side": "left", "padding_side": "left"},
    dict.fromkeys(FLAGS[:7], False) | {"model_input_names": ["input_ids", "attention_mask"]},
    {"add_prefix_space": True, "legacy": False, "strip_accents": True, "keep_accents": True},
    {"split_by_punct": True, "model_input_names": ["input_ids", "token_type_ids"]},
]
# These take boxes or nodes beside a text, or cannot be made without a file or another package.
NOT_OF_TEXT = ("Layout", "Markup", "Udop", "Parakeet", "Pegasus", "RoFormer", "Tokenizers")
# The first class overlooks its own setting. The second turns a pair round for left padding.
PINNED = {
    "DPRQuestionEncoderTokenizer": {"do_lower_case": True},
    "SplinterTokenizer": {"padding_side": "right"},
}


def class_names():
    for name in sorted(set(filter(None, auto.TOKENIZER_MAPPING_NAMES.values()))):
        kind = auto.tokenizer_class_from_name(name)
        is_fast = isinstance(kind, type) and issubclass(kind, transformers.TokenizersBackend)
        if is_fast and not name.startswith(NOT_OF_TEXT):
            yield name


def save_tiny(name, folder):
    """Save a tokenizer of this class with a vocabulary of characters, and a model beside it."""
    kind = auto.tokenizer_class_from_name(name)
    model = json.loads((empty := kind()).backend_tokenizer.to_str())["model"]
    known = empty.get_vocab()
    pieces = [*sorted(known, key=known.get), *CHARACTERS, "__eng__", "__fra__"]
    affixed = ["##" + c if model["type"] == "WordPiece" else c + "</w>" for c in CHARACTERS]
    pieces = list(dict.fromkeys(pieces + affixed))
    if model["type"] == "Unigram":
        tiny = kind(vocab=[(piece, -1.0 * (piece not in known)) for piece in pieces])
    else:
        tiny = kind(vocab={piece: i for i, piece in enumerate(pieces)})
    tiny.save_pretrained(folder)
    kind.from_pretrained(folder).save_pretrained(folder)  # only then has RemBERT its frame
    onnx.save(encoder(), folder / "model.onnx")
    return json.loads((folder / "tokenizer_config.json").read_text())


def reader(folder, settings):
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return TextProcessor(Bundle.load(folder), LIMIT)


def assert_same_tensors(ours, theirs, rows, **how):
    found = {name: column.unpadded() for name, column in ours.read(rows).items()}
    for number, row in enumerate(rows):
        texts = row if isinstance(row, tuple) else [row]
        expected = theirs(*texts, truncation=True, max_length=LIMIT, **how)
        ones = np.ones(len(expected.input_ids), int)
        expected = {"attention_mask": ones, "token_type_ids": 0 * ones, **expected}
        for name, column in found.items():
            assert column[number].tolist() == list(expected[name]), (row, name)


@pytest.mark.filterwarnings("ignore:.*only unknown tokens")
@pytest.mark.parametrize("name", list(class_names()))
def test_every_class_is_followed_or_its_setting_is_refused(name, tmp_path):
    saved = save_tiny(name, tmp_path)
    for changes in SETTINGS:
        ours = reader(tmp_path, saved | changes | PINNED.get(name, {}))
        try:
            ours.read(TEXTS)
        except UnsupportedModelError as error:
            # SeamlessM4T saves the frame of its target language.
            keys = ["src_lang"] if name.startswith("Seamless") else changes
            assert any(f"{key}=" in str(error) for key in keys)
            continue
        theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
        assert_same_tensors(ours, theirs, TEXTS)
        assert_same_tensors(ours, theirs, PAIRS)
        for token, number in () if changes else theirs.get_vocab().items():
            assert (ours.tokenizer.id_of(token), ours.tokenizer.token_of(number)) == (number, token)


@pytest.mark.parametrize("name", ["BertTokenizer", "RobertaTokenizer", "T5Tokenizer"])
def test_a_typed_special_token_stays_text_unless_the_settings_say_otherwise(name, tmp_path):
    saved = save_tiny(name, tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    theirs.add_tokens(["<new>"])
    theirs.save_pretrained(tmp_path)
    end = theirs.sep_token or theirs.eos_token
    text, ours = f"a{end}<new>", reader(tmp_path, saved)
    for rows, plain in [([text], ["a"]), ([(text, text)], ["a", "a"])]:
        ids = ours.read(rows)["input_ids"].values.tolist()
        assert ids.count(theirs.vocab[end]) == theirs(*plain).input_ids.count(theirs.vocab[end])
    for tokens in (ours.of_texts([text]), ours.of_words([[text]])):
        *pieces, last = theirs.convert_ids_to_tokens(tokens["input_ids"].values.tolist())
        assert (last, pieces[-1]) == (end, "<new>")
        assert end not in pieces
    assert_same_tensors(reader(tmp_path, saved | {"split_special_tokens": False}), theirs, [text])


def test_a_token_that_only_the_settings_add_is_found(tmp_path):
    saved = save_tiny("BertTokenizer", tmp_path)
    number = Tokenizer.from_file(str(tmp_path / "tokenizer.json")).get_vocab_size()
    added = {"added_tokens_decoder": {number: {"content": "abc", "special": False}}}
    ours = reader(tmp_path, saved | added)
    assert_same_tensors(ours, transformers.AutoTokenizer.from_pretrained(tmp_path), ["abc a"])


def test_the_models_settings_are_not_put_over_a_tokenizer_of_the_users(tmp_path):
    bundle = reader(tmp_path, save_tiny("BertTokenizer", tmp_path)).bundle
    own = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    own.normalizer.lowercase = False
    found = TextProcessor(with_tokenizer(bundle, own)).read([("A", "b")])
    assert found["input_ids"].values.tolist() == own.encode("A", "b").ids
    assert found["token_type_ids"].values.tolist() == own.encode("A", "b").type_ids


def test_a_model_without_a_mask_is_padded_on_its_tokenizers_side(tmp_path):
    saved = save_tiny("BertTokenizer", tmp_path)
    ours = reader(tmp_path, saved | {"padding_side": "left"})
    ours.mask = None
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    expected = theirs(TEXTS, padding="max_length", truncation=True, max_length=LIMIT).input_ids
    assert ours.read(TEXTS)["input_ids"][:].tolist() == expected
