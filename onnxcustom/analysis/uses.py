"""How the values behind a model's outputs are used: who reads them, and which hold data."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator

from onnxcustom.analysis.structure import is_uniform
from onnxcustom.graph.builder import Node, Value, nodes_of, values_of, with_bodies
from onnxcustom.graph.traits import (
    ACTIVATIONS,
    ARITHMETIC,
    CARRIERS,
    CONVERSIONS,
    LOOPS,
    MOVES,
    QUANTIZERS,
    SHAPE_READERS,
    SUMS,
)

# What a weight may go through on its way to the operator that uses it.
_TOWARDS_A_USE = (MOVES - {"Compress"}) | CONVERSIONS | ARITHMETIC | {
    "Abs", "Concat", "Exp", "Neg", "ReduceMax", "Sigmoid", "Softmax", "Softplus", "Tanh",
}  # fmt: skip
# These too, by the positions at which they take it; their other operands are settings. Roots,
# powers and waves are left out: what is stored before those is a variance or a frequency.
_TRANSFORMS: dict[str, Container[int]] = {
    **dict.fromkeys((
        *ACTIVATIONS, *SUMS, "AveragePool", "CenterCropPad", "Col2Im", "Compress", "CumSum",
        "DepthToSpace", "Dropout", "GlobalAveragePool", "GlobalMaxPool", "GridSample",
        "InstanceNormalization", "LayerNormalization", "LogSoftmax", "LpNormalization", "LpPool",
        "MaxPool", "Pad", "RMSNormalization", "Relu", "Resize", "ReverseSequence", "Softsign",
        "SpaceToDepth", "Trilu",
    ), (0,)),
    **dict.fromkeys(("ScatterElements", "ScatterND"), (0, 2)),
    **dict.fromkeys(("Max", "Mean", "Min", "Where"), range(8)),
}  # fmt: skip


def _transforms(node: Node, value: Value) -> bool:
    is_marker = node.kind == "Max" and len(node.operands) == 1  # of a rotary layer's tables
    positions = () if is_marker else _TRANSFORMS.get(node.kind, ())
    return any(x is value and i in positions for i, x in enumerate(node.operands))


def _is_filler(value: Value) -> bool:
    """Tell whether a stored tensor repeats one number but 0, as what masks are cut from does."""
    array = value.const
    return array is not None and bool(array.size and array.flat[0] and is_uniform(array))


def _may_be_codes(value: Value) -> bool:
    dtype = value.type.dtype
    return (
        dtype is not None and dtype.itemsize < 8 and dtype.kind != "b" and not value.type.is_float
    )


class Uses:
    """The readers of each value that a gradient from `outputs` could reach."""

    def __init__(self, inputs: Iterable[Value], outputs: Iterable[Value]) -> None:
        outputs = list(outputs)
        self.nodes = list(with_bodies(nodes_of(outputs)))
        self.data = set(inputs)
        """The values that depend on the elements of an input."""
        self.raw = set(self.data)
        """The inputs and pixels, and what they become by shifting, scaling and rearranging."""
        self.parameters = {p for n in self.nodes for body in n.bodies for p in body.parameters}
        """The inputs of the bodies of loops."""
        self.data |= self.parameters
        for node in self.nodes:
            fed = self.fed(node)
            if fed and node.kind not in SHAPE_READERS:
                self.data.update(node.outputs)
            floats = [value for value in fed if value.type.is_float or node.kind == "Cast"]
            are_pixels = node.kind == "Cast" and node.input.type.dtype == "uint8"
            if (
                floats
                and node.kind in _TOWARDS_A_USE
                and (are_pixels or self.raw.issuperset(floats))
            ):
                self.raw.update(node.outputs)
        rounded = [node.input for node in self.nodes if node.op_type == "DynamicQuantizeLSTM"]
        self.trunk = set(values_of(rounded))
        """What lies behind a quantized layer that has no gradient."""
        self.codes: set[Value] = set()
        """The integers that floats were rounded to, which pass a gradient straight through."""
        for node in self.nodes:
            if node.kind in QUANTIZERS or not self.codes.isdisjoint(node.inputs):
                self.codes.update(y for y in node.outputs[:1] if _may_be_codes(y))
        self.reached = set(outputs)
        self.readers: dict[Value, list[Node]] = {}
        for node in reversed(self.nodes):
            if self.reached.isdisjoint(node.outputs):
                continue
            for body in node.bodies:
                self.reached.update(body.results)
            for value in dict.fromkeys(node.inputs):
                if value.type.is_float or value.type.container or value in self.codes:
                    self.reached.add(value)
                    self.readers.setdefault(value, []).append(node)

    def fed(self, node: Node) -> list[Value]:
        """A node's inputs that hold data."""
        return [value for value in node.inputs if value in self.data]

    def ends(self, value: Value) -> Iterator[tuple[Node, Value]]:
        """Each node where a stored value meets the data, and what the value has become by then."""
        pending, seen = [value], {value}
        while pending:
            carried = pending.pop()
            for node in self.readers.get(carried, ()):
                is_setting = "Linear" in node.op_type and carried is not node.input
                carries = node.kind in _TOWARDS_A_USE or node.output in self.codes
                carries = carries or (_transforms(node, carried) and not _is_filler(value))
                if not carries or node.output in self.data or is_setting:
                    yield node, carried
                else:
                    pending += [output for output in node.outputs if output not in seen]
                    seen.update(node.outputs)

    def maker(self, value: Value, through: Container[str] = CARRIERS) -> Node | None:
        """The node that made some data, looking through those that only rearrange it."""
        while (node := value.node) is not None and node.kind in through:
            floats = [x for x in self.fed(node) if x.type.is_float]
            if len(floats) != 1:
                break
            value = floats[0]
        return node

    def next_readers(self, value: Value, through: Container[str]) -> set[Node]:
        """The nodes that read a value's elements, looking through some operators."""
        pending, seen, found = [value], {value}, set()
        while pending:
            for node in self.readers.get(pending.pop(), ()):
                if node.kind in through:
                    pending += [output for output in node.outputs if output not in seen]
                    seen.update(node.outputs)
                elif node.kind not in SHAPE_READERS:
                    found.add(node)
        return found

    def after(self, nodes: Container[Node]) -> set[Value]:
        """The values that are computed from the elements of these nodes' outputs, or may be."""
        found = set(self.parameters)
        for node in self.nodes:
            read = [*node.inputs, *(y for body in node.bodies for y in body.results)]
            if node in nodes or (node.kind not in SHAPE_READERS and not found.isdisjoint(read)):
                found.update(node.outputs)
        return found

    def before(self, nodes: Container[Node]) -> set[Value]:
        """The values from whose elements these nodes' inputs are computed, or may be."""
        found: set[Value] = set()
        for node in reversed(self.nodes):
            is_read = node.kind not in SHAPE_READERS and not found.isdisjoint(node.outputs)
            if is_read or node in nodes:
                found.update(node.inputs)
            if is_read or node.kind in LOOPS:
                found.update(y for body in node.bodies for y in body.results)
        return found
