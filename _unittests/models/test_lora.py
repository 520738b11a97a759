import pickle

import numpy as np
import onnx
import pytest
import torch
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression

from onnxcustom import Head, LoRA, describe

from support import normal, parse, run, zoo
from support.fitting import classifier, close, labels, regressor, same_weights, stored, torch_fit

X, Y, B = normal(12, 5), labels(12), normal(3)
LAYERS = {  # the nodes, the shape of the matrix, the factor on the output's side, the formula
    "matmul": ("y = MatMul(x, w)", (5, 3), "right", lambda w, x: x @ w),
    "gemm": (
        "y = Gemm <alpha = 0.5, beta = 2.0, transB = 1> (x, w, b)",
        *((3, 5), "left", lambda w, x: 0.5 * x @ w.T + 2 * torch.from_numpy(B)),
    ),
    "transposed rows": (
        "t = Transpose(x) y = Gemm <transA = 1> (t, w)",
        *((5, 3), "right", lambda w, x: x @ w),
    ),
    "transposed": ("t = Transpose(w) y = MatMul(x, t)", (3, 5), "left", lambda w, x: x @ w.T),
    "on the left": (
        "t = Transpose(x) z = MatMul(w, t) y = Transpose(z)",
        *((3, 5), "left", lambda w, x: x @ w.T),
    ),
    "in a branch": (
        """y = If(yes) <then_branch = a () => (float[N,3] t) { t = MatMul(x, w) },
                        else_branch = c () => (float[N,3] e) { e = MatMul(x, w) }>""",
        *((5, 3), "right", lambda w, x: x @ w),
    ),
    "convolution": (
        "u = Unsqueeze(x, one) z = Conv(u, w) y = Flatten(z)",
        *((3, 1, 5), "left", lambda w, x: x @ w[:, 0].T),
    ),
}


def layer(name="matmul"):
    nodes, shape, *_ = LAYERS[name]
    text = f"g (float[N,5] x) => (float[N,3] y) {{ {nodes} }}"
    return parse(text, w=normal(*shape), b=B, one=[1], yes=True)


def adapted(fitted):
    return {name.removesuffix(".lora_left") for name in fitted.weights_ if "lora_left" in name}


def without_numbers(model):
    bare = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in bare.graph.initializer:
        tensor.ClearField("raw_data")
    return bare


@pytest.mark.parametrize("name", LAYERS)
def test_starts_at_the_model_trains_as_pytorch_does_and_merges(name):
    _, shape, zero, formula = LAYERS[name]
    model = layer(name)
    lora = LoRA(model, rank=2, alpha=3, targets="w" if name == "convolution" else None)
    start = classifier(lora, learning_rate=0.0, max_iter=1).fit(X, Y).weights_
    assert [key for key, factor in start.items() if not factor.any()] == [f"w.lora_{zero}"]
    weights = {key: torch.tensor(factor, requires_grad=True) for key, factor in start.items()}
    left, right = weights.values()

    def merged():
        return torch.from_numpy(normal(*shape)) + 1.5 * (left @ right).reshape(shape)

    torch_fit(lambda x: formula(merged(), x), torch.optim.SGD([left, right], 0.1), X, Y)
    fitted = classifier(lora).fit(X, Y)
    same_weights(fitted.weights_, weights)
    close(stored(fitted.to_onnx())["w"], merged())
    assert without_numbers(fitted.to_onnx()) == without_numbers(model)


@pytest.mark.parametrize("dynamo", [False, True])
def test_adapts_dense_layers_and_leaves_the_rest(dynamo):
    model, feeds = zoo.export("bert", dynamo), zoo.inputs("bert", 12)
    fitted = classifier(LoRA(model, rank=2)).fit(feeds, Y)
    before, after = stored(model), stored(fitted.to_onnx())
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == adapted(fitted)
    linears = [m for m in zoo.module("bert").modules() if isinstance(m, torch.nn.Linear)]
    assert sorted(before[name].size for name in changed) == sorted(
        m.weight.numel() for m in linears
    )
    logits = torch.from_numpy(run(fitted.to_onnx(), feeds)["y"])
    close(fitted.predict_proba(feeds), logits.softmax(1))


def test_patterns_match_nodes_and_weights_and_may_ask_for_an_embedding():
    model, feeds = zoo.export("bert", dynamo=False), zoo.inputs("bert", 12)
    (qkv,) = (node.input[1] for node in model.graph.node if node.name == "/block/qkv/MatMul")
    lora = LoRA(model, targets=["*/qkv/*", "words.*"])
    fitted = classifier(lora).fit(feeds, Y)
    assert adapted(fitted) == {qkv, "words.weight"}
    close(run(fitted.to_onnx(), feeds)["y"].argmax(1), fitted.predict(feeds))
    assert adapted(classifier(lora, frozen="*/qkv/*").fit(feeds, Y)) == {"words.weight"}
    more = classifier(lora, trainable=["*.lora_*", "block.norm.*"]).fit(feeds, Y)
    assert set(more.weights_) - set(fitted.weights_) == {"block.norm.weight", "block.norm.bias"}


def test_a_tied_embedding_is_no_default_target():
    trained = describe(LoRA(zoo.export("tied_gpt", dynamo=True))).weights
    assert "words.weight" in trained
    assert "words.weight.lora_left" not in trained


@pytest.mark.parametrize(
    "nest",
    [
        lambda model: Head(LoRA(model), output="/block/Add_2_output_0", pooling="first"),
        lambda model: LoRA(Head(model, output="/block/Add_2_output_0", pooling="first")),
        lambda model: LoRA(
            LoRA(Head(model, output="/block/Add_2_output_0", pooling="first"), targets="*/qkv/*"),
            rank=2,
        ),
    ],
    ids=["head outside", "head inside", "twice"],
)
def test_nests_with_a_head_that_is_trained_in_full(nest):
    model, feeds = zoo.export("bert", dynamo=False), zoo.inputs("bert", 12)
    fitted = classifier(nest(model)).fit(feeds, Y)
    assert [name for name in fitted.weights_ if "lora" not in name] == ["head.weight", "head.bias"]
    assert len(adapted(fitted)) == 4
    assert not [name for name in stored(fitted.to_onnx()) if "lora" in name]
    close(run(fitted.to_onnx(), feeds)["probabilities"], fitted.predict_proba(feeds))


def test_an_adapted_layer_that_gives_way_to_the_head_keeps_its_factors():
    model, feeds = zoo.export("gru", dynamo=False), zoo.inputs("gru", 12)
    fitted = classifier(Head(LoRA(model), replace=False)).fit(feeds, Y)
    assert adapted(fitted) == {"base.head.weight"}
    close(run(fitted.to_onnx(), feeds)["probabilities"], fitted.predict_proba(feeds))


def test_resumes_from_a_pickle():
    half = classifier(LoRA(layer()), optimizer="adam", warm_start=True).fit(X, Y)
    whole = classifier(LoRA(layer()), optimizer="adam", max_iter=4).fit(X, Y)
    same_weights(pickle.loads(pickle.dumps(half)).fit(X, Y).weights_, whole.weights_)


def test_half_precision_gets_float32_factors_and_stays_half():
    text = "g (float16[N,5] x) => (float16[N,3] y) { y = MatMul(x, w) }"
    fitted = regressor(LoRA(parse(text, w=normal(5, 3, dtype="e")))).fit(X, normal(12, 3))
    assert fitted.weights_["w.lora_left"].dtype == np.float32
    close(run(fitted.to_onnx(), {"x": X.astype("e")})["y"], fitted.predict(X), 5e-2)


@pytest.mark.parametrize("classes", [2, 3])
def test_merges_into_the_attributes_of_a_linear_classifier(classes):
    y = labels(12, classes=classes)
    old = LogisticRegression().fit(X, y)
    fitted = classifier(LoRA(to_onnx(old, X, options={"zipmap": False}))).fit(X, y[::-1])
    close(run(fitted.to_onnx(), {"X": X})["probabilities"], fitted.predict_proba(X))
    assert not np.allclose(fitted.predict_proba(X), old.predict_proba(X), atol=1e-2)


def test_a_model_with_no_dense_layer_has_its_convolutions_adapted():
    weights = classifier(LoRA(layer("convolution"))).fit(X, Y).weights_
    assert [*weights] == ["w.lora_left", "w.lora_right"]


@pytest.mark.parametrize(
    ("lora", "message"),
    [
        (LoRA(layer(), rank=0), "rank must be a positive integer"),
        (LoRA(layer(), rank=1.5), "rank must be a positive integer"),
        (LoRA(layer(), alpha=float("nan")), "alpha must be a positive number"),
        (LoRA(layer(), targets="ww"), "no matrix matches the target 'ww'.*'w'"),
        (LoRA(layer("gemm"), targets="b"), "no matrix matches"),
    ],
)
def test_errors_name_the_cause(lora, message):
    with pytest.raises(ValueError, match=message):
        classifier(lora).fit(X, Y)
