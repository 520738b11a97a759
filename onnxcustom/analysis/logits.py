"""The raw scores behind a classifier's probabilities.

A loss on those stays finite and keeps its slope where a loss on probabilities saturates.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnxcustom.graph import op
from onnxcustom.graph.builder import Value, nodes_of
from onnxcustom.graph.tensors import reshape_like, transpose
from onnxcustom.graph.traits import RESHAPES


@dataclass(frozen=True)
class Scores:
    """How a classifier's output is made."""

    logits: Value
    link: str | None = None
    """"softmax" if the classes compete, "sigmoid" if each is scored alone, None if not known."""
    probabilities: Value | None = None
    """The model's own tensor of them, with a column for each class, where it has one."""
    axis: int | None = None
    """The axis of the classes, where the model tells."""


def find_scores(output: Value) -> Scores:
    """Look back from an output, through the endings that exporters give classifiers."""
    node = output.node
    if node is None:
        return Scores(output)
    match node.kind:
        case "Softmax" | "LogSoftmax":
            own = output if node.kind == "Softmax" else None
            return Scores(node.input, "softmax", own, node["axis"])
        case "Log" if (inner := find_scores(node.input)).link is not None:
            return inner
        case "Cast" if node.input.type.is_float:
            return find_scores(node.input)
        case "Transpose" if (inner := find_scores(node.input)).link is not None:
            perm = node["perm"] or tuple(range(output.rank))[::-1]
            axis = None if inner.axis is None else perm.index(inner.axis % len(perm))
            return Scores(transpose(inner.logits, perm), inner.link, None, axis)
        case "Concat" if len(node.inputs) == 2:
            negative, positive = node.inputs
            if _is_negation(negative, positive):
                return Scores(positive)
            if _is_complement(negative, positive) and (z := _behind_sigmoid(positive)) is not None:
                return Scores(z, "sigmoid", output)
        case "Add" if (pair := node.input.made_by("Concat")) and len(pair.inputs) == 2:
            shift = node.inputs[1].const
            if _is_negation(*pair.inputs) and shift is not None and shift.tolist() == [1, 0]:
                return Scores(pair.inputs[1])  # a LinearClassifier with one score
        case "Div" if (shares := _normalised(*node.inputs)) is not None:
            if (inner := find_scores(shares)).link is not None:
                return replace(inner, probabilities=output)
        case kind if kind in RESHAPES and (inner := find_scores(node.input)).link is not None:
            if node.input.type.shape == output.type.shape:
                return inner
            if inner.probabilities in (None, node.input):
                return Scores(reshape_like(inner.logits, output), inner.link)
    if (z := _behind_sigmoid(output)) is not None:
        return Scores(z, "sigmoid")
    return Scores(output)


def from_probabilities(output: Value) -> Scores:
    """For an output that is seen to hold probabilities, made in some other way."""
    return Scores(op.Log(op.Max(output, 1e-30)), "softmax", output)


def _is_negation(value: Value, of: Value) -> bool:
    if node := value.made_by("Mul"):
        return node.input is of and node.inputs[1].number == -1
    return (node := value.made_by("Neg")) is not None and node.input is of


def _is_complement(value: Value, of: Value) -> bool:
    node = value.made_by("Sub")
    return node is not None and node.input.number == 1 and node.inputs[1] is of


def _chain(value: Value, *steps: tuple[str, float | None]) -> Value | None:
    """What `value` is made from by these operators, the last first, each with its constant."""
    for op_type, number in steps:
        node = value.made_by(op_type)
        if node is None or (number is not None and node.inputs[-1].number != number):
            return None
        value = node.input
    return value


def _behind_sigmoid(p: Value) -> Value | None:
    endings: list[list[tuple[str, float | None]]] = [
        [("Sigmoid", None)],
        [("Reciprocal", None), ("Add", 1), ("Exp", None), ("Mul", -1)],
        [("Div", 2), ("Add", 1), ("Clip", 1)],  # scikit-learn's modified Huber
    ]
    return next((z for steps in endings if (z := _chain(p, *steps)) is not None), None)


def _normalised(top: Value, bottom: Value) -> Value | None:
    """The ``p`` of ``p / sum(p)``, where either may have a guard against a sum of zero."""
    guarded = top.made_by("Add")
    for shares in (top, *([guarded.input] if guarded else [])):
        between = {node.kind for node in nodes_of([top, bottom], stop={shares})}
        guards = {"Abs", "Add", "Cast", "Equal", "Mul", "Not"}
        if between - guards == {"ReduceSum"}:
            return shares
    return None
