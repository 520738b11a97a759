"""Which of a model's stored tensors are weights, and which of those the user wants trained."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from onnxcustom.analysis import constants
from onnxcustom.frontend.tracing import Graph
from onnxcustom.graph.builder import Node, Value, nodes_of, values_of
from onnxcustom.graph.types import product
from onnxcustom.messages import hint

Patterns = str | Sequence[str] | None

_RECURRENT = ("LSTM", "GRU", "RNN")
# operator: (positions of its weights, positions of its biases)
_PARAMETERS: dict[str, tuple[Sequence[int], Sequence[int]]] = {
    **dict.fromkeys(("MatMul", "FusedMatMul"), ((0, 1), ())),
    **dict.fromkeys(("Gemm", "FusedGemm"), ((0, 1), (2,))),
    **dict.fromkeys(("Conv", "ConvTranspose", "FusedConv"), ((0, 1), (2,))),
    **dict.fromkeys(_RECURRENT, ((1, 2, 7), (3, 5, 6))),
    **dict.fromkeys(("BiasGelu", "FastGelu"), ((), (1,))),
    **{
        f"{kind}Normalization": ((1,), (2,))
        for kind in ("Batch", "Group", "Instance", "Layer", "RMS", "SimplifiedLayer")
    },
    "SkipLayerNormalization": ((2,), (3, 4)),
    "SkipSimplifiedLayerNormalization": ((2,), (3,)),
    "Attention": ((0, 1, 2), ()),
    "DeformConv": ((1,), (3,)),
    "Einsum": (range(8), ()),
    "PRelu": ((1,), ()),
}
_LAYERS = ("MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum")
_LOOKUPS = ("Gather", "GatherElements", "GatherND")
_ARITHMETIC = ("Add", "Sub", "Sum", "Mul", "Div")
# What a weight may go through on its way to the operator that uses it.
_CARRIERS = frozenset({
    "Abs", "Cast", "Concat", "DequantizeLinear", "Exp", "Expand", "Flatten", "Identity", "Neg",
    "QuantizeLinear", "Reshape", "Sigmoid", "Slice", "Softmax", "Softplus", "Split", "Squeeze",
    "Tanh", "Tile", "Transpose", "Unsqueeze", *_LOOKUPS, *_ARITHMETIC,
})  # fmt: skip
_READS_ONLY_THE_SHAPE = ("Shape", "Size")


@dataclass(frozen=True)
class Weight:
    """A float tensor that the model stores and that an output depends on."""

    name: str
    value: Value
    is_parameter: bool
    """Whether it is trained by default, unlike an epsilon, a mask or a scaler's constants."""
    is_bias: bool
    """Whether it is only ever added, which exempts it from penalties."""
    readers: tuple[str, ...]
    """The names of the nodes that use it."""

    def matches(self, pattern: str) -> bool:
        names = (self.name, *self.readers)
        return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def find_weights(graph: Graph, outputs: Iterable[Value], producer: str = "") -> dict[str, Weight]:
    """The stored float tensors that `outputs` depend on through float values."""
    uses = _Uses(graph, list(outputs), producer)
    stored = {name: v for name, v in graph.stored.items() if v.type.is_float and v in uses.reached}
    ends = {name: list(uses.ends(value)) for name, value in stored.items()}
    roles = {name: {uses.role(name, stored[name], *end) for end in ends[name]} for name in stored}
    # Lone numbers are settings, except in a model that has nothing else, such as ``a * x + b``.
    has_layers = any("weight" in found for found in roles.values())
    counted = {"weight", "bias", "gain"} if has_layers else {"bias", "gain", "scalar"}
    return {
        name: Weight(
            name,
            value,
            is_parameter=bool(roles[name] & counted),
            is_bias=roles[name] - {None} == {"bias"},
            readers=tuple(dict.fromkeys(node.name for node, _ in ends[name] if node.name)),
        )
        for name, value in stored.items()
    }


def select(weights: Mapping[str, Weight], trainable: Patterns, frozen: Patterns) -> list[str]:
    """The names of the weights to train.

    A pattern matches parameters, by their name or by that of a node that uses them. Any other
    float tensor is trained only when `trainable` gives its exact name.
    """

    def matching(patterns: str | Sequence[str], setting: str) -> set[str]:
        names: set[str] = set()
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            matches = {w.name for w in weights.values() if w.is_parameter and w.matches(pattern)}
            if pattern in weights:
                matches = {pattern}
            if not matches:
                known = [
                    n for w in weights.values() if w.is_parameter for n in (w.name, *w.readers)
                ]
                raise ValueError(
                    f"{setting}: no weight matches {pattern!r}. {hint(pattern, known)}"
                )
            names |= matches
        return names

    chosen = {name for name, weight in weights.items() if weight.is_parameter}
    if trainable is not None:
        chosen = matching(trainable, "trainable")
    if frozen is not None:
        chosen -= matching(frozen, "frozen")
    return [name for name in weights if name in chosen]


def _with_bodies(nodes: Iterable[Node]) -> Iterator[Node]:
    for node in nodes:
        for body in node.bodies:
            yield from _with_bodies(body.nodes)
        yield node


class _Uses:
    """How the float values behind some outputs are used."""

    def __init__(self, graph: Graph, outputs: list[Value], producer: str) -> None:
        self.only_layers = producer == "skl2onnx"
        self.from_torch = producer == "pytorch"
        nodes = list(_with_bodies(nodes_of(outputs)))
        self.data = set(graph.inputs.values())
        """The values that depend on the elements of an input."""
        self.raw = set(self.data)
        """The inputs, and what they become by shifting, scaling and rearranging."""
        bodies = [body for node in nodes for body in node.bodies]
        self.data.update(parameter for body in bodies for parameter in body.parameters)
        for node in nodes:
            fed = [value for value in node.inputs if value in self.data]
            if fed and node.op_type not in _READS_ONLY_THE_SHAPE:
                self.data.update(node.outputs)
            floats = [value for value in fed if value.type.is_float or node.op_type == "Cast"]
            if floats and node.op_type in _CARRIERS and self.raw.issuperset(floats):
                self.raw.update(node.outputs)
        rounded = [node.input for node in nodes if node.op_type.startswith("DynamicQuantize")]
        self.trunk = set(values_of(rounded))
        """What lies behind a layer that computes in integers, and so gets no useful gradient."""
        self.reached = set(outputs)
        self.readers: dict[Value, list[Node]] = {}
        for node in reversed(nodes):
            if self.reached.isdisjoint(node.outputs):
                continue
            for body in node.bodies:
                self.reached.update(body.results)
            for value in dict.fromkeys(node.inputs):
                quantized = value.made_by("QuantizeLinear") and node.op_type == "DequantizeLinear"
                if value.type.is_float or value.type.container or quantized:
                    self.reached.add(value)
                    self.readers.setdefault(value, []).append(node)

    def ends(self, value: Value) -> Iterator[tuple[Node, Value]]:
        """Each node where a stored value meets the data, and what the value has become by then."""
        pending, seen = [value], {value}
        while pending:
            carried = pending.pop()
            for node in self.readers.get(carried, ()):
                is_setting = "Linear" in node.op_type and carried is not node.input
                if node.op_type not in _CARRIERS or node.output in self.data or is_setting:
                    yield node, carried
                else:
                    pending += [output for output in node.outputs if output not in seen]
                    seen.update(node.outputs)

    def role(self, name: str, stored: Value, node: Node, carried: Value) -> str | None:
        """What a stored value is to a node that `ends` found.

        That is "weight", "bias", "gain" for a lone factor that is known to be learnt, "scalar" for
        any other lone number in arithmetic, or else None.
        """
        array = stored.const
        assert array is not None
        positions = {i for i, operand in enumerate(node.operands) if operand is carried}
        if array.size == 0 or stored in self.trunk or self.is_computed(name, stored, node):
            return None
        if array.size == 1 and product(carried.type.shape or ()) != 1:
            return None  # it only scales or fills a larger tensor
        if node.op_type in _PARAMETERS:
            weights, biases = _PARAMETERS[node.op_type]
            return "weight" if positions & {*weights} else "bias" if positions & {*biases} else None
        if constants.is_literal(name, array):
            return None
        if node.op_type in (*_LOOKUPS, "Concat", "Scan", "Loop"):
            return "weight" if positions and array.size > 1 and not self.only_layers else None
        return self.arithmetic_role(name, array, node) if node.op_type in _ARITHMETIC else None

    def arithmetic_role(self, name: str, array: np.ndarray, node: Node) -> str | None:
        adds = node.op_type in ("Add", "Sub", "Sum")
        follows_layer = any(value.made_by(*_LAYERS) for value in node.inputs)
        if adds and follows_layer and (array.size > 1 or array.ndim or _is_column(node.output)):
            return "bias"
        scales_input = node.op_type in ("Sub", "Div") and node.input in self.raw
        if self.only_layers or scales_input or self.is_epsilon(array, node):
            return None
        if array.size > 1:
            return "bias" if adds else "weight"
        if self.from_torch and constants.is_attribute(name) and not name.endswith(".scale"):
            return "bias" if adds else "gain"
        return "bias" if node.op_type == "Add" and node.output not in self.readers else "scalar"

    def is_computed(self, name: str, stored: Value, node: Node) -> bool:
        """Whether a tensor that stands where a parameter could is a mask, a table or a filler."""
        array = stored.const
        assert array is not None
        if constants.is_setting(name) or constants.is_sinusoid(array):
            return True
        if array.size in array.shape and self.is_angle(node.output):
            return True  # the frequencies of a position or time embedding
        if node.op_type.endswith("Normalization") or node.op_type in _RECURRENT:
            # Ones or zeros, written for an operand that the module does not have.
            is_unnamed = self.from_torch and not constants.is_attribute(name)
            return is_unnamed and array.min() == array.max() and array.flat[0] in (0, 1)
        in_arithmetic = any(n.op_type in _ARITHMETIC for n in (node, *self.readers[stored]))
        return in_arithmetic and constants.is_mask(array)

    def is_angle(self, value: Value) -> bool:
        """Whether a value is only rearranged for its sine and its cosine to be taken."""
        pending, found = [value], set()
        while pending:
            for node in self.readers.get(pending.pop(), ()):
                if node.op_type in ("Cast", "Concat", "Reshape", "Transpose", "Unsqueeze"):
                    pending.append(node.output)
                elif node.op_type not in _READS_ONLY_THE_SHAPE:
                    found.add(node.op_type)
        return found == {"Sin", "Cos"}

    def is_epsilon(self, array: np.ndarray, node: Node) -> bool:
        readers = self.readers.get(node.output, ())
        guarded = ("Sqrt", "Log", "Pow", "Reciprocal", "Div")
        return array.size == 1 and any(reader.op_type in guarded for reader in readers)


def _is_column(value: Value) -> bool:
    shape = value.type.shape
    return shape is not None and (len(shape) == 1 or shape[1:] == (1,))
