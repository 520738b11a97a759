"""Several graphs as one bundle, in which a weight that stands in more than one is one array.

Exporters name each copy anew, so copies are matched by their bytes. That alone would take the zero
biases of all layers for one weight. So a tensor that could be equal to another by chance must also
lie between the same distinctive weights.
"""

from __future__ import annotations

import posixpath
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx

from onnxcustom.bundle import folders, storage
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.duplicates import Duplicates, sample
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.graph.types import Type

Aliases = dict[str, tuple[str, bool]]
Names = frozenset[str]


def load_graphs(folder: Path, paths: Sequence[str] = ()) -> Iterator[Bundle]:
    """Load these .onnx files of a folder, or else all of them, one at a time for `join`."""
    files = [folder / path for path in paths] or sorted(folders.list_models(folder))
    return (Bundle.load(file, folder) for file in files or [folders.find_model(folder)])


def join(bundles: Iterable[Bundle]) -> Bundle:
    """Make one bundle of several of one graph each. A weight is named after its first copy."""
    pool, aliases, companions = _Pool(), {}, dict[str, bytes]()
    graphs: dict[str, tuple[bytes, str]] = {}
    for bundle in bundles:
        if bundle.mirrored or bundle.adapted or bundle.graphs:
            raise UnsupportedModelError(
                f"{bundle.path} cannot share its weights: it is a binary linear classifier, has "
                "adapters, or is several graphs already. Load it alone."
            )
        aliases[bundle.path] = pool.add(bundle)
        companions |= bundle.companions
        data_path = bundle.data_path
        if data_path and data_path in [taken for _, taken in graphs.values()]:
            data_path = f"{posixpath.basename(bundle.path)}.data"
        graphs[bundle.path] = bundle.skeleton, data_path
    path = next(iter(graphs))
    skeleton, data_path = graphs.pop(path)
    first = Bundle(skeleton, pool.arrays, path=path, data_path=data_path, companions=companions)
    return replace(first, graphs=graphs, aliases=aliases)


class _Pool:
    """The arrays of the graphs so far."""

    def __init__(self) -> None:
        self.arrays: dict[str, np.ndarray] = {}
        self._names: dict[Hashable, str] = {}
        self._seen = Duplicates()
        self._keys: dict[tuple[int, bool], tuple[int, np.ndarray]] = {}

    def _identify(self, array: np.ndarray, *, transposed: bool = False) -> Hashable:
        """Make a key that only equal arrays share. Each is kept, so that no other gets its id."""
        if (question := (id(array), transposed)) not in self._keys:
            self._keys[question] = id(self._seen.first(array.T if transposed else array)), array
        return self._keys[question][0]

    def add(self, bundle: Bundle) -> Aliases:
        """Take in a graph's arrays, and return those that are not known by their own names."""
        model, found, counts = bundle.structure(), Aliases(), Counter[Hashable]()
        scopes = storage.find_scopes_of_holders(model)

        def match(name: str, surroundings: Hashable) -> None:
            array = bundle.arrays[name]
            key = self._identify(array), surroundings
            # Equal tensors of one graph stay apart, and are matched with another's in order.
            counts[scopes[name], key] += 1
            number = counts[scopes[name], key]
            known, is_transposed = self._names.get((*key, number)), False
            # Quantized copies have grids of their own, so they are no longer one weight.
            is_matrix = array.ndim == 2 and not bundle.is_quantized(name)
            if known is None and is_matrix and surroundings is None:
                known = self._names.get((self._identify(array, transposed=True), None, number))
                is_transposed = known is not None
            if known is None:
                known = f"{bundle.path}:{name}" if name in self.arrays else name
                self._names[*key, number], self.arrays[known] = known, array
            found[name] = known, is_transposed

        used = _find_weights_in_use(model, scopes)
        ordered = dict.fromkeys([*(name for _, names in used for name in names), *scopes])
        for name in (name for name in ordered if is_distinctive(bundle.arrays[name])):
            match(name, None)
        between = _find_neighbours(used, {name: known for name, (known, _) in found.items()})
        for name in [name for name in ordered if name not in found]:
            match(name, between.get(name) or bundle.path)
        return {name: alias for name, alias in found.items() if alias != (name, False)}


def is_distinctive(array: np.ndarray) -> bool:
    """Tell whether only a copy would have these bytes: unlike zeros, ones, a mask or a shape."""
    is_weight = Type(array.dtype).is_float or (array.ndim > 1 and array.itemsize <= 2)
    if not is_weight or array.size < 3:
        return False
    views = (sample(array), array)  # a sample mostly tells
    return any(((x != x.min()) & (x != x.max())).any() for x in views)


def _find_weights_in_use(
    model: onnx.ModelProto, stored: Iterable[str]
) -> list[tuple[onnx.NodeProto, list[str]]]:
    """List the nodes that compute on the data, each with the stored tensors that it applies."""
    origins: dict[str, list[str]] = {}
    for name in stored:  # the branches of an If may each have a tensor of one name
        origins.setdefault(name.partition("#")[0], []).append(name)
    used = []
    for node in (node for scope in storage.scopes(model) for node in scope.node):
        inputs = list(filter(None, node.input))
        names = list(dict.fromkeys(name for x in inputs for name in origins.get(x, ())))
        if inputs and all(x in origins for x in inputs):
            origins |= dict.fromkeys(node.output, names)
        elif node.op_type != "Shape":
            used.append((node, names))
    return used


def _find_neighbours(
    used: Sequence[tuple[onnx.NodeProto, list[str]]], distinctive: Mapping[str, str]
) -> dict[str, tuple[Names, Names]]:
    """Find the nearest distinctive weights before each stored tensor and after it, if any."""

    def sweep(is_forward: bool) -> dict[str, Names]:
        reached, nearest, empty = dict[str, Names](), dict[str, Names](), Names()
        for node, names in used if is_forward else reversed(used):
            # The scale of a quantized input goes round the layer that reads its codes.
            outputs = node.output[:1] if node.op_type == "DynamicQuantizeLinear" else node.output
            reads, writes = (node.input, outputs) if is_forward else (outputs, node.input)
            own = Names(distinctive[name] for name in names if name in distinctive)
            own = own or empty.union(*(reached.get(x, ()) for x in reads if x))
            reached |= {x: reached.get(x, empty) | own for x in writes}
            nearest |= {name: nearest.get(name, empty) | own for name in names}
        return nearest

    before, after = sweep(True), sweep(False)
    return {name: (before[name], after[name]) for name in before if before[name] or after[name]}
