"""Tiny encoder-decoders with random weights, in the folders that their exporters write."""

import runpy
import string
import sys
import warnings
from pathlib import Path
from unittest.mock import patch

import soundfile
import tokenizers
import torch
import transformers

LETTERS = ["Ġ", *string.ascii_lowercase]
LANGUAGES = ["<|en|>", "<|fr|>", "<|de|>"]
WHISPER = ["<|endoftext|>", "<|startoftranscript|>", *LANGUAGES]
WHISPER += ["<|translate|>", "<|transcribe|>", "<|notimestamps|>"]
STACKS = {
    f"{side}_{k}": n
    for side in ("encoder", "decoder")
    for k, n in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 24))
}
STACKS |= {"d_model": 16, "init_std": 0.3, "dropout": 0}


def by_letter(specials, frame, **roles):
    """A tokenizer with a token for each letter, and then these."""
    vocabulary = {token: i for i, token in enumerate([*LETTERS, *specials])}
    made = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [], unk_token=roles.get("unk_token"))
    )
    made.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = tokenizers.decoders.ByteLevel()
    made.add_special_tokens(specials)
    known = [(token, vocabulary[token]) for token in specials if token in frame]
    made.post_processor = tokenizers.processors.TemplateProcessing(frame, special_tokens=known)
    names = ["input_ids", "attention_mask"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=made, model_input_names=names, **roles
    )


def _roberta():
    roles = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    tokenizer = by_letter(list(roles.values()), "<s> $A </s>", **roles)
    ids = {
        f"{role}_token_id": getattr(tokenizer, f"{role}_token_id") for role in ("bos", "pad", "eos")
    }
    return tokenizer, ids | {"decoder_start_token_id": ids["eos_token_id"]}


def t5():
    roles = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
    tokenizer = by_letter(list(roles.values()), "$A </s>", **roles)
    ids = {"pad_token_id": 27, "eos_token_id": 28, "decoder_start_token_id": 27, "dropout_rate": 0}
    config = transformers.T5Config(
        vocab_size=30, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2, **ids
    )
    return transformers.T5ForConditionalGeneration(config), [tokenizer], "text2text-generation"


def bart():
    tokenizer, ids = _roberta()
    config = transformers.BartConfig(
        31, 32, **STACKS | ids, forced_eos_token_id=ids["eos_token_id"]
    )
    model = transformers.BartForConditionalGeneration(config)
    model.generation_config.update(
        forced_bos_token_id=27, no_repeat_ngram_size=2, min_length=4, repetition_penalty=1.3
    )
    return model, [tokenizer], "text2text-generation"


def whisper():
    tokenizer = by_letter(WHISPER, "$A", eos_token=WHISPER[0], pad_token=WHISPER[0])
    ids = {f"{role}_token_id": 27 for role in ("bos", "pad", "eos")} | {
        "decoder_start_token_id": 28
    }
    sizes = {"max_target_positions": 32, "begin_suppress_tokens": None}
    model = transformers.WhisperForConditionalGeneration(
        transformers.WhisperConfig(vocab_size=35, **STACKS | ids | sizes)
    )
    settings = {"lang_to_id": {text: 29 + i for i, text in enumerate(LANGUAGES)}}
    settings |= {"task_to_id": {"translate": 32, "transcribe": 33}, "no_timestamps_token_id": 34}
    settings |= {"suppress_tokens": [2, 26, *range(28, 35)], "begin_suppress_tokens": [0, 27]}
    settings |= {"forced_decoder_ids": [[1, None], [2, 33]]}
    model.generation_config = transformers.GenerationConfig(is_multilingual=True, **ids | settings)
    features = transformers.WhisperFeatureExtractor()
    return model, [tokenizer, features], "automatic-speech-recognition"


def trocr():
    tokenizer, ids = _roberta()
    sizes = {"image_size": 16, "patch_size": 8, "qkv_bias": False, "initializer_range": 0.3}
    eyes = transformers.ViTConfig(24, 1, 2, 24, **sizes)
    own = {k: n for k, n in STACKS.items() if not k.startswith("encoder")}
    hand = transformers.TrOCRConfig(
        31, max_position_embeddings=32, cross_attention_hidden_size=24, **own | ids
    )
    config = transformers.VisionEncoderDecoderConfig.from_encoder_decoder_configs(eyes, hand, **ids)
    model = transformers.VisionEncoderDecoderModel(config)
    return model, [tokenizer, transformers.ViTImageProcessor(size=16)], "image-to-text"


def _saved(kind, folder, bias=0):
    """Write the PyTorch model beside `folder`. Its biases are noise of this size."""
    torch.manual_seed(0)
    model, parts, task = globals()[kind]()
    for name, weight in model.named_parameters():
        if bias and name.endswith(".bias"):
            torch.nn.init.normal_(weight, std=bias)
    model.generation_config.update(max_length=14, _from_model_config=False)
    for part in (model, *parts):
        part.save_pretrained(f"{folder}.torch")
    return model.eval(), parts, task


def by_optimum(kind, folder):
    from optimum.exporters.onnx import main_export

    model, parts, task = _saved(kind, folder)
    main_export(f"{folder}.torch", folder, f"{task}-with-past", do_validation=False)
    for part in parts:
        part.save_pretrained(folder)
    return model, parts


def by_genai(folder):
    """Whisper, whose encoder then gives the keys and values of the cross-attention."""
    model, parts, _ = _saved("whisper", folder, 0.1)  # the builder drops a bias of zeros
    arguments = ["-i", f"{folder}.torch", "-o", str(folder), "-c", f"{folder}.cache"]
    with patch.object(sys, "argv", ["", *arguments, "-p", "fp32", "-e", "cpu"]):
        runpy.run_module("onnxruntime_genai.models.builder", run_name="__main__")
    return model, parts


class _Half(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, mask, memory=None):
        if memory is None:
            return self.model.get_encoder()(ids, mask)[0]
        return self.model(None, mask, ids, encoder_outputs=(memory,), use_cache=False).logits


def by_torch(folder):
    """T5 with optimum's names but no cache, for where optimum cannot be installed."""
    model, parts, _ = _saved("t5", folder)
    for part in (model.config, model.generation_config, *parts):
        part.save_pretrained(folder)
    ids, mask = torch.ones(2, 3, dtype=int), torch.tensor([[1] * 5, [1] * 4 + [0]])
    memory = {"encoder_attention_mask": mask, "encoder_hidden_states": torch.ones(2, 5, 16)}
    halves = {
        "encoder": ({"input_ids": mask, "attention_mask": mask.clone()}, "last_hidden_state"),
        "decoder": ({"input_ids": ids, **memory}, "logits"),
    }
    for name, (inputs, output) in halves.items():
        axes = {k: {0: "batch", 1: f"length{x.shape[1]}"} for k, x in inputs.items()}
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(
                *(_Half(model).eval(), (*inputs.values(),), Path(folder, f"{name}_model.onnx")),
                **{"input_names": [*inputs], "output_names": [output], "dynamic_axes": axes},
                dynamo=False,
            )
    return model, parts


def save_example(folder):
    """Write what the manual's page reads."""
    by_genai(folder / "whisper-tiny")
    by_torch(folder / "t5-small")
    for name, pitch in (("1.wav", 0.1), ("2.wav", 0.4)):
        soundfile.write(folder / name, torch.sin(pitch * torch.arange(8000)).numpy(), 16000)
