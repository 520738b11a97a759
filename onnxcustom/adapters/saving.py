"""Saving a bundle's adapters: by PyTorch's modules as PEFT keeps them, or for onnxruntime."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from onnxcustom.adapters import peft
from onnxcustom.adapters.adapter import Adapter
from onnxcustom.adapters.branches import scale_of
from onnxcustom.adapters.export import swappable
from onnxcustom.adapters.families import Family, family_of
from onnxcustom.adapters.finding import find_adapters
from onnxcustom.adapters.peft import ModuleUpdate, SavedAdapter
from onnxcustom.atomic import not_ours, writing_folder
from onnxcustom.bundle import ownership
from onnxcustom.bundle.bundle import Bundle, factors
from onnxcustom.messages import few
from onnxcustom.runtime import adapter_files


def save(bundle: Bundle, weights: Mapping[str, np.ndarray], path: Path) -> None:
    """Write onnxruntime's file if the path has its suffix, and else PEFT's folder."""
    if not bundle.adapted:
        raise ValueError("there is no adapter to save: the model is not from LoRA. Use export.")
    if path.suffix.lower() == adapter_files.SUFFIX:
        with writing_folder(path.parent, key=path.name) as draft:
            adapter_files.write_adapter(swappable(bundle, weights), draft / path.name)
    elif path.suffix.lower() in (".onnx", ".safetensors"):
        raise ValueError(
            f"an adapter is saved as a folder or as a {adapter_files.SUFFIX} file, not as '{path}'."
        )
    else:
        _check_replaceable(bundle, path)
        peft.write(_collect(bundle, weights), path)


def _check_replaceable(bundle: Bundle, folder: Path) -> None:
    """Raise if a folder has an adapter's files, unless that adapter is for this model's layers."""
    if not (found := [folder / name for name in peft.FILES if (folder / name).is_file()]):
        return
    ownership.check_not_cached(found[0])
    try:
        with warnings.catch_warnings(action="ignore"):
            updates = peft.read(folder).updates
    except (ValueError, OSError) as error:
        raise not_ours(found[0], "not part of an adapter that this model can load") from error
    known = by_module(bundle, find_adapters(bundle))
    fits = [
        sizes_of(known[name]) == (update.a[0].size, update.b.size // len(update.a))
        for module, update in updates.items()
        if (name := match_name(module, known)) is not None
    ]
    # A head may have taken the place of a few of its layers.
    if not all(fits) or 2 * len(fits) < len(updates):
        raise not_ours(found[0], "part of another model's adapter")


def name_adapters(adapters: Sequence[Adapter]) -> dict[Adapter, str]:
    """Name each adapter for saving: by its module, unless that is unknown or not its alone."""
    owners: dict[str, set[str]] = {}
    for adapter in adapters:
        owners.setdefault(adapter.module, set()).add(adapter.matrix.name)
    return {a: a.module if a.module and len(owners[a.module]) == 1 else a.name for a in adapters}


def by_module(bundle: Bundle, adapters: Sequence[Adapter]) -> dict[str, list[Adapter]]:
    """Map the names that a saved module may have to its adapter, or to those of its parts."""
    known = {name: [adapter] for adapter, name in name_adapters(adapters).items()}
    return _by_true_name(bundle, adapters) | known


def _by_true_name(bundle: Bundle, adapters: Sequence[Adapter]) -> dict[str, list[Adapter]]:
    """Group the adapters whose modules PyTorch calls otherwise, in the order of their outputs."""
    family, groups = family_of(bundle) or Family(), dict[str, list[Adapter]]()
    for adapter in sorted(adapters, key=lambda a: family.position_of(a.module)):
        if adapter.in_pytorch != adapter.module:
            groups.setdefault(adapter.in_pytorch, []).append(adapter)
    return groups


def sizes_of(parts: Sequence[Adapter]) -> tuple[int, int]:
    """Count the inputs and the outputs of the module that has these parts."""
    return parts[0].n_inputs, sum(part.n_outputs for part in parts)


def match_name(name: str, known: Collection[str]) -> str | None:
    """Find the known name that is this one, but for a prefix such as ``bert.`` on either."""
    if name in known:
        return name
    alike = [other for other in known if name.endswith(f".{other}") or other.endswith(f".{name}")]
    longest = [other for other in alike if name.endswith(other)]
    return max(longest, key=len) if longest else alike[0] if len(alike) == 1 else None


def is_tied(adapter: Adapter) -> bool:
    """Tell whether an update reaches an embedding and another layer, where PEFT's reaches one."""
    return adapter.matrix.kind == "embedding" and len({*adapter.matrix.nodes}) > 1


def _collect(bundle: Bundle, weights: Mapping[str, np.ndarray]) -> SavedAdapter:
    """Collect all that a fit has added to the model. Warn if PEFT cannot apply it as it is."""
    arrays, found = {**bundle.arrays, **weights}, find_adapters(bundle)
    names, by_name = name_adapters(found), dict[str, list[ModuleUpdate]]()
    doubts: dict[str, list[str]] = {}
    has_true_names, renamed = family_of(bundle) is not None, _by_true_name(bundle, found)
    partial = [adapter for adapter in found if adapter.columns]
    for adapter in found:
        if adapter.name in bundle.adapted:
            scale = bundle.adapted[adapter.name]
            for part, update in _split_by_module(adapter, partial, arrays, scale):
                if parts := renamed.get(part.in_pytorch):
                    by_name.setdefault(part.in_pytorch, []).append(_padded(update, part, parts))
                else:
                    by_name.setdefault(names[part], []).append(update)
                if names[part] != part.module or not has_true_names:
                    doubts.setdefault("the file does not tell the modules of", []).append(part.name)
                elif is_tied(part):
                    doubts.setdefault("it would adapt only one use of", []).append(part.name)
    tensors = {name: arrays[name] for name in _list_whole_tensors(bundle, weights)}
    head = dict(bundle.head)
    if head:
        head["weights"] = {name: tensors.pop(name, arrays[name]) for name in head["names"]}
    if tensors:
        doubts["it has no place for the trained tensors"] = list(tensors)
    if doubts:
        reasons = "; ".join(f"{why} {few(what, 3)}" for why, what in doubts.items())
        message = f"LoRA(adapter=...) loads this adapter whole, but PEFT may not: {reasons}."
        warnings.warn(message, stacklevel=4)
    updates = {name: _sum_updates(several) for name, several in sorted(by_name.items())}
    labels = None if bundle.classes is None else bundle.classes.tolist()
    kept = {"labels": labels} if bundle.widened else {}
    return SavedAdapter(updates, tensors=tensors, head=head, kept_classes=kept)


def _padded(update: ModuleUpdate, part: Adapter, parts: Sequence[Adapter]) -> ModuleUpdate:
    """Make the update of one part of a module into that of the whole."""
    rows = [
        update.b if other == part else np.zeros((other.n_outputs, len(update.a)), update.b.dtype)
        for other in parts
    ]
    return replace(update, b=np.concatenate(rows))


def _list_whole_tensors(bundle: Bundle, weights: Mapping[str, np.ndarray]) -> list[str]:
    """List what was trained or loaded, other than the adapters."""
    adapters = {key for name in bundle.adapted for key in (*factors(name), scale_of(name))}
    return sorted({*weights, *(bundle.arrays.keys() & bundle.replaced)} - adapters)


def _split_by_module(
    adapter: Adapter, found: Sequence[Adapter], arrays: Mapping[str, np.ndarray], scale: float
) -> Iterator[tuple[Adapter, ModuleUpdate]]:
    """Yield an adapter's update; or, for a fused matrix, one for each module, with the same A."""
    matrix = adapter.matrix
    a, b = adapter.to_peft(*(arrays[name] for name in factors(adapter.name)))
    if matrix.kind == "convolution" and matrix.output_axis == 0:
        kernel = arrays[matrix.name].shape[1:]
        a, b = a.reshape(-1, *kernel), b.reshape(*b.shape, *[1] * (len(kernel) - 1))
    parts = [x for x in found if x.matrix == matrix and x.columns and adapter.columns is None]
    for part in parts or [adapter]:
        rows = b[part.columns] if parts else b
        yield part, ModuleUpdate(a, rows, scale, matrix.kind == "embedding")


def _sum_updates(updates: Sequence[ModuleUpdate]) -> ModuleUpdate:
    """Add several updates of one module up to one, of a higher rank unless they share A."""
    first, *others = updates
    if all(np.array_equal(x.a, first.a) for x in others):
        return replace(first, b=sum((x.b * (x.scale / first.scale) for x in others), first.b))
    a = np.concatenate([update.a for update in updates])
    b = np.concatenate([first.b, *(x.b * (x.scale / first.scale) for x in others)], axis=1)
    return ModuleUpdate(a, b, first.scale, first.is_embedding)
