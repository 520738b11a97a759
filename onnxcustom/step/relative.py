"""``relative_steps``: each filter is trained as a fixed scale times a filter of a common size.

A normalisation that is folded into a layer multiplies each output channel's filter by a factor of
its own. Steps of one size are then far too large for the small filters. The scales undo that.
"""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from onnxcustom.analysis.uses import Uses
from onnxcustom.bundle.bundle import factors
from onnxcustom.frontend.copies import numbers_of
from onnxcustom.frontend.lowerings.quantized import with_floats
from onnxcustom.graph.builder import Node, Value
from onnxcustom.graph.traits import CONVERSIONS, FLOAT_PRODUCTS, MATRIX_PRODUCTS
from onnxcustom.step.gradient import Gradient
from onnxcustom.step.state import State

_FLOOR = 1e-3
"""The least size of a filter, as a share of its layer's. A dead one must not divide by zero."""


def channel_scales(gradient: Gradient) -> State:
    """Compute the scale of each weight that has one, in a shape that broadcasts to it.

    They come from the weights in the file, so a run has the same ones whenever it is taken up.
    """
    if (common := gradient.settings.relative_steps) is None:
        return {}
    network, outputs = gradient.objective.network, gradient.objective.model_outputs
    uses = Uses(network.graph.inputs.values(), with_floats(outputs, packed=False))
    hidden = uses.before({node for node in uses.nodes if node.kind in FLOAT_PRODUCTS})
    scales = {}
    for key, weight in gradient.weights.items():
        stored = network.graph.stored[key.weight]
        found = {channel_axes(stored, *end, hidden) for end in uses.ends(stored)}
        if len(found) != 1 or (axes := found.pop()) is None or key.weight.endswith(factors("")):
            continue
        first = numbers_of(stored, gradient.initial.get(key.weight))
        others = tuple(axis for axis in range(weight.ndim) if axis not in axes)
        squares = np.square(first, dtype=float).mean(others, keepdims=True)
        if whole := np.sqrt(squares.mean()):  # a layer of zeros has no size to go by
            sizes = np.maximum(np.sqrt(squares), _FLOOR * whole)
            scales[key] = (sizes / common).astype(weight.dtype)
    return scales


def channel_axes(
    stored: Value, node: Node, kernel: Value, hidden: Collection[Value]
) -> tuple[int, ...] | None:
    """Find the axes that tell a stored tensor's filters apart, if it may have been folded."""
    if node.kind not in FLOAT_PRODUCTS or kernel is not node.inputs[1] or kernel.rank < 2:
        return None
    if node.kind in MATRIX_PRODUCTS:
        # No normalisation follows the last layer, and none is folded into a product with tokens.
        if node.output not in hidden or len(node.output.type.shape or ()) != 2:
            return None
        axes = [0 if node["transB"] else 1]
    elif node.op_type == "ConvTranspose":
        axes = [1] if node["group"] in (None, 1) else [0, 1]
    else:
        axes = [0]
    while kernel is not stored:
        if (maker := kernel.made_by("Transpose", "Clip", *CONVERSIONS)) is None:
            return None
        if maker.op_type == "Transpose":
            axes = [(maker["perm"] or range(kernel.rank)[::-1])[axis] for axis in axes]
        kernel = maker.input
    return tuple(axes)
