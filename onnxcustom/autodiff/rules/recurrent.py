"""LSTM, GRU and RNN, restated as a Scan for each direction.

The inputs of all steps are projected in one product before the Scan, and Scan's own rule makes
one product of the recurrent weights' gradient. Each step emits its gates, so that its reverse
need not compute them again. Where the standard is vague, this is what onnxruntime does.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from onnxcustom.autodiff.registry import NoGradient, lowering
from onnxcustom.graph import Node, Value, op
from onnxcustom.graph.control import scan
from onnxcustom.graph.tensors import (
    assume,
    cast,
    mask,
    ranked,
    reshape,
    size,
    swap_axes,
    transpose,
    vector,
)
from onnxcustom.graph.traits import RECURRENT

Activation = Callable[[Value], Value]
Cell = Callable[..., tuple[Sequence[Value], Sequence[Value]]]
"""From a step's projected inputs and its states, the next states and the values worth keeping."""

# name: (how many of alpha and beta it takes, the function)
_ACTIVATIONS: dict[str, tuple[int, Callable[..., Value]]] = {
    "affine": (2, lambda alpha, beta, x: alpha * x + beta),
    "elu": (1, lambda alpha, x: op.Elu(x, alpha=alpha)),
    "hardsigmoid": (2, lambda alpha, beta, x: op.HardSigmoid(x, alpha=alpha, beta=beta)),
    "leakyrelu": (1, lambda alpha, x: op.LeakyRelu(x, alpha=alpha)),
    "relu": (0, op.Relu),
    "scaledtanh": (2, lambda alpha, beta, x: alpha * op.Tanh(beta * x)),
    "sigmoid": (0, op.Sigmoid),
    "softplus": (0, op.Softplus),
    "softsign": (0, op.Softsign),
    "tanh": (0, op.Tanh),
    "thresholdedrelu": (1, lambda alpha, x: op.ThresholdedRelu(x, alpha=alpha)),
}
_USUAL = {"LSTM": ("sigmoid", "tanh", "tanh"), "GRU": ("sigmoid", "tanh"), "RNN": ("tanh",)}


def _activations(node: Node, direction: int) -> list[Activation]:
    usual = _USUAL[node.kind]
    names = (node["activations"] or usual * 2)[: len(usual) * (direction + 1)]
    settings = [list(node[f"activation_{key}"] or ()) for key in ("alpha", "beta")]
    functions: list[Activation] = []
    for name in names:
        if name.lower() not in _ACTIVATIONS:
            raise NoGradient(f"{name} is not an activation of the standard")
        count, function = _ACTIVATIONS[name.lower()]
        if not all(settings[:count]):
            raise NoGradient(f"runtimes differ on {name} without activation_alpha and _beta")
        functions.append(partial(function, *(values.pop(0) for values in settings[:count])))
    return functions[-len(usual) :]


@dataclass(frozen=True)
class _Direction:
    """One direction of a recurrent node."""

    node: Node
    index: int

    def operand(self, position: int, axis: int = 0) -> Value | None:
        """This direction's part of an operand."""
        whole = self.node.optional(position)
        if whole is None:
            return None
        if self.node["direction"] == "bidirectional":
            whole = _split(whole, 2, axis)[self.index]
        return op.Squeeze(whole, [axis])

    @cached_property
    def biases(self) -> Sequence[Value | None]:
        """Those of the input's product and of the state's."""
        both = self.operand(3)
        return (None, None) if both is None else _split(both, 2)

    @property
    def bias(self) -> Value | None:
        """The sum of the two."""
        first, second = self.biases
        return None if first is None else first + second

    def clipped(self, x: Value) -> Value:
        limit = self.node["clip"]
        return x if limit is None else op.Clip(x, -limit, limit)


def _split(x: Value, count: int, axis: int = -1) -> Sequence[Value]:
    return op.Split.many(count, x, axis=axis, num_outputs=count)


def _projected(x: Value, w: Value | None, bias: Value | None) -> Value:
    """The input's share of some gates, at every step."""
    rows = op.Gemm(op.Flatten(x, axis=2), w, bias, transB=1)
    whole = reshape(rows, size(x, 0), size(x, 1), size(rows, 1))
    return assume(whole, (*x.shape[:2], rows.shape[1]))


def _rnn(side: _Direction, inputs: Value, r: Value) -> tuple[list[Value], Cell]:
    (f,) = _activations(side.node, side.index)

    def cell(x: Value, h: Value) -> tuple[list[Value], list[Value]]:
        return [f(side.clipped(op.Gemm(h, r, x, transB=1)))], []

    return [_projected(inputs, side.operand(1), side.bias)], cell


def _gru(side: _Direction, inputs: Value, r: Value) -> tuple[list[Value], Cell]:
    """The two gates have products of their own, so that a step has little to split and join."""
    f, g = _activations(side.node, side.index)
    is_linear = side.node["linear_before_reset"]

    def gates_and_new(whole: Value | None) -> Sequence[Value | None]:
        if whole is None:
            return None, None
        third = vector(size(r, 1))
        return op.Split.many(2, whole, vector(2 * third, third), axis=0)

    (w_gates, w_new), (r_gates, r_new) = gates_and_new(side.operand(1)), gates_and_new(r)
    b_gates, b_new = gates_and_new(side.bias)
    if is_linear:
        b_new, b_state = (gates_and_new(bias)[1] for bias in side.biases)

    def cell(x_gates: Value, x_new: Value, h: Value) -> tuple[list[Value], list[Value]]:
        sums = _split(op.Gemm(h, r_gates, x_gates, transB=1), 2)
        update, reset = (f(side.clipped(x)) for x in sums)
        if is_linear:
            kept = [op.Gemm(h, r_new, b_state, transB=1)]
            new = g(side.clipped(x_new + reset * kept[0]))
        else:
            kept, new = [], g(side.clipped(op.Gemm(reset * h, r_new, x_new, transB=1)))
        return [new + update * (h - new)], [update, reset, new, *kept]

    return [_projected(inputs, w_gates, b_gates), _projected(inputs, w_new, b_new)], cell


def _lstm(side: _Direction, inputs: Value, r: Value) -> tuple[list[Value], Cell]:
    f, g, squash = _activations(side.node, side.index)
    peepholes = None if (joined := side.operand(7)) is None else _split(joined, 3)

    def cell(x: Value, h: Value, c: Value) -> tuple[list[Value], list[Value]]:
        sums = _split(op.Gemm(h, r, x, transB=1), 4)

        def gate(i: int, c: Value) -> Value:
            return f(side.clipped(sums[i] if peepholes is None else sums[i] + peepholes[i] * c))

        admit, new = gate(0, c), g(side.clipped(sums[3]))
        keep = 1 - admit if side.node["input_forget"] else gate(2, c)
        c = keep * c + admit * new
        show, shown = gate(1, c), squash(c)
        return [show * shown, c], [admit, new, keep, show, shown]

    return [_projected(inputs, side.operand(1), side.bias)], cell


_CELLS = {"LSTM": _lstm, "GRU": _gru, "RNN": _rnn}


def _run(side: _Direction, x: Value, present: Value | None) -> list[Value]:
    """The outputs of one direction. `present` is 1 at the steps that lie within a row's length."""
    node, r = side.node, side.operand(2)
    assert r is not None
    zeros = op.ConstantOfShape(vector(size(x, 1), size(r, 1)), value=np.zeros(1, x.dtype))
    given = [side.operand(i, node["layout"]) for i in ((5, 6) if node.kind == "LSTM" else (5,))]
    starts = [assume(zeros if s is None else s, (x.shape[1], r.shape[1])) for s in given]
    projected, cell = _CELLS[node.kind](side, x, r)
    n, m = len(starts), len(starts) + len(projected)

    def step(*arguments: Value) -> list[Value]:
        states, kept = cell(*arguments[n:m], *arguments[:n])
        if present is None:
            return [*states, states[0], *kept]
        inside, outside = arguments[m:]
        states = [inside * state for state in states]
        return [*(new + outside * old for new, old in zip(states, arguments)), states[0], *kept]

    inputs = [*projected, *([] if present is None else [present, 1 - present])]
    backwards = int(side.index == 1 or node["direction"] == "reverse")
    results = scan(
        step,
        starts,
        inputs,
        scan_input_directions=[backwards] * len(inputs),
        scan_output_directions=[backwards],
    )
    y, lasts = results[n], results[:n]
    if present is not None:  # a row without steps ends in zeros, not in its initial state
        lasts = [last * op.Gather(present, 0) for last in lasts]
    return [y, *lasts]


@lowering(*RECURRENT)
def recurrent(node: Node) -> list[Value]:
    x = ranked(node.input, 3)
    if node["layout"]:
        x = swap_axes(x, 0, 1)
    present = None
    if (lengths := node.optional(4)) is not None:
        steps = op.Range(0, op.Gather(op.Shape(x), 0), 1)
        within = reshape(steps, -1, 1, 1) < reshape(cast(lengths, np.int64), -1, 1)
        present = assume(mask(within, x), (*x.shape[:2], 1))
    count = 2 if node["direction"] == "bidirectional" else 1
    sides = [_run(_Direction(node, index), x, present) for index in range(count)]
    sides = [[op.Unsqueeze(part, [-3]) for part in side] for side in sides]
    y, *lasts = sides[0] if count == 1 else (op.Concat(*parts, axis=-3) for parts in zip(*sides))
    if node["layout"]:
        y, lasts = transpose(y, [2, 0, 1, 3]), [swap_axes(last, 0, 1) for last in lasts]
    return [y, *lasts][: len(node.outputs)]
