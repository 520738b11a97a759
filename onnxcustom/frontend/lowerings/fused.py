"""The fused operators that onnxruntime's optimizer saves, as the standard ones that they replace.

``onnx`` does not know them, so shapes would be lost behind them. The runtime fuses again on load.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from onnxcustom.frontend.lowerings import Attributes, Inputs, padded
from onnxcustom.frontend.lowerings.transformer import LAYERS
from onnxcustom.graph import op
from onnxcustom.graph.builder import Value
from onnxcustom.graph.schemas import MICROSOFT
from onnxcustom.graph.tensors import cast, inverse_root, mean, swap_axes, transpose, wide
from onnxcustom.runtime import runtime_version

# activation: the attributes that FusedConv's activation_params stand for
_ACTIVATIONS = {
    **dict.fromkeys(("Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    **dict.fromkeys(("Elu", "LeakyRelu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
}


def _plus(x: Value, term: Value | None) -> Value:
    return x if term is None else x + term


def _unfused(attributes: Attributes) -> dict[str, Any]:
    return {key: value for key, value in attributes.items() if not key.startswith("activation")}


def _activated(x: Value, attributes: Attributes) -> list[Value] | None:
    kind, listed = attributes.get("activation"), attributes.get("activation_params", ())
    if not kind:
        return [x]
    if kind == "Clip":
        return [op.Clip(x, *listed)]
    if kind not in _ACTIVATIONS:
        return None
    names = _ACTIVATIONS[kind]
    settings = {name: attributes.get(f"activation_{name}") for name in names}
    return [getattr(op, kind)(x, **settings | dict(zip(names, listed)))]


def _conv(inputs: Inputs, attributes: Attributes) -> list[Value] | None:
    x, w, bias, residual = padded(inputs, 4)
    return _activated(_plus(op.Conv(x, w, bias, **_unfused(attributes)), residual), attributes)


def _gemm(inputs: Inputs, attributes: Attributes) -> list[Value] | None:
    return _activated(op.Gemm(*inputs, **_unfused(attributes)), attributes)


def _matmul(inputs: Inputs, attributes: Attributes) -> list[Value]:
    def arranged(x: Value, side: str) -> Value:
        if attributes.get(f"transBatch{side}"):
            x = transpose(x, [*range(1, x.rank - 1), 0, x.rank - 1])
        return swap_axes(x) if attributes.get(f"trans{side}") and x.rank > 1 else x

    product, alpha = arranged(inputs[0], "A") @ arranged(inputs[1], "B"), attributes.get("alpha", 1)
    return [product if alpha == 1 else product * alpha]


def _gelu(inputs: Inputs, attributes: Attributes) -> list[Value]:
    return [op.Gelu(_plus(*padded(inputs, 2)))]


def _fast_gelu(inputs: Inputs, attributes: Attributes) -> list[Value]:
    return [op.Gelu(_plus(*padded(inputs, 2)), approximate="tanh")]


def _quick_gelu(inputs: Inputs, attributes: Attributes) -> list[Value]:
    x, alpha = inputs[0], attributes.get("alpha", 1.702)
    return [x * op.Sigmoid(x if alpha == 1 else alpha * x)]


def _inverse_root(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    return inverse_root(mean(x * x, axes, keepdims=True) + epsilon)


def _rms_norm(inputs: Inputs, attributes: Attributes) -> list[Value]:
    # Spelt out, since RMSNormalization would take the whole graph to opset 23.
    x, scale, axis = wide(inputs[0]), inputs[1], attributes.get("axis", -1)
    axes = range(axis, 0 if axis < 0 else x.rank)
    inverse = _inverse_root(x, axes, attributes.get("epsilon", 1e-5))
    return [cast(x * inverse, scale.dtype) * scale, cast(inverse, np.float32)]


def _skip_rms_norm(inputs: Inputs, attributes: Attributes) -> list[Value] | None:
    x, skip, scale, bias = padded(inputs, 4)
    if bias is not None and runtime_version() < (1, 20):  # that kernel gives other numbers
        return None
    summed = _plus(x, bias) + skip
    y, inverse = _rms_norm([summed, scale], {"epsilon": attributes.get("epsilon", 1e-12)})
    return [y, 0 * inverse, inverse, summed]


def _skip_layer_norm(inputs: Inputs, attributes: Attributes) -> list[Value]:
    x, skip, scale, shift, bias = padded(inputs, 5)
    summed, epsilon = _plus(x, bias) + skip, attributes.get("epsilon", 1e-12)
    full = cast(summed, np.float32)
    centre = mean(full, [-1], keepdims=True)
    inverse = _inverse_root(full - centre, [-1], epsilon)
    if summed.type.shape is None:  # the gradient of LayerNormalization needs the rank
        y = _plus(cast((full - centre) * inverse, scale.dtype) * scale, shift)
    else:
        y = op.LayerNormalization(summed, scale, shift, epsilon=epsilon)
    return [y, centre, inverse, summed]


LOWERINGS: dict[tuple[str, str], Callable[[Inputs, Attributes], list[Value] | None]] = {
    ("", "SimplifiedLayerNormalization"): _rms_norm,
    (MICROSOFT, "BiasGelu"): _gelu,
    (MICROSOFT, "FastGelu"): _fast_gelu,
    (MICROSOFT, "FusedConv"): _conv,
    (MICROSOFT, "FusedGemm"): _gemm,
    (MICROSOFT, "FusedMatMul"): _matmul,
    (MICROSOFT, "Gelu"): _gelu,
    (MICROSOFT, "QuickGelu"): _quick_gelu,
    (MICROSOFT, "SkipLayerNormalization"): _skip_layer_norm,
    (MICROSOFT, "SkipSimplifiedLayerNormalization"): _skip_rms_norm,
    **{(MICROSOFT, op_type): layer for op_type, layer in LAYERS.items()},
}
