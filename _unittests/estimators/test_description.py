from html.parser import HTMLParser

import numpy as np
import pytest
from skl2onnx import to_onnx
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression

from onnxcustom import Head, LoRA, describe
from onnxcustom.exceptions import UnsupportedModelError

from support import normal, parse, zoo
from support.fitting import classifier, labels

X, Y = normal(12, 5), labels(12)
BLOCKED = parse(
    """g (float[N,5] x) => (float[N,1] y) {
        [first] h = MatMul(x, a)
        [odd] n = ai.onnx.ml.SVMRegressor <coefficients = [1.0], rho = [0.0], n_supports = 1,
            support_vectors = [1.0, 2.0, 3.0, 4.0], kernel_type = "RBF",
            kernel_params = [1.0, 0.0, 3.0], post_transform = "NONE", one_class = 0> (h)
        [last] y = MatMul(n, b)
    }""",
    a=normal(5, 4),
    b=normal(1, 3),
)


def trainable(description):
    return [name for name, weight in description.weights.items() if weight.trainable]


def test_reads_as_a_table():
    assert str(describe(BLOCKED, output="h")).splitlines() == [
        "Inputs",
        "  x  float32[N, 5]",
        "Outputs",
        "  y  float32[N, 1]",
        "  h  float32[N, 4]",
        "Weights: 20 of 20 values are trainable",
        "  a  5 x 4  20  trainable  first",
        "Nothing blocks training",
    ]


def test_sizes_are_aligned_and_a_long_table_starts_folded():
    assert str(describe(BLOCKED, frozen="a")).splitlines()[5:7] == [
        "  a  5 x 4  20  frozen     first",
        "  b  1 x 3   3  trainable  last",
    ]
    assert "<details>" not in describe(BLOCKED)._repr_html_()
    layers = " ".join(f"h{i + 1} = MatMul(h{i}, w{i})" for i in range(30))
    weights = {f"w{i}": normal(2, 2) for i in range(30)}
    deep = parse(f"g (float[N,2] h0) => (float[N,2] h30) {{ {layers} }}", **weights)
    assert describe(deep)._repr_html_().count("<details>") == 1


def test_says_what_blocks_training_and_the_advice_works():
    description = describe(BLOCKED)
    assert "SVMRegressor (node 'odd')" in description.blockers[0]
    assert "frozen=['a']" in description.blockers[1]
    assert "Training is blocked" in str(description)
    with pytest.raises(UnsupportedModelError, match="SVMRegressor"):
        classifier(BLOCKED).fit(X, Y)
    mended = describe(BLOCKED, frozen=["a"])
    assert (mended.blockers, trainable(mended), list(mended.weights)) == ([], ["b"], ["a", "b"])


@pytest.mark.parametrize(
    "settings", [{}, {"trainable": "*/qkv/*"}, {"frozen": ["words.*", "block.*"]}]
)
@pytest.mark.parametrize("recipe", [lambda model: model, LoRA], ids=["model", "lora"])
def test_trainable_weights_are_those_that_fit_trains(recipe, settings):
    model = recipe(zoo.export("bert", dynamo=False))
    trained = classifier(model, **settings).fit(zoo.inputs("bert", 12), Y).weights_
    description = describe(model, **settings)
    shapes = {name: description.weights[name].shape for name in trainable(description)}
    assert shapes == {name: weight.shape for name, weight in trained.items()}


def test_counts_what_pytorch_counts():
    weights = describe(zoo.export("vit", dynamo=True)).weights.values()
    assert sum(w.size for w in weights) == sum(p.numel() for p in zoo.module("vit").parameters())


def test_converted_classifiers():
    linear = describe(to_onnx(LogisticRegression().fit(X, Y), X))
    assert linear.outputs == {"output_label": "int64[?]", "output_probability": "sequence or map"}
    assert [w.shape for w in linear.weights.values()] == [(3, 5), (3,)]
    forest = describe(to_onnx(RandomForestClassifier(2, random_state=0).fit(X, Y), X))
    assert forest.blockers == ["There is no weight to train that a gradient could reach."]


def test_half_precision_is_shown_as_declared_and_a_wrong_shape_is_not():
    text = "g (float16[N,5] x) => (float16[N,1] y) { y = MatMul(x, w) }"
    description = describe(parse(text, w=normal(5, 2, dtype=np.float16)))
    assert (description.inputs, description.outputs) == (
        {"x": "float16[N, 5]"},
        {"y": "float16[N, 2]"},
    )
    assert trainable(description) == ["w"]


@pytest.mark.parametrize(
    ("opset", "message"), [(21, "no float output"), (6, "too old")], ids=["labels", "old"]
)
def test_a_model_that_cannot_be_trained_is_still_described(opset, message):
    description = describe(parse("g (float[N,5] x) => (int64[1,5] y) { y = ArgMax(x) }", opset))
    assert description.inputs == {"x": "float32[N, 5]"}
    assert message in description.blockers[0]


def test_names_stay_text():
    name = "<script>alert('&')</script>\x1b[2J"
    model = parse("g (float[N,5] x) => (float[N,3] y) { y = MatMul(x, w) }", **{name: normal(5, 3)})
    model.graph.node[0].input[1] = model.graph.node[0].name = name
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "<b>"
    tags, texts, parser = set(), [], HTMLParser()
    parser.handle_starttag, parser.handle_data = lambda tag, _: tags.add(tag), texts.append
    parser.feed(describe(model)._repr_html_())
    assert tags == {"div", "details", "summary", "table", "tr", "td"}
    assert texts.count(name) == 2
    assert "\x1b" not in str(describe(model))


def test_errors_name_the_cause():
    with pytest.raises(ValueError, match="nearest names are 'first'"):
        describe(BLOCKED, frozen="frist")
    with pytest.raises(ValueError, match="sized from the data"):
        describe(Head(BLOCKED))


def test_shows_what_the_last_dense_layer_reads():
    text = """g (float[N,5] x) => (float[N,3] y) {
        z = MatMul(x, w) hidden = Tanh(z) logits = Gemm(hidden, v) y = ENDING(logits) }"""
    weights = {"w": normal(5, 4), "v": normal(4, 3)}
    model = parse(text.replace("ENDING", "Softmax"), **weights)
    for given in (model, LoRA(model)):
        assert describe(given).features == {"hidden": "float32[N, 4]"}
    assert "Input of the last dense layer\n  hidden  float32[N, 4]" in repr(describe(model))
    assert describe(parse(text.replace("ENDING", "LpNormalization"), **weights)).features == {}
