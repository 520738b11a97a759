"""A float16 export keeps the steps that are too small for one weight to hold."""

import numpy as np
import onnx
import pytest

from onnxcustom import LoRA, OnnxRegressor
from onnxcustom.bundle.half_floats import round_to_stored

from support import normal, parse, run
from support.fitting import close, stored

HALVES = [np.dtype("e"), onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16)]


@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_rounding_keeps_the_mean_and_what_has_not_moved(dtype):
    exact = np.append(normal(4000), [0, 1, -2, np.inf, -np.inf]).astype(dtype).astype("f")
    assert (round_to_stored(exact, dtype).astype("f") == exact).all()
    gap = float(np.nextafter(*np.array([1, 2], dtype))) - 1
    for share in (0.1, 0.8, -0.1):
        found = (
            round_to_stored(np.full(4000, 1.5 + share * gap, "f"), dtype).astype("d") - 1.5
        ) / gap
        assert set(found) == {0, np.sign(share)} and found.mean() == pytest.approx(share, abs=0.02)


@pytest.mark.parametrize(("recipe", "rate"), [(lambda model: model, 1e-5), (LoRA, 2e-5)])
def test_the_export_gains_what_training_did_and_predict_is_the_export(recipe, rate):
    w, X = normal(64, 64).astype("e") / 2, normal(32, 64).astype("e")
    model = parse("g (float16[N,64] x) => (float16[N,64] y) { y = MatMul(x, w) }", w=w)
    y = X.astype("f") @ w.astype("f") + normal(32, 64, seed=1)
    learner = OnnxRegressor(
        recipe(model), learning_rate=rate, max_iter=11, tol=None, random_state=0
    )
    curve, export = learner.fit(X, y).loss_curve_, learner.to_onnx()
    exact = X.astype("f") @ stored(export)["w"].astype("f")
    assert curve[0] - np.mean((exact - y) ** 2) == pytest.approx(1.1 * (curve[0] - curve[-1]), 0.15)
    close(learner.predict(X), exact, 1e-5)
    close(run(export, {"x": X})["y"], exact, 1e-2)
