"""The adapters that a model has room for."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from onnxcustom.adapters.adapter import AdaptableMatrix, Adapter
from onnxcustom.adapters.editing import Editor
from onnxcustom.adapters.families import Family, family_of
from onnxcustom.adapters.floats import find_float_uses
from onnxcustom.adapters.layers import find_layers
from onnxcustom.bundle.bundle import Bundle, factors
from onnxcustom.frontend.modules import Module, modules_of
from onnxcustom.frontend.tracing import Graph, trace
from onnxcustom.graph.builder import nodes_of, values_of, with_bodies
from onnxcustom.graph.types import widened


def find_adapters(bundle: Bundle, graph: Graph | None = None) -> list[Adapter]:
    """List an adapter for each matrix that a layer applies, and for each module of a fused one.

    Those that the bundle has already are among them. `graph` spares tracing it again.
    """
    graph, editor = graph or trace(bundle), Editor(bundle)
    matrices: dict[str, AdaptableMatrix] = {}
    for use in (*find_float_uses(graph), *_find_quantized_uses(editor)):
        known = matrices.get(use.name, replace(use, nodes=()))
        kind = use.kind if known.kind == "dense" else known.kind  # a tied table is not dense
        matrices[use.name] = replace(known, kind=kind, nodes=known.nodes + use.nodes)
    names = [name for name in bundle.arrays if not name.endswith(factors(""))]
    ordered = [matrices[name] for name in names if name in matrices]
    last, modules, found = _find_output_layers(ordered, graph), modules_of(editor.model), []
    for matrix in ordered:
        matrix = replace(matrix, is_last=matrix.name in last)
        parts = modules.get(matrix.nodes[0], ())
        found.append(
            Adapter(_name_adapter(bundle, matrix.name), matrix, _name_module(parts, matrix))
        )
        for part in parts if len(parts) > 1 and matrix.output_axis == 1 else ():
            name = _name_adapter(bundle, f"{matrix.name}.{part.name.rpartition('.')[2]}")
            columns = range(matrix.shape[1])[part.columns(matrix.shape[1])]
            found.append(Adapter(name, matrix, part.name, columns))
    family = family_of(bundle) or Family()
    return [replace(a, in_pytorch=family.module_of(a.module)) for a in found]


def _find_quantized_uses(editor: Editor) -> Iterator[AdaptableMatrix]:
    for x in find_layers(editor):
        if editor.bundle.is_quantized(x.matrix):
            shape = x.shape[0], math.prod(x.shape[1:])
            yield AdaptableMatrix(
                x.matrix, x.kind, shape, x.output_axis, widened(x.dtype), (x.place.name,)
            )


def _name_module(parts: Sequence[Module], matrix: AdaptableMatrix) -> str:
    """Name the module of a whole layer. Some models have a fused one, such as qkv_proj."""
    if not parts:  # as for the tables of EmbedLayerNormalization
        return matrix.name.removesuffix(".weight") if matrix.name.endswith(".weight") else ""
    if len(parts) == 1:
        return parts[0].name
    steps = matrix.nodes[0].split("/")
    return f"{parts[0].name.rpartition('.')[0]}.{steps[-2]}" if len(steps) > 2 else ""


def _name_adapter(bundle: Bundle, name: str) -> str:
    while name not in bundle.adapted and factors(name)[0] in bundle.arrays:
        name += ".again"  # the file was exported with a branch
    return name


def _find_output_layers(matrices: list[AdaptableMatrix], graph: Graph) -> set[str]:
    """Find the matrices that are as wide as an output, and that no other layer follows."""
    owners = {node: matrix.name for matrix in matrices for node in matrix.nodes}
    nodes = [node for node in with_bodies(nodes_of(graph.outputs.values())) if node.name in owners]
    # A layer may be several nodes of one name.
    inner = [x for node in nodes for x in node.inputs if x.node and x.node.name != node.name]
    behind = {owners.get(value.node.name) for value in values_of(inner) if value.node is not None}
    widths = {y.type.shape[-1] for y in graph.outputs.values() if y.type.shape}
    return {m.name for m in matrices if m.name not in behind and m.shape[m.output_axis] in widths}
