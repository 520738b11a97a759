"""Tiny models that score each frame: line readers, and a wav2vec2 with its vocabulary."""

import io
import json
import string
import warnings
from functools import cache

import numpy as np
import onnx
import torch

HEIGHT, LETTERS = 8, "abcd"
TOKENS = ["<pad>", "<s>", "</s>", "<unk>", "|", *string.ascii_uppercase, "'"]


class Reader(torch.nn.Module):
    """A CRNN, whose last layers are as its `ending` says."""

    def __init__(self, ending="softmax", width=6):
        super().__init__()
        torch.manual_seed(0)
        self.ending, self.eye = ending, torch.nn.Conv2d(3, 12, (HEIGHT, 3), (1, 2), (0, 1))
        self.memory, self.last = torch.nn.GRU(12, 12), torch.nn.Linear(12, width)

    def logits(self, x):
        """Frames first."""
        x = self.eye(x).tanh().squeeze(2).permute(2, 0, 1)
        return self.last(x + self.memory(x)[0])

    def forward(self, x):
        z = self.logits(x)
        if self.ending == "frames first":
            return z.log_softmax(2)
        if self.ending == "classes first":
            return z.permute(1, 2, 0)
        z = z.transpose(0, 1)
        return z.softmax(2) if self.ending == "softmax" else z.exp() / z.exp().sum(2, True)


@cache
def _exported(ending, width, pixels, rows):
    axes = ({} if rows else {0: "batch"}) | ({} if pixels else {3: "width"})
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            Reader(ending, width).eval(), torch.zeros(rows or 1, 3, HEIGHT, pixels or 16),
            file := io.BytesIO(), input_names=["x"], output_names=["y"], dynamic_axes={"x": axes},
            dynamo=False, do_constant_folding=False,
        )  # fmt: skip
    return file.getvalue()


def reader(ending="softmax", width=6, pixels=None, rows=None):
    return onnx.load_from_string(_exported(ending, width, pixels, rows))


def paddle():
    """One that names its characters as PaddleOCR's do."""
    (model := reader()).metadata_props.add(key="character", value="\n".join(LETTERS))
    return model


def lines(texts):
    """Draw each character as a block of its own."""
    gap = np.full((HEIGHT, 3, 3), 255, np.uint8)

    def glyph(character):
        column = np.random.default_rng(ord(character)).integers(0, 256, (HEIGHT, 1, 3), np.uint8)
        return column.repeat(4, 1)

    return [np.hstack([gap, *(x for c in text for x in (glyph(c), gap))]) for text in texts]


def save_wav2vec2(folder, has_mask=False):
    from support import sounds

    sounds.save_wav2vec2(folder, "Wav2Vec2ForCTC", has_mask)
    (folder / "vocab.json").write_text(json.dumps({x: i for i, x in enumerate(TOKENS)}))
    return folder


def save_example(folder):
    """Write what the manual's page reads."""
    import soundfile
    from PIL import Image

    from support import sounds

    onnx.save(paddle(), folder / "ch_PP-OCRv4_rec_infer.onnx")
    save_wav2vec2(folder / "wav2vec2")
    (folder / "lines").mkdir(), (folder / "clips").mkdir()
    for i, text in enumerate(texts := ["ab", "c d", "daß"]):
        Image.fromarray(lines(texts)[i]).save(folder / f"lines/{i}.png")
        soundfile.write(folder / f"clips/{i}.wav", sounds.tone(200 + 900 * i, 900), sounds.RATE)
        for kind in ("lines", "clips"):
            (folder / f"{kind}/{i}.txt").write_text(text, "utf-8")
