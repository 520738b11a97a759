"""What happens between the gradient and the next state, as a chain of transforms.

Each declares the buffers that it keeps, and hands the gradients on to the rest of the chain.
Gradients go by the key of their weights' buffer.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from onnxcustom.autodiff.rules.arithmetic import nonzero
from onnxcustom.graph import Value, Values, op
from onnxcustom.graph.control import branch
from onnxcustom.graph.tensors import cast, mask, total, zeros_like
from onnxcustom.runtime.buffers import download
from onnxcustom.step.buffers import Buffer
from onnxcustom.step.groups import WeightGroup
from onnxcustom.step.objective import add_up
from onnxcustom.step.state import (
    ACCUMULATED,
    ACCUMULATED_MASS,
    AVERAGE,
    AVERAGE_COUNT,
    FIT_ORIGIN,
    FIT_SPAN,
    GOOD_STEPS,
    LOSS_SCALE,
    SCHEDULE,
    UPDATES,
    Key,
    State,
)
from onnxcustom.training import BaseLearningAverage

Rest = Callable[[Values, Values], Values]
"""The rest of a chain: from the state and the gradients to the buffers that change."""

_FIRST_SCALE, _STEPS_TO_GROW = 2.0**16, 2000  # as in torch.amp.GradScaler


class Transform:
    def declare(self) -> list[Buffer]:
        """List the state that it keeps."""
        return []

    def apply(self, state: Values, gradients: Values, rest: Rest) -> Values:
        """Build the next value of each buffer that it, or the rest of the chain, changes."""
        raise NotImplementedError


def chain(transforms: Sequence[Transform], state: Values, gradients: Values) -> Values:
    if not transforms:
        return {}
    return transforms[0].apply(state, gradients, partial(chain, transforms[1:]))


@dataclass
class Accumulate(Transform):
    """Sums the batches' gradients, each by its mass, and passes on their mean after the last."""

    weights: Sequence[Buffer]
    mass: Value
    is_last: Value

    def declare(self) -> list[Buffer]:
        sums = [buffer.for_role(ACCUMULATED) for buffer in self.weights]
        return [*sums, Buffer.holding({ACCUMULATED_MASS: np.float64(0)})]

    def apply(self, state: Values, gradients: Values, rest: Rest) -> Values:
        mass = state[ACCUMULATED_MASS] + cast(self.mass, float)
        sums = {
            key: state[Key(key.weight, ACCUMULATED)] + g * cast(self.mass, g.dtype)
            for key, g in gradients.items()
        }
        kept = {ACCUMULATED_MASS: mass} | {Key(k.weight, ACCUMULATED): g for k, g in sums.items()}

        def flush() -> Values:
            means = {key: g * cast(1 / nonzero(mass), g.dtype) for key, g in sums.items()}
            return rest(state, means) | {key: zeros_like(value) for key, value in kept.items()}

        return _only_if(self.is_last, flush, state | kept)


@dataclass
class Penalise(Transform):
    """Adds the gradient of the penalty, for the buffers that have one."""

    pulls: Values
    starts: Sequence[Buffer] = ()
    """What the penalty measures the weights from, if not zero. No step changes them."""

    def declare(self) -> list[Buffer]:
        return list(self.starts)

    def apply(self, state: Values, gradients: Values, rest: Rest) -> Values:
        return rest(state, gradients | {k: gradients[k] + pull for k, pull in self.pulls.items()})


class OverflowGuard(Transform):
    """Skips an update that overflowed, and halves the loss scale. A quiet spell doubles it."""

    def declare(self) -> list[Buffer]:
        scale = Buffer.holding({LOSS_SCALE: np.float32(_FIRST_SCALE)})
        return [scale, Buffer.holding({GOOD_STEPS: np.int64(0)})]

    def apply(self, state: Values, gradients: Values, rest: Rest) -> Values:
        is_finite = op.Equal(add_up(total(g) for g in gradients.values()) * 0, 0)
        scale, good = state[LOSS_SCALE], (state[GOOD_STEPS] + 1) * cast(is_finite, np.int64)
        factor = op.Where(is_finite, 1 + mask(good >= _STEPS_TO_GROW, scale), 0.5)
        scaling = {LOSS_SCALE: scale * factor, GOOD_STEPS: op.Mod(good, _STEPS_TO_GROW)}
        return scaling | _only_if(is_finite, lambda: rest(state, gradients), state)


@dataclass
class Rescale(Transform):
    """Gives the gradients by the weights over their scales, which is what `Update` moves."""

    scales: State

    def apply(self, state: Values, gradients: Values, rest: Rest) -> Values:
        return rest(state, gradients | {k: gradients[k] * s for k, s in self.scales.items()})


@dataclass
class Clip(Transform):
    """Scales all the gradients down, if their joint norm is above a limit."""

    limit: float
    shares: State
    """For the buffers that hold copies of one tensor, the factors that count it once."""

    def apply(self, state: Values, gradients: Values, rest: Rest) -> Values:
        counted = gradients | {k: gradients[k] * share for k, share in self.shares.items()}
        norm = op.Sqrt(add_up(op.ReduceSumSquare(g, keepdims=0) for g in counted.values()))
        factor = op.Min(self.limit / (norm + 1e-6), 1)
        return rest(state, {key: g * cast(factor, g.dtype) for key, g in gradients.items()})


@dataclass
class Update(Transform):
    """Moves the weights of one group, which lie in these buffers, by its rule and at its rate."""

    group: WeightGroup
    weights: Sequence[Buffer]
    scales: State
    """For the buffers that take relative steps: the rule moves their weights over these."""

    @property
    def watched(self) -> dict[str, Key]:
        """The state of a schedule that watches the loss, by the schedule's own names."""
        prefix = f"{SCHEDULE}[{self.group.name}]" if self.group.name else SCHEDULE
        return {name: Key("", f"{prefix}.{name}") for name in self.group.schedule.start()}

    def declare(self) -> list[Buffer]:
        slots, first = self.group.update.slots, self.group.schedule.start()
        span = (FIT_ORIGIN, FIT_SPAN) if self.group.schedule.spans_fit else ()
        return [
            *(buffer.for_role(slot) for buffer in self.weights for slot in slots),
            *(Buffer.holding({key: first[name]}) for name, key in self.watched.items()),
            *(Buffer.holding({key: np.int64(0)}) for key in span),
        ]

    def rate(self, state: Mapping[Key, Value]) -> Value:
        """Build the learning rate of the next update from this state."""
        own = {name: state[key] for name, key in self.watched.items()}
        step = state[UPDATES]
        if self.group.schedule.spans_fit:
            step, own["span"] = step - state[FIT_ORIGIN], state[FIT_SPAN]
        return self.group.schedule.graph(step=step, **own)["rate"]

    def apply(self, state: Values, gradients: Values, rest: Rest) -> Values:
        update, rate = self.group.update, self.rate(state)
        done = state[UPDATES] + self.group.earlier if self.group.earlier else state[UPDATES]
        moved: Values = {}
        for key in (buffer.key for buffer in self.weights):
            slots = [Key(key.weight, slot) for slot in update.slots]
            kept = [state[slot] for slot in slots]
            scale = self.scales.get(key)
            weight = state[key] if scale is None else state[key] / scale
            results = update.apply(weight, gradients[key], rate, kept, done)
            results[0] = results[0] if scale is None else results[0] * scale
            moved.update(zip([key, *slots], results))
        return moved | rest(state | moved, gradients)

    def observed(self, loss: float, state: State) -> State:
        """Compute the `watched` state after an epoch that ended with this loss."""
        watched = self.watched
        following = self.group.schedule.observe(loss, {n: state[k] for n, k in watched.items()})
        return {watched[name]: download(value) for name, value in following.items()}


class Count(Transform):
    """Counts the updates, for schedules and for rules that correct a bias."""

    def declare(self) -> list[Buffer]:
        return [Buffer.holding({UPDATES: np.int64(0)})]

    def apply(self, state: Values, gradients: Values, rest: Rest) -> Values:
        return {UPDATES: state[UPDATES] + 1} | rest(state, gradients)


@dataclass
class Average(Transform):
    """Takes the newest weights and statistics into their averages: after each step, or epoch."""

    average: BaseLearningAverage
    tensors: Sequence[Buffer]

    def declare(self) -> list[Buffer]:
        averages = [buffer.for_role(AVERAGE) for buffer in self.tensors]
        return [*averages, Buffer.holding({AVERAGE_COUNT: np.int64(0)})]

    def apply(self, state: Values, gradients: Values, rest: Rest) -> Values:
        if self.average.start_epoch is not None:
            return rest(state, gradients)
        count, averages = state[AVERAGE_COUNT], {}
        for buffer in self.tensors:
            key = Key(buffer.key.weight, AVERAGE)
            averages[key] = self.average.apply(state[key], state[buffer.key], count)
        return averages | {AVERAGE_COUNT: count + 1} | rest(state, gradients)

    def is_due(self, epoch: int) -> bool:
        """Tell whether `after_epoch` has to follow this epoch, counted from 1."""
        return self.average.start_epoch is not None and epoch >= self.average.start_epoch

    def after_epoch(self, state: State) -> State:
        count = state[AVERAGE_COUNT]
        averages: State = {AVERAGE_COUNT: count + 1}
        for key in (key for buffer in self.tensors for key in buffer.shapes):
            own, newest = Key(key.weight, AVERAGE), state[key]
            result = self.average(state[own].ravel(), newest.ravel(), count)
            averages[own] = download(result).reshape(newest.shape)
        return averages


def _only_if(condition: Value, change: Callable[[], Values], otherwise: Values) -> Values:
    """Apply `change` to the buffers if the condition holds, and else take `otherwise`."""
    changed: Values = {}

    def then() -> list[Value]:
        changed.update(change())
        return list(changed.values())

    results = branch(condition, then, lambda: [otherwise[key] for key in changed])
    return dict(zip(changed, results))
