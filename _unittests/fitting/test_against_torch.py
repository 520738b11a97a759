"""`fit` follows PyTorch step for step."""

import pickle

import numpy as np
import pytest
import torch
from torch import optim
from torch.nn import functional as F
from torch.optim import lr_scheduler, swa_utils

from onnxcustom import OnnxClassifier, OnnxRegressor
from onnxcustom import training as t

from support import normal
from support.twins import assert_close, network, torch_twin

X, LABELS, NUMBERS = normal(70, 4), np.arange(70) % 3, normal(70, 3)
PLAIN = {"batch_size": 32, "shuffle": False, "max_iter": 4, "tol": None, "learning_rate": 0.05}


def entropy(twin, rows):
    return F.cross_entropy(twin(X[rows]), torch.tensor(LABELS[rows]))


def follow(make, loss=entropy, before=None, after=None, epoch_end=None, outputs=3):
    twin = torch_twin(network(outputs))
    optimizer = make(twin.parameters(), lr=0.05)
    after = after and after(optimizer, twin)
    for epoch in range(1, 5):
        for start in range(0, 70, 32):
            optimizer.zero_grad()
            loss(twin, slice(start, start + 32)).backward()
            before and before(twin)
            optimizer.step()
            after and after()
        epoch_end and epoch_end(twin, epoch)
    return twin


def fit(**params):
    return OnnxClassifier(network(), **PLAIN | params).fit(X, LABELS)


@pytest.mark.parametrize(
    ("ours", "theirs", "settings"),
    [
        ("sgd", optim.SGD, {}),
        (t.SGD(0.9), optim.SGD, {"momentum": 0.9}),
        (t.SGD(0.9, nesterov=True), optim.SGD, {"momentum": 0.9, "nesterov": True}),
        ("adam", optim.Adam, {}),
        (t.Adam(0.5, 0.9, 1e-2), optim.Adam, {"betas": (0.5, 0.9), "eps": 1e-2}),
        ("adamw", optim.AdamW, {}),
        (t.AdamW(weight_decay=0.5), optim.AdamW, {"weight_decay": 0.5}),
        ("rmsprop", optim.RMSprop, {}),
        ("adagrad", optim.Adagrad, {}),
    ],
    ids=str,
)
def test_update(ours, theirs, settings):
    assert_close(fit(optimizer=ours).weights_, follow(lambda p, lr: theirs(p, lr, **settings)))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (t.Exponential(0.05, 0.8), lambda o: lr_scheduler.ExponentialLR(o, 0.8)),
        (t.Step(0.05, 5, 0.3), lambda o: lr_scheduler.StepLR(o, 5, 0.3)),
        (t.CosineDecay(0.05, 12, 0.01), lambda o: lr_scheduler.CosineAnnealingLR(o, 12, 0.01)),
        (t.Warmup(0.05, 4), lambda o: lr_scheduler.LinearLR(o, 0.25, 1, 3)),
    ],
    ids=lambda v: type(v).__name__,
)
def test_schedule(ours, theirs):
    twin = follow(optim.Adam, after=lambda optimizer, _: theirs(optimizer).step)
    assert_close(fit(learning_rate=ours).weights_, twin)


def test_clip_norm():
    twin = follow(optim.SGD, before=lambda m: torch.nn.utils.clip_grad_norm_(m.parameters(), 0.1))
    assert_close(fit(optimizer="sgd", clip_norm=0.1).weights_, twin)


def test_penalty_spares_the_biases():
    def penalised(twin, rows):
        pulls = (0.3 * w.abs().sum() + 0.35 * w.square().sum() for w in (twin.w1, twin.w2))
        return entropy(twin, rows) + 0.1 * sum(pulls)

    ours = fit(optimizer="sgd", penalty=t.ElasticNet(0.1, 0.3))
    assert_close(ours.weights_, follow(optim.SGD, penalised))


def test_label_smoothing_and_class_weights():
    def smoothed(twin, rows):
        return F.cross_entropy(twin(X[rows]), torch.tensor(LABELS[rows]), label_smoothing=0.2)

    def weighted(twin, rows):
        weights = torch.tensor([1.0, 3.0, 0.5])
        return F.cross_entropy(twin(X[rows]), torch.tensor(LABELS[rows]), weights)

    assert_close(fit(loss=t.LogLoss(0.2)).weights_, follow(optim.Adam, smoothed))
    assert_close(fit(class_weight={1: 3, 2: 0.5}).weights_, follow(optim.Adam, weighted))


@pytest.mark.parametrize("outputs", [1, 3])
def test_binary_and_multilabel(outputs):
    y = (NUMBERS[:, :outputs] > 0).astype(np.float32)

    def loss(twin, rows):
        return F.binary_cross_entropy_with_logits(twin(X[rows]), torch.tensor(y[rows]))

    ours = OnnxClassifier(network(outputs, "Sigmoid"), **PLAIN).fit(X, y.squeeze())
    assert_close(ours.weights_, follow(optim.Adam, loss, outputs=outputs))


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [("auto", F.mse_loss), ("absolute_error", F.l1_loss), ("huber", F.huber_loss)],
)
def test_regression(ours, theirs):
    twin = follow(optim.Adam, lambda m, rows: theirs(m(X[rows]), torch.tensor(NUMBERS[rows])))
    assert_close(OnnxRegressor(network(), loss=ours, **PLAIN).fit(X, NUMBERS).weights_, twin)


def test_an_update_that_takes_a_norm_sees_each_weight_alone():
    from onnxcustom import op

    class Normalised(t.BaseLearningUpdate):
        def update(self, weight, g, rate):
            return weight - rate * g / op.ReduceL2(g, keepdims=0)

    def normalise(twin):
        for p in twin.parameters():
            p.grad /= p.grad.norm()

    assert_close(fit(optimizer=Normalised()).weights_, follow(optim.SGD, before=normalise))


def test_ema():
    average = swa_utils.AveragedModel(
        torch_twin(network()), multi_avg_fn=swa_utils.get_ema_multi_avg_fn(0.8)
    )
    twin = follow(optim.Adam, after=lambda _, m: lambda: average.update_parameters(m))
    ours = fit(average=t.EMA(0.8))
    assert_close(ours.weights_, average.module)
    assert_close(ours.raw_weights_, twin)
    expected = average(X).softmax(1).detach().numpy()
    np.testing.assert_allclose(ours.predict_proba(X), expected, atol=1e-5)


def test_swa():
    average = swa_utils.AveragedModel(torch_twin(network()))
    twin = follow(optim.Adam, epoch_end=lambda m, n: n >= 2 and average.update_parameters(m))
    ours = fit(average=t.SWA(2))
    assert_close(ours.weights_, average.module)
    assert_close(ours.raw_weights_, twin)
    assert_close(torch_weights(ours.to_onnx()), average.module)
    assert_close(fit(average=t.SWA(5)).weights_, twin)


def torch_weights(model):
    return {name: p.detach().numpy() for name, p in torch_twin(model).named_parameters()}


def test_reduce_on_plateau():
    schedule = t.ReduceOnPlateau(0.5, factor=0.5, patience=1, threshold=0.02, min_rate=0.02)
    history = fit(learning_rate=schedule, max_iter=25).history_
    optimizer = optim.SGD([torch.zeros(1)], 0.5)
    theirs = lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 1, 0.02, min_lr=0.02)
    for record in history:
        assert record["learning_rate"] == pytest.approx(optimizer.param_groups[0]["lr"])
        theirs.step(record["loss"])
    assert history[-1]["learning_rate"] == 0.02


def test_adams_betas_may_change_between_calls():
    optimizers = []

    def make(parameters, lr):
        optimizers.append(optim.Adam(parameters, lr))
        return optimizers[0]

    def epoch_end(_, epoch):
        if epoch == 2:
            optimizers[0].param_groups[0]["betas"] = (0.5, 0.9)

    ours = pickle.loads(pickle.dumps(fit(max_iter=2, warm_start=True)))
    ours.set_params(optimizer=t.Adam(0.5, 0.9)).fit(X, LABELS)
    assert_close(ours.weights_, follow(make, epoch_end=epoch_end))
