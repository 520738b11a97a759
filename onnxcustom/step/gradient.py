"""An objective in training mode, differentiated by the weights that the settings choose."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np

from onnxcustom.analysis.choice import NOTHING_TO_TRAIN, Choice
from onnxcustom.autodiff.sweep import Blocked, backward, lower
from onnxcustom.compiler.pipeline import Stage, run_passes
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.copies import numbers_of
from onnxcustom.graph import Function, Value, Values, constant, placeholder
from onnxcustom.graph.custom_gradient import strip_custom_gradients
from onnxcustom.graph.tensors import cast
from onnxcustom.messages import few
from onnxcustom.passes.modes import DROPOUT_KEY, running_statistics
from onnxcustom.step.objective import LOSS, Objective, add_up
from onnxcustom.step.padding import with_idle_padding
from onnxcustom.step.settings import Settings
from onnxcustom.step.state import GRADIENT, LOSS_SCALE, START, Key, State


@dataclass(frozen=True)
class Gradient:
    """The forward and the backward pass on one batch."""

    objective: Objective
    settings: Settings
    function: Function
    """It takes the columns, the weights and the statistics; and the dropout key and the loss scale
    if it needs them. It gives the objective's outputs, their total as `LOSS`, the `Next` value of
    each statistic, and each weight's gradient in the role `GRADIENT`.
    """
    weights: State
    """The weights that a gradient reaches, as the network has them."""
    statistics: State
    """The running means and variances, likewise."""
    choice: Choice
    initial: Mapping[str, np.ndarray]
    """As the file has them, the tensors that training has changed since."""
    scales: State = field(default_factory=dict)
    """With ``precondition``, what the update divides each weight by."""

    @property
    def is_random(self) -> bool:
        return DROPOUT_KEY in self.function.inputs

    @property
    def gradients(self) -> Values:
        """By the key of each weight."""
        return {key: self.function.outputs[Key(key.weight, GRADIENT)] for key in self.weights}

    def penalty(self) -> Function | None:
        """Build the function from the penalised weights to the penalty and its gradients.

        A penalty that is measured from the start also takes each weight's `START`.
        """
        if (penalty := self.settings.penalty) is None:
            return None
        inputs: Values = {}
        parts = {}
        for key in self.weights:
            weight = self.function.inputs[key]
            if penalty.from_start:
                start = placeholder(weight.dtype, weight.shape)
                inputs |= {key: weight, Key(key.weight, START): start}
                parts[key] = penalty.graph(weight=weight, start=start)
            elif not self.choice.weights[key.weight].is_bias:
                inputs[key], parts[key] = weight, penalty.graph(weight=weight)
        if not parts:
            return None
        outputs: Values = {Key(k.weight, GRADIENT): part["gradient"] for k, part in parts.items()}
        return Function(inputs, outputs | {LOSS: add_up(p["penalty"] for p in parts.values())})


def differentiate(
    objective: Objective,
    choice: Choice,
    settings: Settings,
    initial: Mapping[str, np.ndarray],
    batch: int | None = None,
) -> Gradient:
    """Differentiate an objective. `initial` has the first values of trained tensors.

    With the usual size of a `batch`, it is made quick on this machine, and cannot be exported.
    """
    network = objective.network
    stored = network.graph.stored
    choice.check()
    running = set(running_statistics(objective.function.outputs.values()))
    statistics = {Key(name): value for name, value in stored.items() if value in running}
    weights = {Key(name): stored[name] for name in choice.names if stored[name] not in running}

    forward = objective.function.opened(weights | statistics)
    forward = run_passes(Stage.LOSS, forward, settings.target("training"))
    forward = run_passes(Stage.FORWARD, forward, settings.target("training"))
    by = {key.weight: forward.inputs[key] for key in weights}
    forward = forward.rewritten(lambda outputs: lower([*outputs], by.values()))
    if batch is not None:
        forward = run_passes(Stage.LAYERS, forward, settings.target("training", batch))
    tables = stored | by
    rows = {tables[name]: row for name, row in choice.verdicts.padding.items() if name in tables}
    forward = with_idle_padding(forward, rows)
    loss, scale = objective.total(forward.outputs), placeholder(np.float32)
    gradients = _gradients(loss, by, scale if settings.precision == "mixed" else None)
    # An exporter may store a class token once for each row. Each copy then has a share of the
    # token's gradient, and is to move by all of it. A line search needs the share.
    copies = {} if settings.lbfgs else network.copies
    gradients = {name: g * copies[name] if name in copies else g for name, g in gradients.items()}
    if not initial and (warning := choice.warning(list(gradients))):
        warnings.warn(warning, stacklevel=2)

    outputs = forward.outputs | {LOSS: loss} | {Key(k, GRADIENT): g for k, g in gradients.items()}
    inputs = forward.inputs | ({LOSS_SCALE: scale} if settings.precision == "mixed" else {})
    outputs = dict(zip(outputs, strip_custom_gradients(outputs.values())))
    if unreached := {key: value for key, value in weights.items() if key.weight not in gradients}:
        outputs = Function(inputs, outputs)(unreached)  # they become constants again
    function = Function({k: v for k, v in inputs.items() if k not in unreached}, outputs)
    return Gradient(
        objective,
        settings,
        run_passes(Stage.GRADIENT, function, settings.target("training")),
        weights={Key(name): numbers_of(stored[name]) for name in gradients},
        statistics={key: numbers_of(value) for key, value in statistics.items()},
        choice=choice,
        initial=initial,
    )


def _gradients(loss: Value, weights: dict[str, Value], scale: Value | None) -> dict[str, Value]:
    """Build the gradients. A loss `scale` lets small float16 ones survive, and is divided out."""
    seed = constant(1, loss.dtype) if scale is None else cast(scale, loss.dtype)
    gradients = weight_gradients([(loss, seed)], weights)
    if scale is None:
        return gradients
    return {name: g * cast(1 / scale, g.dtype) for name, g in gradients.items()}


def weight_gradients(
    seeds: Iterable[tuple[Value, Value]], weights: Mapping[str, Value]
) -> dict[str, Value]:
    """Build the gradient of each weight that has one, or raise the error that users see."""
    try:
        found = backward(seeds, list(weights.values()))
    except Blocked as blocked:
        advice = "Pass frozen={} to train only what comes after, or register a rule."
        raise blocked.explained(weights, advice) from None
    gradients = {name: g for name, g in zip(weights, found) if g is not None}
    if not gradients:
        raise UnsupportedModelError(f"{NOTHING_TO_TRAIN}\nNo gradient reaches {few(weights)}.")
    return gradients
