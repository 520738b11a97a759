"""Write a tiny Llama with onnxruntime-genai's builder, which needs the newer transformers."""

import runpy
import string
import sys

import torch
import transformers

torch.manual_seed(0)
(name,) = sys.argv[1:]
vocabulary = {token: i for i, token in enumerate(["<|endoftext|>", "Ġ", *string.ascii_lowercase])}
transformers.GPT2Tokenizer(vocabulary, merges=[]).save_pretrained(source := f"{name}.torch")
sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
sizes |= {"num_attention_heads": 2, "max_position_embeddings": 64, "initializer_range": 0.2}
config = transformers.LlamaConfig(
    vocab_size=len(vocabulary), bos_token_id=0, eos_token_id=0, **sizes
)
transformers.LlamaForCausalLM(config).save_pretrained(source)
sys.argv = ["", "-i", source, "-o", name, "-c", f"{name}.cache", "-p", "fp32", "-e", "cpu"]
runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
