"""`deployed.llama` as optimum exports a decoder, with a tokenizer and a chat template."""

import io
import json
import shutil
import warnings
from functools import cache

import onnx
import torch
import transformers
from onnx import TensorProto, helper

from support import untraced
from support.deployed import _save_tokenizer, llama, llama_by_genai

TEMPLATE = (
    "{{ bos_token }} {% for m in messages %}"
    "{{ {'system': 'w3', 'user': 'w4', 'assistant': 'w5'}[m.role] }} "
    "{% if m.role == 'assistant' %}{% generation %}{{ m.content }} {{ eos_token }}"
    "{% endgeneration %}{% else %}{{ m.content }} {{ eos_token }}{% endif %} w6 "
    "{% endfor %}{% if add_generation_prompt %}w5 {% endif %}"
)
_CACHES = [f"{layer}.{part}" for layer in range(2) for part in ("key", "value")]


class _Decoder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        whole = llama()
        whole.set_attn_implementation("eager")
        self.model, self.lm_head = whole.model, whole.lm_head
        self.eval()

    def forward(self, ids, mask, positions, *past):
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        total = mask.shape[1]
        is_seen = torch.arange(total) <= torch.arange(total - ids.shape[1], total)[:, None]
        bias = torch.where(is_seen & (mask[:, None, None] > 0), 0.0, torch.finfo().min)
        hidden = self.model(ids, bias, positions, cache, use_cache=True)[0]
        return self.lm_head(hidden), *(x for own in cache.layers for x in (own.keys, own.values))


@cache
def _exported(with_past):
    tokens = ["input_ids", "attention_mask", "position_ids"]
    pasts = [f"past_key_values.{name}" for name in _CACHES if with_past]
    presents = [f"present.{name}" for name in _CACHES]
    axes = {name: {0: "batch_size", 1: "sequence_length"} for name in (*tokens, "logits")}
    axes["attention_mask"] = {0: "batch_size", 1: "past_sequence_length + sequence_length"}
    axes |= {name: {0: "batch_size", 2: "past_sequence_length"} for name in pasts}
    axes |= {name: {0: "batch_size", 2: "total_length"} for name in presents}
    example = [torch.ones(2, n, dtype=torch.int64) for n in (3, 3 + 5 * with_past, 3)]
    file = io.BytesIO()
    with warnings.catch_warnings(), untraced():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            _Decoder(),
            (*example, *(torch.zeros(2, 2, 5, 16) for _ in pasts)),
            file,
            input_names=tokens + pasts,
            output_names=["logits", *presents],
            dynamic_axes=axes,
            opset_version=17,
            dynamo=False,
        )
    return file.getvalue()


def _merged(first, later):
    """Both graphs as the branches of an If, on weights that they share."""
    weights, branches = {}, {}
    for key, model in {"else_branch": first, "then_branch": later}.items():
        names = {
            w.name: weights.setdefault((*w.dims, w.raw_data), w).name
            for w in model.graph.initializer
        }
        for node in model.graph.node:
            node.input[:] = [names.get(name, name) for name in node.input]
        branches[key] = helper.make_graph(model.graph.node, key, [], model.graph.output)
    flag = helper.make_tensor_value_info("use_cache_branch", TensorProto.BOOL, [1])
    choice = helper.make_node("If", [flag.name], [x.name for x in later.graph.output], **branches)
    inputs = [*later.graph.input, flag]
    graph = helper.make_graph([choice], "merged", inputs, later.graph.output, weights.values())
    return helper.make_model(graph, opset_imports=later.opset_import, ir_version=later.ir_version)


def save_decoder(folder, kind):
    """A folder with a model that is "plain", "with past" or "merged"."""
    model = onnx.load_from_string(_exported(kind != "plain"))
    if kind == "merged":
        first = onnx.load_from_string(_exported(False))
        for name in [w.name for w in first.graph.initializer if w.name.startswith("onnx::")]:
            _rename(first.graph, name, f"{name}_first")
        model = _merged(first, model)
    _save_tokenizer(folder)
    (folder / "config.json").write_text(json.dumps(llama().config.to_dict()))
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    onnx.save(model, folder / "model.onnx")
    return folder


def save_built(folder, precision):
    """The folder that onnxruntime-genai's builder makes, with the template."""
    shutil.copytree(llama_by_genai(precision), folder, dirs_exist_ok=True)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return folder


def _rename(graph, old, new):
    next(w for w in graph.initializer if w.name == old).name = new
    for node in graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
