"""A model and its gradient, cut in two where the gradients of the outputs come in."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxcustom.autodiff.gradient import GradientBy, Seed
from onnxcustom.compiler.pipeline import Stage, Target, run_passes
from onnxcustom.compiler.program import Program
from onnxcustom.graph import Function, Value, Values
from onnxcustom.graph.builder import nodes_of, values_of
from onnxcustom.graph.cost import seconds
from onnxcustom.graph.traits import SHAPE_READERS, may_be_random
from onnxcustom.graph.types import symbols_in
from onnxcustom.runtime import Binding, OrtValue
from onnxcustom.runtime.buffers import shape_of

Buffers = Mapping[Any, OrtValue]
_MAX_BINDINGS = 8


class BoundProgram:
    """Runs a function from buffers to buffers, and keeps the bindings that may serve again."""

    def __init__(self, function: Function, target: Target) -> None:
        self._program = Program(function.pruned(), target, seconds(function.outputs.values(), {}))
        self.inputs = list(self._program.inputs)
        self._bindings: OrderedDict[Hashable, Binding] = OrderedDict()
        self.n_binds = 0

    def __call__(self, feeds: Buffers, out: Buffers) -> dict[Any, OrtValue]:
        """The outputs. Each set of `out` buffers has a binding; without any, nothing is kept."""
        program, slot = self._program, _addresses(out)
        binding = self._bindings.pop(slot, None) or Binding(program.session)
        before = binding.n_binds
        results = binding(program.named_inputs(feeds), program.named_outputs(out))
        self.n_binds += binding.n_binds - before
        if out:
            self._bindings[slot] = binding
            _trim(self._bindings)
        return dict(zip(program.outputs, results.values()))


@dataclass(frozen=True)
class Tape:
    """What one forward pass leaves for its backward pass."""

    buffers: Buffers
    slot: Hashable = None
    """Identifies the forward passes that may write into the same buffers afterwards."""


class Halves:
    """The forward and the backward pass as two sessions, which have no computation in common.

    `function` is a derivative: it has a `Seed` among its inputs, and a `GradientBy` output.
    """

    def __init__(self, function: Function, target: Target) -> None:
        function = run_passes(Stage.WHOLE, function, target)
        inputs = {k: v for k, v in function.inputs.items() if not isinstance(k, Seed)}
        results = {k: v for k, v in function.outputs.items() if not isinstance(k, GradientBy)}
        gradients = {k.name: v for k, v in function.outputs.items() if isinstance(k, GradientBy)}
        computed = _computed_early(inputs.values(), [*results.values()], [*gradients.values()])
        # Numbers name what is kept. It is a second tensor, so the caller may write to an output.
        kept: Values = dict(enumerate(_cut(computed, [*gradients.values()])))
        self._forward = BoundProgram(Function(inputs, results | kept), target)
        self._backward = BoundProgram(Function(function.inputs, gradients).opened(kept), target)
        self._outputs, self._kept = list(results), list(kept)
        self.reads = [name for name in self._backward.inputs if name in inputs]
        """The inputs that are on the tape."""
        known = symbols_in(dim for x in inputs.values() for dim in x.type.shape or ())
        self._reusable = [
            name
            for name, value in kept.items()
            if value.type.shape is not None and symbols_in(value.shape) <= known
        ]
        self._spare: OrderedDict[Hashable, Buffers] = OrderedDict()

    @property
    def n_binds(self) -> int:
        return self._forward.n_binds + self._backward.n_binds

    def forward(self, feeds: Buffers, out: Buffers) -> tuple[dict[Any, OrtValue], Tape]:
        slot = (_addresses(out), tuple(map(shape_of, feeds.values()))) if out else None
        results = self._forward(feeds, {**out, **self._spare.pop(slot, {})})
        buffers = {name: feeds[name] for name in self.reads}
        buffers |= {name: results[name] for name in self._kept}
        return {name: results[name] for name in self._outputs}, Tape(buffers, slot)

    def backward(self, tape: Tape, seeds: Buffers, out: Buffers) -> dict[str, OrtValue]:
        arriving = {Seed(name): seed for name, seed in seeds.items()}
        gradients = self._backward({**tape.buffers, **arriving}, out)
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
        is_early = node in forward or node.kind in (*SHAPE_READERS, "Identity")
        varies = node in forward and (may_be_random(node.kind) or bool(node.bodies))
        if is_early and (varies or not varying.isdisjoint(node.inputs)):
            varying.update(node.outputs)
    return {value for value in varying if value.node is not None}


def _cut(computed: set[Value], gradients: Sequence[Value]) -> list[Value]:
    """The computed values that the backward pass reads."""
    stop = {value for value in computed if not value.made_by("Identity")}
    return [value for value in values_of(gradients, stop) if value in stop]


def _addresses(buffers: Buffers) -> Hashable:
    return tuple((name, buffer.data_ptr()) for name, buffer in buffers.items())


def _trim(recent: OrderedDict[Hashable, Any]) -> None:
    if len(recent) > _MAX_BINDINGS:
        recent.popitem(last=False)
