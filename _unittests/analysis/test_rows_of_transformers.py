"""Transformers as their tools write them are proved to keep rows apart, fused or not."""

import numpy as np
import onnx
import pytest

from onnxcustom import OnnxRegressor
from onnxcustom.frontend import tracing

from support import deployed, run
from support.apart import check_facts

TOKENS = deployed.padded_tokens(3, 5)
CACHE = {
    f"past_key_values.{layer}.{kind}": np.zeros((3, 2, 0, 16), np.float32)
    for layer in range(2)
    for kind in ("key", "value")
}


def llama():
    return onnx.load(deployed.llama_by_genai("int4") / "model.onnx")


MODELS = {
    "bert": (deployed.exported_bert, {"token_type_ids": 0 * TOKENS["input_ids"]}),
    "optimized bert": (deployed.optimized_bert, {"token_type_ids": 0 * TOKENS["input_ids"]}),
    "4-bit llama": (llama, CACHE),
}


@pytest.mark.parametrize("as_kernels", [False, True], ids=["restated", "kernels"])
@pytest.mark.parametrize("name", MODELS)
def test_every_output_is_proved(name, as_kernels, monkeypatch):
    make, others = MODELS[name]
    for key in [*tracing.RESTATED] if as_kernels else ():
        if key[1].endswith(("Attention", "Embedding", "EmbedLayerNormalization")):
            monkeypatch.delitem(tracing.RESTATED, key)
    model = make()
    assert check_facts(model, TOKENS | others) == [output.name for output in model.graph.output]


@pytest.mark.parametrize("name", ["optimized bert", "4-bit llama"])
def test_tokens_and_their_mask_are_enough(name):
    make, others = MODELS[name]
    output = (model := make()).graph.output[0].name
    y = run(model, TOKENS | others)[output] + 1
    fitted = OnnxRegressor(model, output=output, max_iter=1, tol=None).fit(TOKENS, y)
    expected = run(fitted.to_onnx(), TOKENS | others)[output]
    np.testing.assert_allclose(fitted.predict(TOKENS), expected, atol=1e-4)
