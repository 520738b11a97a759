"""Putting a saved adapter on a model, which may be another file than the one it was trained on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxcustom.adapters.adapter import Adapter, Pair, attach
from onnxcustom.adapters.families import family_of, parameter_of
from onnxcustom.adapters.finding import find_adapters
from onnxcustom.adapters.peft import ModuleUpdate, SavedAdapter
from onnxcustom.adapters.saving import by_module, is_tied, match_name, sizes_of
from onnxcustom.bundle import storage
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.half_floats import round_to_stored
from onnxcustom.frontend.modules import Module
from onnxcustom.messages import few, hint


def load_adapter(bundle: Bundle, saved: SavedAdapter) -> Bundle:
    """Put saved updates and whole tensors into a bundle. A saved head is left to the caller."""
    found = find_adapters(bundle)
    known = by_module(bundle, found)
    chosen: dict[Adapter, tuple[Pair, float]] = {}
    for module, update in saved.updates.items():
        if (name := match_name(module, known)) is None and _is_dropped_pooler(module, known):
            continue
        if name is None or any(a in chosen or a.name in bundle.adapted for a in known[name]):
            raise _misfit(
                f"the model has no free layer for its module {module!r}. {hint(module, known)}"
            )
        if any(map(is_tied, known[name])) and not saved.is_ours:
            raise _misfit(f"it adapts {module!r} alone, whose matrix other layers share.")
        pairs = _convert_factors(known[name], module, update)
        chosen |= {adapter: (pair, update.scale) for adapter, pair in zip(known[name], pairs)}
    # The whole of a fused matrix is a module only where its parts are none.
    fused = {a.matrix for a in found if a.columns is not None and a.in_pytorch == a.module}
    modules = [a.in_pytorch for a in found if a.columns is not None or a.matrix not in fused]
    wanted = [name for name in modules if any(map(Module(name).is_called, saved.targets))]
    loaded = {adapter.in_pytorch for adapter in chosen}
    if bare := [name for name in dict.fromkeys(wanted) if name not in loaded]:
        raise _misfit(f"it targets the modules {few(bare, 3)}, but has no weights for them.")
    tensors = dict(saved.tensors)
    for name, array in saved.parameters.items():
        if name.endswith(".weight") and array.ndim == 2:
            tensors |= _convert_matrix(bundle, known, name, array, has_conv1d=saved.has_conv1d)
        else:
            tensors |= _convert_parameter(bundle, name, array)
    return attach(_overwrite(bundle, tensors), chosen)


def _misfit(why: str) -> ValueError:
    return ValueError(
        f"LoRA: the adapter does not fit the model: {why} Use an export of the model that it was "
        "trained on."
    )


def _is_dropped_pooler(module: str, known: Collection[str]) -> bool:
    """Tell whether a module is BERT's pooler, which exports of hidden states leave out."""
    return "pooler" in module.split(".") and not any("pooler" in name for name in known)


def _convert_factors(parts: Sequence[Adapter], module: str, update: ModuleUpdate) -> list[Pair]:
    """Convert a module's factors for each of its parts, which start from the same A."""
    sizes, ours = (update.a[0].size, update.b.size // len(update.a)), sizes_of(parts)
    if sizes != ours:
        raise _misfit(
            f"its module {module!r} maps {sizes[0]} features to {sizes[1]}, and the model's maps "
            f"{ours[0]} to {ours[1]}."
        )
    return [part.from_peft(update.a, b) for part, b in zip(parts, _split_rows(update.b, parts))]


def _split_rows(array: np.ndarray, parts: Sequence[Adapter]) -> list[np.ndarray]:
    return np.split(array, np.cumsum([part.n_outputs for part in parts[:-1]], dtype=int))


def _convert_matrix(
    bundle: Bundle,
    known: Mapping[str, Sequence[Adapter]],
    name: str,
    array: np.ndarray,
    *,
    has_conv1d: bool,
) -> dict[str, np.ndarray]:
    """Give a matrix of PyTorch's the names and the layout that the model stores it in."""
    parts = known.get(match_name(name.removesuffix(".weight"), known) or "", ())
    if not parts or any(part.columns is not None or is_tied(part) for part in parts):
        raise _not_stored(name)
    matrix = parts[0].matrix
    if matrix.kind != "dense" or matrix.output_axis == 0:
        return {matrix.name: array}
    if array.shape[0] != array.shape[1] or len(parts) > 1:
        is_conv1d = array.shape == sizes_of(parts) != array.shape[::-1]
    else:  # PyTorch's exporters rename a matrix that they transpose. Other tools may not.
        is_as_exported = has_conv1d or bundle.structure().producer_name == "pytorch"
        is_conv1d = is_as_exported and match_name(name, [matrix.name]) is not None
    rows = _split_rows(array.T if is_conv1d else array, parts)
    return {part.matrix.name: own.T for part, own in zip(parts, rows)}


def _convert_parameter(bundle: Bundle, name: str, array: np.ndarray) -> dict[str, np.ndarray]:
    """Give any other parameter the name and the values that the model stores it with."""
    names = {parameter_of(stored): stored for stored in bundle.arrays}
    stored = names.get(match_name(name, names) or "")
    # An exporter stores equal tensors once, so a shared one must stay.
    if stored is None or _count_readers(bundle)[stored] > 1:
        raise _not_stored(name)
    if not stored.endswith("layernorm.weight"):
        return {stored: array}
    if (family := family_of(bundle)) is None:
        raise ValueError(
            f"LoRA: the adapter replaces the norm {name!r}, which onnxruntime-genai's builder may "
            "have stored with 1 added. Keep genai_config.json beside the model; or, if its type is "
            "not known here, merge the adapter with PEFT's merge_and_unload and build that."
        )
    return {stored: array.astype(np.float32) + family.norm_offset if family.norm_offset else array}


def _not_stored(name: str) -> ValueError:
    return _misfit(f"it also replaces {name!r}, which the model does not store as its own tensor.")


def _count_readers(bundle: Bundle) -> Counter[str]:
    nodes = (node for scope in storage.scopes(bundle.structure()) for node in scope.node)
    return Counter(name for node in nodes for name in node.input)


def _overwrite(bundle: Bundle, tensors: Mapping[str, np.ndarray]) -> Bundle:
    """Replace whole tensors. They go on training, and are saved with the adapter again."""
    arrays = dict(bundle.arrays)
    for name, array in tensors.items():
        if name not in arrays or bundle.is_quantized(name):
            raise _misfit(f"it also replaces {name!r}, which the model does not store in floats.")
        if array.shape != arrays[name].shape:
            raise _misfit(f"its {name!r} is {array.shape}, and the model's {arrays[name].shape}.")
        arrays[name] = np.array(round_to_stored(array, arrays[name].dtype), order="C")
    frozen = tuple(name for name in bundle.frozen if name not in tensors)
    return replace(bundle, arrays=arrays, frozen=frozen, replaced=(*bundle.replaced, *tensors))
