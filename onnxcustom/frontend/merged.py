"""Tensors that an exporter stored once because they were equal, given a place each again.

Before any training, all the gains of a model's normalizations are the same ones, and all their
shifts the same zeros. Trained as one tensor, they would make another model than the user's.
"""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx

from onnxcustom.bundle import storage
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.graph.traits import FLOAT_PRODUCTS

_FX_NODE = "pkg.torch.onnx.fx_node"
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_KEEPING_ALIASES = ("optimum-onnx", "onnx.quantize")
"""Tools that leave the marks of PyTorch's older exporter as they find them."""
_ANONYMOUS = re.compile(r"onnx::.*|\d+")


def unmerged(bundle: Bundle) -> Bundle:
    """The bundle with a stored tensor for each parameter. Those that are truly tied stay one."""
    model = bundle.structure()
    graph = _Graph(model, bundle.arrays)
    if any(entry.key == _SIGNATURE for entry in model.graph.metadata_props):
        graph.share_out(_owners_by_dynamo(graph))
    elif (model.producer_name == "pytorch" and _is_from_torchscript(graph)) or (
        model.producer_name in _KEEPING_ALIASES and _aliases(graph)
    ):
        graph.store_aliases(list(_aliases_that_differ(graph)))
    elif model.producer_name not in ("", "onnxcustom", "skl2onnx"):
        graph.share_out(_owners_by_layer(graph))
    if len(graph.arrays) == len(bundle.arrays):
        return bundle
    return replace(bundle, skeleton=model.SerializeToString(), arrays=graph.arrays)


@dataclass(frozen=True)
class _Use:
    node: onnx.NodeProto
    position: int


Owners = Iterator[tuple[str, dict[Hashable, list[_Use]]]]
"""Each stored tensor with its uses, grouped by the parameter that they stand for."""


class _Graph:
    """The main graph of a model, which is edited in place."""

    def __init__(self, model: onnx.ModelProto, arrays: Mapping[str, np.ndarray]) -> None:
        self.proto, self.arrays = model.graph, dict(arrays)
        self.stored = {
            t.name: t for t in self.proto.initializer if arrays[t.name].dtype.kind == "f"
        }
        self.makers = {name: node for node in self.proto.node for name in node.output}
        self.uses: dict[str, list[_Use]] = {}
        for node in self.proto.node:
            for position, name in enumerate(node.input):
                self.uses.setdefault(name, []).append(_Use(node, position))
        self._taken = {*arrays, *(info.name for info in self.proto.input)}
        self._taken.update(n for s in storage.scopes(model) for node in s.node for n in node.output)

    def is_uniform(self, name: str) -> bool:
        array = self.arrays[name]
        return array.size > 0 and bool(
            array.flat[-1] == array.flat[0] == array.min() == array.max()
        )

    def store_aliases(self, aliases: list[onnx.NodeProto]) -> None:
        """Put a stored tensor in the place of each of these Identity nodes."""
        names = {node.output[0] for node in aliases}
        for node in aliases:
            self._store(node.output[0], like=node.input[0])
        for position in reversed(range(len(self.proto.node))):
            if self.proto.node[position].output[0] in names:
                del self.proto.node[position]

    def share_out(self, owners: Owners) -> None:
        """Give each owner a copy, but for the one that has the tensor's name, or else the first.

        An owner that is a string gives its name to the copy.
        """
        for name, groups in list(owners):
            keeper = name if name in groups else next(iter(groups))
            for number, owner in enumerate((k for k in groups if k != keeper), 2):
                copy = owner if isinstance(owner, str) else f"{name}_{number}"
                while copy in self._taken:
                    copy += "_"
                self._store(copy, like=name)
                for use in groups[owner]:
                    use.node.input[use.position] = copy

    def _store(self, name: str, like: str) -> None:
        self.arrays[name] = self.arrays[like]
        self._taken.add(name)
        self.proto.initializer.append(self.stored[like])
        self.proto.initializer[-1].name = name
        for info in [info for info in self.proto.input if info.name == like]:
            self.proto.input.add(name=name, type=info.type)


def _aliases(graph: _Graph) -> list[onnx.NodeProto]:
    """The Identity nodes that stand where PyTorch's older exporter dropped an equal tensor."""
    outputs = {output.name for output in graph.proto.output}
    return [
        node
        for node in graph.proto.node
        if node.op_type == "Identity"
        and node.input[0] in graph.stored
        and not node.name.startswith("/")
        and node.output[0] not in outputs
        and node.output[0] not in graph.arrays
    ]


def _is_from_torchscript(graph: _Graph) -> bool:
    """Whether the exporter's own marks are still there. Optimizers erase them, and add shapes."""
    has_scopes = any(node.name.startswith("/") for node in graph.proto.node)
    return bool(_aliases(graph)) or (has_scopes and not graph.proto.value_info)


def _aliases_that_differ(graph: _Graph) -> Iterator[onnx.NodeProto]:
    """Of the aliases, those that were parameters of their own.

    Tied parameters get aliases too, if the module was scripted or the exporter transposed them.
    """

    def scopes(name: str) -> set[str]:
        return {use.node.name.rpartition("/")[0] for use in graph.uses.get(name, ())} - {""}

    named = [node for node in _aliases(graph) if not _ANONYMOUS.fullmatch(node.output[0])]
    named = [n for n in named if graph.is_uniform(n.input[0]) or _are_twins(*n.input, *n.output)]
    yield from named
    copied = set().union(*(scopes(node.output[0]) for node in named))
    seen: dict[str, set[str]] = {}
    for node in _aliases(graph):
        (original,), (alias,) = node.input, node.output
        if _ANONYMOUS.fullmatch(alias):
            others = seen.setdefault(original, scopes(original))
            is_called_again = any(_first_call(scope) in others for scope in scopes(alias))
            others |= scopes(alias)
            if not is_called_again and (graph.is_uniform(original) or scopes(alias) & copied):
                yield node


def _are_twins(a: str, b: str) -> bool:
    """Whether two names are those of one parameter in two copies of a module."""
    return a.split(".")[-2:] == b.split(".")[-2:] or re.sub(r"\d", "", a) == re.sub(r"\d", "", b)


def _first_call(scope: str) -> str:
    """The exporter numbers a module's later calls: ``/norm``, ``/norm_1``, ``/norm_2``."""
    return re.sub(r"_\d+$", "", scope)


def _owners_by_dynamo(graph: _Graph) -> Owners:
    """PyTorch's newer exporter notes on each node which parameters its operation was given."""
    signature = next(e.value for e in graph.proto.metadata_props if e.key == _SIGNATURE)
    targets = dict(re.findall(r"(\w+): (?:PARAMETER|BUFFER) target='([^']+)'", signature))

    def owner(name: str, use: _Use) -> Hashable:
        node = use.node
        call = next((e.value for e in node.metadata_props if e.key == _FX_NODE), "")
        given = [targets[k] for k in re.findall(r"%(\w+)", call.partition("=")[2]) if k in targets]
        if not given:  # a normalization without parameters gets ones as a filler
            is_filler = call and node.op_type.endswith("Normalization") and graph.is_uniform(name)
            return f"val_{name.replace('.', '_')}" if is_filler else name
        if node.op_type == "Add":  # the bias of a dense layer, which became MatMul and Add
            return given[-1]
        earlier = sum(operand in graph.stored for operand in node.input[: use.position])
        return given[earlier] if earlier < len(given) else name

    for name in graph.stored:
        if len(uses := graph.uses.get(name, [])) > 1 and graph.arrays[name].ndim:
            yield name, _grouped(uses, [owner(name, use) for use in uses])


def _owners_by_layer(graph: _Graph) -> Owners:
    """With no notes, shared ones and zeros belong each to the learned layer that they follow."""

    def layer(node: onnx.NodeProto | None) -> str | None:
        for _ in graph.makers:  # a bound, for a damaged model may have a cycle
            if node is None:
                break
            matrices = [k for k in node.input if k in graph.stored and graph.arrays[k].ndim > 1]
            if matrices and node.op_type in (*FLOAT_PRODUCTS, "Gather"):
                return str(matrices[0])
            node = next((graph.makers[k] for k in node.input if k in graph.makers), None)
        return None

    def owner(use: _Use, fill: float, size: int) -> Hashable:
        node, position = use.node, use.position
        is_bias = (node.op_type in FLOAT_PRODUCTS and position == 2) or (
            node.op_type == "Add" and size > 1
        )
        is_gain = node.op_type == "Mul" and size > 1
        if not (node.op_type.endswith("Normalization") or (is_gain if fill else is_bias)):
            return None
        scope = node.name.rpartition("/")[0] if node.name.startswith("/") else ""
        return _first_call(scope), layer(node), node.op_type, position

    for name in graph.stored:
        array, uses = graph.arrays[name], graph.uses.get(name, [])
        is_shared_vector = len(uses) > 1 and array.size in array.shape
        if is_shared_vector and graph.is_uniform(name) and (fill := array.flat[0]) in (0, 1):
            yield name, _grouped(uses, [owner(use, fill, array.size) for use in uses])


def _grouped(uses: list[_Use], owners: list[Hashable]) -> dict[Hashable, list[_Use]]:
    groups: dict[Hashable, list[_Use]] = {}
    for use, owner in zip(uses, owners):
        groups.setdefault(owner, []).append(use)
    return groups
