"""OnnxLanguageModel beside transformers, PEFT and onnxruntime-genai, on a tiny Llama."""

import pickle
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import onnx
import onnxruntime_genai
import peft
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.model_selection import cross_val_score

from onnxcustom import Head, LoRA, OnnxLanguageModel
from onnxcustom.bundle import storage
from onnxcustom.estimators.prediction import Predictor
from onnxcustom.processors.text.examples import ChatProcessor
from onnxcustom.processors.text.tokenizer import Tokenizer
from onnxcustom.runtime import Session

from support.decoders import save_built, save_decoder
from support.deployed import llama

PROMPTS = ["w7 w8", "w9", "w10 w11 w12 w13", "w14 w15 w16"]
ANSWERS = ["w20 w21 w22", "w23 w24", "w25", ""]
END = 2


def turns(*contents):
    return [{"role": r, "content": text} for r, text in zip(["user", "assistant"] * 9, contents)]


CHATS = [turns("w7 w8", "w20", "w9", "w21 w22"), turns("w10", "w23 w24 w25")]


def ids(text):
    return [int(word[1:]) for word in text.split()]


def batch(rows):
    """What transformers takes, from rows of ids and of labels."""
    width = max(len(tokens) for tokens, _ in rows)
    return {
        "input_ids": torch.tensor([t + [0] * (width - len(t)) for t, _ in rows]),
        "attention_mask": torch.tensor([[1] * len(t) + [0] * (width - len(t)) for t, _ in rows]),
        "labels": torch.tensor([y + [-100] * (width - len(y)) for _, y in rows]),
    }


COMPLETED = batch(
    [
        ([*ids(p), *ids(a), END], [*[-100] * len(ids(p)), *ids(a), END])
        for p, a in zip(PROMPTS, ANSWERS)
    ]
)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    def folder(kind):
        save = save_built if kind in ("fp32", "fp16", "int4") else save_decoder
        return save(tmp_path_factory.mktemp("decoder"), kind)

    return folder


@pytest.fixture(scope="module")
def untuned(folders):
    return OnnxLanguageModel(folders("fp32"), max_iter=0).fit(PROMPTS)


def greedy(module, prompt, count):
    found = module.generate(torch.tensor([prompt]), max_new_tokens=count, do_sample=False)
    return " ".join(f"w{i}" for i in found[0, len(prompt) :].tolist() if i > END)


@pytest.mark.parametrize("kind", ["fp32", "with past", "merged"])
def test_lora_follows_peft_step_for_step_and_writes_as_it_does(folders, kind, tmp_path):
    settings = {"optimizer": "sgd", "learning_rate": 0.2, "max_iter": 0, "warm_start": True}
    ours = OnnxLanguageModel(LoRA(folders(kind), rank=2), random_state=0, **settings)
    ours.fit(PROMPTS, ANSWERS).save_adapter(tmp_path)
    theirs = peft.PeftModel.from_pretrained(llama(), tmp_path, is_trainable=True)
    adapted = [name for name, _ in theirs.named_parameters() if "lora_A" in name]
    assert len(adapted) == 14 and not any("lm_head" in name for name in adapted)
    optimizer, losses = torch.optim.SGD(theirs.parameters(), lr=0.2), []
    for _ in range(3):
        optimizer.zero_grad()
        (loss := theirs(**COMPLETED).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert_allclose(ours.set_params(max_iter=3).fit(PROMPTS, ANSWERS).loss_curve_, losses, 1e-4)
    assert -ours.score(PROMPTS, ANSWERS) == pytest.approx(theirs(**COMPLETED).loss.item(), 1e-3)
    assert ours.generate(PROMPTS, 6) == [greedy(theirs, ids(prompt), 6) for prompt in PROMPTS]


def test_texts_are_learned_whole_with_their_end(untuned):
    rows = [([*ids(text), END],) * 2 for text in PROMPTS]
    expected = -llama()(**batch(rows)).loss.item()
    for X in (PROMPTS, np.array(PROMPTS), [f"{t} </s>" for t in PROMPTS], [t for t, _ in rows]):
        assert untuned.score(X) == pytest.approx(expected, 1e-5)
    weighted = untuned.score(PROMPTS, sample_weight=[2, 0, 1, 0])
    assert weighted == pytest.approx(
        -llama()(**batch([rows[0], rows[0], rows[2]])).loss.item(), 1e-5
    )


def test_only_the_assistants_turns_are_learned(untuned):
    tokenizer = transformers.AutoTokenizer.from_pretrained(untuned.model)
    marked = tokenizer.apply_chat_template(CHATS, return_assistant_tokens_mask=True)
    rows = [
        (tokens, np.where(learned, tokens, -100).tolist())
        for tokens, learned in zip(marked["input_ids"], marked["assistant_masks"])
    ]
    assert [[y for y in labels if y > 0] for _, labels in rows] == [
        [20, 2, 21, 22, 2],
        [23, 24, 25, 2],
    ]
    expected = -llama()(**batch(rows)).loss.item()
    assert untuned.score(CHATS) == pytest.approx(expected, 1e-5)
    assert untuned.score([([chat], None) for chat in CHATS]) == pytest.approx(expected, 1e-5)

    last = (rows[0][0], [y if i > 9 else -100 for i, y in enumerate(rows[0][1])])
    expected = -llama()(**batch([last])).loss.item()
    for answer in (CHATS[0][-1]["content"], CHATS[0][-1:]):
        assert untuned.score([CHATS[0][:-1]], [answer]) == pytest.approx(expected, 1e-5)
    prompt = tokenizer.apply_chat_template(CHATS[0][:-1], add_generation_prompt=True)["input_ids"]
    assert untuned.generate([CHATS[0][:-1]], 5) == [greedy(llama(), prompt, 5)]


def test_a_tuned_4_bit_model_is_served_by_genai(folders, tmp_path):
    ours = OnnxLanguageModel(LoRA(folders("int4")), learning_rate=0.01, max_iter=40, random_state=0)
    assert ours.fit(PROMPTS, ANSWERS).generate(PROMPTS) == ANSWERS
    assert pickle.loads(pickle.dumps(ours)).generate(PROMPTS) == ANSWERS
    ours.export(tmp_path)
    served = onnxruntime_genai.Model(str(tmp_path))
    generator = onnxruntime_genai.Generator(served, onnxruntime_genai.GeneratorParams(served))
    generator.append_tokens(ids(PROMPTS[0]))
    while not generator.is_done():
        generator.generate_next_token()
    assert [i for i in generator.get_sequence(0) if i != END] == ids(f"{PROMPTS[0]} {ANSWERS[0]}")


@pytest.mark.parametrize(("kind", "lengths"), [("merged", [3, 1, 1]), ("plain", [3, 4, 5])])
def test_with_a_cache_each_step_reads_one_token(folders, kind, lengths, monkeypatch):
    ours, seen, run = OnnxLanguageModel(folders(kind), max_iter=0).fit(PROMPTS), [], Session.run

    def watched(session, feeds):
        seen.append(feeds["input_ids"].shape[1])
        return run(session, feeds)

    monkeypatch.setattr(Session, "run", watched)
    assert ours.generate([PROMPTS[3]], 3) == [greedy(llama(), ids(PROMPTS[3]), 3)]
    assert seen == lengths


@pytest.mark.parametrize("kind", ["merged", "int4"])
def test_large_weights_reach_the_generator_without_a_proto(folders, kind, monkeypatch):
    ours = OnnxLanguageModel(LoRA(folders(kind)), max_iter=2, learning_rate=0.03).fit(PROMPTS)
    expected = pickle.loads(pickle.dumps(ours)).generate(PROMPTS, 4)
    monkeypatch.setattr(storage, "_WORTH_LENDING", 64)
    monkeypatch.delattr(storage, "read")
    assert ours.generate(PROMPTS, 4) == expected


def test_a_long_conversation_is_tokenized_a_few_times_and_only_up_to_the_limit(
    untuned, monkeypatch
):
    lengths, split = [], Tokenizer.ids
    monkeypatch.setattr(
        Tokenizer, "ids", lambda *a, **k: lengths.append(len(a[1])) or split(*a, **k)
    )
    examples, chat = Predictor(untuned).reader.get(ChatProcessor), turns("w7 w8", "w20 w21") * 60
    examples.read([chat], None)
    assert len(lengths) < 60
    lengths.clear()
    monkeypatch.setattr(examples.reader, "limit", None)
    targets = examples.read([chat], None).target.values
    assert targets[targets >= 0].tolist() == [20, 21, END] * 60
    assert max(lengths) < 200


def test_sampling_is_seeded_and_follows_the_softmax(untuned):
    ours = pickle.loads(pickle.dumps(untuned)).set_params(random_state=0)
    drawn = ours.generate(["w9"] * 600, 1, temperature=0.4)
    assert drawn[:9] == ours.generate(["w9"] * 9, 1, temperature=0.4)
    shares = (llama()(torch.tensor([[9]])).logits[0, -1] / 0.4).softmax(-1).detach()
    found = [drawn.count(text) / 600 for text in ["", *(f"w{i}" for i in range(3, len(shares)))]]
    assert_allclose(found, [shares[:3].sum(), *shares[3:]], atol=0.06)


@pytest.mark.parametrize("kind", ["with past", "merged"])
def test_a_batch_of_prompts_is_answered_as_each_is_alone(folders, kind, monkeypatch):
    ours = OnnxLanguageModel(folders(kind), max_iter=0).fit(["w7 w8"])
    prompts = [" ".join(f"w{7 + (3 * i + j) % 20}" for j in range(1 + i % 5)) for i in range(20)]
    alone, runs, run = [ours.generate([x], 9)[0] for x in prompts], [], Session.run
    monkeypatch.setattr(Session, "run", lambda *x: runs.append(1) or run(*x))
    assert ours.generate(prompts, 9) == alone and len({*alone}) > 10
    assert len(runs) < 30


def test_limits_of_length(untuned, caplog):
    assert len(untuned.generate(["w7 " * 30])[0].split()) <= 2
    with pytest.raises(ValueError, match="prompt 1 has 32 tokens"):
        untuned.generate(["w7", "w7 " * 32])
    short = pickle.loads(pickle.dumps(untuned)).set_params(max_length=4)
    cut = {name: x[:, :4] for name, x in COMPLETED.items()}
    assert -short.score(PROMPTS, ANSWERS) == pytest.approx(llama()(**cut).loss.item(), 1e-5)
    assert caplog.messages == ["2 of 4 rows were cut to 4 tokens"]
    with pytest.raises(ValueError, match="no token is left"):
        short.score(PROMPTS[2:3], ANSWERS[2:3])


def test_it_is_searched_checkpointed_and_validated_as_the_others_are(untuned, tmp_path):
    ours = clone(untuned).set_params(max_iter=2, batch_size=1, accumulate=2, random_state=0)
    straight = clone(ours).fit(CHATS, X_val=PROMPTS, y_val=ANSWERS)
    assert straight.history_[-1]["val_loss"] == pytest.approx(-straight.score(PROMPTS, ANSWERS))
    ours.set_params(checkpoint=tmp_path, max_iter=1).fit(CHATS)
    assert ours.set_params(max_iter=2).fit(CHATS).loss_curve_ == straight.loss_curve_
    assert OnnxLanguageModel().load_checkpoint(tmp_path).generate(PROMPTS) == ours.generate(PROMPTS)
    scores = cross_val_score(untuned, PROMPTS, ANSWERS, cv=2)
    assert scores[0] == pytest.approx(untuned.score(PROMPTS[:2], ANSWERS[:2]))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((PROMPTS, ANSWERS[:2]), "X has 4 rows, but y has 2"),
        ((PROMPTS[:2], ["w7", None]), "row 1 of y: the text is missing"),
        (("w7",), "Put a single one in a list"),
        ((CHATS[0],), "Put a single one in a list"),
        (([CHATS[0], turns("w7")],), "row 1 of X: it has no message with the role 'assistant'"),
        (([[{"speaker": "human", "says": "w7"}]],), "a dict with 'role' and 'content'"),
        (([turns("w7", None)],), "row 0 of X: the text of the message .* is missing"),
    ],
)
def test_bad_rows_are_named(untuned, arguments, message):
    with pytest.raises(ValueError, match=message):
        untuned.score(*arguments)


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ messages.__class__.__mro__ }}", "row 0 of X: the chat template fails.*unsafe"),
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% for %}", "cannot be read"),
        ("{% for m in messages | reverse %}{{ m.content }} </s> {% endfor %}", "drops its content"),
    ],
)
def test_bad_templates_are_named(folders, template, message):
    (file := (folder := folders("fp32")) / "chat_template.jinja").unlink()
    if template is not None:
        file.write_text(template)
    with pytest.raises(ValueError, match=message):
        OnnxLanguageModel(folder).fit(CHATS)


def test_models_that_are_no_decoders_are_refused(folders):
    with pytest.raises(ValueError, match="without Head"):
        OnnxLanguageModel(Head(folder := folders("plain"), output="logits")).fit(PROMPTS)
    with pytest.raises(ValueError, match=r"no tokenizer\.json"):
        OnnxLanguageModel(onnx.load(folder / "model.onnx")).fit(PROMPTS)
    (folder / "config.json").write_text('{"architectures": ["BertForMaskedLM"]}')
    with pytest.raises(ValueError, match="sees the next one"):
        OnnxLanguageModel(folder).fit(PROMPTS)


def test_the_example_trains_as_its_peer_does(folders, tmp_path, monkeypatch, capsys):
    llama().save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(folder := folders("fp32")).save_pretrained(tmp_path)
    script = Path(__file__).parents[2] / "_doc/examples/smollm2_instructions.py"
    monkeypatch.setattr(sys, "argv", ["example", str(folder), "--rows=8", f"--peer={tmp_path}"])
    runpy.run_path(str(script), run_name="__main__")
    ours, theirs = np.reshape(re.findall(r": (\d\.\d{3})", capsys.readouterr().out), (2, 2))
    assert float(ours[1]) < float(ours[0])
    assert_allclose(ours.astype(float), theirs.astype(float), atol=0.005)


def test_a_cache_that_does_not_state_the_size_of_a_head(folders):
    """As the builder writes it in float16."""
    learner = OnnxLanguageModel(LoRA(folders("fp16")), max_iter=1).fit(PROMPTS, ANSWERS)
    assert learner.loss_curve_[0] == pytest.approx(llama()(**COMPLETED).loss.item(), abs=0.01)
