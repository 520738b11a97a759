"""Each int8 and 4-bit format trains and exports. This also runs on the oldest runtime."""

import numpy as np
import pytest

from onnxcustom import LoRA, OnnxRegressor

from support import normal, parse, quantized, run
from support.quantized import IMAGES, ROWS

Y = normal(24, 3) / 4


def four_bits():
    text = """g (float[N, 32] x) => (float[N, 3] y) {
        h = com.microsoft.MatMulNBits <K = 32, N = 32, bits = 4, block_size = 16> (x, u, s)
        y = com.microsoft.MatMulNBits <K = 32, N = 3, bits = 4, block_size = 16> (h, v, t) }"""
    u, v = (np.random.default_rng(n).integers(0, 256, (n, 2, 8), np.uint8) for n in (32, 3))
    return parse(text, u=u, v=v, s=np.full(64, 0.03, "f"), t=np.full(6, 0.03, "f"))


@pytest.mark.parametrize(
    ("make", "x"),
    [
        (lambda: LoRA(four_bits()), ROWS),
        (lambda: LoRA(quantized.dynamic(quantized.mlp(17))), ROWS),
        (
            lambda: LoRA(quantized.static(quantized.mlp(12), ROWS, "QOperator", per_channel=True)),
            ROWS,
        ),
        (lambda: quantized.static(quantized.cnn(17), IMAGES, "QOperator"), IMAGES),
        (lambda: quantized.static(quantized.cnn(17), IMAGES), IMAGES),
    ],
    ids=["4 bits", "dynamic", "opset 12", "QOperator", "QDQ"],
)
def test_the_loss_falls_and_the_export_predicts_alike(make, x):
    learner = OnnxRegressor(make(), learning_rate=3e-3, max_iter=10, tol=None, random_state=0)
    losses = learner.fit(x, Y).loss_curve_
    assert losses[-1] < 0.9 * losses[0]
    np.testing.assert_allclose(learner.predict(x), run(learner.to_onnx(), {"x": x})["y"], atol=1e-5)
