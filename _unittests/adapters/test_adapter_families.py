"""Adapters go to PEFT and back, where a file's names or layouts are not those of PyTorch."""

import copy
import dataclasses
import json

import numpy as np
import peft
import pytest
import torch
import transformers
from numpy.testing import assert_allclose

from onnxcustom import Head, LoRA, OnnxClassifier, OnnxLanguageModel, OnnxRegressor
from onnxcustom.adapters.peft import read

from support import deployed, normal, parse

IDS = [[1, 5, 9, 13, 17, 21, 8, 30, 2]]
QUICK = {"max_iter": 2, "learning_rate": 0.02, "tol": None, "random_state": 0}
LLAMAS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
NORMS = {"modules_to_save": ["layernorm", "model.norm"]}
# The configuration, the settings of PEFT's adapters, and the targets of ours.
FAMILIES = {
    "Gemma2": ({"sliding_window": 4, "query_pre_attn_scalar": 16}, [NORMS], None),
    "Qwen3": ({}, [{"modules_to_save": ["q_norm", "k_norm"]}], "v_proj"),
    "Phi3": (
        {"pad_token_id": 0, "original_max_position_embeddings": 32},
        [
            NORMS,
            {"target_modules": LLAMAS},
            {"target_modules": ["o_proj"], "modules_to_save": ["gate_up_proj"]},
        ],
        ["k_proj", "gate_up_proj"],
    ),
    "Phi": ({"num_key_value_heads": 4, "partial_rotary_factor": 1.0}, [{}], None),
    "Lfm2": (
        {"layer_types": ["conv", "full_attention"], "block_multiple_of": 32},
        [{}],
        ["w1", "w2", "out_proj"],
    ),
}


def by_peft(module, folder, **settings):
    settings = {"r": 2, "lora_alpha": 3, "target_modules": "all-linear"} | settings
    adapted = peft.get_peft_model(copy.deepcopy(module), peft.LoraConfig(**settings)).eval()
    for weight in adapted.parameters():
        weight.data += 0.2 * weight.requires_grad * torch.randn_like(weight)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


def loss_of(module):
    return pytest.approx(module(torch.tensor(IDS), labels=torch.tensor(IDS)).loss.item(), abs=2e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_builder_s_files_exchange_adapters_with_peft(family, tmp_path):
    torch.manual_seed(0)
    own, theirs, targets = FAMILIES[family]
    kind = getattr(transformers, f"{family}ForCausalLM")
    config = kind.config_class(
        **{"vocab_size": deployed.WORDS, "hidden_size": 64, "intermediate_size": 96}
        | {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
        | {"head_dim": 16, "max_position_embeddings": 32, "initializer_range": 0.1}
        | {"eos_token_id": 2, "attn_implementation": "eager"}
        | own
    )
    folder = deployed.by_genai(module := kind(config).eval(), "fp32")
    for number, settings in enumerate(theirs):
        adapted = by_peft(module, adapter := tmp_path / str(number), **settings)
        learner = OnnxLanguageModel(LoRA(folder, adapter=adapter), max_iter=0).fit(IDS)
        assert -learner.score(IDS) == loss_of(adapted) != loss_of(module).expected, settings

    learner = OnnxLanguageModel(LoRA(folder, rank=2, targets=targets), **QUICK).fit(IDS)
    for _ in range(2):  # the second replaces the first
        learner.save_adapter(tmp_path / "ours")
    again = OnnxLanguageModel(LoRA(folder, adapter=tmp_path / "ours"), max_iter=0).fit(IDS)
    adapted = peft.PeftModel.from_pretrained(module, tmp_path / "ours")
    assert -learner.score(IDS) == loss_of(adapted) == -again.score(IDS)

    if family == "Gemma2":
        (folder / "genai_config.json").unlink()
        with pytest.raises(ValueError, match="may have stored with 1 added"):
            OnnxLanguageModel(LoRA(folder, adapter=tmp_path / "0")).fit(IDS)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dynamo", [False, True])
def test_replaced_matrices_keep_their_layout(tmp_path, dynamo):
    torch.manual_seed(0)
    conv1d, linear = transformers.Conv1D, torch.nn.Linear
    layers = [conv1d(4, 4), conv1d(4, 4), linear(4, 4), conv1d(5, 4), linear(5, 3)]
    module, x = torch.nn.Sequential(), normal(2, 3, 4)
    for name, layer in zip("abcde", layers):
        torch.nn.init.normal_(layer.bias)
        module.add_module(name, layer)
    torch.onnx.export(module.eval(), (torch.tensor(x),), tmp_path / "m.onnx", dynamo=dynamo)
    adapted = by_peft(module, tmp_path, target_modules=["a"], modules_to_save=list("bcde"))
    learner = OnnxRegressor(LoRA(tmp_path / "m.onnx", adapter=tmp_path), max_iter=0)
    expected = adapted(torch.tensor(x)).detach().numpy()
    assert_allclose(learner.fit(x, expected).predict(x), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("keep", "y"),
    [
        (True, np.arange(12) % 4),
        (["z", "x", "y"], np.array(list("xyzba") * 3)[:12]),
        (True, (normal(12, 5) > 0).astype(int)),
    ],
)
def test_added_classes_come_back_with_an_adapter(tmp_path, keep, y):
    text = "g (float[N,4] x) => (float[N,3] y) { h = MatMul(x, u) r = Tanh(h) y = Gemm(r, w, b) }"
    base, X = parse(text, u=normal(4, 6), w=normal(6, 3), b=normal(3)), normal(12, 4)
    first = OnnxClassifier(Head(LoRA(base, rank=2), keep_classes=keep), **QUICK).fit(X, y)
    first.save_adapter(tmp_path)
    loaded, inside = (LoRA(x, adapter=tmp_path) for x in (base, Head(base, keep_classes=keep)))
    for recipe in (loaded, Head(loaded, keep_classes=keep), inside):
        again = OnnxClassifier(recipe, max_iter=0).fit(X, y)
        assert_allclose(again.predict_proba(X), first.predict_proba(X), atol=1e-6)
    if keep is not True:
        with pytest.raises(ValueError, match="the adapter has the classes"):
            OnnxClassifier(inside).fit(X, np.where(y == "a", "c", y))


def test_every_other_setting_of_peft_is_refused_by_name(tmp_path):
    followed = {"r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "peft_type"}
    shown_by_the_weights = {"target_modules", "exclude_modules", "layers_to_transform", "bias"}
    shown_by_the_weights |= {"layers_pattern", "modules_to_save", "fan_in_fan_out"}
    idle = {"auto_mapping", "base_model_name_or_path", "revision", "peft_version", "task_type"}
    idle |= {"inference_mode", "runtime_config", "lora_dropout", "eva_config"}
    idle |= {"megatron_core", "qalora_group_size"}  # each needs another, which is refused
    by_peft(torch.nn.Sequential(torch.nn.Linear(2, 2)), tmp_path, target_modules=["0"])
    plain = json.loads((file := tmp_path / "adapter_config.json").read_text())
    names = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    for name in names - followed - shown_by_the_weights - idle:
        file.write_text(json.dumps(plain | {name: "pissa"}))
        with pytest.raises(ValueError, match=f"it has {name}="):
            read(tmp_path)
