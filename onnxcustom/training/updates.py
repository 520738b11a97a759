"""Weight updates. They and their defaults agree with ``torch.optim``."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from onnxcustom.graph import Value, op, placeholder
from onnxcustom.graph.tensors import cast
from onnxcustom.runtime import OrtValue, Tensor
from onnxcustom.runtime.buffers import dtype_of, shape_of, upload
from onnxcustom.training.base import BaseLearningOnnx, as_tensor

State = dict[str, OrtValue]


class BaseLearningUpdate(BaseLearningOnnx):
    """An update rule. A subclass names its `slots` and writes `update`.

    Examples
    --------
    >>> import numpy as np
    >>> from onnxcustom.training import SGD
    >>> sgd = SGD(momentum=0.5)
    >>> state = sgd.start(np.array([1.0, 2.0]))
    >>> for _ in range(2):
    ...     state = sgd(state, gradient=np.array([1.0, -1.0]), rate=0.5)
    >>> state["weight"].numpy().tolist()
    [-0.25, 3.25]
    """

    slots: Sequence[str] = ()
    """What the rule remembers for each weight: tensors of its shape, which start at zero."""

    def update(self, *args: Any, **kwargs: Any) -> Value | Sequence[Value]:
        """``update(weight, g, rate, *slots)``: the next weight, then the next value of each slot.

        A rule with a parameter called ``step`` also gets the number of this update, counted from
        1, as a float64 scalar.
        """
        raise NotImplementedError

    def apply(
        self, weight: Value, g: Value, rate: Value, slots: Sequence[Value], done: Value
    ) -> list[Value]:
        """`update`, after `done` earlier ones."""
        counts = "step" in inspect.signature(self.update).parameters
        step = {"step": cast(done, float) + 1} if counts else {}
        results = self.update(weight, g, cast(rate, weight.dtype), *slots, **step)
        results = [results] if isinstance(results, Value) else list(results)
        if len(results) != 1 + len(slots):
            raise TypeError(f"{self!r}.update must return the weight and each of {self.slots}.")
        return results

    def start(self, weight: Tensor) -> State:
        """The state of one weight: a copy of it as ``"weight"``, its slots, and ``"step"``."""
        array = np.asarray(weight.numpy() if isinstance(weight, OrtValue) else weight)
        zeros = dict.fromkeys(self.slots, np.zeros_like(array))
        state = {"weight": array, **zeros, "step": np.zeros((), np.int64)}
        return {name: upload(value, self._cache.device) for name, value in state.items()}

    def __call__(
        self, state: State, gradient: Tensor, rate: Tensor | float, *, out: State | None = None
    ) -> State:
        """The state after one update. `out` is a second state from `start`, to write into."""
        gradient = as_tensor(gradient, dtype_of(state["weight"]))
        if (found := shape_of(gradient)) != (shape := shape_of(state["weight"])):
            raise ValueError(f"the gradient has the shape {found}, but the weight has {shape}.")
        inputs = {**state, "gradient": gradient, "rate": as_tensor(rate, float)}
        buffers = {f"{name}_next": value for name, value in (out or {}).items()}
        results = self._run(self.graph, inputs, buffers)
        return {name: results[f"{name}_next"] for name in state}

    def graph(self, **inputs: Value) -> Mapping[str, Value]:
        slots, step = [inputs[slot] for slot in self.slots], inputs["step"]
        results = self.apply(inputs["weight"], inputs["gradient"], inputs["rate"], slots, step)
        names = ("weight", *self.slots, "step")
        return {f"{name}_next": value for name, value in zip(names, [*results, step + 1])}

    def example_inputs(self, dtype: Any) -> dict[str, Value]:
        tensors = {name: placeholder(dtype, ["N"]) for name in ("weight", *self.slots, "gradient")}
        return {**tensors, "step": placeholder(np.int64), "rate": placeholder(float)}


@dataclass(repr=False, eq=False)
class SGD(BaseLearningUpdate):
    """Step against the gradient, or against a decaying sum of gradients."""

    momentum: float = 0
    nesterov: bool = False
    limits: ClassVar = {"momentum": "[0, 1)"}

    @property
    def slots(self) -> Sequence[str]:  # type: ignore[override]
        return ("velocity",) if self.momentum else ()

    def update(
        self, weight: Value, g: Value, rate: Value, velocity: Value | None = None
    ) -> Sequence[Value]:
        if velocity is None:
            return [weight - rate * g]
        velocity = self.momentum * velocity + g
        direction = g + self.momentum * velocity if self.nesterov else velocity
        return weight - rate * direction, velocity


@dataclass(repr=False, eq=False)
class Adam(BaseLearningUpdate):
    """Step along a running mean of the gradient, divided by its running root mean square."""

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    limits: ClassVar = {"beta1": "[0, 1)", "beta2": "[0, 1)", "epsilon": "(0, inf)"}
    slots = ("sum", "squares")

    def update(
        self, weight: Value, g: Value, rate: Value, sum_: Value, squares: Value, step: Value
    ) -> Sequence[Value]:
        # Decaying sums instead of means: their scales go into scalars, which saves four passes.
        sum_, squares = self.beta1 * sum_ + g, self.beta2 * squares + g * g
        to_mean = (1 - self.beta1) / (1 - self.beta1**step)
        to_root = op.Sqrt((1 - self.beta2) / (1 - self.beta2**step))
        scale, epsilon = (cast(v / to_root, weight.dtype) for v in (to_mean, self.epsilon))
        return weight - sum_ / (op.Sqrt(squares) + epsilon) * (rate * scale), sum_, squares


@dataclass(repr=False, eq=False)
class AdamW(Adam):
    """`Adam`, after shrinking every weight, biases included, by ``rate * weight_decay``."""

    weight_decay: float = 0.01
    limits: ClassVar = Adam.limits | {"weight_decay": "[0, inf)"}

    def update(
        self, weight: Value, g: Value, rate: Value, sum_: Value, squares: Value, step: Value
    ) -> Sequence[Value]:
        return super().update(weight * (1 - rate * self.weight_decay), g, rate, sum_, squares, step)


@dataclass(repr=False, eq=False)
class RMSprop(BaseLearningUpdate):
    """Divide each step by a running root mean square of the gradient."""

    decay: float = 0.99
    epsilon: float = 1e-8
    limits: ClassVar = {"decay": "[0, 1)", "epsilon": "(0, inf)"}
    slots = ("square",)

    def update(self, weight: Value, g: Value, rate: Value, square: Value) -> Sequence[Value]:
        square = self.decay * square + (1 - self.decay) * g * g
        return weight - rate * g / (op.Sqrt(square) + self.epsilon), square


@dataclass(repr=False, eq=False)
class Adagrad(BaseLearningUpdate):
    """Divide each step by the root of the sum of all squared gradients so far."""

    epsilon: float = 1e-10
    limits: ClassVar = {"epsilon": "(0, inf)"}
    slots = ("squares",)

    def update(self, weight: Value, g: Value, rate: Value, squares: Value) -> Sequence[Value]:
        squares = squares + g * g
        return weight - rate * g / (op.Sqrt(squares) + self.epsilon), squares
