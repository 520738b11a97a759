"""From an ONNX model to values: upgraded, with local functions inlined and types inferred anew."""

from __future__ import annotations

import heapq
from collections import ChainMap
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx

from onnxcustom.bundle import storage
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.validation import FunctionKey, functions_of, reading
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend import opaque
from onnxcustom.frontend.lowerings import experimental, fused, ml, quantized, sequences
from onnxcustom.frontend.lowerings.upgrades import OLDEST_OPSET, upgraded
from onnxcustom.graph import Function, control, op
from onnxcustom.graph.builder import (
    Existing,
    Node,
    UnknownShapeError,
    Value,
    apply,
    constant,
    nodes_of,
)
from onnxcustom.graph.schemas import ML, Operator, read_attribute
from onnxcustom.graph.tensors import reshape
from onnxcustom.graph.types import Type, product

Tensors = MutableMapping[str, Value]
RESTATED: dict[tuple[str, str], Callable[..., Sequence[Value] | None]] = {
    **{(ML, op_type): function for op_type, function in ml.LOWERINGS.items()},
    **{("", op_type): function for op_type, function in sequences.LOWERINGS.items()},
    **{("", op_type): function for op_type, function in experimental.LOWERINGS.items()},
    **fused.LOWERINGS,
    **quantized.LOWERINGS,
}
"""By domain and operator, what is traced as other operators. A function may decline with None."""


@dataclass(frozen=True)
class Graph(Function):
    """A traced model, which still knows its tensors by their names in the file."""

    stored: dict[str, Value]
    """A constant for each of the bundle's arrays."""
    tensors: Mapping[str, Value]
    """Every tensor of the main graph."""


def declared_inputs(model: onnx.ModelProto) -> dict[str, Type]:
    """The inputs that have to be fed: not those that only give an initializer a second listing."""
    stored = {tensor.name for tensor in model.graph.initializer}
    return {i.name: Type.from_proto(i.type) for i in model.graph.input if i.name not in stored}


def trace(
    bundle: Bundle,
    inputs: Mapping[str, Value] | None = None,
    adjust: Callable[[Node], Sequence[Value] | None] | None = None,
    *,
    path: str | None = None,
    stored: dict[str, Value] | None = None,
) -> Graph:
    """Apply a model to values; by default to inputs of the types that it declares.

    `adjust` may replace the outputs of each node before the next one reads them. `path` chooses
    among several graphs, which share their weights if each is given the `stored` of the first.
    """
    model = bundle.structure(path)
    if inputs is None:
        inputs = {name: Value(known) for name, known in declared_inputs(model).items()}
    stored = stored or {name: constant(array) for name, array in bundle.arrays.items()}
    holders = storage.holders(model)
    held = {}
    for name, holder in holders.items():
        key, is_transposed = bundle.find_array(name, path)
        value = op.Transpose(stored[key]) if is_transposed else stored[key]
        if name in bundle.mirrored and isinstance(holder, onnx.TensorProto):
            value = op.Concat(-value, value, axis=bundle.mirrored[name])
        held[id(holder)] = value
    tensors = dict(inputs)
    scope = _Scope(_opsets(model.opset_import), held, functions_of(model), adjust)
    results = scope.run_graph(model.graph, tensors)
    outputs = {output.name: value for output, value in zip(model.graph.output, results)}
    return Graph(dict(inputs), outputs, stored, tensors)


def call_function(
    function: onnx.FunctionProto,
    operands: Sequence[Value | None],
    attributes: Mapping[str, Any],
    opset: int,
    name: str = "",
) -> Sequence[Value]:
    """The outputs of a function body from the standard, whose nodes are in `opset`."""
    return _Scope({"": opset}, {}, {}, None).call(function, operands, attributes, name)


def _opsets(imports: Sequence[onnx.OperatorSetIdProto]) -> dict[str, int]:
    opsets: dict[str, int] = {}
    for entry in imports:  # skl2onnx may list a domain twice
        domain = _domain(entry.domain)
        opsets[domain] = max(entry.version, opsets.get(domain, 0))
    return opsets


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


@dataclass(frozen=True)
class _Scope:
    """What a node needs to know of its surroundings."""

    opsets: Mapping[str, int]
    held: Mapping[int, Value]
    """The value of each stored array, by the ``id`` of its holder."""
    functions: Mapping[FunctionKey, onnx.FunctionProto]
    adjust: Callable[[Node], Sequence[Value] | None] | None
    arguments: Mapping[str, Any] = field(default_factory=dict)
    """The attributes that the enclosing function was called with."""
    prefix: str = ""

    def run_graph(self, graph: onnx.GraphProto, tensors: Tensors) -> list[Value]:
        if graph.sparse_initializer:
            raise UnsupportedModelError("sparse initializers are not supported: store them dense.")
        for tensor in graph.initializer:
            if (value := self.held.get(id(tensor))) is None:
                value = constant(onnx.numpy_helper.to_array(tensor))
            tensors[tensor.name] = value
        declared = {info.name: info.type for info in (*graph.value_info, *graph.output)}
        self.run_nodes(graph.node, tensors, declared)
        return [_lookup(tensors, output.name, "the graph") for output in graph.output]

    def call(
        self,
        function: onnx.FunctionProto,
        operands: Sequence[Value | None],
        attributes: Mapping[str, Any],
        name: str,
    ) -> Sequence[Value]:
        defaults = {default.name: read_attribute(default) for default in function.attribute_proto}
        scope = replace(
            self,
            opsets={**self.opsets, **_opsets(function.opset_import)},
            arguments=defaults | dict(attributes),
            prefix=f"{name}/" if name else "",
        )
        tensors: dict[str, Any] = dict.fromkeys(function.input) | dict(
            zip(function.input, operands)
        )
        scope.run_nodes(function.node, tensors, {})
        return [tensors[output] for output in function.output if output in tensors]

    def run_nodes(
        self,
        nodes: Sequence[onnx.NodeProto],
        tensors: Tensors,
        declared: Mapping[str, onnx.TypeProto],
    ) -> None:
        for node in _in_order(nodes):
            name = self.prefix + (node.name or next(iter(node.output), ""))
            where = f"{node.op_type} (node {name!r})"
            operands = [_lookup(tensors, key, where) if key else None for key in node.input]
            with reading(where):
                results = self.run_node(node, name, operands, tensors)
                made = results[0].node if results else None
                if made is not None and opaque.is_untyped(made):
                    results = opaque.typed(made, [declared.get(key) for key in node.output])
                    made = results[0].node
                if made is not None and self.adjust is not None and made.name == name:
                    results = self.adjust(made) or results
            tensors.update((key, value) for key, value in zip(node.output, results) if key)

    def run_node(
        self, node: onnx.NodeProto, name: str, operands: list[Any], tensors: Tensors
    ) -> Sequence[Value]:
        op_type, domain = node.op_type, _domain(node.domain)
        attributes = self.attributes(node)
        count = max((i + 1 for i, key in enumerate(node.output) if key), default=1)
        if (function := self.functions.get((node.domain, op_type, node.overload))) is not None:
            return self.call(function, operands, attributes, name)
        if (restated := _restated((domain, op_type), operands, attributes, name)) is not None:
            return restated
        opset = self.opsets.get(domain, 1)
        bodies = {
            key: self.subgraph(value, tensors)
            for key, value in attributes.items()
            if isinstance(value, onnx.GraphProto)
        }
        if bodies and (domain or op_type not in ("If", "Loop", "Scan", "SequenceMap")):
            raise TypeError("subgraphs are only supported in If, Loop, Scan and SequenceMap")
        if domain:
            return apply(Operator(op_type, domain, opset), operands, attributes, count, name)
        if opset < OLDEST_OPSET:
            raise TypeError(
                f"opset {opset} is too old for onnxruntime. Convert the model with "
                f"onnx.version_converter.convert_version(model, {OLDEST_OPSET})."
            )
        match op_type:
            case "Constant":
                ((kind, value),) = attributes.items()
                dtype = np.float32 if kind.startswith("value_float") else None
                return [value if isinstance(value, Value) else constant(value, dtype)]
            case "Identity":
                return [operands[0]]
            case "Gemm":  # any number but 0 asks for a transposition
                attributes |= {k: 1 for k in ("transA", "transB") if attributes.get(k)}
            case "Concat":  # an empty cache may not know its other sizes, and runtimes skip it
                axis = attributes["axis"]
                operands = [x for x in operands if not _is_empty_along(x, axis)] or operands
            case "CastLike" if operands[1].type.dtype is not None:
                to = onnx.helper.np_dtype_to_tensor_dtype(operands[1].dtype)
                return upgraded("Cast", opset, operands[:1], attributes | {"to": to}, 1, name)
            case "If":
                then, otherwise = bodies["then_branch"], bodies["else_branch"]
                return control.branch(operands[0], then, otherwise, name)
            case "Loop":
                return _loop(bodies["body"], attributes["body"], operands, name)
            case "SequenceMap":
                return sequences.each(bodies["body"], operands, name)
            case "Scan" if opset >= 9:
                split = len(operands) - attributes.pop("num_scan_inputs")
                del attributes["body"]
                states, scanned = operands[:split], operands[split:]
                return control.scan(bodies["body"], states, scanned, name, **attributes)
        return upgraded(op_type, opset, operands, attributes, count, name)

    def attributes(self, node: onnx.NodeProto) -> dict[str, Any]:
        found = {}
        for attribute in node.attribute:
            if attribute.ref_attr_name:
                value = self.arguments.get(attribute.ref_attr_name)
            else:
                value = self.held.get(id(attribute.t if attribute.HasField("t") else attribute))
                value = read_attribute(attribute) if value is None else value
            if value is not None:
                found[attribute.name] = value
            if isinstance(value, Value) and 2 * product(value.shape) == len(attribute.floats) > 0:
                found[ml.MIRRORED] = 1
        return found

    def subgraph(self, graph: onnx.GraphProto, outer: Tensors) -> control.Traced:
        names = [parameter.name for parameter in graph.input]
        return lambda *args: self.run_graph(graph, ChainMap(dict(zip(names, args)), outer))


def _is_empty_along(x: Value, axis: int) -> bool:
    return x.type.shape is not None and x.shape[axis] == 0


def _lookup(tensors: Tensors, key: str, reader: str) -> Value:
    if key not in tensors:
        raise ValueError(f"the model is damaged: {reader} reads {key!r}, which nothing computes.")
    return tensors[key]


def _restated(
    key: tuple[str, str], operands: list[Any], attributes: dict[str, Any], name: str
) -> Sequence[Value] | None:
    if key not in RESTATED:
        return None
    older = Existing()
    try:
        results = RESTATED[key](operands, attributes)
    except UnknownShapeError:
        if key[0] == ML:  # its weights are attributes, which only the restated node can read
            raise
        return None
    for node in nodes_of(results or (), stop=older):
        node.name = name  # errors and patterns speak of the node that the user knows
    return results


def _loop(
    step: control.Traced, body: onnx.GraphProto, operands: Sequence[Any], name: str
) -> Sequence[Value]:
    """A Loop with scalar counters. Models may have vectors of one element instead."""
    ranks = [len(parameter.type.tensor_type.shape.dim) for parameter in body.input[:2]]

    def scalar_step(*arguments: Value) -> list[Value]:
        counters = (reshape(x, 1) if rank else x for x, rank in zip(arguments, ranks))
        go_on, *results = step(*counters, *arguments[2:])
        if operands[0] is None and go_on is arguments[1]:
            raise TypeError("it has no trip count and never changes its condition, so never ends")
        return [reshape(go_on), *results]

    count, condition = (None if x is None else reshape(x) for x in operands[:2])
    return control.loop(scalar_step, count, condition, operands[2:], name)


def _in_order(nodes: Sequence[onnx.NodeProto]) -> list[onnx.NodeProto]:
    """The nodes, each after those that it reads from. The runtime accepts any order."""
    maker = {key: i for i, node in enumerate(nodes) for key in node.output if key}
    waits = [{maker[key] for key in _reads(node) if key in maker} for node in nodes]
    readers: dict[int, list[int]] = {}
    for i, awaited in enumerate(waits):
        for j in awaited:
            readers.setdefault(j, []).append(i)
    ready, ordered = [i for i, awaited in enumerate(waits) if not awaited], []
    while ready:
        ordered.append(nodes[done := heapq.heappop(ready)])
        for i in readers.get(done, ()):
            waits[i].discard(done)
            if not waits[i]:
                heapq.heappush(ready, i)
    if len(ordered) < len(nodes):
        stuck = next(node for node, awaited in zip(nodes, waits) if awaited)
        raise ValueError(f"the model is damaged: it has a cycle, which {stuck.op_type} waits for.")
    return ordered


def _reads(node: onnx.NodeProto) -> set[str]:
    keys = set(node.input)
    for graph in storage.subgraphs(node):
        local = {key for inner in graph.node for key in inner.output}
        local |= {item.name for item in (*graph.input, *graph.initializer)}
        inner_reads = {output.name for output in graph.output}.union(*map(_reads, graph.node))
        keys |= inner_reads - local
    return keys
