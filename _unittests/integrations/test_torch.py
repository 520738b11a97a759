"""OrtModule against eager PyTorch."""

import copy
import gc
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.integrations.torch import OrtModule
from onnxcustom.runtime.devices import available_devices


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def mlp():
    return nn.Sequential(nn.Linear(5, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))


def cnn():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True), nn.MaxPool2d(2),
        nn.Conv2d(4, 4, 2, groups=2), nn.InstanceNorm2d(4, track_running_stats=True),
        nn.Flatten(), nn.Linear(16, 3),
    )  # fmt: skip


class Transformer(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.embedding = nn.Embedding(11, 8, padding_idx=0)
        self.layer = nn.TransformerEncoderLayer(8, 2, 16, dropout, batch_first=True)
        self.head = nn.Linear(8, 11)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        return self.head(self.layer(self.embedding(ids))).mean(1)


class Formula(nn.Module):
    """A function of one linear layer and the arguments."""

    def __init__(self, function):
        super().__init__()
        self.layer, self.function = nn.Linear(3, 3), function

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def pair(module):
    return module, OrtModule(copy.deepcopy(module))


def assert_same_gradients(eager, wrapped):
    expected, found = ({k: p.grad for k, p in m.named_parameters()} for m in (eager, wrapped))
    assert_close(found, expected, atol=2e-5, rtol=1e-4)


CASES = {
    "mlp": (mlp, lambda n: torch.randn(n, 5)),
    "cnn": (cnn, lambda n: torch.randn(n, 2, 6, 6)),
    "transformer": (Transformer, lambda n: torch.randint(11, (n, n + 1))),
}


@pytest.mark.parametrize("name", CASES)
def test_a_training_loop_equals_eager(name):
    build, draw = CASES[name]
    eager, wrapped = pair(build())
    optimizers = [torch.optim.SGD(m.parameters(), 0.05, momentum=0.9) for m in (eager, wrapped)]
    for rows in (6, 6, 9, 4):
        x, y = draw(rows), torch.randint(3, (rows,))
        for module, optimizer in zip((eager, wrapped), optimizers):
            optimizer.zero_grad()
            nn.functional.cross_entropy(module(x), y).backward()
            optimizer.step()
        assert_same_gradients(eager, wrapped)
    assert wrapped.n_exports == 1
    assert_close(wrapped.state_dict(), eager.state_dict(), atol=2e-5, rtol=1e-4)

    before = copy.deepcopy(wrapped.state_dict())
    with torch.no_grad():
        assert_close(wrapped.eval()(x), eager.eval()(x), atol=1e-4, rtol=1e-4)
    assert_close(wrapped.state_dict(), before, atol=0, rtol=0)
    wrapped.train()(x)
    assert wrapped.n_exports == 2


def test_two_forwards_before_one_backward():
    eager, wrapped = pair(mlp())
    a, b = torch.randn(4, 5), torch.randn(7, 5)
    for module in (eager, wrapped):
        loss = (module(a).mean(0) * module(b).square().mean(0)).sum()
        gc.collect()
        loss.backward(retain_graph=True)
        loss.backward()
    assert_same_gradients(eager, wrapped)
    assert_close(wrapped.state_dict(), eager.state_dict())
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_no_grad_and_requires_grad_need_no_new_export():
    eager, wrapped = pair(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2), nn.Tanh()))
    x = torch.randn(3, 5).T
    with torch.inference_mode():
        assert not wrapped(x).requires_grad
    found = []
    for module in (eager, wrapped):
        module.get_submodule("0").requires_grad_(False)
        module(leaf := x.clone().requires_grad_()).sum().backward()
        found.append(leaf.grad)
    assert_close(*found)
    assert_same_gradients(eager, wrapped)
    assert wrapped.module[0].weight.grad is None
    assert not wrapped.requires_grad_(False)(x).requires_grad
    assert wrapped.n_exports == 1

    y = wrapped.requires_grad_(True)(x)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(y.sum(), wrapped.module[0].weight, create_graph=True)
    with torch.no_grad():
        wrapped.module[2].weight += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_it_stands_in_for_the_original():
    original = Transformer()
    wrapped = OrtModule(original)
    assert wrapped.module is original and wrapped.head is original.head
    assert [id(p) for p in wrapped.parameters()] == [id(p) for p in original.parameters()]
    assert list(wrapped.state_dict()) == list(original.state_dict())
    wrapped.label = "tiny"
    assert original.label == wrapped.label == "tiny"
    with pytest.raises(AttributeError, match="missing"):
        wrapped.missing  # noqa: B018
    original.eval()
    assert not wrapped.training
    assert wrapped.train().double().head.weight.dtype == torch.float64
    assert original.training and original.layer.training

    other = nn.Sequential(Transformer().double())
    nn.Sequential(wrapped).load_state_dict(other.state_dict())
    assert_close(nn.Sequential(wrapped).state_dict(), other.state_dict())
    with pytest.raises(TypeError, match="not function"):
        OrtModule(mlp)


def test_copies_and_pickles_are_independent():
    wrapped, x = OrtModule(nn.Linear(3, 2)), torch.randn(4, 3)
    expected = wrapped(x).detach()
    twins = copy.deepcopy(wrapped), pickle.loads(pickle.dumps(wrapped))
    wrapped.apply(lambda layer: nn.init.zeros_(layer.weight))
    assert_close(wrapped(x), wrapped.bias.expand(4, 2))
    assert all(next(twin.parameters()) is twin.module.weight for twin in twins)
    assert_close(twins[1](x), expected)


def test_nested_arguments_and_results():
    def function(self, pair, *, scale=1, flags=None):
        h = self.layer(pair[0]) * scale
        return {"h": h, "rest": (h.argmax(1), None, self.spare(pair[1]) * flags), "n": 3}

    module = Formula(function)
    module.spare, module.unused = nn.Linear(3, 3), nn.Linear(1, 1)
    eager, wrapped = pair(module)
    x, flags = (torch.randn(4, 3), torch.randn(2, 3)), torch.tensor([True, False, True])
    for scale in (2, 3, 2):
        expected, found = (m(x, scale=scale, flags=flags) for m in (eager, wrapped))
        assert_close(found, expected)
    assert wrapped.n_exports == 2
    for result in (expected, found):
        result["h"].mul_(2).sum().backward()
    assert_same_gradients(eager, wrapped)
    assert wrapped.spare.weight.grad is None and wrapped.unused.weight.grad is None
    with pytest.raises(TypeError, match="the arguments must be tensors"):
        wrapped(object())


def test_a_recurrent_layer():
    eager, wrapped = pair(nn.LSTM(3, 4, batch_first=True))
    for shape in ((2, 3, 3), (4, 3, 3)):
        x = torch.randn(shape)
        expected, found = eager(x), wrapped(x)
        assert_close(found, expected)
        for y, (_, cell) in (expected, found):
            (y.square().sum() + cell.sum()).backward()
    assert_same_gradients(eager, wrapped)


def test_a_branch_on_a_size_is_exported_again():
    eager, wrapped = pair(Formula(lambda self, x: self.layer(x) * (2 if x.shape[0] > 4 else 3)))
    for rows in (6, 3, 8, 2, 1):
        x = torch.randn(rows, 3)
        assert_close(wrapped(x), eager(x))
    assert wrapped.n_exports == 3


def test_gradients_stop_where_autograd_stops():
    def function(self, x):
        h = self.layer(x)
        with torch.no_grad():
            frozen, view = self.layer(h).tanh().mul_(h), h.T
        self.last = h
        self.calls = self.calls + 1
        return h * h.detach() + h * frozen + h * h.data.sin() + h * view.T + h * self.calls

    module = Formula(function)
    module.register_buffer("calls", torch.zeros(()))
    eager, wrapped = pair(module)
    x = torch.randn(4, 3)
    for m in (eager, wrapped):
        (m(x) * m(x)).sum().backward()
    assert_same_gradients(eager, wrapped)
    assert wrapped.calls == 2 and not hasattr(wrapped, "last")


def test_dropout_follows_the_mode_and_the_seed():
    def function(self, x):
        keys = torch.zeros(1, 1, 50, 3)
        attended = nn.functional.scaled_dot_product_attention(keys, keys, keys + 1, dropout_p=0.5)
        return self.dropout(x), attended

    module = Formula(function)
    module.dropout = nn.Dropout(0.25)
    wrapped, x = OrtModule(module), torch.ones(100, 40, requires_grad=True)
    y, attended = wrapped(x)
    y.sum().backward()
    assert_close(x.grad, y)
    assert_close(y.unique(), torch.tensor([0, 4 / 3]))
    assert (y == 0).float().mean() == pytest.approx(0.25, abs=0.03)
    assert attended.std() > 0.05
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        with torch.no_grad():
            draws.append(wrapped(x)[0])
    assert draws[0].equal(draws[1]) and not draws[0].equal(draws[2])
    module.dropout.eval()
    assert_close(wrapped(x)[0], x)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 1

    @staticmethod
    def backward(ctx, g):
        return -g


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda self, x: Reversal.apply(self.layer(x)), "custom autograd function Reversal"),
        (lambda self, x: x if x.sum() > 0 else -x, "cannot export Formula"),
        (lambda self, x: self.layer(x.relu_()), "changes an argument in place"),
        (lambda self, x: self.layer(x).register_hook(abs), "register_hook"),
        (lambda self, x: self.layer.weight.data.mul_(2) @ x.T, "behind autograd's back"),
    ],
)
def test_what_would_be_wrong_is_refused(function, message):
    with pytest.raises(UnsupportedModelError, match=message):
        OrtModule(Formula(function))(torch.randn(4, 3))


def test_a_cumulative_average_is_refused():
    with pytest.raises(UnsupportedModelError, match="cannot export BatchNorm1d"):
        OrtModule(nn.BatchNorm1d(3, momentum=None))(torch.randn(4, 3))


@pytest.mark.skipif(
    not torch.cuda.is_available() or "cuda:0" not in available_devices(),
    reason="no CUDA device starts here",
)
def test_on_a_gpu():
    eager, wrapped = pair(mlp().cuda())
    x = torch.randn(6, 5, device="cuda")
    for module in (eager, wrapped):
        module(x).square().mean().backward()
    assert_close(wrapped.module[0].weight.grad, eager[0].weight.grad, atol=1e-2, rtol=1e-2)
