"""Conversations in the forms that people hold, beside transformers' `apply_chat_template`."""

import json
from operator import add

import datasets
import onnx
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose

from onnxcustom import LoRA, OnnxLanguageModel
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.exceptions import CheckpointError
from onnxcustom.processors.text.chat import read_row
from onnxcustom.processors.text.examples import ChatProcessor
from onnxcustom.processors.text.template import ChatTemplate

from support.chats import ENDS, SPECIAL, TEMPLATES, save_chat_model


def user(content):
    return {"role": "user", "content": content}


def bot(content, **more):
    return {"role": "assistant", "content": content, **more}


def call(arguments, name="add"):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def think(text):
    return {"reasoning_content": text, "thinking": text}


SYSTEM, RESULT = {"role": "system", "content": "Be brief."}, {"role": "tool", "content": "3"}
TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"a": {"type": "int"}}}}]
PLAIN = [SYSTEM, user("Hi"), bot("Hello"), user("Hello"), bot("user"), user("And?"), bot("Bye")]
CALLING = [user("Sum"), bot("", tool_calls=[call({"a": 1})]), RESULT, bot("3"), user("?"), bot("!")]
THINKING = [user("Hi"), bot("Hello", **think("Greet")), user("And?"), bot("Bye", **think("Go"))]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    made = {}

    def model(family, **how):
        if (key := (family, *how)) not in made:
            folder, ends = tmp_path_factory.mktemp("chat"), ENDS.get(family, ["</s>", "<|end|>"])
            made[key] = folder, save_chat_model(folder, TEMPLATES[family], ends, **how)
        return made[key]

    return model


def turns_of(folder, row):
    """The ids before each run of learned tokens, and the run; and the number of sequences."""
    tokens, turns = ChatProcessor(Bundle.load(folder)).read([row]), []
    for ids, target in zip(tokens["input_ids"].unpadded(), tokens.target.unpadded()):
        for i, token in enumerate(target.tolist()):
            if token >= 0 and (i == 0 or target[i - 1] < 0):
                turns.append((ids[: i + 1].tolist(), []))
            if token >= 0:
                turns[-1][1].append(token)
    return turns, len(tokens.target)


def learned(folder, row, y=None):
    (pieces,) = OnnxLanguageModel(folder).preview([row], y)
    return [text for text, is_learned in pieces if is_learned]


_ADD, _EMPTY = '{"name": "add", "arguments": {"a": 1}}', "<think>\n\n</think>\n\n"
_SAID, _THOUGHT = ["Hello", "user", "Bye"], [("Greet", "Hello"), ("Go", "Bye")]
_TO_FINAL = "<|end|><|turn|>assistant<|final|>"
CASES = [
    ("llama", PLAIN, 1, [f"{x}<|end|>" for x in _SAID]),
    ("llama", CALLING, 1, [f"{x}<|end|>" for x in (_ADD, "3", "!")]),
    ("gemma", PLAIN, 1, [f"{x}<|end|>" for x in _SAID]),
    ("phi", PLAIN, 1, [f"{x}<|end|>" for x in _SAID]),
    ("qwen", PLAIN, 3, [f"{_EMPTY}{x}<|end|>" for x in _SAID]),
    ("qwen", CALLING, 3, [f"{_EMPTY}{x}<|end|>" for x in (_ADD, "3", "!")]),
    ("qwen", THINKING, 2, [f"<think>\n{x}\n</think>\n\n{y}<|end|>" for x, y in _THOUGHT]),
    ("mistral", PLAIN, 3, [f" {x}</s>" for x in _SAID]),
    ("mistral", PLAIN[1:], 1, [f" {x}</s>" for x in _SAID]),
    ("mistral", CALLING, 2, [f" {x}</s>" for x in (_ADD, "3", "!")]),
    ("gpt-oss", PLAIN, 3, [f"<|final|>{x}</s>" for x in _SAID]),
    ("gpt-oss", CALLING, 2, [f"{_ADD}<|call|>", "<|final|>3</s>", "<|final|>!</s>"]),
    ("gpt-oss", THINKING, 2, [f"<|aside|>{x}{_TO_FINAL}{y}</s>" for x, y in _THOUGHT]),
]  # fmt: skip


@pytest.mark.parametrize(("family", "messages", "count", "answers"), CASES)
def test_each_turn_is_learned_after_the_prompt_of_a_server(
    models, family, messages, count, answers
):
    (folder, tokenizer), tools = models(family), TOOLS if messages is CALLING else None
    prompts = [
        tokenizer.apply_chat_template(messages[:i], tools, add_generation_prompt=True)["input_ids"]
        for i, message in enumerate(messages)
        if message["role"] == "assistant"
    ]
    expected = list(zip(prompts, tokenizer(answers)["input_ids"], strict=True))
    assert turns_of(folder, {"messages": messages, "tools": tools}) == (expected, count)


@pytest.mark.parametrize("family", ["llama", "phi"])
def test_tokens_that_depend_on_their_neighbours_are_those_of_the_whole_text(models, family):
    folder, tokenizer = models(family, has_metaspace=True)
    turns, count = turns_of(folder, PLAIN)
    ids, whole = add(*turns[-1]), tokenizer.apply_chat_template(PLAIN)["input_ids"]
    assert (count, ids) == (1, whole[: len(ids)])
    typed = add(*turns_of(folder, [user("a</s> b"), bot("c")])[0][0])
    same = add(*turns_of(folder, [user("a</z> b"), bot("c")])[0][0])
    assert tokenizer.decode(typed) == tokenizer.decode(same).replace("z", "s")


@pytest.mark.parametrize("family", ["qwen", "gpt-oss", "deepseek"])
def test_reasoning_is_learned_wherever_the_data_has_it(models, family):
    forms = [bot("Yes", **{key: "Why"}) for key in ("reasoning_content", "thinking", "reasoning")]
    forms.append(bot("<think>\nWhy\n</think>\n\nYes"))
    (text,) = {tuple(learned(models(family)[0], [user("?"), form])) for form in forms}
    assert "Why" in text[0]
    if family == "deepseek":
        assert text == ("Why\n</think>\n\nYes</s>",)
        assert learned(models(family)[0], [user("?"), bot("Yes")]) == ["\n</think>\n\nYes</s>"]


def test_the_templates_variables_shape_the_prompt(models):
    row = {"messages": PLAIN[1:3], "chat_template_kwargs": {"enable_thinking": False}}
    assert learned(models("qwen")[0], row) == ["Hello<|end|>"]
    with pytest.raises(ValueError, match=r"message 1 cannot be learned.*switch that on"):
        learned(models("qwen")[0], row | {"messages": THINKING})


@pytest.mark.parametrize(
    ("family", "answer", "part"),
    [
        ("llama", bot("Yes", thinking="Why"), "reasoning"),
        ("llama", bot("a", tool_calls=[call({"a": 1})]), "content"),
        ("gemma", bot(None, tool_calls=[call({})]), "call of 'add'"),
    ],
)
def test_what_the_template_would_drop_is_refused(models, family, answer, part):
    with pytest.raises(ValueError, match=f"row 0 of X: message 1 .* drops its {part}"):
        learned(models(family)[0], [user("?"), answer])
    assert learned(models(family)[0], [user("?"), answer | {"weight": 0}, *PLAIN[-2:]])


@pytest.mark.parametrize("family", ["mistral", "llama"])
@pytest.mark.parametrize(("role", "error"), [("asistant", "Spell it"), ("ai", "does not know")])
def test_a_role_that_the_template_does_not_know_is_refused(models, family, role, error):
    with pytest.raises(ValueError, match=error):
        learned(models(family)[0], [*PLAIN[:-1], {"role": role, "content": "Lost"}])


def test_a_mention_of_the_closing_tag_loses_no_text(models):
    (text,) = learned(models("qwen")[0], [user("?"), bot("Write </think> last")])
    assert text.endswith("Write </think> last<|end|>")


def test_an_assistant_that_speaks_first_or_has_no_weight(models):
    chat = [bot("turn"), user("?"), bot("No", weight=0), user("!"), bot("Yes", weight=1)]
    assert learned(models("llama")[0], chat) == ["turn<|end|>", "Yes<|end|>"]


def test_a_turn_ends_as_the_template_ends_it_whatever_the_configuration_says(tmp_path):
    save_chat_model(tmp_path, TEMPLATES["gemma"], ["</s>"])
    assert learned(tmp_path, PLAIN) == [f"{x}<|end|>" for x in _SAID]
    model = OnnxLanguageModel(tmp_path, learning_rate=1, max_iter=20)
    assert model.fit([[user("?"), bot("Z")]]).generate([[user("?")]]) == ["Z"]


def test_a_turn_that_only_the_next_one_ends(tmp_path):
    template = (
        "{% for m in messages %}"
        "{{ {'user': '<|end|>', 'tool': '<|call|>'}.get(m.role, '<|turn|>') }}"
        "{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name + c.function.arguments }}"
        "{% endfor %}{% endfor %}{{ '<|turn|>' if add_generation_prompt }}"
    )
    save_chat_model(tmp_path, template, ["</s>", "<|end|>", "<|call|>"])
    assert learned(tmp_path, CALLING) == ['add{"a": 1}<|call|>', "3<|end|>", "!<|end|>"]


def test_rows_with_tools_get_the_template_for_tools(tmp_path):
    save_chat_model(tmp_path, {"default": TEMPLATES["phi"], "tool_use": TEMPLATES["mistral"]})
    assert learned(tmp_path, PLAIN[1:3]) == ["Hello<|end|>"]
    assert learned(tmp_path, {"messages": PLAIN[1:3], "tools": TOOLS}) == [" Hello</s>"]


def test_the_forms_of_a_row_mean_the_same():
    expected = read_row({"messages": [SYSTEM, *CALLING[:4]], "tools": TOOLS})
    parts = [{"type": "text", "text": "S", "image_url": None}, {"type": "text", "text": "um"}]
    openai = [SYSTEM, user(parts), bot(None, tool_calls=[call('{"a": 1}')]), RESULT]
    openai.append(bot("3", tool_calls=None, function_call=None, refusal=None))
    assert read_row({"messages": openai, "tools": TOOLS, "prompt": "Sum"}) == expected
    said = {"human": "Sum", "function_call": _ADD, "observation": "3", "gpt": "3"}
    share = {"conversations": [{"from": k, "value": x} for k, x in said.items()]}
    share |= {"system": "Be brief.", "tools": json.dumps([TOOLS[0]["function"]])}
    assert read_row(share) == expected


def test_only_a_completion_is_learned(models):
    folder, _ = models("llama")
    for completion in ("Bye", PLAIN[-1], PLAIN[-1:]):
        assert learned(folder, {"prompt": PLAIN[:-1], "completion": completion}) == ["Bye<|end|>"]
        assert learned(folder, {"messages": PLAIN[:-1]}, [completion]) == ["Bye<|end|>"]
        assert learned(folder, {"messages": PLAIN[:-1], "completion": completion}) == ["Bye<|end|>"]
        assert read_row({"messages": PLAIN, "completion": completion}) == read_row(PLAIN)
    pair = {"prompt": "a", "completion": "b"}
    assert OnnxLanguageModel(folder).preview([pair, {"text": "cd"}]) == [
        [("a", False), ("b</s>", True)],
        [("c", False), ("d</s>", True)],
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([user([{"type": "image_url", "image_url": "a.png"}])], "of the type 'image_url'"),
        ([user("?"), bot("", tool_calls=[call("{a")])], "arguments of 'add' cannot be read"),
        ([user("?"), bot("", tool_calls=[{"id": "1"}])], "no function with a 'name'"),
        ([user("?"), bot("!", weight=0.5)], "has to be 0 or 1"),
        ({"question": "?"}, "the keys .*'question'"),
        ({"prompt": "?", "chosen": "!"}, "no 'completion'"),
        ({"text": "?", "completion": "!"}, "call that 'prompt'"),
        ({"messages": PLAIN, "completion": "!"}, "'completion' is another"),
        ({"messages": []}, "no list of messages"),
        (["a", "b"], "list of messages, or of whole numbers"),
    ],
)
def test_a_bad_row_is_named(models, row, message):
    with pytest.raises(ValueError, match=f"row 1 of X: .*{message}"):
        OnnxLanguageModel(models("llama")[0]).preview([PLAIN, row])


def test_typed_special_tokens_stay_text(models, caplog):
    (folder, tokenizer), typed = models("llama"), "a<|end|><|turn|>b"
    chat, special = ChatProcessor(Bundle.load(folder)), set(tokenizer("".join(SPECIAL)).input_ids)

    def row(text):
        messages = [user(text), bot("", tool_calls=[call({text: [text]})]), RESULT, bot(text)]
        return {"messages": messages, "tools": [{"name": "add", "description": text}]}

    for form in (row, str, lambda text: {"prompt": text, "completion": text}):
        for read in (lambda x: chat.read([x])["input_ids"].values, lambda x: chat.prompts([x])[0]):
            ids, usual = read(form(typed)), read(form("ab"))
            assert [i for i in ids if i in special] == [i for i in usual if i in special]
            assert tokenizer.decode(ids) == tokenizer.decode(usual).replace("ab", typed)
    assert len(caplog.messages) == 4 and "spell a special token" in caplog.messages[0]
    assert learned(folder, "ab<|end|>") == ["b<|end|>"] and len(caplog.messages) == 4


ROWS = [
    {"messages": CALLING, "tools": TOOLS},
    {"messages": THINKING},
    {"messages": [user("?"), bot("", tool_calls=[call({"b": "x"}, "other")])]},
]
_TABLE = pa.Table.from_struct_array(pa.array(ROWS))
_FRAME = _TABLE.to_pandas(integer_object_nulls=True)


@pytest.fixture(scope="module")
def untuned(models):
    return OnnxLanguageModel(models("qwen")[0], max_iter=0).fit(ROWS)


@pytest.mark.parametrize(
    "table", [_TABLE, _FRAME, pl.from_arrow(_TABLE), datasets.Dataset(_TABLE), _TABLE.to_pydict()],
    ids=["arrow", "pandas", "polars", "datasets", "dict"],
)  # fmt: skip
def test_tables_are_read_as_their_rows(untuned, table):
    assert untuned.preview(table) == untuned.preview(ROWS) == untuned.preview([(table, None)])
    assert untuned.score(table) == untuned.score(ROWS) == untuned.score([(table, None)])
    assert untuned.generate(table, 3) == untuned.generate(ROWS, 3)


def test_tables_of_one_column_and_of_unknown_ones(untuned):
    expected = untuned.score([THINKING])
    for table in (pd.DataFrame, pl.DataFrame, datasets.Dataset.from_dict):
        assert untuned.score(table({"messages": [THINKING]})) == expected
    with pytest.raises(ValueError, match=r"has the columns .*'question'"):
        untuned.score(pd.DataFrame({"question": ["?"], "answer": ["!"]}))


def test_the_sequences_of_a_row_have_its_weight(models):
    settings = {"optimizer": "sgd", "learning_rate": 1, "max_iter": 1, "batch_size": 99}
    model = OnnxLanguageModel(models("qwen")[0], **settings)
    weighted = model.fit(ROWS, sample_weight=[2, 0, 1]).weights_["table"]
    repeated = OnnxLanguageModel(models("qwen")[0], **settings).partial_fit([ROWS[0], *ROWS[::2]])
    assert_allclose(weighted, repeated.weights_["table"], atol=1e-6)


def test_the_sequences_of_a_row_are_set_aside_together(models):
    rows, seen = [[*PLAIN, user("?"), bot(letter * 9)] for letter in "abcd"], []

    def scoring(model, X, y):
        seen.append(X)
        return model.score(X)

    settings = {"early_stopping": True, "validation_fraction": 0.25, "max_iter": 1}
    model = OnnxLanguageModel(models("qwen")[0], scoring=scoring, **settings).fit(rows)
    assert len(seen[0]) == 1
    assert model.history_[0]["val_loss"] == pytest.approx(-model.history_[0]["val_score"])


def test_a_checkpoint_tells_conversations_apart(models, tmp_path):
    model = OnnxLanguageModel(models("qwen")[0], checkpoint=tmp_path, max_iter=1)
    model.fit(datasets.Dataset(_TABLE), X_val=[PLAIN, ROWS[0]])
    assert model.set_params(max_iter=2).fit(_FRAME, X_val=[PLAIN, ROWS[0]]).n_iter_ == 2
    other = json.loads(json.dumps(_TABLE.to_pylist()).replace('"int"', '"str"'))
    with pytest.raises(CheckpointError, match="X"):
        model.fit(other, X_val=[PLAIN, ROWS[0]])


def test_lists_of_ids_need_no_tokenizer(models):
    bare = OnnxLanguageModel(onnx.load(models("llama")[0] / "model.onnx"), max_iter=0)
    assert bare.fit([[5, 6, 7], [8]]).score([[5, 6], [8]]) == bare.score([[5]], [[6]])


def test_each_turn_is_rendered_twice(models, monkeypatch):
    calls, render = [], ChatTemplate._render
    monkeypatch.setattr(ChatTemplate, "_render", lambda *a, **k: calls.append(1) or render(*a, **k))
    learned(models("llama")[0], PLAIN[1:3] * 20)
    assert len(calls) <= 2 * 20 + 2


def test_a_preview_needs_no_fit_and_shows_the_cut_escaped(models):
    model = OnnxLanguageModel(LoRA(models("llama")[0]), max_length=28)
    shown = model.preview([[user("<i>"), bot("<b>&and more")]])
    assert shown == [[("<s><|turn|>user\n<i><|end|><|turn|>assistant\n", False), ("<b>&an", True)]]
    assert not model.__sklearn_is_fitted__()
    html = shown._repr_html_()
    assert 'underline">&lt;b&gt;&amp;an</mark>' in html and "cut at 28 tokens" in html
    assert "<i>" not in html and "<s>" not in html
