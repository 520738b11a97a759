"""The types that ``onnx`` gives to a node's outputs. Asking is slow, so answers are kept."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxcustom.graph.containers import unnamed
from onnxcustom.graph.folding import is_constant
from onnxcustom.graph.schemas import Operator
from onnxcustom.graph.types import Dim, Type, onnx_dtype
from onnxcustom.messages import brief, few


class _Outline(NamedTuple):
    """A `Type` whose symbols are numbered, so that like nodes ask the same question."""

    dtype: Any
    shape: Any
    constant: tuple[Any, ...] | None
    container: bytes | None


def standard_types(
    operator: Operator, inputs: Sequence[Type | None], attributes: Mapping[str, Any], count: int
) -> list[Type]:
    """Raises ``TypeError`` for a node that breaks its operator's definition."""
    numbers: dict[Dim, str] = {}

    def numbered(dim: Dim) -> int | str:
        return dim if isinstance(dim, int) else numbers.setdefault(dim, f"s{len(numbers)}")

    def outline(known: Type) -> _Outline:
        shape = None if known.shape is None else tuple(map(numbered, known.shape))
        constant = known.content if is_constant(known) else None
        return _Outline(known.dtype, shape, constant, known.container)

    outlines = tuple(None if known is None else outline(known) for known in inputs)
    settings = tuple((name, _hashable(operator, name, value)) for name, value in attributes.items())
    try:
        answers = _ask(operator, outlines, settings, count)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        present = [known for known in inputs if known is not None]
        raise TypeError(
            f"{operator.op_type} cannot take {few(present)}: {brief(str(error))}"
        ) from None
    symbols = {number: symbol for symbol, number in numbers.items()}
    return [
        known.with_shape([d if isinstance(d, int) else symbols.get(str(d)) for d in known.shape])
        if known.shape
        else known
        for known in answers
    ]


def _hashable(operator: Operator, name: str, value: Any) -> Hashable:
    if type(value) in (int, str):
        return value
    return operator.write_attribute(name, value).SerializeToString()


@lru_cache(maxsize=4096)
def _ask(
    operator: Operator,
    inputs: tuple[_Outline | None, ...],
    attributes: tuple[tuple[str, Hashable], ...],
    count: int,
) -> list[Type]:
    names = ["" if known is None else f"input{i}" for i, known in enumerate(inputs)]
    outputs = [f"output{i}" for i in range(count)]
    node = helper.make_node(operator.op_type, names, outputs, domain=operator.domain)
    node.attribute.extend(
        onnx.AttributeProto.FromString(value)
        if isinstance(value, bytes)
        else operator.write_attribute(name, value)
        for name, value in attributes
    )
    present = {name: known for name, known in zip(names, inputs) if known is not None}
    data = {
        name: numpy_helper.from_array(np.array(known.constant, known.dtype).reshape(known.shape))
        for name, known in present.items()
        if known.constant is not None
    }
    # onnx 1.16 looks up a type for each listed input, even the empty name of one that is left out.
    listed: Any = SimpleNamespace(input=list(present), SerializeToString=node.SerializeToString)
    assert operator.schema is not None
    found = onnx.shape_inference.infer_node_outputs(
        operator.schema,
        listed,
        {name: _proto(known) for name, known in present.items()},
        data,
        opset_imports=[helper.make_opsetid(operator.domain, operator.version)],
    )
    answers = (Type.from_proto(found.get(name, onnx.TypeProto())) for name in outputs)
    return [unnamed(known) if known.container else known for known in answers]


def _proto(known: _Outline) -> onnx.TypeProto:
    if known.container is not None:
        return onnx.TypeProto.FromString(known.container)
    return helper.make_tensor_type_proto(onnx_dtype(known.dtype), known.shape)
