"""Putting other weights into a run."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from onnxcustom.fitting.run import Run
from onnxcustom.messages import hint
from onnxcustom.step.state import AVERAGE, START, Key


def with_replaced_weights(run: Run, weights: Any) -> Run:
    """Copy these arrays into a run, as its tensors, their averages and a penalty's starts."""
    if not isinstance(weights, Mapping):
        raise ValueError(
            f"set_weights takes a dict of arrays by name, not a {type(weights).__name__}."
        )
    state = dict(run.state)
    for name, given in weights.items():
        state[Key(name)] = array = _checked(run, name, given)
        state |= {key: array for key in (Key(name, AVERAGE), Key(name, START)) if key in state}
    return replace(run, state=state, best_epoch=None)


def _checked(run: Run, name: str, given: Any) -> np.ndarray:
    if name not in run.raw:
        if name in run.bundle.arrays:
            raise ValueError(
                f"{name!r} is not trained, so it is a constant of the compiled model. To set it, "
                "fit with it among the trainable weights; max_iter=0 will do."
            )
        raise ValueError(f"there is no weight {name!r}. {hint(name, run.raw)}")
    own, array = run.raw[name], np.asarray(given)
    if array.dtype.kind not in "fiu" or np.ma.is_masked(given):
        raise ValueError(f"{name!r} must be an array of real numbers, not of {array.dtype}.")
    if array.shape != own.shape:
        raise ValueError(f"{name!r} has the shape {own.shape}, not {array.shape}.")
    if run.bundle.is_quantized(name) and array.dtype.kind != "f":
        raise ValueError(f"{name!r} takes the real numbers of weights_, not their integer codes.")
    stored = own.dtype if run.bundle.is_quantized(name) else run.bundle.arrays[name].dtype
    with np.errstate(over="ignore"):
        if not np.isfinite(array.astype(stored, copy=False)).all():
            raise ValueError(f"{name!r} has NaN, infinity, or a number too large for {stored}.")
    return np.array(array, own.dtype, order="C")
