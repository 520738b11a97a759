import pickle

import numpy as np
import onnx
import pytest
import torch
from skl2onnx import to_onnx
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from onnxcustom import MLP, Head, LoRA
from onnxcustom.exceptions import UnsupportedModelError

from support import normal, parse, quantized, run, texts, zoo
from support.fitting import classifier, close, labels, regressor, same_weights, stored, torch_fit

W, WORDS, KERNEL = normal(5, 4), normal(9, 4), normal(4, 2, 1, 1)
X, IMAGES, Y = normal(12, 5), normal(12, 2, 3, 5), labels(12)
IDS = labels(12, 6, classes=9)
MASK = (np.arange(6) < 1 + labels(12, 1, classes=6)).astype(np.int64)


def dense(opset=21, ending="h = Tanh(z)", outputs="float[N,4] h", **weights):
    text = f"g (float[N,5] x) => ({outputs}) {{ z = MatMul(x, w) {ending} }}"
    return parse(text, opset, w=W, **weights)


def encoder(opset=21, mask="attention_mask", dtype=np.float32):
    kind = {np.float16: "float16", np.float32: "float", np.float64: "double"}[dtype]
    return parse(
        f"""g (int64[N,T] ids, int64[N,T] {mask}) => ({kind}[N,T,4] h)
        {{ e = Gather(words, ids) h = Tanh(e) }}""",
        opset,
        words=WORDS.astype(dtype),
    )


def convolution(opset=21, ending="h = Tanh(z)"):
    text = f"g (float[N,2,H,W] x) => (float[] h) {{ z = Conv(x, w) {ending} }}"
    return parse(text, opset, w=KERNEL)


def operators(model):
    return [node.op_type for node in model.graph.node]


def check_export(fitted, feeds, X=None):
    model = fitted.to_onnx()
    onnx.checker.check_model(model, full_check=True)
    results, X = run(model, feeds), feeds if X is None else X
    close(results["probabilities"], fitted.predict_proba(X))
    np.testing.assert_array_equal(results["label"], fitted.predict(X))
    return model


def masked_mean(w, ids, mask):
    return (w[ids].tanh() * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


def channels(w, x):
    return torch.conv2d(x, w).tanh()


TEXT = {"ids": IDS, "attention_mask": MASK}
CASES = {
    "none": (dense, {}, {"x": X}, Y, lambda w, x: (x @ w).tanh()),
    "inner": (dense, {"output": "z"}, {"x": X}, Y, lambda w, x: x @ w),
    "mean": (encoder, {"pooling": "mean"}, TEXT, Y, masked_mean),
    "unmasked": (
        *(encoder, {"pooling": "mean", "mask": False}, TEXT, Y),
        lambda w, ids, _: w[ids].tanh().mean(1),
    ),
    "first": (encoder, {"pooling": "first"}, TEXT, Y, lambda w, ids, _: w[ids[:, 0]].tanh()),
    "tokens": (
        *(encoder, {}, TEXT, np.where(MASK, labels(12, 6), -100)),
        lambda w, ids, _: w[ids].tanh(),
    ),
    "average": (
        *(convolution, {"pooling": "average"}, {"x": IMAGES}, Y),
        lambda w, x: channels(w, x).mean((2, 3)),
    ),
    "pooled": (
        *(lambda opset: convolution(opset, "t = Tanh(z) h = GlobalAveragePool(t)"), {}),
        *({"x": IMAGES}, Y, lambda w, x: channels(w, x).mean((2, 3))),
    ),
    "pixels": (
        *(convolution, {}, {"x": IMAGES}, labels(12, 3, 5)),
        lambda w, x: channels(w, x).permute(0, 2, 3, 1),
    ),
}


@pytest.mark.parametrize("opset", [9, 13, 18, 23])
@pytest.mark.parametrize("case", CASES)
def test_trains_as_pytorch_does_and_exports_in_the_models_opset(case, opset):
    make, settings, feeds, y, features = CASES[case]
    head = Head(make(opset), **settings)
    start = classifier(head, learning_rate=0.0, max_iter=1).fit(feeds, y).weights_
    fitted = classifier(head).fit(feeds, y)
    weights = {name: torch.tensor(w, requires_grad=True) for name, w in start.items()}
    trunk, weight, bias = weights.values()
    optimizer = torch.optim.SGD(weights.values(), 0.1)
    torch_fit(lambda *inputs: features(trunk, *inputs) @ weight + bias, optimizer, feeds, y)
    same_weights(fitted.weights_, weights)
    assert list(weights)[1:] == ["head.weight", "head.bias"]
    assert check_export(fitted, feeds).opset_import == head.model.opset_import


@pytest.mark.parametrize("opset", [9, 21])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    "y",
    [np.array(["b", "a", "c"])[Y], Y == 1, np.eye(3, dtype=int)[Y], Y * 2.0],
    ids=["strings", "binary", "multilabel", "floats"],
)
def test_every_ending_in_every_float_type(y, dtype, opset):
    fitted = classifier(Head(encoder(opset, dtype=dtype), pooling="mean")).fit(TEXT, y)
    results = run(fitted.to_onnx(), TEXT)
    close(results["probabilities"], fitted.predict_proba(TEXT), 1e-2)
    np.testing.assert_array_equal(results["label"], fitted.predict(TEXT))


@pytest.mark.parametrize(
    ("pooling", "shape"), [("mean", ()), ("mean", (2,)), (None, (6,)), (None, (6, 2))]
)
def test_regression_is_sized_from_y(pooling, shape):
    fitted = regressor(Head(encoder(), pooling=pooling)).fit(TEXT, normal(12, *shape))
    assert fitted.predict(TEXT).shape == (12, *shape)
    close(run(fitted.to_onnx(), TEXT)["prediction"].reshape(12, *shape), fitted.predict(TEXT))


def test_padding_changes_nothing_and_an_empty_row_is_finite():
    fitted = classifier(Head(encoder(mask="keep"), pooling="mean", mask="keep"))
    expected = fitted.fit({"ids": IDS, "keep": MASK}, Y).predict_proba({"ids": IDS, "keep": MASK})
    longer = {"ids": np.pad(IDS, [(0, 0), (0, 3)]), "keep": np.pad(MASK, [(0, 0), (0, 3)])}
    close(fitted.predict_proba(longer), expected)
    assert np.isfinite(fitted.predict_proba({"ids": IDS, "keep": 0 * MASK})).all()


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize(
    ("old", "width"),
    [
        (MLPClassifier((7,), max_iter=5, random_state=0), 7),
        (make_pipeline(StandardScaler(), LogisticRegression()), 5),
    ],
    ids=["mlp", "linear"],
)
def test_replaces_the_last_layer_of_a_converted_classifier(old, width, classes):
    model = to_onnx(clone(old).fit(X, labels(12, classes=classes)), X)
    fitted = classifier(Head(model)).fit(X, np.array(["x", "y", "z"])[Y])
    assert fitted.weights_["head.weight"].shape == (width, 3)
    exported = check_export(fitted, {"X": X}, X)
    assert [output.name for output in exported.graph.output] == ["label", "probabilities"]
    assert not {"ZipMap", "ArrayFeatureExtractor", "LinearClassifier"} & {*operators(exported)}
    read = {name for node in exported.graph.node for name in node.input}
    assert read.issuperset(stored(exported))


@pytest.mark.parametrize(
    "ending",
    [
        "y = Gemm(h, old, bias)",
        "m = MatMul(h, old) y = Add(bias, m)",
        "m = MatMul(h, old) s = Div(m, bias) y = Sigmoid(s)",
        "m = Gemm(h, old) y = Softmax(m)",
        "y = com.microsoft.FusedMatMul <alpha = 2.0> (h, old)",
    ],
)
@pytest.mark.parametrize("inner", [lambda model: model, LoRA], ids=["plain", "lora"])
def test_replace_reads_what_the_last_dense_layer_read(ending, inner):
    model = dense(21, f"h = Tanh(z) {ending}", "float[N,7] y", old=normal(4, 7), bias=normal(7))
    fitted = classifier(Head(inner(model), replace=True), trainable="head.*").fit(X, Y)
    weight, bias = fitted.weights_.values()
    close(fitted.predict_proba(X), torch.tensor(np.tanh(X @ W) @ weight + bias).softmax(1))
    assert "old" not in stored(check_export(fitted, {"x": X}))


def test_replace_takes_a_convolution_of_one_pixel_for_a_dense_layer():
    model = convolution(ending="p = GlobalAveragePool(z) c = Conv(p, old) h = Flatten(c)")
    model.graph.initializer.append(onnx.numpy_helper.from_array(normal(7, 4, 1, 1), "old"))
    fitted = classifier(Head(model, replace=True)).fit(IMAGES, Y)
    assert fitted.weights_["head.weight"].shape == (4, 3)


@pytest.mark.parametrize("form", ["dynamic", "nbits", "static"])
def test_replace_finds_a_quantized_layer(form):
    rows = normal(12, 32)
    model = getattr(quantized, form)(quantized.mlp(), *[rows] * (form == "static"))
    fitted = classifier(Head(model, replace=True), trainable="head.*").fit(rows, Y)
    assert fitted.weights_["head.weight"].shape == (32, 3)
    nodes = " ".join(node.name for node in fitted.to_onnx().graph.node)
    assert "/body/second" in nodes and "/last" not in nodes


def test_replace_chooses_among_endings_by_output():
    model = dense(21, "h = Tanh(z) y = MatMul(h, v)", "float[N,4] h, float[N,7] y", v=normal(4, 7))
    with pytest.raises(ValueError, match=r"\['h', 'y'\] end in different dense layers"):
        classifier(Head(model, replace=True)).fit(X, Y)
    for output, width in (("h", 5), ("y", 4)):
        fitted = classifier(Head(model, output, replace=True)).fit(X, Y)
        assert fitted.weights_["head.weight"].shape == (width, 3)


def test_prunes_functions_and_keeps_what_a_branch_reads():
    model = parse(
        """g (float[N,5] x, float[4,4] old) => (float[N,4] y) {
            z = MatMul(x, w)
            h = If(yes) <then_branch = a () => (float[N,4] t) { t = Mul(z, gain) },
                         else_branch = b () => (float[N,4] e) { e = Identity(z) }>
            y = local.Outer(h, old)
        }
        <domain: "local", opset_import: ["": 21, "local": 1]>
        Outer (a, b) => (c) { c = local.Inner(a, b) }
        <domain: "local", opset_import: ["": 21]> Inner (a, b) => (c) { c = MatMul(a, b) }""",
        **{"w": W, "gain": normal(4), "yes": True, "old": normal(4, 4)},
    )
    fitted = classifier(Head(model, output="h")).fit(X, Y)
    exported = check_export(fitted, {"x": X})
    assert set(fitted.weights_) == {"w", "gain", "head.weight", "head.bias"}
    assert not exported.functions
    assert [i.name for i in exported.graph.input] == ["x"]


def test_the_new_layer_keeps_its_names_and_the_old_one_gives_way():
    model = zoo.export("bilstm", dynamo=False)
    feeds = zoo.inputs("bilstm", 12)
    fitted = classifier(Head(Head(model, output="y")), trainable="head.*").fit(feeds, Y)
    exported = stored(check_export(fitted, feeds))
    assert set(fitted.weights_) == {"head.weight", "head.bias"}
    np.testing.assert_array_equal(exported["base.head.weight"], stored(model)["head.weight"])


def test_stacks_on_a_regressor_whose_output_has_the_same_name():
    fitted = regressor(Head(Head(MLP((3,)), replace=False), replace=False)).fit(X, normal(12, 2))
    assert {"base.head.weight", "head.weight", "layer1.weight"} < set(fitted.weights_)
    close(run(fitted.to_onnx(), {"X": X})["prediction"], fitted.predict(X))


def test_believes_a_declared_width_only_where_none_is_inferred():
    wrong = dense(outputs="float[N,7] h")
    assert classifier(Head(wrong)).fit(X, Y).weights_["head.weight"].shape == (4, 3)
    unshaped = parse("g (float[N,K] x) => (float[N,5] h) { h = Tanh(x) }")
    assert classifier(Head(unshaped)).fit(X, Y).weights_["head.weight"].shape == (5, 3)


def test_is_searched_cloned_and_pickled_without_changing_the_model():
    model = encoder()
    before = model.SerializeToString()
    fitted = clone(classifier(Head(model))).set_params(model__pooling="first").fit(TEXT, Y)
    close(pickle.loads(pickle.dumps(fitted)).predict_proba(TEXT), fitted.predict_proba(TEXT))
    assert model.SerializeToString() == before


TWO = dense(ending="h = Tanh(z) g = Relu(z)", outputs="float[N,4] h, float[N,4] g")
RESIDUAL = dense(ending="m = MatMul(z, v) h = Add(m, z)", v=normal(4, 4))
LABEL = dense(ending="h = ArgMax <axis = 1> (z)", outputs="int64[N,1] h")


@pytest.mark.parametrize(
    ("head", "message"),
    [
        (Head(encoder(), output="hh"), "no tensor 'hh'. The nearest names are 'h'"),
        (Head(encoder(), output="ids"), "float tensor"),
        (Head(encoder(), output=["h"]), "one tensor"),
        (Head(encoder(), pooling="max"), "pooling must be in"),
        (Head(encoder(), pooling="mean", mask="atention"), "nearest names are 'attention_mask'"),
        (Head(encoder(), pooling=None, mask="attention_mask"), "only for pooling='mean'"),
        (Head(encoder(mask="padding_mask"), pooling="mean"), "mask='padding_mask' if it is 1"),
        (Head(encoder(), pooling="average"), "features is not fixed"),
        (Head(encoder(), pooling=None), r"Head\(pooling="),
        (Head(dense(), pooling="mean"), "no positions to pool"),
        (Head(convolution(), pooling="mean", mask="x"), "one value for each position"),
        (Head(TWO), r"2 float outputs.*\['h', 'g'\]"),
        (Head(LABEL), r"0 float outputs.*\['x'\]"),
        (Head(encoder(), replace=True), r"none of \['h'\] is the result of a dense layer"),
        (Head(RESIDUAL, replace=True), "Leave out replace"),
        (Head(dense(), replace="yes"), "True, False or 'auto'"),
        (Head(dense(8)), "opset 9 or later"),
        (Head(parse("g (float[] x) => (float[] h) { h = Tanh(x) }")), "shape of 'h' is not known"),
        (Head(parse("g (float[N,5] label) => (float[] h) { h = Tanh(label) }")), "Rename those"),
    ],
)
def test_errors_name_the_cause(head, message):
    with pytest.raises((ValueError, UnsupportedModelError), match=message):
        classifier(head).fit(TEXT, Y)


@pytest.mark.parametrize(
    ("make", "y"),
    [
        (classifier, Y % 2),
        (classifier, Y),
        (classifier, np.eye(3, dtype=int)[Y]),
        (regressor, normal(12)),
        (regressor, normal(12, 2)),
    ],
)
def test_a_target_for_each_text_needs_pooling(make, y):
    learner, reviews = (
        make(Head(texts.encoder(), pooling=None), tokenizer=texts.tokenizer()),
        texts.reviews(12)[0],
    )
    for given in (reviews, texts.by_hand(reviews)):
        with pytest.raises(ValueError, match="pooling="):
            learner.fit(given, y)
