"""Tiny models from transformers that resize a weight, or pool with a window beyond the image."""

import pytest
import torch
import transformers
from torch.nn import functional as F

from onnxcustom import OnnxRegressor
from onnxcustom.fitting import defaults

from support import normal, untraced, zoo
from support.fitting import regressor, torch_fit, torch_run


class Pooled(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).pooler_output.flatten(1)


def dinov2():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "mlp_ratio": 1}
    return transformers.Dinov2Model(transformers.Dinov2Config(image_size=36, patch_size=4, **sizes))


def efficientnet():
    block = {"in_channels": [32], "out_channels": [16], "kernel_sizes": [3], "strides": [1]}
    block |= {"num_block_repeats": [1], "expand_ratios": [1]}
    config = transformers.EfficientNetConfig(
        width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280, **block
    )
    model = transformers.EfficientNetModel(config)
    for module in list(model.modules()):  # the exporter would fold these into the filters
        for name, child in module.named_children():
            if isinstance(child, torch.nn.BatchNorm2d):
                setattr(module, name, torch.nn.Identity())
    return model


@pytest.mark.parametrize("make", [dinov2, efficientnet])
def test_they_take_the_steps_of_sgd(make):
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        module = Pooled(make()).eval()
        for parameter in module.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
    X = normal(8, 3, 12, 12)
    y = normal(*torch_run(module, X).shape)
    with untraced():
        model = zoo.to_onnx(module, {"x": X[:2]}, dynamo=False)
    learner = regressor(model, learning_rate=0.5).fit(X, y)
    before = torch_run(module, X)
    torch_fit(module, torch.optim.SGD(module.parameters(), 0.5), X, y, F.mse_loss)
    change = torch_run(module, X) - before
    assert abs(learner.predict(X) - before - change).max() < 0.01 * abs(change).max()
    trained = sum(p.numel() for p in module.parameters() if p.grad is not None)
    assert sum(w.size for w in learner.weights_.values()) == trained


@pytest.mark.parametrize(("make", "peak"), [(dinov2, 1e-5), (efficientnet, 1e-4)])
def test_a_large_vision_transformer_gets_the_smallest_rate(make, peak, monkeypatch):
    monkeypatch.setattr(defaults, "SMALL", 100)
    module, X = Pooled(make()).eval(), normal(2, 3, 12, 12)
    with untraced():
        model = zoo.to_onnx(module, {"x": X}, dynamo=False)
    learner = OnnxRegressor(model, max_iter=0).fit(X, torch_run(module, X))
    assert learner.settings_["learning_rate"].schedule.rate == peak
