"""Finding an output layer over a large vocabulary, with the loss of each token behind it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from onnxcustom.graph import Node, Value
from onnxcustom.graph.builder import apply
from onnxcustom.graph.traits import AXES_AS_OPERAND, PACKED_PRODUCTS, PRIMITIVES, SOFTMAXES
from onnxcustom.graph.types import Shape

WIDE = 4096
"""Classes. With fewer, the logits are no larger than the model's other activations."""
_PRODUCTS = PACKED_PRODUCTS | {"MatMul"}


@dataclass(frozen=True)
class OutputLayer:
    """The nodes from a hidden state to ``total(losses * weights)``. They treat each token alone."""

    nodes: list[Node]
    losses: Value
    weights: Value
    """One for each token. Its axes are the leading ones of all the nodes' outputs."""

    @classmethod
    def behind(cls, summed: Node) -> OutputLayer | None:
        """The layer whose weighted losses a node adds up, if it does."""
        is_total = summed.kind == "ReduceSum" and summed.output.type.shape == ()
        if not (is_total and (product := summed.input.made_by("Mul"))):
            return None
        tokens = product.output.type.shape
        if tokens is None or len(tokens) < 2 or any(x.type.shape != tokens for x in product.inputs):
            return None
        for losses, weights in (product.inputs, product.inputs[::-1]):
            if nodes := _from_wide_products(losses, tokens):
                return cls(nodes, losses, weights)
        return None

    @property
    def made(self) -> set[Value]:
        return {node.output for node in self.nodes}

    @property
    def width(self) -> int:
        return max(_width(node.output, self.weights.shape) for node in self.nodes)

    def read(self, *, by_token: bool) -> list[Value]:
        """What the nodes take from outside: of each token, or else alike for all."""
        made, found = self.made, list[Value]()
        for node in self.nodes:
            own = _of_each_token(node, self.weights.shape) or ()
            pairs = enumerate(node.operands)
            found += [x for i, x in pairs if x is not None and (i in own) == by_token]
        return [x for x in dict.fromkeys(found) if x not in made]

    def on(
        self, tokens: Shape, own: Callable[[Value], Value], shared: Callable[[Value], Value]
    ) -> Value:
        """The losses of other tokens, which fill these axes. The functions give what is `read`."""
        new: dict[Value, Value] = {}
        for node in self.nodes:
            positions = _of_each_token(node, self.weights.shape) or ()
            operands = [
                x if x is None else new[x] if x in new else own(x) if i in positions else shared(x)
                for i, x in enumerate(node.operands)
            ]
            y = node.output
            if node.kind == "Reshape":
                new[y] = operands[0]  # type: ignore[assignment]
                continue
            known = y.type.with_shape([*tokens, *y.shape[len(tokens) :]])
            (new[y],) = apply(node.operator, operands, node.attributes, [known], node.name)
        return new[self.losses]


def _from_wide_products(losses: Value, tokens: Shape) -> list[Node]:
    """The nodes from the last products to the losses, if those products are wide."""
    seen, pending = set(), [losses]
    while pending:
        node = pending.pop().node
        if node is None or node in seen or (own := _of_each_token(node, tokens)) is None:
            continue
        seen.add(node)
        if node.kind not in _PRODUCTS:
            pending += [node.inputs[i] for i in own]
    inside: dict[Value, Node] = {}
    for node in sorted(seen, key=lambda node: node.born):
        read = {i for i, x in enumerate(node.inputs) if x in inside}
        if not read <= set(_of_each_token(node, tokens) or ()):
            return []
        if read or _width(node.output, tokens) >= WIDE:
            inside[node.output] = node
    nodes = list(inside.values())
    return nodes if any(node.kind in _PRODUCTS for node in nodes) else []


def _width(x: Value, tokens: Shape) -> int:
    last = x.shape[len(tokens) :][-1:]
    return last[0] if last and isinstance(last[0], int) else 1


def _of_each_token(node: Node, tokens: Shape) -> Sequence[int] | None:
    """Which operands hold the tokens; None unless the node keeps those apart."""
    if len(node.outputs) > 1 or any(x.type.shape is None for x in (*node.inputs, node.output)):
        return None
    y, count = node.output, len(tokens)

    def has_tokens(x: Value) -> bool:
        return x.shape[:count] == tokens and all(isinstance(d, int) for d in x.shape[count:])

    if not has_tokens(y):
        return None
    if node.kind in PRIMITIVES:
        own = [i for i, x in enumerate(node.inputs) if x.rank == y.rank and has_tokens(x)]
        others = (x for i, x in enumerate(node.inputs) if i not in own)
        is_shared = all(d == 1 for x in others for d in x.shape[: max(0, x.rank - y.rank + count)])
        return own if own and is_shared else None
    if not node.inputs or not has_tokens(x := node.input):
        return None
    if node.kind in _PRODUCTS:
        is_layer = x.rank > count and (node.kind != "MatMul" or node.inputs[1].rank == 2)
        return [0] if is_layer else None
    if node.kind == "Reshape":
        return [0] if x.shape == y.shape else None
    axes = list(_axes(node))
    if not axes or min(axis % max(x.rank, y.rank) for axis in axes) < count:
        return None
    return [0, 1] if node.kind == "GatherElements" else [0]


def _axes(node: Node) -> Iterator[int]:
    if node.kind in SOFTMAXES or node.kind == "GatherElements":
        yield node["axis"]
    elif node.kind in AXES_AS_OPERAND and (axes := node.optional(1)) is not None:
        yield from () if axes.const is None else axes.const.tolist()
