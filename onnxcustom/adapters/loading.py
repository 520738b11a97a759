"""Putting a saved adapter on a model, which may be another file than the one it was trained on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from onnxcustom.adapters.adapter import Adapter, Pair, attach
from onnxcustom.adapters.finding import find_adapters
from onnxcustom.adapters.peft import ModuleUpdate, SavedAdapter
from onnxcustom.adapters.saving import is_tied, match_name, name_adapters
from onnxcustom.bundle import storage
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.half_floats import round_to_stored
from onnxcustom.frontend.modules import Module
from onnxcustom.messages import few, hint


def load_adapter(bundle: Bundle, saved: SavedAdapter) -> Bundle:
    """Put saved updates and whole tensors into a bundle. A saved head is left to the caller."""
    found = find_adapters(bundle)
    known = {name: adapter for adapter, name in name_adapters(found).items()}
    chosen: dict[Adapter, tuple[Pair, float]] = {}
    for module, update in saved.updates.items():
        if (name := match_name(module, known)) is None and _is_dropped_pooler(module, known):
            continue
        if name is None or known[name] in chosen or known[name].name in bundle.adapted:
            raise _misfit(
                f"the model has no free layer for its module {module!r}. {hint(module, known)}"
            )
        adapter = known[name]
        if is_tied(adapter) and not saved.is_ours:
            raise _misfit(f"it adapts {module!r} alone, whose matrix other layers share.")
        chosen[adapter] = _convert_factors(adapter, module, update), update.scale
    wanted = [a for a in found if any(map(Module(a.module).is_called, saved.targets))]
    if bare := [a.module for a in wanted if a not in chosen]:
        raise _misfit(f"it targets the modules {few(bare, 3)}, but has no weights for them.")
    tensors = dict(saved.tensors)
    tensors.update(_convert_parameter(bundle, known, *item) for item in saved.parameters.items())
    return attach(_overwrite(bundle, tensors), chosen)


def _misfit(why: str) -> ValueError:
    return ValueError(
        f"LoRA: the adapter does not fit the model: {why} Use an export of the model that it was "
        "trained on."
    )


def _is_dropped_pooler(module: str, known: Collection[str]) -> bool:
    """Tell whether a module is BERT's pooler, which exports of hidden states leave out."""
    return "pooler" in module.split(".") and not any("pooler" in name for name in known)


def _convert_factors(adapter: Adapter, module: str, update: ModuleUpdate) -> Pair:
    sizes = update.a[0].size, update.b.size // len(update.a)
    if sizes != (adapter.n_inputs, adapter.n_outputs):
        raise _misfit(
            f"its module {module!r} maps {sizes[0]} features to {sizes[1]}, and the model's maps "
            f"{adapter.n_inputs} to {adapter.n_outputs}."
        )
    return adapter.from_peft(update.a, update.b)


def _convert_parameter(
    bundle: Bundle, known: Mapping[str, Adapter], name: str, array: np.ndarray
) -> tuple[str, np.ndarray]:
    """Give a parameter of PyTorch's the name and the layout that the model stores it in."""
    module, _, kind = name.rpartition(".")
    if kind == "weight" and array.ndim == 2:
        adapter = known.get(match_name(module, known) or "")
        if adapter is not None and adapter.columns is None and not is_tied(adapter):
            matrix = adapter.matrix
            name, is_turned = matrix.name, matrix.kind == "dense" and matrix.output_axis == 1
            return name, array.T if is_turned else array
    elif (stored := match_name(name, bundle.arrays)) and _count_readers(bundle)[stored] < 2:
        return stored, array  # an exporter stores equal tensors once, so a shared one must stay
    raise _misfit(f"it also replaces {name!r}, which the model does not store as its own tensor.")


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
