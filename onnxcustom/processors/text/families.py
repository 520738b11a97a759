"""What transformers puts over a ``tokenizer.json``, by the class of the tokenizer."""

from __future__ import annotations

import re
from collections.abc import Iterator
from copy import deepcopy
from typing import Any

from onnxcustom.bundle.config import Config
from onnxcustom.exceptions import UnsupportedModelError

AS_SAVED = "PreTrainedTokenizerFast"
"""The class that takes its file as it is."""
_BERT = {
    "bert", "convbert", "distilbert", "dprcontextencoder", "dprquestionencoder", "dprreader",
    "electra", "funnel", "layoutlm", "lxmert", "mobilebert", "mpnet", "splinter", "squeezebert",
}  # fmt: skip
_BERT_SETTINGS = {
    "do_lower_case": ("lowercase", True),
    "strip_accents": ("strip_accents", None),
    "tokenize_chinese_chars": ("handle_chinese_chars", True),
}
"""The field of the normalizer that each sets, and its default."""
_BYTE_LEVEL = {
    "bart", "blenderbot", "codegen", "cohere", "deberta", "gpt2", "gptneox", "led", "longformer",
    "luke", "mvp", "qwen2", "qwen35", "roberta", "whisper",
}  # fmt: skip
_METASPACE = {
    "albert", "barthez", "bigbird", "camembert", "codellama", "debertav2", "fnet", "llama",
    "rembert", "xglm", "xlmroberta",
}  # fmt: skip
_CHECKED = {
    "do_lower_case": ("Lowercase", True, {"albert", "debertav2", "fnet", "rembert", "xlnet"}),
    "keep_accents": ("StripAccents", False, {"albert", "fnet", "rembert", "xlnet"}),
    "split_by_punct": ("Punctuation", True, {"debertav2"}),
}
"""Settings that have to agree with the file: a step, the value that asks for it, and for whom."""
_WITH_LANGUAGE = {"mbart", "mbart50", "nllb", "seamlessm4t"}
_WITH_SEGMENTS = (_BERT - {"distilbert", "funnel", "mpnet", "splinter"}) | {
    "deberta", "debertav2", "fnet",
}  # fmt: skip
_PADDING_LEFT = {"codellama", "cohere", "gemma", "llama", "xlnet"}


def family(config: Config) -> str:
    """Name the tokenizer's class as `_BERT` and the like do. By default it is the model's own."""
    name = re.sub(r"Tokenizer(Fast)?$|[-_]", "", config.tokenizer_class or config.model_type or "")
    is_borrowed = name == "Llama" and config.model_type not in (None, "llama")  # as by Mistral
    return "" if is_borrowed else name.lower()


def gives_segments(config: Config) -> bool:
    """Tell whether the second text of a pair has a segment of its own."""
    if config.tokenizer_inputs is not None:
        return "token_type_ids" in config.tokenizer_inputs
    # Before transformers 5, which states its backend, nearly every class gave them.
    return config.tokenizer_backend is None or family(config) in _WITH_SEGMENTS


def pads_left(config: Config) -> bool:
    side = config.padding_side or config.saved_padding_side
    return side == "left" if side else family(config) in _PADDING_LEFT


def with_settings(file: dict[str, Any], config: Config) -> dict[str, Any]:
    """Return the content of a ``tokenizer.json``, with the settings beside it put over it."""
    file = file | {key: deepcopy(file.get(key)) for key in ("normalizer", "pre_tokenizer")}
    name, stated = family(config), config.tokenizer_settings
    steps = [*_steps(file["normalizer"]), *_steps(file["pre_tokenizer"])]
    _check(name, stated, {step["type"] for step in steps}, file.get("post_processor"))
    for step in steps:
        step |= _changes(step, name, stated)
    if name in ("codellama", "llama") and stated.get("add_prefix_space") is False:
        kept = [step for step in _steps(file["normalizer"]) if step["type"] != "Prepend"]
        file["normalizer"] = {"type": "Sequence", "normalizers": kept} if kept else None
    if config.lowers_case and not any(step["type"] == "Lowercase" for step in steps):
        lowered = [{"type": "Lowercase"}, *_steps(file["normalizer"])]
        file["normalizer"] = {"type": "Sequence", "normalizers": lowered}
    return file | {"added_tokens": _added_tokens(file, config)}


def _steps(part: Any) -> Iterator[dict[str, Any]]:
    if part and part["type"] == "Sequence":
        for inner in part.get("normalizers") or part.get("pretokenizers") or ():
            yield from _steps(inner)
    elif part:
        yield part


def _changes(step: dict[str, Any], name: str, stated: dict[str, Any]) -> dict[str, Any]:
    has_space = stated.get("add_prefix_space")
    if step["type"] == "BertNormalizer" and name in _BERT:
        return {field: stated.get(key, usual) for key, (field, usual) in _BERT_SETTINGS.items()}
    if step["type"] == "ByteLevel" and name in _BYTE_LEVEL and has_space is not None:
        return {"add_prefix_space": has_space}
    if step["type"] != "Metaspace" or name not in _METASPACE:
        return {}
    if has_space is False:
        scheme = "first" if name == "debertav2" else "never"
    elif name == "llama" and "legacy" in stated:
        scheme = "always" if stated["legacy"] else "first"
    elif has_space:
        scheme = "first" if name.endswith("llama") else "always"
    else:
        return {}
    step.pop("add_prefix_space", None)  # what earlier files have in place of a scheme
    return {"prepend_scheme": scheme}


def _check(name: str, stated: dict[str, Any], steps: set[str], post_processor: Any) -> None:
    unmet = [
        key
        for key, (step, asks, names) in _CHECKED.items()
        if name in names and key in stated and (stated[key] == asks) != (step in steps)
    ]
    framing = (post_processor or {}).get("special_tokens", ())
    if name in _WITH_LANGUAGE and "src_lang" in stated and stated["src_lang"] not in framing:
        unmet.append("src_lang")
    if unmet:
        raise UnsupportedModelError(
            f"tokenizer_config.json has {unmet[0]}={stated[unmet[0]]!r}, but tokenizer.json was "
            "saved with another. Load the tokenizer with transformers and save it again, or pass "
            "its ids as X."
        )
    if name == "roformer":
        raise UnsupportedModelError(
            "RoFormerTokenizer splits words with Jieba, which its tokenizer.json leaves out. Pass "
            f"the ids as X; or, to do without Jieba, set tokenizer_class to {AS_SAVED!r}."
        )


def _added_tokens(file: dict[str, Any], config: Config) -> list[dict[str, Any]]:
    """List the file's added tokens, with those that only the settings name."""
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized", "special"], False)
    tokens = {token["content"]: token for token in file.get("added_tokens") or ()}
    for token in config.declared_tokens:
        tokens[token["content"]] = plain | token | tokens.get(token["content"], {})
    if missing := set(config.special_tokens.values()) - tokens.keys():
        vocabulary = file["model"]["vocab"]
        if not isinstance(vocabulary, dict):
            vocabulary = {text: number for number, (text, _) in enumerate(vocabulary)}
        for text in missing & vocabulary.keys():
            tokens[text] = plain | {"id": vocabulary[text], "content": text, "special": True}
    return sorted(tokens.values(), key=lambda token: token["id"])
