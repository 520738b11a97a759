"""CausalConvWithState: a depthwise convolution over a token and those before it."""

from __future__ import annotations

from onnxcustom.frontend.lowerings.transformer.layer import FusedOperator, NotCovered
from onnxcustom.graph import op
from onnxcustom.graph.builder import Value
from onnxcustom.graph.tensors import assume, ranked, size, vector


def causal_convolution(
    x: Value,
    kernel: Value,
    bias: Value | None,
    past: Value | None,
    *,
    activation: str = "none",
    dilation: int = 1,
) -> list[Value]:
    x, (channels, _, taps) = ranked(x, 3), ranked(kernel, 3).shape
    if not (isinstance(channels, int) and isinstance(taps, int)):
        raise NotCovered("a kernel of unknown size is not supported")
    if activation not in ("none", "silu", "swish"):
        raise NotCovered(f"activation={activation} is not supported")
    reach = (taps - 1) * dilation
    whole = op.Pad(x, [0, 0, reach, 0, 0, 0]) if past is None else op.Concat(past, x, axis=2)
    y = op.Conv(whole, kernel, bias, group=channels, dilations=[dilation])
    y = assume(y, (x.shape[0], channels, x.shape[2]))
    present = op.Slice(whole, vector(size(x, 2)), vector(size(whole, 2)), [2])
    present = assume(present, (x.shape[0], channels, reach))
    return [y if activation == "none" else y * op.Sigmoid(y), present]


CAUSAL_CONVOLUTION = FusedOperator(
    causal_convolution,
    fixed={
        "ndim": 1,
        "channels_last": 0,
        "input_channel_offset": 0,
        "input_channels": 0,
        "state_channels_last": -1,
        "state_length": 0,
        "state_update_capacity": 0,
        "state_window": 0,
    },
)
