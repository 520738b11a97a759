"""OnnxLearner: several targets, a model's own loss, and an encoder in a Pipeline."""

import pickle

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss, mean_squared_error
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline

from onnxcustom import MLP, OnnxClassifier, OnnxLearner, OnnxRegressor
from onnxcustom.training import Huber

from support import normal, parse, run

N = 22
X = normal(N, 4, dtype=float)
KINDS = np.array(["ant", "bee", "cow"])
COLUMN = X[:, :3].argmax(1)
Y = {"price": X @ [1.0, -2, 0, 1], "kind": KINDS[COLUMN]}
WEIGHT = np.linspace(0, 2, N)
SGD = {"optimizer": "sgd", "learning_rate": 0.1, "batch_size": 8, "shuffle": False, "tol": None}
LOSS = {"price": (Huber(0.5), 0.3), "kind": "log_loss"}
START = {
    name: 0.5 * normal(*shape, dtype=float)
    for name, shape in {"w": (4, 5), "a": (5, 1), "b": (5, 3), "d": (5, 4)}.items()
}
TRUNK = "h = MatMul(x, w) code = Tanh(h)"


def model(inputs, outputs, body):
    weights = {name: w for name, w in START.items() if name == "w" or f", {name})" in body}
    return parse(f"g (double[N,4] x {inputs}) => ({outputs}) {{ {TRUNK} {body} }}", **weights)


TWO = model(
    "",
    "double[N,1] price, double[N,3] kind",
    "price = MatMul(code, a) z = MatMul(code, b) kind = Softmax(z)",
)
OWN = model(
    ", int64[N] labels",
    "double loss, double[N,3] logits",
    "logits = MatMul(code, b) loss = SoftmaxCrossEntropyLoss(logits, labels)",
)
AUTOENCODER = model(
    "",
    "double[N,5] code, double[N] loss",
    """back = MatMul(code, d) e = Sub(back, x) s = Mul(e, e) last = Constant<value_ints=[1]>()
    loss = ReduceMean<keepdims=0>(s, last)""",
)


def in_torch(objective, epochs=3):
    """The weights after SGD on `objective(code, weights, rows)`, and its value in each step."""
    weights = {name: torch.tensor(w, requires_grad=True) for name, w in START.items()}
    optimizer, values = torch.optim.SGD(weights.values(), lr=0.1), []
    for rows in [slice(i, i + 8) for i in range(0, N, 8)] * epochs:
        optimizer.zero_grad()
        loss = objective(torch.tanh(torch.tensor(X[rows]) @ weights["w"]), weights, rows)
        loss.backward()
        optimizer.step()
        values.append(loss.item())
    return {name: w.detach().numpy() for name, w in weights.items() if w.grad is not None}, values


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, array in expected.items():
        assert_allclose(found[name], array, atol=1e-9)


def cross_entropy(code, weights, rows):
    return F.cross_entropy(code @ weights["b"], torch.tensor(COLUMN[rows]), reduction="none")


@pytest.mark.parametrize("weight", [None, WEIGHT])
def test_two_tasks_follow_torch(weight):
    def objective(code, weights, rows):
        price = torch.tensor(Y["price"][rows])
        huber = F.huber_loss((code @ weights["a"])[:, 0], price, delta=0.5, reduction="none")
        w = torch.tensor((np.ones(N) if weight is None else weight)[rows])
        return (0.3 * huber + cross_entropy(code, weights, rows)) @ w / w.sum()

    learner = OnnxLearner(TWO, loss=LOSS, max_iter=3, **SGD).fit(X, Y, weight)
    expected, values = in_torch(objective)
    assert_same(learner.weights_, expected)
    masses = np.add.reduceat(np.ones(N) if weight is None else weight, [0, 8, 16])
    last = learner.history_[-1]
    assert last["loss"] == pytest.approx(np.average(values[-3:], weights=masses))
    assert last["loss"] == pytest.approx(0.3 * last["loss_price"] + last["loss_kind"])


def test_predict_score_and_validation():
    learner = OnnxLearner(TWO, max_iter=2, **SGD).fit(X, Y, X_val=X, y_val=Y)
    outputs = learner.predict(X)
    assert_same(outputs, run(learner.to_onnx(), {"x": X}))
    assert_array_equal(learner.classes_["kind"], KINDS)
    for weight in (WEIGHT, None):
        price = mean_squared_error(Y["price"], outputs["price"], sample_weight=weight)
        kind = log_loss(Y["kind"], outputs["kind"], sample_weight=weight)
        assert learner.score(X, Y, weight) == pytest.approx(-price - kind)
    last = learner.history_[-1]
    assert [last["val_loss_price"], last["val_loss_kind"]] == pytest.approx([price, kind])


def test_every_form_of_y_trains_alike():
    table = np.zeros(N, [("price", float), ("kind", "U3")])
    table["price"], table["kind"] = Y["price"], Y["kind"]
    learner = OnnxLearner(TWO, max_iter=2, **SGD)
    expected = learner.fit(X, Y).weights_
    for y in (table, pd.DataFrame(Y), Y | {"kind": COLUMN}, Y | {"kind": COLUMN.astype(float)}):
        assert_same(learner.fit(X, y).weights_, expected)


def test_search_over_a_table_of_targets():
    grid = {"learning_rate": [1e-6, 0.1]}
    search = GridSearchCV(OnnxLearner(TWO, max_iter=10, **SGD), grid, cv=3, error_score="raise")
    assert search.fit(X, pd.DataFrame(Y)).best_params_ == {"learning_rate": 0.1}


@pytest.mark.parametrize(("single", "name"), [(OnnxRegressor, "price"), (OnnxClassifier, "kind")])
def test_one_target_is_the_plain_estimator(single, name):
    expected = single(TWO, output=name, max_iter=2, **SGD).fit(X, Y[name]).weights_
    learner = OnnxLearner(TWO, max_iter=2, **SGD)
    assert_same(learner.fit(X, {name: Y[name]}).weights_, expected)
    assert_same(learner.set_params(output=name).fit(X, Y[name]).weights_, expected)
    settings = {"model": MLP((3,)), "max_iter": 2, "random_state": 0, **SGD}
    expected = single(**settings).fit(X, Y[name]).weights_
    assert_same(OnnxLearner(**settings).fit(X, Y[name]).weights_, expected)


def test_partial_fit_goes_on_through_a_pickle():
    settings = SGD | {"optimizer": "adam", "loss": LOSS}
    whole = OnnxLearner(TWO, max_iter=3, **settings).fit(X, Y)
    learner = clone(whole)
    for _ in range(3):
        learner = pickle.loads(pickle.dumps(learner.partial_fit(X, Y)))
    assert_same(learner.weights_, whole.weights_)
    assert learner.score(X, Y) == pytest.approx(whole.score(X, Y))
    assert b"onnxcustom.tasks" not in pickle.dumps(learner)


def test_classes_are_declared_by_output():
    first = {name: y[:1] for name, y in Y.items()}
    learner = OnnxLearner(TWO).partial_fit(X[:1], first, classes={"kind": KINDS})
    assert_array_equal(learner.partial_fit(X, Y).classes_["kind"], KINDS)
    with pytest.raises(ValueError, match=r"'kind'.*'elk'"):
        learner.partial_fit(X[:1], first | {"kind": ["elk"]})


def test_losses_may_be_reweighted_but_not_swapped_for_another_kind():
    learner = OnnxLearner(TWO, loss=LOSS, **SGD).partial_fit(X, Y)
    before = learner.weights_
    learner.set_params(loss={"price": ("huber", 0), "kind": "hinge"}).partial_fit(X, Y)
    assert_array_equal(learner.weights_["a"], before["a"])
    assert not np.allclose(learner.weights_["b"], before["b"])
    for loss in ({"price": "huber"}, "squared_error"):
        with pytest.raises(ValueError, match="warm_start=False"):
            learner.set_params(loss=loss).partial_fit(X, Y)


def test_training_step_runs_on_its_own():
    learner = OnnxLearner(TWO, loss=LOSS, max_iter=1, **SGD | {"batch_size": N})
    step = learner.training_step(X, Y)
    targets = {"target.price": Y["price"][:, None], "target.kind": COLUMN}
    results = run(step.model, step.state | targets | {"x": X})
    expected = learner.fit(X, Y).weights_
    assert_same({name: results[f"{name}_next"] for name in expected}, expected)


def test_a_saved_step_and_a_checkpoint_bring_the_learner_back(tmp_path):
    learner = OnnxLearner(TWO, loss=LOSS, max_iter=2, checkpoint=tmp_path / "run", **SGD)
    expected = learner.fit(X, Y).predict(X)
    learner.training_step(X, Y).save(tmp_path / "step")
    for back in (
        clone(learner).load_checkpoint(),
        clone(learner).load_state(tmp_path / "step", X, Y),
    ):
        assert_same(back.predict(X), expected)
        assert back.score(X, Y) == pytest.approx(learner.score(X, Y))


def test_two_inputs_and_labels_for_each_token():
    tagger = parse(
        """g (int64[N,T] ids, double[N,4] x) => (double[N,T,3] tags, double[N,1] price) {
        e = Gather(w, ids) tags = MatMul(e, b) h = MatMul(x, w) price = MatMul(h, a) }""",
        **{name: START[name] for name in "wab"},
    )
    ids = np.random.default_rng(0).integers(0, 4, (N, 6))
    tags = np.where(ids == 3, -100, ids)

    def objective(code, weights, rows):
        logits = (weights["w"][ids[rows]] @ weights["b"]).transpose(1, 2)
        price = (torch.tensor(X[rows]) @ weights["w"] @ weights["a"])[:, 0]
        error = F.mse_loss(price, torch.tensor(Y["price"][rows]))
        return F.cross_entropy(logits, torch.tensor(tags[rows])) + error

    learner = OnnxLearner(tagger, max_iter=3, **SGD)
    learner.fit({"ids": ids, "x": X}, {"tags": tags, "price": Y["price"]})
    assert_same(learner.weights_, in_torch(objective)[0])


def test_a_model_with_its_own_loss():
    data = {"x": X, "labels": COLUMN}
    learner = OnnxLearner(OWN, max_iter=3, **SGD).fit(data, X_val=data)
    assert_same(learner.weights_, in_torch(lambda *args: cross_entropy(*args).mean())[0])
    expected = run(learner.to_onnx(), data)
    assert learner.score(data) == pytest.approx(-expected["loss"])
    assert learner.history_[-1]["val_loss"] == pytest.approx(expected.pop("loss"))
    learner = pickle.loads(pickle.dumps(learner))
    for given in (data, {"x": X}, X, X.tolist()):
        assert_same(learner.predict(given), expected)
    step = learner.training_step(data)
    assert run(step.model, step.state | data)["loss"] == pytest.approx(-learner.score(data))
    with pytest.raises(ValueError, match="cannot be weighted"):
        learner.fit(data, sample_weight=WEIGHT)


def test_a_column_of_labels_may_be_left_out():
    frame = pd.DataFrame(X, columns=list("abcd")).assign(labels=COLUMN)
    learner = OnnxLearner(OWN, max_iter=1, **SGD).fit(frame)
    expected = run(learner.to_onnx(), {"x": X, "labels": COLUMN})["logits"]
    assert_allclose(learner.predict(frame.drop(columns="labels"))["logits"], expected)
    with pytest.raises(ValueError, match="feature names"):
        learner.predict(frame[list("bacd")])


def test_absent_labels_follow_the_length_of_the_input():
    sequences = parse(
        """g (double[N,T,4] x, double[N,T,5] truth) => (double[N,T,5] h, double cost) {
        h = MatMul(x, w) e = Sub(h, truth) cost = ReduceSumSquare<keepdims=0>(e) }""",
        w=START["w"],
    )
    learner = OnnxLearner(sequences, max_iter=1, tol=None)
    learner.fit({"x": normal(6, 3, 4), "truth": normal(6, 3, 5)})
    for x in (normal(2, 7, 4), normal(1, 2, 4)):
        assert_allclose(learner.predict(x)["h"], x @ learner.weights_["w"])


def test_an_own_loss_beside_a_target():
    sparse = model(
        "",
        "double[N,5] code, double[N,4] back, double activity",
        "back = MatMul(code, d) size = Abs(code) activity = ReduceMean<keepdims=0>(size)",
    )

    def objective(code, weights, rows):
        return F.mse_loss(code @ weights["d"], torch.tensor(X[rows])) + 0.2 * code.abs().mean()

    loss = {"back": "squared_error", "activity": (None, 0.2)}
    learner = OnnxLearner(sparse, loss=loss, max_iter=3, **SGD).fit(X, X)
    assert_same(learner.weights_, in_torch(objective)[0])
    assert list(learner.predict(X)) == ["code", "back"]
    assert_allclose(learner.transform(X), np.tanh(X @ learner.weights_["w"]))


def test_an_encoder_in_a_pipeline():
    def objective(code, weights, rows):
        losses = ((code @ weights["d"] - torch.tensor(X[rows])) ** 2).mean(1)
        return losses @ torch.tensor(WEIGHT[rows] / WEIGHT[rows].sum())

    pipeline = make_pipeline(OnnxLearner(AUTOENCODER, max_iter=3, **SGD), LogisticRegression())
    pipeline.fit(X, Y["kind"], onnxlearner__sample_weight=WEIGHT)
    code = np.tanh(X @ in_torch(objective)[0]["w"])
    expected = LogisticRegression().fit(code, Y["kind"]).predict_proba(code)
    assert_allclose(pipeline.predict_proba(X), expected, atol=1e-6)
    frame = pipeline[0].set_output(transform="pandas").transform(X)
    assert list(frame.columns) == [f"onnxlearner{i}" for i in range(5)]


def test_y_is_not_dropped_on_a_guess():
    body = "price = MatMul(code, a) activity = ReduceL1<keepdims=0>(code)"
    with_statistic = model("", "double[N,1] price, double activity", body)
    insurer = model("", "double[N,1] loss", "loss = MatMul(code, a)")
    for doubtful in (with_statistic, insurer):
        with pytest.raises(ValueError, match="may be the model's own loss"):
            OnnxLearner(doubtful).fit(X, Y["price"])
    expected = OnnxRegressor(insurer, max_iter=1, **SGD).fit(X, Y["price"]).weights_
    learner = OnnxLearner(with_statistic, loss="squared_error", max_iter=1, **SGD)
    assert_same(learner.fit(X, Y["price"]).weights_, expected)
    learner.set_params(model=insurer, output="loss")
    assert_same(learner.fit(X, Y["price"]).weights_, expected)


def test_parts_of_an_own_loss_are_not_predictions():
    body = """p = MatMul(code, a) e = Sub(p, t) row_loss = Mul(e, e)
    loss = ReduceMean<keepdims=0>(row_loss)"""
    parts = model(", double[N,1] t", "double[N,1] p, double[N,1] row_loss, double loss", body)
    learner = OnnxLearner(parts, max_iter=1, **SGD).fit({"x": X, "t": Y["price"]})
    assert list(learner.predict(X)) == ["p"]


def test_early_stopping_without_y():
    learner = OnnxLearner(AUTOENCODER, early_stopping=True, max_iter=5, random_state=0, **SGD)
    losses = [record["val_loss"] for record in learner.fit(X).history_]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    ("params", "y", "message"),
    [
        ({}, None, "requires y to be passed"),
        ({"model": None}, None, "requires y to be passed"),
        ({"model": None}, Y, "a recipe makes one output"),
        ({}, Y["price"], "not clear which"),
        ({}, {"prise": Y["price"]}, "nearest names are 'price'"),
        ({"loss": {"prise": "huber"}}, Y, "nearest names are 'price'"),
        ({"loss": {"price": "huber"}}, Y, r"y names \['kind'\], but loss"),
        ({"loss": LOSS}, {"price": Y["price"]}, "no target for 'kind'"),
        ({"loss": LOSS}, Y["price"], "must be a dict"),
        ({"loss": {"price": None}}, {"price": Y["price"]}, "is a loss itself"),
        ({"loss": {"price": ("huber", -1)}}, Y, r"weight in loss\['price'\]"),
        ({"loss": {"price": ("huber", 0)}}, Y, "every weight"),
        ({"loss": {}}, Y, "empty"),
        ({}, Y | {"price": X}, "'price' needs one of shape"),
        ({}, Y | {"price": Y["price"][1:]}, "inconsistent numbers"),
        ({}, Y | {"price": Y["price"] * np.nan}, "for 'price'.*NaN"),
    ],
)
def test_refusals(params, y, message):
    with pytest.raises(ValueError, match=message):
        OnnxLearner(**{"model": TWO} | params).fit(X, y)


def test_transform_refuses_to_guess():
    with pytest.raises(ValueError, match="Use predict"):
        OnnxLearner(TWO, max_iter=1, tol=None).fit_transform(X, Y)
