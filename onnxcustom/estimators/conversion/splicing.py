"""Putting a formula over values into the graph that skl2onnx is building."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx

from onnxcustom.graph import Value
from onnxcustom.graph.export import to_model
from onnxcustom.graph.schemas import OPSET, Operator
from onnxcustom.graph.types import numpy_dtype


def dtype_of(variable: Any) -> np.dtype[Any]:
    """Return the element type of one of skl2onnx's variables."""
    return numpy_dtype(variable.type.to_onnx_type().tensor_type.elem_type)


def tensor_type(dtype: Any, shape: Sequence[Any]) -> Any:
    """Make skl2onnx's type for a tensor. A size that is no number is left open."""
    from skl2onnx.common.data_types import guess_data_type

    ((_, guessed),) = guess_data_type(np.zeros((1, 1), str if np.dtype(dtype) == object else dtype))
    return type(guessed)([dim if isinstance(dim, int) else None for dim in shape])


def splice(
    inputs: Iterable[Value], outputs: Iterable[Value], scope: Any, operator: Any, container: Any
) -> None:
    """Add the nodes that compute an operator's outputs from its inputs."""
    model = to_model(
        dict(zip((variable.full_name for variable in operator.inputs), inputs)),
        dict(zip((variable.full_name for variable in operator.outputs), outputs)),
    )
    graph = model.graph
    names = {item.name: item.name for item in (*graph.input, *graph.output)} | {"": ""}
    for tensor in graph.initializer:
        names[tensor.name] = scope.get_unique_variable_name("onnxcustom")
        # Strings stay encoded, since onnx 1.16 can only encode ASCII.
        elements = list(tensor.string_data) or onnx.numpy_helper.to_array(tensor).ravel()
        container.add_initializer(names[tensor.name], tensor.data_type, list(tensor.dims), elements)
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    for node in graph.node:
        schema = Operator(node.op_type, node.domain, opsets[node.domain]).schema
        if any(attribute.HasField("g") for attribute in node.attribute):
            raise ValueError(f"a model with {node.op_type} cannot go into skl2onnx. Use to_onnx().")
        if not node.domain and container.target_opset < opsets[""]:
            raise ValueError(f"convert with target_opset={max(OPSET, opsets[''])} or later.")
        for name in node.output:
            names.setdefault(name, scope.get_unique_variable_name("onnxcustom"))
        container.add_node(
            node.op_type,
            [names[name] for name in node.input],
            [names[name] for name in node.output],
            op_domain=node.domain,
            op_version=schema.since_version if schema else opsets[node.domain],
            name=scope.get_unique_operator_name(node.op_type),
            **{a.name: onnx.helper.get_attribute_value(a) for a in node.attribute},
        )
