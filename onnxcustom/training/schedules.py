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

    A step is one update of the weights, and steps count from 0. A schedule that watches the loss
    also writes `start` and `next_state`.

    Examples
    --------
    >>> from onnxcustom import op
    >>> from onnxcustom.training import BaseLearningRate
    >>> class Linear(BaseLearningRate):
    ...     def rate_at(self, step):
    ...         return op.Max(1 - step / 100, 0)
    >>> [Linear()(step).numpy().item() for step in (0, 50, 200)]
    [1.0, 0.5, 0.0]
    """

    @property
    def spans_fit(self) -> bool:
        """Whether `rate_at` also gets ``span``, the number of updates in the call of ``fit``.

        If so, steps count from the start of that call.
        """
        return False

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
        state: Mapping[str, Tensor | int] | None = None,
        *,
        out: OrtValue | None = None,
    ) -> OrtValue:
        """The rate after `step` updates.

        Parameters
        ----------
        step : int or OrtValue
            The number of updates so far.
        state : dict, optional
            From `start` or `observe`. By default the first state. A schedule that spans a fit
            needs its number of updates, as ``{"span": 500}``.
        out : OrtValue, optional
            The buffer to write the result into.

        Returns
        -------
        OrtValue
            A float64 scalar.
        """
        inputs = {"step": as_tensor(step, np.int64), **self.start()}
        inputs |= {name: as_tensor(value) for name, value in (state or {}).items()}
        return self._run(self.graph, inputs, None if out is None else {"rate": out})["rate"]

    def observe(self, loss: Tensor | float, state: Mapping[str, Tensor]) -> dict[str, OrtValue]:
        """Run `next_state`: the state after an epoch with this loss, from the one before it."""
        results = self._run(self._observing, {"loss": as_tensor(loss), **state}) if state else {}
        return {name: results[f"{name}_next"] for name in state}

    def _observing(self, loss: Value, **state: Value) -> Mapping[str, Value]:
        return {f"{k}_next": v for k, v in self.next_state(cast(loss, float), **state).items()}

    def graph(self, **inputs: Value) -> Mapping[str, Value]:
        if self.spans_fit:
            if "span" not in inputs:
                raise ValueError(
                    f"{self!r} spans a fit. To call it alone, give it the number of updates in "
                    "that, as in schedule(step, {'span': 500})."
                )
            inputs["span"] = cast(inputs["span"], float)
        rate = self.rate_at(cast(inputs.pop("step"), float), **inputs)
        return {"rate": rate if isinstance(rate, Value) else constant(rate, float)}

    def example_inputs(self, dtype: Any) -> dict[str, Value]:
        counts = {name: placeholder(np.int64) for name in ["step", *["span"] * self.spans_fit]}
        return counts | {name: placeholder(float) for name in self.start()}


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
    """The same rate at every step.

    A plain number as ``learning_rate`` stands for this.

    Parameters
    ----------
    rate : float, default=1e-3
        The rate.

    Examples
    --------
    >>> from onnxcustom.training import Constant
    >>> schedule = Constant(0.1)
    >>> [schedule(step).numpy().round(3).item() for step in (0, 1000)]
    [0.1, 0.1]
    """

    rate: float = 1e-3
    limits: ClassVar = _RATE

    def rate_at(self, step: Value, **state: Value) -> Value:
        return constant(self.rate, float)


@dataclass(repr=False, eq=False)
class InverseScaling(BaseLearningRate):
    """``rate / (step + 1) ** power``, as scikit-learn's "invscaling".

    Parameters
    ----------
    rate : float, default=1e-2
        The rate of the first step.
    power : float, default=0.25
        The higher, the faster the rate falls.

    Examples
    --------
    >>> from onnxcustom.training import InverseScaling
    >>> schedule = InverseScaling(rate=1.0, power=0.5)
    >>> [schedule(step).numpy().round(3).item() for step in (0, 3, 99)]
    [1.0, 0.5, 0.1]
    """

    rate: float = 1e-2
    power: float = 0.25
    limits: ClassVar = _RATE | {"power": "[0, inf)"}

    def rate_at(self, step: Value, **state: Value) -> Value:
        return self.rate / (step + 1) ** self.power


@dataclass(repr=False, eq=False)
class Optimal(BaseLearningRate):
    """``1 / (alpha * (t0 + step))``, as scikit-learn's "optimal".

    Parameters
    ----------
    alpha : float, default=1e-4
        scikit-learn takes that of the penalty; here it is set apart from it.
    t0 : float, optional
        By default ``alpha ** -0.75``, which ``SGDClassifier`` takes for the hinge loss.

    Examples
    --------
    >>> from onnxcustom.training import Optimal
    >>> schedule = Optimal(alpha=0.5, t0=1)
    >>> [schedule(step).numpy().round(3).item() for step in (0, 3, 99)]
    [2.0, 0.5, 0.02]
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
    """``rate * gamma ** step``.

    Parameters
    ----------
    rate : float, default=1e-3
        The rate of the first step.
    gamma : float in (0, 1], default=0.999
        The factor of each step, not of each epoch.

    Examples
    --------
    >>> from onnxcustom.training import Exponential
    >>> schedule = Exponential(rate=1.0, gamma=0.5)
    >>> [schedule(step).numpy().round(3).item() for step in (0, 1, 2)]
    [1.0, 0.5, 0.25]
    """

    rate: float = 1e-3
    gamma: float = 0.999
    limits: ClassVar = _RATE | {"gamma": "(0, 1]"}

    def rate_at(self, step: Value, **state: Value) -> Value:
        return self.rate * self.gamma**step


@dataclass(repr=False, eq=False)
class Step(BaseLearningRate):
    """Multiply the rate by ``gamma`` after every ``steps`` steps.

    Parameters
    ----------
    rate : float, default=1e-3
        The rate of the first step.
    steps : int, default=1000
        The updates between two cuts.
    gamma : float in (0, 1], default=0.1
        What each cut multiplies the rate by.

    Examples
    --------
    >>> from onnxcustom.training import Step
    >>> schedule = Step(rate=1.0, steps=10, gamma=0.5)
    >>> [schedule(step).numpy().round(3).item() for step in (0, 9, 10, 25)]
    [1.0, 1.0, 0.5, 0.25]
    """

    rate: float = 1e-3
    steps: int = 1000
    gamma: float = 0.1
    limits: ClassVar = _RATE | {"steps": "[1, inf)", "gamma": "(0, 1]"}

    def rate_at(self, step: Value, **state: Value) -> Value:
        return self.rate * self.gamma ** cast(cast(step / self.steps, np.int64), float)


@dataclass(repr=False, eq=False)
class CosineDecay(BaseLearningRate):
    """Half a cosine from ``rate`` to ``final_rate`` over ``steps`` steps, where it stays.

    Parameters
    ----------
    rate : float, default=1e-3
        The rate of the first step.
    steps : int or "auto", default="auto"
        "auto" spans each call of ``fit``: ``max_iter`` times the updates in an epoch.
    final_rate : float, default=0.0
        The rate from then on.

    Examples
    --------
    >>> from onnxcustom.training import CosineDecay
    >>> schedule = CosineDecay(rate=1.0, steps=10, final_rate=0.2)
    >>> [schedule(step).numpy().round(3).item() for step in (0, 5, 10, 99)]
    [1.0, 0.6, 0.2, 0.2]
    """

    rate: float = 1e-3
    steps: int | str = "auto"
    final_rate: float = 0.0
    limits: ClassVar = _RATE | {"final_rate": "[0, inf)"}

    @property
    def spans_fit(self) -> bool:
        return self.steps == "auto"

    def check(self) -> None:
        super().check()
        if not self.spans_fit:
            check_number("CosineDecay's steps, unless 'auto',", self.steps, "[1, inf)")

    def rate_at(self, step: Value, **state: Value) -> Value:
        steps = state["span"] if self.spans_fit else self.steps
        # Written with Sin, because older runtimes have no Cos in float64.
        left = op.Sin(math.pi / 2 * op.Max(1 - step / steps, 0))
        return self.final_rate + (self.rate - self.final_rate) * left * left


@dataclass(repr=False, eq=False)
class Warmup(BaseLearningRate):
    """Rise in ``steps`` equal steps to the first rate of ``schedule``, which starts after them.

    Parameters
    ----------
    schedule : float or BaseLearningRate, default=1e-3
        The rate or the schedule that follows the rise.
    steps : int or float, default=100
        The updates that the rise takes; or, below 1, their share of each call of ``fit``. A
        schedule with ``steps="auto"`` spans the rest.

    Examples
    --------
    >>> from onnxcustom.training import Exponential, Warmup
    >>> schedule = Warmup(Exponential(rate=1.0, gamma=0.5), steps=2)
    >>> [schedule(step).numpy().round(3).item() for step in range(4)]
    [0.5, 1.0, 1.0, 0.5]
    >>> tenth = Warmup(1.0, steps=0.1)
    >>> [tenth(step, {"span": 40}).numpy().item() for step in range(5)]
    [0.25, 0.5, 0.75, 1.0, 1.0]
    """

    schedule: BaseLearningRate | float = 1e-3
    steps: float = 100
    limits: ClassVar = {"steps": "(0, inf)"}

    @property
    def _inner(self) -> BaseLearningRate:
        return as_schedule("Warmup's schedule", self.schedule)

    @property
    def spans_fit(self) -> bool:
        return self.steps < 1 or self._inner.spans_fit

    def rate_at(self, step: Value, **state: Value) -> Value:
        steps: Any = self.steps
        if self.spans_fit:
            span = state.pop("span")
            steps = op.Max(op.Round(steps * span), 1) if steps < 1 else steps
            state |= {"span": op.Max(span - steps, 1)} if self._inner.spans_fit else {}
        rise = op.Min((step + 1) / steps, 1)
        return rise * self._inner.rate_at(op.Max(step - steps, 0), **state)

    def start(self) -> dict[str, np.ndarray]:
        return self._inner.start()

    def next_state(self, loss: Value, **state: Value) -> Mapping[str, Value]:
        return self._inner.next_state(loss, **state)


@dataclass(repr=False, eq=False)
class ReduceOnPlateau(BaseLearningRate):
    """Cut the rate when the loss has stopped falling.

    The loss is that of the validation data if there is any, and otherwise the training loss.

    Parameters
    ----------
    rate : float, default=1e-3
        The rate of the first step.
    factor : float in (0, 1), default=0.1
        What each cut multiplies the rate by.
    patience : int, default=5
        A cut follows more than this many epochs without progress. Keep it below the estimator's
        ``n_iter_no_change``, or training stops first.
    threshold : float in [0, 1), default=1e-4
        Progress is a loss that beats the best by this share of it.
    min_rate : float, default=0.0
        No cut takes the rate below this.

    Examples
    --------
    >>> from onnxcustom.training import ReduceOnPlateau
    >>> schedule = ReduceOnPlateau(rate=1.0, factor=0.5, patience=1)
    >>> state = schedule.start()
    >>> for loss in (3.0, 2.0, 2.0, 2.0):
    ...     state = schedule.observe(loss, state)
    >>> schedule(100, state).numpy().item()
    0.5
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
