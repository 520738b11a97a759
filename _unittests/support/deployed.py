"""Tiny BERTs and Llamas from transformers, turned into files by the tools that users run."""

import io
import runpy
import sys
import tempfile
import warnings
from functools import cache, partial
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from support import untraced

WORDS = 48
_SCRATCH = tempfile.TemporaryDirectory()


def _save_tokenizer(folder):
    """Its words are "w3" to "w47", each with that number."""
    vocabulary = ["<pad>", "<s>", "</s>", *(f"w{i}" for i in range(3, WORDS))]
    tokenizer = Tokenizer(models.WordLevel({w: i for i, w in enumerate(vocabulary)}, "<pad>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    wrapped = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special)
    wrapped.save_pretrained(folder)


def llama():
    """The same PyTorch model each time."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=WORDS,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=32,
        initializer_range=0.1,
        pad_token_id=0,
    )
    return transformers.LlamaForCausalLM(config).eval()


@cache
def llama_by_genai(precision):
    """The folder that onnxruntime-genai's builder makes of `llama`, for "fp32" or "int4"."""
    return by_genai(llama(), precision)


def by_genai(module, precision, provider="cpu"):
    """A new folder that onnxruntime-genai's builder makes of a decoder."""
    original, built = (Path(tempfile.mkdtemp(dir=_SCRATCH.name)) for _ in range(2))
    module.save_pretrained(original)
    _save_tokenizer(original)
    arguments = ["-i", original, "-o", built, "-p", precision, "-e", provider, "-c", original / "c"]
    with mock.patch.object(sys, "argv", ["builder", *map(str, arguments)]), untraced():
        runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
    return built


def generated(model, prompt, length, adapter=None):
    """The tokens that onnxruntime-genai gives."""
    import onnxruntime_genai as genai

    settings = genai.GeneratorParams(model)
    settings.set_search_options(max_length=length, do_sample=False)
    generator = genai.Generator(model, settings)
    if adapter is not None:
        generator.set_active_adapter(*adapter)
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    return generator.get_sequence(0).tolist()


def bert():
    """The same PyTorch model each time."""
    torch.manual_seed(0)
    config = transformers.BertConfig(
        vocab_size=WORDS,
        hidden_size=32,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=16,
        initializer_range=0.2,
        attn_implementation="eager",
    )
    module = transformers.BertModel(config, add_pooling_layer=False).eval()
    for weight in module.parameters():  # the exporter would store all the zero biases as one
        weight.data += 0.05 * torch.randn_like(weight)
    return module


@cache
def exported_bert():
    example = {name: torch.tensor(x) for name, x in bert_inputs(2, 5).items()}
    names, file = list(example), io.BytesIO()
    with warnings.catch_warnings(), untraced():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            _Encoder(bert()),
            tuple(example.values()),
            file,
            input_names=names,
            output_names=["hidden"],
            dynamic_axes={name: {0: "batch", 1: "length"} for name in (*names, "hidden")},
            opset_version=17,
            dynamo=False,
        )
    return onnx.load_from_string(file.getvalue())


class _Encoder(torch.nn.Module):
    """BERT's modules, computing as they did when its published files were exported.

    The optimizer does not know the graph that today's transformers gives.
    """

    def __init__(self, bert):
        super().__init__()
        self.embeddings, self.encoder = bert.embeddings, bert.encoder
        self.embeddings.forward = partial(_embed, self.embeddings)
        for layer in self.encoder.layer:
            layer.attention.self.forward = partial(_attend, layer.attention.self)
        self.eval()

    def forward(self, input_ids, attention_mask, token_type_ids):
        bias = (1.0 - attention_mask[:, None, None].float()) * -10000.0
        return self.encoder(self.embeddings(input_ids, token_type_ids), bias)[0]


def _embed(module, ids, kinds):
    x = module.word_embeddings(ids) + module.token_type_embeddings(kinds)
    return module.LayerNorm(x + module.position_embeddings(module.position_ids[:, : ids.size(1)]))


def _attend(module, x, attention_mask, **unused):
    q, k, v = (
        project(x).view(x.size(0), x.size(1), 2, 16).permute(0, 2, 1, 3)
        for project in (module.query, module.key, module.value)
    )
    y = ((q @ k.transpose(-1, -2) / 4 + attention_mask).softmax(-1) @ v).permute(0, 2, 1, 3)
    return y.reshape(y.size(0), y.size(1), 32), None


@cache
def optimized_bert():
    """What ``onnxruntime.transformers.optimizer`` makes of `exported_bert`."""
    from onnxruntime.transformers import optimizer

    copy = onnx.load_from_string(exported_bert().SerializeToString())
    with untraced():
        optimized = optimizer.optimize_by_fusion(copy, "bert", num_heads=2, hidden_size=32)
        optimized.topological_sort()
    return optimized.model


def padded_tokens(rows, length, seed=0):
    """Random words, padded on the right."""
    rng = np.random.default_rng(seed)
    mask = (np.arange(length) < rng.integers(2, length + 1, (rows, 1))).astype(np.int64)
    mask[0] = 1
    return {"input_ids": rng.integers(3, WORDS, (rows, length)) * mask, "attention_mask": mask}


def bert_inputs(rows, length, seed=0):
    tokens = padded_tokens(rows, length, seed)
    return tokens | {"token_type_ids": tokens["input_ids"] % 2}
