"""Each pass for images gives the results and the gradients that the plain rules give."""

from collections import Counter
from copy import deepcopy
from fnmatch import fnmatch

import numpy as np
import pytest
import torch
from torch import nn

from onnxcustom.autodiff.sweep import backward, lower
from onnxcustom.compiler import pipeline
from onnxcustom.compiler.pipeline import Stage, Target, run_passes
from onnxcustom.compiler.program import Program
from onnxcustom.graph import Function, op, placeholder
from onnxcustom.graph.builder import nodes_of
from onnxcustom.graph.custom_gradient import strip_custom_gradients
from onnxcustom.graph.tensors import mean, total
from onnxcustom.runtime import block_size

from support import normal, zoo
from support.fitting import classifier, close, labels, torch_fit
from support.vision import ConvNorm, pooled_head


class Net:
    """Makes inputs with random values, and compares the gradients by them all."""

    def __init__(self, *row, dtype="f"):
        self.inputs, self.feeds, self.dtype = {}, {}, dtype
        self.rng = np.random.default_rng(0)
        self.x = self.given(self.rng.standard_normal((3, *row)), ["N", *row])

    def given(self, array, shape=None):
        name = len(self.inputs)
        self.feeds[name] = np.asarray(array, self.dtype)
        self.inputs[name] = placeholder(self.dtype, shape or self.feeds[name].shape)
        return self.inputs[name]

    def weight(self, *shape):
        return self.given(self.rng.standard_normal(shape) / np.prod(shape[1:]) ** 0.5)

    def conv(self, x, filters, kernel=(3, 3), bias=False, **attributes):
        w = self.weight(filters, x.shape[1] // attributes.get("group", 1), *kernel)
        return op.Conv(x, w, self.weight(filters) if bias else None, **attributes)

    def normalised(self, x, training):
        n = x.shape[1]
        running = self.weight(n), self.given(0.5 + self.rng.random(n))
        operands = x, self.weight(n), self.weight(n), *running
        if training:
            return op.BatchNormalization.many(3, *operands, training_mode=1)[0]
        return op.BatchNormalization(*operands, epsilon=0.01)

    def check(self, *outputs, batch=64):
        """Gives the passes that changed an operator, and the operators that they left."""
        target = Target(mode="training", n_threads=1, batch_size=batch)
        plain = run_passes(Stage.FORWARD, Function(self.inputs, dict(enumerate(outputs))), target)
        quick = plain = plain.rewritten(lambda ys: lower([*ys], self.inputs.values()))
        acted = set()
        for entry in pipeline.pipeline(target):
            if entry.stage is Stage.LAYERS:
                before, quick = quick, entry.run(quick, *entry.arguments(target))
                acted |= {entry.name} if operators(before) != operators(quick) else set()
        expected, found = (self._run(f, len(outputs), target) for f in (plain, quick))
        assert found.keys() == expected.keys()
        for key, array in expected.items():
            np.testing.assert_allclose(found[key], array, 0, 1e-4 * max(abs(array).max(), 1))
        return acted, Counter(operators(quick.rewritten(strip_custom_gradients)))

    def _run(self, function, count, target):
        results = [function.outputs[i] for i in range(count)]
        draw = np.random.default_rng(1).standard_normal
        seeds = [(y, op.Sin(y) + draw(y.shape[-1:]).astype(y.dtype)) for y in results]
        gradients = zip(self.inputs, backward(seeds, list(self.inputs.values())))
        outputs = function.outputs | {("by", k): g for k, g in gradients if g is not None}
        whole = Function(self.inputs, outputs).rewritten(strip_custom_gradients)
        whole = run_passes(Stage.KERNELS, run_passes(Stage.WHOLE, whole, target), target)
        return Program(whole, target)(self.feeds)


def operators(function):
    return [node.op_type for node in nodes_of(function.outputs.values())]


@pytest.mark.parametrize(
    ("size", "pads"),
    [
        ((8, 8), [1, 1, 1, 1]),
        ((7, 10), [0, 0, 0, 0]),
        ((11, 5), [2, 0, 1, 3]),
        ((6, 9), [0, 3, 4, 0]),
        ((3, 14), [1, 1, 1, 1]),
        ((10, 5), [1, 1, 1, 1]),
    ],
)
def test_winograd(size, pads):
    net = Net(70, *size)
    acted, left = net.check(net.conv(net.x, 90, bias=True, pads=pads))
    assert "winograd" in acted and not left["Conv"]


WINDOWS = [
    {"kernel": (1, 1)},
    {"kernel": (1, 1), "strides": [2, 2]},
    {"kernel": (1, 1), "pads": [1, 0, 0, 2]},
    {"pads": [1, 1, 1, 1], "strides": [2, 2]},
    {"pads": [0, 0, 1, 1], "strides": [2, 2]},
    {"pads": [2, 0, 1, 2], "strides": [3, 1], "dilations": [1, 2]},
    {"kernel": (2, 4), "dilations": [3, 1], "pads": [1, 3, 0, 0]},
    {"kernel": (5, 5), "pads": [2, 2, 2, 2]},
    {"kernel": (2, 3), "auto_pad": "SAME_UPPER", "strides": [2, 2]},
    {"kernel": (4, 2), "auto_pad": "SAME_LOWER"},
    {"auto_pad": "VALID", "strides": [4, 2]},
    {"kernel": (9, 10)},
]


@pytest.mark.parametrize("channels", [3, 11])
@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_patches(window, channels):
    net = Net(channels, 9, 10)
    acted, left = net.check(net.conv(net.x, 5, bias=True, **window))
    assert "patches" in acted and not left["Conv"]


@pytest.mark.parametrize("window", WINDOWS, ids=str)
def test_depthwise(window):
    net = Net(20, 9, 10)
    acted, _ = net.check(net.conv(net.x, 20, bias=True, group=20, **window))
    is_taken = block_size() and window != {"kernel": (1, 1), "pads": [1, 0, 0, 2]}
    assert ("depthwise" in acted) == bool(is_taken)


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("stride", [1, 2])
def test_an_inverted_block(training, stride):
    net = Net(8, 7, 6)
    y = op.Clip(net.normalised(net.conv(net.x, 48, (1, 1), bias=stride > 1), training), 0, 1)
    y = net.conv(y, 48, group=48, pads=[1] * 4, strides=[stride] * 2)
    y = op.Clip(net.normalised(y, training), 0, 1)
    y = net.normalised(net.conv(y, 8, (1, 1)), training)
    acted, left = net.check(y + net.x if stride == 1 else y)
    if block_size():
        assert "folded_normalization" in acted and not left["BatchNormalization"]
    else:
        assert not acted


@pytest.mark.parametrize(
    "pool",
    [
        {"kernel_shape": [2, 2], "strides": [2, 2]},
        {"kernel_shape": [3, 3], "strides": [2, 2], "pads": [1, 1, 1, 1]},
        {"kernel_shape": [2, 3], "dilations": [2, 1], "pads": [0, 2, 1, 0]},
        {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1},
        {"kernel_shape": [3, 2], "strides": [2, 1], "auto_pad": "SAME_UPPER"},
    ],
    ids=str,
)
@pytest.mark.parametrize("relu", [False, True])
def test_pools_with_ties(pool, relu):
    net = Net(2, 9, 8)
    net.feeds[0] = net.feeds[0].round()
    y = op.Conv(net.x, net.given(np.arange(6).reshape(3, 2, 1, 1) - 2))
    acted, _ = net.check(op.MaxPool(op.Relu(y) if relu else y, **pool))
    assert ("late_relu" in acted) == relu


@pytest.mark.parametrize(
    "layer",
    [
        lambda y: y * op.Sigmoid(op.GlobalAveragePool(y)),
        lambda y: op.HardSwish(y) * normal(6, 1, 1) + normal(5),
        lambda y: op.PRelu(y, normal(6, 1, 1)),
        lambda y: op.Clip(y, None, 0.3),
        lambda y: op.Concat(y, op.Tanh(y), axis=-3),
        lambda y: op.Concat(y, y, axis=2),
        lambda y: op.Mul(*op.Split.many(2, y, axis=-3, num_outputs=2)),
        lambda y: op.Tanh(op.Split.many(3, y, axis=2, num_outputs=3)[2]),
        lambda y: op.Split.many(2, y, [1, 2], axis=0)[1],
        lambda y: op.Where(y > 0, y, mean(y, [-1, -2], keepdims=True)),
        lambda y: total(y, [2, 3]),
        lambda y: total(y, [1]),
        lambda y: op.Softmax(y),
        lambda y: op.Reshape(y, op.Concat(op.Shape(y, end=1), np.array([-1]), axis=0)),
        lambda y: y * normal(2, 1, 1, 1, 1),
        lambda y: op.Transpose(y, perm=[0, 2, 3, 1]) * 2,
    ],
)
def test_the_layers_between_convolutions(layer):
    net = Net(4, 7, 5)
    net.check(layer(net.conv(net.x, 6, pads=[1] * 4)))


@pytest.mark.parametrize("training", [False, True])
def test_a_residual_network_keeps_one_layout(training):
    net = Net(3, 13, 11)
    y = op.Relu(net.normalised(net.conv(net.x, 10, (5, 5), strides=[2, 2]), training))
    inner = op.Relu(net.normalised(net.conv(y, 10, pads=[1] * 4), training))
    _, left = net.check(op.GlobalAveragePool(op.Relu(inner + y)))
    assert not left["Conv"] and not left["BatchNormalization"]


def test_an_image_with_two_readers_has_its_gradients_added_in_its_own_layout():
    net = Net(8, 8, 8)
    y = op.Relu(net.conv(net.x, 8, pads=[1] * 4))
    a, b = op.Split.many(2, y, axis=1, num_outputs=2)
    z = net.conv(y, 8, (1, 1), strides=[2, 2]) + net.conv(
        op.Concat(b, a, axis=1), 8, (2, 2), strides=[2, 2]
    )
    quick = run_passes(Stage.LAYERS, Function(net.inputs, {"z": z}), Target(batch_size=64))
    moves = [n for n in nodes_of([quick.outputs["z"]]) if n.kind == "Transpose"]
    assert sum(n.output.rank == 4 for n in moves) == 2  # on the way in, and on the way out
    net.check(z)


def test_a_convolution_whose_result_is_read_twice_is_not_folded():
    net = Net(4, 6, 6)
    y = net.conv(net.x, 32, (1, 1))
    acted, _ = net.check(net.normalised(y, False) + y, net.normalised(y, True))
    assert "folded_normalization" not in acted


def test_batch_statistics_keep_their_digits_far_from_zero():
    net = Net(4, 6, 6)
    net.feeds[0] += 30
    net.check(net.normalised(net.conv(net.x, 32, (1, 1)), True))


def test_a_convolution_that_must_stay_keeps_the_whole_network_as_it_is():
    net = Net(8, 7, 9)
    trunk, frozen = op.Conv(net.x, normal(8, 8, 1, 1)), normal(4, 8, 3, 3) / 8
    assert "patches" in net.check(y := net.conv(trunk, 8, (2, 2)))[0]
    assert net.check(op.Conv(y, frozen))[0] == net.check(net.conv(y, 4, group=2))[0] == set()


def test_other_convolutions_are_left_alone():
    net = Net(8, 7, 5)
    frozen, grouped = op.Conv(net.x, normal(4, 8, 3, 3)), net.conv(net.x, 4, group=2)
    free = net.given(normal(3, 8, 7, 5), ["N", 8, "H", 5])
    assert net.check(frozen, grouped, net.conv(free, 4))[0] == set()


@pytest.mark.parametrize("frozen", [None, "0.*", "[26].*", "?.1.*"])
@pytest.mark.parametrize("training", [False, True])
def test_a_fit_with_a_short_last_batch_takes_the_steps_of_pytorch(training, frozen):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        module = nn.Sequential(
            *(ConvNorm(3, 8, 5, stride=2), nn.Tanh(), ConvNorm(8, 48, 1), nn.ReLU6()),
            *(ConvNorm(48, 48, stride=2, groups=48), nn.SiLU(), ConvNorm(48, 64), pooled_head(64)),
        ).train(training)
        for array in module.state_dict().values():  # the exporter merges equal tensors
            array += (0.1 * torch.rand(array.shape)).to(array.dtype)
    X, y = normal(11, 3, 30, 37), labels(11)
    mode = torch.onnx.TrainingMode.PRESERVE
    model = zoo.to_onnx(deepcopy(module), {"x": X}, False, training=mode, do_constant_folding=False)
    fitted = classifier(model, frozen=frozen, batch_size=8, max_iter=1).fit(X, y)
    trained = [p for name, p in module.named_parameters() if not fnmatch(name, frozen or "")]
    torch_fit(module, torch.optim.SGD(trained, 0.1), X, y, epochs=1, batch_size=8)
    assert len(fitted.weights_) >= len(trained)
    for name, weight in fitted.weights_.items():
        if "running_var" not in name:  # PyTorch's is unbiased
            close(weight, module.state_dict()[name], 1e-3)
