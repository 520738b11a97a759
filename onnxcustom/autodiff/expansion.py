"""Operators without a rule, expanded into the function bodies that the standard gives them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx

from onnxcustom.autodiff.registry import NoGradient
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.tracing import call_function
from onnxcustom.graph import Node, Value


def expand(node: Node) -> Sequence[Value] | None:
    """The node's outputs from its function body, or None if it has none."""
    operator = node.operator
    schema: Any = operator.schema
    if schema is None or node.bodies:
        return None
    if not (schema.has_function or schema.has_context_dependent_function):
        return None
    defaults = {name: operator.default(name) for name in schema.attributes}
    attributes = {k: v for k, v in (defaults | dict(node.attributes)).items() if v is not None}
    opset, body = _body(node, attributes)
    try:
        function = onnx.FunctionProto.FromString(body)
        results = call_function(function, node.operands, attributes, opset, node.name)
    except UnsupportedModelError as error:
        raise NoGradient(str(error)) from error
    if len(results) < len(node.outputs):
        raise NoGradient("the standard has no function body for these types")
    return results[: len(node.outputs)]


def _body(node: Node, attributes: dict[str, object]) -> tuple[int, bytes]:
    operator = node.operator
    schema: Any = operator.schema
    if schema.has_function:
        opset = _nearest(schema.function_opset_versions, operator.version)
        return opset, schema.get_function_with_opset_version(opset)
    opset = _nearest(schema.context_dependent_function_opset_versions, operator.version)
    proto = onnx.NodeProto(
        op_type=node.op_type,
        input=["" if value is None else f"input{i}" for i, value in enumerate(node.operands)],
        output=[f"output{i}" for i in range(len(node.outputs))],
        attribute=[operator.write_attribute(*item) for item in attributes.items()],
    )
    types = [b"" if v is None else v.type.to_proto().SerializeToString() for v in node.operands]
    return opset, schema.get_context_dependent_function_with_opset_version(
        opset, proto.SerializeToString(), types
    )


def _nearest(versions: Sequence[int], wanted: int) -> int:
    return max((version for version in versions if version <= wanted), default=min(versions))
