"""Int8 weights train through float copies, and go back into the same nodes."""

import pickle

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.quantization import QuantType

from onnxcustom import Head, OnnxClassifier, describe

from support import normal, parse, quantized, run, session
from support.fitting import classifier, close, labels, same_weights, stored, torch_fit
from support.quantized import IMAGES, ROWS

Y = labels(24)
SIGNED = {"activation_type": QuantType.QInt8, "reduce_range": False}  # the tool's own defaults


def without_numbers(model):
    bare = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in bare.graph.initializer:
        for field in ("raw_data", "int32_data"):
            tensor.ClearField(field)
    return bare


def changed(model, fitted):
    before, after = stored(model), stored(fitted.to_onnx())
    return {name for name in before if not np.array_equal(before[name], after[name])}


def probabilities(model, x):
    return torch.from_numpy(run(model, {"x": x})["y"]).softmax(1)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_a_layer_trains_as_under_pytorch_s_fake_quantization(form, per_channel):
    text = "g (float[N, 32] x) => (float[N, 3] y) { [n] y = Gemm <transB = 1> (x, w, b) }"
    plain = parse(text, w=normal(3, 32) / 4, b=normal(3))
    model = quantized.static(plain, ROWS, form, per_channel=per_channel)
    arrays = {name: torch.tensor(array) for name, array in stored(model).items()}
    x_step, w_step = arrays["x_scale"], arrays["w_scale"].reshape(-1, 1)
    b_step = x_step * w_step[:, 0]
    w = (arrays["w_quantized"] * w_step).requires_grad_()
    b = (arrays["b_quantized"] * b_step).requires_grad_()

    def fake(x, step, low, high):
        codes = (x / step).detach().round()
        return codes.clamp(low, high) * step + (x - x.detach()) * ((codes >= low) & (codes <= high))

    def activation(x, name):
        zero = int(arrays[f"{name}_zero_point"])
        return fake(x, arrays[f"{name}_scale"], -zero, 255 - zero)

    def forward(x):
        y = activation(x, "x") @ fake(w, w_step, -64, 64).T + fake(b, b_step, -(2**31), 2**31)
        return activation(y, "y")

    torch_fit(forward, torch.optim.SGD([w, b], 0.1), ROWS, Y)
    fitted = classifier(model).fit(ROWS, Y)
    same_weights(fitted.weights_, {"w_quantized": w, "b_quantized": b}, 1e-3)
    codes = stored(fitted.to_onnx())["w_quantized"]
    assert np.array_equal(codes, (w / w_step).detach().round().clamp(-64, 64))


@pytest.mark.parametrize(
    ("make", "x", "form", "options"),
    [
        (quantized.cnn, IMAGES, "QDQ", SIGNED),
        (quantized.cnn, IMAGES, "QOperator", {"per_channel": True, "reduce_range": False}),
        (quantized.mlp, ROWS, "QDQ", {"weight_type": QuantType.QUInt8}),
        (quantized.mlp, ROWS, "QOperator", {}),
        (quantized.mlp, ROWS, "dynamic", {"per_channel": True}),
    ],
)
def test_the_export_has_the_same_nodes_and_predicts_alike(make, x, form, options):
    if form == "dynamic":
        model = quantized.dynamic(make(), **options)
    else:
        model = quantized.static(make(), x, form, **options)
    fitted = classifier(model, optimizer="adam", learning_rate=0.01, max_iter=6).fit(x, Y)
    assert len(fitted.weights_) == len(stored(make()))
    assert changed(model, fitted) == set(fitted.weights_)
    assert fitted.history_[-1]["loss"] < fitted.history_[0]["loss"]
    assert without_numbers(fitted.to_onnx()) == without_numbers(model)
    close(fitted.predict_proba(x), probabilities(fitted.to_onnx(), x))
    assert {name for name, w in describe(model).weights.items() if w.trainable} == {
        *fitted.weights_
    }


def test_steps_smaller_than_a_code_add_up_across_fits_and_pickles():
    model = quantized.static(quantized.mlp(), ROWS)
    half = classifier(model, learning_rate=1e-3, warm_start=True).fit(ROWS, Y)
    first = half.predict_proba(ROWS)
    whole = classifier(model, learning_rate=1e-3, max_iter=4).fit(ROWS, Y)
    same_weights(pickle.loads(pickle.dumps(half)).fit(ROWS, Y).weights_, whole.weights_, 1e-6)
    half.set_params(learning_rate=0.1).fit(ROWS, Y)
    assert not np.allclose(half.predict_proba(ROWS), first)
    close(half.predict_proba(ROWS), probabilities(half.to_onnx(), ROWS))


def test_patterns_choose_layers_and_frozen_ones_keep_what_they_learned():
    model = quantized.static(quantized.mlp(), ROWS, "QOperator")
    fitted = classifier(model, trainable="/last/*", warm_start=True).fit(ROWS, Y)
    assert changed(model, fitted) == {"w3_quantized"}
    last = stored(fitted.to_onnx())["w3_quantized"]
    fitted.set_params(trainable="w1*").fit(ROWS, Y)
    assert changed(model, fitted) == {"w1_quantized", "w3_quantized"}
    assert np.array_equal(stored(fitted.to_onnx())["w3_quantized"], last)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_under_a_float_head_they_train_only_if_asked(form):
    plain = quantized.mlp()
    model = quantized.dynamic(plain) if form == "dynamic" else quantized.static(plain, ROWS, form)
    head = Head(model, replace=False)
    with pytest.warns(UserWarning, match="trainable='.' trains it"):
        assert list(classifier(head).fit(ROWS, Y).weights_) == ["head.weight", "head.bias"]
    assert "w1_quantized" in changed(model, classifier(head, trainable="*").fit(ROWS, Y))


def test_a_checkpoint_resumes(tmp_path):
    model = quantized.static(quantized.mlp(), ROWS)
    classifier(model, optimizer="adam", checkpoint=tmp_path).fit(ROWS, Y)
    resumed = classifier(model, optimizer="adam", checkpoint=tmp_path, max_iter=3).fit(ROWS, Y)
    whole = classifier(model, optimizer="adam", max_iter=3).fit(ROWS, Y)
    same_weights(resumed.weights_, whole.weights_, 1e-6)


def test_a_table_of_codes():
    text = "g (int64[N] x) => (float[N, 3] y) { [a] e = Gather(t, x)  [b] y = MatMul(e, w) }"
    model, ids = quantized.dynamic(parse(text, t=normal(9, 8), w=normal(8, 3))), np.arange(24) % 8
    fitted = classifier(model).fit(ids, Y)
    moved = stored(fitted.to_onnx())["t_quantized"] != stored(model)["t_quantized"]
    assert moved.any(axis=1).tolist() == [True] * 8 + [False]


def test_validation_and_the_portable_step_round_too():
    model = quantized.static(quantized.mlp(), ROWS, "QOperator")
    fitted = classifier(model).fit(ROWS, Y, X_val=ROWS, y_val=Y)
    exact = -np.log(fitted.predict_proba(ROWS)[np.arange(24), Y]).mean()
    close(fitted.history_[-1]["val_loss"], exact)
    session(OnnxClassifier(model).training_step(ROWS, Y).model)
