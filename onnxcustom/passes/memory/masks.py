"""Masks for the backward pass, made during the forward pass.

The gradient of a Clip or a pool compares two tensors. The runtime would keep both until it needs
the result, which is an eighth of their size, and would then read them from far out of the cache.
"""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from onnxcustom.data.rows import BATCH
from onnxcustom.graph.builder import Node, Value, nodes_of
from onnxcustom.graph.cost import elements
from onnxcustom.graph.rewriting import rebuild
from onnxcustom.graph.tensors import cast
from onnxcustom.passes.memory.control_dependency import make_control_token, wait_for

LARGE = 1 << 19
"""Elements. For fewer, the nodes that set the order cost more than they save."""


def with_early_masks(outputs: Iterable[Value], batch: int) -> list[Value]:
    """Have the readers of a large tensor wait until it has been compared with another."""
    outputs = list(outputs)
    nodes, masks = nodes_of(outputs), dict[Value, list[Node]]()
    for node in nodes:
        if node.kind in ("Equal", "Greater") and all(_is_large(x, batch) for x in node.inputs):
            masks.setdefault(max(node.inputs, key=lambda x: x.born), []).append(node)
    new: dict[Value, Value] = {}
    for node in nodes if masks else ():
        if node.output not in new:
            new.update(zip(node.outputs, rebuild(node, new, copy=True)))
        for y in filter(masks.__contains__, node.outputs):
            made = {mask.output: rebuild(mask, new, copy=True)[0] for mask in masks[y]}
            new |= made | {y: wait_for(new[y], cast(make_control_token(*made.values()), np.int64))}
    return [new.get(y, y) for y in outputs]


def _is_large(x: Value, batch: int) -> bool:
    is_computed = x.node is not None and x.type.is_float and x.type.shape is not None
    return is_computed and elements(x, {str(BATCH): batch}) >= LARGE
