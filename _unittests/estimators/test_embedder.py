"""OnnxEmbedder on arrays, and on text through a small encoder."""

import inspect
import pickle

import numpy as np
import onnx
import pandas as pd
import pytest
from scipy.special import log_softmax
from scipy.stats import spearmanr
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import normalize

from onnxcustom import MLP, OnnxClassifier, OnnxEmbedder, OnnxLearner, OnnxRegressor
from onnxcustom import training as t
from onnxcustom.exceptions import UnsupportedModelError

from support import normal, parse, run, texts

W = normal(6, 4)
LINEAR = parse("g (float[N,6] x) => (float[N,4] v) { v = MatMul(x, w) }", w=W)
ITEMS = normal(23, 3, 6, seed=1)
PAIRS, SINGLES = ITEMS[:, :2], ITEMS[:, 0]
SIMILARITIES, LABELS = normal(23, seed=2), np.array(list("abc") * 8)[:23]
KINDS = {
    "matches": (ITEMS, None),
    "similarities": (PAIRS, SIMILARITIES),
    "labels": (SINGLES, LABELS),
}
QUICK = {"max_iter": 2, "tol": None, "optimizer": "sgd", "learning_rate": 0.05, "random_state": 0}
TEXT_PAIRS = [
    ("good film", "the film is good"),
    ("bad plots", "the plot is bad in the film"),
    ("paris", "ann is in paris"),
    ("rome", "in rome"),
    ("anna", ""),
]


def embedder(model=LINEAR, **params):
    return OnnxEmbedder(model, **QUICK | params)


def of_text(**params):
    return embedder(texts.encoder(), tokenizer=texts.tokenizer(), **params)


def assert_same_weights(a, b):
    for name, weight in a.weights_.items():
        np.testing.assert_allclose(weight, b.weights_[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("kind", KINDS)
def test_accumulated_batches_are_one_large_batch(kind):
    large, parts, small = (
        embedder(batch_size=size, accumulate=count).fit(*KINDS[kind])
        for size, count in ((16, 1), (4, 4), (4, 1))
    )
    assert_same_weights(large, parts)
    np.testing.assert_allclose(parts.loss_curve_, large.loss_curve_, 1e-5)
    assert abs(small.weights_["w"] - large.weights_["w"]).max() > 0.01


def test_accumulation_keeps_no_activations_of_the_large_batch(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXCUSTOM_DUMP", str(tmp_path))
    embedder(MLP((50,)), n_components=3, batch_size=4, accumulate=4).fit(SINGLES, LABELS)
    step = onnx.load(min(tmp_path.glob("*quick_kernels.onnx")), load_external_data=False)
    scans = [node for node in step.graph.node if node.op_type == "Scan"]
    stacks = [len(s.output) - len(s.input) + s.attribute[-1].i for s in scans]
    assert stacks == [1, 0]  # the vectors; and the gradient only has sums


@pytest.mark.parametrize(
    "form",
    [
        lambda X: X.tolist(),
        lambda X: [tuple(row) for row in X],
        lambda X: [tuple(row) for row in X.tolist()],
        lambda X: {"x": X},
        lambda X: pd.DataFrame({i: list(X[:, i]) for i in range(3)}),
        lambda X: [(X, None)],
    ],
    ids=["lists", "tuples of arrays", "tuples of lists", "dict", "frame", "batches"],
)
def test_any_form_of_rows_gives_the_same(form):
    expected, found = (embedder().fit(X) for X in (ITEMS, form(ITEMS)))
    assert_same_weights(found, expected)
    assert found.score(form(ITEMS)) == expected.score(ITEMS)
    vectors = normalize(ITEMS.reshape(-1, 6) @ found.weights_["w"]).reshape(23, 3, 4)
    np.testing.assert_allclose(found.transform(form(ITEMS)), vectors, atol=1e-6)


def test_any_form_of_text_gives_the_same():
    expected = of_text().fit(TEXT_PAIRS)
    flat = [text for pair in TEXT_PAIRS for text in pair]
    padded = {k: x.reshape(5, 2, -1) for k, x in texts.by_hand(flat).items()}
    ids = [tuple(x[x > 0].tolist() for x in row) for row in padded["input_ids"]]
    frame = pd.DataFrame(TEXT_PAIRS, columns=["query", "answer"])
    for X in (np.array(TEXT_PAIRS), frame, padded, ids):
        found = of_text().fit(X)
        assert_same_weights(found, expected)
        np.testing.assert_allclose(
            found.transform(X)[:, 1], expected.transform(frame.answer), atol=1e-5
        )


def test_text_is_the_unit_mean_of_its_tokens_whatever_its_batch():
    fitted, answers = of_text().fit(TEXT_PAIRS), [answer for _, answer in TEXT_PAIRS]
    inputs = texts.by_hand(answers)
    hidden = run(fitted.to_onnx(), inputs)["hidden"]
    expected = normalize((hidden * inputs["attention_mask"][..., None]).sum(1))
    np.testing.assert_allclose(fitted.transform(answers), expected, atol=1e-6)
    np.testing.assert_allclose(fitted.transform(answers[-1:]), expected[-1:], atol=1e-6)


@pytest.mark.parametrize(
    "rows",
    [
        [("good", "the film"), ("bad", "the  film"), ("rome", " the film")],
        [("good", "the film"), ("good", "the plot"), ("good", "paris")],
        [("good", "bad"), ("bad", "good")],
    ],
    ids=["one positive", "one anchor", "both ways"],
)
def test_a_duplicate_is_no_negative(rows):
    assert of_text().fit(rows).loss_curve_ == [0, 0]


def test_a_sample_weight_counts_for_its_anchor():
    weights = np.arange(23.0)
    anchors, positives = (normalize(PAIRS[:, i] @ W) for i in range(2))
    losses = -log_softmax(20 * anchors @ positives.T, axis=1).diagonal()
    found = embedder().fit(PAIRS, sample_weight=weights).loss_curve_[0]
    assert found == pytest.approx(np.average(losses, weights=weights), 1e-5)


def test_validation_has_batches_of_the_training_size():
    """With equal vectors, the loss is the logarithm of the number of candidates."""
    rows = np.arange(1, 4001, dtype="f").reshape(2000, 2, 1) * np.ones(6, "f")
    still = embedder(learning_rate=1e-12, batch_size=5, accumulate=2).fit(PAIRS, X_val=rows)
    assert [r["val_loss"] for r in still.history_] == pytest.approx([np.log(10)] * 2, 1e-5)


def test_labels_make_a_few_shot_classifier():
    X, y = load_digits(return_X_y=True)
    tuned = OnnxEmbedder(n_components=16, max_iter=60, tol=None, random_state=0)
    pipeline = make_pipeline(tuned, LogisticRegression()).fit(X[:100], y[:100])
    assert pipeline.score(X[100:], y[100:]) > 0.75
    before = clone(tuned).set_params(max_iter=1).fit(X[:100], y[:100])
    assert tuned.score(X[100:], y[100:]) > before.score(X[100:], y[100:]) + 0.02


def test_a_search_finds_the_rate_that_learns():
    X = normal(120, 1, 6) + normal(120, 2, 6, seed=1) * np.array([0, 0, 0, 5, 5, 5], "f")
    grid = {"learning_rate": [1e-6, 0.1], "loss": ["info_nce"], "loss__temperature": [0.1]}
    search = GridSearchCV(embedder(optimizer="adam", max_iter=60), grid, cv=2).fit(X)
    assert search.cv_results_["mean_test_score"][0] < 0.5 < 0.9 < search.best_score_


def test_the_scores_by_hand():
    same = parse("g (float[N,2] x) => (float[N,2] v) { v = Mul(x, w) }", w=np.ones(2, "f"))
    angles = np.array([0, 0.1, 0.3, 1.0, 2.0])
    X = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    fitted = embedder(same, max_iter=0).fit(X)
    ranks = np.array([2, 3, 2, 2])  # of each item's one partner; the last item has none
    assert fitted.score(X, list("ababc")) == pytest.approx(np.mean(1 / np.log2(1 + ranks)))
    pairs, y = X[[[0, 1], [0, 2], [0, 3], [0, 4]]], np.array([3, 4, 1, 1])
    counts, cosines = np.array([2, 1, 0, 3]), np.cos(angles[1:])
    expected = spearmanr(cosines.repeat(counts), y.repeat(counts)).statistic
    assert fitted.score(pairs, y, counts) == pytest.approx(expected)
    collapsed = np.arange(1, 61).reshape(30, 2, 1) * [1, 0]
    assert fitted.score(collapsed) < 0.2 and fitted.score(collapsed, np.arange(30)) == 0


def test_a_checkpoint_and_a_pickle_train_on(tmp_path):
    params = {"batch_size": 2, "accumulate": 2, "pooling": "max", "loss": t.InfoNCE(0.2)}
    whole = of_text(max_iter=3, **params).fit(TEXT_PAIRS)
    begun = of_text(checkpoint=tmp_path, **params).fit(TEXT_PAIRS)
    assert_same_weights(of_text(checkpoint=tmp_path, max_iter=3, **params).fit(TEXT_PAIRS), whole)
    copy = pickle.loads(pickle.dumps(begun)).set_params(checkpoint=None)
    assert_same_weights(copy.partial_fit(TEXT_PAIRS), whole)
    loaded = OnnxEmbedder().load_checkpoint(tmp_path)
    np.testing.assert_allclose(loaded.transform(["rome"]), whole.transform(["rome"]), atol=1e-6)


def test_the_training_step_runs_elsewhere():
    step = embedder().training_step(PAIRS)
    identities = np.arange(46).reshape(23, 2)
    batch = {"x": PAIRS[:, 0], "item1.x": PAIRS[:, 1], "target.identities": identities}
    found = run(step.model, step.state | batch)["w_next"]
    np.testing.assert_allclose(found, embedder(max_iter=1).fit(PAIRS).weights_["w"], atol=1e-5)


def test_a_map_of_features_is_pooled_over_its_pixels():
    model = parse(
        "g (float[N,1,4,4] x) => (float[N,3,3,3] maps) { maps = Conv(x, w) }", w=normal(3, 1, 2, 2)
    )
    X = normal(8, 2, 1, 4, 4)
    fitted = embedder(model, normalize=False).fit(X)
    maps = run(fitted.to_onnx(), {"x": X[:, 0]})["maps"]
    np.testing.assert_allclose(fitted.transform(X[:, 0]), maps.mean((2, 3)), atol=1e-6)


def test_a_mask_of_unknown_meaning_is_not_ignored():
    model = parse(
        "g (float[N,T,6] x, float[N,T] pad_mask) => (float[N,T,4] v) { v = MatMul(x, w) }", w=W
    )
    with pytest.raises(UnsupportedModelError, match="'pad_mask', so there may be padding"):
        embedder(model).fit({"x": ITEMS, "pad_mask": ITEMS[..., 0]}, LABELS)


@pytest.mark.parametrize(
    ("params", "X", "y", "message"),
    [
        ({}, SINGLES, None, "X has single items"),
        ({}, ITEMS, SIMILARITIES, "y was given, but X has 3 items"),
        ({}, SINGLES, SIMILARITIES, "continuous"),
        ({}, PAIRS, LABELS, "similarity of each pair"),
        ({}, PAIRS, np.full(23, np.nan), "NaN"),
        ({}, PAIRS, np.ones(23), "For pairs that all match, leave out y"),
        ({}, SINGLES, np.arange(23), "no two items have the same label"),
        ({}, (SINGLES, SINGLES), None, r"list\(zip\(anchors, positives\)\)"),
        ({}, [tuple(ITEMS[0]), tuple(PAIRS[1])], None, "3 items, but row 1 has 2"),
        ({"batch_size": 1}, PAIRS, None, "needs at least 2"),
        ({"loss": "triplet"}, PAIRS, None, "at least one negative"),
        ({"loss": t.InfoNCE()}, SINGLES, LABELS, "takes SupervisedContrastive"),
        ({"loss": t.Huber()}, PAIRS, None, "loss must be"),
        ({"pooling": "maen"}, PAIRS, None, "mean"),
        ({"pooling": "mean"}, PAIRS, None, "no positions to pool"),
        ({"normalize": "yes"}, PAIRS, None, "True, False or 'auto'"),
        ({"optimizer": "lbfgs"}, PAIRS, None, "cannot be combined"),
        ({"accumulate": 2}, [(PAIRS, None)], None, "cannot be combined"),
    ],
)
def test_bad_input_is_explained(params, X, y, message):
    with pytest.raises(ValueError, match=message):
        embedder(**params).fit(X, y)


def test_columns_are_not_scored_as_rows():
    with pytest.raises(ValueError, match="2 rows of 5 items"):
        of_text(max_iter=0).fit(["good"]).score(list(zip(*TEXT_PAIRS)))


def test_a_missing_text_is_found():
    with pytest.raises(ValueError, match="missing text in row 5"):
        of_text().fit([*TEXT_PAIRS, ("good", None)])


@pytest.mark.parametrize("kind", [OnnxClassifier, OnnxRegressor, OnnxLearner])
def test_other_estimators_refuse_these_losses(kind):
    with pytest.raises(ValueError, match="Use it with OnnxEmbedder"):
        kind(LINEAR, loss="supervised_contrastive").fit(SINGLES, np.arange(23) % 4)


def test_it_has_the_parameters_of_the_others():
    own = inspect.signature(OnnxEmbedder).parameters
    assert all(own[name] == p for name, p in inspect.signature(OnnxRegressor).parameters.items())
    assert clone(OnnxEmbedder(tol=0.5, pooling="max")).get_params()["tol"] == 0.5
    with pytest.raises(TypeError, match="tolerance"):
        OnnxEmbedder(tolerance=0.5)
