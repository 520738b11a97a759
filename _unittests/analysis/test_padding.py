"""A table's padding row is left alone by its lookups, as in ``torch.nn.Embedding``."""

import json
import pickle

import numpy as np
import onnx
import pytest
import torch

from onnxcustom import LoRA, describe
from onnxcustom import training as t
from onnxcustom.step import tables

from support import normal, parse, quantized, run
from support.fitting import close, regressor, stored, torch_fit

IDS, Y = np.random.default_rng(0).integers(0, 6, (8, 5)), normal(8, 3)


def table(*zeros, length=12, width=3):
    words = normal(length, width) / 2
    words[list(zeros)] = 0
    return words


def summed(words, lookup="e = Gather(words, x)", last="y = MatMul(s, w)", kind="float", rows="N"):
    text = f"""g (int64[{rows},5] x) => ({kind}[{rows},M] y) {{
        {lookup}  s = ReduceSum<keepdims=0>(e, one)  {last} }}"""
    w = normal(min(words.shape), 3).astype(words.dtype)
    return parse(text, words=words, w=w, one=np.array([1]))


def by_torch(words, row, optimizer, forward, y=Y, decay=0.0):
    embedding = torch.nn.Embedding.from_pretrained(torch.tensor(words), False, row)
    w = torch.tensor(normal(words.shape[1], 3), requires_grad=True)
    steps = optimizer([embedding.weight, w], lr=0.02, weight_decay=decay)
    torch_fit(lambda x: forward(embedding(x).sum(1), w, embedding.weight), steps, IDS, y, squares)
    return embedding.weight


def squares(z, y):
    return ((z - y) ** 2).mean()


def fitted(model, y=Y, **settings):
    return regressor(model, **{"learning_rate": 0.02} | settings).fit(IDS, y)


@pytest.mark.parametrize(
    ("zeros", "row"),
    [
        ([0], 0),
        ([1], 1),
        ([5, 10, 11], 5),
        ([0, 1, 7], 0),
        ([], None),
        ([11], None),
        ([3, 7], None),
        (range(12), None),
        (range(9), None),
    ],
)
def test_which_row_of_zeros_is_padding(zeros, row):
    found = describe(summed(table(*zeros)))
    assert found.padding.get("words") == row
    assert (f"padding row {row}" in repr(found)) == (row is not None)


def test_the_configuration_tells_a_last_row_from_a_new_token(tmp_path):
    onnx.save(summed(table(11)), tmp_path / "model.onnx")
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bag", "pad_token_id": 11}))
    assert describe(tmp_path).padding == {"words": 11}


@pytest.mark.parametrize(
    ("ours", "theirs", "decay"),
    [
        ("sgd", torch.optim.SGD, 0),
        ("adam", torch.optim.Adam, 0),
        (t.AdamW(weight_decay=0.5), torch.optim.AdamW, 0.5),
    ],
)
def test_steps_are_pytorchs_and_a_new_row_learns(ours, theirs, decay):
    words = table(1, 5, length=6)
    found = fitted(summed(words), optimizer=ours).weights_["words"]
    close(found, by_torch(words, 1, theirs, lambda s, w, _: s @ w, decay=decay))
    assert not found[1].any() and found[5].all()


def test_a_tied_output_layer_moves_the_row_and_the_lookups_still_do_not():
    lookup = "rows = Transpose(words)  e = Gather(rows, x)"
    model, y = summed(table(0).T.copy(), lookup, "y = MatMul(s, words)"), normal(8, 12)
    learner = pickle.loads(pickle.dumps(fitted(model, y, max_iter=1))).partial_fit(IDS, y)
    expected = by_torch(table(0), 0, torch.optim.SGD, lambda s, _, words: s @ words.T, y)
    close(learner.weights_["words"].T, expected)


CASES = {
    "a penalty": (lambda: summed(table(0)), {"penalty": t.Proximal(1), "average": t.EMA()}),
    "L-BFGS": (lambda: summed(table(0)), {"optimizer": "lbfgs"}),
    "float16": (lambda: summed(table(0).astype("e"), kind="float16"), {}),
    "int8": (lambda: quantized.dynamic(summed(table(0))), {"trainable": "*"}),
    "rows that meet": (lambda: summed(table(0), last="y = Softmax<axis=0>(s)", rows=2), {}),
    "LoRA": (lambda: LoRA(summed(table(0)), 2, 2, "words"), {}),
    "LoRA on int8": (lambda: LoRA(quantized.dynamic(summed(table(0))), 2, 2, "words*"), {}),
}


@pytest.mark.parametrize("case", CASES)
def test_the_exported_row_is_still_zero(case):
    model, settings = CASES[case]
    export = fitted(model(), **settings).to_onnx()
    export.graph.output.add(name="e")
    e = run(export, {"x": np.array([[0, 1, 2, 3, 4]] * 2)})["e"][0]
    assert not e[0].any() and abs(e[1:] - table(0)[1:5]).max() > 1e-3


def test_a_portable_step_leaves_it_alone_under_its_negative_number_too():
    step = regressor(summed(table(0))).training_step(IDS, Y)
    after = run(step.model, step.state | {"x": IDS - 12, "target": Y})["words_next"]
    assert not after[0].any() and (after[1] != table(0)[1]).all()


def test_idle_rows_are_still_skipped(monkeypatch):
    cuts, cut = [], tables.with_live_rows
    monkeypatch.setattr(tables, "with_live_rows", lambda *a: cuts.append(cut(*a)) or cuts[-1])
    words = table(0, length=3000, width=32) / 4
    found = stored(fitted(summed(words), optimizer="adam").to_onnx())["words"]
    assert cuts and all(cuts)
    close(found, by_torch(words, 0, torch.optim.Adam, lambda s, w, _: s @ w))
