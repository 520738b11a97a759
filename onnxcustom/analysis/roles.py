"""What a stored tensor is to a node that uses it: a weight, a bias, or a setting of some kind."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from onnxcustom.analysis import constants, structure
from onnxcustom.analysis.cast_integers import is_scale_or_zero
from onnxcustom.analysis.uses import Uses
from onnxcustom.bundle.bundle import factors
from onnxcustom.frontend.copies import numbers_of
from onnxcustom.graph.builder import Node, Value
from onnxcustom.graph.traits import (
    ADDITIONS,
    ARITHMETIC,
    CARRIERS,
    FLOAT_PRODUCTS,
    INTEGER_PRODUCTS,
    LOOKUPS,
    LOOPS,
    NBITS,
    RECURRENT,
)
from onnxcustom.graph.types import product

LAYERS = FLOAT_PRODUCTS | {"Einsum"}
# operator: (positions of its weights, positions of its biases)
PARAMETERS: dict[str, tuple[Sequence[int], Sequence[int]]] = {
    **dict.fromkeys(("MatMul", "FusedMatMul"), ((0, 1), ())),
    **dict.fromkeys(("Gemm", "FusedGemm"), ((0, 1), (2,))),
    **dict.fromkeys(("Conv", "ConvTranspose", "FusedConv"), ((0, 1), (2,))),
    **dict.fromkeys(RECURRENT, ((1, 2, 7), (3, 5, 6))),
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
_QUANTIZED = ("Quantiz", "Dequantiz", "QLinear", "QGemm", "QAttention", "NBits", "Bnb4", "Integer")
_MEETING = ARITHMETIC | LOOKUPS | LOOPS | {"Concat"}
"""Operators whose stored operands may be parameters, wherever they stand."""
_QUANTIZED_BIAS = {"DynamicQuantizeLSTM": 3, "QAttention": 2}
LONE_NUMBER = "a lone number"
SCALING = "a fixed scaling"


class Role(Enum):
    WEIGHT = auto()
    BIAS = auto()
    GAIN = auto()
    """A lone factor that is known to be learned."""
    AFFINE = auto()
    """One of a lone factor and a lone shift whose numbers show that they were learned."""
    SCALAR = auto()
    """Any other lone number in arithmetic."""


@dataclass(frozen=True)
class Use:
    """A stored tensor at a node where it meets the data."""

    name: str
    stored: Value
    node: Node
    carried: Value
    """What the tensor has become by then."""

    @property
    def array(self) -> np.ndarray:
        return numbers_of(self.stored)

    @property
    def is_factor(self) -> bool:
        """Whether it is half of an adapter, which is a weight wherever it stands."""
        return self.name.endswith(factors(""))


def is_quantized(node: Node) -> bool:
    """Whether a node computes on quantized numbers, or converts to or from them."""
    return any(part in node.op_type for part in _QUANTIZED)


class Roles:
    """Tells roles by the operators round a tensor, and by the habits of the model's exporter."""

    def __init__(self, uses: Uses, stored: Mapping[str, Value], producer: str) -> None:
        self.uses = uses
        self.only_layers = producer == "skl2onnx"
        self.from_torch = producer == "pytorch"
        arrays = (value.const for value in stored.values())
        self._lone = Counter(a.item() for a in arrays if a is not None and a.size == 1)

    def of(self, use: Use) -> Role | str:
        """The role; or, for what is no parameter at that node, the reason."""
        array, node = use.array, use.node
        positions = {i for i, operand in enumerate(node.operands) if operand is use.carried}
        if array.size == 0:
            return "empty"
        if use.is_factor:
            return Role.WEIGHT
        if use.name in constants.STANDARDIZING:
            return SCALING
        if node.kind == NBITS and positions == {5}:
            return Role.BIAS
        if _QUANTIZED_BIAS.get(node.op_type) in positions:
            return "the bias of a layer that computes in integers"
        if self._is_quantization_scale(use) or is_scale_or_zero(use.stored, self.uses):
            return "a quantization scale"
        if use.stored in self.uses.trunk:
            return "behind a layer that computes in integers"
        if reason := self._table(use):
            return reason
        if array.size == 1 and product(use.carried.type.shape or ()) != 1:
            return LONE_NUMBER  # it only scales or fills a larger tensor
        if node.op_type in PARAMETERS:
            weights, biases = PARAMETERS[node.op_type]
            if positions & {*weights, *biases}:
                return Role.WEIGHT if positions & {*weights} else Role.BIAS
            if node.kind == "BatchNormalization" and positions & {3, 4}:
                return "a running statistic"
        elif node.kind in _MEETING and constants.is_literal(use.name, array):
            return LONE_NUMBER if array.size == 1 else "a constant in the module's code"
        elif node.kind in ARITHMETIC:
            return self._in_arithmetic(use)
        elif node.kind in _MEETING and array.size > 1 and positions and not self.only_layers:
            return Role.WEIGHT
        return f"a setting of {node.op_type}"

    def _in_arithmetic(self, use: Use) -> Role | str:
        array, node = use.array, use.node
        adds = node.kind in ADDITIONS
        follows_layer = any(value.made_by(*LAYERS) for value in node.inputs)
        if adds and follows_layer and (array.size > 1 or array.ndim or _is_column(node.output)):
            return Role.BIAS
        if self.only_layers or (node.kind in ("Sub", "Div") and node.input in self.uses.raw):
            return SCALING
        if array.size > 1:
            return Role.BIAS if adds else Role.WEIGHT
        readers = self.uses.readers.get(node.output, ())
        if any(reader.kind in ("Sqrt", "Log", "Pow", "Reciprocal", "Div") for reader in readers):
            return LONE_NUMBER  # an epsilon
        if self.from_torch and constants.is_attribute(use.name) and not use.name.endswith(".scale"):
            return Role.BIAS if adds else Role.GAIN
        if node.kind == "Add" and not readers:
            return Role.BIAS
        return Role.AFFINE if self._is_learned_affine(node) else Role.SCALAR

    def _is_learned_affine(self, node: Node) -> bool:
        """Whether a node is half of ``a * x + b``, with numbers that no formula seems to give."""
        pair = [node.input.node, node] if node.kind == "Add" else [node]
        pair += self.uses.readers.get(node.output, []) if node.kind == "Mul" else []
        if [half and half.kind for half in pair] != ["Mul", "Add"]:
            return False
        numbers = [x for half in pair if half for x in half.inputs if x.const is not None]
        return len(numbers) == 2 and all(
            x.const is not None
            and x.const.shape == (1,)
            and self._lone[x.const.item()] == 1
            and not structure.is_round(x.const, digits=4)
            for x in numbers
        )

    def _is_quantization_scale(self, use: Use) -> bool:
        node = use.node
        if node.kind != "Mul":
            return is_quantized(node) and use.carried is not node.input
        # Integer products are scaled by ``Cast(product) * (scale of the data * scale of weights)``.
        for value in self.uses.fed(node):
            maker = value.node
            if maker and maker.kind == "DynamicQuantizeLinear":
                return True
            cast = maker.input if maker and maker.kind == "Cast" else None
            if cast is not None and cast.made_by(*INTEGER_PRODUCTS):
                return True
        return False

    def _table(self, use: Use) -> str | None:
        """What a tensor is that stands where a parameter could, if a mask, a table or a filler."""
        array, node = use.array, use.node
        if constants.is_setting(use.name):
            return "a running statistic" if "running_" in use.name else "a setting, by its name"
        if constants.is_sinusoid(array):
            return "a table of sines and cosines"
        if array.size in array.shape and self._is_angle(node.output):
            return "the frequencies of a position embedding"
        if node.op_type.endswith("Normalization") or node.kind in RECURRENT:
            is_unnamed = self.from_torch and not constants.is_attribute(use.name)
            is_unnamed |= constants.is_literal(use.name, array)  # quantizers replace the producer
            if is_unnamed and structure.is_uniform(array) and array.flat[0] in (0, 1):
                return "a filler for an operand that the module does not have"
            return None
        readers = (node, *self.uses.readers[use.stored])
        in_arithmetic = any(reader.kind in ARITHMETIC for reader in readers)
        return "a mask" if in_arithmetic and constants.is_mask(array) else None

    def _is_angle(self, value: Value) -> bool:
        """Whether a value is only rearranged for its sine and its cosine to be taken."""
        through = CARRIERS | {"Concat"}
        return {node.kind for node in self.uses.next_readers(value, through)} == {"Sin", "Cos"}


def _is_column(value: Value) -> bool:
    shape = value.type.shape
    return shape is not None and (len(shape) == 1 or shape[1:] == (1,))
