"""From values to an ONNX model."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxcustom.graph.builder import Body, Node, Value, nodes_of
from onnxcustom.graph.custom_gradient import CustomGradient
from onnxcustom.graph.schemas import OPSET
from onnxcustom.graph.tensors import unwrapped

_LARGE = 1 << 16


def to_model(
    inputs: Mapping[str, Value],
    outputs: Mapping[str, Value],
    *,
    names: Mapping[str, Value] | None = None,
    external: dict[str, np.ndarray] | None = None,
    nodes: dict[str, Node] | None = None,
) -> onnx.ModelProto:
    """The model that computes `outputs` from `inputs`.

    `names` says what to call some of the constants. If `external` is given, large constants go
    into it and the model only declares them, so that it stays clear of protobuf's 2 GB limit.
    If `nodes` is given, each node goes into it, under its name in the model.
    """
    model = onnx.ModelProto(producer_name="onnxcustom")
    writer = _Writer(model.graph, {*inputs, *outputs, *(names or ())}, external)
    writer.preferred = {value: name for name, value in (names or {}).items()}
    writer.write(model.graph, list(inputs.items()), list(outputs.items()), {})
    if nodes is not None:
        nodes.update(writer.nodes)
    model.opset_import.extend(helper.make_opsetid(*item) for item in writer.opsets.items())
    model.ir_version = helper.find_min_ir_version_for(model.opset_import[:1])
    return model


class _Writer:
    def __init__(
        self, main: onnx.GraphProto, taken: set[str], external: dict[str, np.ndarray] | None
    ) -> None:
        self.main, self.taken, self.external = main, taken, external
        self.preferred: dict[Value, str] = {}
        self.constants: dict[Value, str] = {}
        self.nodes: dict[str, Node] = {}
        self.opsets = {"": OPSET}
        self.counter = itertools.count()

    def fresh(self, stem: str) -> str:
        while (name := f"{stem}_{next(self.counter)}") in self.taken:
            pass
        return name

    def write(
        self,
        graph: onnx.GraphProto,
        inputs: Sequence[tuple[str, Value]],
        outputs: Sequence[tuple[str, Value]],
        outer: Mapping[Value, str],
    ) -> None:
        graph.name = self.fresh("graph")
        scope = {**outer, **{value: name for name, value in inputs}}
        given = set(scope)
        results = [unwrapped(value, given) for _, value in outputs]
        wanted = {value: name for (name, _), value in zip(outputs, results)}
        for node in nodes_of(results, stop=given):
            if node.kind == "Identity" or isinstance(node.operator, CustomGradient):
                scope[node.output] = self.name(node.input, scope)
                continue
            made = [(v not in given and wanted.get(v)) or self.fresh("t") for v in node.outputs]
            self.write_node(graph.node.add(), node, made, scope)
            for value, name in zip(node.outputs, made):
                scope.setdefault(value, name)
        for (name, _), value in zip(outputs, results):
            if (source := self.name(value, scope)) != name:
                graph.node.append(helper.make_node("Identity", [source], [name]))
        graph.input.extend(_declarations(inputs))
        graph.output.extend(_declarations(outputs))

    def write_node(
        self, proto: onnx.NodeProto, node: Node, made: list[str], scope: Mapping[Value, str]
    ) -> None:
        operator = node.operator
        self.opsets[operator.domain] = max(self.opsets.get(operator.domain, 1), operator.version)
        proto.op_type, proto.domain = operator.op_type, operator.domain
        proto.name = self.fresh(node.name or node.op_type)
        self.nodes[proto.name] = node
        proto.input.extend("" if v is None else self.name(v, scope) for v in node.operands)
        proto.output.extend(made)
        for key, value in node.attributes.items():
            if not isinstance(value, Body):
                proto.attribute.append(operator.write_attribute(key, value))
                continue
            self.write(
                proto.attribute.add(name=key, type=onnx.AttributeProto.GRAPH).g,
                [(self.fresh("parameter"), parameter) for parameter in value.parameters],
                [(self.fresh("result"), result) for result in value.results],
                {capture: self.name(capture, scope) for capture in value.captures},
            )

    def name(self, value: Value, scope: Mapping[Value, str]) -> str:
        if value in scope:
            return scope[value]
        if value.const is None:
            raise ValueError(f"the outputs depend on {value}, which is not among the inputs")
        if value not in self.constants:
            self.constants[value] = name = self.preferred.get(value) or self.fresh("constant")
            self.main.initializer.append(self.tensor(name, value.const))
        return self.constants[value]

    def tensor(self, name: str, array: np.ndarray) -> onnx.TensorProto:
        if self.external is None or array.nbytes < _LARGE or array.dtype.kind not in "fiub":
            return numpy_helper.from_array(array, name)
        self.external[name] = array
        return onnx.TensorProto(
            name=name,
            dims=array.shape,
            data_type=helper.np_dtype_to_tensor_dtype(array.dtype),
            data_location=onnx.TensorProto.EXTERNAL,
            external_data=[onnx.StringStringEntryProto(key="location", value="memory")],
        )


def _declarations(values: Iterable[tuple[str, Value]]) -> list[onnx.ValueInfoProto]:
    return [
        helper.make_value_info(name, value.type.to_proto())
        if value.type.dtype is not None or value.type.container
        else onnx.ValueInfoProto(name=name)
        for name, value in values
    ]
