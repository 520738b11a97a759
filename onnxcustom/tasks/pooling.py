"""From a model's output to one vector for each row, as sentence-transformers' modules say."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.config import POOLING_FLAGS, Config
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.graph import Value, constant, op
from onnxcustom.graph.tensors import cast, mask, total
from onnxcustom.messages import hint
from onnxcustom.training.contrastive import unit

_OVERRIDE = "Pass pooling= to do without the modules, or export the model together with them."
_ALIASES = {"first": "cls", "last": "lasttoken"}
_FLOATS = {"F16": "<f2", "F32": "<f4", "F64": "<f8"}
_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "GELU": lambda x: x * (1 + op.Erf(x * 0.5**0.5)) / 2,
    "Identity": lambda x: x,
    "ReLU": op.Relu,
    "SiLU": lambda x: x * op.Sigmoid(x),
    "Sigmoid": op.Sigmoid,
    "Tanh": op.Tanh,
}


@dataclass(frozen=True)
class Pooling:
    """What follows the model."""

    modes: tuple[str, ...]
    """Their vectors are joined. There are none if the model gives one vector itself."""
    layers: tuple[str, ...]
    """The folders of the dense layers that come next."""
    normalize: bool

    @classmethod
    def of(cls, bundle: Bundle, pooling: str, normalize: Any, *, is_pooled: bool) -> Pooling:
        """Read the parameters, where "auto" stands for the model's own configuration."""
        config = bundle.config
        kinds = [kind for kind, _ in config.modules]
        is_usually_unit = config.normalizes and ("Normalize" in kinds or not kinds)
        is_unit = is_usually_unit if normalize == "auto" else bool(normalize)
        if pooling != "auto" or is_pooled:
            return cls(() if is_pooled else (_ALIASES.get(pooling, pooling),), (), is_unit)
        usual = ["Transformer", "Pooling", *["Dense"] * kinds.count("Dense"), "Normalize"]
        if kinds not in ([], usual, usual[:-1]):
            raise UnsupportedModelError(
                f"modules.json lists {kinds}, but only a pooling, dense layers and a normalisation "
                f"can follow the model, in that order. {_OVERRIDE}"
            )
        _check_settings(config)
        path, modes = f"{config.pooling_folder}/config.json", config.pooling
        if kinds and modes is None:
            raise UnsupportedModelError(f"modules.json is there, but not {path}. {_OVERRIDE}")
        if unknown := [mode for mode in modes or () if mode not in POOLING_FLAGS]:
            raise UnsupportedModelError(f"{path} has the unknown pooling {unknown}. {_OVERRIDE}")
        layers = tuple(folder for kind, folder in config.modules if kind == "Dense")
        is_decoder = "".join(config.architectures[:1]).endswith("ForCausalLM") and config.is_causal
        usual_mode = "lasttoken" if is_decoder and modes is None else "mean"
        return cls(modes or (usual_mode,), layers, is_unit)

    def __call__(self, x: Value, is_token: Value | None, bundle: Bundle, skipped: int = 0) -> Value:
        """Pool (rows, positions, features), with `is_token` 0 at padding; apply the layers.

        The first `skipped` tokens of each row are left out.
        """
        if self.modes:
            ones = op.Expand(constant(1, x.dtype), op.Shape(x, end=2))
            shares = op.Unsqueeze(ones if is_token is None else cast(is_token, x.dtype), [2])
            if skipped:
                shares = shares * mask(op.CumSum(shares, 1) > skipped, x)
            vectors = [_pooled(mode, x, shares, skipped) for mode in self.modes]
            x = op.Concat(*vectors, axis=1) if len(vectors) > 1 else vectors[0]
        for folder in self.layers:
            x = _dense(x, bundle, folder)
        x, width = unit(x) if self.normalize else x, bundle.config.truncated_width
        return x if width is None else op.Slice(x, [0], [width], [1])

    def described_in(self, bundle: Bundle, width: int, *, is_chosen: bool) -> Bundle:
        """Write this into the bundle's modules. `is_chosen` modes replace those that it has."""
        modules = (config := bundle.config).modules
        if self.modes and (is_chosen or not modules):
            modules = [("Transformer", ""), ("Pooling", config.pooling_folder)]
            if is_chosen or config.pooling != self.modes:
                bundle = bundle.with_config(pooling=self.modes)
            bundle = bundle.with_config(pooling_width=width)
        if modules := [module for module in modules if module[0] != "Normalize"]:
            modules += [("Normalize", f"{len(modules)}_Normalize")] * self.normalize
            bundle = bundle.with_config(modules=modules)
        # A model that pools for itself has no modules to say so.
        return bundle.with_config(normalizes=None if modules or self.normalize else False)


def check_pooling(pooling: Any, normalize: Any) -> None:
    """Raise unless the parameters may have these values."""
    known = ["auto", *POOLING_FLAGS, *_ALIASES]
    if not isinstance(pooling, str) or pooling not in known:
        raise ValueError(f"pooling={pooling!r} is not known. {hint(str(pooling), known)}")
    if not isinstance(normalize, bool | np.bool_) and normalize != "auto":
        raise ValueError(f"normalize must be True, False or 'auto', not {normalize!r}.")


def _check_settings(config: Config) -> None:
    """Refuse what sentence-transformers would do beyond pooling a plain text's tokens."""
    found = [f"sentence_bert_config.json sets {key}" for key in config.unusual_encoding]
    for _, folder in config.modules[2:]:
        module = config.of_module(folder)
        names = {"input": module.module_input, "output": module.module_output}
        found += [
            f"{folder}/config.json has module_{side}_name={name!r}"
            for side, name in names.items()
            if name not in (None, "sentence_embedding")
        ]
    if found:
        raise UnsupportedModelError(f"{found[0]}, which is not supported. {_OVERRIDE}")


def _pooled(mode: str, x: Value, shares: Value, skipped: int) -> Value:
    if mode == "max":
        return op.ReduceMax(x - (1 - shares) * np.finfo(np.float32).max / 2, [1], keepdims=0)
    count = op.Max(total(shares, [1], keepdims=True), 1)
    if mode in ("cls", "lasttoken", "weightedmean"):
        places = op.CumSum(shares, 1) * shares  # from 1, whichever side the padding is on
        if mode == "weightedmean":
            shares, count = places + skipped * shares, count * ((count + 1) / 2 + skipped)
        else:
            return total(x * mask(op.Equal(places, 1 if mode == "cls" else count), x), [1])
    return total(x * (shares / (op.Sqrt(count) if mode == "mean_sqrt_len_tokens" else count)), [1])


def _dense(x: Value, bundle: Bundle, folder: str) -> Value:
    """Apply a layer that is stored beside the model. It is not trained."""
    config = bundle.config.of_module(folder)
    stored = bundle.companion(f"{folder}/model.safetensors")
    if stored is None or config.activation not in _ACTIVATIONS:
        raise UnsupportedModelError(
            f"the module {folder} has to be a dense layer in model.safetensors, with one of "
            f"the activations {list(_ACTIVATIONS)}. {_OVERRIDE}"
        )
    from safetensors import deserialize

    arrays = {name: _as_array(tensor).astype(x.dtype) for name, tensor in deserialize(stored)}
    matrices = {name: np.ascontiguousarray(array.T) for name, array in arrays.items()}
    z = x @ matrices["linear.weight"] + arrays.get("linear.bias", 0)
    y = _ACTIVATIONS[config.activation](z)
    if not config.is_residual:
        return y
    return y + (x @ matrices["residual.weight"] if "residual.weight" in matrices else x)


def _as_array(tensor: dict[str, Any]) -> np.ndarray:
    if tensor["dtype"] == "BF16":  # the upper half of a float32
        flat = (np.frombuffer(tensor["data"], "<u2").astype(np.uint32) << 16).view(np.float32)
    else:
        flat = np.frombuffer(tensor["data"], _FLOATS[tensor["dtype"]])
    return flat.reshape(tensor["shape"])
