"""A hash of all that a function computes, by which an equal one is recognised."""

from __future__ import annotations

import hashlib
from typing import Any

import numpy as np

from onnxcustom.cache import digest, weight_digest
from onnxcustom.graph.builder import Value, nodes_of
from onnxcustom.graph.function import Function


def digest_of(function: Function) -> bytes:
    """Hash the inputs, the constants and the nodes of a function that has no subgraphs."""
    numbers = {value: i for i, value in enumerate(function.inputs.values())}
    parts: list[Any] = [(name, value.type) for name, value in function.inputs.items()]

    def number(value: Value | None) -> int | None:
        if value is not None and value not in numbers:
            assert value.const is not None
            parts.append(weight_digest(value.const))
            numbers[value] = len(numbers)
        return None if value is None else numbers[value]

    for node in nodes_of(function.outputs.values()):
        assert not node.bodies
        attributes = [(name, _plain(value)) for name, value in node.attributes.items()]
        operands = [number(value) for value in node.operands]
        parts.append((node.kind, node.operator.version, operands, attributes, len(node.outputs)))
        for value in node.outputs:
            numbers[value] = len(numbers)
    parts.append([(name, number(value)) for name, value in function.outputs.items()])
    return hashlib.sha256(repr(parts).encode()).digest()


def _plain(attribute: Any) -> Any:
    """Return data whose ``repr`` leaves nothing out."""
    if isinstance(attribute, list | tuple):
        return [_plain(item) for item in attribute]
    return digest(attribute) if isinstance(attribute, np.ndarray) else attribute
