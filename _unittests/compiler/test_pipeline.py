"""Each pass in the pipeline really changes what a user's call hands to the runtime."""

from collections import Counter

import numpy as np
import onnx
import pytest
from scipy import sparse

from onnxcustom import ForwardBackward, LoRA, OnnxLanguageModel, OnnxRegressor
from onnxcustom.compiler import pipeline
from onnxcustom.compiler.pipeline import Target
from onnxcustom.runtime import Device, block_size
from onnxcustom.step import stepper

from support import normal, parse, quantized, texts, watching
from support.fitting import same_weights

MODEL = parse(
    """g (float[N,2,4,4] x) => (float[N,3] y) {
        c = Conv <group = 2> (x, filters)  r = Relu(c)  f = Flatten(r)  d = Dropout(f, ratio)
        n, m, v = BatchNormalization <training_mode = 1> (d, scale, shift, mean, variance)
        p = MatMul(n, w)  y = Add(p, b)
    }""",
    filters=normal(2, 1, 3, 3), w=normal(8, 3), b=normal(3), ratio=np.float32(0.25),
    scale=normal(8), shift=normal(8, seed=1), mean=np.zeros(8, "f"), variance=np.ones(8, "f"),
)  # fmt: skip
X, Y = normal(32, 2, 4, 4), normal(32, 3)


def fit(**params):
    return OnnxRegressor(MODEL, max_iter=1, tol=None, random_state=0, **params).fit(X, Y)


def fit_sparse():
    """The matrix reaches its product only once a Reshape that does nothing is gone."""
    text = "g (float[N,600] x) => (float[N,3] y) { r = Reshape(x, shape) y = MatMul(r, w) }"
    model = parse(text, shape=[-1, 600], w=normal(600, 3))
    OnnxRegressor(model, max_iter=1, tol=None).fit(sparse.eye(32, 600, format="csr"), Y)


def fit_quantized():
    text = """g (float[N,3] x) => (float[N,300] y) {
        h = MatMul(x, w)  v = DequantizeLinear(codes, step)  y = MatMul(h, v) }"""
    model = parse(text, w=normal(3, 3), codes=np.ones((3, 300), np.int8), step=np.float32(0.1))
    OnnxRegressor(model, trainable="w", max_iter=1, tol=None).fit(Y, normal(32, 300))


def fit_int8():
    text = "g (float[N,3] x) => (float[N,320] y) { h = MatMul(x, w)  y = MatMul(h, v) }"
    model = parse(text, w=normal(3, 320), v=normal(320, 320))
    OnnxRegressor(model, trainable="w", precision="int8", max_iter=1, tol=None).fit(
        Y, normal(32, 320)
    )


def fit_packed():
    layers = " ".join(
        f"m{i} = MatMul(h{i}, w)  s{i} = Sin(m{i})  h{i + 1} = Mul(s{i}, m{i})" for i in range(4)
    )
    model = parse(f"g (float[N,16] h0) => (float[N,16] h4) {{ {layers} }}", w=normal(16, 16) / 4)
    learner = OnnxRegressor(LoRA(quantized.nbits(model), rank=2), max_iter=1, tol=None)
    learner.fit(normal(4, 16), normal(4, 16))


def fit_words():
    text = """g (int64[N,T] input_ids) => (float[N,T,4096] logits) {
        h = Gather(table, input_ids)  logits = MatMul(h, w) }"""
    model, rows = parse(text, table=normal(9, 16), w=normal(16, 4096)), [[3, 4, 5], [6, 7]]
    words = OnnxLanguageModel(
        quantized.nbits(model, accuracy_level=4), trainable="table", max_iter=1
    )
    words.set_params(tokenizer=texts.tokenizer())
    words.fit(rows).score(rows)


def fit_images():
    text = """g (float[N,3,10,10] x) => (float[N,48] y) {
        a = Conv(x, stem)  r = Relu(a)  p = MaxPool <kernel_shape = [3, 3]> (r)
        c = Conv <pads = [1, 1, 1, 1]> (p, full)  n = BatchNormalization(c, one, one, one, one)
        d = Conv <group = 48> (n, each)  m = GlobalAveragePool(d)  y = Flatten(m)
    }"""
    filters = {"stem": (48, 3, 1, 1), "full": (48, 48, 3, 3), "each": (48, 1, 3, 3)}
    if not block_size():  # this processor has no kernel for depthwise layers
        text, filters["each"] = text.replace("<group = 48>", ""), (48, 48, 1, 1)
    model = parse(text, one=np.ones(48, "f"), **{k: normal(*v) for k, v in filters.items()})
    learner = OnnxRegressor(model, trainable=[*filters], max_iter=1, tol=None)
    learner.fit(normal(32, 3, 10, 10), normal(32, 48))


def fit_clipped():
    text = """g (float[N,3] x) => (float[N,16384] y) { h = MatMul(x, w)  y = Clip(h, low, high) }"""
    model = parse(text, w=normal(3, 16384), low=np.float32(0), high=np.float32(6))
    OnnxRegressor(model, batch_size=32, max_iter=1, tol=None).fit(Y, normal(32, 16384))


def fit_padded():
    text = """g (float[N,5,3] x, float[N,5,1] mask) => (float[N,5,3] y) {
        h = MatMul(x, w)  y = Mul(h, mask) }"""
    rows = {"x": normal(4, 5, 3), "mask": np.ones((4, 5, 1), "f")}
    learner = OnnxRegressor(parse(text, w=normal(3, 3)), max_iter=1, tol=None)
    learner.fit(rows, rows["x"]).predict(rows)


def fit_attention():
    text = """g (float[N,2,T,4] x) => (float[N,2,T,4] y) {
        a = MatMul(x, w)  b = Tanh(a)  c = MatMul(b, w)  q = Tanh(c)
        k = Transpose <perm = [0, 1, 3, 2]> (x)
        s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, x) }"""
    x = normal(2, 2, 130, 4)
    OnnxRegressor(parse(text, w=normal(4, 4)), max_iter=1, tol=None, recompute=True).fit(x, x)


def fit_resized():
    text = """g (float[N,2,4,4] x) => (float[N,2,4,4] y) {
        t = Resize <mode = "cubic"> (table, "", "", size)  y = Add(x, t) }"""
    model = parse(text, table=normal(1, 2, 6, 6), size=[1, 2, 4, 4])
    OnnxRegressor(model, max_iter=1, tol=None).fit(X, X)


FOR_IMAGES = ["late_relu", "folded_normalization", "winograd", "patches", "channels_last"]
CALLS = {
    **dict.fromkeys([*FOR_IMAGES, "depthwise"], fit_images),
    **dict.fromkeys(("logits", "logit_gradients", "float_products", "quick_unpacking"), fit_words),
    **dict.fromkeys(("packing", "inference_packing"), fit_padded),
    **dict.fromkeys(("attention", "recomputation"), fit_attention),
    "cheap_recomputation": fit_packed,
    "early_masks": fit_clipped,
    "int8": fit_int8,
    "late_dequantization": fit_quantized,
    "simplify": fit_sparse,
    "cubic_layout": fit_resized,
    "inference_mode": lambda: fit().predict(X),
    "idle_dropout": lambda: ForwardBackward(MODEL),
    "half_products": lambda: fit(precision="mixed"),
    "rounding": lambda: fit(precision="mixed"),
}
NEEDED = ("training_mode", "scan", "single_step", "int32_rounding", "requantized_moves")
"""Without these there is no step at all."""
ON_GPU = [entry.name for entry in pipeline.PASSES if entry.applies is pipeline._on_gpu]
"""These are tested on a device, in ``_unittests/device``."""


def operators(call):
    """Counts the operators, their attributes, and which operator reads which."""
    with watching.sessions() as made:
        call()
    counts = Counter()
    for graph, _ in made:
        makers = {name: node.op_type for node in watching.nodes_in(graph) for name in node.output}
        for node in watching.nodes_in(graph):
            counts.update([node.op_type, *(a.name for a in node.attribute)])
            counts.update((makers.get(name), node.op_type) for name in node.input)
    return counts


@pytest.mark.parametrize(
    "name", [e.name for e in pipeline.PASSES if e.name not in (*NEEDED, *ON_GPU)]
)
def test_a_pass_changes_what_the_runtime_gets(name, monkeypatch):
    call = CALLS.get(name, fit)
    block_size()  # the first to ask makes a session
    usual = operators(call)
    assert operators(call) == usual
    watching.without_pass(monkeypatch, name)
    assert operators(call) != usual or (name == "depthwise" and not block_size())


def test_fit_runs_a_scan_of_steps_in_training_mode():
    found = operators(fit)
    assert found["Scan"] == 1 and found["BitwiseXor"] and not found["Dropout"]


def test_a_slow_step_learns_the_same_without_a_scan(monkeypatch):
    expected = fit(batch_size=10).weights_
    monkeypatch.setattr(stepper, "_SLOW_SECONDS", 0)
    monkeypatch.setattr(stepper, "_RUN_SECONDS", 0)
    assert not operators(fit)["Scan"]
    same_weights(fit(batch_size=10).weights_, expected)


def test_the_target_chooses_the_passes():
    def names(**target):
        return {entry.name for entry in pipeline.pipeline(Target(mode="training", **target))}

    on_cpu = names(batch_size=64, mixed_precision=True)
    on_gpu = names(batch_size=64, mixed_precision=True, device=Device("cuda"))
    assert {"rounding", "quick_kernels", "batch_last", "scan"} <= on_cpu - on_gpu
    assert on_gpu - on_cpu == {*ON_GPU, "single_step"}
    assert on_cpu - names(batch_size=8) == {"half_products", "rounding", "batch_last"}


def test_the_graph_is_written_after_each_pass(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXCUSTOM_DUMP", str(tmp_path / "graphs"))
    fit(learning_rate=1e-3)
    files = {file.stem.split("-")[2]: file for file in sorted((tmp_path / "graphs").iterdir())}
    passes = pipeline.pipeline(Target(mode="training", batch_size=32))
    expected = [entry.name for entry in passes if entry.stage is not pipeline.Stage.CHUNK]
    assert list(files)[-len(expected) :] == expected

    def has(name, op_type):
        return op_type in {node.op_type for node in onnx.load(files[name]).graph.node}

    assert (
        has("layers", "Gemm") and has("layers", "Dropout") and not has("training_mode", "Dropout")
    )
    assert has("quick_kernels", "HardSigmoid") and not has("simplify", "HardSigmoid")
    onnx.checker.check_model(files["clean_up"])
