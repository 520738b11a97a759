"""Small seeded PyTorch models, their inputs, and their exports with a dynamic batch axis."""

import io
import warnings
from functools import cache, partial

import numpy as np
import onnx
import torch
from torch import nn

from support import language, tabular, vision

# The shape of one row of each float input; "ids" and "mask" are integers.
IMAGE, ROW, TEXT = {"x": (3, 8, 8)}, {"x": (6,)}, {"ids": (7,)}
MASKED_TEXT = TEXT | {"mask": (7,)}
ZOO = {
    "mlp": (tabular.mlp, ROW),
    "rezero": (tabular.rezero, ROW),
    "experts": (tabular.Experts, ROW),
    "factorization_machine": (tabular.FactorizationMachine, TEXT),
    "two_towers": (tabular.TwoTowers, ROW | TEXT),
    "graph_network": (tabular.GraphNetwork, {"x": (4, 9)}),
    "lenet": (vision.lenet, IMAGE),
    "resnet": (vision.ResNet, IMAGE),
    "mobilenet": (vision.mobilenet, IMAGE),
    "densenet": (vision.DenseNet, IMAGE),
    "convnext": (vision.ConvNeXt, IMAGE),
    "unet": (vision.UNet, IMAGE),
    "super_resolution": (vision.super_resolution, IMAGE),
    "style_transfer": (vision.style_transfer, IMAGE),
    "spatial_transformer": (vision.SpatialTransformer, IMAGE),
    "video": (vision.video, {"x": (2, 4, 6, 6)}),
    "wavenet": (vision.WaveNet, {"x": (4, 9)}),
    "text_cnn": (language.TextCNN, TEXT),
    "bilstm": (partial(language.Recurrent, nn.LSTM, bidirectional=True), TEXT),
    "gru": (partial(language.Recurrent, nn.GRU, num_layers=2), TEXT),
    "mixer": (language.Mixer, {"x": (4, 9)}),
    "transformer": (language.Transformer, TEXT),
    "vit": (language.ViT, IMAGE),
    "bert": (language.Bert, MASKED_TEXT),
    "tied_gpt": (language.TiedGpt, TEXT),
    "llama": (partial(language.Llama, cached=False), MASKED_TEXT),
    "llama_cached": (partial(language.Llama, cached=True), MASKED_TEXT),
}
EXPORT_BATCH = 2


def module(name):
    """A new module in eval mode, always the same, with no parameter left at 0 or 1."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        made = ZOO[name][0]()
        for parameter in made.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
        for key, buffer in made.named_buffers():
            if "running" in key:
                buffer += 0.5 * torch.rand_like(buffer)
    return made.eval()


def inputs(name, batch, seed=0):
    """Arrays by input name, in the order of the module's arguments."""
    rng = np.random.default_rng(seed)

    def draw(key, shape):
        if key == "ids":
            return rng.integers(language.WORDS, size=(batch, *shape))
        if key == "mask":
            return (np.arange(*shape) < rng.integers(3, shape[0] + 1, (batch, 1))).astype(np.int64)
        return rng.standard_normal((batch, *shape), np.float32)

    return {key: draw(key, shape) for key, shape in ZOO[name][1].items()}


def to_onnx(made, feeds, dynamo, axes=("batch",), **options):
    """A module as one of PyTorch's two exporters writes it by default. Its output is "y"."""
    arguments = tuple(map(torch.from_numpy, feeds.values()))
    options |= {"input_names": list(feeds), "output_names": ["y"], "dynamo": dynamo}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if dynamo:
            shapes = [dict(enumerate(axes)) for _ in feeds]
            program = torch.onnx.export(
                made, arguments, dynamic_shapes=shapes, verbose=False, **options
            )
            return program.model_proto
        file, free = io.BytesIO(), {key: dict(enumerate(axes)) for key in feeds}
        torch.onnx.export(made, arguments, file, dynamic_axes=free | {"y": {0: "batch"}}, **options)
    return onnx.load_from_string(file.getvalue())


@cache
def _exported(name, dynamo):
    return to_onnx(module(name), inputs(name, EXPORT_BATCH), dynamo).SerializeToString()


def export(name, dynamo):
    """A copy of the export, which is made once."""
    return onnx.load_from_string(_exported(name, dynamo))
