"""Which of a model's stored tensors are weights, and which of those the user wants trained."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from onnxcustom.analysis.cast_integers import is_scaling
from onnxcustom.analysis.computed import find_computed
from onnxcustom.analysis.roles import LAYERS, LONE_NUMBER, Role, Roles, Use, is_quantized
from onnxcustom.analysis.uses import Uses
from onnxcustom.frontend.lowerings.quantized import PACKED, with_floats
from onnxcustom.frontend.tracing import Graph
from onnxcustom.graph.builder import Node, Value, nodes_of, values_of, with_bodies
from onnxcustom.graph.traits import INTEGER_PRODUCTS
from onnxcustom.messages import hint

Patterns = str | Sequence[str] | None
UNDER_A_HEAD = "in a quantized model under a float layer; trainable='*' trains it"
_STATIC = ("QLinear", "QGemm")
_ONLY_LEARNED_LAYERS = ("onnxcustom", "skl2onnx")
"""Producers whose layers were all fitted, even where the fit has found a pattern."""


@dataclass(frozen=True)
class Weight:
    """A float tensor that the model stores and that an output depends on."""

    name: str
    value: Value
    reason: str
    """What it is, if it is no parameter: an epsilon, a mask, a Fourier basis. Otherwise empty."""
    is_bias: bool
    """Whether it is only ever added, which exempts it from penalties."""
    readers: tuple[str, ...]
    """The names of the nodes that use it."""
    is_plain_matrix: bool = False
    """Whether a layer of a float model multiplies by it, and it is no adapter's."""

    @property
    def is_parameter(self) -> bool:
        """Whether patterns find it. It is trained by default if there is no reason at all."""
        return self.reason in ("", UNDER_A_HEAD)

    def matches(self, pattern: str) -> bool:
        names = (self.name, *self.readers)
        return any(name == pattern or fnmatchcase(name, pattern) for name in names)


def find_weights(graph: Graph, outputs: Iterable[Value], producer: str = "") -> dict[str, Weight]:
    """The stored float tensors that `outputs` depend on through float values."""
    outputs = list(outputs)
    nodes = list(with_bodies(nodes_of(outputs)))
    has_codes = any(map(is_quantized, nodes))
    uses = Uses(graph.inputs.values(), with_floats(outputs, packed=False) if has_codes else outputs)
    stored = {name: v for name, v in graph.stored.items() if v.type.is_float and v in uses.reached}
    ends = {name: [Use(name, v, *end) for end in uses.ends(v)] for name, v in stored.items()}
    judge = Roles(uses, stored, producer)
    roles = {use: judge.of(use) for listed in ends.values() for use in listed}
    # Lone numbers are settings, except in a model that has nothing else, such as ``a * x + b``.
    has_fixed_layers = any(n.op_type in PACKED or is_scaling(n) for n in nodes)
    settings = [Role.SCALAR] if has_fixed_layers or Role.WEIGHT in roles.values() else []
    verdicts = {use: LONE_NUMBER if role in settings else role for use, role in roles.items()}
    if producer not in _ONLY_LEARNED_LAYERS:
        candidates = {use: role for use, role in verdicts.items() if isinstance(role, Role)}
        candidates = {use: role for use, role in candidates.items() if not use.is_factor}
        verdicts |= find_computed(uses, candidates, has_fixed_layers=has_fixed_layers)
    if has_codes:
        parameters = [use for use, role in verdicts.items() if isinstance(role, Role)]
        verdicts |= dict.fromkeys(_under_a_head(nodes, parameters, verdicts), UNDER_A_HEAD)
    matrices = {
        use.name
        for use, role in roles.items()
        if role is Role.WEIGHT and use.node.kind in LAYERS and not use.is_factor
    }
    return {
        name: Weight(
            name,
            value,
            reason=_reason(ends[name], verdicts),
            is_bias={roles[u] for u in ends[name] if isinstance(roles[u], Role)} == {Role.BIAS},
            readers=tuple(dict.fromkeys(use.node.name for use in ends[name] if use.node.name)),
            is_plain_matrix=name in matrices and not has_codes,
        )
        for name, value in stored.items()
    }


def _under_a_head(
    nodes: Sequence[Node], parameters: Sequence[Use], roles: Mapping[Use, Role | str]
) -> list[Use]:
    """The integer weights and what lies behind integer kernels, if a float layer comes after."""
    parameters = [use for use in parameters if not use.is_factor]
    integers = [use for use in parameters if use.stored.const is None]
    kernels = [n for n in nodes if n.kind in INTEGER_PRODUCTS or n.op_type.startswith(_STATIC)]
    behind = set(values_of(x for node in kernels for x in node.inputs))
    trunk = behind.union(values_of(x for use in integers for x in use.node.inputs))
    layers = (use for use in parameters if roles[use] is Role.WEIGHT and use.node.kind in LAYERS)
    if all(use.stored in trunk for use in layers):
        return []
    return [use for use in parameters if use.stored.const is None or use.stored in behind]


def _reason(ends: Sequence[Use], verdicts: Mapping[Use, Role | str]) -> str:
    """Why a tensor is no parameter. One use as a parameter is enough to make it one."""
    if any(isinstance(verdicts[use], Role) for use in ends):
        return ""
    if any(verdicts[use] == UNDER_A_HEAD for use in ends):
        return UNDER_A_HEAD
    # An If or a Loop only hands a tensor on to the node that tells what it is.
    telling = sorted(ends, key=lambda use: bool(use.node.bodies))
    return str(verdicts[telling[0]]) if telling else "it never meets the data"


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
            if not matches and (fixed := [w for w in weights.values() if w.matches(pattern)]):
                if setting == "trainable":
                    raise ValueError(
                        f"trainable: no weight matches {pattern!r}, only tensors that are left "
                        f"fixed, such as {fixed[0].name!r} ({fixed[0].reason}). To train one, "
                        "give its exact name."
                    )
            elif not matches:
                known = [
                    n for w in weights.values() if w.is_parameter for n in (w.name, *w.readers)
                ]
                raise ValueError(
                    f"{setting}: no weight matches {pattern!r}. {hint(pattern, known)}"
                )
            names |= matches
        return names

    chosen = {name for name, weight in weights.items() if not weight.reason}
    if trainable is not None:
        chosen = matching(trainable, "trainable")
    if frozen is not None:
        chosen -= matching(frozen, "frozen")
    return [name for name in weights if name in chosen]
