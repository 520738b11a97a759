"""Named inputs, patterns, inner tensors, labels for each position, and the frozen trunk."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from onnxcustom import Head, LoRA
from onnxcustom.compiler import feeding, trunk

from support import normal, parse, run, zoo
from support.fitting import (
    classifier,
    close,
    cross_entropy,
    labels,
    regressor,
    same_weights,
    stored,
    torch_fit,
    torch_run,
)

Y = labels(10)
TAGGER = {"words": normal(9, 4), "w": normal(4, 3)}


def tagger(ending="y = MatMul(h, w)", **weights):
    text = f"g (int64[N,T] ids) => (float[] y) {{ e = Gather(words, ids) h = Tanh(e) {ending} }}"
    return parse(text, **TAGGER | weights)


def torch_tagger(**weights):
    weights = {name: torch.tensor(w, requires_grad=True) for name, w in (TAGGER | weights).items()}
    words, w = weights.values()
    return weights, lambda ids: words[ids].tanh() @ w, torch.optim.SGD([words, w], 0.1)


def tagged(length, classes=3):
    """Token ids, and labels of which some are ignored."""
    y = labels(10, length, classes=classes)
    y[::3, -2:] = -100
    return labels(length, 10, classes=9).T.copy(), y


def test_named_inputs_in_any_order_and_integer_type():
    model, feeds = zoo.export("two_towers", dynamo=False), zoo.inputs("two_towers", 10)
    y = normal(10)
    other = {"ids": feeds["ids"].astype(np.uint8), "x": feeds["x"].astype(float).tolist()}
    same_weights(regressor(model).fit(other, y).weights_, regressor(model).fit(feeds, y).weights_)
    for wrong, message in [
        ({"x": feeds["x"]}, r"lacks the model's input\(s\) \['ids'\]"),
        ({"x": feeds["x"], "id": feeds["ids"]}, "nearest names are 'ids'"),
        (feeds | {"ids": feeds["ids"] + 0.5}, "ids"),
        (feeds | {"ids": feeds["ids"] + 70}, "out of"),
    ]:
        with pytest.raises(ValueError, match=message):
            regressor(model).fit(wrong, y)


def test_patterns_find_anonymous_weights_by_their_nodes():
    model, feeds = zoo.export("bert", dynamo=False), zoo.inputs("bert", 10)
    fitted = classifier(model, trainable=["/block/qkv/*", "head.*"], frozen="/head/head.0/*")
    module = zoo.module("bert")
    chosen = [*module.block.qkv.parameters(), *module.head[2].parameters()]
    torch_fit(module, torch.optim.SGD(chosen, 0.1), feeds, Y)
    before, after = stored(model), stored(fitted.fit(feeds, Y).to_onnx())
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == set(fitted.weights_)
    assert sum(name.startswith("onnx::MatMul") for name in changed) == 1
    close(run(fitted.to_onnx(), feeds)["y"], torch_run(module, feeds))


def test_an_inner_tensor_trains_what_comes_before_it():
    ids, y = tagged(5)[0], normal(10, 5, 4)
    fitted = regressor(tagger(), output="h").fit(ids, y)
    weights, _, optimizer = torch_tagger()
    torch_fit(lambda ids: weights["words"][ids].tanh(), optimizer, ids, y, F.mse_loss)
    same_weights(fitted.weights_, {"words": weights["words"]})
    close(fitted.predict(ids), weights["words"][ids].tanh())
    assert fitted.to_onnx().graph.output == tagger().graph.output


@pytest.mark.parametrize("length", [3, 5], ids=["as many tokens as classes", "more"])
@pytest.mark.parametrize(
    "ending",
    [
        "y = MatMul(h, w)",
        "z = MatMul(h, w) y = Softmax(z)",
        "z = MatMul(h, w) t = Transpose <perm = [0, 2, 1]> (z) y = LogSoftmax <axis = 1> (t)",
        "z = MatMul(h, w) y = Flatten <axis = 2> (z)",
    ],
    ids=["logits", "softmax", "classes first", "flattened"],
)
def test_a_tagger_ignores_the_label_minus_100(ending, length):
    ids, y = tagged(length)
    fitted = classifier(tagger(ending)).fit(ids, y, X_val=ids, y_val=y)
    weights, forward, optimizer = torch_tagger()
    torch_fit(forward, optimizer, ids, y)
    same_weights(fitted.weights_, weights)
    logits = forward(ids)
    assert fitted.classes_.tolist() == [0, 1, 2]
    close(fitted.predict_proba(ids), logits.softmax(-1))
    close(fitted.history_[-1]["val_loss"], cross_entropy(logits, torch.from_numpy(y)))
    assert fitted.score(ids, y) == np.mean((logits.argmax(-1).numpy() == y)[y != -100])


def test_tags_may_be_strings():
    ids, y = tagged(5)
    tags = np.where(y < 0, -100, np.array(["B", "I", "O"], object)[np.maximum(y, 0)])
    named, numbered = (classifier(Head(tagger(), "h")).fit(ids, t) for t in (tags, y))
    same_weights(named.weights_, numbered.weights_)
    assert named.score(ids, tags) == numbered.score(ids, y)
    assert run(named.to_onnx(), {"ids": ids})["label"].tolist() == named.predict(ids).tolist()


def test_one_logit_for_each_token():
    (ids, y), w = tagged(5, classes=2), normal(4, 1)
    weights, forward, optimizer = torch_tagger(w=w)

    def loss(z, y):
        return F.binary_cross_entropy_with_logits(z[y >= 0][:, 0], y[y >= 0].float())

    torch_fit(forward, optimizer, ids, y, loss)
    same_weights(classifier(tagger(w=w)).fit(ids, y).weights_, weights)


def test_class_weights_apply_to_each_token_and_row_weights_to_all_of_a_row():
    (ids, y), balance = tagged(5), torch.tensor([1.0, 3.0, 0.5])
    weights, forward, optimizer = torch_tagger()
    torch_fit(forward, optimizer, ids, y, lambda z, y: F.cross_entropy(z.mT, y, balance))
    fitted = classifier(tagger(), class_weight={1: 3, 2: 0.5}).fit(ids, y)
    same_weights(fitted.weights_, weights)
    counts, whole = 1 + Y, classifier(tagger(), batch_size=99)
    repeated = whole.fit(ids.repeat(counts, 0), y.repeat(counts, 0)).weights_
    same_weights(whole.fit(ids, y, counts).weights_, repeated)


def test_a_batch_with_no_label_changes_nothing_and_none_at_all_is_an_error():
    ids, y = tagged(5)
    y[:4] = -100
    rest = classifier(tagger()).fit(ids[4:], y[4:])
    same_weights(classifier(tagger()).fit(ids, y).weights_, rest.weights_)
    with pytest.raises(ValueError, match="-100"):
        classifier(tagger()).fit(ids[:4], y[:4])


@pytest.mark.parametrize("name", ["tied_gpt", "llama"])
def test_a_language_model_learns_the_next_token(name):
    feeds, module = zoo.inputs(name, 10), zoo.module(name)
    y = np.where(feeds.get("mask", 1), feeds["ids"], -100)
    y = np.pad(y[:, 1:], [(0, 0), (0, 1)], constant_values=-100)
    model = zoo.to_onnx(module, feeds, dynamo=False, do_constant_folding=False)  # which unties
    fitted = classifier(model).fit(feeds, y)
    torch_fit(module, torch.optim.SGD(module.parameters(), 0.1), feeds, y)
    close(run(fitted.to_onnx(), feeds)["y"], torch_run(module, feeds), 1e-3)
    assert fitted.classes_.tolist() == list(range(70))


@pytest.mark.parametrize("size", [(4, 5), (3, 3)], ids=["oblong", "as wide as the classes"])
def test_labels_for_each_pixel_with_the_classes_on_axis_1(size):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), nn.Tanh(), nn.Conv2d(4, 3, 1))
    images, y = normal(10, 2, *size), labels(10, *size)
    y[:, 0, 1:] = -100
    fitted = classifier(zoo.to_onnx(module, {"x": images}, dynamo=False)).fit(images, y)
    torch_fit(module, torch.optim.SGD(module.parameters(), 0.1), images, y, F.cross_entropy)
    same_weights(fitted.weights_, dict(module.named_parameters()))
    np.testing.assert_array_equal(fitted.predict(images), torch_run(module, images).argmax(1))


@pytest.mark.parametrize(
    "ending", ["y = MatMul(h, w)", "z = MatMul(h, w) y = Flatten <axis = 2> (z)"]
)
def test_lengths_may_differ_between_calls(ending):
    fitted, (weights, forward, optimizer) = classifier(tagger(ending)), torch_tagger()
    for length in (5, 7, 1, 3, 5):
        ids, y = tagged(length)
        fitted.partial_fit(ids, y)
        torch_fit(forward, optimizer, ids, y, epochs=1)
        same_weights(fitted.weights_, weights)
        close(
            fitted.predict_proba(tagged(length + 1)[0]), forward(tagged(length + 1)[0]).softmax(2)
        )


@pytest.mark.parametrize("length", [1, 4])
@pytest.mark.parametrize("seen", [(), (5,), (5, 7)])
def test_labels_of_another_length_than_the_tokens_are_refused(seen, length):
    learner = classifier(tagger())
    for earlier in seen:
        learner.partial_fit(*tagged(earlier))
    with pytest.raises(ValueError, match="shape"):
        learner.partial_fit(tagged(6)[0], labels(10, length))


def test_numbers_of_another_length_than_the_tokens_are_refused():
    learner = regressor(tagger()).partial_fit(tagged(5)[0], normal(10, 5, 3))
    with pytest.raises(ValueError, match="shape"):
        learner.partial_fit(tagged(6)[0], normal(10, 1, 3))


def test_a_transformer_takes_other_lengths_under_a_head():
    feeds = zoo.inputs("bert", 10)
    axes = {name: {0: "batch", 1: "length"} for name in feeds}
    model = zoo.to_onnx(zoo.module("bert"), feeds, dynamo=False)
    for info in model.graph.input:
        info.type.tensor_type.shape.dim[1].dim_param = axes[info.name][1]
    head = Head(LoRA(model), "/block/Add_2_output_0", "mean", "mask")
    padded = {name: np.pad(array, [(0, 0), (0, 3)]) for name, array in feeds.items()}
    mixed = classifier(head).partial_fit(feeds, Y).partial_fit(padded, Y).partial_fit(feeds, Y)
    same_weights(mixed.weights_, classifier(head, max_iter=3).fit(feeds, Y).weights_, 1e-3)
    close(mixed.predict_proba(padded), mixed.predict_proba(feeds))


@pytest.mark.parametrize(
    ("name", "trainable"), [("resnet", "head.*"), ("bert", ["head.*", "/block/mlp/*"])]
)
def test_a_frozen_trunk_gives_equal_weights_cached_uncached_and_absent(
    name, trainable, monkeypatch
):
    model, feeds, runs = zoo.export(name, dynamo=False), zoo.inputs(name, 10), []
    evaluate = trunk.Evaluator.concatenated

    def counted(self, rows, *arguments):
        runs[-1] += len(rows)
        return evaluate(self, rows, *arguments)

    def fit():
        runs.append(0)
        learner = classifier(model, trainable=trainable, shuffle=True, max_iter=9)
        return learner.fit(feeds, Y, sample_weight=1 + Y).weights_

    monkeypatch.setattr(trunk.Evaluator, "concatenated", counted)
    cached = fit()
    monkeypatch.setattr(trunk, "MAX_CACHE", 0)
    same_weights(fit(), cached, 1e-3)
    monkeypatch.setattr(feeding, "find_trunk", lambda *_: None)
    same_weights(fit(), cached, 1e-3)
    assert runs[2] == 0 < runs[0] < 30 < 90 <= runs[1]


def test_a_trunk_that_mixes_rows_is_not_cached():
    text = """g (float[N,6] x) => (float[N,3] y) {
        h = MatMul(x, a) m = ReduceMean(h, zero) d = Sub(h, m) y = MatMul(d, b) }"""
    X, a, b = normal(10, 6), normal(6, 4), torch.tensor(normal(4, 3), requires_grad=True)
    fitted = classifier(parse(text, a=a, b=normal(4, 3), zero=[0]), frozen="a").fit(X, Y)
    torch_fit(lambda x: (x - x.mean(0)) @ torch.tensor(a) @ b, torch.optim.SGD([b], 0.1), X, Y)
    close(fitted.weights_["b"], b)


def test_a_trunk_that_compares_all_rows_is_not_cached():
    text = """g (float[N,6] x) => (float[N,3] y) {
        t = Transpose(x) s = MatMul(x, t) h = MatMul(x, b) y = MatMul(s, h) }"""
    X, b = normal(10, 6) / 3, torch.tensor(normal(6, 3), requires_grad=True)
    fitted = classifier(parse(text, b=normal(6, 3))).fit(X, Y)
    torch_fit(lambda x: x @ x.T @ x @ b, torch.optim.SGD([b], 0.1), X, Y)
    close(fitted.weights_["b"], b)


def test_unfreezing_after_the_head_goes_on_from_it():
    feeds, module = zoo.inputs("gru", 10), zoo.module("gru")
    fitted = classifier(zoo.export("gru", dynamo=False), trainable="head.*", warm_start=True)
    fitted.fit(feeds, Y).set_params(trainable=None, frozen="head.*").fit(feeds, Y)
    for parts in ([module.head], [module.words, module.cell]):
        torch_fit(module, torch.optim.SGD(nn.ModuleList(parts).parameters(), 0.1), feeds, Y)
    close(run(fitted.to_onnx(), feeds)["y"], torch_run(module, feeds))
