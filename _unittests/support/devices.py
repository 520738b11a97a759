"""The device that `_unittests/device` tests, fits on it beside the CPU's, and its profile."""

import json
import math
import os
from contextlib import contextmanager

import onnxruntime as ort
from numpy.testing import assert_allclose
from sklearn.base import clone

NAME = os.environ.get("ONNXCUSTOM_TEST_DEVICE", "webgpu")
# TF32 keeps three digits of a product's factors, which is too few for these comparisons.
DEVICE = [("CUDAExecutionProvider", {"use_tf32": 0})] if NAME == "cuda" else NAME


def close(found, expected, name=""):
    assert_allclose(found, expected, rtol=1e-4, atol=1e-4, err_msg=name)


def assert_alike(found, expected):
    """Two fitted estimators have the same weights and the same history."""
    for view in ("weights_", "raw_weights_"):
        ours, theirs = getattr(found, view), getattr(expected, view)
        assert ours.keys() == theirs.keys()
        for name in theirs:
            close(ours[name], theirs[name], name)
    assert found.n_iter_ == expected.n_iter_
    for ours, theirs in zip(found.history_, expected.history_):
        for key in theirs.keys() - {"step_time"}:
            assert_allclose(ours[key], theirs[key], rtol=1e-4, atol=1e-7, err_msg=key)


def fit_on_both(learner, *data, **params):
    """Fits on the device and on the CPU, once they are seen to be alike."""
    found, expected = (
        clone(learner).set_params(device=device, n_threads=1).fit(*data, **params)
        for device in (DEVICE, "cpu")
    )
    assert_alike(found, expected)
    return found, expected


@contextmanager
def profiled(monkeypatch, folder):
    """Gives a list, which at the end holds the runtime's own record of each node of each step."""
    real, steps, events = ort.InferenceSession, [], []

    def start(model, options, *args, **kwargs):
        if is_step := b":summary" in model:
            options.enable_profiling = True
            options.profile_file_prefix = str(folder / f"step{len(steps)}")
        session = real(model, options, *args, **kwargs)
        steps.extend([session] * is_step)
        return session

    with monkeypatch.context() as patch:
        patch.setattr(ort, "InferenceSession", start)
        yield events
    for session in steps:
        with open(session.end_profiling()) as file:  # noqa: PTH123
            records = (event for event in json.load(file) if event["cat"] == "Node")
            events.extend({"name": event["name"], **event["args"]} for event in records)


def tensors(event, side):
    """The type and the number of elements of a node's tensors, on the side "input" or "output"."""
    return [
        (dtype, math.prod(shape)) for x in event[f"{side}_type_shape"] for dtype, shape in x.items()
    ]
