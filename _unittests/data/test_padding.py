"""A row's result is that of the row alone, whichever positions the model reads."""

import numpy as np
import onnx
import pytest
import torch
import transformers
from numpy.testing import assert_allclose

from onnxcustom import Head, OnnxClassifier, OnnxEmbedder, OnnxRegressor

from support import normal, parse, run
from support.texts import VOCABULARY, by_hand, encoder, reviews, tokenizer

TEXTS, LABELS = reviews(8)
IDS = "int64[N,T]"
PICKS = {
    "Gather": "y = Gather<axis=1>(h, last)",
    "Slice": "s = Slice(h, start, end, axis) y = Flatten(s)",
    "by the shape": "n = Shape(h) t = Gather(n, one) i = Sub(t, one) y = Gather<axis=1>(h, i)",
}


def last_reader(pick, hiding="x = Mul(e, shares)", **weights):
    return parse(
        f"""g ({IDS} input_ids, {IDS} attention_mask) => (float[N,2] y)
        <int64 one = {{1}}, int64 last = {{-1}}, int64[1] start = {{-1}}, int64[1] axis = {{1}},
         int64[1] end = {{9223372036854775807}}, int64[1] zero = {{0}}> {{
            e = Gather(words, input_ids)
            m = Cast<to=1>(attention_mask)
            shares = Unsqueeze(m, start)
            {hiding}
            h = CumSum(x, one)
            g = Mul(h, e)
            {PICKS[pick].replace("(h", "(g")}
        }}""",
        words=normal(len(VOCABULARY), 2),
        **weights,
    )


def alone(model):
    rows = (by_hand([text]) for text in TEXTS)
    feeds = ({k: row[k][:, row["attention_mask"][0] > 0] for k in list(row)[:2]} for row in rows)
    return np.concatenate([run(model, feed)["y"] for feed in feeds])


@pytest.mark.parametrize("pick", PICKS)
def test_a_model_that_reads_the_last_position_learns_from_real_tokens(pick):
    model, y = last_reader(pick), normal(len(TEXTS), 2)
    settings = {"tokenizer": tokenizer(), "max_iter": 1, "batch_size": len(TEXTS), "tol": None}
    expected = OnnxRegressor(model, **settings | {"batch_size": 1, "learning_rate": 1e-30})
    found = OnnxRegressor(model, learning_rate=1e-30, **settings).fit(TEXTS, y)
    assert_allclose(found.loss_curve_, expected.fit(TEXTS, y).loss_curve_, rtol=1e-5)
    assert_allclose(found.predict(TEXTS), alone(model), atol=1e-5)


def test_such_a_model_predicts_rows_alone_as_it_may_not_hide_the_padding():
    model = last_reader("Gather", "x = Identity(e)")
    ours = OnnxEmbedder(model, tokenizer=tokenizer(), normalize=False, max_iter=0).fit(TEXTS)
    assert_allclose(ours.transform(TEXTS), alone(model), atol=1e-5)


def test_such_a_model_needs_one_length_if_it_numbers_the_positions_itself():
    placed = "l = Shape<start=1>(input_ids) p = Slice(places, zero, l, zero) x = Add(e, p)"
    model = last_reader("Gather", placed, places=normal(12, 2))
    ours = OnnxEmbedder(model, tokenizer=tokenizer(), max_iter=0)
    with pytest.raises(ValueError, match=r"reads the last position.*max_length="):
        ours.fit(TEXTS)
    ours.set_params(max_length=9).fit(TEXTS)
    each = np.concatenate([ours.transform([text]) for text in TEXTS])
    assert_allclose(ours.transform(TEXTS), each, atol=1e-6)


@pytest.mark.parametrize(
    ("pooling", "opset"), [("first", 9), ("first", 17), ("last", 17), ("mean", 17)]
)
def test_a_head_pools_real_tokens_whichever_side_is_padded(pooling, opset):
    model = parse(
        f"g ({IDS} input_ids, {IDS} attention_mask) => (float[N,T,4] h)"
        "{ h = Gather(words, input_ids) }",
        words=normal(len(VOCABULARY), 4),
    )
    model.opset_import[0].version = opset
    right = {k: x for k, x in by_hand(TEXTS).items() if k != "token_type_ids"}
    shifts = (1 - right["attention_mask"]).sum(1)
    left = {k: np.array([*map(np.roll, x, shifts)]) for k, x in right.items()}
    settings = {"max_iter": 2, "tol": None, "random_state": 0}
    a, b = (
        OnnxClassifier(Head(model, pooling=pooling), **settings).fit(X, LABELS)
        for X in (left, right)
    )
    assert_allclose(a.weights_["words"], b.weights_["words"], atol=1e-6)
    assert_allclose(run(a.to_onnx(), left)["probabilities"], b.predict_proba(right), atol=1e-6)


@pytest.mark.parametrize(
    "kind", ["roberta", "xlm-roberta", "camembert", "mpnet", "data2vec-text", "bert"]
)
def test_position_ids_are_those_that_the_model_would_make(kind, tmp_path):
    sizes = {"hidden_size": 4, "num_hidden_layers": 0, "num_attention_heads": 1, "vocab_size": 9}
    config = transformers.AutoConfig.for_model(kind, max_position_embeddings=7, **sizes)
    module, seen = transformers.AutoModel.from_config(config), []
    module.embeddings.position_embeddings.register_forward_pre_hook(lambda _, x: seen.append(x[0]))
    ids = [[4, 5, 6, 7, 8], [4, config.pad_token_id, 5]]
    for row in ids:
        module.embeddings(input_ids=torch.tensor([row]))
    model = parse(
        f"g ({IDS} input_ids, {IDS} attention_mask, {IDS} position_ids) => (float[N,T,3] h)"
        "{ h = Gather(places, position_ids) }",
        places=normal(7, 3),
    )
    onnx.save(model, tmp_path / "model.onnx")
    config.save_pretrained(tmp_path)
    ours = OnnxEmbedder(tmp_path, normalize=False, max_iter=0).fit(ids)
    expected = [normal(7, 3)[positions[0]].mean(0) for positions in seen]
    assert_allclose(ours.transform(ids), expected, atol=1e-6)
    assert np.isfinite(ours.transform([[4] * 9, [5]])).all()  # cut to what the table has


def test_rows_of_unknown_tokens_get_one_warning():
    ours = OnnxClassifier(Head(encoder()), tokenizer=tokenizer(), max_iter=1, tol=None)
    with pytest.warns(UserWarning, match="only unknown tokens") as said:
        ours.fit([*TEXTS, "", "good été", "été là", "你好"], [*LABELS, *LABELS[:4]])
    (message,) = (str(w.message) for w in said if "unknown" in str(w.message))
    assert message.startswith("2 of 12 rows")
    assert "row 10: 'été là'" in message
    with pytest.warns(UserWarning, match="1 of 2 rows have only unknown"):
        ours.predict([("good", "là"), ("été", "là")])
