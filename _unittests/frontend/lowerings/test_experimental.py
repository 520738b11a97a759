"""The experimental operators of old opsets compute what the runtime's own kernels do."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from onnxcustom import OnnxRegressor

from support import normal, parse, run


@pytest.mark.parametrize(
    "node",
    [
        "Affine<alpha=2.0, beta=1.0>(h)",
        "Crop<border=[1, 2, 0, 1]>(h)",
        "Crop<border=[1, 2, 0, 0], scale=[2, 3]>(h)",
        "DynamicSlice(h, starts, ends, axes)",
        "ImageScaler<bias=[-1.0, 0.5], scale=2.0>(h)",
        "MeanVarianceNormalization<across_channels=1, normalize_variance=1>(h)",
        "MeanVarianceNormalization<across_channels=0, normalize_variance=0>(h)",
        "ParametricSoftplus<alpha=2.0, beta=0.5>(h)",
        "Scale<scale=3.0>(h)",
        "ScaledTanh<alpha=2.0, beta=0.5>(h)",
        "ThresholdedRelu<alpha=0.5>(h)",
    ],
)
def test_a_layer_before_it_is_trained(node):
    model = parse(
        f"g (float[N, 2, 5, 6] x) => (float[N, 2, H, W] y) {{ h = Conv(x, w) y = {node} }}",
        opset=7,
        w=normal(2, 2, 1, 1),
        starts=[1],
        ends=[4],
        axes=[3],
    )
    x = normal(4, 2, 5, 6)
    y = run(model, {"x": x[:, ::-1].copy()})["y"]
    learner = OnnxRegressor(model, max_iter=5, learning_rate=0.01, tol=None).fit(x, y)
    exported = run(learner.to_onnx(), {"x": x})["y"]
    assert_allclose(learner.predict(x), exported, atol=1e-5)
    assert np.square(exported - y).mean() < np.square(run(model, {"x": x})["y"] - y).mean()
