"""Hugging Face datasets, and nested columns of polars and Arrow, give what Python's lists do."""

import datasets
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from onnxcustom import MLP, Head, Images, OnnxClassifier, OnnxRegressor
from onnxcustom.data.nested import as_rows
from onnxcustom.exceptions import CheckpointError
from onnxcustom.stored.fingerprint import of_data

from support import normal, parse
from support.texts import by_hand, encoder, reviews, tokenizer

QUICK = {"max_iter": 1, "tol": None, "random_state": 0, "learning_rate": 0.01}
TEXTS, LABELS = reviews(6)
LABELS = LABELS.tolist()
IDS = [[2, 4, 6, 3], [2, 5, 3], [2, 4, 3], [2, 8, 7, 5, 3], [2, 4, 3], [2, 5, 3]]
WORDS = [text.split() for text in TEXTS]
VECTORS = normal(6, 3).tolist()


def in_dataset(rows):
    """A column whose rows are stored in another order than they are read in."""
    return datasets.Dataset.from_dict({"x": rows[::-1]}).select(range(len(rows))[::-1])


COLUMNS = {
    "dataset": lambda rows: in_dataset(rows)["x"],
    "dataset for torch": lambda rows: in_dataset(rows).with_format("torch")["x"],
    "polars": pl.Series,
    "arrow": lambda rows: pa.chunked_array([rows[:2], rows[2:]]),
}


def on_text(**params):
    return OnnxClassifier(Head(encoder()), tokenizer=tokenizer(), **QUICK | params)


JOBS = {
    "texts": (on_text, TEXTS, LABELS),
    "ids": (on_text, IDS, [0, 1] * 3),
    "words": (on_text, WORDS, [[word[0] for word in row] for row in WORDS]),
    "vectors": (lambda **params: OnnxRegressor(MLP(()), **QUICK | params), VECTORS, VECTORS),
}


@pytest.mark.parametrize("job", JOBS)
def test_columns_train_as_lists_do(job, tmp_path):
    make, X, y = JOBS[job]
    expected = make().fit(X, y)
    for name, column in COLUMNS.items():
        ours = make(checkpoint=tmp_path / name)
        ours.fit(column(X), column(y), X_val=column(X), y_val=column(y))
        for key, weight in expected.weights_.items():
            assert_allclose(ours.weights_[key], weight, atol=1e-6, err_msg=name)
        assert ours.score(column(X), column(y)) == pytest.approx(expected.score(X, y))
        assert repr(ours.predict(column(X))) == repr(ours.predict(X))


@pytest.mark.parametrize(
    "column", [*COLUMNS.values(), pa.array, lambda rows: pa.table({"x": rows}).to_pandas()["x"]]
)
def test_rows_are_python_s_lists_and_dicts(column):
    call = {"role": "assistant", "calls": [{"name": "add", "numbers": [1, 2]}]}
    chats = [[call, {"role": "user", "calls": None}], [call], [call]]
    for rows in (chats, [{"messages": chat} for chat in chats], [["a", "b"], [], ["c"]]):
        assert repr(as_rows(column(rows))) == repr(rows)


@pytest.mark.parametrize("form", [None, "numpy", "torch", "pandas", "arrow"])
def test_a_dataset_is_a_frame_of_the_columns_that_it_shows(form):
    columns = {"a": normal(6).tolist(), "b": [1, 2, 3, 4, 5, 9], "y": [0, 1] * 3}
    dataset = datasets.Dataset.from_dict(columns).shuffle(seed=0)
    frame, X = dataset.to_pandas(), dataset.with_format(form, columns=["a", "b"])
    expected = OnnxClassifier(MLP(()), **QUICK).fit(frame[["a", "b"]], frame["y"])
    ours = OnnxClassifier(MLP(()), **QUICK).fit(X, dataset.with_format(form)["y"])
    assert_array_equal(ours.predict_proba(X), expected.predict_proba(frame[["a", "b"]]))
    assert list(ours.feature_names_in_) == ["a", "b"]


@pytest.mark.parametrize(
    "frame", [datasets.Dataset.from_dict, pl.DataFrame, pa.table, pd.DataFrame]
)
def test_a_tokenized_frame_gives_the_inputs_by_name(frame):
    lengths = by_hand(TEXTS)["attention_mask"].sum(1)
    inputs = {
        k: [row[:n] for row, n in zip(x.tolist(), lengths)] for k, x in by_hand(TEXTS).items()
    }
    X = frame(inputs | {"text": TEXTS, "label": LABELS})
    expected = on_text().fit(TEXTS, LABELS).predict_proba(TEXTS)
    assert_allclose(on_text().fit(X, X["label"]).predict_proba(X), expected, atol=1e-6)


def test_transforms_and_fields_of_structs_are_followed():
    dataset = datasets.Dataset.from_dict({"text": TEXTS, "about": [{"label": x} for x in LABELS]})
    shouted = dataset.with_transform(lambda rows: {"text": [x.upper() for x in rows["text"]]})
    assert as_rows(shouted["text"]) == [text.upper() for text in TEXTS]
    assert as_rows(dataset["about"]["label"]) == LABELS


@pytest.mark.filterwarnings("ignore:No epoch beat")
def test_rows_are_held_out_and_scored_and_batches_hold_columns():
    X, y = (COLUMNS["dataset"](rows) for rows in (TEXTS, LABELS))
    held = {"early_stopping": True, "validation_fraction": 0.34, "scoring": "neg_log_loss"}
    ours, expected = (on_text(**held).fit(*data) for data in [(X, y), (TEXTS, LABELS)])
    assert ours.history_[0]["val_score"] == expected.history_[0]["val_score"]
    assert_array_equal(ours.predict_proba([(X, y)]), ours.predict_proba(TEXTS))
    assert ours.score([(X, y)]) == ours.score(TEXTS, LABELS)


def test_images_are_decoded_as_they_are_needed(tmp_path):
    rng = np.random.default_rng(0)
    pictures = [
        Image.fromarray(rng.integers(256, size=(5 + i, 6, 3), dtype="u1")) for i in range(4)
    ]
    network = parse(
        "g (float[N,3,4,4] x) => (float[N,2] y) { f = Flatten(x) y = MatMul(f, w) }",
        w=normal(48, 2),
    )
    dataset, y = in_dataset(pictures).with_format("torch"), [0, 1, 0, 1]
    expected = OnnxClassifier(Images(network), **QUICK).fit(pictures, y).predict_proba(pictures)
    ours = OnnxClassifier(Images(network), checkpoint=tmp_path, **QUICK).fit(dataset["x"], y)
    assert_array_equal(ours.predict_proba(dataset["x"]), expected)
    with pytest.warns(UserWarning, match="feature names"):
        assert_array_equal(ours.predict_proba(dataset), expected)
    assert of_data(dataset) != of_data(in_dataset(pictures[::-1]))
    with pytest.raises(CheckpointError, match="X"):
        ours.fit(in_dataset(pictures[::-1])["x"], y)


def test_streams_and_splits_are_refused():
    dataset = in_dataset([[0.5, 1.0]] * 4)
    stream, fitted = (
        dataset.to_iterable_dataset(),
        OnnxRegressor(**QUICK).fit(dataset["x"], range(4)),
    )
    for X in (stream, stream["x"]):
        for call in (fitted.fit, fitted.partial_fit, fitted.predict, fitted.score):
            with pytest.raises(ValueError, match="streamed dataset"):
                call(X)
    with pytest.raises(ValueError, match="several splits"):
        fitted.predict(datasets.DatasetDict(train=dataset))
