"""With ``relative_steps``, a folded export takes the steps of the module that it came from."""

import pickle

import numpy as np
import pytest
import torch
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import GridSearchCV
from torch import nn

from onnxcustom import training as t

from support import normal, parse, quantized, run, zoo
from support.fitting import classifier, close, labels, regressor, same_weights, torch_fit

X, Y = normal(12, 2, 4, 4), labels(12)


def original(size=0.2):
    """Its filters have one size, and its normalisations have fixed factors from 0.05 to 3."""
    torch.manual_seed(0)
    module = nn.Sequential(
        *(nn.Conv2d(2, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh(), nn.Flatten()),
        nn.Linear(16, 3),
    ).eval()
    kernel, norm = module[0].weight, module[1]
    kernel.data *= size / kernel.data.square().mean([1, 2, 3], keepdim=True).sqrt()
    norm.running_mean, norm.running_var = torch.randn(4), torch.tensor([100, 9, 1, 0.1])
    norm.weight.data = torch.tensor([0.5, -1, 2, 1])
    norm.weight.requires_grad = False
    return module


def folded(module):
    model = zoo.to_onnx(module, {"x": X}, dynamo=False)
    assert "BatchNormalization" not in quantized.operators(model)
    return model


@pytest.mark.parametrize(
    ("size", "ours", "theirs", "limit"),
    [
        (True, "adam", torch.optim.Adam, None),
        (0.05, t.SGD(0.9), lambda p, rate: torch.optim.SGD(p, rate, 0.9), 0.3),
        (0.5, "rmsprop", torch.optim.RMSprop, None),
    ],
)
def test_a_folded_file_follows_the_original_module(size, ours, theirs, limit):
    module = original(0.2 if size is True else size)
    settings = {"optimizer": ours, "learning_rate": 0.02, "clip_norm": limit}
    learner = classifier(folded(module), relative_steps=size, **settings).fit(X, Y)
    optimizer = theirs(module.parameters(), 0.02)
    if limit:
        clip = nn.utils.clip_grad_norm_
        optimizer.register_step_pre_hook(lambda *_: clip(module.parameters(), limit) and None)
    torch_fit(module, optimizer, X, Y)
    expected = module(torch.from_numpy(X)).detach().numpy()
    close(run(learner.to_onnx(), {"x": X})["y"], expected, 1e-3)
    plain = learner.set_params(relative_steps=False).fit(X, Y)
    assert np.abs(run(plain.to_onnx(), {"x": X})["y"] - expected).max() > 0.02


@pytest.mark.parametrize(
    ("layer", "x", "w", "others"),
    [
        ("h = Conv(x, w)", (8, 48, 3), (64, 48, 3), (1, 2)),  # too large to share a buffer
        ("h = ConvTranspose(x, w)", (8, 2, 3), (2, 3, 2), (0, 2)),
        ("h = ConvTranspose<group=2>(x, w)", (8, 2, 3), (2, 1, 2), (2,)),
        ("z = Gemm<transB=1>(x, w) h = MatMul(z, v)", (8, 5), (4, 5), (1,)),
        ("z = MatMul(x, w) h = MatMul(z, v)", (8, 5), (5, 4), (0,)),
        ("u = Transpose(w) z = MatMul(x, u) h = MatMul(z, v)", (8, 5), (4, 5), (1,)),
        ("h = MatMul(x, w)", (8, 5), (5, 4), None),
        ("z = MatMul(x, w) h = MatMul(z, v)", (8, 2, 5), (5, 4), None),
    ],
)
def test_adams_first_step_has_the_size_of_each_filter(layer, x, w, others):
    dims, x, w = ",".join(map(str, x[1:])), normal(*x), normal(*w)
    model = parse(f"g (float[N,{dims}] x) => (float[] h) {{ {layer} }}", w=w, v=normal(4, 2))
    y = normal(*run(model, {"x": x})["h"].shape, seed=1)
    learner = regressor(model, optimizer=t.Adam(epsilon=1e-14), learning_rate=1e-3, batch_size=8)
    moved = learner.set_params(relative_steps=True).partial_fit(x, y).weights_["w"] - w
    size = 0.2 if others is None else np.sqrt(np.mean(w**2, others, keepdims=True))
    close(np.abs(moved) * 1e3, np.broadcast_to(size / 0.2, w.shape), 1e-2)


def test_a_layer_of_zeros_learns_and_a_dead_filter_hardly_wakes():
    text = "g (float[N,2,4,4] x) => (float[] y) { a = Conv(x, w) b = Conv(x, z) y = Add(a, b) }"
    w = normal(2, 2, 4, 4) * np.float32([0, 1]).reshape(2, 1, 1, 1)
    settings = {"optimizer": "adam", "learning_rate": 0.01, "relative_steps": True}
    learner = regressor(parse(text, w=w, z=0 * w), batch_size=12, **settings)
    weights = learner.partial_fit(X, normal(12, 2)).weights_
    close(np.abs(weights["z"]), np.full(w.shape, 0.01))
    assert 0 < np.abs(weights["w"][0]).max() < 1e-4


@pytest.mark.parametrize("is_quantized", [False, True])
def test_a_run_keeps_its_scales_when_it_is_taken_up(is_quantized, tmp_path):
    model = folded(original())
    model = quantized.static(model, X, per_channel=True) if is_quantized else model

    def learner(**params):
        settings = {"optimizer": "adam", "learning_rate": 0.02, "relative_steps": True}
        return classifier(model, **settings | params)

    whole, half = learner().fit(X, Y), learner(max_iter=1).fit(X, Y)
    same_weights(pickle.loads(pickle.dumps(half)).partial_fit(X, Y).weights_, whole.weights_, 1e-6)
    for epochs in (1, 2):
        resumed = learner(checkpoint=tmp_path, max_iter=epochs).fit(X, Y)
    same_weights(resumed.weights_, whole.weights_, 1e-6)
    kernel = next(name for name, w in whole.weights_.items() if w.ndim == 4)
    plain = learner(relative_steps=False).fit(X, Y)
    assert np.abs(plain.weights_[kernel] - whole.weights_[kernel]).max() > 0.01


def test_the_exported_step_is_relative_too():
    learner = classifier(folded(original()), relative_steps=True)
    step = learner.training_step(X, Y)
    results = run(step.model, step.state | {"x": X[:4], "target": Y[:4]})
    expected = learner.partial_fit(X[:4], Y[:4]).weights_
    same_weights({name: results[f"{name}_next"] for name in expected}, expected)


def test_a_change_of_the_setting_starts_the_optimizer_anew():
    learner = classifier(folded(original()), optimizer="adam", relative_steps=True).fit(X, Y)
    fresh = classifier(learner.to_onnx(), optimizer="adam").partial_fit(X, Y)
    learner.set_params(relative_steps=False).partial_fit(X, Y)
    same_weights(learner.weights_, fresh.weights_)


@pytest.mark.parametrize("is_set", [False, True])
def test_the_warning_of_harm_names_the_setting_unless_it_is_set(is_set):
    model = folded(original())
    learner = regressor(model, optimizer="adam", learning_rate=0.5, relative_steps=is_set)
    y = run(model, {"x": X})["y"]
    with pytest.warns(ConvergenceWarning, match="No epoch beat") as caught:
        learner.set_params(early_stopping=True).fit(X, y + 0.3, X_val=X, y_val=y)
    assert ("relative_steps=True" in str(caught[0].message)) != is_set


def test_it_is_searched_and_checked():
    learner, grid = classifier(folded(original())), {"relative_steps": [False, True, 0.05]}
    search = GridSearchCV(learner, grid, cv=2, scoring="neg_log_loss", refit=False).fit(X, Y)
    assert len({*search.cv_results_["mean_test_score"]}) == 3
    for params in ({"relative_steps": "yes"}, {"relative_steps": 0}, {"optimizer": "lbfgs"}):
        with pytest.raises(ValueError, match="relative_steps"):
            classifier(learner.model, **{"relative_steps": True} | params).fit(X, Y)
