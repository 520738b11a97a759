"""One whole training step as a graph: from the state and a batch to the next state."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from onnxcustom.graph import Function, Next, Value, Values, constant, placeholder
from onnxcustom.graph.builder import nodes_of
from onnxcustom.graph.tensors import zeros_like
from onnxcustom.graph.traits import PRIMITIVES
from onnxcustom.passes.modes import DROPOUT_KEY
from onnxcustom.step import transforms
from onnxcustom.step.buffers import Buffer, packed
from onnxcustom.step.gradient import Gradient
from onnxcustom.step.groups import WeightGroup, weight_groups
from onnxcustom.step.objective import LOSS, add_up, mass_of, mean_of
from onnxcustom.step.relative import channel_scales
from onnxcustom.step.state import GRADIENT, LOSS_SCALE, MASK_KEY, START, Key, State
from onnxcustom.training import BaseLearningUpdate

IS_LAST = "is_last"
"""With gradient accumulation, the input that says whether a batch is the last of its update."""


class StepGraph:
    """The gradient, followed by the chain of transforms that the settings call for.

    With `pack`, the small weights of a group share buffers. Otherwise each tensor has its own.
    `earlier` has the updates that weights had before the set of trained weights last changed.
    """

    def __init__(
        self, gradient: Gradient, seed: int, earlier: Mapping[str, int], *, pack: bool
    ) -> None:
        self.gradient, self.settings = gradient, gradient.settings
        self.updates, scales = list[transforms.Update](), channel_scales(gradient) | gradient.scales
        for group in weight_groups(gradient, earlier):
            own = _buffers_of(group, gradient, pack)
            scaled = {b.key: b.factors(scales) for b in own if scales.keys() & b.shapes}
            self.updates.append(transforms.Update(group, own, scaled))
        self._weights = [buffer for update in self.updates for buffer in update.weights]
        statistics = [Buffer.holding({key: array}) for key, array in gradient.statistics.items()]
        self._tensors = [*self._weights, *statistics]
        average = self.settings.average
        self.average = None if average is None else transforms.Average(average, self._tensors)
        self._flags = {IS_LAST: placeholder(bool)} if self.settings.accumulate > 1 else {}
        penalty = gradient.penalty()
        inputs = gradient.function.inputs | self._flags | (penalty.inputs if penalty else {})
        self._starts = [
            b.for_role(START) for b in self._weights if Key(b.key.weight, START) in inputs
        ]
        chain = list(self._transforms(penalty))

        buffers = [*self._tensors, *(buffer for link in chain for buffer in link.declare())]
        buffers += [Buffer.holding({MASK_KEY: np.int64(seed)})] * gradient.is_random
        self.buffers = {buffer.key: buffer for buffer in buffers}
        self._state = {key: buffer.placeholder() for key, buffer in self.buffers.items()}
        outputs = self._next_state(chain) | self._metrics(penalty)
        self.function = self.on_state(Function(inputs, outputs))
        """From each buffer and the batch to each `Next` buffer, `LOSS`, and the terms' outputs."""

    @property
    def learned_keys(self) -> list[Key]:
        """The model's tensors that the step changes, with their averages."""
        buffers = [*self._tensors, *(self.average.declare() if self.average else ())]
        return [key for buffer in buffers for key in buffer.shapes]

    def on_state(self, function: Function) -> Function:
        """Turn a function of the gradient's inputs into one of the state's buffers."""
        parts = {LOSS_SCALE: self._state.get(LOSS_SCALE), DROPOUT_KEY: self._state.get(MASK_KEY)}
        for buffer in (*self._tensors, *self._starts):
            parts |= buffer.split(self._state[buffer.key])
        given = {name: x for name, x in parts.items() if x is not None and name in function.inputs}
        others = {name: x for name, x in function.inputs.items() if name not in given}
        return Function(self._state | others, function(given))

    def start(self, known: State) -> State:
        """Return the state by tensor: what is `known` of it, and first values for the rest."""
        state: State = {}
        for buffer in self.buffers.values():
            for key, shape in buffer.shapes.items():
                first = state[Key(key.weight)] if key.role == START else buffer.first.get(key)
                array = known.get(key, first)
                state[key] = np.zeros(shape, buffer.dtype) if array is None else array
        return state

    def _transforms(self, penalty: Function | None) -> Iterator[transforms.Transform]:
        gradient, settings = self.gradient, self.settings
        if settings.accumulate > 1:
            mass = gradient.objective.common_mass(gradient.function.outputs, "accumulate")
            yield transforms.Accumulate(self._weights, mass, self._flags[IS_LAST])
        if penalty is not None:
            yield transforms.Penalise(self._pulls(penalty), self._starts)
        if settings.precision == "mixed":
            yield transforms.OverflowGuard()
        if scales := {key: s for update in self.updates for key, s in update.scales.items()}:
            yield transforms.Rescale(scales)
        if settings.clip_norm is not None:
            yield transforms.Clip(settings.clip_norm, self._shares())
        yield from self.updates
        yield transforms.Count()
        if self.average is not None:
            yield self.average

    def _shares(self) -> State:
        """Compute the factors by which a tensor's copies have the norm of one, for each buffer."""
        copies, weights = self.gradient.objective.network.copies, self.gradient.weights
        shares = {
            key: np.asarray(copies[key.weight] ** -0.5, array.dtype)
            for key, array in weights.items()
            if key.weight in copies
        }
        return {b.key: b.factors(shares) for b in self._weights if shares.keys() & b.shapes}

    def _pulls(self, penalty: Function) -> Values:
        """Build the penalty's gradient for each buffer that holds a penalised weight."""

        def pull(key: Key) -> Value:
            if key in penalty.inputs:
                return penalty.outputs[Key(key.weight, GRADIENT)]
            return zeros_like(self.gradient.function.inputs[key])

        return {
            buffer.key: buffer.join({key: pull(key) for key in buffer.shapes})
            for buffer in self._weights
            if not penalty.inputs.keys().isdisjoint(buffer.shapes)
        }

    def _next_state(self, chain: list[transforms.Transform]) -> Values:
        gradient, gradients = self.gradient, self.gradient.gradients
        state = self._state | {k: gradient.function.outputs[Next(k)] for k in gradient.statistics}
        if gradient.is_random:
            state[MASK_KEY] = state[MASK_KEY] + 1
        joined = {buffer.key: buffer.join(gradients) for buffer in self._weights}
        return {Next(k): v for k, v in (state | transforms.chain(chain, state, joined)).items()}

    def _metrics(self, penalty: Function | None) -> Values:
        outputs, terms = self.gradient.function.outputs, self.gradient.objective.terms
        loss = outputs[LOSS] if penalty is None else add_up([outputs[LOSS], penalty.outputs[LOSS]])
        names = [name for term in terms for name in (mean_of(term), mass_of(term))]
        return {LOSS: loss} | {name: outputs[name] for name in names}


def _buffers_of(group: WeightGroup, gradient: Gradient, pack: bool) -> list[Buffer]:
    if not (pack and _is_elementwise(group.update)):
        return [Buffer.holding({key: gradient.weights[key]}) for key in group.weights]
    # First layer first. The runtime starts from the last result, so it then updates each layer as
    # soon as it has the gradient, and can free what that was computed from.
    gradients = gradient.gradients
    order = sorted(group.weights, key=lambda key: -gradients[key].born)
    return packed({key: gradient.weights[key] for key in order})


def _is_elementwise(update: BaseLearningUpdate) -> bool:
    """Tell whether an update treats each element alone, unlike one that takes a layer's norm."""
    weight, g, *slots = (placeholder(np.float32, [2, 3]) for _ in range(2 + len(update.slots)))
    results = update.apply(weight, g, placeholder(float), slots, constant(0))
    return all(node.kind in PRIMITIVES for node in nodes_of(results))
