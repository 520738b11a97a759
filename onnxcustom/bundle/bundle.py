"""The user's model, kept so that it can be given back with other weights and no other change."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxcustom.bundle import classifiers, folders, storage
from onnxcustom.bundle.config import Config
from onnxcustom.bundle.duplicates import Duplicates
from onnxcustom.bundle.half_floats import round_to_stored
from onnxcustom.bundle.loading import ModelLike, load, load_apart, locate
from onnxcustom.bundle.validation import reading
from onnxcustom.configurable import is_learner
from onnxcustom.graph.types import Type, widened

INITIALIZERS_LEFT_THE_INPUTS = 4  # an IR version
_LARGE = 1024


@dataclass(frozen=True)
class Bundle:
    """A model as its graphs, their arrays and its configuration. It refers to no file."""

    skeleton: bytes
    """The first graph, serialized without the data of its large tensors, so never near 2 GB."""
    arrays: Mapping[str, np.ndarray]
    """Read-only arrays by name, for everything that `storage.holders` finds."""
    mirrored: Mapping[str, int] = field(default_factory=dict)
    """Arrays that the model stores as ``[-w, w]`` along an axis. `arrays` has only ``w``."""
    adapted: Mapping[str, float] = field(default_factory=dict)
    """The scale of each adapter, whose matrix stands for ``w + scale * left @ right``."""
    frozen: tuple[str, ...] = ()
    """Weights that are not trained unless the user asks for them."""
    path: str = "model.onnx"
    """Where the model lay in its folder, such as ``onnx/model_quantized.onnx``."""
    data_path: str = ""
    """The file of its external data, from the model's own folder, if it had such data."""
    companions: Mapping[str, bytes] = field(default_factory=dict)
    """The tokenizer and configuration that came with it, by their paths in the folder."""
    parts: Mapping[str, tuple[str, int]] = field(default_factory=dict)
    """For the adapters that do not have their matrix's name, that name and their first column."""
    head: Mapping[str, Any] = field(default_factory=dict)
    """How `Head` made the last layer, if it did; see ``models.saved_head``."""
    replaced: tuple[str, ...] = ()
    """Arrays that came whole with an adapter, and are saved with it again."""
    augment: tuple[str, ...] = ()
    """The kinds of random change that its pictures get in training."""
    widened: tuple[str, ...] = ()
    """The weights of its own last layer, if `Head` has kept that and its classes."""
    classes: np.ndarray | None = None
    """The class of each column, if it was taken from a fitted classifier."""
    graphs: Mapping[str, tuple[bytes, str]] = field(default_factory=dict)
    """The `skeleton` and the `data_path` of each further graph, by its path; see `sharing`."""
    aliases: Mapping[str, Mapping[str, tuple[str, bool]]] = field(default_factory=dict)
    """By graph, the tensors that `arrays` has under another name; and whether it is transposed."""
    source: Mapping[str, Any] = field(default_factory=dict)
    """The inputs and outputs that it came with, where recipes have put others in their place."""
    fresh: tuple[str, ...] = ()
    """Those of the `widened` weights that have yet to learn some of y's classes."""

    @classmethod
    def load(
        cls, model: ModelLike, folder: Path | None = None, earlier: Duplicates | None = None
    ) -> Bundle:
        """Load one graph. `folder` is the root of a model whose file is given, if it is known.

        A weight that a file has in common with `earlier` ones takes no memory of its own.
        """
        if is_learner(model):
            exported: Bundle = model._as_bundle()
            return exported
        path, companions = cls.path, dict[str, bytes]()
        origin: Path | None
        if isinstance(model, str | os.PathLike):
            model, named = locate(model)
            path, companions = folders.read_layout(model, folder or named)
            (proto, large), origin = load_apart(model, earlier), model
        else:
            (proto, origin), large = load(model), {}
        data_path = _choose_data_path(path, storage.list_external_files(proto))
        holders = storage.holders(proto)
        arrays = {  # the main graph's initializers come first
            name: large[i] if i in large else storage.read(name, holder, origin)
            for i, (name, holder) in enumerate(holders.items())
        }
        for name, holder in holders.items():
            if _is_detached(holder, arrays[name]):
                storage.clear(holder)
            elif storage.is_external(holder):
                storage.write(holder, arrays[name])
        for tensor in filter(storage.is_external, storage.find_attribute_tensors(proto)):
            storage.write(tensor, storage.read(tensor.name, tensor, origin))
        with reading("a linear model in the graph"):
            arrays |= classifiers.shape_coefficients(proto, holders, arrays)
            mirrored = classifiers.find_mirrored(proto, holders, arrays)
        arrays |= {name: arrays[name].take([1], axis) for name, axis in mirrored.items()}
        for array in arrays.values():
            array.flags.writeable = False
        skeleton = proto.SerializeToString()
        bundle = cls(
            skeleton, arrays, mirrored, path=path, data_path=data_path, companions=companions
        )
        return bundle._with_sentence_files()

    def _with_sentence_files(self) -> Bundle:
        """Move what a lone file keeps of sentence-transformers' files over the companions."""
        if not (facts := self.config.sentence_facts):
            return self
        bundle = self.with_config(sentence_facts=None)
        for name, value in facts.items():
            if (bundle.config.get(name) or None) != (value or None):
                bundle = bundle.with_config(**{name: value})
        return bundle

    @property
    def config(self) -> Config:
        """What the companions and the metadata say. Keep it to read several facts at one parse."""
        return Config(self.companions, posixpath.dirname(self.path), self.skeleton)

    def with_config(self, **facts: Any) -> Bundle:
        """Return the bundle with these facts of its `Config` written, in the order given."""
        bundle = self
        for name, value in facts.items():
            companions, skeleton = getattr(Config, name).write(bundle.config, value)
            bundle = replace(bundle, companions=companions, skeleton=skeleton)
        return bundle

    def companion(self, name: str) -> bytes | None:
        """Return a file that another library reads, such as ``tokenizer.json``."""
        return next((self.companions[path] for path in self.config.find_copies(name)), None)

    def check(self) -> None:
        """Raise a ``ValueError`` unless the parts belong together, for those read from a file."""
        for path, (skeleton, _) in self.files.items():
            for name, holder in storage.holders(load(skeleton)[0]).items():
                key, _ = self.find_array(name, path)
                array, copies = self.arrays.get(key), 1 + (name in self.mirrored)
                if array is None or not storage.could_hold(holder, array, copies):
                    raise ValueError(f"the array {key!r} is missing, or does not fit the model.")
        adapters = (
            key for name in self.adapted for key in (self.place_of(name)[0], *factors(name))
        )
        if missing := {*adapters, *self.mirrored} - self.arrays.keys():
            raise ValueError(f"the arrays {sorted(missing)} are missing.")
        data_paths = (data_path for _, data_path in self.files.values())
        for name in filter(None, (*self.files, *data_paths, *self.companions)):
            if not folders.is_inside(name):
                raise ValueError(f"the path {name!r} leads out of the model's folder.")

    @property
    def files(self) -> dict[str, tuple[bytes, str]]:
        """The skeleton and the data path of every graph, by its path."""
        return {self.path: (self.skeleton, self.data_path), **self.graphs}

    def structure(self, path: str | None = None) -> onnx.ModelProto:
        """Make a copy of a graph, by default the first, whose large tensors have no data."""
        return onnx.ModelProto.FromString(self.files[path or self.path][0])

    def find_array(self, tensor: str, path: str | None = None) -> tuple[str, bool]:
        """Name the array that a graph's stored tensor is, and say if it is that one transposed."""
        return self.aliases.get(path or self.path, {}).get(tensor, (tensor, False))

    def with_initializers(
        self, structure: onnx.ModelProto, arrays: Mapping[str, np.ndarray]
    ) -> Bundle:
        """Return the bundle with another structure, to which these arrays are added."""
        for name, array in arrays.items():
            tensor = onnx.numpy_helper.from_array(array, name)
            if _is_detached(tensor, array):
                storage.clear(tensor)
            structure.graph.initializer.append(tensor)
        structure.ir_version = max(structure.ir_version, INITIALIZERS_LEFT_THE_INPUTS)
        return replace(
            self, skeleton=structure.SerializeToString(), arrays={**self.arrays, **arrays}
        )

    def resized(self, structure: onnx.ModelProto, arrays: Mapping[str, np.ndarray]) -> Bundle:
        """Do as `with_initializers`, but an array may replace one of any shape, unmirrored."""
        holders = storage.holders(structure)
        for name in holders.keys() & arrays.keys():
            if not isinstance(holder := holders[name], onnx.TensorProto):
                storage.write(holder, arrays[name])
                continue
            holder.CopyFrom(onnx.numpy_helper.from_array(arrays[name], holder.name))
            if _is_detached(holder, arrays[name]):
                storage.clear(holder)
        for info in (info for info in structure.graph.input if info.name in arrays):
            for dim, size in zip(info.type.tensor_type.shape.dim, arrays[info.name].shape):
                dim.dim_value = size
        added = {name: array for name, array in arrays.items() if name not in holders}
        mirrored = {name: axis for name, axis in self.mirrored.items() if name not in arrays}
        bundle = replace(self, arrays={**self.arrays, **arrays}, mirrored=mirrored)
        return bundle.with_initializers(structure, added)

    def is_quantized(self, name: str) -> bool:
        return not Type(self.arrays[name].dtype).is_float

    def place_of(self, adapter: str) -> tuple[str, int]:
        """Return the matrix that an adapter is for, and its first column there."""
        return self.parts.get(adapter, (adapter, 0))

    def count_margins(self, adapter: str) -> tuple[int, int]:
        """Count the columns of a float matrix before those of its adapter, and after."""
        matrix, first = self.place_of(adapter)
        left, right = (self.arrays[name] for name in factors(adapter))
        return first, self.arrays[matrix].size // len(left) - first - right.shape[1]

    @property
    def mergeable(self) -> list[str]:
        """The adapters of float matrices. The others are branches in the skeleton."""
        return [name for name in self.adapted if not self.is_quantized(self.place_of(name)[0])]

    def as_stored(
        self, weights: Mapping[str, np.ndarray], *, merge: bool = True
    ) -> dict[str, np.ndarray]:
        """Convert weights to the file's types, with the adapters of float matrices merged in."""
        weights = dict(weights)
        for name in self.mergeable if merge else ():
            matrix = self.place_of(name)[0]
            w, left, right = (weights.get(k, self.arrays[k]) for k in (matrix, *factors(name)))
            update = left @ np.pad(right, [(0, 0), self.count_margins(name)])
            weights[matrix] = w.astype(widened(w.dtype), copy=False) + (
                self.adapted[name] * update.reshape(w.shape)
            )
        return {
            name: round_to_stored(array, self.arrays[name].dtype) for name, array in weights.items()
        }

    def to_onnx(
        self,
        weights: Mapping[str, np.ndarray],
        *,
        merge: bool = True,
        path: str | None = None,
        external: dict[str, np.ndarray] | None = None,
    ) -> onnx.ModelProto:
        """Make a whole graph, by default the first, with these arrays in place of its own.

        If `external` is given, large initializers go into it and the graph only declares them.
        """
        proto, weights = self.structure(path), self.as_stored(weights, merge=merge)
        for position, (tensor, holder) in enumerate(storage.holders(proto).items()):
            name, is_transposed = self.find_array(tensor, path)
            array = weights.get(name, self.arrays[name])
            if name in self.mirrored:
                array = np.concatenate([-array, array], self.mirrored[name])
            array = array.T if is_transposed else array
            is_outermost = position < len(proto.graph.initializer)
            if external is not None and is_outermost and storage.can_lend(holder):
                storage.lend(outer := proto.graph.initializer[position])
                external[outer.name] = array.reshape(outer.dims)
            elif name in weights or _is_detached(holder, array):
                storage.write(holder, array)
        return proto


def factors(name: str) -> tuple[str, str]:
    """Name the two factors of an adapter, among a bundle's arrays."""
    return f"{name}.lora_left", f"{name}.lora_right"


def _choose_data_path(path: str, files: list[str]) -> str:
    """Choose the file for external data. What lay in several is written back as one."""
    if len(files) == 1 and folders.is_inside(files[0]):
        return files[0]
    return f"{posixpath.basename(path)}.data" if files else ""


def _is_detached(holder: storage.Holder, array: np.ndarray) -> bool:
    return isinstance(holder, onnx.TensorProto) and array.nbytes > _LARGE and array.dtype != object
