"""A bundle's adapters in the model that is given back: merged, as branches, or as inputs."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxcustom.adapters.branches import with_branches
from onnxcustom.adapters.tying import tie_again
from onnxcustom.bundle.bundle import Bundle, factors
from onnxcustom.bundle.half_floats import round_to_stored
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.copies import rounded_back
from onnxcustom.graph.types import onnx_dtype

MODES = ("auto", "merged", "branch", "inputs")
Arrays = Mapping[str, np.ndarray]


def to_onnx(
    bundle: Bundle,
    weights: Arrays,
    adapters: str = "auto",
    external: dict[str, np.ndarray] | None = None,
) -> onnx.ModelProto:
    """Make the whole model with these weights, and its adapters in one of the `MODES`.

    `external` is that of `Bundle.to_onnx`.
    """
    if not isinstance(adapters, str) or adapters not in MODES:
        raise ValueError(f"adapters must be in {list(MODES)}, not {adapters!r}.")
    if adapters == "merged" and (kept := [n for n in bundle.adapted if n not in bundle.mergeable]):
        raise ValueError(
            f"adapters='merged' would round the update of the quantized matrix "
            f"{bundle.place_of(kept[0])[0]!r} away. Pass adapters='auto', which keeps it in a "
            "small float branch; or adapt the float model, merge, and quantize that."
        )
    weights = rounded_back(bundle, weights)
    if adapters in ("auto", "merged"):
        model = bundle.to_onnx(weights, external=external)
        tie_again(model, bundle, {*weights, *(bundle.place_of(n)[0] for n in bundle.mergeable)})
        return model
    bundle = _with_all_branches(bundle, adapters)
    model = bundle.to_onnx(weights, merge=False, external=external)
    tie_again(model, bundle, weights)
    if adapters == "inputs":
        arrays = _collect_swappable(bundle, weights)
        ((name, seal),) = _make_seal(bundle, arrays).items()
        model.graph.initializer.append(numpy_helper.from_array(seal, name))
        _declare_inputs(model, bundle, arrays | {name: seal})
    return model


def swappable(bundle: Bundle, weights: Arrays) -> dict[str, np.ndarray]:
    """Collect what this fit feeds to the inputs that ``adapters="inputs"`` adds, by name.

    They are the factors and the scale of each adapter, a new head, and all else that was trained.
    """
    arrays = _collect_swappable(_with_all_branches(bundle, "inputs"), rounded_back(bundle, weights))
    return arrays | _make_seal(bundle, arrays)


def _make_seal(bundle: Bundle, arrays: Arrays) -> dict[str, np.ndarray]:
    """Make an input that nothing reads, named after the others and a new head's labels.

    The runtime then refuses the adapter of a fit with fewer targets or other labels, which would
    leave some of the exported fit's own in force.
    """
    digest = hashlib.sha256(repr((sorted(arrays), bundle.head.get("labels"))).encode()).hexdigest()
    return {f"same_targets_and_labels_{digest[:8]}": np.zeros(1, np.float32)}


def _with_all_branches(bundle: Bundle, mode: str) -> Bundle:
    if not bundle.adapted:
        raise ValueError(f"adapters={mode!r} needs adapters, and the model is not from LoRA.")
    return with_branches(bundle, bundle.mergeable)


def _collect_swappable(bundle: Bundle, weights: Arrays) -> dict[str, np.ndarray]:
    initializers = {tensor.name for tensor in bundle.structure().graph.initializer}
    if stuck := [name for name in weights if name not in initializers or name in bundle.mirrored]:
        raise UnsupportedModelError(
            f"adapters='inputs' cannot swap the trained tensor {stuck[0]!r}, which is not an "
            "initializer of the main graph. Freeze it, or pass adapters='branch'."
        )
    new = {
        name
        for name in initializers.difference(bundle.frozen)
        if bundle.arrays[name].ndim and not bundle.is_quantized(name)
    }
    return {
        name: round_to_stored(weights.get(name, array), array.dtype)
        for name, array in bundle.arrays.items()
        if name in weights or name in new
    }


def _declare_inputs(model: onnx.ModelProto, bundle: Bundle, arrays: Arrays) -> None:
    """List initializers as inputs too, which lets a caller override them, at any rank."""
    shapes: dict[str, list[int | str]] = {name: list(a.shape) for name, a in arrays.items()}
    for count, (left, right) in enumerate(map(factors, bundle.adapted)):
        shapes[left][1] = shapes[right][0] = f"lora_rank_{count}"
    listed = {info.name for info in model.graph.input}
    model.graph.input.extend(
        helper.make_tensor_value_info(name, onnx_dtype(array.dtype), shapes[name])
        for name, array in arrays.items()
        if name not in listed
    )
