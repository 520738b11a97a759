"""Distillation, against the usual formula in PyTorch and against the teachers' own libraries."""

import pickle
import runpy
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax, xlogy
from skl2onnx import to_onnx
from sklearn.base import clone
from sklearn.callback import ScoringMonitor
from sklearn.ensemble import (
    GradientBoostingClassifier,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.exceptions import NotFittedError
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier, SGDClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier
from sklearn.svm import SVC

from onnxcustom import MLP, DistilledClassifier, DistilledRegressor, OnnxClassifier, OnnxRegressor
from onnxcustom.exceptions import CheckpointError

from support import normal, parse, run

pytestmark = pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
N = 40
X = normal(N, 4, dtype=float)
NAMES = np.array(["ant", "bee", "cow"])
COLUMN = (X[:, :3] + 0.5 * normal(N, 3)).argmax(1)
Y, NUMBER = NAMES[COLUMN], X @ [1.0, -2, 0, 1]
WEIGHT = np.linspace(0, 2, N)
SGD = {"optimizer": "sgd", "learning_rate": 0.1, "batch_size": 16, "shuffle": False, "tol": None}
SGD |= {"max_iter": 2, "random_state": 0}
BATCHES = [slice(i, i + 16) for i in range(0, N, 16)]
FOREST = RandomForestClassifier(10, random_state=0).fit(X, Y)


def linear(w, ending="Identity"):
    text = f"g (double[N,4] x) => (double[N,K] y) {{ z = MatMul(x, w) y = {ending}(z) }}"
    return parse(text, w=w)


def matrix(width, seed=0):
    return normal(4, width, dtype=float, seed=seed)


def in_torch(start, losses, weight):
    """The weights of a linear model after each step of SGD on the rows' `losses(z, rows)`."""
    w, steps = torch.tensor(start, requires_grad=True), []
    optimizer = torch.optim.SGD([w], lr=0.1)
    for rows in BATCHES * 2:
        optimizer.zero_grad()
        shares = torch.tensor(weight[rows] / weight[rows].sum())
        (losses(torch.tensor(X[rows]) @ w, rows) @ shares).backward()
        optimizer.step()
        steps.append(w.detach().numpy().copy())
    return steps


def assert_follows(distilled, y, weight, steps):
    for rows, expected in zip(BATCHES * 2, steps):
        distilled.partial_fit(X[rows], None if y is None else y[rows], sample_weight=weight[rows])
        assert_allclose(distilled.weights_["w"], expected, atol=1e-9)
    assert_allclose(distilled.fit(X, y, weight).weights_["w"], steps[-1], atol=1e-9)


@pytest.mark.parametrize(
    ("width", "ending", "t", "alpha", "labelled"),
    [
        (3, "Softmax", 2.0, 0.5, True),
        (3, "Identity", 4.0, 0.9, True),
        (3, "LogSoftmax", 0.5, 0.2, False),
        (1, "Sigmoid", 3.0, 0.7, True),
    ],
)
def test_classifier_follows_torch(width, ending, t, alpha, labelled):
    y = COLUMN if width > 1 else COLUMN % 2
    wise = [matrix(width, 1), 30 * matrix(width, 2)]  # the second one's probabilities saturate

    def logits(z):
        return z if width > 1 else F.pad(z, (1, 0))

    def losses(z, rows):
        soft = sum(F.softmax(logits(torch.tensor(X[rows] @ w)) / t, 1) for w in wise) / 2
        kl = t * t * F.kl_div(F.log_softmax(logits(z) / t, 1), soft, reduction="none").sum(1)
        hard = F.cross_entropy(logits(z), torch.tensor(y[rows]), reduction="none")
        return alpha * kl + (1 - alpha) * hard if labelled else kl

    student = OnnxClassifier(linear(matrix(width), ending), **SGD)
    teachers = [linear(w, ending) for w in wise]
    distilled = DistilledClassifier(student, teachers, temperature=t, alpha=alpha)
    assert_follows(
        distilled, y if labelled else None, WEIGHT, in_torch(matrix(width), losses, WEIGHT)
    )


@pytest.mark.parametrize(("width", "labelled"), [(1, True), (2, True), (1, False)])
def test_regressor_follows_torch(width, labelled):
    y = np.sin(X[:, :width])
    ridge = Ridge().fit(X, y.squeeze())
    taught = (ridge.predict(X).reshape(N, -1) + X @ matrix(width, 1)) / 2

    def losses(z, rows):
        soft, hard = (
            F.huber_loss(z, torch.tensor(a[rows]), reduction="none").mean(1) for a in (taught, y)
        )
        return 0.3 * soft + 0.7 * hard if labelled else soft

    student = OnnxRegressor(linear(matrix(width)), loss="huber", **SGD)
    distilled = DistilledRegressor(student, [ridge, linear(matrix(width, 1))], alpha=0.3)
    steps = in_torch(matrix(width), losses, WEIGHT)
    assert_follows(distilled, y.squeeze() if labelled else None, WEIGHT, steps)
    assert distilled.predict(X).shape == y.squeeze().shape


def soft_targets(teachers, y=None, t=2.0, x=X):
    """What a student is taught, read from its first step: with zero weights it is uniform."""
    count = len(DistilledClassifier(MLP(()), teachers).partial_fit(x, y).classes_)
    lookup = parse(
        f"""g (double[N,4] x) => (double[N,{count}] z) {{ same = MatMul(x, known)
        e = Sub(same, norms) size = Abs(e) near = Less(size, tiny) row = Cast<to=11>(near)
        z = MatMul(row, w) }}""",
        known=x.T.astype(float),
        norms=(x.astype(float) ** 2).sum(1),
        tiny=1e-9,
        w=np.zeros((N, count)),
    )
    student = OnnxClassifier(lookup, trainable=["w"], optimizer="sgd", learning_rate=N / t)
    distilled = DistilledClassifier(student, teachers, temperature=t, alpha=1).partial_fit(x, y)
    return distilled.weights_["w"] + 1 / count


def softened(probabilities):
    return np.sqrt(probabilities) / np.sqrt(probabilities).sum(1, keepdims=True)


@pytest.mark.parametrize("binary", [False, True])
@pytest.mark.parametrize(
    "teacher",
    [
        RandomForestClassifier(10, random_state=0),
        GradientBoostingClassifier(n_estimators=5, random_state=0),
        LogisticRegression(),
        SGDClassifier("log_loss", alpha=0.1, random_state=0),
        SGDClassifier("modified_huber", alpha=1, random_state=0),
        MLPClassifier((5,), max_iter=20, random_state=0),
    ],
    ids=lambda teacher: type(teacher).__name__,
)
def test_a_teacher_and_its_export_teach_its_probabilities(teacher, binary):
    x = X.astype(np.float32)
    teacher = clone(teacher).fit(x, NAMES[COLUMN % 2] if binary else Y)
    expected = softened(teacher.predict_proba(x))
    exported = to_onnx(teacher, x[:1])
    assert "ZipMap" in {node.op_type for node in exported.graph.node}
    for form in (teacher, exported):
        assert_allclose(soft_targets(form, x=x), expected, atol=1e-5)


@pytest.mark.parametrize("binary", [False, True])
def test_a_teacher_with_scores_alone(binary):
    x = X.astype(np.float32)
    teacher = RidgeClassifier().fit(x, NAMES[COLUMN % 2] if binary else Y)
    z = teacher.decision_function(x)
    expected = softmax((np.c_[0 * z, z] if binary else z) / 2, axis=1)
    for form in (teacher, to_onnx(teacher, x[:1])):
        assert_allclose(soft_targets(form, x=x), expected, atol=1e-5)


def test_scores_that_contradict_the_labels_are_refused():
    x = X.astype(np.float32)
    exported = to_onnx(SVC().fit(x, COLUMN % 2), x[:1])  # its first column is that of class 1
    with pytest.raises(ValueError, match="do not pick its own labels"):
        DistilledClassifier(MLP(), exported).fit(x)


def test_classes_are_matched_by_label():
    partial = LogisticRegression().fit(X[COLUMN != 1], Y[COLUMN != 1])
    shuffled = parse(
        """g (double[N,4] x) => (string[N] label, double[N,3] p) {
        z = MatMul(x, w) p = Softmax(z) best = ArgMax<axis=1, keepdims=0>(p)
        label = Gather(names, best) }""",
        w=matrix(3),
        names=NAMES[[2, 0, 1]].astype(object),
    )
    first = np.insert(softened(partial.predict_proba(X)), 1, 0, axis=1)
    second = softmax(X @ matrix(3) / 2, axis=1)[:, [1, 2, 0]]
    assert_allclose(soft_targets([partial, shuffled]), (first + second) / 2, atol=1e-9)
    with pytest.warns(UserWarning, match=r"No teacher knows the classes \['bee'\]"):
        assert_allclose(soft_targets(partial, Y), first, atol=1e-9)
    student = OnnxClassifier(shuffled, learning_rate=0.1, max_iter=100, tol=None)
    distilled = DistilledClassifier(student, teacher := LogisticRegression().fit(X, Y)).fit(X)
    assert_array_equal(distilled.classes_, NAMES)
    assert_allclose(distilled.predict_proba(X), teacher.predict_proba(X), atol=0.15)


def test_teachers_run_in_inference_mode_and_never_change(tmp_path):
    noisy = parse(
        "g (double[N,4] x) => (double[N,3] z) { d = Dropout(x, ratio, on) z = MatMul(d, w) }",
        w=matrix(3),
        ratio=np.float32(0.5),
        on=True,
    )
    onnx.save(noisy, path := tmp_path / "teacher.onnx")
    before = noisy.SerializeToString()
    for form in (noisy, before, path, str(path)):
        assert_allclose(soft_targets(form, Y), softmax(X @ matrix(3) / 2, axis=1), atol=1e-9)
    assert noisy.SerializeToString() == path.read_bytes() == before


def test_an_exported_forest_of_regression_trees():
    x = X.astype(np.float32)
    forest = RandomForestRegressor(5, random_state=0).fit(x, np.c_[NUMBER, -NUMBER])
    student = OnnxRegressor(MLP(()), **SGD)
    found = DistilledRegressor(student, to_onnx(forest, x[:1])).fit(x).predict(x)
    assert_allclose(found, student.fit(x, forest.predict(x)).predict(x), atol=1e-5)


def test_teachers_need_not_share_the_name_of_the_input():
    distilled = DistilledClassifier(OnnxClassifier(MLP(()), **SGD), [FOREST, linear(matrix(3))])
    assert_array_equal(distilled.fit({"X": X}).predict_proba(X), distilled.fit(X).predict_proba(X))


def test_alpha_zero_is_plain_training():
    student = OnnxClassifier(MLP((3,)), class_weight="balanced", **SGD)
    distilled = DistilledClassifier(student, FOREST, alpha=0).fit(X, Y)
    assert not hasattr(student, "classes_")
    assert_allclose(distilled.predict_proba(X), student.fit(X, Y).predict_proba(X))


def test_history_validation_and_export():
    distilled = DistilledClassifier(OnnxClassifier(MLP((3,)), **SGD), FOREST, alpha=0.25)
    last = distilled.fit(X, Y, X_val=X, y_val=Y).history_[-1]
    assert last["loss"] == pytest.approx(0.25 * last["loss_teachers"] + 0.75 * last["loss_labels"])
    outputs = run(distilled.to_onnx(), {"X": X})
    assert_array_equal(outputs["label"], distilled.predict(X))
    soft = softened(FOREST.predict_proba(X))
    kl = 4 * xlogy(soft, soft / softened(outputs["probabilities"])).sum(1).mean()
    assert last["val_loss_teachers"] == pytest.approx(kl)
    assert distilled.fit(X, Y, X_val=X).history_[-1]["val_loss"] == pytest.approx(kl)
    assert distilled.set_params(student__early_stopping=True).fit(X).history_[-1]["val_loss"] > 0


def test_partial_fit_goes_on_through_a_pickle():
    student = OnnxClassifier(MLP((3,)), **SGD | {"optimizer": "adam"})
    whole = DistilledClassifier(student, FrozenEstimator(FOREST)).fit(X, Y)
    stored = pickle.dumps(clone(whole).partial_fit(X, Y))
    assert b"onnxcustom.tasks" not in stored
    assert_allclose(pickle.loads(stored).partial_fit(X, Y).predict_proba(X), whole.predict_proba(X))


def test_the_mix_may_change_between_calls():
    distilled = DistilledClassifier(OnnxClassifier(MLP(()), **SGD), FOREST).partial_fit(X)
    alone = distilled.student_
    distilled.set_params(alpha=0).partial_fit(X, Y)
    assert type(alone) is OnnxClassifier
    assert alone.n_iter_ == 1
    assert b"Forest" not in pickle.dumps(alone)
    assert_allclose(distilled.predict_proba(X), alone.partial_fit(X, Y).predict_proba(X))


def test_training_step_runs_on_its_own():
    student = OnnxClassifier(linear(matrix(3)), **SGD | {"batch_size": N, "max_iter": 1})
    distilled = DistilledClassifier(student, FOREST)
    step = distilled.training_step(X, Y)
    data = {"x": X, "target": COLUMN, "target.teachers": softened(FOREST.predict_proba(X))}
    assert_allclose(run(step.model, step.state | data)["w_next"], distilled.fit(X, Y).weights_["w"])


def test_grid_search():
    frame = pd.DataFrame(X, columns=list("abcd"))
    forest = clone(FOREST).fit(frame, Y)
    student = OnnxClassifier(MLP(()), **SGD | {"max_iter": 20})
    grid = {"student__learning_rate": [1e-6, 0.3], "temperature": [3.0]}
    search = GridSearchCV(DistilledClassifier(student, [FrozenEstimator(forest)]), grid, cv=2)
    assert search.fit(frame, Y).best_params_["student__learning_rate"] == 0.3
    assert list(search.feature_names_in_) == list("abcd")
    with pytest.raises(NotFittedError, match=r"teachers\[0\].*FrozenEstimator"):
        clone(DistilledClassifier(student, [forest])).fit(frame, Y)


def test_checkpoints(tmp_path):
    def distilled(epochs, folder, **params):
        student = OnnxClassifier(MLP((3,)), checkpoint=folder, **SGD | {"max_iter": epochs})
        return DistilledClassifier(student, clone(FOREST).fit(X, Y), **params)

    distilled(2, tmp_path).fit(X, Y)
    resumed, whole = (distilled(4, folder).fit(X, Y) for folder in (tmp_path, None))
    assert_array_equal(resumed.predict_proba(X), whole.predict_proba(X))
    with pytest.raises(CheckpointError, match="alpha"):
        distilled(4, tmp_path, alpha=0.1).fit(X, Y)


def test_callbacks():
    monitor = ScoringMonitor(scoring="accuracy")
    distilled = DistilledClassifier(OnnxClassifier(MLP(()), **SGD), FOREST).set_callbacks(monitor)
    score = distilled.fit(X, Y).score(X, Y)
    assert monitor.get_logs().data[-1]["accuracy"] == score


@pytest.mark.parametrize(
    ("params", "y", "message"),
    [
        ({}, COLUMN, "matched by label"),
        ({}, np.where(COLUMN, Y, "elk"), "matched by label"),
        ({}, np.eye(3)[COLUMN], "one class a row"),
        ({}, Y[1:], "inconsistent numbers"),
        ({"alpha": 0}, None, "y=None"),
        ({"alpha": 1.5}, Y, "alpha"),
        ({"temperature": 0}, Y, "temperature"),
        ({"teachers": []}, Y, "empty"),
        ({"teachers": Ridge().fit(X, NUMBER)}, Y, "DistilledRegressor"),
        ({"teachers": SVC(decision_function_shape="ovo").fit(X, Y)}, Y, "pairs"),
        ({"teachers": linear(matrix(4))}, Y, "4 unnamed classes"),
        ({"teachers": [linear(matrix(2)), FOREST]}, Y, "2 unnamed classes"),
        ({"teachers": linear(matrix(3), "Log")}, Y, "NaN"),
        ({"student": linear(matrix(2))}, Y, "scores 2 classes"),
        ({"student": OnnxRegressor()}, Y, "must be an OnnxClassifier"),
        ({"student": OnnxClassifier(class_weight="balanced")}, None, "class_weight"),
    ],
)
def test_classifier_refusals(params, y, message):
    distilled = DistilledClassifier(**{"student": MLP(), "teachers": FOREST} | params)
    with pytest.raises(ValueError, match=message):
        distilled.fit(X, y)
    with pytest.raises(NotFittedError):
        distilled.predict(X)


@pytest.mark.parametrize(
    ("teachers", "message"),
    [
        (FOREST, "DistilledClassifier"),
        (to_onnx(FOREST, X[:1].astype(np.float32)), "DistilledClassifier"),
        ([linear(matrix(1)), linear(matrix(2))], "differ in shape"),
        (linear(matrix(2)), "the teachers predict"),
    ],
    ids=["forest", "exported", "two", "wide"],
)
def test_regressor_refusals(teachers, message):
    with pytest.raises(ValueError, match=message):
        DistilledRegressor(MLP(), teachers).fit(X, NUMBER)


def test_example(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["distil_forest.py", "--trees=30", "--epochs=5"])
    runpy.run_path(Path(__file__).parents[2] / "_doc/examples/distil_forest.py")
    lines = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    table = {name: [float(number) for number in numbers] for name, *numbers in lines}
    (accuracy, size, latency), forest = table["distilled"], table["forest"]
    assert accuracy > forest[0] - 0.04 and size < forest[1] / 10 and latency > 0


def test_the_settings_of_the_student_can_be_read_but_not_shadowed():
    distilled = DistilledClassifier(OnnxClassifier(max_iter=7, class_weight="balanced"), [])
    assert (distilled.max_iter, distilled.class_weight) == (7, "balanced")
    assert distilled.set_params(student__max_iter=9).max_iter == 9
    with pytest.raises(AttributeError):
        distilled.max_iter = 3
