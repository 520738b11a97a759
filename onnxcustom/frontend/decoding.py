"""Editing a decoder's fused attention, so that any device can generate from an empty cache."""

from __future__ import annotations

from inspect import getfullargspec
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxcustom.bundle import storage
from onnxcustom.frontend.lowerings.transformer.grouped import NORM_EPSILON, group_query_attention

_Q_GAIN, _K_GAIN = map(getfullargspec(group_query_attention).args.index, ("q_gain", "k_gain"))
_WITHDRAWN = ("sliding_window_cache", "qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon")


def simplify_attention(model: onnx.ModelProto) -> None:
    """Give each GroupQueryAttention a cache that grows, and move its norms out of it.

    A windowed cache has to be allotted in advance, and the CPU's kernel refuses the norms.
    """
    for scope in list(storage.scopes(model)):
        for position, node in reversed(list(enumerate(scope.node))):
            if node.op_type == "GroupQueryAttention":
                settings = {a.name: helper.get_attribute_value(a) for a in node.attribute}
                for index, attribute in reversed(list(enumerate(node.attribute))):
                    if attribute.name in _WITHDRAWN:
                        del node.attribute[index]
                for new in reversed(_norms_taken_from(node, settings)):
                    scope.node.insert(position, new)


def _norms_taken_from(node: onnx.NodeProto, settings: dict[str, float]) -> list[onnx.NodeProto]:
    """Make the nodes that normalize the queries and the keys, and have `node` read those."""
    if not any(gains := node.input[_Q_GAIN : _K_GAIN + 1]):
        return []
    nodes: list[onnx.NodeProto] = []

    def add(op_type: str, *inputs: str, **attributes: Any) -> str:
        output = f"{node.output[0]}/norms_{len(nodes)}"
        nodes.append(helper.make_node(op_type, inputs, [output], **attributes))
        return output

    def integers(*items: float) -> str:
        return add("Constant", value=numpy_helper.from_array(np.array(items, np.int64)))

    heads, shared = settings["num_heads"], settings["kv_num_heads"]
    if not node.input[1]:  # queries, keys and values are packed
        parts = [f"{node.output[0]}/{word}" for word in "qkv"]
        widths = add("Mul", add("Shape", gains[0]), integers(heads, shared, shared))
        nodes.append(helper.make_node("Split", [node.input[0], widths], parts, axis=2))
        node.input[:3] = parts
    for index, (word, count, gain) in enumerate(zip("qk", (heads, shared), gains)):
        epsilon = settings.get(
            f"{word}_norm_epsilon", settings.get("qk_norm_epsilon", NORM_EPSILON)
        )
        by_head = add("Reshape", node.input[index], integers(0, 0, count, -1))
        normalized = add("SimplifiedLayerNormalization", by_head, gain, epsilon=epsilon)
        node.input[index] = add("Reshape", normalized, integers(0, 0, -1))
    node.input[_Q_GAIN] = node.input[_K_GAIN] = ""
    while not node.input[-1]:
        del node.input[-1]
    return nodes
