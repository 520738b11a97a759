"""Chat templates that work as well-known ones do, and a bigram model on bytes to put them in."""

import json

import numpy as np
import onnx
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

SPECIAL = ["<s>", "</s>", "<|turn|>", "<|end|>", "<|call|>", "<|final|>", "<|aside|>"]
_CALLS = "{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
_TOOLS = "{% if tools %}<|turn|>tools\n{{ tools | tojson }}<|end|>{% endif %}"
_OPEN = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
_LAST_QUESTION = (
    "{% set last = namespace(i=0) %}{% for m in messages %}"
    "{% if m.role == 'user' %}{% set last.i = loop.index %}{% endif %}{% endfor %}"
)

TEMPLATES = {
    # Trims, tests for the key of the calls, and writes no text beside them.
    "llama": "{{ bos_token }}" + _TOOLS + "{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{% if 'tool_calls' in m %}" + _CALLS + "{% else %}{{ m.content | trim }}{% endif %}<|end|>"
    "{% endfor %}" + _OPEN,
    # Keeps reasoning only after the last question, and gives the last turn an empty one.
    "qwen": _LAST_QUESTION + _TOOLS + "{% for m in messages %}<|turn|>{{ m.role }}\n"
    "{% if m.role == 'assistant' and loop.index > last.i and (loop.last or m.reasoning_content) %}"
    "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content.split('</think>')[-1] }}" + _CALLS + "<|end|>\n{% endfor %}" + _OPEN
    + "{% if add_generation_prompt and enable_thinking is false %}"
    "<think>\n\n</think>\n\n{% endif %}",
    # Puts the system prompt into the first question, and calls the assistant "model".
    "gemma": "{{ bos_token }}{% for m in messages if m.role != 'system' %}"
    "<|turn|>{{ m.role | replace('assistant', 'model') }}\n"
    "{{ messages[0].content + '\\n\\n' if loop.first and messages[0].role == 'system' }}"
    "{{ m.content | trim }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>model\n{% endif %}",
    # Ends the whole conversation with a second end token.
    "phi": "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    + _OPEN + "{{ eos_token if not add_generation_prompt }}",
    # Has tools before the last question, and the system prompt only while that is unanswered.
    "mistral": _LAST_QUESTION + "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}"
    "{% if loop.index == last.i %}" + _TOOLS + "{% endif %}<|turn|>"
    "{{ messages[0].content + '\\n\\n' if loop.last and messages[0].role == 'system' }}"
    "{{ m.content }}<|aside|>{% elif m.role == 'tool' %}<|turn|>{{ m.content }}<|aside|>"
    "{% elif m.role == 'assistant' %} {{ m.content }}" + _CALLS + "</s>{% endif %}{% endfor %}",
    # Has channels, and closes earlier turns with a token that ends no text.
    "gpt-oss": _TOOLS + "{% for m in messages %}<|turn|>{{ m.role }}"
    "{% set is_new = loop.last and not add_generation_prompt %}"
    "{% if m.thinking and is_new %}<|aside|>{{ m.thinking }}<|end|><|turn|>assistant{% endif %}"
    "{% if m.tool_calls %}" + _CALLS + "<|call|>{% else %}<|final|>{{ m.content }}"
    "{{ '</s>' if is_new and m.role == 'assistant' else '<|end|>' }}{% endif %}{% endfor %}"
    "{{ '<|turn|>assistant' if add_generation_prompt }}",
    # Opens the reasoning in the prompt, and cuts it from every turn.
    "deepseek": "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}"
    "</s>{% endfor %}" + _OPEN + "{{ '<think>\\n' if add_generation_prompt }}",
}  # fmt: skip
ENDS = {"mistral": ["</s>"], "gpt-oss": ["</s>", "<|call|>"]}


def save_chat_model(folder, template, ends=("</s>", "<|end|>"), *, has_metaspace=False):
    """Write the folder, and return its tokenizer as transformers has it."""
    letters = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "▁", "\n"]
    bare = Tokenizer(models.BPE({letter: i for i, letter in enumerate(letters)}, []))
    bare.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bare.decoder = decoders.ByteLevel()
    if has_metaspace:  # a text's start, and a special token, then bear on the spaces
        bare.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        bare.decoder = decoders.Metaspace(prepend_scheme="first")
    bare.add_special_tokens([AddedToken(x, rstrip=has_metaspace, special=True) for x in SPECIAL])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bare, bos_token="<s>", eos_token="</s>", chat_template=template
    )
    tokenizer.save_pretrained(folder)
    stops = {"eos_token_id": [bare.token_to_id(end) for end in ends]}
    (folder / "generation_config.json").write_text(json.dumps(stops))
    size = bare.get_vocab_size()
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 21]> bigrams (int64[N,T] input_ids) => '
        f"(float[N,T,{size}] logits) {{ logits = Gather(table, input_ids) }}"
    )
    table = np.random.default_rng(0).normal(size=(size, size)).astype(np.float32)
    model.graph.initializer.append(onnx.numpy_helper.from_array(table, "table"))
    onnx.save(model, folder / "model.onnx")
    return tokenizer
