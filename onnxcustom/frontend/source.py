"""The user's model, kept so that it can be given back with other weights and no other change."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx

from onnxcustom.frontend import storage
from onnxcustom.frontend.loading import ModelLike, load
from onnxcustom.frontend.lowerings import ml
from onnxcustom.frontend.validation import reading

_LARGE = 1024


@dataclass(frozen=True)
class Source:
    """A model, as its structure and the arrays that it stores. It refers to no file."""

    skeleton: bytes
    """The serialized model without the data of its large tensors, so never near 2 GB."""
    arrays: Mapping[str, np.ndarray]
    """Read-only arrays by name, for everything that `storage.holders` finds."""
    mirrored: Mapping[str, int] = field(default_factory=dict)
    """Arrays that the model stores as ``[-w, w]`` along an axis. `arrays` has only ``w``."""
    adapted: Mapping[str, float] = field(default_factory=dict)
    """Matrices that stand for ``w + scale * left @ right``, with their scales; see `factors`."""
    frozen: tuple[str, ...] = ()
    """Weights that are not trained unless the user asks for them."""

    @classmethod
    def load(cls, model: ModelLike) -> Source:
        proto, origin = load(model)
        holders = storage.holders(proto)
        arrays = {name: storage.read(name, holder, origin) for name, holder in holders.items()}
        for name, holder in holders.items():
            if _is_detached(holder, arrays[name]):
                storage.clear(holder)
            elif storage.is_external(holder):
                storage.write(holder, arrays[name])
        for tensor in filter(storage.is_external, storage.attribute_tensors(proto)):
            storage.write(tensor, storage.read(tensor.name, tensor, origin))
        with reading("a linear model in the graph"):
            arrays |= ml.shaped_attributes(proto, holders, arrays)
            mirrored = ml.mirrored_arrays(proto, holders, arrays)
        arrays |= {name: arrays[name].take([1], axis) for name, axis in mirrored.items()}
        for array in arrays.values():
            array.flags.writeable = False
        return cls(proto.SerializeToString(), arrays, mirrored)

    def check(self) -> None:
        """Raise a ``ValueError`` unless the parts belong together, for those read from a file."""
        for name, holder in storage.holders(load(self.skeleton)[0]).items():
            array = self.arrays.get(name)
            if array is None or not storage.could_hold(holder, array, 1 + (name in self.mirrored)):
                raise ValueError(f"the array {name!r} is missing, or does not fit the model.")
        adapters = (key for name in self.adapted for key in (name, *factors(name)))
        if missing := {*adapters, *self.mirrored} - self.arrays.keys():
            raise ValueError(f"the arrays {sorted(missing)} are missing.")

    def structure(self) -> onnx.ModelProto:
        """A fresh copy of the model, whose large tensors have no data."""
        return onnx.ModelProto.FromString(self.skeleton)

    def to_onnx(self, weights: Mapping[str, np.ndarray]) -> onnx.ModelProto:
        """The whole model, with these arrays in place of its own."""
        proto, weights = self.structure(), dict(weights)
        for name, scale in self.adapted.items():
            w, left, right = (weights.get(k, self.arrays[k]) for k in (name, *factors(name)))
            weights[name] = w + scale * (left @ right).reshape(w.shape)
        for name, holder in storage.holders(proto).items():
            stored = self.arrays[name]
            array = weights.get(name, stored).astype(stored.dtype, copy=False)
            if name in self.mirrored:
                array = np.concatenate([-array, array], self.mirrored[name])
            if name in weights or _is_detached(holder, array):
                storage.write(holder, array)
        return proto


def factors(name: str) -> tuple[str, str]:
    """The names, among a source's arrays, of the two factors of an adapted matrix."""
    return f"{name}.lora_left", f"{name}.lora_right"


def _is_detached(holder: storage.Holder, array: np.ndarray) -> bool:
    return isinstance(holder, onnx.TensorProto) and array.nbytes > _LARGE and array.dtype != object
