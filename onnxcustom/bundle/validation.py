"""What a model must satisfy before anything copies, reads or traces it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import onnx

from onnxcustom.bundle import storage
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.messages import brief

MAX_SUBGRAPHS = 12
"""Within one another. Each level doubles the time that onnxruntime 1.19 takes to load a graph."""
MAX_CALLS = 32
"""Of local functions, within one another."""
MAX_NODES = 1_000_000
"""With each call of a local function written out, which a tiny file can make billions of."""
TOO_DEEP = f"the model nests subgraphs more than {MAX_SUBGRAPHS} deep. Write it with fewer levels."
FunctionKey = tuple[str, str, str]
_FLAGS = frozenset({
    "align_corners", "allowzero", "ceil_mode", "count_include_pad", "exclusive", "is_causal",
    "keepdims", "largest", "layout", "noop_with_empty_axes", "reverse", "training_mode",
})  # fmt: skip
_ELEMENT_TYPES = {onnx.TensorProto.UNDEFINED, *onnx.helper.get_all_tensor_dtypes()}
_POSITIVE = frozenset({"dilations", "group", "kernel_shape", "num_groups", "strides"})


def check(model: onnx.ModelProto, what: str) -> None:
    """Raise if a model is damaged or beyond the limits. `what` is how messages call it."""
    if not model.graph.output or not model.opset_import:
        missing = "opset" if model.graph.output else "graph with outputs"
        raise ValueError(f"{what} has no {missing}: it is empty, truncated, or not an ONNX model.")
    _check_extent(model)
    if (opset := opset_of(model)) > (known := onnx.defs.onnx_opset_version()):
        raise UnsupportedModelError(
            f"{what} is in opset {opset}, and onnx {onnx.__version__} knows opsets up to {known}. "
            "Upgrade onnx and onnxruntime."
        )
    for scope in storage.scopes(model):
        if fault := next(_find_faults(scope), None):
            raise ValueError(f"{what} is damaged: {fault}. Get a whole copy of the file.")


@contextmanager
def reading(part: str) -> Iterator[None]:
    """Blame this part of the model for what goes wrong: no check foresees all damage."""
    try:
        yield
    except UnsupportedModelError:
        raise
    except Exception as error:
        raise UnsupportedModelError(f"{part} cannot be read: {brief(str(error))}") from error


def opset_of(model: onnx.ModelProto) -> int:
    """Return a model's version of the standard operators."""
    return max((e.version for e in model.opset_import if e.domain in ("", "ai.onnx")), default=0)


def functions_of(model: onnx.ModelProto) -> dict[FunctionKey, onnx.FunctionProto]:
    return {(f.domain, f.name, f.overload): f for f in model.functions}


def _check_extent(model: onnx.ModelProto) -> None:
    functions = functions_of(model)

    @cache
    def in_function(key: FunctionKey, calls: int, depth: int) -> int:
        if calls > MAX_CALLS:
            raise UnsupportedModelError(
                f"the model nests local functions more than {MAX_CALLS} deep, or has one that "
                "calls itself. onnx.inliner.inline_local_functions can flatten a deep one."
            )
        return count(functions[key], calls, depth)

    def count(scope: storage.Scope, calls: int, depth: int) -> int:
        if depth > MAX_SUBGRAPHS:
            raise UnsupportedModelError(TOO_DEEP)
        total = len(scope.node)
        for node in scope.node:
            total += sum(count(graph, calls, depth + 1) for graph in storage.subgraphs(node))
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                total += in_function(key, calls + 1, depth)
        return total

    for key in functions:  # even one that is never called is copied and parsed
        in_function(key, 1, 0)
    total = count(model.graph, 0, 0)
    functions.clear()  # the closures form a cycle, which must not keep a large model alive
    if total > MAX_NODES:
        raise UnsupportedModelError(
            f"the model has {total:,} nodes once its local functions are written out, and the "
            f"limit is {MAX_NODES:,}. Write what repeats as a Loop or a Scan."
        )


def _find_faults(scope: storage.Scope) -> Iterator[str]:
    inputs = [getattr(item, "name", item) for item in scope.input]
    stored = [tensor.name for tensor in getattr(scope, "initializer", ())]
    made = [name for node in scope.node for name in node.output if name]
    labels = [text for node in scope.node for text in (node.name, node.op_type, node.domain)]
    labels += [attribute.name for node in scope.node for attribute in node.attribute]
    for name in (*inputs, *stored, *made, *labels):
        if not isinstance(name, str):  # protobuf gives bytes for what is not UTF-8
            yield f"the name {name!r} is not text"
    if "" in (*inputs, *stored):
        yield "an input or a stored tensor has no name"
    for names in ([*inputs, *made], [*{*stored}, *made]):  # a stored tensor may be an input too
        for name, count in Counter(names).items():
            if count > 1:
                yield f"{count} tensors are called {name!r}"
    for info in (*scope.input, *scope.output, *scope.value_info):
        if not isinstance(info, str) and info.type.tensor_type.elem_type not in _ELEMENT_TYPES:
            yield f"{info.name!r} has an unknown element type"
    for node in scope.node:
        if not node.output:
            yield f"{node.op_type} (node {node.name!r}) has no output"
        for attribute in filter(_is_out_of_range, () if node.domain else node.attribute):
            value = onnx.helper.get_attribute_value(attribute)
            yield f"{node.op_type} (node {node.name!r}) has {attribute.name}={value}"


def _is_out_of_range(attribute: onnx.AttributeProto) -> bool:
    """Catch values that ``onnx`` lets pass, and a kernel and its gradient might read apart."""
    numbers = [attribute.i] if attribute.type == attribute.INT else attribute.ints
    if attribute.name in _FLAGS:
        return not {*numbers} <= {0, 1}
    return attribute.name in _POSITIVE and min(numbers, default=1) < 1
