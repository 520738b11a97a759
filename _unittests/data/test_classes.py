"""Which column of a model is which class, and what is no class at all."""

import json
import pickle

import numpy as np
import onnx
import pytest
import skl2onnx
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from scipy.special import softmax
from sklearn.cluster import KMeans

from onnxcustom import MLP, DistilledClassifier, Head, OnnxClassifier, OnnxLearner
from onnxcustom.exceptions import UnsupportedModelError

from support import normal, parse, run
from support.memory import traced_peak

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
TAGS, X = ["O", "B-PER", "B-LOC"], np.eye(3, dtype="f")
TRAINED = parse("g (float[N,3] x) => (float[N,3] y) { y = MatMul(x, w) }", w=9 * X + normal(3, 3))
"""It gives row i of X the class of column i."""
IDS = np.arange(48).reshape(8, 6)


def classifier(model, **params):
    return OnnxClassifier(model, **{"max_iter": 1, "tol": None, "random_state": 0} | params)


def beside(folder, config):
    onnx.save(TRAINED, folder / "model.onnx")
    text = config if isinstance(config, str) else json.dumps({"id2label": config})
    (folder / "config.json").write_text(text)
    return folder / "model.onnx"


def assert_columns_are(learner, names):
    assert learner.loss_curve_[0] < 0.1
    assert learner.predict(X).tolist() == names
    assert learner.classes_.tolist() == sorted(names)
    columns = [learner.classes_.tolist().index(name) for name in names]
    exported = softmax(run(learner.to_onnx(), {"x": X})["y"], axis=1)
    assert_allclose(learner.predict_proba(X)[:, columns], exported, atol=1e-6)


@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize("names", [TAGS, [2, 0, 1], [30, 10, 20]])
def test_the_order_of_classes_is_that_of_the_columns(method, names):
    learner = getattr(classifier(TRAINED), method)(X[:2], names[:2], classes=names)
    assert_columns_are(learner, names)
    assert_columns_are(pickle.loads(pickle.dumps(learner)).partial_fit(X, names), names)
    assert learner.training_step(X, names).classes == {"target": names}


@pytest.mark.parametrize("classes", [set(TAGS), TAGS + TAGS])
def test_a_set_or_a_list_with_repeats_has_no_order(classes):
    assert_columns_are(classifier(TRAINED).fit(X, sorted(TAGS), classes=classes), sorted(TAGS))


@pytest.mark.parametrize("table", [{"2": "B-LOC", "0": "O", "1": "B-PER"}, TAGS])
@pytest.mark.parametrize("classes", [None, sorted(TAGS)])
def test_id2label_names_the_columns(tmp_path, table, classes):
    learner = classifier(beside(tmp_path, table)).fit(X[:2], TAGS[:2], classes=classes)
    assert_columns_are(learner, TAGS)


def test_classes_overrule_id2label_and_numbers_stay_columns(tmp_path):
    model = beside(tmp_path, TAGS[::-1])
    assert_columns_are(classifier(model).fit(X, TAGS, classes=TAGS), TAGS)
    assert_columns_are(classifier(model).fit(X[:2], [0, 1]), [0, 1, 2])
    assert classifier(Head(model)).fit(X, list("cab")).classes_.tolist() == list("abc")


def test_labels_that_id2label_lacks(tmp_path):
    model = beside(tmp_path, TAGS)
    with pytest.warns(UserWarning, match=r"\['b-loc'\], which are not among .*id2label"):
        classifier(model).fit(X, ["O", "B-PER", "b-loc"])
    with pytest.raises(ValueError, match=r"\['b-loc'\], which are not among .*id2label"):
        classifier(model).fit(X, ["O", "O", "b-loc"])
    model = beside(tmp_path, ["LABEL_0", "LABEL_1", "LABEL_2"])
    assert_columns_are(classifier(model).fit(X, list("abc")), list("abc"))


def test_id2label_as_an_editor_may_save_it(tmp_path):
    model = beside(tmp_path, "")
    text = json.dumps({"id2label": ["ne\u0301gatif", "mixte", "bon"]}, ensure_ascii=False, indent=1)
    (tmp_path / "config.json").write_text(text, "utf-8-sig", newline="\r\n")
    names = ["négatif", "mixte", "bon"]
    assert_columns_are(classifier(model).fit(X, names), names)


def test_a_name_that_two_columns_have(tmp_path):
    learner = classifier(beside(tmp_path, ["crane", "bee", "crane"])).fit(X[[1]], ["bee"])
    assert_columns_are(learner, ["crane (0)", "bee", "crane (2)"])


@pytest.mark.parametrize("config", ['{"id2label": {"0": "O",}}', {"1": "O", "2": "B", "3": "I"}])
def test_an_id2label_that_cannot_be_read(tmp_path, config):
    with pytest.raises(ValueError, match=r"config\.json cannot be read"):
        classifier(beside(tmp_path, config)).fit(X, TAGS)
    assert_columns_are(classifier(tmp_path).fit(X, TAGS, classes=TAGS), TAGS)


def test_class_weights_follow_the_labels():
    def loss(y, weights, **given):
        return classifier(TRAINED, class_weight=weights).fit(X, y, **given).loss_curve_

    assert loss(TAGS[1:] + TAGS[:1], {"O": 5}, classes=TAGS) == loss([1, 2, 0], {0: 5})


@pytest.mark.parametrize("kind", [OnnxClassifier, OnnxLearner])
def test_a_stored_run_keeps_the_meaning_of_its_columns(tmp_path, kind):
    def learner(**params):
        return kind(
            tmp_path / "model.onnx", **{"max_iter": 2, "tol": None, "random_state": 0} | params
        )

    beside(tmp_path, {})
    whole = learner().fit(X, TAGS)
    learner(max_iter=1, checkpoint=tmp_path / "run").fit(X, TAGS)
    step = whole.training_step(X, TAGS)
    beside(tmp_path, TAGS)
    assert learner(checkpoint=tmp_path / "run").fit(X, TAGS).loss_curve_ == whole.loss_curve_
    np.testing.assert_equal(learner().load_state(step, X, TAGS).predict(X), whole.predict(X))


@pytest.mark.parametrize("is_configured", [True, False])
def test_a_teachers_columns(tmp_path, is_configured):
    teacher, classes = (beside(tmp_path, TAGS), None) if is_configured else (TRAINED, TAGS)
    student = classifier(MLP(()), learning_rate=0.3, max_iter=30)
    taught = DistilledClassifier(student, teacher, alpha=1).fit(X, ["O"] * 3, classes=classes)
    assert taught.predict(X).tolist() == TAGS


class Counted(str):
    comparisons = 0
    __hash__ = str.__hash__

    def __eq__(self, other):
        Counted.comparisons += 1
        return super().__eq__(other)


def test_labels_are_matched_in_linear_time():
    def comparisons(count):
        y = np.array([Counted(f"class {i}") for i in range(count)], object)
        weights, Counted.comparisons = {Counted(label): 2 for label in y}, 0
        learner = classifier(MLP(()), class_weight=weights).fit(normal(count, 1), y, classes=y)
        learner.partial_fit(normal(count, 1), y, classes=y)
        return Counted.comparisons

    assert 0 < comparisons(500) < 12 * comparisons(50)


def test_predict_does_not_hold_all_the_logits():
    learner, x = classifier(MLP(())).fit(normal(1000, 1), np.arange(1000)), normal(20_000, 1)
    assert traced_peak(lambda: learner.predict(x)) < 20_000 * 1000 * 4 / 5


def test_transform_warns_before_it_flattens_padding():
    text = "g (int64[N,T] ids, int64[N,T] mask) => (float[N,T,2] y) { y = Gather(words, ids) }"
    full = {"ids": IDS, "mask": np.ones_like(IDS)}
    learner = OnnxLearner(parse(text, words=normal(50, 2)), max_iter=1, tol=None)
    assert learner.fit(full, normal(8, 6, 2)).transform(full).shape == (8, 12)
    with pytest.warns(UserWarning, match="padding included"):
        learner.transform(full | {"mask": (IDS % 6 < 4).astype(int)})


def per_token(ending, width=1):
    text = (
        f"g (int64[N,T] ids) => (float[] y) {{ h = Gather(words, ids) z = MatMul(h, w) {ending} }}"
    )
    return parse(text, words=normal(50, 16), w=normal(16, width), last=[-1])


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (Head(per_token("y = Identity(h)"), pooling=None), [0, 1] * 4),
        (per_token("y = Sigmoid(z)"), [0, 1] * 4),
        (per_token("y = Squeeze(z, last)"), [0, 1] * 4),
        (per_token("y = Flatten(z)", 3), [0, 1, 2, 0] * 2),
        (per_token("y = Identity(z)", 3), np.eye(3, dtype=int)[[0, 1, 2, 0] * 2]),
    ],
    ids=["head", "one logit", "squeezed", "flattened", "multilabel"],
)
def test_positions_are_no_classes(model, y):
    with pytest.raises(ValueError, match="pooling"):
        classifier(model).fit({"ids": IDS}, y)


@pytest.mark.parametrize(
    ("ending", "classes"),
    [("y = Squeeze(z, last)", range(6)), ("s = Squeeze(z, last) y = Softmax(s)", None)],
)
def test_positions_are_classes_where_the_user_or_the_model_says_so(ending, classes):
    learner = classifier(per_token(ending)).fit(IDS, [0, 1] * 4, classes=classes)
    assert_array_equal(learner.predict(IDS), run(learner.to_onnx(), {"ids": IDS})["y"].argmax(1))


def to_centres(ending):
    text = f"g (float[N,3] x) => (float[N,3] y) {{ u = Unsqueeze(x, a) d = Sub(u, c) {ending} }}"
    return parse(text, a=[1], b=[2], c=X)


@pytest.mark.parametrize(
    "model",
    [
        skl2onnx.to_onnx(KMeans(3, random_state=0).fit(X), X),
        to_centres("y = ReduceL2<keepdims=0>(d, b)"),
        to_centres("s = Mul(d, d) t = ReduceSum<keepdims=0>(s, b) y = Sqrt(t)"),
    ],
    ids=["k-means", "norm", "squares"],
)
def test_distances_are_no_logits_but_a_head_learns_from_them(model):
    with pytest.raises(UnsupportedModelError, match=r"distances.*Head"):
        classifier(model).fit(X, [0, 1, 2])
    head = classifier(Head(model), trainable="head.*", learning_rate=0.3, max_iter=40)
    assert head.fit(2 * X, [0, 1, 2]).score(2 * X, [0, 1, 2]) == 1


def test_negated_distances_are_logits():
    model = to_centres("s = ReduceSumSquare<keepdims=0>(d, b) y = Neg(s)")
    assert classifier(model, trainable=["c"]).fit(X, [0, 1, 2]).score(X, [0, 1, 2]) == 1


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.ma.masked_equal([0, 1, -999], -999), "masked"),
        ([0, 1, np.ma.masked], "masked"),
        (["a", "b", np.nan], "NaN"),
        (np.array(["a", "b", -100], object), "Drop the rows"),
    ],
)
def test_a_missing_label_is_no_class(y, message):
    with pytest.raises(ValueError, match=message):
        classifier(MLP(())).fit(X, y)


def test_the_mark_for_tokens_is_not_taken_for_a_class_of_rows_in_silence():
    with pytest.warns(UserWarning, match="-100, which is taken for a class"):
        classifier(MLP(())).fit(X, [0, 1, -100])
    classifier(MLP(())).fit(X, [0, 1, -100], classes=[-100, 0, 1]).fit(X, [-100, 50, 100])


@pytest.mark.parametrize("form", [list, np.array, lambda y: np.array(y, object)])
def test_ignored_tokens_among_words(form):
    y = [["a", "b", "c", "a", -100, -100]] * 8
    numbers = np.array([[0, 1, 2, 0, -100, -100]] * 8)
    model = per_token("y = Identity(z)", 3)
    expected = classifier(model).fit(IDS, numbers, classes=np.unique(numbers))
    learner = classifier(model).fit(IDS, form(y))
    assert learner.classes_.tolist() == ["a", "b", "c"]
    assert learner.loss_curve_ == expected.loss_curve_


@pytest.mark.skipif(not hasattr(np.dtypes, "StringDType"), reason="NumPy 2 has them")
def test_numpy_strings():
    y = np.array(TAGS, "T")
    assert_columns_are(classifier(TRAINED).fit(X, y, classes=y), TAGS)


@pytest.mark.parametrize("kind", [OnnxClassifier, OnnxLearner])
def test_sparse_multilabel_targets_stay_sparse(kind):
    rows, width = 4000, 1000
    x, y = normal(rows, 2), sparse.random(rows, width, 0.002, "coo", random_state=0).astype(bool)
    learner = kind(MLP(()), loss="log_loss", max_iter=1, tol=None, batch_size=50, random_state=0)
    expected = learner.fit(x, y.toarray()).loss_curve_
    assert traced_peak(lambda: learner.fit(x, y)) < rows * width * 8 / 3
    assert learner.loss_curve_ == expected
    assert traced_peak(lambda: learner.score(x, y)) < rows * width * 8 * 2 / 3
    assert learner.score(x, y) == learner.score(x, y.toarray())
