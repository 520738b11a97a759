"""What is trained and what is not, among all of a model's values. `fit` and `describe` share it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxcustom.analysis.padding import find_padding
from onnxcustom.analysis.roles import is_quantized
from onnxcustom.analysis.verdicts import Verdicts
from onnxcustom.analysis.weights import Patterns, Weight, find_weights, select
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.tracing import Graph
from onnxcustom.graph.builder import Node, Value, constant, nodes_of, with_bodies
from onnxcustom.graph.rewriting import substitute
from onnxcustom.graph.traits import NBITS
from onnxcustom.graph.types import product
from onnxcustom.messages import few

NO_GRADIENT = "no gradient reaches it"
NOTHING_TO_TRAIN = "There is no weight to train that a gradient could reach."
_TINY_SHARE = 0.05


@dataclass(frozen=True)
class Choice:
    """The weights that `trainable` and `frozen` choose, among the tensors behind some outputs."""

    names: list[str]
    weights: dict[str, Weight]
    """Every tensor that could be named in `trainable`."""
    sizes: dict[str, int]
    """How many values each tensor stands for, quantized ones too. Shapes and indices are none."""
    reasons: dict[str, str]
    """Why a tensor is left fixed, unless it is a weight that the user or a recipe has frozen."""
    outputs: Sequence[Value]
    is_default: bool
    verdicts: Verdicts
    """Those of the run, once it has made this choice."""

    def check(self) -> None:
        """Raise unless there is something to train."""
        if self.names:
            return
        if not self.is_default and any(weight.is_parameter for weight in self.weights.values()):
            raise UnsupportedModelError("trainable and frozen leave no weight to train.")
        named = sorted(self.weights, key=lambda name: -self.sizes.get(name, 0))
        if named:
            listed = few([f"{name}: {self.reasons[name]}" for name in named])
            raise UnsupportedModelError(
                f"{NOTHING_TO_TRAIN}\nThe model has no weights, only tensors that are left fixed: "
                f"{listed}. To train one, give its exact name in trainable."
            )
        error = UnsupportedModelError(NOTHING_TO_TRAIN)
        last = ", ".join(str(value.node) for value in self.outputs if value.node is not None)
        error.add_note(
            f"The model has no weights behind {last or 'its output'}. Trees and kernel machines "
            "cannot be trained by gradient descent, but a Head on them can."
        )
        raise error

    def warning(self, trained: Sequence[str]) -> str | None:
        """What to tell a user who has not chosen, if these weights are hardly any of the model."""
        count, total = sum(self.sizes[name] for name in trained), sum(self.sizes.values())
        if not self.is_default or count >= _TINY_SHARE * total:
            return None
        largest = max(self.sizes.keys() - set(trained), key=lambda name: (self.sizes[name], name))
        return (
            f"Only {count:,} of the model's {total:,} values are trained by default. The largest "
            f"of the others is {largest!r}: {self.reasons.get(largest, NO_GRADIENT)}. describe() "
            "lists them all; pass trainable= to choose for yourself, or adapt the model with LoRA."
        )


def choose(
    graph: Graph,
    outputs: Sequence[Value],
    bundle: Bundle,
    trainable: Patterns,
    frozen: Patterns,
    initial: Mapping[str, np.ndarray] | None = None,
    verdicts: Verdicts | None = None,
) -> Choice:
    """Raises ``ValueError`` for a pattern that matches nothing.

    The run's earlier `verdicts` stand. Other tensors are judged by their `initial` numbers.
    """
    known = {
        graph.stored[name]: constant(array.astype(graph.stored[name].dtype, copy=False))
        for name, array in (initial or {}).items()
        if graph.stored[name].const is not None
    }
    if known:
        outputs = substitute(outputs, known)
        graph = replace(graph, stored={name: known.get(v, v) for name, v in graph.stored.items()})
    verdicts = verdicts or Verdicts()
    weights = verdicts.applied(find_weights(graph, outputs, bundle.structure().producer_name))
    names = select(weights, trainable, frozen)
    if trainable is None:
        names = [name for name in names if name not in bundle.frozen]
    verdicts = verdicts.extended(weights, find_padding(graph.stored, outputs, bundle))
    sizes = _sizes(graph, outputs)
    reasons = {
        name: weights[name].reason if name in weights else _reason(graph.stored[name])
        for name in sizes.keys() - names
    }
    is_default = trainable is None and not frozen and not bundle.frozen
    reasons = {name: reason for name, reason in reasons.items() if reason}
    return Choice(names, weights, sizes, reasons, outputs, is_default, verdicts)


def _reason(unreached: Value) -> str:
    return NO_GRADIENT if unreached.type.is_float else "quantized"


def _sizes(graph: Graph, outputs: Sequence[Value]) -> dict[str, int]:
    readers: dict[Value, list[Node]] = {value: [] for value in outputs}
    for node in with_bodies(nodes_of(outputs)):
        for value in node.inputs:
            readers.setdefault(value, []).append(node)
    sizes = {}
    for name, value in graph.stored.items():
        is_narrow = value.dtype.itemsize <= 2 and "int" in value.dtype.name
        if value in readers and (
            value.type.is_float or is_narrow or any(map(_reads_codes, readers[value]))
        ):
            sizes[name] = _unpacked_size(value, readers[value])
    return sizes


def _reads_codes(node: Node) -> bool:
    return is_quantized(node) and not node.op_type.startswith("Gather")


def _unpacked_size(value: Value, readers: Sequence[Node]) -> int:
    """Two operators pack several values into a byte."""
    size = product(value.shape)
    assert isinstance(size, int)
    for node in readers:
        if node.kind == NBITS and node.inputs[1] is value:
            return int(node["K"] * node["N"])
        if node.op_type == "GatherBlockQuantized" and node.input is value and value.dtype == "u1":
            return size * 8 // (node["bits"] or 4)
    return size
