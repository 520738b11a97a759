"""Models whose rows meet, or whose batch size is fixed: `predict` is what the export computes."""

import io
import logging
import pickle
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from onnxcustom import Head, LoRA, OnnxLearner
from onnxcustom.compiler import evaluator
from onnxcustom.compiler.trunk import Trunk
from onnxcustom.exceptions import UnsupportedModelError

from support import normal, parse, run, untraced, zoo
from support.apart import in_groups
from support.fitting import classifier, close, labels, regressor, same_weights, torch_fit

X, Y = normal(12, 4), normal(12, 2)
STORED = {"a": normal(4, 4), "b": normal(4, 2)}
CENTRED = "h = MatMul(x, a) m = ReduceMean(h, zero) c = Sub(h, m) y = MatMul(c, b)"
BRANCHING = """h = MatMul(x, a) s = ReduceSum<keepdims=0>(h) up = Greater(s, nought)
    c = If(up) <then_branch = p () => (float[] t) { t = Tanh(h) },
                else_branch = q () => (float[] e) { e = MatMul(x, a) }> y = MatMul(c, b)"""


def model(nodes, rows="N", outputs="float[] y", **more):
    numbers = {"zero": [0], "nought": np.float32(0)}
    return parse(f"g (float[{rows},4] x) => ({outputs}) {{ {nodes} }}", **STORED | numbers | more)


def centred(h):
    return h - h.mean(0)


def branching(h):
    return h.tanh() if h.sum() > 0 else h


def by_pytorch(middle, size, **settings):
    """SGD on batches that are run `size` rows at a time."""
    weights = {name: torch.tensor(w, requires_grad=True) for name, w in STORED.items()}
    a, b = weights.values()

    def forward(x):
        return torch.cat([middle(group @ a) @ b for group in x.split(size)])

    torch_fit(forward, torch.optim.SGD([a, b], 0.1), X, Y, F.mse_loss, **settings)
    return weights


@pytest.fixture
def grouped(caplog):
    """Tells whether a model has been run in groups."""
    caplog.set_level(logging.INFO, "onnxcustom")
    return lambda: "at a time" in caplog.text


@pytest.fixture
def tiny_chunks(monkeypatch):
    monkeypatch.setattr(evaluator, "CHUNK_ELEMENTS", 20)


def exported(module, feeds):
    file, arguments = io.BytesIO(), tuple(map(torch.from_numpy, feeds.values()))
    with untraced(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module.eval(), arguments, file, input_names=list(feeds), dynamo=False)
    return onnx.load_from_string(file.getvalue())


# A dynamic model.


def test_rows_that_meet_are_trained_by_batch_and_predicted_together(tiny_chunks):
    fitted = regressor(model(CENTRED)).fit(X, Y, X_val=X, y_val=Y)
    same_weights(fitted.weights_, by_pytorch(centred, 4))
    expected = run(fitted.to_onnx(), {"x": X})["y"]
    close(fitted.predict(X), expected)
    close(fitted.history_[-1]["val_loss"], np.mean((expected - Y) ** 2))


def test_rows_that_meet_and_do_not_fit_in_memory_get_a_warning(monkeypatch):
    fitted = regressor(model(CENTRED)).fit(X, Y)
    monkeypatch.setattr(evaluator, "MEETING_ELEMENTS", 20)
    with pytest.warns(UserWarning, match="5 at a time"):
        close(fitted.predict(X), in_groups(fitted.to_onnx(), {"x": X}, 5))


def test_lbfgs_sees_all_the_rows_together_where_they_meet(tiny_chunks):
    fitted = regressor(model(CENTRED), optimizer="lbfgs", trainable="b", max_iter=50)
    features = (X - X.mean(0)) @ STORED["a"]
    close(fitted.fit(X, Y).predict(X), features @ np.linalg.lstsq(features, Y, rcond=None)[0], 1e-2)


@pytest.mark.parametrize(
    ("middle", "function", "is_cached"),
    [
        ("c = Tanh(h)", torch.tanh, True),
        ("m = ReduceMean(h, zero) c = Sub(h, m)", centred, False),
        # Rows meet only where one is large, which none of the first few is.
        ("m = ReduceMax(h) k = Max(m, nine) c = Div(h, k)", lambda h: h / h.max().clamp(9), False),
    ],
)
def test_a_frozen_trunk_is_cached_only_as_far_as_rows_stay_apart(
    middle, function, is_cached, monkeypatch
):
    seen, x = [], np.vstack([X[:-1], 30 * X[-1:]])
    monkeypatch.setattr(
        Trunk, "__call__", lambda *args, own=Trunk.__call__: _noted(seen, own(*args))
    )
    nodes = f"h = MatMul(x, a) {middle} y = MatMul(c, b)"
    fitted = regressor(model(nodes, nine=np.float32(9)), trainable="b", learning_rate=1e-3).fit(
        x, Y
    )
    a, b = torch.tensor(STORED["a"]), torch.tensor(STORED["b"], requires_grad=True)
    torch_fit(lambda x: function(x @ a) @ b, torch.optim.SGD([b], 1e-3), x, Y, F.mse_loss)
    same_weights(fitted.weights_, {"b": b})
    (cached,) = (column for key, column in seen[0].columns.items() if key.startswith("trunk"))
    close(cached, np.tanh(x @ STORED["a"]) if is_cached else x @ STORED["a"])


def _noted(seen, result):
    seen.append(result)
    return result


@pytest.mark.parametrize("middle", ["c = Identity(h)", "c = Softmax<axis=0>(h)"])
def test_results_are_unfolded_in_the_order_that_the_model_folded_them(middle):
    nodes = f"h = MatMul(x, b) {middle} t = Transpose(c) y = Reshape(t, column)"
    fitted = regressor(model(nodes, column=[-1, 1])).fit(X, Y)
    close(fitted.predict(X), run(fitted.to_onnx(), {"x": X})["y"].reshape(2, -1).T)


@pytest.mark.parametrize("last", ["ReduceMean(h, zero)", "Gemm<transB=1>(h, h)"])
def test_an_output_without_a_result_for_each_row_is_refused(last):
    with pytest.raises(
        UnsupportedModelError, match=r"one result for each row.*node 'pool'"
    ) as error:
        regressor(model(f"h = MatMul(x, b) [pool] y = {last}")).fit(X, Y)
    assert "xport" not in str(error.value)


@pytest.mark.parametrize("shape", [[1, 4], [1, -1]])
def test_a_model_that_declares_any_size_but_only_runs_on_one_row(shape, grouped):
    nodes = "h = MatMul(x, a) c = Reshape(h, shape) y = MatMul(c, b)"
    fitted = regressor(model(nodes, shape=shape)).fit(X, Y)
    same_weights(fitted.weights_, by_pytorch(lambda h: h, 1))
    assert not grouped()


@pytest.mark.parametrize("rows", ["N", 1, 2])
@pytest.mark.parametrize("ending", ["y = Squeeze(z)", "s = Squeeze(z) y = Tanh(s)"])
def test_a_squeeze_that_drops_the_axis_of_a_lone_row(ending, rows):
    made = model(f"z = MatMul(x, c) {ending}", rows, c=normal(4, 1))
    fitted = regressor(made, learning_rate=0.01).fit(X[:9], Y[:9, 0])  # the last batch has one row
    z = X @ fitted.weights_["c"][:, 0]
    for count in (1, 5):
        close(fitted.predict(X[:count]), (np.tanh(z) if "Tanh" in ending else z)[:count])


# A fixed batch size.


@pytest.mark.parametrize(
    ("nodes", "middle", "size"),
    [(BRANCHING, branching, 1), (BRANCHING, branching, 2), (CENTRED, centred, 2)],
    ids=["one row", "branch on two", "mean of two"],
)
def test_groups_add_up_their_gradients(nodes, middle, size, grouped, tiny_chunks):
    fitted = regressor(model(nodes, size)).fit(X, Y)
    assert grouped()
    same_weights(fitted.weights_, by_pytorch(middle, size))
    restored = pickle.loads(pickle.dumps(fitted))
    close(restored.predict(X), in_groups(fitted.to_onnx(), {"x": X}, size))


def test_each_row_draws_its_own_noise():
    nodes = "n = RandomNormal<shape=[1, 4]>() h = Add(x, n) y = MatMul(h, b)"
    found = regressor(model(nodes, 1)).fit(X, Y).predict(np.zeros((50, 4)))
    assert len(np.unique(found[:, 0])) == 50


def test_a_short_last_group_is_filled_from_the_start():
    fitted = regressor(model(CENTRED, 3), batch_size=5).fit(X, Y)
    filled = np.vstack([X[:4], X[:2]])
    close(fitted.predict(X[:4]), in_groups(fitted.to_onnx(), {"x": filled}, 3)[:4])
    close(fitted.predict(X[:1]), np.zeros((1, 2)))


@pytest.mark.parametrize("recipe", [lambda m: m, LoRA, Head], ids=["plain", "lora", "head"])
def test_a_classifier_in_groups(recipe):
    nodes = BRANCHING.replace("y =", "z =") + " y = Softmax(z)"
    fitted = classifier(recipe(model(nodes, 1, "float[1,2] y"))).fit(X, labels(12, classes=2))
    export = fitted.to_onnx()
    found = [run(export, {"x": x[None]})[export.graph.output[-1].name] for x in X]
    close(fitted.predict_proba(X), np.concatenate(found))


def test_what_runs_row_by_row_is_cached_when_it_is_frozen(monkeypatch):
    seen = []
    monkeypatch.setattr(
        Trunk, "__call__", lambda *args, own=Trunk.__call__: _noted(seen, own(*args))
    )
    regressor(model(BRANCHING, 1), trainable="b").fit(X, Y)
    close(seen[0].columns["trunk.0"], torch.stack([*map(branching, torch.tensor(X @ STORED["a"]))]))


def test_a_loss_inside_a_fixed_model_is_the_mean_of_its_groups():
    nodes = "h = MatMul(x, a) y = MatMul(h, b) s = Mul(y, y) loss = ReduceMean<keepdims=0>(s)"
    settings = {"optimizer": "sgd", "shuffle": False, "batch_size": 4, "max_iter": 2, "tol": None}
    fixed, dynamic = (
        OnnxLearner(model(nodes, rows, "float loss, float[] y"), **settings).fit(X)
        for rows in (2, "N")
    )
    same_weights(fixed.weights_, dynamic.weights_)
    close(fixed.transform(X[:5]), dynamic.transform(X[:5]))


@pytest.mark.parametrize("size", [1, 4])  # four is also the number of heads, or their size
@pytest.mark.parametrize("name", ["vit", "transformer", "bert", "llama", "gru", "unet"])
def test_the_zoo_is_lifted(name, size, grouped):
    feeds = zoo.inputs(name, 8)
    fixed = exported(zoo.module(name), zoo.inputs(name, size))
    fitted = regressor(fixed, learning_rate=1e-3).fit(feeds, in_groups(fixed, feeds, size) + 1)
    close(fitted.predict(feeds), in_groups(fitted.to_onnx(), feeds, size), 1e-3)
    assert not grouped()


@pytest.mark.parametrize(("size", "picked"), [(1, [0]), (2, [0, 1]), (2, [1, 0]), (2, [0, 0])])
@pytest.mark.parametrize("lookup", ["f = Reshape(h, flat) c = Gather(f, i)", "c = GatherND(h, j)"])
def test_lookups_by_the_numbers_of_the_exported_rows(lookup, size, picked, grouped):
    rows, columns = np.meshgrid(picked, [3, 0, 0, 2], indexing="ij")
    indices = {"flat": [-1], "i": 4 * rows + columns, "j": np.stack([rows, columns], -1)}
    fitted = regressor(model(f"h = MatMul(x, a) {lookup} y = MatMul(c, b)", size, **indices))
    close(fitted.fit(X, Y).predict(X), in_groups(fitted.to_onnx(), {"x": X}, size))
    assert grouped() == (picked != list(range(size)))


def test_the_size_of_a_head_is_not_taken_for_the_batch(grouped):
    layer = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True))
    x = normal(16, 8, 8)
    fitted = regressor(exported(layer, {"x": x[:4]}), batch_size=8).fit(x, x)
    close(fitted.predict(x), in_groups(fitted.to_onnx(), {"x": x}, 4), 1e-3)
    assert not grouped()


@pytest.mark.parametrize("is_uniform", [True, False])
def test_a_stored_tensor_with_a_slice_for_each_exported_row(is_uniform, grouped):
    shift = normal(3, 4)[[0, 0, 0 if is_uniform else 1]]
    nodes = "h = MatMul(x, a) c = Add(h, shift) y = MatMul(c, b)"
    fitted = regressor(model(nodes, 3, shift=shift), trainable=["shift", "b"], batch_size=6)
    close(fitted.fit(X, Y).predict(X), in_groups(fitted.to_onnx(), {"x": X}, 3))
    assert grouped() != is_uniform and (fitted.weights_["shift"] != shift).all()


@pytest.mark.parametrize(
    ("size", "copies", "limit"),
    [(1, 1, None), (2, 1, None), (4, 1, None), (3, 3, None), (3, 3, 0.1)],
)
def test_a_token_that_is_expanded_to_the_exported_rows_is_trained(size, copies, limit, grouped):
    """The exporter may have expanded it already."""
    nodes = """first = Expand(token, shape)  both = Concat<axis=1>(first, x)  h = MatMul(both, w)
        y = Tanh(h)"""
    start = {"token": normal(1, 3), "w": normal(7, 2)}
    in_file = start | {"token": start["token"].repeat(copies, 0), "shape": [size, 3]}
    learner = regressor(model(nodes, size, **in_file), clip_norm=limit).fit(X, Y)
    token, w = weights = [torch.tensor(array, requires_grad=True) for array in start.values()]

    def forward(x):
        return (torch.cat([token.expand(len(x), -1), x], 1) @ w).tanh()

    def clip(*_):
        torch.nn.utils.clip_grad_norm_(weights, limit or np.inf)

    (steps := torch.optim.SGD(weights, 0.1)).register_step_pre_hook(clip)
    torch_fit(forward, steps, X, Y, F.mse_loss)
    same_weights(learner.weights_, {"token": token.detach().repeat(copies, 1), "w": w.detach()})
    assert not grouped()
