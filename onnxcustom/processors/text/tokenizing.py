"""A model's tokenizer and its limit of length, from the files that travel with the model."""

from __future__ import annotations

import os
import posixpath
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxcustom.analysis.positions import longest_rows
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.data.columns import TOKENS
from onnxcustom.data.rows import Field
from onnxcustom.frontend.defaults import default, has_default
from onnxcustom.frontend.tracing import declared_inputs, trace
from onnxcustom.graph import placeholder
from onnxcustom.graph.tensors import size
from onnxcustom.graph.types import Symbol, widened
from onnxcustom.messages import brief
from onnxcustom.processors.text.tokenizer import library

TOKENIZER = "tokenizer.json"
_ITS_SETTINGS = (
    "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja", "chat_template.json",
)  # fmt: skip


def tokenizer_files(tokenizer: Any) -> dict[str, bytes]:
    """Read the files that ``tokenizer`` stands for: a tokenizer, and the settings beside it."""
    if not isinstance(tokenizer, str | os.PathLike):
        if not isinstance(tokenizer, library().Tokenizer):
            raise ValueError(
                "tokenizer must be the path of a tokenizer.json or a tokenizers.Tokenizer, not "
                f"{brief(repr(tokenizer), 60)}. Of one from transformers, pass its "
                "backend_tokenizer."
            )
        return {TOKENIZER: tokenizer.to_str().encode()}
    path = Path(tokenizer).expanduser()
    path = path / TOKENIZER if path.is_dir() else path
    files = {TOKENIZER: path.read_bytes()}
    settings = (path.with_name(name) for name in _ITS_SETTINGS if path.name == TOKENIZER)
    return files | {file.name: file.read_bytes() for file in settings if file.is_file()}


def with_tokenizer(bundle: Bundle, tokenizer: Any) -> Bundle:
    """Return the bundle with this tokenizer in place of any that it came with."""
    if tokenizer is None:
        return bundle
    companions = dict(bundle.companions)
    for name, data in tokenizer_files(tokenizer).items():
        companions[name] = data
        if (beside := posixpath.join(posixpath.dirname(bundle.path), name)) in companions:
            companions[beside] = data
    return replace(bundle, companions=companions)


def padding_id(bundle: Bundle) -> int:
    """Find the padding token. The mask hides it; but some models find a row's last token by it."""
    config = bundle.config
    if config.padding_id is not None:
        return config.padding_id
    text = config.special_tokens.get("pad_token")
    return config.added_tokens.get(text, config.tokenizer_padding_id or 0)


def longest_input(bundle: Bundle, ids: str) -> int | None:
    """Find the most tokens that a model takes, by its configuration and its tables of positions."""
    config = bundle.config
    stated = [config.max_positions, config.context_length, config.max_tokens]
    limits = list(filter(None, [*stated, config.max_sentence_tokens]))
    if len(limits) < 2:  # one alone may be wrong: RoBERTa states two positions more than it takes
        limits += filter(None, [_longest_by_graph(bundle, ids)])
    return min(limits) if limits else config.truncation


def _longest_by_graph(bundle: Bundle, ids: str) -> int | None:
    types = declared_inputs(bundle.structure())
    inputs = {
        name: Field(widened(known.dtype).str, (TOKENS,)).placeholder()
        if known.shape == types[ids].shape
        else placeholder(widened(known.dtype), known.shape)
        for name, known in types.items()
        if known.dtype is not None and not has_default(name, known)
    }
    rows = size(inputs[ids], 0)
    defaults = {k: default(k, types, 0, inputs, rows) for k in types if k not in inputs}
    graph = trace(bundle, inputs | {k: x for k, x in defaults.items() if x is not None})
    return longest_rows(graph.outputs.values(), Symbol((TOKENS,)))
