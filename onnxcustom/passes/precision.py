"""Moving between float16 and float32."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from onnxcustom.graph import op
from onnxcustom.graph.builder import Node, Value, apply, nodes_of
from onnxcustom.graph.rewriting import node_pass, rewrite
from onnxcustom.graph.tensors import cast
from onnxcustom.graph.traits import FLOAT_PRODUCTS
from onnxcustom.graph.types import widened


def widen(node: Node) -> Sequence[Value] | None:
    """Make a node that brings half floats into a graph bring float32 instead."""
    dtype = node.output.type.dtype
    if dtype is None or widened(dtype) == dtype:
        return None
    return [cast(node.input if node.kind == "Cast" else node.output, np.float32)]


def with_half_products(outputs: Iterable[Value]) -> list[Value]:
    """The outputs with float16 matrix products and convolutions; so, too, their gradients'."""

    outputs = list(outputs)
    if any(n.kind in FLOAT_PRODUCTS and n.output.type.dtype == float for n in nodes_of(outputs)):
        raise ValueError(
            "precision='mixed' needs a float32 or float16 model, and this one is float64. "
            "MLP is float32 when X is."
        )

    def halve(node: Node) -> Value | None:
        if node.kind not in FLOAT_PRODUCTS or node.output.type.dtype != np.float32:
            return None
        a, b, *bias = node.inputs
        halves = [cast(a, np.float16), cast(b, np.float16)]
        y = cast(apply(node.operator, halves, node.attributes, name=node.name)[0], np.float32)
        if not bias:
            return y
        # The bias stays outside, so that the sum that is its gradient is taken in float32.
        if node.kind == "Gemm":
            return y + bias[0] * node["beta"]
        return y + op.Unsqueeze(bias[0], list(range(1, y.rank - 1)))

    return rewrite(outputs, halve)


@node_pass()
def with_explicit_rounding(node: Node) -> Sequence[Value] | None:
    """Run each float16 node as a float32 one whose result is rounded, for a CPU.

    The runtime has few float16 kernels there. It would widen the nodes itself, but then drop the
    casts between them, and with those all rounding and overflow.
    """
    if node.kind in ("Cast", "Identity") or node.bodies or not any(map(_is_half, node.inputs)):
        return None
    types = [replace(y.type, dtype=np.dtype("f")) if _is_half(y) else y.type for y in node.outputs]
    results = node.with_operands(lambda x: cast(x, np.float32) if _is_half(x) else x, types)
    return [cast(result, y.dtype) for result, y in zip(results, node.outputs)]


def _is_half(value: Value) -> bool:
    return value.type.dtype == np.float16
