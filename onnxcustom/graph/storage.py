"""The places where a model stores numbers: initializers, Constant nodes and attributes."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import external_data_helper, numpy_helper

Holder = onnx.TensorProto | onnx.AttributeProto
LINEAR_MODELS = ("LinearClassifier", "LinearRegressor")
_DATA_FIELDS = (
    *("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data"),
    *("external_data", "data_location"),
)


def scopes(model: onnx.ModelProto) -> Iterator[onnx.GraphProto | onnx.FunctionProto]:
    """The main graph, the local functions, and every subgraph in those."""
    pending: list[onnx.GraphProto | onnx.FunctionProto] = [*model.functions[::-1], model.graph]
    while pending:
        yield (scope := pending.pop())
        pending += [a.g for node in scope.node for a in node.attribute if a.HasField("g")]


def holders(model: onnx.ModelProto) -> dict[str, Holder]:
    """Everything that could be a weight, by the model's own name for it.

    Attributes are called ``<node>.<attribute>``. Where subgraphs or functions use one name
    twice, the later ones end in ``#2``, ``#3``.
    """
    found: dict[str, Holder] = {}
    for scope in scopes(model):
        for name, holder in _holders_in(scope):
            unique, count = name, 1
            while unique in found:
                count += 1
                unique = f"{name}#{count}"
            found[unique] = holder
    return found


def _holders_in(scope: onnx.GraphProto | onnx.FunctionProto) -> Iterator[tuple[str, Holder]]:
    for tensor in getattr(scope, "initializer", ()):
        yield tensor.name, tensor
    for node in scope.node:
        for attribute in node.attribute:
            if attribute.ref_attr_name:
                continue
            if node.op_type == "Constant" and attribute.name == "value":
                yield node.output[0], attribute.t
            elif node.op_type == "Constant" and attribute.name in ("value_float", "value_floats"):
                yield node.output[0], attribute
            elif node.op_type in LINEAR_MODELS and attribute.name in ("coefficients", "intercepts"):
                yield f"{node.name or node.op_type}.{attribute.name}", attribute


def read(name: str, holder: Holder, folder: Path | None) -> np.ndarray:
    if isinstance(holder, onnx.AttributeProto):
        return np.array(holder.f if holder.name == "value_float" else holder.floats, np.float32)
    if external_data_helper.uses_external_data(holder):
        if folder is None:
            raise ValueError(
                f"the tensor {name!r} is external data, which has not been loaded. "
                "Pass the path of the model, so that its data can be found beside it."
            )
        # Loading fills the proto, and a proto only frees memory when all of it is dropped.
        holder = onnx.TensorProto.FromString(holder.SerializeToString())
    try:
        if min(holder.dims, default=0) < 0:  # numpy would read -1 as "whatever fits"
            raise ValueError(f"its shape is {list(holder.dims)}")
        return numpy_helper.to_array(holder, str(folder or ""))
    except (ValueError, TypeError, KeyError, OSError, onnx.checker.ValidationError) as error:
        raise ValueError(
            f"the data of the tensor {name!r} is missing or damaged: {error}"
        ) from error


def clear(tensor: onnx.TensorProto) -> None:
    for field in _DATA_FIELDS:
        tensor.ClearField(field)


def write(holder: Holder, array: np.ndarray) -> None:
    if isinstance(holder, onnx.TensorProto):
        clear(holder)
        holder.raw_data = numpy_helper.from_array(array).raw_data
    elif holder.name == "value_float":
        holder.f = float(array)
    else:
        holder.floats[:] = array.ravel().tolist()
