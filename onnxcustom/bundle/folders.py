"""A model's folder: which file is the model, and which small files belong with it."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from onnxcustom.messages import brief

_TELLING = (
    "genai_config.json", "modules.json", "preprocessor_config.json", "processor_config.json",
    "tokenizer.json", "tokenizer_config.json",
)  # fmt: skip
"""Names that only a model's folder has."""
COMPANIONS = (
    *_TELLING,
    "config.json", "generation_config.json", "ort_config.json", "quantize_config.json",
    "audio_processor_config.json", "normalizer.json",
    "added_tokens.json", "special_tokens_map.json", "merges.txt", "vocab.json", "vocab.txt",
    "sentencepiece.bpe.model", "spiece.model", "spm.model", "tokenizer.model",
    "chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja",
    "config_sentence_transformers.json", "sentence_bert_config.json",
    "[0-9]_*/config.json", "[0-9]_Dense/model.safetensors", "[0-9]_Dense/pytorch_model.bin",
)  # fmt: skip
"""Patterns of the files that travel with a model. The last are sentence-transformers' modules."""
_DEPTH = 3


def find_model(folder: Path) -> Path:
    """Find the one model in a folder or its subfolders."""
    names = (path.relative_to(folder).as_posix() for path in list_models(folder))
    return folder / pick_only_model(names, str(folder))


def list_models(folder: Path, levels: int = _DEPTH) -> list[Path]:
    """List the .onnx files on the first levels of a folder, but for hidden ones."""
    found = (path for n in range(levels) for path in folder.glob("[!.]*/" * n + "[!.]*"))
    return [path for path in found if path.suffix.lower() == ".onnx" and not path.is_dir()]


def pick_only_model(names: Iterable[str], folder: str) -> str:
    """Pick the one model among the relative paths of a folder's files."""
    visible = (name for name in names if "/." not in f"/{name}")
    models = sorted(name for name in visible if name.lower().endswith(".onnx"))
    if not models:
        raise ValueError(
            f"'{folder}' is a folder with no .onnx file in it. Export the model to ONNX first, or "
            "give the path of its file."
        )
    if len(models) > 1:
        raise ValueError(
            f"'{folder}' is a folder with {len(models)} models: {brief(', '.join(models))}. Give "
            f"the path of one, such as '{folder.rstrip('/')}/{models[0]}'. An encoder with "
            "its decoders is for OnnxSeq2Seq."
        )
    return models[0]


def read_layout(model: Path, given: Path | None = None) -> tuple[str, dict[str, bytes]]:
    """Return a model's path in its folder, and read its companions by theirs."""
    root, paths = find_companions(model, given)
    files = {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}
    return _absolute(model).relative_to(root).as_posix(), files


def find_companions(model: Path, given: Path | None = None) -> tuple[Path, list[Path]]:
    """Find a model's folder, and the files in it that belong with the model.

    `given` is the folder that the user named, if any. Otherwise the folder is the file's own, or
    the one above where the tokenizer and configuration are there, as on a hub.
    """
    root = own = _absolute(model).parent
    if given is not None and _absolute(given) != own:
        root = _absolute(given)
    elif (own.name == "onnx" or not _is_of_a_model(own)) and _is_of_a_model(own.parent):
        root = own.parent
    return root, [
        path
        for folder in filter(_is_of_a_model, dict.fromkeys([root, own]))
        for pattern in COMPANIONS
        for path in sorted(folder.glob(pattern))
        if path.is_file() and (path != folder / "config.json" or _describes_a_model(path))
    ]


def is_inside(name: str) -> bool:
    """Tell whether a stored path names a file within a folder, on every system."""
    path = PurePosixPath(name.replace("\\", "/"))
    return bool(path.parts) and not (path.is_absolute() or ".." in path.parts or name[1:2] == ":")


def _absolute(path: Path) -> Path:
    """Make a path absolute. Links stay: in a hub's cache, each leads to a nameless file."""
    return Path(os.path.normpath(path.absolute()))


def _is_of_a_model(folder: Path) -> bool:
    is_told = any(os.access(folder / name, os.R_OK) for name in _TELLING)
    return is_told or _describes_a_model(folder / "config.json")


def _describes_a_model(path: Path) -> bool:
    """Tell whether a config.json is a model's. Another program's may hold secrets."""
    try:
        config = json.loads(data := path.read_bytes())
    except OSError:
        return False
    except ValueError:  # a classifier has to say that it cannot read its labels
        return b"id2label" in data
    keys = ("model_type", "architectures", "pretrained_cfg", "id2label")
    return isinstance(config, dict) and any(key in config for key in keys)
