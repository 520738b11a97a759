"""A few training steps, which show whether a device computes what the CPU does."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import onnx.parser

from onnxcustom.exceptions import ProviderError
from onnxcustom.runtime.bindings import Binding
from onnxcustom.runtime.buffers import allocate, download, upload
from onnxcustom.runtime.providers import Device, with_options
from onnxcustom.runtime.sessions import Session

# SGD with momentum, on a convolution that learns to change nothing. CUDA loads cuDNN only for a
# convolution or a reduction, and cuBLAS only for a product. As in a real step, the counter is the
# host's, and many tensors of one size die on the way, so that their memory is used again.
_STEP = """<ir_version: 8, opset_import: ["": 17]>
    step (float[N, 4, 4, 1] x, float[4, 4, 1, 1] w, float[4, 4, 1, 1] v, int64 count)
        => (float[4, 4, 1, 1] w_next, float[4, 4, 1, 1] v_next, int64 count_next, float loss)
    <int64[3] stacked = {-1, 4, 4}, int64[4] filters = {4, 4, 1, 1}, int64 one = {1},
     float rate = {0.25}, float momentum = {0.5}> {
        y = Conv(x, w)
        error = Sub(y, x)
        squares = Mul(error, error)
        loss = ReduceMean<keepdims = 0>(squares)
        errors = Reshape(error, stacked)
        rows = Reshape(x, stacked)
        columns = Transpose<perm = [0, 2, 1]>(rows)
        products = MatMul(errors, columns)
        mean = ReduceMean<axes = [0]>(products)
        gradient = Reshape(mean, filters)
        kept = Mul(v, momentum)
        v_next = Add(kept, gradient)
        count_next = Add(count, one)
        time = Cast<to = 1>(count_next)
        decayed = Div(rate, time)
        change = Mul(v_next, decayed)
        w_next = Sub(w, change)
    }"""
_BATCHES = (4, 4, 4, 4, 3)
"""The rows of each step. Both bindings serve again, and the last batch is short."""
_TOLERANCE = 0.01
"""As a share of a tensor's largest number. CUDA's TF32 keeps about three digits."""


def disagreement(device: Device) -> str | None:
    """Say how training on a device differs from the CPU's, as the end of a sentence, if it does.

    Whatever keeps the device from training is raised.
    """
    found = [dict(_train(device, plan_memory)) for plan_memory in (False, True)]
    for name, expected in _train(Device(), False):
        for results in found:
            is_off = ~(np.abs(results[name] - expected) <= _TOLERANCE * np.abs(expected).max())
            if is_off.any():
                return (
                    f"computes wrongly: a trial gave {results[name][is_off][0]:.3g} for {name}, "
                    f"and the CPU {expected[is_off][0]:.3g}. Install another release of "
                    f"{device.provider} or of its driver, or use device='cpu'"
                )
    return None


def reason(error: Exception) -> str:
    """Return the runtime's own words for an error, in one line."""
    return " ".join(str(error.__cause__ or error).split())


def _train(device: Device, plan_memory: bool) -> Iterator[tuple[str, np.ndarray]]:
    """Take steps as ``fit`` does, on two sets of bound buffers in turn, and yield the results."""
    model = onnx.parser.parse_model(_STEP).SerializeToString()
    session = Session(model, device, plan_memory=plan_memory)
    # A provider may be listed and still not start, and the runtime then goes on without it.
    for name, _ in map(with_options, device.providers):
        if name not in session.native.get_providers():
            raise ProviderError(f"onnxruntime went on without {name}")
    rng, places = np.random.default_rng(0), session.places()
    start = dict(zip("wv", rng.standard_normal((2, 4, 4, 1, 1), np.float32)))
    start["count"] = np.zeros((), np.int64)
    first = {name: upload(x, places[name]) for name, x in start.items()}
    second = {name: allocate(x.shape, x.dtype, places[name]) for name, x in start.items()}
    loss, bindings = (
        upload(np.zeros((), np.float32), Device()),
        [Binding(session), Binding(session)],
    )
    for binding, read, written in zip(bindings, (first, second), (second, first)):
        binding.bind(read, {"loss": loss} | {f"{k}_next": x for k, x in written.items()})
    for step, rows in enumerate(_BATCHES):
        batch = {"x": rng.standard_normal((rows, 4, 4, 1), np.float32)}
        bindings[step % 2].bind(batch)
        bindings[step % 2].run()
        yield f"the loss of step {step + 1}", download(loss)
    state = (first, second)[len(_BATCHES) % 2]
    yield "a trained weight", download(state["w"])
    yield "a prediction", session.run(batch | state)["w_next"]
    kept = Binding(session)(batch | state)["w_next"]
    del session, bindings, binding
    yield "a result that outlived its session", download(kept)
