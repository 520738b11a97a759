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
from onnxcustom.runtime.buffers import peek, upload
from onnxcustom.training.base import BaseLearningOnnx, as_tensor, check_patterns
from onnxcustom.training.operands import as_floats, like_weight

State = dict[str, OrtValue]
_RESERVED = ("weight", "gradient", "rate", "step", "average", "accumulated")
"""What else is kept for a weight, alone or in the step. A slot of that name would share it."""


class BaseLearningUpdate(BaseLearningOnnx):
    """An update rule. A subclass names its `slots` and writes `update`.

    Examples
    --------
    >>> from onnxcustom.training import BaseLearningUpdate
    >>> class Momentum(BaseLearningUpdate):
    ...     slots = ("velocity",)
    ...     def update(self, weight, g, rate, velocity):
    ...         velocity = 0.5 * velocity + g
    ...         return weight - rate * velocity, velocity
    >>> update = Momentum()
    >>> state = update.start([1.0, 2.0])
    >>> for _ in range(2):
    ...     state = update(state, gradient=[1.0, -1.0], rate=0.5)
    >>> state["weight"].numpy().tolist()
    [-0.25, 3.25]
    """

    slots: Sequence[str] = ()
    """What the rule remembers for each weight: tensors of its shape, which start at zero.

    The names "weight", "gradient", "rate", "step", "average" and "accumulated" are taken.
    """

    def check(self) -> None:
        super().check()
        slots = self.slots
        if isinstance(slots, str) or len({*slots} - {*_RESERVED}) != len(slots):
            raise ValueError(
                f"{type(self).__name__}'s slots must be a tuple of different names, other than "
                f"{_RESERVED}, not {slots!r}."
            )

    def update(self, *args: Any, **kwargs: Any) -> Value | Sequence[Value]:
        """The next weight, then the next value of each slot.

        Write it as ``update(self, weight, g, rate, *slots)``, where ``g`` is the gradient and each
        argument is a graph value. A rule with a parameter called ``step`` also gets the number of
        this update, counted from 1, as a float64 scalar.
        """
        raise NotImplementedError

    def slot_units(self) -> dict[str, float]:
        """For each slot whose scale depends on a setting, the factor that takes that scale out.

        With it, an estimator converts the slot when the setting changes between calls.
        """
        return {}

    def apply(
        self, weight: Value, g: Value, rate: Value, slots: Sequence[Value], done: Value
    ) -> list[Value]:
        """`update`, after `done` earlier ones."""
        counts = "step" in inspect.signature(self.update).parameters
        step = {"step": cast(done, float) + 1} if counts else {}
        results = self.update(weight, g, cast(rate, weight.dtype), *slots, **step)
        results = [results] if isinstance(results, Value) else list(results)
        if len(results) != 1 + len(slots) or not all(_may_fit(v, weight) for v in results):
            raise TypeError(
                f"{self!r}.update must return the weight and each of {self.slots}, all in the "
                f"weight's shape, not {results}."
            )
        return results

    def start(self, weight: Tensor) -> State:
        """The state of one weight: a copy of it as ``"weight"``, its slots, and ``"step"``."""
        weight = as_floats("weight", weight)
        array = peek(weight) if isinstance(weight, OrtValue) else weight
        zeros = dict.fromkeys(self.slots, np.zeros_like(array))
        state = {"weight": array, **zeros, "step": np.zeros((), np.int64)}
        return {name: upload(value, self._cache.device) for name, value in state.items()}

    def __call__(
        self, state: State, gradient: Tensor, rate: Tensor | float, *, out: State | None = None
    ) -> State:
        """The state after one update.

        Parameters
        ----------
        state : dict of OrtValue
            From `start`, or from the last call. It is not changed.
        gradient : array or OrtValue
            In the weight's shape.
        rate : float or OrtValue
            The learning rate of this update.
        out : dict of OrtValue, optional
            A second state from `start`, to write into.

        Returns
        -------
        dict of OrtValue
        """
        if state.keys() != {"weight", *self.slots, "step"}:
            raise ValueError(f"the state has {list(state)}, so it is not from {self!r}.start.")
        gradient = like_weight("gradient", gradient, state["weight"])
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


def _may_fit(result: Value, weight: Value) -> bool:
    return result.type.shape is None or result.rank == weight.rank


@dataclass(repr=False, eq=False)
class SGD(BaseLearningUpdate):
    """Step against the gradient, or against a decaying sum of gradients.

    Parameters
    ----------
    momentum : float in [0, 1), default=0
        The share of the sum that each step keeps.
    nesterov : bool, default=False
        Whether to look one step ahead. Without momentum it changes nothing.

    Examples
    --------
    >>> from onnxcustom.training import SGD
    >>> update = SGD(momentum=0.9, nesterov=True)
    >>> state = update(update.start([1.0, 1.0]), gradient=[0.5, -20.0], rate=0.1)
    >>> state["weight"].numpy().round(3).tolist()
    [0.905, 4.8]
    """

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
    """Step along a running mean of the gradient, divided by its running root mean square.

    Its slots are those means over ``1 - beta1`` and ``1 - beta2``. An estimator converts them when
    a beta changes between calls; a hand-written loop has to do so itself.

    Parameters
    ----------
    beta1 : float in [0, 1), default=0.9
        The decay of the mean.
    beta2 : float in [0, 1), default=0.999
        The decay of the mean square.
    epsilon : float, default=1e-8
        Added to the root, to keep it from zero.

    Examples
    --------
    >>> from onnxcustom.training import Adam
    >>> update = Adam()
    >>> state = update(update.start([1.0, 1.0]), gradient=[0.5, -20.0], rate=0.1)
    >>> state["weight"].numpy().round(3).tolist()
    [0.9, 1.1]
    """

    beta1: float = 0.9
    beta2: float = 0.999
    epsilon: float = 1e-8
    limits: ClassVar = {"beta1": "[0, 1)", "beta2": "[0, 1)", "epsilon": "(0, inf)"}
    slots = ("sum", "squares")

    def slot_units(self) -> dict[str, float]:
        """What turns each decaying sum into the running mean that it stands for."""
        return dict(zip(self.slots, [1 - self.beta1, 1 - self.beta2]))

    def update(
        self, weight: Value, g: Value, rate: Value, sum_: Value, squares: Value, step: Value
    ) -> Sequence[Value]:
        # Decaying sums instead of means: their scales go into scalars, which saves four passes.
        # Large weights are not cut into pieces that fit the cache: that gains 3% of a step at most.
        to_mean = (1 - self.beta1) / (1 - self.beta1**step)
        to_root = op.Sqrt((1 - self.beta2) / (1 - self.beta2**step))
        scale, epsilon = (cast(v / to_root, weight.dtype) for v in (to_mean, self.epsilon))
        squares = self.beta2 * squares + g * g
        root = op.Sqrt(squares) + epsilon
        sum_ = self.beta1 * sum_ + g  # in this order, two temporaries are alive at once, not three
        return weight - sum_ / root * (rate * scale), sum_, squares


@dataclass(repr=False, eq=False)
class AdamW(Adam):
    """`Adam`, after shrinking each weight by ``rate * weight_decay``; by default biases too.

    Parameters
    ----------
    beta1 : float in [0, 1), default=0.9
        The decay of the mean.
    beta2 : float in [0, 1), default=0.999
        The decay of the mean square.
    epsilon : float, default=1e-8
        Added to the root, to keep it from zero.
    weight_decay : float, default=0.01
        The share of each weight that a step takes away, at a rate of 1.
    exclude : str or list of str, optional
        The weights that do not decay, such as ``["*.bias", "*norm*"]``. They are names or patterns,
        as in an estimator's ``frozen``. A direct call has no names, so there every weight decays.

    Examples
    --------
    >>> from onnxcustom.training import AdamW
    >>> update = AdamW(weight_decay=0.5)
    >>> state = update(update.start([1.0, 1.0]), gradient=[0.5, -20.0], rate=0.1)
    >>> state["weight"].numpy().round(3).tolist()
    [0.85, 1.05]
    """

    weight_decay: float = 0.01
    exclude: str | Sequence[str] | None = None
    limits: ClassVar = Adam.limits | {"weight_decay": "[0, inf)"}

    def check(self) -> None:
        super().check()
        check_patterns("AdamW's exclude", self.exclude)

    def update(
        self, weight: Value, g: Value, rate: Value, sum_: Value, squares: Value, step: Value
    ) -> Sequence[Value]:
        if self.weight_decay:
            weight = weight * (1 - rate * self.weight_decay)
        return super().update(weight, g, rate, sum_, squares, step)


@dataclass(repr=False, eq=False)
class RMSprop(BaseLearningUpdate):
    """Divide each step by a running root mean square of the gradient.

    Parameters
    ----------
    decay : float in [0, 1), default=0.99
        The decay of the mean square, which PyTorch calls ``alpha``.
    epsilon : float, default=1e-8
        Added to the root, to keep it from zero.

    Examples
    --------
    >>> from onnxcustom.training import RMSprop
    >>> update = RMSprop(decay=0.75)
    >>> state = update(update.start([1.0, 1.0]), gradient=[0.5, -20.0], rate=0.1)
    >>> state["weight"].numpy().round(3).tolist()
    [0.8, 1.2]
    """

    decay: float = 0.99
    epsilon: float = 1e-8
    limits: ClassVar = {"decay": "[0, 1)", "epsilon": "(0, inf)"}
    slots = ("square",)

    def update(self, weight: Value, g: Value, rate: Value, square: Value) -> Sequence[Value]:
        square = self.decay * square + (1 - self.decay) * g * g
        return weight - rate * g / (op.Sqrt(square) + self.epsilon), square


@dataclass(repr=False, eq=False)
class Adagrad(BaseLearningUpdate):
    """Divide each step by the root of the sum of all squared gradients so far.

    Parameters
    ----------
    epsilon : float, default=1e-10
        Added to the root, to keep it from zero.

    Examples
    --------
    >>> from onnxcustom.training import Adagrad
    >>> update = Adagrad()
    >>> state = update(update.start([1.0, 1.0]), gradient=[0.5, -20.0], rate=0.1)
    >>> state["weight"].numpy().round(3).tolist()
    [0.9, 1.1]
    """

    epsilon: float = 1e-10
    limits: ClassVar = {"epsilon": "(0, inf)"}
    slots = ("squares",)

    def update(self, weight: Value, g: Value, rate: Value, squares: Value) -> Sequence[Value]:
        squares = squares + g * g
        return weight - rate * g / (op.Sqrt(squares) + self.epsilon), squares
