"""Text as X gives what the same text gives when it is tokenized and padded by hand."""

import pickle
import tracemalloc

import numpy as np
import onnx
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline

from onnxcustom import DistilledClassifier, Head, OnnxClassifier, OnnxLearner, OnnxRegressor
from onnxcustom.data.columns import Ragged
from onnxcustom.data.rows import Rows, fields_of
from onnxcustom.estimators.prediction import Predictor
from onnxcustom.exceptions import CheckpointError
from onnxcustom.processors.text.tagging import WordProcessor
from onnxcustom.processors.text.tokenizer import Tokenizer

from support import normal, parse, run
from support.texts import POSITIONS, VOCABULARY, by_hand, encoder, reviews, tokenizer

TEXTS, LABELS = reviews()
SETTINGS = {"max_iter": 4, "tol": None, "batch_size": 5, "random_state": 0, "optimizer": "sgd"}


def learner(kind=OnnxClassifier, model=None, pooling="mean", **changes):
    settings = SETTINGS | {"tokenizer": tokenizer(), "learning_rate": 0.1} | changes
    return kind(Head(encoder() if model is None else model, pooling=pooling), **settings)


def assert_same_weights(ours, theirs):
    assert ours.weights_.keys() == theirs.weights_.keys()
    for name, weight in theirs.weights_.items():
        assert_allclose(ours.weights_[name], weight, atol=2e-5, err_msg=name)


@pytest.fixture(scope="module")
def fitted():
    return learner().fit(TEXTS, LABELS)


def test_each_batch_is_padded_to_its_own_longest_row():
    columns = {"ids": Ragged.of([[1], [2, 3], [4, 5, 6], [7]], np.int64, fill=9)}
    batches = Rows(columns, fields_of(columns)).batches(2, 10, np.array([0, 3, 2, 1]))
    assert [b["ids"].tolist() for b in batches] == [[[[1], [7]]], [[[4, 5, 6], [2, 3, 9]]]]


@pytest.mark.parametrize(
    "changes",
    [{}, {"trainable": "head.*", "early_stopping": True}, {"accumulate": 2, "frozen": "words"}],
    ids=str,
)
def test_training_on_texts_is_training_on_their_tokens(changes):
    ours, theirs = (learner(**changes).fit(X, LABELS) for X in (TEXTS, by_hand(TEXTS)))
    assert_same_weights(ours, theirs)
    for our, their in zip(ours.history_, theirs.history_):
        assert our.get("val_loss", 0) == pytest.approx(their.get("val_loss", 0), rel=1e-4)


def test_pairs_get_their_segments_and_a_regressor_takes_them():
    pairs, y = list(zip(TEXTS, TEXTS[::-1])), normal(len(TEXTS))
    ours = learner(OnnxRegressor, learning_rate=0.01).fit(pairs, y)
    assert_same_weights(ours, learner(OnnxRegressor, learning_rate=0.01).fit(by_hand(pairs), y))
    for X in (np.array(pairs), pd.DataFrame(pairs), [list(pair) for pair in pairs]):
        assert_allclose(ours.predict(X), ours.predict(by_hand(pairs)), atol=1e-5)


def _ids(texts):
    inputs = by_hand(texts)
    return [
        row[:n].tolist() for row, n in zip(inputs["input_ids"], inputs["attention_mask"].sum(1))
    ]


@pytest.mark.parametrize(
    "hold",
    [
        tuple,
        np.array,
        pl.Series,
        pa.array,
        lambda texts: pd.Series(texts, index=range(len(texts), 0, -1)),
        lambda texts: pd.Series(texts, dtype="category"),
        lambda texts: pd.DataFrame(texts),
        lambda texts: {"input_ids": texts},
        _ids,
        lambda texts: pd.Series(_ids(texts)),
        lambda texts: [np.array(row) for row in _ids(texts)],
        lambda texts: {
            "input_ids": (ids := _ids(texts)),
            "attention_mask": [[1] * len(r) for r in ids],
        },
        lambda texts: [(texts[:3], None), (texts[3:], None)],
    ],
)
def test_a_rows_result_depends_on_neither_its_container_nor_its_batch(fitted, hold):
    texts = ["", "plots", *TEXTS[:4]]
    alone = [run(fitted.to_onnx(), by_hand([text]))["probabilities"][0] for text in texts]
    assert_allclose(fitted.predict_proba(hold(texts)), alone, atol=1e-5)


def test_rows_that_would_meet_in_a_batch_are_predicted_alone():
    model = encoder(extra="top = ReduceMax(x)  h = Div(x, top)")  # as dynamic quantization does
    ours = learner(model=model, max_iter=1).fit(TEXTS, LABELS)
    alone = [ours.predict_proba([text])[0] for text in TEXTS[:5]]
    assert_allclose(ours.predict_proba(TEXTS[:5]), alone, atol=1e-6)


def test_long_texts_are_cut_at_the_models_limit_or_at_max_length(fitted, caplog):
    texts = ["the film is " * 9, "good", "the plots is good"]
    assert_allclose(fitted.predict_proba(texts), fitted.predict_proba(by_hand(texts)), atol=1e-5)
    assert caplog.messages == [f"1 of 3 rows were cut to {POSITIONS} tokens"]
    short = pickle.loads(pickle.dumps(fitted)).set_params(max_length=4)
    assert_allclose(short.predict_proba(texts), short.predict_proba(by_hand(texts, 4)), atol=1e-5)
    assert caplog.messages[-1] == "2 of 3 rows were cut to 4 tokens"
    with pytest.raises(ValueError, match=r"at most 12\. Truncate them with max_length"):
        short.set_params(max_length=50).predict(texts)


def test_a_model_of_a_fixed_length_gets_that_length():
    ours = learner(model=encoder(6)).fit(TEXTS, LABELS)
    assert_same_weights(ours, learner(model=encoder(6)).fit(by_hand(TEXTS, 6), LABELS))


def test_a_model_without_a_mask_needs_one_length():
    text = "bag (int64[N,T] ids) => (float[N,T,4] x) { x = Gather(words, ids) }"
    model = parse(text, words=normal(len(VOCABULARY), 4))
    with pytest.raises(ValueError, match=r"no attention_mask.*Pass max_length"):
        learner(model=model).fit(TEXTS, LABELS)
    theirs = learner(model=model).fit(by_hand(TEXTS, 7)["input_ids"], LABELS)
    assert_same_weights(learner(model=model, max_length=7).fit(TEXTS, LABELS), theirs)


def test_an_output_of_each_token_is_zero_at_the_padding(fitted):
    model = fitted.to_onnx()
    model.graph.output.extend(encoder().graph.output)
    ours = OnnxLearner(model, output="probabilities", tokenizer=tokenizer(), max_iter=1, tol=None)
    hidden = ours.fit(TEXTS, LABELS).predict(["good", "the plots"])["hidden"]
    inputs = by_hand(["good", "the plots"], 5)
    expected = run(ours.to_onnx(), inputs)["hidden"] * inputs["attention_mask"][..., None]
    assert_allclose(hidden, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (["good", None], "missing text in row 1"),
        ([None, "good"], "missing text in row 0"),
        (pd.Series(["good", "bad", None]), "missing text in row 2"),
        (pd.Series(["good", pd.NA], dtype="string"), "missing text in row 1"),
        ([("good", "bad"), ("good", np.nan)], "missing text in row 1"),
        (["good", 3], "3 in row 1, which is not a string"),
        ([b"good"], "b'good' in row 0"),
        ("good", "one string"),
        (["good", ("good", "bad")], "both single texts and pairs"),
        ([("a", "b", "c")], "row 0 of X has 3 strings"),
        ([[2, 3], [2, -1, 3]], "row 1 .* none of them negative"),
        ([[2, 3], None], "row 1 .* whole numbers"),
        ([], "no rows"),
    ],
)
def test_bad_texts_are_named(fitted, X, message):
    with pytest.raises(ValueError, match=message):
        fitted.predict(X)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokenizer": None}, "no tokenizer.json came with the model"),
        ({"tokenizer": object()}, "backend_tokenizer"),
        ({"tokenizer": __file__}, "cannot be read"),
        ({"max_length": 2}, "no room"),
        ({"max_length": 1.5}, "max_length must be"),
    ],
)
def test_bad_settings_are_named(changes, message):
    with pytest.raises(ValueError, match=message):
        learner(**changes).fit(TEXTS, LABELS)


def test_the_tokenizer_travels_in_pickles_checkpoints_and_exports(fitted, tmp_path):
    (path := tmp_path / "pieces.json").write_text(tokenizer().to_str())
    folder, expected = tmp_path / "run", fitted.predict_proba(TEXTS)
    learner(tokenizer=path, checkpoint=folder, max_iter=2).fit(TEXTS, LABELS)
    resumed = learner(tokenizer=path, checkpoint=folder).fit(pd.Series(TEXTS), LABELS)
    (other := tokenizer()).add_tokens(["new"])
    with pytest.raises(CheckpointError, match="differs in tokenizer"):
        learner(tokenizer=other, checkpoint=folder).fit(TEXTS, LABELS)
    path.unlink()
    resumed.export(tmp_path / "tuned")
    again = OnnxClassifier(tmp_path / "tuned", learning_rate=1e-12, max_iter=1, tol=None)
    for copy in (
        pickle.loads(pickle.dumps(resumed)),
        OnnxClassifier().load_checkpoint(folder),
        again.fit(TEXTS, LABELS),
    ):
        assert_allclose(copy.predict_proba(TEXTS), expected, atol=1e-5)


def test_training_goes_on_only_with_the_same_tokenizer(fitted):
    copy = pickle.loads(pickle.dumps(fitted)).partial_fit(TEXTS[:3], LABELS[:3])
    with pytest.raises(ValueError, match="tokenizer, model or output has changed"):
        copy.set_params(tokenizer="other.json").partial_fit(TEXTS, LABELS)


def test_searches_take_raw_strings():
    search = GridSearchCV(learner(learning_rate=0.5, max_iter=10), {"max_length": [3, 8]}, cv=2)
    assert search.fit(TEXTS, LABELS).best_params_ == {"max_length": 8}
    assert search.best_score_ > 0.9


def test_teachers_read_text_in_their_own_way(fitted, tmp_path):
    fitted.export(tmp_path)
    counts = make_pipeline(TfidfVectorizer(), LogisticRegression(C=100)).fit(TEXTS, LABELS)
    student = DistilledClassifier(learner(max_iter=15), [tmp_path, counts]).fit(TEXTS)
    assert student.score(TEXTS, LABELS) == 1


def test_a_model_that_takes_strings_gets_them_though_a_tokenizer_lies_beside_it(tmp_path):
    text = """words (string[N,1] text) => (float[N,1] y) {
        x = ai.onnx.ml.CategoryMapper<cats_strings=["good"], cats_int64s=[1], default_int64=0>(text)
        f = Cast<to=1>(x)  y = MatMul(f, w) }"""
    onnx.save(parse(text, w=np.zeros((1, 1), np.float32)), tmp_path / "model.onnx")
    tokenizer().save(str(tmp_path / "tokenizer.json"))
    ours = OnnxRegressor(tmp_path, learning_rate=0.1, tol=None).fit([["good"], ["bad"]], [2, 0])
    assert_allclose(ours.predict([["bad"], ["good"]]), [0, 2], atol=1e-3)


SENTENCES = [["anna", "is", "in", "paris"], ["romes"], ["the", "film"], ["in", "rome", "ann"]] * 3
KINDS = {"anna": "PER", "ann": "PER", "paris": "LOC", "rome": "LOC", "romes": "LOC"}
TAGS = [[KINDS.get(word, "O") for word in row] for row in SENTENCES]


@pytest.fixture(scope="module")
def tagger():
    return learner(pooling=None, max_iter=30).fit(SENTENCES, TAGS)


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_a_words_label_goes_to_its_first_token(class_weight):
    y = np.full((len(TAGS), POSITIONS), -100, object)
    for row, words, tags in zip(y, SENTENCES, TAGS):
        owners = tokenizer().encode(words, is_pretokenized=True).word_ids
        row[[owners.index(i) for i in range(len(words))]] = tags
    ours, theirs = (learner(pooling=None, class_weight=class_weight) for _ in range(2))
    theirs.fit(by_hand(SENTENCES, is_pretokenized=True), y)
    assert_same_weights(ours.fit(pd.Series(SENTENCES), pd.Series(TAGS)), theirs)
    ids = _ids([" ".join(words) for words in SENTENCES])
    assert_same_weights(ours.fit(ids, [row[: len(i)].tolist() for row, i in zip(y, ids)]), theirs)
    assert [len(row) for row in ours.predict(ids)] == [len(row) for row in ids]


def test_every_word_gets_a_label_however_long_its_row(tagger):
    assert tagger.predict(SENTENCES) == TAGS
    assert tagger.predict([["in", "paris"], []]) == [["O", "LOC"], []]
    assert tagger.predict([SENTENCES[0] * 7]) == [TAGS[0] * 7]
    assert [p.shape for p in tagger.predict_proba([["", "rome", " "], ["ann"]])] == [(3, 3), (1, 3)]
    assert tagger.score([["in", "paris"], ["ann"]], [["O", "PER"], [-100]]) == 0.5


def test_a_long_row_is_tagged_in_windows_for_which_each_word_is_tokenized_thrice(
    tagger, monkeypatch
):
    counts, encodings = [], Tokenizer.encodings

    def counting(self, texts, **how):
        counts.append(len(texts))
        return encodings(self, texts, **how)

    words = np.random.default_rng(0).choice(["anna", "is", "romes", ""], 600).tolist()
    monkeypatch.setattr(Tokenizer, "encodings", counting)
    _, found = tagger.predict_proba([["in"], words])
    assert sum(counts) <= 3 * len(words) and len(found) == len(words)
    first = len(Predictor(tagger).reader.get(WordProcessor).of_words([words]).words.values)
    assert_allclose(found[first:], tagger.predict_proba([words[first:]])[0], atol=1e-6)


def test_one_long_row_does_not_pad_the_labels_of_the_others():
    X, y = ([*rows * 25, rows[0] * 250] for rows in (SENTENCES, TAGS))
    tagger = learner(pooling=None, class_weight="balanced", max_iter=0).fit(SENTENCES, TAGS)
    tracemalloc.start()
    try:
        tagger.fit(X, y).score(X, y, np.arange(len(X)))
        assert tracemalloc.get_traced_memory()[1] < 8 * len(X) * len(X[-1])
    finally:
        tracemalloc.stop()


def test_a_taggers_rows_are_weighted(tagger):
    X, y, weights = [["in", "paris"], ["ann"]], [["O", "PER"], ["PER"]], [1, 6]
    assert tagger.score(X, y, weights) == 7 / 8
    twice = learner(pooling=None, class_weight="balanced", batch_size=9).fit(X + X[1:], y + y[1:])
    assert_same_weights(clone(twice).fit(X, y, [1, 2]), twice)


def test_a_tagger_is_cross_validated_and_takes_batches(tagger):
    assert cross_val_score(tagger, SENTENCES, TAGS, cv=KFold(2)).min() == 1
    batches = [(SENTENCES[i : i + 1], TAGS[i : i + 1]) for i in (2, 0, 1, 3)]
    streamed = learner(pooling=None, batch_size="auto", max_iter=30).fit(batches)
    assert streamed.predict(SENTENCES) == TAGS


def test_tags_that_do_not_fit_are_named():
    with pytest.raises(ValueError, match="row 1 has 1 words in X, but 2 labels"):
        learner(pooling=None).fit(SENTENCES[:2], [TAGS[0], ["O", "O"]])
    with pytest.raises(ValueError, match="without pooling"):
        learner().fit(SENTENCES, TAGS)


def test_a_model_that_pools_for_itself_is_told_where_its_tokens_are():
    pooled = learner(max_iter=0).fit(["good", "bad"], [1, 0])
    with pytest.raises(ValueError, match="pools them itself") as caught:
        OnnxClassifier(Head(pooled)).fit(SENTENCES, TAGS)
    tokens = str(caught.value).split("'")[-2]
    assert OnnxClassifier(Head(pooled, output=tokens), max_iter=0).fit(SENTENCES, TAGS)


def test_labels_among_the_texts_are_refused():
    frame = pd.DataFrame({"text": ["a film", "a plot"], "label": ["good", "bad"]})
    with pytest.raises(
        ValueError, match=r"column 'label' of X is y itself.*only the column 'text'"
    ):
        learner().fit(frame, frame["label"])
    with pytest.raises(ValueError, match="column 0 of X is y itself"):
        learner().fit(list(zip(frame["label"], frame["text"])), frame["label"])
