"""Adapters as files, against PEFT and onnxruntime themselves."""

import copy
import json
import pickle
import shutil
import sys

import numpy as np
import onnxruntime as ort
import peft
import pytest
import safetensors.numpy
import torch
from torch import nn

from onnxcustom import Head, LoRA, OnnxClassifier, OnnxRegressor
from onnxcustom.exceptions import CheckpointError

from support import deployed, normal, quantized, run, session

pytestmark = pytest.mark.filterwarnings("error::UserWarning")  # PEFT warns of keys that it skips

X = deployed.bert_inputs(12, 6)
TOKENS = deployed.padded_tokens(12, 6)
LABELS = np.array(list("abc") * 4)
QUICK = {"max_iter": 3, "learning_rate": 0.02, "tol": None, "random_state": 0}
BERTS = {"float": deployed.exported_bert, "optimized": deployed.optimized_bert}


def from_torch(module, inputs=X):
    """The first output, at the tokens."""
    with torch.no_grad():
        output = module.eval()(**{name: torch.tensor(x) for name, x in inputs.items()})[0]
    return output.numpy()[inputs["attention_mask"] > 0]


def as_loaded(model, adapter, **options):
    """The hidden states at the tokens, from the export of a BERT with this adapter."""
    learner = OnnxRegressor(LoRA(model, adapter=adapter, **options), max_iter=0)
    exported = learner.fit(X, normal(12, 6, 32)).to_onnx()
    return run(exported, X)["hidden"][X["attention_mask"] > 0]


def by_peft(module, folder, **settings):
    """A random adapter, saved by PEFT; and the model with it."""
    torch.manual_seed(1)
    settings = {"r": 2, "lora_alpha": 3, "target_modules": ["query", "value"]} | settings
    adapted = peft.get_peft_model(module, peft.LoraConfig(**settings))
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data = 0.2 * torch.randn_like(weight)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted


@pytest.fixture(scope="module")
def classifier(tmp_path_factory):
    """A fit with a new head, and the folder that it is saved in."""
    recipe = Head(LoRA(deployed.exported_bert(), rank=2), pooling="mean")
    learner = OnnxClassifier(recipe, **QUICK).fit(X, LABELS)
    learner.save_adapter(folder := tmp_path_factory.mktemp("ours") / "adapter")
    return learner, folder


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("float", ["dense", "word_embeddings"]),
        ("optimized", None),
        ("optimized", ["query", "value"]),
        ("optimized", "Attention_0_qkv_weight"),
    ],
)
def test_peft_loads_ours(tmp_path, kind, targets):
    recipe = LoRA(LoRA(BERTS[kind](), rank=3, targets="layer.1.intermediate.dense"), 2, 5, targets)
    learner = OnnxRegressor(recipe, **QUICK).fit(X, normal(12, 6, 32))
    learner.save_adapter(tmp_path)
    expected = learner.predict(X)[X["attention_mask"] > 0]
    assert abs(from_torch(deployed.bert()) - expected).max() > 0.1
    found = from_torch(peft.PeftModel.from_pretrained(deployed.bert(), tmp_path))
    np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.parametrize("kind", BERTS)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"target_modules": "all-linear", "use_rslora": True, "bias": "none"},
        {"rank_pattern": {"query": 4}, "alpha_pattern": {r"layer\.1\..*value": 7}},
        {"target_modules": ["word_embeddings", "key"], "modules_to_save": ["LayerNorm"]},
    ],
    ids=lambda settings: ",".join(settings),
)
def test_we_load_pefts(tmp_path, kind, settings):
    expected = from_torch(by_peft(deployed.bert(), tmp_path, **settings))
    np.testing.assert_allclose(as_loaded(BERTS[kind](), tmp_path), expected, atol=1e-4)


def test_an_adapter_of_a_wrapped_model_with_a_pooler_in_bfloat16(tmp_path):
    wrapper = nn.ModuleDict({"bert": deployed.bert(), "pooler": nn.ModuleDict()})
    wrapper.pooler["dense"] = nn.Linear(32, 32)
    adapted = by_peft(wrapper, tmp_path, target_modules=["dense"])
    for name, weight in adapted.named_parameters():
        weight.data = weight.data.bfloat16() if "lora" in name else weight.data
    adapted.save_pretrained(tmp_path)
    found = as_loaded(deployed.exported_bert(), tmp_path)
    np.testing.assert_allclose(found, from_torch(adapted.float().bert), atol=1e-4)


class Vision(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.classifier = nn.Conv2d(2, 4, 3), nn.Linear(4, 4)

    def forward(self, x):
        return self.classifier(self.conv(x).tanh().mean((2, 3)))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_kernels_and_replaced_modules_go_there_and_back(tmp_path):
    module, x = Vision(), normal(3, 2, 5, 5)
    torch.onnx.export(module, (torch.tensor(x),), tmp_path / "model.onnx", dynamo=False)
    settings = {"target_modules": ["conv"], "modules_to_save": ["classifier"]}
    expected = by_peft(copy.deepcopy(module), tmp_path / "theirs", **settings)(torch.tensor(x))
    expected = expected.detach().numpy()

    def loaded(name):
        recipe = LoRA(tmp_path / "model.onnx", adapter=tmp_path / name)
        return OnnxRegressor(recipe, max_iter=0).fit(x, expected)

    np.testing.assert_allclose((learner := loaded("theirs")).predict(x), expected, atol=1e-5)
    with pytest.warns(UserWarning, match=r"PEFT may not.*classifier\.weight"):
        learner.save_adapter(tmp_path / "ours")
    np.testing.assert_allclose(loaded("ours").predict(x), expected, atol=1e-5)
    theirs, ours = (
        safetensors.numpy.load_file(tmp_path / name / "adapter_model.safetensors")
        for name in ("theirs", "ours")
    )
    assert len(ours) == 2 and all(np.array_equal(ours[name], theirs[name]) for name in ours)


@pytest.mark.parametrize(
    "recipe",
    [
        lambda model, adapter: LoRA(model, adapter=adapter),
        lambda model, adapter: Head(LoRA(model, adapter=adapter), pooling="mean"),
        lambda model, adapter: LoRA(Head(model, pooling="mean"), adapter=str(adapter)),
    ],
)
def test_a_head_comes_back_with_its_adapter(classifier, recipe, tmp_path):
    learner, folder = classifier
    again = OnnxClassifier(recipe(deployed.optimized_bert(), folder), max_iter=0).fit(X, LABELS)
    np.testing.assert_allclose(again.predict_proba(X), learner.predict_proba(X), atol=1e-5)
    assert (again.predict(X) == learner.predict(X)).all()
    pickle.loads(pickle.dumps(again)).save_adapter(tmp_path)
    for file in ("adapter_config.json", "onnx_weights.safetensors"):
        assert (tmp_path / file).read_bytes() == (folder / file).read_bytes()


def test_peft_loads_an_adapter_that_has_a_head(classifier):
    learner, folder = classifier
    hidden = from_torch(peft.PeftModel.from_pretrained(deployed.bert(), folder))
    head = safetensors.numpy.load_file(folder / "onnx_weights.safetensors")
    logits = hidden[:6].mean(0) @ head["head.weight"] + head["head.bias"]
    expected = learner.predict_proba(X)[0]
    np.testing.assert_allclose(np.exp(logits) / np.exp(logits).sum(), expected, atol=1e-5)


@pytest.mark.parametrize(("pooling", "y"), [("first", LABELS), ("mean", np.char.upper(LABELS))])
def test_a_head_for_another_task_starts_anew_and_says_so(classifier, pooling, y):
    learner, folder = classifier
    recipe = Head(LoRA(deployed.exported_bert(), adapter=folder), pooling=pooling)
    with pytest.warns(UserWarning, match="head .* (pooling|labels)"):
        again = OnnxClassifier(recipe, **QUICK | {"learning_rate": 1e-9}).fit(X, y)
    for name, weight in learner.weights_.items():
        assert np.allclose(again.weights_[name], weight, atol=1e-6) != name.startswith("head.")


@pytest.mark.parametrize("quantize", [quantized.dynamic, quantized.nbits])
def test_an_adapter_goes_from_the_float_file_to_a_quantized_one_and_back(tmp_path, quantize):
    small, mask = quantize(deployed.exported_bert()), X["attention_mask"] > 0
    plain = from_torch(deployed.bert())
    expected = from_torch(by_peft(deployed.bert(), tmp_path / "theirs", lora_alpha=16))
    rounding = abs(run(small, X)["hidden"][mask] - plain).mean()
    error = abs(as_loaded(small, tmp_path / "theirs") - expected).mean()
    assert error < 2 * rounding < abs(expected - plain).mean()

    learner = OnnxRegressor(LoRA(small, adapter=tmp_path / "theirs"), max_iter=0)
    learner.fit(X, normal(12, 6, 32)).save_adapter(tmp_path / "ours")
    found = from_torch(peft.PeftModel.from_pretrained(deployed.bert(), tmp_path / "ours"))
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_builders_llama_exchanges_adapters_with_peft(tmp_path):
    targets = ["q_proj", "v_proj", "o_proj", "down_proj"]
    adapted = by_peft(deployed.llama(), tmp_path, target_modules=targets, task_type="CAUSAL_LM")
    recipe = LoRA(deployed.llama_by_genai("fp32"), adapter=tmp_path)
    learner = OnnxRegressor(recipe, output="logits", max_iter=0)
    y, mask = normal(12, 6, deployed.WORDS), TOKENS["attention_mask"] > 0
    found = learner.fit(TOKENS, y).predict(TOKENS)[mask]
    np.testing.assert_allclose(found, from_torch(adapted, TOKENS), atol=1e-4)

    learner.set_params(**QUICK).fit(TOKENS, y).save_adapter(tmp_path / "ours")
    adapted = peft.PeftModel.from_pretrained(deployed.llama(), tmp_path / "ours")
    trained = learner.predict(TOKENS)[mask]
    assert abs(trained - found).max() > 0.1
    np.testing.assert_allclose(trained, from_torch(adapted, TOKENS), atol=1e-4)


def test_targets_add_new_adapters_to_the_loaded_ones(tmp_path):
    expected = from_torch(by_peft(deployed.bert(), tmp_path))
    recipe = LoRA(deployed.exported_bert(), 5, targets=["query", "key"], adapter=tmp_path)
    learner = OnnxRegressor(recipe, **QUICK | {"learning_rate": 1e-9}).fit(X, normal(12, 6, 32))
    ranks = [len(w) for name, w in learner.weights_.items() if name.endswith("right")]
    assert sorted(ranks) == [2, 2, 2, 2, 5, 5]
    np.testing.assert_allclose(learner.predict(X)[X["attention_mask"] > 0], expected, atol=1e-4)


def test_a_model_without_modules_still_keeps_its_adapter(tmp_path):
    x, y = normal(12, 5), normal(12, 2)
    model = OnnxRegressor(**QUICK).fit(x, y).to_onnx()
    for tensor in model.graph.initializer:
        tensor.name = tensor.name.replace(".", "_")
    for node in model.graph.node:
        node.input[:] = [name.replace(".", "_") for name in node.input]
    learner = OnnxRegressor(LoRA(model, rank=2), **QUICK).fit(x, -y)
    with pytest.warns(UserWarning, match="does not tell the modules"):
        learner.save_adapter(tmp_path)
    again = OnnxRegressor(LoRA(model, adapter=tmp_path), max_iter=0).fit(x, y)
    np.testing.assert_allclose(again.predict(x), learner.predict(x), atol=1e-6)


def test_a_checkpoint_knows_an_adapter_by_its_contents(tmp_path):
    by_peft(deployed.bert(), folder := tmp_path / "adapter")
    recipe = LoRA(deployed.exported_bert(), adapter=folder)
    learner = OnnxRegressor(recipe, checkpoint=tmp_path / "run", **QUICK).fit(X, normal(12, 6, 32))
    recipe.adapter = str(folder.rename(tmp_path / "moved"))
    learner.fit(X, normal(12, 6, 32))
    by_peft(deployed.bert(), recipe.adapter, lora_alpha=4)
    with pytest.raises(CheckpointError, match="another run, which differs in model"):
        learner.fit(X, normal(12, 6, 32))


def other_bert(**changes):
    config = deployed.bert().config
    return type(deployed.bert())(type(config)(**config.to_dict() | changes))


MISFITS = {
    "wider": (lambda: other_bert(hidden_size=16), {}, "maps 16 features to 16, .* 32 to 32"),
    "deeper": (lambda: other_bert(num_hidden_layers=3), {}, r"no free layer .*layer\.2"),
    "shallower": (lambda: other_bert(num_hidden_layers=1), {}, r"layer\.1.*no weights"),
    "other": (deployed.llama, {"target_modules": ["q_proj"]}, "no free layer .*q_proj"),
    "dora": (deployed.bert, {"use_dora": True}, "use_dora=True"),
    "pissa": (deployed.bert, {"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
    "classifier": (
        lambda: nn.ModuleDict({"bert": deployed.bert(), "classifier": nn.Linear(32, 2)}),
        {"modules_to_save": ["classifier"]},
        "also replaces 'classifier",
    ),
}


@pytest.mark.filterwarnings("ignore:PiSSA")
@pytest.mark.parametrize(("module", "settings", "message"), MISFITS.values(), ids=MISFITS)
def test_an_adapter_that_does_not_fit_is_refused(tmp_path, module, settings, message):
    by_peft(module(), tmp_path, **settings)
    with pytest.raises(ValueError, match=message):
        as_loaded(deployed.exported_bert(), tmp_path)


def with_config(**changes):
    def change(folder):
        path = folder / "adapter_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | changes))

    return change


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda at: (at / "adapter_config.json").unlink(), "no adapter_config.json"),
        (lambda at: (at / "adapter_config.json").write_text("{"), "cannot load the adapter"),
        (lambda at: (at / "adapter_model.safetensors").write_text("{"), "cannot load the adapter"),
        (lambda at: (at / "adapter_model.safetensors").rename(at / "adapter_model.bin"), "safe_s"),
        (with_config(r=3), "rank 3, but its factors"),
        (with_config(peft_type="IA3"), "only LORA"),
        (with_config(of_tomorrow=True), "of_tomorrow=True"),
    ],
)
def test_a_damaged_folder_is_refused(classifier, tmp_path, damage, message):
    damage(folder := shutil.copytree(classifier[1], tmp_path / "adapter"))
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        as_loaded(deployed.exported_bert(), folder)


def test_saving_needs_adapters_and_safetensors(classifier, tmp_path, monkeypatch):
    with pytest.raises(ValueError, match="not from LoRA"):
        OnnxRegressor(**QUICK).fit(normal(4, 2), normal(4)).save_adapter(tmp_path / "a")
    monkeypatch.setitem(sys.modules, "safetensors.numpy", None)
    with pytest.raises(ImportError, match="pip install safetensors"):
        classifier[0].save_adapter(tmp_path / "a")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "quantize", [lambda model: model, quantized.nbits], ids=["float", "4 bits"]
)
def test_one_session_switches_between_two_adapters(tmp_path, quantize):
    model, learners, options = quantize(deployed.exported_bert()), [], []
    for rank, y in ((2, LABELS), (3, LABELS[::-1])):
        recipe = Head(LoRA(model, rank, targets=["query", "value"]), pooling="mean")
        learners.append(OnnxClassifier(recipe, **QUICK).fit(X, y))
        learners[-1].save_adapter(path := tmp_path / f"{rank}.onnx_adapter")
        (adapter := ort.LoraAdapter()).Load(str(path))
        options.append((ort.RunOptions(), adapter))
        options[-1][0].add_active_adapter(adapter)
    learners[0].export(tmp_path / "model.onnx", adapters="inputs")
    served = ort.InferenceSession(tmp_path / "model.onnx")
    assert abs(learners[0].predict_proba(X) - learners[1].predict_proba(X)).max() > 0.05
    for turn in (1, 0, 1):
        labels, found = served.run(["label", "probabilities"], X, options[turn][0])
        np.testing.assert_allclose(found, learners[turn].predict_proba(X), atol=1e-4)
        assert (labels == learners[turn].predict(X)).all()


@pytest.mark.parametrize(("targets", "y"), [("query", LABELS), (None, np.char.upper(LABELS))])
def test_a_session_refuses_an_adapter_with_other_targets_or_labels(
    classifier, tmp_path, targets, y
):
    """Some of the exported fit's own updates, or its labels, would stay in force."""
    recipe = Head(LoRA(deployed.exported_bert(), targets=targets), pooling="mean")
    OnnxClassifier(recipe, max_iter=0).fit(X, y).save_adapter(path := tmp_path / "a.onnx_adapter")
    (adapter := ort.LoraAdapter()).Load(str(path))
    (options := ort.RunOptions()).add_active_adapter(adapter)
    with pytest.raises(Exception, match="same_targets_and_labels"):
        session(classifier[0].to_onnx("inputs")).run(None, X, options)
