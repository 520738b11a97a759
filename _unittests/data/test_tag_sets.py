"""Lists and sets of tags train as scikit-learn's matrix of them does."""

import json
import pickle

import datasets
import numpy as np
import onnx
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from onnxcustom import MLP, Head, OnnxClassifier
from onnxcustom.stored.fingerprint import of_data

from support import normal, parse
from support.texts import encoder, tokenizer

QUICK = {"max_iter": 2, "tol": None, "random_state": 0, "learning_rate": 0.05}
TAGS = [["red", "big"], [], ["old"], ["big"], ["old", "red", "big"], ["red"]]
MATRIX, X = MultiLabelBinarizer().fit_transform(TAGS), normal(6, 3)
TEXTS = ["good film", "bad", "the plot", "paris", "rome is", "in the film"]
FORMS = {
    "lists": list,
    "sets": lambda rows: list(map(set, rows)),
    "pandas": pd.Series,
    "pandas of sets": lambda rows: pd.Series(map(frozenset, rows)),
    "polars": pl.Series,
    "dataset": lambda rows: datasets.Dataset.from_dict({"y": rows})["y"],
    "numbers": lambda rows: [[["big", "old", "red"].index(x) for x in row] for row in rows],
}


def on_text(**params):
    return OnnxClassifier(Head(encoder()), tokenizer=tokenizer(), **QUICK | params)


@pytest.mark.parametrize("form", FORMS)
def test_tags_are_their_matrix(form, tmp_path):
    expected, y = OnnxClassifier(MLP(()), **QUICK).fit(X, MATRIX), FORMS[form](TAGS)
    ours = OnnxClassifier(MLP(()), checkpoint=tmp_path, scoring="f1_micro", **QUICK)
    ours = pickle.loads(pickle.dumps(ours.fit(X, y, X_val=X, y_val=y)))
    assert ours.classes_.tolist() == ([0, 1, 2] if form == "numbers" else ["big", "old", "red"])
    assert_allclose(ours.predict_proba(X), expected.predict_proba(X), atol=1e-6)
    assert ours.predict(X) == [ours.classes_[row > 0].tolist() for row in expected.predict(X)]
    assert ours.score(X, y) == ours.score(X, MATRIX) == expected.score(X, MATRIX)
    assert ours.history_[-1]["val_score"] == f1_score(MATRIX, expected.predict(X), average="micro")
    assert OnnxClassifier().load_checkpoint(tmp_path).predict(X) == ours.predict(X)


@pytest.mark.parametrize(
    "rows", [TEXTS, list(zip(TEXTS, TEXTS[::-1])), [[2, *range(4, 6 + i), 3] for i in range(6)]]
)
def test_tags_of_texts_pairs_and_ids_are_for_whole_rows(rows):
    ours, expected = (on_text().fit(rows, y) for y in (TAGS, MATRIX))
    assert_allclose(ours.predict_proba(rows), expected.predict_proba(rows), atol=1e-6)


def test_a_label_for_each_word_is_never_taken_for_tags():
    words = [text.split() for text in TEXTS]
    labels = [list("ABC"[: len(row)]) for row in words]
    assert list(map(len, on_text().fit(words, labels).predict(words))) == list(map(len, words))
    with pytest.raises(ValueError, match="row 5 has 3 words in X, but 2 labels"):
        on_text().fit(words, [*labels[:5], ["A", "B"]])
    with pytest.raises(ValueError, match="Split the rows of X into words"):
        on_text().fit(TEXTS, labels)
    with pytest.raises(ValueError, match="row 1 of y has a label twice"):
        on_text().fit(TEXTS[:2], [["A"], ["O", "O"]])
    assert on_text().fit(TEXTS, list(map(set, labels))).predict_proba(TEXTS).shape == (6, 3)


def test_later_rows_may_have_any_number_of_tags():
    ours, expected = (OnnxClassifier(MLP(()), **QUICK).fit(X, y) for y in (TAGS, MATRIX))
    for rows in ([2, 3], [1], [0]):
        ours.partial_fit(X[rows], [TAGS[i] for i in rows])
        expected.partial_fit(X[rows], MATRIX[rows])
    assert_allclose(ours.predict_proba(X), expected.predict_proba(X), atol=1e-6)
    with pytest.raises(ValueError, match=r"'new'.*not among the classes"):
        ours.partial_fit(X[:1], [["new"]])
    batches = [(X[:2], TAGS[:2]), (X[1:2], TAGS[1:2]), (X[2:], list(map(set, TAGS[2:])))]
    assert OnnxClassifier(**QUICK).fit(batches).classes_.tolist() == ["big", "old", "red"]


def test_id2label_gives_the_columns(tmp_path):
    model = parse(
        "g (float[N,3] x) => (float[N,3] logits) { logits = MatMul(x, w) }", w=normal(3, 3)
    )
    onnx.save(model, tmp_path / "model.onnx")
    names = ["red", "big", "old"]
    (tmp_path / "config.json").write_text(json.dumps({"id2label": dict(enumerate(names))}))
    expected = OnnxClassifier(model, **QUICK).fit(X, MATRIX[:, [2, 0, 1]])
    ours = OnnxClassifier(tmp_path, **QUICK).fit(X, TAGS)
    assert_allclose(ours.predict_proba(X), expected.predict_proba(X)[:, [1, 2, 0]], atol=1e-6)
    assert ours.predict(X) == [list(np.compress(row, names)) for row in expected.predict(X)]
    assert ours.score(X, TAGS) == ours.score(X, MATRIX) == expected.score(X, MATRIX[:, [2, 0, 1]])
    ours.partial_fit(X, MATRIX), expected.partial_fit(X, MATRIX[:, [2, 0, 1]])
    assert_allclose(ours.weights_["w"], expected.weights_["w"], atol=1e-6)

    more = [[*row, "cheap"] for row in TAGS]
    wider = OnnxClassifier(Head(ours, keep_classes=True), max_iter=0).fit(X, more)
    assert_allclose(wider.predict_proba(X)[:, [0, 2, 3]], ours.predict_proba(X), atol=1e-6)
    headed = OnnxClassifier(Head(tmp_path), **QUICK).fit(X, more, classes=[*names, "cheap"])
    headed.export(tmp_path / "out")
    again = OnnxClassifier(tmp_path / "out", max_iter=0).fit(X, more)
    assert_array_equal(again.predict_proba(X), headed.predict_proba(X))


def test_the_digest_of_sets_does_not_follow_their_order():
    assert of_data([{0, 8}, {1}]) == of_data([{8, 0}, {1}]) != of_data([{0}, {1, 8}])
