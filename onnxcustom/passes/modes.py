"""Dropout, BatchNormalization and augmentation, which differ between training and inference."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import onnx

from onnxcustom.bundle import storage
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.pictures import AUGMENT, DRAW_MOVES
from onnxcustom.graph import Function, Next, op, placeholder
from onnxcustom.graph.builder import Body, Node, Value, apply, constant, nodes_of, values_of
from onnxcustom.graph.rewriting import node_pass, rewrite, substitute
from onnxcustom.graph.tensors import cast, expand_like, mask, mean, reshape, reshape_like
from onnxcustom.graph.traits import LOOPS
from onnxcustom.passes.augmentation import augmented, draw_moves

DROPOUT_KEY = "<dropout key>"
"""The input, an int64 scalar, that the masks of a function in training mode follow from."""
_PRIME = 2**31 - 1


@node_pass()
def for_inference(node: Node) -> Sequence[Value] | None:
    """Drop dropout and augmentation, and normalise by running statistics."""
    if node.kind == "Dropout":
        return node.input, expand_like(constant(True), node.input)
    if node.operator == AUGMENT:
        return [node.input]
    if node.operator == DRAW_MOVES:
        return [draw_moves(node.input)]
    if _uses_batch_statistics(node):
        y = op.BatchNormalization(*node.inputs, epsilon=node["epsilon"])
        return y, *node.inputs[3:]
    return None


@node_pass()
def obey_flags(node: Node) -> Sequence[Value] | None:
    """Make each Dropout active only when its own ``training_mode`` input says so."""
    if node.kind != "Dropout":
        return None
    ratio, training = node.optional(1), node.optional(2)
    if training is None or (training.const is not None and not training.const.item()):
        return node.input, expand_like(constant(True), node.input)
    if training.const is not None:
        return None
    ratio = constant(0.5) if ratio is None else ratio
    return op.Dropout.many(2, node.input, ratio * mask(training, ratio), training)


def for_training(function: Function) -> Function:
    """The function in training mode. Each input that is a running statistic gets a `Next` output.

    With dropout or augmentation it takes `DROPOUT_KEY` too. The runtime's own Dropout would not do:
    its optimizer removes the node, and its random state lives in the session, where no pickle could
    hold it. Its BatchNormalization would write the new statistics over its inputs.
    """
    key = placeholder(np.int64)
    streams = itertools.count(1)
    statistics: dict[Value, Value] = {}

    def draw(like: Value) -> Value:
        return cast(_uniform(like, key, next(streams)), np.float32) / _PRIME

    def switch(node: Node) -> Sequence[Value] | None:
        if node.kind == "Dropout":
            return _dropout(node, key, next(streams))
        if node.operator == AUGMENT:
            return [augmented(node.input, node.inputs[1], node["kinds"], draw)]
        if node.operator == DRAW_MOVES:
            return [draw_moves(node.input, node["kinds"], draw)]
        if node.kind in LOOPS and key in node.captures:
            return _with_a_key_for_each_run(node, key)
        if not _uses_batch_statistics(node):
            return None
        x, scale, bias, *running = node.inputs
        axes, momentum = [0, *range(2, x.rank)], node["momentum"]
        centre = mean(x, axes, keepdims=True)
        deviation = x - centre
        batch = reshape(centre, -1), mean(deviation * deviation, axes)
        for old, new in zip(running, batch):
            statistics[old] = statistics.get(old, old) * momentum + new * (1 - momentum)
        y = op.BatchNormalization(x, scale, bias, *batch, epsilon=node["epsilon"])
        return y, *(statistics[old] for old in running)

    outputs = dict(zip(function.outputs, rewrite(function.outputs.values(), switch)))
    outputs |= {Next(k): statistics[v] for k, v in function.inputs.items() if v in statistics}
    is_random = key in values_of(outputs.values())
    return Function(function.inputs | ({DROPOUT_KEY: key} if is_random else {}), outputs)


def _with_a_key_for_each_run(node: Node, key: Value) -> Sequence[Value]:
    """A Loop or a Scan whose body draws other masks each time that it runs."""
    body: Body = node["body"]
    counter = [constant(0)] * (node.kind == "Scan")  # a Loop's first parameter is one already
    extra = len(counter)

    def step(*arguments: Value) -> list[Value]:
        i = arguments[0]
        known = {value: value for value in body.captures}
        known |= dict(zip(body.parameters, arguments[extra:]))
        known[key] = op.Mod(key, _PRIME) * 1_000_003 + i
        return [*[i + 1] * extra, *substitute(body.results, known, copy=True)]

    counted = Body.trace(step, [value.type for value in (*counter, *body.parameters)])
    types = [value.type.without_content() for value in (*counter, *node.outputs)]
    attributes = {**node.attributes, "body": counted}
    return apply(node.operator, [*counter, *node.operands], attributes, types, node.name)[extra:]


def _dropout(node: Node, key: Value, stream: int) -> tuple[Value, Value]:
    x, ratio = node.input, node.optional(1)
    ratio = constant(0.5) if ratio is None else ratio
    if ratio.const is not None and ratio.const.item() == 0:
        return x, expand_like(constant(True), x)
    kept = _uniform(x, key, stream) >= cast(cast(ratio, float) * _PRIME, np.int32)
    return x * (mask(kept, x) * (1 / (1 - cast(ratio, x.dtype)))), kept


def _uniform(like: Value, key: Value, stream: int) -> Value:
    """Pseudo-random int32 values from 0 to 2**31, one for each element of `like`."""
    seed = op.Mod(key, _PRIME)
    words = []
    for salt in (48271, 69621):
        for _ in range(2):
            seed = op.Mod(seed * seed + op.Mod(seed * salt + stream, _PRIME), _PRIME)
        words.append(cast(seed, np.int32))
    # Products wrap round and mix bits upwards; each quotient brings the high bits down again.
    h = reshape_like(op.Range(0, cast(op.Size(like), np.int32), 1), like) * 0x2C1B3C6D + words[0]
    h = op.BitwiseXor(h, h / 2**15) * 0x297A2D39 + words[1]
    h = op.BitwiseXor(h, h / 2**13) * 0x21F0AAAD
    return op.BitwiseAnd(h, _PRIME)


def running_statistics(outputs: Iterable[Value]) -> list[Value]:
    """The running means and variances that training these outputs updates."""
    nodes = nodes_of(outputs)
    for node in nodes:
        for body in node.bodies:
            if any(map(_uses_batch_statistics, body.nodes)):
                raise UnsupportedModelError(
                    f"{node} holds a BatchNormalization in training mode, whose statistics cannot "
                    "be updated there. Set its training_mode attribute to 0, which keeps them."
                )
    return [value for node in nodes if _uses_batch_statistics(node) for value in node.inputs[3:]]


def _uses_batch_statistics(node: Node) -> bool:
    return node.kind == "BatchNormalization" and bool(node["training_mode"])


def switch_to_inference(model: onnx.ModelProto) -> None:
    """Take a model's nodes out of training mode, in place."""
    dropped = set()
    for scope in storage.scopes(model):
        for node in scope.node:
            if node.op_type == "Dropout":
                del node.input[2:]
            elif node.op_type == "BatchNormalization":
                dropped.update(node.output[1:])
                del node.output[1:]
                for attribute in node.attribute:
                    if attribute.name == "training_mode":
                        attribute.ClearField("ref_attr_name")
                        attribute.i = 0
    for declared in (model.graph.output, model.graph.value_info):
        for position in reversed(range(len(declared))):
            if declared[position].name in dropped:
                del declared[position]
