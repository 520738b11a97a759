"""The runtime makes the same graph without the optimizers that are taken for idle."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from onnxcustom.runtime.optimizers import find_idle_optimizers

from support import normal, parse

STORED = {
    **{name: np.float32(x) for name, x in {"one": 1, "two": 2, "half": 0.5, "tiny": 1e-5}.items()},
    **{"root": np.float32(2**0.5), "last": np.array([-1]), "zero": np.uint8(0)},
    **{"b": normal(8), "filters": normal(8, 8, 1, 1), "codes": np.ones((8, 8), np.uint8)},
}
FUSED = {
    "gelu": "h = Add(x, b) d = Div(h, root) e = Erf(d) s = Add(e, one) m = Mul(h, s) "
    "y = Mul(m, half)",
    "silu": "s = Sigmoid(x) y = Mul(x, s)",
    "norm": "p = Pow(x, two) m = ReduceMean(p, last) a = Add(m, tiny) r = Sqrt(a) d = Div(x, r) "
    "y = Mul(d, b)",
    "convolution": "c = Conv(x, filters) y = Relu(c)",
    "dynamic": "q, s, z = DynamicQuantizeLinear(x) i = MatMulInteger(q, codes, z, zero) "
    "f = Cast<to = 1>(i) k = Mul(s, half) y = Mul(f, k)",
    "static": "q = QuantizeLinear(x, half, zero) d = DequantizeLinear(q, half, zero) "
    "w = DequantizeLinear(codes, half, zero) m = MatMul(d, w) r = QuantizeLinear(m, two, zero) "
    "y = DequantizeLinear(r, two, zero)",
}


@pytest.mark.parametrize("body", FUSED.values(), ids=FUSED)
def test_nothing_is_left_unfused(body, tmp_path):
    model = parse(f"g (float[N, 8, 8, 8] x) => (float[N, 8, 8, 8] y) {{ {body} }}", **STORED)

    def optimized(without):
        options = ort.SessionOptions()
        options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "o.onnx"), 4
        ort.InferenceSession(model.SerializeToString(), options, disabled_optimizers=without)
        return [node.op_type for node in onnx.load(tmp_path / "o.onnx").graph.node]

    idle = find_idle_optimizers(node.op_type for node in model.graph.node)
    assert optimized([]) == optimized(idle) != optimized(find_idle_optimizers([]))
