"""Tiny models of sound, and hums and whistles for them to tell apart."""

import io
import warnings
from functools import cache

import numpy as np
import soundfile
import torch
import transformers

RATE = 16000


def tone(pitch, count, rate=RATE, seed=0):
    noise = np.random.default_rng(seed).normal(0, 0.02, count)
    return (0.3 * np.sin(2 * np.pi * pitch * np.arange(count) / rate) + noise).astype(np.float32)


def clip(samples, rate=RATE):
    return {"array": samples, "sampling_rate": rate}


def save_clips(folder, count=12):
    """Write clips of unlike lengths, in a folder for each class. Return the paths and classes."""
    labels = [("hum", "whistle")[i % 2] for i in range(count)]
    paths = [folder / label / f"{i}.wav" for i, label in enumerate(labels)]
    for i, path in enumerate(paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, tone((200, 3000)[i % 2], 900 + 170 * (i // 2), seed=i), RATE, "FLOAT")
    return paths, labels


def wav2vec2(kind="Wav2Vec2ForSequenceClassification", has_mask=False):
    """Make one like wav2vec2-base, with a GroupNorm over time; or with a mask, like the large."""
    torch.manual_seed(0)
    config = transformers.Wav2Vec2Config(
        hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16,
        conv_dim=(8, 8), conv_kernel=(10, 8), conv_stride=(5, 4), num_conv_pos_embeddings=4,
        num_conv_pos_embedding_groups=2, classifier_proj_size=8, mask_time_prob=0.0,
        feat_extract_norm="layer" if has_mask else "group", do_stable_layer_norm=has_mask,
        initializer_range=0.2, attn_implementation="eager",
    )  # fmt: skip
    model = getattr(transformers, kind)(config).eval()
    convolution = model.base_model.encoder.pos_conv_embed.conv
    torch.nn.utils.parametrize.remove_parametrizations(convolution, "weight")  # as exports fold it
    return model


@cache
def _exported(kind, has_mask):
    inputs = {"input_values": torch.randn(2, 800)}
    inputs |= {"attention_mask": torch.ones(2, 800, dtype=torch.int64)} if has_mask else {}
    output = "last_hidden_state" if kind == "Wav2Vec2Model" else "logits"
    axes = {name: {0: "batch", 1: "samples"} for name in inputs}
    axes[output] = {0: "batch"} if output == "logits" else {0: "batch", 1: "frames"}

    class First(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = wav2vec2(kind, has_mask)

        def forward(self, *arguments):
            return self.model(*arguments)[0]

    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            First().eval(), tuple(inputs.values()), file := io.BytesIO(), input_names=list(inputs),
            output_names=[output], dynamic_axes=axes, dynamo=False, do_constant_folding=False,
        )  # fmt: skip
    return file.getvalue()


def save_wav2vec2(folder, kind="Wav2Vec2ForSequenceClassification", has_mask=False):
    wav2vec2(kind, has_mask).config.save_pretrained(folder)
    transformers.Wav2Vec2FeatureExtractor(return_attention_mask=has_mask).save_pretrained(folder)
    (folder / "model.onnx").write_bytes(_exported(kind, has_mask))
    return folder


def save_example(folder):
    """Write what the manual's page reads."""
    save_wav2vec2(folder / "wav2vec2-base", "Wav2Vec2Model")
    save_clips(folder / "clips", 4)
