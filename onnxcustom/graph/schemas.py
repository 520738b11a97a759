"""Operators as the installed ``onnx`` defines them, and their attributes as Python values."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx
from onnx import defs, helper, numpy_helper

OPSET = 21
"""The opset that graphs are built in: the newest that onnxruntime 1.19 loads.

Older models are upgraded to it. Later opsets only add to it, so a node that needs one keeps it.
"""
ML, MICROSOFT, OWN = "ai.onnx.ml", "com.microsoft", "onnxcustom"
BLOCKED = "com.microsoft.nchwc"
"""The domain of the runtime's kernels for images whose channels lie in blocks."""


def kind_of(op_type: str, domain: str) -> str:
    """Name an operator as ONNX's text format does: after its domain, unless it is standard."""
    return f"{domain}.{op_type}" if domain else op_type


@dataclass(frozen=True)
class Operator:
    """One version of one operator."""

    op_type: str
    domain: str = ""
    version: int = OPSET

    @property
    def schema(self) -> defs.OpSchema | None:
        """The definition, or None for an operator from outside the standard."""
        return _schema(self.op_type, self.version, self.domain)

    def default(self, attribute: str) -> Any:
        """The value that an attribute has when a node leaves it out."""
        declared = self.schema and self.schema.attributes.get(attribute)
        if not declared or not declared.default_value.type:
            return None
        return read_attribute(declared.default_value)

    def write_attribute(self, name: str, value: Any) -> onnx.AttributeProto:
        if isinstance(value, np.ndarray):
            value = numpy_helper.from_array(value)
        if self.schema is None:
            return helper.make_attribute(name, value)
        if name not in self.schema.attributes:
            raise TypeError(f"{self.op_type} has no attribute {name!r}")
        declared: Any = self.schema.attributes[name].type
        kind = declared.value
        if kind == onnx.AttributeProto.FLOAT:
            value = float(value)
        return helper.make_attribute(name, value, attr_type=kind)


@cache
def _schema(op_type: str, version: int, domain: str) -> defs.OpSchema | None:
    try:
        return defs.get_schema(op_type, version, domain)
    except defs.SchemaError:
        return None


@cache
def earliest(op_type: str) -> Operator:
    """An operator at the working opset, or at the first later one that has it."""
    for version in range(OPSET, defs.onnx_opset_version() + 1):
        if _schema(op_type, version, ""):
            return Operator(op_type, "", version)
    raise AttributeError(f"ONNX has no operator {op_type!r}")


def read_attribute(attribute: onnx.AttributeProto) -> Any:
    """An attribute as a number, a string, an array, a graph, or a tuple of those."""

    def plain(value: Any) -> Any:
        if isinstance(value, bytes):
            return value.decode()
        return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value

    value = helper.get_attribute_value(attribute)
    return tuple(map(plain, value)) if isinstance(value, list) else plain(value)
