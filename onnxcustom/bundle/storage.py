"""The places where a model stores numbers: initializers, Constant nodes and attributes."""

from __future__ import annotations

import math
from collections.abc import Iterator
from io import BufferedReader
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

from onnxcustom.graph.schemas import ML
from onnxcustom.graph.types import numpy_dtype

Holder = onnx.TensorProto | onnx.AttributeProto
Scope = onnx.GraphProto | onnx.FunctionProto
LINEAR_MODELS = ("LinearClassifier", "LinearRegressor")
_WORTH_LENDING = 1 << 16
"""Elements."""
_DATA_FIELDS = (
    *("raw_data", "float_data", "double_data", "int32_data", "int64_data", "uint64_data"),
    *("external_data", "data_location"),
)


def scopes(model: onnx.ModelProto) -> Iterator[Scope]:
    """Yield the main graph, the local functions, and every subgraph in those."""
    return nested_scopes(*model.functions[::-1], model.graph)


def nested_scopes(*roots: Scope) -> Iterator[Scope]:
    """Yield these graphs or functions, and every subgraph in them."""
    pending = list(roots)
    while pending:
        yield (scope := pending.pop())
        pending += [graph for node in scope.node for graph in subgraphs(node)]


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def find_attribute_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    for scope in scopes(model):
        own = getattr(scope, "attribute_proto", ())
        for attribute in (*own, *(a for node in scope.node for a in node.attribute)):
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def holders(model: onnx.ModelProto) -> dict[str, Holder]:
    """Find everything that could be a weight, by the model's own name for it.

    Attributes are called ``<node>.<attribute>``. Where subgraphs or functions use one name
    twice, the later ones end in ``#2``, ``#3``.
    """
    found: dict[str, Holder] = {}
    counts: dict[str, int] = {}
    for scope in scopes(model):
        for name, holder in _list_holders(scope):
            unique = name
            while unique in found:
                counts[name] = counts.get(name, 1) + 1
                unique = f"{name}#{counts[name]}"
            found[unique] = holder
    return found


def find_scopes_of_holders(model: onnx.ModelProto) -> dict[str, int]:
    """Give each of the `holders` the number of the scope that it lies in."""
    numbers = (i for i, scope in enumerate(scopes(model)) for _ in _list_holders(scope))
    return dict(zip(holders(model), numbers))


def _list_holders(scope: Scope) -> Iterator[tuple[str, Holder]]:
    for tensor in getattr(scope, "initializer", ()):
        yield tensor.name, tensor
    for node in scope.node:
        is_constant = node.op_type == "Constant" and node.domain in ("", "ai.onnx")
        is_linear = node.op_type in LINEAR_MODELS and node.domain == ML
        for attribute in node.attribute:
            if attribute.ref_attr_name:
                continue
            if is_constant and attribute.name == "value":
                yield node.output[0], attribute.t
            elif is_constant and attribute.name in ("value_float", "value_floats"):
                yield node.output[0], attribute
            elif is_linear and attribute.name in ("coefficients", "intercepts"):
                yield f"{node.name or node.op_type}.{attribute.name}", attribute


def read(name: str, holder: Holder, origin: Path | None) -> np.ndarray:
    """Read a holder's array. `origin` is the model's file, if it has one."""
    if isinstance(holder, onnx.AttributeProto):
        return np.array(holder.f if holder.name == "value_float" else holder.floats, np.float32)
    if is_external(holder) and origin is None:
        raise ValueError(
            f"the tensor {name!r} is external data, which has not been loaded. "
            "Pass the path of the model, so that its data can be found beside it."
        )
    try:
        data = _read_external(holder, origin) if origin and is_external(holder) else None
        return _to_array(holder, data)
    except (ValueError, TypeError, KeyError, OSError, RuntimeError) as error:
        raise ValueError(
            f"the data of the tensor {name!r} is missing or damaged: {error}"
        ) from error


def is_external(holder: Holder) -> bool:
    return isinstance(holder, onnx.TensorProto) and holder.data_location == holder.EXTERNAL


def list_external_files(model: onnx.ModelProto) -> list[str]:
    """List the files of a model's external data, by their paths from its own folder."""
    stored = (tensor for scope in scopes(model) for tensor in getattr(scope, "initializer", ()))
    tensors = filter(is_external, (*stored, *find_attribute_tensors(model)))
    entries = (entry for tensor in tensors for entry in tensor.external_data)
    return sorted({str(entry.value) for entry in entries if entry.key == "location"})


def _to_array(tensor: onnx.TensorProto, data: np.ndarray | None) -> np.ndarray:
    """Convert a tensor to an array. `data` stands in for the tensor's own."""
    kind, dims = tensor.data_type, list(tensor.dims)
    if min(dims, default=0) < 0:  # NumPy would read -1 as "whatever fits"
        raise ValueError(f"its shape is {dims}")
    if data is not None and kind < tensor.BFLOAT16:  # no copy, and no limit of 2 GB
        return np.frombuffer(data, numpy_dtype(kind)).reshape(dims)
    if data is not None:
        tensor = onnx.TensorProto(data_type=kind, dims=dims, raw_data=data.tobytes())
    if kind >= tensor.UINT4 and math.prod(dims) > 4 * tensor.ByteSize():  # some versions pad it
        raise ValueError(f"it does not fill the shape {dims}")
    return numpy_helper.to_array(tensor)


def _read_external(tensor: onnx.TensorProto, origin: Path) -> np.ndarray:
    """Read a tensor's external data. What ``onnx`` would refuse depends on its version."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    path = (origin.parent / entries["location"]).resolve()
    # In a hub's cache, the model and its data are both links into one other folder.
    is_inside = path.is_relative_to(origin.parent.resolve())
    if not (is_inside or path.parent == origin.resolve().parent):
        raise ValueError(
            f"{entries['location']!r} leads out of the model's folder, so it is not read. Copy "
            "the file to that folder, and do not link to it."
        )
    if not path.is_file():
        raise ValueError(f"there is no file '{path}'. It has to come with the model.")
    size, offset = path.stat().st_size, int(entries.get("offset", 0))
    length = int(entries.get("length", size - offset))
    if not 0 <= offset <= offset + length <= size:
        raise ValueError(f"'{path}' has {size} bytes, and not {length} from byte {offset} on.")
    with path.open("rb") as file:
        return read_bytes(file, offset, length)


def read_bytes(file: BufferedReader, offset: int, length: int) -> np.ndarray:
    """Read into an array, for which NumPy asks for huge pages. Those are quicker to fill."""
    data = np.empty(length, np.uint8)
    file.seek(offset)
    if file.readinto(data.data) < length:
        raise ValueError(f"'{file.name}' was cut short while it was read.")
    return data


def could_hold(holder: Holder, array: np.ndarray, copies: int) -> bool:
    """Tell whether an array, so many times over, has the holder's element type and size."""
    if isinstance(holder, onnx.AttributeProto):
        return array.dtype == np.float32
    is_sized = array.shape == tuple(holder.dims) or array.size * copies == math.prod(holder.dims)
    return is_sized and array.dtype == numpy_dtype(holder.data_type)


def clear(tensor: onnx.TensorProto) -> None:
    for field in _DATA_FIELDS:
        tensor.ClearField(field)


def can_lend(holder: Holder) -> bool:
    """Tell whether a tensor is worth giving to a session as an array, and NumPy has its type."""
    if not isinstance(holder, onnx.TensorProto) or holder.data_type == holder.STRING:
        return False
    return holder.data_type <= holder.UINT64 and math.prod(holder.dims) >= _WORTH_LENDING


def lend(tensor: onnx.TensorProto) -> None:
    """Drop a tensor's data, and declare that its session will be given that."""
    clear(tensor)
    tensor.data_location = tensor.EXTERNAL
    tensor.external_data.add(key="location", value="memory")


def write(holder: Holder, array: np.ndarray) -> None:
    if isinstance(holder, onnx.TensorProto):
        clear(holder)
        holder.raw_data = numpy_helper.from_array(array).raw_data
    elif holder.name == "value_float":
        holder.f = float(array)
    else:
        holder.floats[:] = array.ravel().tolist()
