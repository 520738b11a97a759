"""PEFT's folder of a LoRA adapter, read and written without PEFT or PyTorch.

What PEFT has no place for, such as a new head, goes in a file of its own, which PEFT ignores.
"""

from __future__ import annotations

import json
import math
import os
import re
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from onnxcustom.atomic import writing_folder
from onnxcustom.bundle import hub

FILES = CONFIG, WEIGHTS, EXTRAS = (
    "adapter_config.json",
    "adapter_model.safetensors",
    "onnx_weights.safetensors",
)
FORMAT = 1
_PREFIX = "base_model.model."
_SUFFIXES = {
    False: ("lora_A.weight", "lora_B.weight"),
    True: ("lora_embedding_A", "lora_embedding_B"),
}
_FACTOR = re.compile(r"(.+)\.lora_(?:[AB]\.weight|embedding_[AB])")
# Settings that are read here, or do not change what a trained adapter computes. Any other has to
# be off, so that a variant from a newer PEFT is never taken for plain LoRA.
_UNDERSTOOD = frozenset({
    "alpha_pattern", "auto_mapping", "base_model_name_or_path", "bias", "eva_config",
    "exclude_modules", "fan_in_fan_out", "inference_mode", "layers_pattern", "layers_to_transform",
    "lora_alpha", "lora_dropout", "megatron_core", "modules_to_save", "peft_type", "peft_version",
    "qalora_group_size", "r", "rank_pattern", "revision", "runtime_config", "target_modules",
    "task_type", "use_rslora",
})  # fmt: skip
_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
"""The values of ``init_lora_weights`` that leave the pretrained matrices as they are."""


@dataclass(frozen=True)
class ModuleUpdate:
    """``scale * b @ a``, in PEFT's shapes."""

    a: np.ndarray
    b: np.ndarray
    scale: float
    is_embedding: bool = False


@dataclass(frozen=True)
class SavedAdapter:
    """What an adapter's folder holds."""

    updates: Mapping[str, ModuleUpdate]
    """By the name of their module."""
    parameters: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Whole tensors that PEFT saved, such as a classifier's, by their names in PyTorch."""
    tensors: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Whole tensors that were saved here, by their names in the ONNX model."""
    head: Mapping[str, Any] = field(default_factory=dict)
    """A new head: the record of how it was made, and its arrays under "weights"."""
    targets: tuple[str, ...] = ()
    """Names or their ends. Every module that has one must have an update."""
    is_ours: bool = True
    has_conv1d: bool = False
    """Whether its layers are GPT-2's, which hold their matrices as (inputs, outputs)."""
    kept_classes: Mapping[str, Any] = field(default_factory=dict)
    """If ``keep_classes`` widened the last layer, the class of each column under "labels"."""


def write(saved: SavedAdapter, folder: Path) -> None:
    ranks = {name: len(update.a) for name, update in saved.updates.items()}
    alphas = {
        name: _round_if_whole(update.scale * ranks[name]) for name, update in saved.updates.items()
    }
    (rank, other_ranks), (alpha, other_alphas) = _split_usual(ranks), _split_usual(alphas)
    config = {
        "peft_type": "LORA",
        "task_type": None,
        "base_model_name_or_path": None,
        "target_modules": list(saved.updates),
        "r": rank,
        "lora_alpha": alpha,
        "rank_pattern": other_ranks,
        "alpha_pattern": other_alphas,
        "lora_dropout": 0.0,
        "bias": "none",
        "inference_mode": True,
    }
    factors = {
        f"{_PREFIX}{name}.{suffix}": factor
        for name, update in saved.updates.items()
        for suffix, factor in zip(_SUFFIXES[update.is_embedding], (update.a, update.b))
    }
    record = dict(saved.head)
    tensors = {**saved.tensors, **record.pop("weights", {})}
    ours = {"format": FORMAT, "has_onnx_weights": bool(tensors), "head": record}
    ours |= {"kept_classes": dict(saved.kept_classes)} if saved.kept_classes else {}
    with writing_folder(folder, key=CONFIG) as draft:
        _save(factors, draft / WEIGHTS, {"format": "pt", "onnxcustom": json.dumps(ours)})
        if tensors:
            _save(tensors, draft / EXTRAS, None)
        (draft / CONFIG).write_text(json.dumps(config, indent=2) + "\n")


def _round_if_whole(number: float) -> float:
    """Turn 15.999999999999998 into 16: some servers want a whole alpha."""
    return round(number) if math.isclose(number, round(number), rel_tol=1e-12) else number


def _split_usual(values: Mapping[str, float]) -> tuple[float, dict[str, float]]:
    """Return the most common value, and a pattern for each module that has another."""
    ((usual, _),) = Counter(values.values()).most_common(1)
    return usual, {f"^{re.escape(name)}": x for name, x in values.items() if x != usual}


def _save(arrays: Mapping[str, np.ndarray], path: Path, metadata: dict[str, str] | None) -> None:
    # The library takes an array's memory as it lies, whatever its strides.
    plain = {name: np.array(array, order="C") for name, array in arrays.items()}
    path.write_bytes(_import_safetensors().numpy.save(plain, metadata))


def locate(given: Any) -> Path:
    """Find an adapter's folder on the disk, after downloading it if need be."""
    if hub.is_address(given):
        folder = hub.Address.parse(given).fetch_folder(FILES)
    elif isinstance(given, str | os.PathLike):
        folder = Path(given).expanduser()
    else:
        raise TypeError(f"LoRA: adapter is the path of a folder, not {type(given).__name__}.")
    if folder.is_file():
        raise ValueError(
            f"LoRA: the adapter '{given}' is a file. Give the folder that save_adapter or PEFT "
            f"wrote, with {CONFIG} in it. A .onnx_adapter file is only for onnxruntime."
        )
    for name in (CONFIG, WEIGHTS):
        if not (folder / name).is_file():
            is_pickled = name == WEIGHTS and (folder / "adapter_model.bin").exists()
            raise FileNotFoundError(
                f"LoRA: there is no {name} in '{given}'. "
                + (
                    "Save the adapter again with save_pretrained(..., safe_serialization=True)."
                    if is_pickled
                    else "Give the folder that save_adapter or PEFT wrote."
                )
            )
    return folder


def read(given: Any) -> SavedAdapter:
    folder = locate(given)
    try:
        return _read(folder)
    except (ValueError, TypeError, re.error, _import_safetensors().SafetensorError) as error:
        raise ValueError(f"LoRA: cannot load the adapter '{given}': {error}") from error
    except (KeyError, AttributeError) as error:
        raise ValueError(f"LoRA: the adapter '{given}' is damaged: it lacks {error}.") from error


def _read(folder: Path) -> SavedAdapter:
    config = json.loads((folder / CONFIG).read_bytes())
    _check(config)
    arrays, metadata = _load(folder / WEIGHTS)
    arrays = {name.removeprefix(_PREFIX): array for name, array in arrays.items()}
    modules = dict.fromkeys(found[1] for found in map(_FACTOR.fullmatch, arrays) if found)
    if not (updates := {name: _pop_update(name, arrays, config) for name in modules}):
        raise ValueError(f"{WEIGHTS} has no lora_A or lora_B in it.")
    ours = json.loads(metadata.get("onnxcustom", "{}"))
    if ours.get("format", FORMAT) > FORMAT:
        raise ValueError("a newer onnxcustom wrote it. Upgrade onnxcustom.")
    tensors: dict[str, np.ndarray] = {}
    if ours.get("has_onnx_weights") and (folder / EXTRAS).exists():
        tensors, _ = _load(folder / EXTRAS)
    elif ours.get("has_onnx_weights"):
        message = (
            f"'{folder}' has lost {EXTRAS}, so its head or other whole tensors are not loaded."
        )
        warnings.warn(message, stacklevel=2)
    head = ours["head"] if tensors else {}
    if head:
        head["weights"] = {name: tensors.pop(name) for name in head["names"]}
    targets = config.get("target_modules")
    is_narrowed = config.get("exclude_modules") or config.get("layers_to_transform") is not None
    return SavedAdapter(
        updates,
        {name.replace(".base_layer.", "."): array for name, array in arrays.items()},
        tensors,
        head,
        tuple(targets) if isinstance(targets, list) and not (is_narrowed or ours) else (),
        is_ours=bool(ours),
        has_conv1d=bool(config.get("fan_in_fan_out")),
        kept_classes=ours.get("kept_classes", {}) if tensors else {},
    )


def _check(config: Mapping[str, Any]) -> None:
    if config["peft_type"] != "LORA":
        raise ValueError(f"it is of the type {config['peft_type']}, and only LORA is supported.")
    for name, value in config.items():
        is_plain = value in _KEEP_THE_BASE if name == "init_lora_weights" else not value
        if not (is_plain or name in _UNDERSTOOD):
            raise ValueError(
                f"it has {name}={value!r}, and only plain LoRA is supported. Merge it into the "
                "PyTorch model with PEFT's merge_and_unload, and export that."
            )


def _pop_update(
    module: str, arrays: dict[str, np.ndarray], config: Mapping[str, Any]
) -> ModuleUpdate:
    """Take a module's factors out of `arrays`."""
    is_embedding = f"{module}.{_SUFFIXES[True][0]}" in arrays
    a, b = (arrays.pop(f"{module}.{suffix}") for suffix in _SUFFIXES[is_embedding])
    rank = _look_up_pattern(module, config.get("rank_pattern"), config["r"])
    alpha = _look_up_pattern(module, config.get("alpha_pattern"), config["lora_alpha"])
    if min(a.ndim, b.ndim) < 2 or not 0 < rank == len(a) == b.shape[1]:
        raise ValueError(
            f"{CONFIG} gives {module!r} the rank {rank}, but its factors are {a.shape}, {b.shape}."
        )
    scale = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    return ModuleUpdate(a, b, scale, is_embedding)


def _look_up_pattern(module: str, patterns: Mapping[str, float] | None, default: float) -> float:
    """Return the value of the first pattern that matches a module's name, or its dotted end."""
    found = (x for key, x in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module))
    return next(found, default)


def _load(path: Path) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    with _import_safetensors().safe_open(path, "np") as file:
        names, metadata = file.keys(), file.metadata()
        arrays = {name: file.get_tensor(name) for name in names}
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise ValueError(f"its tensor {name!r} has values that are not finite.")
    return arrays, metadata or {}


def _import_safetensors() -> ModuleType:
    try:
        import safetensors.numpy
    except ImportError as error:
        message = "adapters as files need safetensors. Install it with: pip install safetensors"
        raise ImportError(message) from error
    return safetensors
