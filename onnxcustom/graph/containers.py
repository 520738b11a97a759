"""The types of sequences and optionals."""

from __future__ import annotations

from collections.abc import Iterable
from functools import reduce

import onnx
from onnx import helper

from onnxcustom.graph.types import Type


def is_sequence(known: Type) -> bool:
    return known.container is not None and known.to_proto().HasField("sequence_type")


def is_optional(known: Type) -> bool:
    return known.container is not None and known.to_proto().HasField("optional_type")


def element(container: Type) -> Type:
    """The type of what a sequence or an optional holds."""
    proto = container.to_proto()
    holder = proto.optional_type if is_optional(container) else proto.sequence_type
    return Type.from_proto(holder.elem_type, {})


def sequence_of(elements: Iterable[Type]) -> Type:
    """The type of a sequence that holds tensors of any of these types."""
    return _type(helper.make_sequence_type_proto(reduce(Type.either, elements).to_proto()))


def either(a: Type, b: Type) -> Type:
    """What holds for a tensor or a container that has one type or the other."""
    if a.container is None:
        return b if b.container is not None else a.either(b)
    if is_optional(a) or is_optional(b):
        held = (element(known) if is_optional(known) else known for known in (a, b))
        return _type(helper.make_optional_type_proto(either(*held).to_proto()))
    return sequence_of([element(a), element(b)]) if is_sequence(a) else a


def shapeless(known: Type) -> Type:
    """A container's type, with nothing said of the shapes in it."""
    if is_optional(known):
        return _type(helper.make_optional_type_proto(shapeless(element(known)).to_proto()))
    return (
        sequence_of([shapeless(element(known))]) if is_sequence(known) else known.with_shape(None)
    )


def unnamed(known: Type) -> Type:
    """A container's type without the names of its sizes, which the runtime would take for equal."""
    proto = held = known.to_proto()
    while (kind := held.WhichOneof("value")) in ("sequence_type", "optional_type"):
        held = getattr(held, kind).elem_type
    for dim in held.tensor_type.shape.dim:
        if dim.dim_param:
            dim.Clear()
    return _type(proto)


def _type(proto: onnx.TypeProto) -> Type:
    return Type(container=proto.SerializeToString())
