"""A model's tokenizer and its limit of length, from the files that travel with the model."""

from __future__ import annotations

import json
import os
import posixpath
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from onnxcustom.analysis.positions import longest_rows, reads_last
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.reuse import traced_once
from onnxcustom.data.columns import TOKENS
from onnxcustom.data.rows import Field
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.defaults import default, has_default
from onnxcustom.frontend.tracing import declared_inputs, trace
from onnxcustom.graph import Value, placeholder
from onnxcustom.graph.tensors import size
from onnxcustom.graph.types import Symbol, widened
from onnxcustom.messages import brief
from onnxcustom.processors.text.families import AS_SAVED, gives_segments, with_settings
from onnxcustom.processors.text.tokenizer import library

TOKENIZER = "tokenizer.json"
_LENGTH = Symbol((TOKENS,))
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
    companions, files = dict(bundle.companions), tokenizer_files(tokenizer)
    for name, data in files.items():
        companions[name] = data
        if (beside := posixpath.join(posixpath.dirname(bundle.path), name)) in companions:
            companions[beside] = data
    bundle = replace(bundle, companions=companions)
    return bundle if "tokenizer_config.json" in files else as_saved(bundle)


def as_saved(bundle: Bundle) -> Bundle:
    """Return the bundle with a class of tokenizer that puts no setting over the file, if needed."""
    try:
        file, config = json.loads(bundle.companion(TOKENIZER) or b""), bundle.config
        with suppress(UnsupportedModelError):
            followed = with_settings(file, config)
            if all(followed[key] == file.get(key) for key in ("normalizer", "pre_tokenizer")):
                return bundle
        inputs = ["input_ids", *["token_type_ids"] * gives_segments(config), "attention_mask"]
    except (ValueError, TypeError, LookupError):  # reported when a text is read
        return bundle
    return bundle.with_config(tokenizer_class=AS_SAVED, tokenizer_inputs=inputs)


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
    positions, padding = config.max_positions, config.padding_position
    if positions and padding is not None:
        positions -= padding + 1
    stated = [positions, config.context_length, config.stated_length]
    limits = list(filter(None, stated))
    if len(limits) < 2:  # one alone may be wrong
        limits += filter(None, [longest_rows(_outputs(bundle, ids), _LENGTH)])
    return min(limits) if limits else config.truncation


def read_ending(bundle: Bundle, ids: str) -> tuple[bool, bool]:
    """Tell whether a model reads the last position, and if so whether it numbers them itself."""
    return traced_once(bundle, ("ending", ids), lambda: _find_ending(bundle, ids))


def _find_ending(bundle: Bundle, ids: str) -> tuple[bool, bool]:
    try:
        outputs = _outputs(bundle, ids)
    except ValueError:  # reported when it is traced for the rows
        return False, False
    if not reads_last(outputs, _LENGTH):
        return False, False
    is_told = "position_ids" in declared_inputs(bundle.structure())
    return True, not is_told and longest_rows(outputs, _LENGTH) is not None


def _outputs(bundle: Bundle, ids: str) -> list[Value]:
    """Trace the outputs for rows of any length, but for a decoder's cache."""
    types = declared_inputs(bundle.structure())
    inputs = {
        name: Field(widened(known.dtype).str, (TOKENS,)).placeholder()
        if known.shape == types[ids].shape
        else placeholder(widened(known.dtype), known.shape)
        for name, known in types.items()
        if known.dtype is not None and not has_default(name, known)
    }
    rows = size(inputs[ids], 0)
    rest = inputs, rows, bundle.config.padding_position
    defaults = {k: default(k, types, 0, *rest) for k in types if k not in inputs}
    graph = trace(bundle, inputs | {k: x for k, x in defaults.items() if x is not None})
    return [x for name, x in graph.outputs.items() if not name.startswith("present")]
