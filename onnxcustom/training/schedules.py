"""Learning rates. A step is one update of the weights, and steps count from 0."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Real
from typing import Any, ClassVar

import numpy as np

from onnxcustom.graph import Value, constant, op, placeholder
from onnxcustom.graph.tensors import cast, mask
from onnxcustom.runtime import OrtValue, Tensor
from onnxcustom.training.base import BaseLearningOnnx, as_tensor, check_number

_RATE = {"rate": "[0, inf)"}


class BaseLearningRate(BaseLearningOnnx):
    """A schedule. A subclass writes `rate_at`.

    Examples
    --------
    >>> from onnxcustom.training import Step
    >>> halving = Step(rate=1.0, steps=10, gamma=0.5)
    >>> [float(halving(step).numpy()) for step in (0, 9, 10, 25)]
    [1.0, 1.0, 0.5, 0.25]
    """

    def rate_at(self, step: Value, **state: Value) -> Value:
        """The rate, from the number of updates so far. All are float64 scalars."""
        raise NotImplementedError

    def start(self) -> dict[str, np.ndarray]:
        """The first state of a schedule that watches the loss; most have none."""
        return {}

    def next_state(self, loss: Value, **state: Value) -> Mapping[str, Value]:
        """The state after an epoch that ended with this loss."""
        return state

    def __call__(
        self,
        step: Tensor | int,
        state: Mapping[str, Tensor] | None = None,
        *,
        out: OrtValue | None = None,
    ) -> OrtValue:
        """The rate after `step` updates."""
        inputs = {"step": as_tensor(step, np.int64), **(self.start() if state is None else state)}
        return self._run(self.graph, inputs, None if out is None else {"rate": out})["rate"]

    def observe(self, loss: Tensor | float, state: Mapping[str, Tensor]) -> dict[str, OrtValue]:
        """Run `next_state`."""
        results = self._run(self._observing, {"loss": as_tensor(loss), **state}) if state else {}
        return {name: results[f"{name}_next"] for name in state}

    def _observing(self, loss: Value, **state: Value) -> Mapping[str, Value]:
        return {f"{k}_next": v for k, v in self.next_state(cast(loss, float), **state).items()}

    def graph(self, **inputs: Value) -> Mapping[str, Value]:
        rate = self.rate_at(cast(inputs.pop("step"), float), **inputs)
        return {"rate": rate if isinstance(rate, Value) else constant(rate, float)}

    def example_inputs(self, dtype: Any) -> dict[str, Value]:
        return {"step": placeholder(np.int64)} | {name: placeholder(float) for name in self.start()}


def as_schedule(setting: str, value: Any) -> BaseLearningRate:
    """The schedule that a parameter holds, or a constant one from its number, checked."""
    if isinstance(value, Real):
        check_number(setting, value, _RATE["rate"])
        return Constant(float(value))
    if not isinstance(value, BaseLearningRate):
        raise ValueError(f"{setting} must be a number or a BaseLearningRate object, not {value!r}.")
    value.check()
    return value


@dataclass(repr=False, eq=False)
class Constant(BaseLearningRate):
    """The same rate at every step."""

    rate: float = 1e-3
    limits: ClassVar = _RATE

    def rate_at(self, step: Value, **state: Value) -> Value:
        return constant(self.rate, float)


@dataclass(repr=False, eq=False)
class InverseScaling(BaseLearningRate):
    """``rate / (step + 1) ** power``, as scikit-learn's "invscaling"."""

    rate: float = 1e-2
    power: float = 0.25
    limits: ClassVar = _RATE | {"power": "[0, inf)"}

    def rate_at(self, step: Value, **state: Value) -> Value:
        return self.rate / (step + 1) ** self.power


@dataclass(repr=False, eq=False)
class Optimal(BaseLearningRate):
    """``1 / (alpha * (t0 + step))``, as scikit-learn's "optimal".

    By default ``t0`` is ``alpha ** -0.75``, which ``SGDClassifier`` takes for the hinge loss.
    """

    alpha: float = 1e-4
    t0: float | None = None
    limits: ClassVar = {"alpha": "(0, inf)"}

    def check(self) -> None:
        super().check()
        if self.t0 is not None:
            check_number("Optimal's t0", self.t0, "(0, inf)")

    def rate_at(self, step: Value, **state: Value) -> Value:
        return 1 / (self.alpha * (step + (self.t0 or self.alpha**-0.75)))


@dataclass(repr=False, eq=False)
class Exponential(BaseLearningRate):
    """``rate * gamma ** step``."""

    rate: float = 1e-3
    gamma: float = 0.999
    limits: ClassVar = _RATE | {"gamma": "(0, 1]"}

    def rate_at(self, step: Value, **state: Value) -> Value:
        return self.rate * self.gamma**step


@dataclass(repr=False, eq=False)
class Step(BaseLearningRate):
    """Multiply the rate by ``gamma`` after every ``steps`` steps."""

    rate: float = 1e-3
    steps: int = 1000
    gamma: float = 0.1
    limits: ClassVar = _RATE | {"steps": "[1, inf)", "gamma": "(0, 1]"}

    def rate_at(self, step: Value, **state: Value) -> Value:
        return self.rate * self.gamma ** cast(cast(step / self.steps, np.int64), float)


@dataclass(repr=False, eq=False)
class CosineDecay(BaseLearningRate):
    """Half a cosine from ``rate`` to ``final_rate`` over ``steps`` steps, where it stays."""

    rate: float = 1e-3
    steps: int = 1000
    final_rate: float = 0.0
    limits: ClassVar = _RATE | {"steps": "[1, inf)", "final_rate": "[0, inf)"}

    def rate_at(self, step: Value, **state: Value) -> Value:
        # Written with Sin, because older runtimes have no Cos in float64.
        left = op.Sin(math.pi / 2 * op.Max(1 - step / self.steps, 0))
        return self.final_rate + (self.rate - self.final_rate) * left * left


@dataclass(repr=False, eq=False)
class Warmup(BaseLearningRate):
    """Rise in ``steps`` equal steps to the first rate of ``schedule``, which starts after them."""

    schedule: BaseLearningRate | float = 1e-3
    steps: int = 100
    limits: ClassVar = {"steps": "[1, inf)"}

    @property
    def _inner(self) -> BaseLearningRate:
        return as_schedule("Warmup's schedule", self.schedule)

    def rate_at(self, step: Value, **state: Value) -> Value:
        rise = op.Min((step + 1) / self.steps, 1)
        return rise * self._inner.rate_at(op.Max(step - self.steps, 0), **state)

    def start(self) -> dict[str, np.ndarray]:
        return self._inner.start()

    def next_state(self, loss: Value, **state: Value) -> Mapping[str, Value]:
        return self._inner.next_state(loss, **state)


@dataclass(repr=False, eq=False)
class ReduceOnPlateau(BaseLearningRate):
    """Multiply the rate by ``factor`` after more than ``patience`` epochs without progress.

    Progress is a loss that beats the best by the share ``threshold``. The loss is that of the
    validation data if there is any, and otherwise the training loss.
    """

    rate: float = 1e-3
    factor: float = 0.1
    patience: int = 5
    threshold: float = 1e-4
    min_rate: float = 0.0
    limits: ClassVar = _RATE | {
        "factor": "(0, 1)",
        "patience": "[0, inf)",
        "threshold": "[0, 1)",
        "min_rate": "[0, inf)",
    }

    def rate_at(self, step: Value, **state: Value) -> Value:
        return op.Max(self.rate * self.factor ** state["cuts"], self.min_rate)

    def start(self) -> dict[str, np.ndarray]:
        return {"best": np.array(1e300), "waited": np.array(0.0), "cuts": np.array(0.0)}

    def next_state(self, loss: Value, **state: Value) -> Mapping[str, Value]:
        best = state["best"]
        better = mask(loss < best - self.threshold * abs(best), loss)
        waited = (state["waited"] + 1) * (1 - better)
        cut = mask(waited > self.patience, loss)
        best = better * loss + (1 - better) * best
        return {"best": best, "waited": waited * (1 - cut), "cuts": state["cuts"] + cut}
