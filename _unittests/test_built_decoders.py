"""Decoders other than Llama, as onnxruntime-genai's builder makes them, against transformers."""

import numpy as np
import onnx
import onnxruntime_genai as genai
import peft
import pytest
import torch
import transformers

from onnxcustom import LoRA, OnnxLanguageModel, describe
from onnxcustom.adapters.finding import find_adapters

from support import deployed
from support.fitting import PLAIN, close, stored

FAMILIES = {
    "Gemma2": {
        **{"sliding_window": 3, "query_pre_attn_scalar": 16},
        **{"attn_logit_softcapping": 1.0, "final_logit_softcapping": 3.0},
    },
    "Qwen3": {"rms_norm_eps": 0.1},
    "Lfm2": {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32},
}
ROWS = [[1, 5, 9, 13, 17, 21, 8, 30, 2], [1, 6, 30], [1, 7, 40, 41, 3, 2]]


def decoder(family):
    torch.manual_seed(0)
    config = getattr(transformers, f"{family}Config")(
        **{"vocab_size": deployed.WORDS, "hidden_size": 64, "intermediate_size": 64},
        **{"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2},
        **{"head_dim": 16, "max_position_embeddings": 32, "initializer_range": 0.1},
        **{"eos_token_id": 2, "tie_word_embeddings": True, "attn_implementation": "eager"},
        **FAMILIES[family],
    )
    module = getattr(transformers, f"{family}ForCausalLM")(config).eval()
    for gain in (w for w in module.parameters() if w.ndim == 1):
        gain.data += 0.2 * torch.randn_like(gain)
    return module


def on_the_grid(module):
    """Round the matrices to numbers that 4-bit blocks hold exactly, in float16 too."""
    for layer in module.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = (32 * layer.weight.data).round().clip(-7, 7) / 32
            layer.weight.data[:, ::32] = torch.randn_like(layer.weight[:, ::32]).sign() * 8 / 32
    return module


def factors(learner):
    """PEFT's A and B by module."""
    weights = learner.weights_
    return {
        a.in_pytorch: a.to_peft(weights[f"{a.name}.lora_left"], weights[f"{a.name}.lora_right"])
        for a in find_adapters(learner._trainer.run.bundle)
        if f"{a.name}.lora_left" in weights
    }


@pytest.mark.parametrize(
    ("family", "precision", "provider"),
    [
        ("Gemma2", "fp32", "cpu"),
        ("Qwen3", "fp32", "webgpu"),
        ("Lfm2", "fp32", "cpu"),
        ("Lfm2", "int4", "webgpu"),
    ],
)
def test_lora_takes_pefts_step_and_generates_alike(family, precision, provider, tmp_path):
    folder = deployed.by_genai(module := on_the_grid(decoder(family)), precision, provider)
    assert not describe(LoRA(folder)).blockers
    settings = PLAIN | {"max_iter": 1, "learning_rate": 0.1}
    learner = OnnxLanguageModel(LoRA(folder, rank=2, alpha=4), **settings).fit(ROWS)
    before, after = factors(learner), factors(learner.partial_fit(ROWS))

    linear = [k for k, m in module.named_modules() if isinstance(m, torch.nn.Linear)][:-1]
    tuned = peft.get_peft_model(module, peft.LoraConfig(r=2, lora_alpha=4, target_modules=linear))
    pairs = {
        name.removeprefix("base_model.model."): (
            layer.lora_A.default.weight,
            layer.lora_B.default.weight,
        )
        for name, layer in tuned.named_modules()
        if hasattr(layer, "lora_A")
    }
    assert pairs.keys() == before.keys()
    for name, pair in pairs.items():
        for theirs, ours in zip(pair, before[name]):
            theirs.data = torch.tensor(ours)
    ids = torch.tensor([row + [0] * (9 - len(row)) for row in ROWS])
    loss = tuned(ids, attention_mask=ids > 0, labels=ids.where(ids > 0, -100)).loss
    loss.backward()
    tolerance = 1e-4 if precision == "fp32" else 5e-3  # its other tensors are float16
    close(learner.loss_curve_[-1], loss, tolerance)
    for name, pair in pairs.items():
        for theirs, old, new in zip(pair, before[name], after[name]):
            error = np.linalg.norm((old - new) / 0.1 - theirs.grad.numpy())
            assert error < 10 * tolerance * theirs.grad.norm(), name
            theirs.data = torch.tensor(new)

    prompt = [5, 9, 13, 17, 21]
    expected = tuned.generate(input_ids=torch.tensor([prompt]), max_new_tokens=6, eos_token_id=99)
    words = " ".join(f"w{i}" for i in expected[0, 5:])
    assert learner.generate([" ".join(f"w{i}" for i in prompt)], max_new_tokens=6) == [words]

    learner.export(tmp_path)
    old, new = (onnx.load(path / "model.onnx") for path in (folder, tmp_path))
    assert [n for n in old.graph.node if "Attention" in n.op_type] == [
        n for n in new.graph.node if "Attention" in n.op_type
    ]
    assert stored(old).keys() <= stored(new).keys()
    if provider == "cpu":
        assert deployed.generated(genai.Model(str(tmp_path)), prompt, 11) == expected[0].tolist()
