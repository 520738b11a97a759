"""Fitting on an iterable of batches."""

import threading

import numpy as np
import onnx.parser
import pytest
import torch
from onnx import numpy_helper
from scipy import sparse

from onnxcustom import MLP, DistilledRegressor, OnnxLearner
from onnxcustom.exceptions import ConvergenceError
from onnxcustom.fitting import sessions
from onnxcustom.training import SGD

from support.fitting import classifier, close, cross_entropy, labels, regressor, same_weights

X = np.random.default_rng(0).normal(size=(22, 5))
Y = np.array(["a", "b", "c"])[np.sort(labels(22))]
WEIGHTS = np.arange(22) % 3 + 0.5
SMALL = MLP((3,), standardize=False)


def cut(*columns, size=4):
    return [tuple(c[i : i + size] for c in columns) for i in range(0, columns[0].shape[0], size)]


def streaming(make=classifier, model=SMALL, **params):
    return make(model, batch_size="auto", **params)


class Loader:
    """Has no length, and starts a generator afresh for each pass."""

    def __init__(self, generate):
        self.generate, self.passes = generate, 0

    def __iter__(self):
        self.passes += 1
        return self.generate()


@pytest.fixture(autouse=True)
def no_thread_left():
    yield
    assert not [thread for thread in threading.enumerate() if "reader" in thread.name]


@pytest.mark.parametrize(
    "params",
    [{}, {"accumulate": 4, "optimizer": "adam"}, {"class_weight": {"a": 3}, "average": "ema"}],
)
def test_batches_train_as_the_joined_rows_do(params):
    loader = Loader(lambda: iter(cut(X, Y, WEIGHTS)))
    found = streaming(**params).fit(loader)
    expected = classifier(SMALL, **params).fit(X, Y, WEIGHTS)
    same_weights(found.weights_, expected.weights_, 1e-9)
    close(found.loss_curve_, expected.loss_curve_, 1e-9)
    assert found.classes_.tolist() == ["a", "b", "c"]
    assert loader.passes == 1 + found.n_iter_


def test_declared_classes_spare_a_pass():
    loader = Loader(lambda: iter(cut(X, Y)))
    found = streaming().fit(loader, classes=["a", "b", "c"])
    same_weights(found.weights_, classifier(SMALL).fit(X, Y).weights_)
    assert loader.passes == found.n_iter_


def test_some_batches_may_have_no_weights():
    batches = [b if i % 2 else b[:2] for i, b in enumerate(cut(X, Y, WEIGHTS))]
    weights = np.where(np.arange(22) // 4 % 2, WEIGHTS, 1)
    expected = classifier(SMALL).fit(X, Y, weights)
    same_weights(streaming().fit(batches).weights_, expected.weights_)


def test_a_warm_start_takes_up_a_new_loss():
    found, expected = streaming(regressor).fit(cut(X, X[:, 0])), regressor(SMALL).fit(X, X[:, 0])
    found.set_params(warm_start=True, loss="absolute_error").fit(cut(X, X[:, 0]))
    expected.set_params(warm_start=True, loss="absolute_error").fit(X, X[:, 0])
    same_weights(found.weights_, expected.weights_)


def test_a_torch_data_loader(capsys):
    y = X[:, 0] + 1
    data = torch.utils.data.TensorDataset(torch.from_numpy(X), torch.from_numpy(y))
    found = streaming(regressor, verbose=1).fit(torch.utils.data.DataLoader(data, 4))
    same_weights(found.weights_, regressor(SMALL).fit(X, y).weights_)
    assert "100%" in capsys.readouterr().err


def test_sparse_batches_and_dense_ones_may_be_mixed():
    wide = sparse.random_array((22, 1000), density=0.01, rng=0, format="csr")
    batches = [(x.toarray() if i % 2 else x, y) for i, (x, y) in enumerate(cut(wide, Y))]
    expected = classifier(SMALL).fit(wide.toarray(), Y)
    same_weights(streaming().fit(batches).weights_, expected.weights_)


def test_the_other_estimators_take_batches():
    y, teacher = X[:, 0], regressor(SMALL, random_state=1).fit(X, X[:, 1]).to_onnx()
    learner = OnnxLearner(**streaming(regressor).get_params(deep=False))
    same_weights(learner.fit(cut(X, y)).weights_, regressor(SMALL).fit(X, y).weights_)
    found = DistilledRegressor(streaming(regressor), teacher).fit([(x, None) for (x,) in cut(X)])
    same_weights(found.weights_, DistilledRegressor(regressor(SMALL), teacher).fit(X).weights_)


def test_padded_text_equals_pytorch_and_is_compiled_twice(monkeypatch):
    rng = np.random.default_rng(0)
    table, head = (torch.tensor(rng.normal(size=s), requires_grad=True) for s in [(9, 4), (4, 3)])
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
        tagger (int64[N,T] ids) => (double[N,T,3] z)
        { e = Gather(table, ids)  z = MatMul(e, head) }""")
    for name, weight in {"table": table, "head": head}.items():
        model.graph.initializer.append(numpy_helper.from_array(weight.detach().numpy(), name))
    batches = []
    for shape in [(3, 5), (2, 5), (4, 7), (1, 2), (5, 1), (2, 3), (3, 9)]:
        ids, y = rng.integers(9, size=shape), rng.integers(3, size=shape)
        y[1:, 3:] = -100
        batches.append(({"ids": ids}, y))
    built, original = [], sessions.Stepper
    monkeypatch.setattr(sessions, "Stepper", lambda *args: built.append(1) or original(*args))
    found = streaming(model=model, optimizer=SGD(momentum=0.9)).fit(batches, X_val=batches)

    speeds = {table: 0, head: 0}
    for x, y in batches * 2:
        loss = cross_entropy(table[x["ids"]] @ head, torch.from_numpy(y))
        for weight, g in zip(speeds, torch.autograd.grad(loss, [table, head])):
            speeds[weight] = 0.9 * speeds[weight] + g
            weight.data -= 0.1 * speeds[weight]
    same_weights(found.weights_, {"table": table, "head": head}, 1e-6)
    ids, y = (
        np.concatenate([a.ravel() for a in c]) for c in zip(*[(x["ids"], y) for x, y in batches])
    )
    close(found.history_[-1]["val_loss"], cross_entropy(table[ids] @ head, torch.from_numpy(y)))
    assert len(built) == 2


@pytest.mark.parametrize("trains_on_batches", [True, False])
def test_early_stopping_on_validation_batches(trains_on_batches):
    params = {"early_stopping": True, "max_iter": 30, "tol": 1e-3, "n_iter_no_change": 1}
    expected = classifier(SMALL, **params).fit(X, Y, X_val=-X, y_val=Y)
    found = streaming(**params) if trains_on_batches else classifier(SMALL, **params)
    found.fit(*([cut(X, Y)] if trains_on_batches else [X, Y]), X_val=cut(-X, Y, size=7))
    assert found.n_iter_ == expected.n_iter_ < 30
    same_weights(found.weights_, expected.weights_)


def test_a_loader_may_refill_its_buffers():
    def refill():
        x, y = np.empty((2, 5)), np.empty(2)
        for x[:], y[:] in cut(X, X[:, 0], size=2):
            yield x, y

    expected = regressor(SMALL, batch_size=2).fit(X, X[:, 0])
    same_weights(streaming(regressor).fit(Loader(refill)).weights_, expected.weights_)


def test_batches_are_read_a_bounded_way_ahead_while_the_step_runs(monkeypatch):
    read, ahead, run = threading.Semaphore(0), [], sessions.Stepper.run
    batches = cut(X, X[:, 0], size=2)

    def generate():
        for batch in batches:
            ahead.append(threading.current_thread())
            read.release()
            yield batch

    def first_step(self, *arguments):
        assert all(read.acquire(timeout=10) for _ in range(4))
        assert not read.acquire(timeout=0.05)
        monkeypatch.undo()
        return run(self, *arguments)

    monkeypatch.setattr(sessions.Stepper, "run", first_step)
    streaming(regressor, max_iter=1).fit(generate())
    assert len(set(ahead) - {threading.current_thread()}) == len(set(ahead)) == 1


@pytest.mark.parametrize("good", [0, 3])
def test_an_error_in_the_iterable_surfaces_as_itself(good):
    error = OSError("the disk has gone")

    def generate():
        yield from cut(X, X[:, 0])[:good]
        raise error

    learner = streaming(regressor).fit(cut(X, X[:, 1]))
    before = learner.weights_
    with pytest.raises(OSError, match="disk") as caught:
        learner.fit(Loader(generate))
    assert caught.value is error
    same_weights(learner.weights_, before, 0)


def test_a_bad_batch_ends_an_endless_iterable():
    closed = []

    def generate():
        try:
            yield X, X[:, 0]
            while True:
                yield X * np.nan, X[:, 0]
        finally:
            closed.append(True)

    with pytest.raises(ValueError, match="NaN"):
        streaming(regressor).fit(Loader(generate))
    assert closed


def test_a_generator_serves_one_epoch_only():
    expected, classes = classifier(SMALL, max_iter=1).fit(X, Y).weights_, ["a", "b", "c"]
    same_weights(streaming(max_iter=1).fit(iter(cut(X, Y)), classes=classes).weights_, expected)
    same_weights(streaming().partial_fit(iter(cut(X, Y)), classes=classes).weights_, expected)
    with pytest.raises(ValueError, match=r"X is an iterator.*max_iter=2"):
        streaming().fit(iter(cut(X, Y)))
    with pytest.raises(ValueError, match="X_val is an iterator"):
        streaming().fit(cut(X, Y), X_val=iter(cut(X, Y)))
    once = iter(cut(X, Y))
    with pytest.raises(ValueError, match="X gave no batches"):
        streaming().fit(Loader(lambda: once))


def test_divergence_is_told_from_an_easy_first_batch():
    batches = [(X * 0, np.zeros(22)), (X, X[:, 0] * 1e4), (X * 0, np.zeros(22))]
    assert streaming(regressor, MLP(()), learning_rate=1e-3).fit(batches).n_iter_ == 2
    with pytest.raises(ConvergenceError):
        streaming(regressor, MLP(()), learning_rate=5.0).fit(cut(X, X[:, 0]))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("batch_size", 4),
        ("optimizer", "lbfgs"),
        ("early_stopping", True),
        ("class_weight", "balanced"),
        ("checkpoint", "never-made"),
    ],
)
def test_settings_that_cannot_be_combined_are_named(name, value):
    with pytest.raises(ValueError, match=f"{name}=.* cannot be combined with batches"):
        streaming().set_params(**{name: value}).fit(cut(X, Y))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([X], "requires y to be passed"),
        ([X.tolist()], "requires y to be passed"),
        ([Loader(lambda: iter(cut(X, Y))), Y], "y has to be in each"),
        ([cut(X, Y), None, WEIGHTS], "sample_weight has to be in each"),
        ([Loader(lambda: iter([X]))], r"must be \(X, y\)"),
        ([[(X, Y), (X[:, :3], Y)]], "3 features"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        streaming().fit(*arguments)
