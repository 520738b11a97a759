"""LoRA on quantized and fused files, and the ways in which adapters are exported."""

import pickle
import re
from functools import cache

import numpy as np
import onnx
import pytest
import torch
from onnxruntime.quantization import QuantType

from onnxcustom import Head, LoRA, describe
from onnxcustom.adapters.export import swappable
from onnxcustom.adapters.finding import find_adapters
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.models.recipe import Problem

from support import normal, parse, quantized, run, session, zoo
from support.fitting import classifier, close, labels, regressor, same_weights, stored, torch_fit
from support.quantized import IMAGES, ROWS, operators

Y = labels(24)
FORMATS = {
    "4 bits": lambda model: quantized.nbits(model),
    "4 bits in QDQ": lambda model: quantized.nbits(model, "QDQ"),
    "NF4": quantized.bnb4,
    "dynamic": lambda model: quantized.dynamic(model, per_channel=True),
    "dynamic, fused": lambda model: quantized.optimized(quantized.dynamic(model)),
    "QDQ": lambda model: quantized.static(model, ROWS, per_channel=True),
    "QOperator": lambda model: quantized.static(model, ROWS, "QOperator", per_channel=True),
}


def attached(bundle):
    return [adapter for adapter in find_adapters(bundle) if adapter.name in bundle.adapted]


@cache
def mlp(form):
    return FORMATS[form](quantized.mlp())


def built(recipe, **asked):
    return recipe.build(Problem(None, None, np.random.default_rng(0), **asked))


def modules(recipe, **asked):
    return [adapter.module for adapter in attached(built(recipe, **asked))]


def probabilities(model, feeds):
    return torch.from_numpy(run(model, feeds)["y"]).softmax(1)


@pytest.mark.parametrize("form", FORMATS)
def test_the_base_keeps_its_bytes_and_the_export_predicts_alike(form):
    fitted = classifier(LoRA(mlp(form), rank=2, alpha=2), max_iter=5).fit(ROWS, Y)
    assert len(fitted.weights_) == 6 and all(w.any() for w in fitted.weights_.values())
    export = fitted.to_onnx()
    onnx.checker.check_model(export)
    after = stored(export)
    for name, array in stored(mlp(form)).items():
        assert np.array_equal(array, after[name]) or (array.dtype.kind == "f" and name == "w2")
    close(fitted.predict_proba(ROWS), probabilities(export, {"x": ROWS}), 1e-3)
    close(pickle.loads(pickle.dumps(fitted)).predict_proba(ROWS), fitted.predict_proba(ROWS))
    assert {"body.first", "last"} <= {*modules(LoRA(mlp(form)))} or form == "dynamic, fused"
    with pytest.raises(ValueError, match="would round the update"):
        fitted.to_onnx(adapters="merged")


@pytest.mark.parametrize("form", FORMATS)
def test_it_learns_what_the_float_model_learns(form):
    """The factors start alike where the matrices lie alike, so the first layer is compared."""
    settings = {"max_iter": 1, "batch_size": 12}
    found, exact = (
        classifier(LoRA(model, rank=4, targets="w1*"), **settings).fit(ROWS, Y).weights_
        for model in (mlp(form), quantized.mlp())
    )
    found, exact = (np.matmul(*weights.values()) for weights in (found, exact))
    assert np.linalg.norm(found - exact) < 0.35 * np.linalg.norm(exact)


@pytest.mark.parametrize("bits", [2, 4, 8])
def test_four_bit_layers_train_as_in_pytorch(bits):
    text = """g (float[N, 32] x) => (float[N, 3] y) {
        [a] m = MatMul(x, u)  h = Tanh(m)  [b] y = MatMul(h, v) }"""
    weights = {"u": normal(32, 32) / 6, "v": normal(32, 3)}
    model = quantized.nbits(parse(text, **weights), bits=bits)

    def matrix(name):
        alone = parse(
            f"g (float[N, 32] x) => (float[] y) {{ [n] y = MatMul(x, {name}) }}", **weights
        )
        return torch.tensor(
            run(quantized.nbits(alone, bits=bits), {"x": np.eye(32, dtype="f")})["y"]
        )

    u, v, lora = matrix("u"), matrix("v"), LoRA(model, rank=2, alpha=3)
    start = classifier(lora, learning_rate=0.0, max_iter=1).fit(ROWS, Y).weights_
    factors = {name: torch.tensor(factor, requires_grad=True) for name, factor in start.items()}
    a, b, c, d = factors.values()
    optimizer = torch.optim.SGD(factors.values(), 0.1)
    torch_fit(lambda x: torch.tanh(x @ (u + 1.5 * a @ b)) @ (v + 1.5 * c @ d), optimizer, ROWS, Y)
    same_weights(classifier(lora).fit(ROWS, Y).weights_, factors, 1e-3)


@pytest.mark.parametrize("form", ["QDQ", "QOperator", "dynamic"])
def test_a_quantized_convolution(form):
    if form == "dynamic":
        model = quantized.dynamic(quantized.cnn(), weight_type=QuantType.QUInt8)
    else:
        model = quantized.static(quantized.cnn(), IMAGES, form, per_channel=True)
    fits = [
        classifier(LoRA(m, rank=2, alpha=2, targets=["stem", "block"])).fit(IMAGES, Y)
        for m in (model, quantized.cnn())
    ]
    found, exact = (fit.predict_proba(IMAGES) for fit in fits)
    start = probabilities(quantized.cnn(), {"x": IMAGES}).numpy()
    assert abs(found - exact).mean() < 0.3 * abs(start - exact).mean()
    close(found, probabilities(fits[0].to_onnx(), {"x": IMAGES}), 2e-2)


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_embedding(bits):
    text = """g (int64[N] x) => (float[N, 32] y) { ["/words/Gather"] y = Gather(t, x) }"""
    model, ids, y = parse(text, t=normal(9, 32)), np.arange(24) % 9, normal(24, 32)
    only = {"op_types_to_quantize": ("Gather",)}
    model = quantized.nbits(model, **only) if bits == 4 else quantized.dynamic(model)
    fitted = regressor(LoRA(model, rank=2, alpha=2, targets="words")).fit(ids, y)
    expected = run(model, {"x": ids})["y"] + np.matmul(*fitted.weights_.values())[ids]
    close(run(fitted.to_onnx(), {"x": ids})["y"], expected)
    close(fitted.predict(ids), expected)


def test_a_half_precision_file_stays_half():
    text = "g (float16[N, 32] x) => (float16[N, 3] y) { [n] y = MatMul(x, w) }"
    model = quantized.nbits(parse(text, w=normal(32, 3, dtype="e") / 4))
    fitted = regressor(LoRA(model), learning_rate=0.01).fit(ROWS, normal(24, 3))
    close(run(fitted.to_onnx(), {"x": ROWS.astype("e")})["y"], fitted.predict(ROWS), 5e-2)


@pytest.mark.parametrize("flipped", [False, True])
def test_a_matrix_behind_a_reshape(flipped):
    nodes = "t = Transpose(r) y = MatMul(x, t)" if flipped else "y = MatMul(x, r)"
    text = f"g (float[N, 32] x) => (float[N, 3] y) {{ r = Reshape(w, s) {nodes} }}"
    w, shape = normal(4, 8, 3) / 4, [3, 32] if flipped else [32, 3]
    fitted = classifier(LoRA(parse(text, w=w, s=shape), rank=2)).fit(ROWS, Y)
    flat = parse(text.replace("Reshape(w, s)", "Identity(w)"), w=w.reshape(shape))
    expected = classifier(LoRA(flat, rank=2)).fit(ROWS, Y)
    same_weights(fitted.weights_, expected.weights_)
    close(stored(fitted.to_onnx())["w"], stored(expected.to_onnx())["w"].reshape(w.shape))
    close(probabilities(fitted.to_onnx("branch"), {"x": ROWS}).numpy(), fitted.predict_proba(ROWS))


def attention(fused=True):
    """One layer as the optimizer for transformers writes it, or with three products."""
    w, b = normal(16, 48) / 4, normal(48) / 4
    nodes = "[Attention_0] o = com.microsoft.Attention <num_heads = 2> (x, w, b, mask)"
    arrays = {"w": w}
    if not fused:
        arrays = dict(zip(("wq", "wk", "wv"), np.split(w, 3, 1)))
        nodes = """["/layer.0/self/query/MatMul"] q = MatMul(x, wq)
            ["/layer.0/self/key/MatMul"] k = MatMul(x, wk)
            ["/layer.0/self/value/MatMul"] v = MatMul(x, wv)
            o = com.microsoft.MultiHeadAttention <num_heads = 2> (q, k, v, b, mask)"""
    text = f"""g (float[N, T, 16] x, int32[N, T] mask) => (float[N, T, 16] y) {{
        {nodes}  y = Tanh(o) }}"""
    model = parse(re.sub(r"\bo\b", '"/layer.0/self/out"', text), b=b, **arrays)
    model.graph.value_info.add(name="/layer.0/self/out").type.CopyFrom(model.graph.output[0].type)
    return model


TOKENS = {"x": normal(24, 5, 16), "mask": (np.arange(5) < 3 + Y[:, None]).astype(np.int32)}


@pytest.mark.parametrize("targets", [["query", "value"], ["key"], None])
@pytest.mark.parametrize("form", ["float", "int8"])
def test_the_parts_of_a_fused_matrix_train_as_separate_ones(form, targets):
    model = attention() if form == "float" else quantized.dynamic(attention(), per_channel=True)
    assert ("Attention" if form == "float" else "QAttention") in operators(model)
    fused, apart = (
        classifier(Head(LoRA(m, rank=2, targets=targets), pooling="first")).fit(TOKENS, Y)
        for m in (model, attention(fused=False))
    )
    for found, exact in zip(fused.weights_.values(), apart.weights_.values(), strict=True):
        assert np.linalg.norm(found - exact) < (1e-4 if form == "float" else 0.1) * np.linalg.norm(
            exact
        )
    restored = pickle.loads(pickle.dumps(fused))
    for mode in ("auto", "branch", "inputs"):
        export = restored.to_onnx(adapters=mode)
        close(run(export, TOKENS)["probabilities"], fused.predict_proba(TOKENS), 1e-3)


def test_rewritten_integer_attention_starts_at_the_kernel_s_result():
    model = quantized.dynamic(attention())
    assert modules(LoRA(model)) == [f"layer.0.self.{word}" for word in ("query", "key", "value")]
    close(run(built(LoRA(model)).to_onnx({}), TOKENS)["y"], run(model, TOKENS)["y"])


def test_words_find_the_parts_that_feed_grouped_attention():
    text = """g (float[N, T, 32] x, int32[N] lengths, int32 total) => (float[N, T, 9] y) {
        ["/model/layers.0/attn/qkv_proj/MatMul"] p = MatMul(x, w)
        ["/model/layers.0/attn/GroupQueryAttention"]
        o, keys, values = com.microsoft.GroupQueryAttention <num_heads = 2, kv_num_heads = 1>
            (p, "", "", "", "", lengths, total)
        ["/lm_head/MatMul"] y = MatMul(o, v) }"""
    model = quantized.nbits(parse(text, w=normal(32, 64), v=normal(32, 9)))
    model.producer_name = "onnxruntime-genai"
    found = attached(built(LoRA(model, targets=["q_proj", "self_attn.v_proj"])))
    assert [(a.module, a.columns, a.n_inputs) for a in found] == [
        ("model.layers.0.self_attn.q_proj", range(32), 32),
        ("model.layers.0.self_attn.v_proj", range(48, 64), 32),
    ]
    assert modules(LoRA(model, targets="qkv_proj")) == ["model.layers.0.self_attn.qkv_proj"]
    assert modules(LoRA(model))[3:] == ["lm_head"]
    assert modules(LoRA(model), adapts_output=False) == modules(LoRA(model))[:3]


@pytest.mark.parametrize("dynamo", [False, True])
def test_modules_have_their_names_and_sizes_from_pytorch(dynamo):
    found = find_adapters(Bundle.load(zoo.export("bert", dynamo)))
    assert {a.module: (a.n_inputs, a.n_outputs) for a in found if a.matrix.kind == "dense"} == {
        name: (module.in_features, module.out_features)
        for name, module in zoo.module("bert").named_modules()
        if isinstance(module, torch.nn.Linear)
    }


def test_a_word_matches_whole_steps_of_a_name():
    assert modules(LoRA(mlp("dynamic"), targets=["first", "body.second"])) == [
        "body.first",
        "body.second",
    ]
    with pytest.raises(ValueError, match=r"no matrix matches the target 'irst'.*'first'"):
        built(LoRA(mlp("dynamic"), targets="irst"))


@pytest.mark.parametrize("make", [quantized.mlp, lambda: mlp("4 bits")], ids=["float", "4 bits"])
def test_one_session_serves_two_fits_through_its_inputs(make):
    first, second = (
        classifier(Head(LoRA(make(), rank=rank), output="t")).fit(ROWS, y)
        for rank, y in ((2, Y), (3, Y[::-1]))
    )
    native = session(first.to_onnx(adapters="inputs"))
    assert [i.name for i in native.get_inputs()] == ["x"]
    close(native.run(["probabilities"], {"x": ROWS})[0], first.predict_proba(ROWS))
    feeds = swappable(second._require_fit().bundle, second.weights_)
    close(native.run(["probabilities"], {"x": ROWS, **feeds})[0], second.predict_proba(ROWS))


@pytest.mark.parametrize("name", ["bert", "tied_gpt"])
def test_a_float_branch_leaves_the_matrices_alone(name):
    model, feeds = zoo.export(name, dynamo=False), zoo.inputs(name, 4)
    y = np.zeros_like(run(model, feeds)["y"])
    fitted = regressor(LoRA(model, rank=2, targets="*"), learning_rate=0.01).fit(feeds, y)
    export = fitted.to_onnx(adapters="branch")
    after = stored(export)
    assert all(np.array_equal(array, after[key]) for key, array in stored(model).items())
    close(run(export, feeds)["y"], run(fitted.to_onnx(adapters="merged"), feeds)["y"], 1e-3)


def test_an_export_with_branches_can_be_adapted_again():
    once = classifier(LoRA(mlp("4 bits"), rank=2)).fit(ROWS, Y).to_onnx("branch")
    still = classifier(LoRA(once, rank=3), learning_rate=0.0).fit(ROWS, Y)
    close(still.predict_proba(ROWS), probabilities(once, {"x": ROWS}))
    twice = classifier(LoRA(once, rank=3)).fit(ROWS, Y)
    assert [3 in w.shape for w in twice.weights_.values()] == [True] * 6
    close(twice.predict_proba(ROWS), probabilities(twice.to_onnx(), {"x": ROWS}))


def test_a_quantized_layer_that_gives_way_to_the_head_keeps_its_branch():
    text = """g (float[N, 32] x) => (float[N, 3] y) {
        w = DequantizeLinear("head.weight", s)  y = MatMul(x, w) }"""
    model = parse(text, s=np.float32(0.01), **{"head.weight": (20 * normal(32, 3)).astype("b")})
    fitted = classifier(Head(LoRA(model), replace=False)).fit(ROWS, Y)
    assert "base.head.weight.lora_left" in fitted.weights_
    export = fitted.to_onnx(adapters="inputs")
    close(run(export, {"x": ROWS})["probabilities"], fitted.predict_proba(ROWS), 1e-3)


def test_layers_in_a_subgraph():
    branch = "{0} () => (float[N, 3] {0}y) {{ [{0}n] {0}y = MatMul(x, {0}w) }}".format
    text = f"""g (float[N, 32] x) => (float[N, 3] y) {{ top = ReduceMax <keepdims = 0> (x)
        c = Less(top, big)
        y = If(c) <then_branch = {branch("a")}, else_branch = {branch("b")}> }}"""
    model = quantized.nbits(parse(text, aw=normal(32, 3), bw=normal(32, 3), big=np.float32(99)))
    fitted = classifier(LoRA(model)).fit(ROWS, Y)
    assert fitted.weights_["aw_Q4.lora_right"].any()
    close(fitted.predict_proba(ROWS), probabilities(fitted.to_onnx(), {"x": ROWS}))


def test_parts_survive_a_checkpoint(tmp_path):
    recipe = Head(LoRA(attention(), targets="value"), pooling="first")
    fitted = classifier(recipe, checkpoint=tmp_path).fit(TOKENS, Y)
    assert classifier(recipe).load_checkpoint(tmp_path).to_onnx() == fitted.to_onnx()


def test_describe_lists_the_factors_alone_as_trainable():
    found = describe(LoRA(mlp("dynamic")))
    assert not found.blockers
    assert ["lora" in name for name, w in found.weights.items() if w.trainable] == [True] * 6


def test_exports_that_cannot_be_made_say_why():
    fitted = classifier(quantized.mlp()).fit(ROWS, Y)
    with pytest.raises(ValueError, match="adapters must be in"):
        fitted.to_onnx(adapters="merge")
    with pytest.raises(ValueError, match="not from LoRA"):
        fitted.to_onnx(adapters="inputs")
    text = """g (float[N, 2] x) => (float[N, 1] y) {
        y = ai.onnx.ml.LinearRegressor <coefficients = [1.0, 2.0], intercepts = [0.0]> (x) }"""
    linear = regressor(LoRA(parse(text))).fit(normal(4, 2), normal(4))
    with pytest.raises(UnsupportedModelError, match="can only be merged"):
        linear.to_onnx(adapters="branch")


@pytest.mark.parametrize("form", FORMATS)
def test_a_head_replaces_the_last_layer_inside_or_outside(form):
    outside, inside = (
        classifier(recipe, max_iter=1).fit(ROWS, Y % 2)
        for recipe in (
            Head(LoRA(mlp(form), 2), replace=True),
            LoRA(Head(mlp(form), replace=True), 2),
        )
    )
    shapes = [{k: w.shape for k, w in learner.weights_.items()} for learner in (outside, inside)]
    assert shapes[0] == shapes[1] and len(shapes[0]) == 6
    close(run(outside.to_onnx(), {"x": ROWS})["probabilities"], outside.predict_proba(ROWS), 1e-2)


def test_a_layer_that_reads_the_codes_of_a_quantized_table_is_adapted():
    text = "g (int64[N,T] x) => (float[N,T,6] y) { e = Gather(words, x)  y = MatMul(e, w) }"
    model = parse(text, 17, words=normal(9, 8), w=normal(8, 6))
    del model.opset_import[1:]
    ids, y = np.arange(8).reshape(4, 2), normal(4, 2, 6)
    exact, coded = (
        regressor(LoRA(m, rank=2), learning_rate=0.002).fit(ids, y)
        for m in (model, quantized.dynamic(model))
    )
    for found, expected in zip(coded.weights_.values(), exact.weights_.values(), strict=True):
        assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)


def test_a_step_does_not_round_the_input_of_a_dequantized_matrix():
    """The runtime's optimizer would, where it sees the matrix as a constant."""
    text = """g (float[N,32] x) => (float[N,4] y) {
        w = DequantizeLinear(codes, step, zero)  y = MatMul(x, w) }"""
    codes = (30 * normal(32, 4)).astype(np.int8)
    model = parse(text, codes=codes, step=np.float32(0.01), zero=np.int8(0))
    X = normal(4, 32)
    assert regressor(LoRA(model), max_iter=1).fit(X, X @ codes * 0.01).loss_curve_[0] < 1e-10
