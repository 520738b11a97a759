"""Dropout and BatchNormalization through the estimators."""

import pickle

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from onnxcustom import Head

from support import normal, parse, run, zoo
from support.fitting import (
    classifier,
    close,
    labels,
    regressor,
    same_weights,
    stored,
    torch_fit,
    torch_run,
)

X, Y = normal(33, 6), labels(33)
DROPOUTS = {
    "for inference": (21, "d = Dropout(h, ratio)"),
    "for training": (21, "d = Dropout(h, ratio, yes)"),
    "with its mask": (13, "d, m = Dropout(h, ratio, yes)"),
    "attribute": (9, "d = Dropout <ratio = 0.5> (h)"),
    "in a branch": (
        21,
        """d = If(yes) <then_branch = p () => (float[N,8] t) { t = Dropout(h, ratio, yes) },
                        else_branch = q () => (float[N,8] e) { e = Identity(h) }>""",
    ),
}


def with_dropout(name="for training"):
    opset, node = DROPOUTS[name]
    text = f"g (float[N,6] x) => (float[N,3] y) {{ h = MatMul(x, a) {node} y = MatMul(d, b) }}"
    return parse(text, opset, a=normal(6, 8), b=normal(8, 3), ratio=np.float32(0.5), yes=True)


@pytest.mark.parametrize("name", DROPOUTS)
def test_dropout_acts_in_fit_only_and_follows_the_seed(name):
    def fit(seed):
        settings = {"learning_rate": 0.0, "batch_size": 33, "max_iter": 3, "random_state": seed}
        return regressor(with_dropout(name), **settings).fit(X, normal(33, 3))

    fitted = fit(0)
    assert len(set(fitted.loss_curve_)) == 3
    assert fitted.loss_curve_ == fit(0).loss_curve_ != fit(1).loss_curve_
    close(fitted.predict(X), X @ normal(6, 8) @ normal(8, 3))
    close(run(fitted.to_onnx(), {"x": X}, optimize=False)["y"], fitted.predict(X))


def gate(nodes, width, ratio=0.5):
    """After one step of this learner, ``1 - w`` is the mask of each element, times its scale."""
    text = f"g (float[N,{width}] x) => (float[N,{width}] y) {{ h = Mul(x, w) {nodes} }}"
    model = parse(text, w=np.ones(width, "f"), ratio=np.float32(ratio))
    return regressor(model, trainable="w", loss="absolute_error", learning_rate=float(width))


def masks(learner, width, steps):
    x, y = np.ones((1, width)), np.full((1, width), -200.0)
    weights = [learner.partial_fit(x, y).weights_["w"] for _ in range(steps)]
    return -np.diff([np.ones(width), *weights], axis=0)


@pytest.mark.parametrize("ratio", [0.1, 0.5, 0.8])
def test_masks_have_the_ratio_and_the_scale_and_are_independent(ratio):
    found = masks(gate("y = Dropout(h, ratio)", 20000, ratio), 20000, 6)
    kept = found > 0.5
    close(found, kept / (1 - ratio), 1e-3)
    assert np.abs(kept.mean(axis=1) - (1 - ratio)).max() < 0.015
    shifted = [np.roll(kept[0], shift) for shift in (1, 2, 3, 64, 1024)]
    assert np.abs(np.corrcoef([*kept, *shifted]) - np.eye(11)).max() < 0.035


def test_two_dropouts_on_one_tensor_draw_different_masks():
    nodes = "p = Dropout(h, ratio) q = Dropout(h, ratio) y = Add(p, q)"
    (found,) = masks(gate(nodes, 20000), 20000, 1)
    assert np.mean(found.round() == 2) == pytest.approx(0.5, abs=0.015)


@pytest.mark.parametrize(
    "nodes",
    [
        """two = Constant <value_int = 2> () zero = Sub(x, x)
        y = Loop(two, "", zero) <body = b (int64 i, bool go, float[] s) => (bool on, float[] t)
            { on = Identity(go) d = Dropout(h, ratio) t = Add(s, d) }>""",
        """two = Constant <value_ints = [0, 0]> () zero = Sub(x, x)
        y = Scan(zero, two) <num_scan_inputs = 1, body = b (float[N,W] s, int64 i) => (float[N,W] t)
            { d = Dropout(h, ratio) t = Add(s, d) }>""",
    ],
    ids=["loop", "scan"],
)
def test_each_run_of_a_body_draws_its_own_mask_and_its_gradient_uses_it(nodes):
    learner = gate(nodes, 20000)
    (found,) = masks(learner, 20000, 1)
    assert np.mean(found.round() == 2) == pytest.approx(0.5, abs=0.015)
    assert learner.loss_curve_[0] - 200 == pytest.approx(found.mean(), abs=1e-3)


def test_a_resumed_run_draws_the_masks_of_an_uninterrupted_one():
    settings = {"optimizer": "adam", "shuffle": True}
    whole = classifier(with_dropout(), max_iter=4, **settings).fit(X, Y)
    half = classifier(with_dropout(), warm_start=True, **settings).fit(X, Y)
    resumed = pickle.loads(pickle.dumps(half)).partial_fit(X, Y).partial_fit(X, Y)
    same_weights(resumed.weights_, whole.weights_, 1e-6)


def test_dropout_in_a_frozen_trunk_stays_active_and_validation_has_none():
    fitted = classifier(with_dropout(), frozen="a", learning_rate=0.0, batch_size=33)
    first, second = fitted.fit(X, Y, X_val=X, y_val=Y).history_
    assert first["loss"] != second["loss"]
    expected = -np.log(fitted.predict_proba(X)[np.arange(33), Y]).mean()
    close([first["val_loss"], second["val_loss"]], [expected] * 2)


def normalised():
    torch.manual_seed(0)
    layers = nn.Conv1d(2, 4, 2), nn.ReLU(), nn.BatchNorm1d(4, momentum=0.3)
    module = nn.Sequential(*layers, nn.Flatten(), nn.Linear(8, 3))
    for tensor in module[2].state_dict().values():
        tensor += torch.rand(tensor.shape).to(tensor.dtype)
    return module


def exported(module, opset=17):
    mode = torch.onnx.TrainingMode.PRESERVE
    options = {"training": mode, "do_constant_folding": False, "opset_version": opset}
    state = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    model = zoo.to_onnx(module, {"x": SIGNALS[:2]}, dynamo=False, **options)
    module.load_state_dict(state)  # exporting for training has run a batch
    for tensor in model.graph.initializer:
        tensor.raw_data = state[tensor.name].numpy().tobytes()
    return model


SIGNALS = X.reshape(33, 2, 3)


@pytest.mark.parametrize("opset", [11, 17])
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
def test_batch_normalization_keeps_the_mode_of_its_export(training, opset):
    module = normalised().train(training)
    settings = {"optimizer": "adamw", "learning_rate": 0.01, "batch_size": 32, "frozen": "0.bias"}
    fitted = classifier(exported(module, opset), **settings).fit(SIGNALS, Y)
    parameters = {name: p for name, p in module.named_parameters() if name != "0.bias"}
    norm, variances = module[2], [module[2].running_var.clone()]

    def follow_variance(_, inputs):  # ONNX takes the biased variance, and PyTorch the unbiased
        variances.append(variances[-1].lerp(inputs[0].detach().var((0, 2), correction=0), 0.3))

    hook = norm.register_forward_pre_hook(follow_variance)
    torch_fit(module, torch.optim.AdamW(parameters.values(), 0.01), SIGNALS, Y, batch_size=32)
    hook.remove()
    norm.running_var = variances[-1 if training else 0]
    same_weights(fitted.weights_, parameters)
    model = fitted.to_onnx()
    onnx.checker.check_model(model, full_check=True)
    close(stored(model)["2.running_mean"], norm.running_mean)
    close(stored(model)["2.running_var"], norm.running_var)
    expected = torch_run(module.eval(), SIGNALS)
    for rows in (slice(None), slice(1)):
        close(run(model, {"x": SIGNALS[rows]})["y"], expected[rows], 1e-3)
        close(fitted.predict_proba(SIGNALS[rows]), torch.tensor(expected[rows]).softmax(1), 1e-3)


def test_statistics_under_a_head_are_updated_pickled_and_exported():
    model = exported(normalised())
    head = Head(model, output="/2/BatchNormalization_output_0", pooling="average")
    whole = classifier(head, trainable="head.*", max_iter=4).fit(SIGNALS, Y)
    half = classifier(head, trainable="head.*", warm_start=True).fit(SIGNALS, Y)
    resumed = pickle.loads(pickle.dumps(half)).fit(SIGNALS, Y).to_onnx()
    same_weights(stored(resumed), stored(whole.to_onnx()))
    assert not np.allclose(stored(resumed)["2.running_mean"], stored(model)["2.running_mean"])
    close(run(resumed, {"x": SIGNALS[:1]})["probabilities"], whole.predict_proba(SIGNALS)[:1])
