"""Weights that are stored as integers and made real by Cast and Mul, against their float twins."""

import numpy as np
import pytest

from onnxcustom import Head, LoRA, describe

from support import normal, parse, run
from support.fitting import classifier, close, regressor, stored

REAL = "f = Cast<to=1>(codes)  w = Mul(f, scale)"
SHIFTED = "f = Cast<to=1>(codes)  c = Sub(f, zero)  w = Mul(scale, c)"
ROWS, IDS = normal(8, 6), np.arange(8) % 6
# name: nodes before the layer, the layer, nodes after it, shapes of the codes and the scale, X
CASES = {
    "per channel": (REAL, "MatMul(x, w)", "", (6, 4), (1, 4), ROWS),
    "one scale": (REAL, "MatMul(x, w)", "", (6, 4), (), ROWS),
    "zero point": (SHIFTED, "Gemm<transB=1>(x, w)", "", (4, 6), (4, 1), ROWS),
    "offset": (f"{REAL}  v = Add(w, zero)", "MatMul(x, v)", "", (6, 4), (4,), ROWS),
    "transposed": (f"{REAL}  v = Transpose(w)", "MatMul(x, v)", "", (4, 6), (4, 1), ROWS),
    "groups": (
        f"{REAL}  v = Reshape(w, flat)",
        *("Gemm<transB=1>(x, v)", "", (4, 2, 3), (4, 2, 1), ROWS),
    ),
    "float16": (
        "f = Cast<to=10>(codes)  w = Mul(f, half)  v = Cast<to=1>(w)",
        *("MatMul(x, v)", "", (6, 4), (4,), ROWS),
    ),
    "scaled after": ("f = Cast<to=1>(codes)", "MatMul(x, f)", "Mul(h, scale)", (6, 4), (4,), ROWS),
    "kernel": (REAL, "Conv(x, w)", "Flatten(h)", (4, 2, 3), (4, 1, 1), ROWS.reshape(8, 2, 3)),
    "table": (REAL, "Gather(w, x)", "", (6, 4), (6, 1), IDS),
    "table of codes": (
        "column = Gather(scale, x)",
        *("Gather(codes, x)  f = Cast<to=1>(h)", "Mul(f, column)", (6, 4), (6, 1), IDS),
    ),
}


def twins(case):
    """The model, one with the same matrix in floats, and X."""
    before, layer, after, shape, scales, X = CASES[case]
    kind, dims = "int64" if X is IDS else "float", "".join(f",{n}" for n in X.shape[1:])
    scale = np.asarray(0.01 + abs(normal(*scales)) / 100)
    numbers = {"codes": (40 * normal(*shape)).astype(np.int8), "scale": scale, "b": normal(4)}
    numbers |= {"zero": normal(*scales, seed=1), "half": scale.astype("e"), "flat": [4, -1]}

    def model(before, layer, after, **numbers):
        name = layer.partition("(")[0].partition("<")[0]
        body = f'{before} ["/up/{name}"] h = {layer}  z = {after or "Identity(h)"}  y = Add(z, b)'
        used = {k: x for k, x in numbers.items() if f"{k})" in body or f"({k}" in body}
        return parse(f"g ({kind}[N{dims}] x) => (float[N,4] y) {{ {body} }}", **used)

    ours = model(before, layer, after, **numbers)
    units = np.arange(6) if X is IDS else np.eye(6, dtype="f").reshape(6, *X.shape[1:])
    w = run(ours, {"x": units})["y"] - numbers["b"]
    if case == "kernel":
        return ours, model("", layer, after, w=w.T.reshape(shape), b=numbers["b"]), X
    return (
        ours,
        model("", "Gather(w, x)" if X is IDS else "MatMul(x, w)", "", w=w, b=numbers["b"]),
        X,
    )


@pytest.mark.parametrize("case", CASES)
def test_only_the_bias_is_a_weight(case):
    found = describe(twins(case)[0])
    assert list(found.weights) == ["b"]
    assert {info.reason for info in found.fixed.values()} == {"quantized", "a quantization scale"}


def test_a_weight_under_a_mask_of_integers_is_no_scale():
    text = f"g (float[N,6] x) => (float[N,4] y) {{ {REAL}  y = MatMul(x, w) }}"
    model = parse(text, codes=(normal(6, 4) > 0).astype(np.uint8), scale=normal(6, 4))
    assert describe(model).weights["scale"].trainable


@pytest.mark.parametrize("case", CASES)
def test_lora_learns_as_on_the_float_twin_and_keeps_the_codes(case, tmp_path):
    (ours, twin, X), y = twins(case), normal(8, 4)
    regressor(LoRA(ours, 2, 2, targets="up"), max_iter=1).fit(X, y).save_adapter(tmp_path)
    found, expected = (regressor(LoRA(m, adapter=tmp_path)).fit(X, y) for m in (ours, twin))
    tolerance = 1e-2 if case == "float16" else 1e-4
    close(found.predict(X), expected.predict(X), tolerance)
    assert abs(found.predict(X) - run(ours, {"x": X})["y"]).max() > 0.01
    close(run(export := found.to_onnx(), {"x": X})["y"], found.predict(X), tolerance)
    assert np.array_equal(stored(export)["codes"], stored(ours)["codes"])


@pytest.mark.parametrize("case", ["per channel", "scaled after"])
def test_a_head_on_an_adapted_classifier_reads_what_it_reads_without_the_adapter(case):
    model = twins(case)[0]
    model.graph.node.add(op_type="Tanh", input=["raw"], output=["x"])
    model.graph.node.add(op_type="Softmax", input=["y"], output=["p"])
    model.graph.input[0].name, model.graph.output[0].name = "raw", "p"
    plain, adapted = (
        classifier(Head(inner), trainable="head.*").fit(ROWS, IDS).weights_["head.weight"].shape
        for inner in (model, LoRA(model, 2))
    )
    assert plain == adapted
