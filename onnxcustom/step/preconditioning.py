"""``precondition``: steps that are measured by how far they move the model's outputs.

On raw columns, a step that is nothing to one weight wrecks the model through another. So each
weight's sensitivity is measured on some rows: the mean square of the outputs' derivatives by it.
The update then moves the weight over a scale, which makes every tensor's step count alike.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxcustom.analysis.uses import Uses
from onnxcustom.autodiff.sweep import lower
from onnxcustom.compiler.pipeline import Stage, Target, run_passes
from onnxcustom.compiler.program import Program
from onnxcustom.data.moments import Moments
from onnxcustom.data.rows import WEIGHT, Arrays, Rows, target_key
from onnxcustom.frontend.copies import numbers_of
from onnxcustom.frontend.lowerings.quantized import with_floats
from onnxcustom.graph import Function, Value, op
from onnxcustom.graph.traits import PRODUCTS
from onnxcustom.step.gradient import weight_gradients
from onnxcustom.step.objective import Objective
from onnxcustom.step.reducer import Reducer
from onnxcustom.step.relative import channel_axes
from onnxcustom.step.state import MEASURED, SENSITIVITY, Key, State

_ENOUGH_ROWS, _MOST_ROWS, _PROBES = 32, 512, 32
_MOST_GROWTH = 3
_UNMEASURED = 0.1
"""The scale of a tensor that no output depends on yet, such as one behind a layer of zeros."""


def is_measured(state: State, names: Iterable[str]) -> bool:
    """Tell whether enough rows have been seen, as they may come one in each call."""
    has_all = all(Key(name, SENSITIVITY) in state for name in names)
    return has_all and bool(state.get(MEASURED[0], 0) >= _ENOUGH_ROWS)


def sampled(rows: Rows, most: int) -> np.ndarray:
    """Pick the rows to measure on, evenly, from those that count."""
    counted = np.arange(len(rows))
    if WEIGHT in rows.fields:
        weights = replace(rows, fields={WEIGHT: rows.fields[WEIGHT]}).take(counted)[WEIGHT]
        counted = np.flatnonzero(weights.reshape(len(rows), -1).any(1) | (not weights.any()))
    return counted[np.unique(np.linspace(0, len(counted) - 1, most, dtype=int))]


def measured(
    state: State, objective: Objective, names: Sequence[str], rows: Rows, reducer: Reducer
) -> State:
    """Measure these weights on the rows, and merge that with what the state has of earlier ones."""
    sample = rows.take(sampled(rows, _MOST_ROWS))
    found: dict[str, np.ndarray] = {
        n: state[k] for n in names if (k := Key(n, SENSITIVITY)) in state
    }
    seen = Moments(*(np.float64(state.get(key, 0)) for key in MEASURED))
    own = _sensitivities(objective, names, sample), _moments(objective, sample)
    for squares, moments in reducer.gather(own):
        seen += moments
        share = float(moments.mass / seen.mass)
        found = {k: new * share + found.get(k, new) * (1 - share) for k, new in squares.items()}
    totals = (np.array(x, float) for x in (seen.mass, seen.mean, seen.variance))
    sensitivities = {Key(name, SENSITIVITY): np.asarray(array) for name, array in found.items()}
    return sensitivities | dict(zip(MEASURED, totals))


def step_scales(state: State, weights: Iterable[Key], starts: Mapping[str, Any] = {}) -> State:
    """Compute the scale of each weight: a step of 1 in it moves the outputs by the spread of y.

    `starts` are the model's own weights, which then limit the scales.
    """
    _, mean, variance = (float(state[key]) for key in MEASURED)
    unit = variance**0.5 if variance > (1e-6 * mean) ** 2 else abs(mean) / 100 or 1
    scales = {}
    for key in weights:
        if (squares := state.get(Key(key.weight, SENSITIVITY))) is None:
            continue
        # A column that has been zero so far may turn out to be the largest.
        filled = np.where(squares > 0, squares, squares.max(initial=0)).astype(float)
        scale = unit / np.sqrt(filled * filled.size) if filled.any() else filled + _UNMEASURED
        if key.weight in starts:
            scale = _limited(scale, starts[key.weight])
        scales[key] = np.asarray(scale, squares.dtype)
    return scales


def _limited(scale: np.ndarray, start: np.ndarray) -> np.ndarray:
    """Cut the large scales of a layer's inputs, unless their weights are large too.

    A column may be tiny by its units, or only quiet in these rows. Huge weights on a quiet one
    would wreck the model when it speaks up, and the model's own weights tell which it is.
    """
    if start.shape != scale.shape or not (np.ptp(scale) and start.any()):
        return scale
    shared = tuple(axis for axis in range(scale.ndim) if not np.ptp(scale, axis).any())
    size = np.sqrt(np.square(start, dtype=float).mean(shared, keepdims=True))
    return np.minimum(scale, np.maximum(_MOST_GROWTH * size, np.median(scale)))


def _moments(objective: Objective, sample: Arrays) -> Moments:
    """Measure a target that holds quantities. Logits have no unit, and count as a spread of 1."""
    count, y = len(next(iter(sample.values()))), sample.get(target_key())
    if y is None or y.dtype.kind != "f" or len(objective.terms) > 1 or objective.compares_rows:
        return Moments(count, np.float64(0), np.float64(1))
    # Neither an outlier nor the target with the widest spread may set the size of a step.
    usual = np.clip(y, *np.quantile(y, [0.05, 0.95], 0, method="nearest"))
    variances = np.where(np.ptp(usual, 0), usual.var(0, dtype=float), y.var(0, dtype=float))
    least = np.argmin(np.where(np.ptp(y, 0) > 0, variances, np.inf))
    return Moments(count, np.ravel(usual.mean(0, dtype=float))[least], np.ravel(variances)[least])


def _sensitivities(objective: Objective, names: Sequence[str], sample: Arrays) -> Arrays:
    """Measure the gradients' mean square under random signs, which is its sum over the rows."""
    network = objective.network
    stored = {name: network.graph.stored[name] for name in names}
    predictions = dict(enumerate({term.prediction: None for term in objective.terms.values()}))
    forward = Function(network.data, predictions).opened({Key(k): v for k, v in stored.items()})
    forward = run_passes(Stage.FORWARD, forward, Target())
    by = {name: forward.inputs[Key(name)] for name in names}
    outputs = lower(list(forward.outputs.values()), by.values())
    signs = {i: Value(y.type.without_content()) for i, y in enumerate(outputs)}
    gradients = weight_gradients(zip(outputs, signs.values()), by)
    squares = {name: op.Mul(g, g) for name, g in gradients.items()}
    program = Program(Function(forward.inputs | signs, squares).pruned(), Target(n_threads=1))

    rng, count = np.random.default_rng(0), len(next(iter(sample.values())))
    shapes: Any = {i: (count, *x.shape[1:]) for i, x in signs.items()}
    feeds = sample | {Key(name): numbers_of(value) for name, value in stored.items()}
    sums = {name: np.zeros_like(numbers_of(value)) for name, value in stored.items()}
    for _ in range(_PROBES):
        drawn = {i: rng.choice([-1, 1], shapes[i]).astype(x.dtype) for i, x in signs.items()}
        for name, square in program(feeds | drawn).items():
            sums[name] += square / (_PROBES * sum(array.size for array in drawn.values()))
    shared = _shared_axes(objective, stored)
    return {
        name: np.broadcast_to(total.mean(shared[name], keepdims=True), total.shape).copy()
        for name, total in sums.items()
    }


def _shared_axes(
    objective: Objective, stored: dict[str, Value]
) -> dict[str, tuple[int, ...] | None]:
    """Find the axes over which each weight has one scale; None stands for all.

    Only a first layer has one for each input. Hidden units change as they learn, and one that is
    nearly dead now would get huge steps for good.
    """
    network, outputs = objective.network, objective.model_outputs
    uses = Uses(network.graph.inputs.values(), with_floats(outputs, packed=False))
    layers = {node for node in uses.nodes if node.kind in PRODUCTS}
    late, hidden = uses.after(layers), uses.before(layers)
    axes: dict[str, tuple[int, ...] | None] = dict.fromkeys(stored)
    for name, value in stored.items():
        match list(uses.ends(value)):
            case [(node, kernel)] if node in layers and node.input not in late:
                if kernel is node.inputs[1]:
                    axes[name] = channel_axes(value, node, kernel, hidden) or ()
    return axes
