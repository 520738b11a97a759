"""A model and its gradient, cut in two where the gradients of the outputs come in."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from onnxcustom.compiler.compiling import threads_for
from onnxcustom.graph import Node, Value, constant, op
from onnxcustom.graph.builder import nodes_of, values_of
from onnxcustom.graph.cost import seconds
from onnxcustom.graph.export import to_model
from onnxcustom.graph.rewriting import rewrite
from onnxcustom.graph.tensors import expand_like, mask
from onnxcustom.graph.types import Symbol
from onnxcustom.passes.modes import for_training
from onnxcustom.passes.simplify import is_random, simplify
from onnxcustom.runtime import Binding, Device, OrtValue, Session
from onnxcustom.runtime.buffers import shape_of

Values = Mapping[str, Value]
Buffers = Mapping[str, OrtValue]
Item = TypeVar("Item")
_MAX_BINDINGS = 8


def as_exported(outputs: Iterable[Value], key: Value) -> tuple[list[Value], dict[Value, Value]]:
    """`for_training`, except that a Dropout is only active when its own node says so."""

    def switch(node: Node) -> Sequence[Value] | None:
        if node.op_type != "Dropout":
            return None
        ratio, training = node.optional(1), node.optional(2)
        if training is None or (training.const is not None and not training.const.item()):
            return node.input, expand_like(constant(True), node.input)
        if training.const is not None:
            return None
        ratio = constant(0.5) if ratio is None else ratio
        return op.Dropout.many(2, node.input, ratio * mask(training, ratio), training)

    return for_training(rewrite(outputs, switch), key)


class Program:
    """A session from buffers to buffers. It takes those of the given inputs that it needs."""

    def __init__(
        self, inputs: Values, outputs: Values, device: Device, n_threads: int | None = None
    ) -> None:
        self.inputs = needed(inputs, outputs.values())
        self._outputs = list(outputs)
        external: dict[str, np.ndarray] = {}
        model = to_model(_prefixed("in", self.inputs), _prefixed("out", outputs), external=external)
        threads = threads_for(seconds(outputs.values(), {}), n_threads)
        self._session = Session(model.SerializeToString(), device, threads, external)
        self._bindings: OrderedDict[Hashable, Binding] = OrderedDict()
        self.n_binds = 0

    def __call__(self, feeds: Buffers, out: Buffers) -> dict[str, OrtValue]:
        """The outputs. Each set of `out` buffers has a binding; without any, nothing is kept."""
        slot = _addresses(out)
        binding = self._bindings.pop(slot, None) or Binding(self._session)
        before = binding.n_binds
        results = binding(
            {f"in.{name}": feeds[name] for name in self.inputs}, _prefixed("out", out)
        )
        self.n_binds += binding.n_binds - before
        if out:
            self._bindings[slot] = binding
            _trim(self._bindings)
        return dict(zip(self._outputs, results.values()))


@dataclass(frozen=True)
class Tape:
    """What one forward pass leaves for its backward pass."""

    buffers: Buffers
    slot: Hashable = None
    """Identifies the forward passes that may write into the same buffers afterwards."""


class Halves:
    """The forward and the backward pass as two sessions, which have no computation in common."""

    def __init__(
        self,
        inputs: Values,
        outputs: Values,
        seeds: Values,
        gradients: Values,
        device: Device,
        n_threads: int | None = None,
    ) -> None:
        values = simplify([*outputs.values(), *gradients.values()])
        results, found = values[: len(outputs)], values[len(outputs) :]
        computed = _computed_early(inputs.values(), results, found)
        kept = {f"kept.{i}": value for i, value in enumerate(_cut(computed, found))}
        # A kept output is a second tensor, so that the caller may write to the first.
        produced = _prefixed("result", dict(zip(outputs, results))) | kept
        self._forward = Program(inputs, produced, device, n_threads)
        given = _prefixed("input", inputs) | kept | _prefixed("seed", seeds)
        self._backward = Program(given, dict(zip(gradients, found)), device, n_threads)
        self._outputs, self._kept = list(outputs), list(kept)
        self.reads = {f"input.{k}": k for k in inputs if f"input.{k}" in self._backward.inputs}
        """The inputs that are on the tape, by their names there."""
        known = {factor for value in inputs.values() for factor in _factors(value)}
        self._reusable = [
            name
            for name, value in kept.items()
            if value.type.shape is not None and known.issuperset(_factors(value))
        ]
        self._spare: OrderedDict[Hashable, Buffers] = OrderedDict()

    @property
    def n_binds(self) -> int:
        return self._forward.n_binds + self._backward.n_binds

    def forward(self, feeds: Buffers, out: Buffers) -> tuple[dict[str, OrtValue], Tape]:
        slot = (_addresses(out), tuple(map(shape_of, feeds.values()))) if out else None
        results = self._forward(feeds, _prefixed("result", out) | {**self._spare.pop(slot, {})})
        buffers = {entry: feeds[name] for entry, name in self.reads.items()}
        buffers |= {name: results[name] for name in self._kept}
        return {name: results[f"result.{name}"] for name in self._outputs}, Tape(buffers, slot)

    def backward(self, tape: Tape, seeds: Buffers, out: Buffers) -> dict[str, OrtValue]:
        gradients = self._backward({**tape.buffers, **_prefixed("seed", seeds)}, out)
        if tape.slot is not None:
            spare = {name: tape.buffers[name] for name in self._reusable}
            self._spare[tape.slot] = {k: v for k, v in spare.items() if 0 not in shape_of(v)}
            _trim(self._spare)
        return gradients


def _computed_early(
    inputs: Iterable[Value], results: Sequence[Value], gradients: Sequence[Value]
) -> set[Value]:
    """The values of the forward pass that may differ from run to run.

    Sizes are read early too, so that no tensor is kept for its shape alone.
    """
    varying, forward = set(inputs), set(nodes_of(results))
    for node in nodes_of([*results, *gradients]):
        is_early = node in forward or node.op_type in ("Shape", "Size", "Identity")
        varies = node in forward and (is_random(node) or bool(node.bodies))
        if is_early and (varies or not varying.isdisjoint(node.inputs)):
            varying.update(node.outputs)
    return {value for value in varying if value.node is not None}


def _cut(computed: set[Value], gradients: Sequence[Value]) -> list[Value]:
    """The computed values that the backward pass reads."""
    stop = {value for value in computed if not value.made_by("Identity")}
    return [value for value in values_of(gradients, stop) if value in stop]


def needed(inputs: Values, outputs: Iterable[Value]) -> dict[str, Value]:
    used = set(values_of(outputs, stop=set(inputs.values())))
    return {name: value for name, value in inputs.items() if value in used}


def _factors(value: Value) -> list[str]:
    symbols = [dim for dim in value.type.shape or () if isinstance(dim, Symbol)]
    return [factor for symbol in symbols for factor in symbol.factors]


def _prefixed(prefix: str, items: Mapping[str, Item]) -> dict[str, Item]:
    return {f"{prefix}.{name}": item for name, item in items.items()}


def _addresses(buffers: Buffers) -> Hashable:
    return tuple((name, buffer.data_ptr()) for name, buffer in buffers.items())


def _trim(recent: OrderedDict[Hashable, Any]) -> None:
    if len(recent) > _MAX_BINDINGS:
        recent.popitem(last=False)
