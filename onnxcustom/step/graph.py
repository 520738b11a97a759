"""One whole training step as a graph: from the state and a batch to the next state."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from onnxcustom.autodiff.rules.arithmetic import nonzero
from onnxcustom.data.rows import Arrays
from onnxcustom.graph import Value, constant, op, placeholder
from onnxcustom.graph.builder import nodes_of
from onnxcustom.graph.control import branch
from onnxcustom.graph.rewriting import substitute
from onnxcustom.graph.tensors import cast, mask, total, zeros_like
from onnxcustom.passes.simplify import ELEMENTWISE
from onnxcustom.step.buffers import Group, grouped, single
from onnxcustom.step.objective import Gradient, add_up
from onnxcustom.training.updates import BaseLearningUpdate

STEP, RANDOM_KEY = "optimizer.step", "dropout.key"
AVERAGE, AVERAGE_COUNT = "average", "average.count"
SCHEDULE = "schedule."
APPLY = "apply"
"""With gradient accumulation, the input that says whether this batch is the last of its update."""
_SCALE, _GOOD_STEPS, _MASS = "loss_scale.value", "loss_scale.good_steps", "accumulated.weight"
_FIRST_SCALE, _STEPS_TO_GROW = 2.0**16, 2000  # as in torch.amp.GradScaler
Values = dict[str, Value]


class Step:
    """The forward pass, the gradient, the schedule and the update, as values.

    The state is held in buffers, each named after the first tensor of its group. With `packed`,
    small weights share buffers; otherwise every tensor has its own.
    """

    def __init__(self, gradient: Gradient, seed: int, *, packed: bool) -> None:
        self.gradient, self.settings = gradient, gradient.settings
        self.data = dict(gradient.objective.data)
        self.groups: dict[str, Group] = {}
        self.state: Values = {}
        self.defaults: Arrays = {}
        """The first value of the tensors that do not start at zero."""
        if packed and _is_elementwise(self.settings.update):
            # First layer first. The runtime starts from the last result, so it then updates each
            # layer as soon as it has the gradient, and can free what that was computed from.
            names = sorted(gradient.weights, key=lambda name: -gradient.gradients[name].born)
            self._weights = grouped({name: gradient.weights[name] for name in names})
        else:
            self._weights = [single(name, weight) for name, weight in gradient.weights.items()]
        self._statistics = [single(name, value) for name, value in gradient.statistics.items()]
        bound = self._declare(seed)
        following, metrics = self._advance()
        values = substitute([*following.values(), *metrics.values()], bound)
        self.next = self.state | dict(zip(following, values))
        self.metrics = dict(zip(metrics, values[len(following) :]))
        """The objective as "loss", and the mean and the mass of each term."""

    def _add(self, group: Group) -> Value:
        self.groups[group.name] = group
        self.state[group.name] = group.placeholder()
        return self.state[group.name]

    def _add_scalar(self, name: str, first: np.ndarray | np.generic) -> Value:
        self.defaults[name] = np.asarray(first)
        return self._add(single(name, self.defaults[name]))

    def _declare(self, seed: int) -> dict[Value, Value]:
        """Make the state, and say which of its values stands for each input of the gradient."""
        gradient, settings = self.gradient, self.settings
        inputs = gradient.weights | gradient.statistics
        stored = gradient.objective.network.source.arrays
        self.defaults |= {name: stored[name] for name in inputs}
        bound = dict(gradient.closed)
        for group in (*self._weights, *self._statistics):
            bound |= {inputs[name]: part for name, part in group.split(self._add(group)).items()}
            if settings.average is not None:
                self._add(group.suffixed(AVERAGE))
        for group in self._weights:
            for slot in (*settings.update.slots, *["accumulated"] * (settings.accumulate > 1)):
                self._add(group.suffixed(slot))
        self._add_scalar(STEP, np.int64(0))
        for name, first in settings.schedule.start().items():
            self._add_scalar(SCHEDULE + name, first)
        if settings.average is not None:
            self._add_scalar(AVERAGE_COUNT, np.int64(0))
        if settings.accumulate > 1:
            self._add_scalar(_MASS, np.float64(0))
        if gradient.is_random:
            bound[gradient.key] = self._add_scalar(RANDOM_KEY, np.int64(seed))
        if gradient.scale is not None:
            bound[gradient.scale] = self._add_scalar(_SCALE, np.float32(_FIRST_SCALE))
            self._add_scalar(_GOOD_STEPS, np.int64(0))
        return bound

    def rate(self, state: Mapping[str, Value]) -> Value:
        """The learning rate of the next update from this state."""
        schedule = self.settings.schedule
        own = {name: state[SCHEDULE + name] for name in schedule.start()}
        return schedule.graph(step=state[STEP], **own)["rate"]

    def _advance(self) -> tuple[Values, Values]:
        gradient = self.gradient
        penalty, pulls = gradient.penalty()
        loss = gradient.loss if penalty is None else add_up([gradient.loss, penalty])
        metrics = {"loss": loss}
        for name, mean in gradient.losses.items():
            metrics |= {f"mean.{name}": mean, f"mass.{name}": gradient.objective.masses[name]}
        following = dict(gradient.next_statistics)
        if gradient.is_random:
            following[RANDOM_KEY] = self.state[RANDOM_KEY] + 1

        def finish(gradients: Values) -> Values:
            if gradient.scale is None:
                return self._update(gradients, following)
            return self._update_unless_overflowed(gradients, following)

        if self.settings.accumulate > 1:
            return following | self._accumulate(pulls, finish), metrics
        gradients = {k: g + pulls[k] if k in pulls else g for k, g in gradient.gradients.items()}
        return following | finish({g.name: g.join(gradients) for g in self._weights}), metrics

    def _update(self, gradients: Values, statistics: Values) -> Values:
        settings, state = self.settings, self.state
        if settings.clip_norm is not None:
            norm = op.Sqrt(add_up(op.ReduceSumSquare(g, keepdims=0) for g in gradients.values()))
            factor = op.Min(settings.clip_norm / (norm + 1e-6), 1)
            gradients = {name: g * cast(factor, g.dtype) for name, g in gradients.items()}
        rate, following = self.rate(state), {STEP: state[STEP] + 1}
        for name, g in gradients.items():
            slots = [f"{name}.{slot}" for slot in settings.update.slots]
            results = settings.update.apply(
                state[name], g, rate, [state[s] for s in slots], state[STEP]
            )
            following.update(zip([name, *slots], results))
        if settings.average is not None and settings.average.start_epoch is None:
            count, newest = state[AVERAGE_COUNT], statistics | following
            for group in (*self._weights, *self._statistics):
                name = f"{group.name}.{AVERAGE}"
                following[name] = settings.average.apply(state[name], newest[group.name], count)
            following[AVERAGE_COUNT] = count + 1
        return following

    def _update_unless_overflowed(self, gradients: Values, statistics: Values) -> Values:
        """Dynamic loss scaling: halve the scale on overflow, and double it after a quiet spell."""
        is_finite = op.Equal(add_up(total(g) for g in gradients.values()) * 0, 0)
        scale, good = self.state[_SCALE], (self.state[_GOOD_STEPS] + 1) * cast(is_finite, np.int64)
        factor = op.Where(is_finite, 1 + mask(good >= _STEPS_TO_GROW, scale), 0.5)
        scaling = {_SCALE: scale * factor, _GOOD_STEPS: op.Mod(good, _STEPS_TO_GROW)}
        return scaling | self._if(is_finite, lambda: self._update(gradients, statistics), {})

    def _accumulate(self, pulls: Values, finish: Callable[[Values], Values]) -> Values:
        """Sum the batches' gradients, each by its weight, and update with their mean."""
        terms, masses = self.gradient.objective.terms, self.gradient.objective.masses
        if len(terms) > 1 and any(term.mask is not None for term in terms.values()):
            raise ValueError(
                "accumulate cannot be combined with several losses that ignore labels."
            )
        mass = next(iter(masses.values()))
        sums = {_MASS: self.state[_MASS] + cast(mass, float)}
        for group in self._weights:
            name, g = f"{group.name}.accumulated", group.join(self.gradient.gradients)
            sums[name] = self.state[name] + g * cast(mass, g.dtype)
        weights = self.gradient.weights
        pulls = (
            {name: pulls.get(name, zeros_like(w)) for name, w in weights.items()} if pulls else {}
        )

        def flush() -> Values:
            gradients = {}
            for group in self._weights:
                g = sums[f"{group.name}.accumulated"] * cast(1 / nonzero(sums[_MASS]), group.dtype)
                gradients[group.name] = g + group.join(pulls) if pulls else g
            return finish(gradients) | {name: zeros_like(value) for name, value in sums.items()}

        self.data[APPLY] = placeholder(bool)
        return self._if(self.data[APPLY], flush, sums)

    def _if(self, condition: Value, change: Callable[[], Values], otherwise: Values) -> Values:
        """The state as `change` makes it; or else as it was, but for `otherwise`."""
        changed: Values = {}

        def then() -> list[Value]:
            changed.update(change())
            return list(changed.values())

        results = branch(condition, then, lambda: [(self.state | otherwise)[k] for k in changed])
        return dict(zip(changed, results))

    def start(self, known: Mapping[str, np.ndarray]) -> Arrays:
        """The state by tensor: what is `known` of it, and first values for the rest."""
        arrays = {}
        for group in self.groups.values():
            for name, shape in group.shapes.items():
                array = known.get(name, self.defaults.get(name))
                arrays[name] = np.zeros(shape, group.dtype) if array is None else array
        return arrays


def _is_elementwise(update: BaseLearningUpdate) -> bool:
    """Whether a rule treats each element alone, unlike one that takes the norm of a layer."""
    weight, g, *slots = (placeholder(np.float32, [2, 3]) for _ in range(2 + len(update.slots)))
    results = update.apply(weight, g, placeholder(float), slots, constant(0))
    return all(node.op_type in ELEMENTWISE for node in nodes_of(results))
