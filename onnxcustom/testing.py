"""Checks for those who write gradient rules."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx

from onnxcustom.analysis.weights import find_weights, select
from onnxcustom.autodiff.gradient import Names, gradient
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.loading import ModelLike
from onnxcustom.frontend.tracing import trace
from onnxcustom.runtime import Device, Session

__all__ = ["check_gradient"]

_ELEMENTS = 24
"""Larger tensors are probed along random directions, not element by element."""


def check_gradient(
    model: ModelLike,
    inputs: Mapping[str, Any],
    wrt: Names = None,
    *,
    step: float | None = None,
    tolerance: float | None = None,
    random_state: int = 0,
) -> None:
    """Compare `onnxcustom.gradient` with central differences of the model itself.

    The gradient is run with the runtime's graph optimizations on and off, on one thread and two.

    Parameters
    ----------
    model : ModelProto, bytes, path or fitted learner
        Use float64 where the runtime has the kernels: the check is then far sharper.
    inputs : dict of arrays
        The point to check at. It should lie clear of kinks, such as Relu's at 0.
    wrt : list of str, optional
        What to differentiate by. By default, the float inputs and the weights.
    step : float, optional
        The distance between the points. By default 1e-6 in float64 and 3e-3 in float32.
    tolerance : float, optional
        The largest error, relative to the largest slope or to 1. By default 1e-6 and 1e-2.
    random_state : int, default=0
        Seeds the gradients that arrive at the outputs.

    Raises
    ------
    AssertionError
        Naming the tensor whose gradient is wrong.

    Examples
    --------
    >>> import numpy as np, onnx.parser
    >>> from onnxcustom.testing import check_gradient
    >>> model = onnx.parser.parse_model('''
    ...     <ir_version: 10, opset_import: ["": 21]>
    ...     g (double[N] x) => (double[N] y) { y = Tanh(x) }
    ... ''')
    >>> check_gradient(model, {"x": np.linspace(-2, 2, 5)})
    """
    rng = np.random.default_rng(random_state)
    bundle = Bundle.load(model)
    graph = trace(bundle)
    if missing := [name for name in graph.inputs if name not in inputs]:
        raise ValueError(f"inputs: the model also needs {missing}.")
    feeds = {name: np.asarray(inputs[name], value.dtype) for name, value in graph.inputs.items()}
    if isinstance(wrt, str):
        wrt = [wrt]
    elif wrt is None:
        wrt = [name for name, value in graph.inputs.items() if value.type.is_float]
        wrt += select(find_weights(graph, graph.outputs.values()), None, None)
    original = _compile(bundle.to_onnx({}), optimize=False)
    outputs = original.run(feeds)
    seeds = {
        name: np.asarray(rng.standard_normal(outputs[name].shape), value.dtype)
        for name, value in graph.outputs.items()
        if value.type.is_float
    }

    def objective(name: str, array: np.ndarray) -> float:
        if name in feeds:
            results = original.run(feeds | {name: array})
        else:
            results = _compile(bundle.to_onnx({name: array}), optimize=False).run(feeds)
        return sum(float(np.sum(results[key] * g.astype(float))) for key, g in seeds.items())

    backward = gradient(bundle.to_onnx({}), wrt)
    arguments, runs = [*feeds.values(), *seeds.values()], {}
    for optimize, n_threads in ((False, 1), (True, 1), (True, 2)):
        session = _compile(backward, n_threads, optimize=optimize)
        results = session.run(dict(zip(session.input_names, arguments)))
        how = f"optimizations {'on' if optimize else 'off'}, {n_threads} thread(s)"
        runs[how] = list(results.values())[-len(wrt) :]
    for position, name in enumerate(wrt):
        x = feeds[name] if name in feeds else bundle.arrays[name]
        is_double = all(array.dtype == np.float64 for array in (x, *seeds.values()))
        directions = _directions(x, rng)
        distance = step or (1e-6 if is_double else 3e-3)
        expected = np.array([_slope(objective, name, x, d, distance) for d in directions])
        bound = (tolerance or (1e-6 if is_double else 1e-2)) * np.abs(expected).max(initial=1)
        for how, found in runs.items():
            g = found[position]
            if g.shape != x.shape:
                raise AssertionError(
                    f"the gradient of {name!r} is {g.shape}, not {x.shape} ({how})"
                )
            actual = np.array([np.sum(g * direction) for direction in directions])
            if not (np.abs(actual - expected) <= bound).all():
                raise AssertionError(
                    f"the gradient of {name!r} is wrong ({how}):\n"
                    f"  from the rules:   {actual}\n  from differences: {expected}"
                )


def _compile(model: onnx.ModelProto, n_threads: int = 1, *, optimize: bool) -> Session:
    return Session(model.SerializeToString(), Device(), n_threads, optimize=optimize)


def _directions(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    if x.size <= _ELEMENTS:
        return np.eye(x.size).reshape(x.size, *x.shape)
    return rng.uniform(-1, 1, (8, *x.shape))


def _slope(
    objective: Callable[[str, np.ndarray], float],
    name: str,
    x: np.ndarray,
    direction: np.ndarray,
    distance: float,
) -> float:
    ahead, behind = (np.asarray(x + sign * distance * direction, x.dtype) for sign in (1, -1))
    return (objective(name, ahead) - objective(name, behind)) / (2 * distance)
