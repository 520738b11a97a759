"""A tiny model of each family, in each form that a file may store it in."""

import io
import warnings
from functools import cache

import numpy as np
import onnx
import torch
import transformers
from onnxruntime.quantization import QuantType
from torch import nn

from onnxcustom import Head, LoRA, OnnxClassifier, OnnxRegressor

from support import decoders, deployed, normal, quantized, untraced, vision
from support.differential.comparison import BATCH, EXACT, FIXED_ROWS, ROUNDED, Tolerance

ROWS = 2 * BATCH + 2
"""Three steps, since one factor of an adapter has no gradient in the first. The last is short."""
WORDS = 30
"""Those that the rows use. The other rows of a table are idle."""


class _Logits(nn.Module):
    def __init__(self, kind, **settings):
        super().__init__()
        config = getattr(transformers, f"{kind}Config")(num_labels=3, **settings)
        self.model = transformers.AutoModelForImageClassification.from_config(config)

    def forward(self, x):
        return self.model(x).logits


class _Decoder(decoders._Decoder):
    def forward(self, ids, mask):
        return super().forward(ids, mask, torch.arange(ids.shape[1])[None])[0]


class _Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(deployed.WORDS, 16), nn.Linear(16, 16)
        self.lstm = nn.LSTM(16, 8, batch_first=True, bidirectional=True)
        self.gru = nn.GRU(16, 16, batch_first=True)

    def forward(self, ids):
        return self.head(self.gru(self.lstm(self.words(ids))[0])[0])


def _tokens(*names):
    rows = deployed.bert_inputs(ROWS, 7)
    rows["input_ids"] = np.minimum(rows["input_ids"], WORDS)
    return {name: rows[name] for name in names}


def _images(side):
    return {"x": normal(ROWS, 3, side, side)}


_VIT = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "image_size": 8}
_VIT |= {"num_attention_heads": 2, "patch_size": 4, "initializer_range": 0.2}
_RESNET = {"embedding_size": 40, "hidden_sizes": [40, 16], "depths": [1, 1], "layer_type": "basic"}
_EFFICIENTNET = {"width_coefficient": 0.1, "depth_coefficient": 0.25, "hidden_dim": 128}
_EFFICIENTNET |= {"in_channels": [32, 16], "out_channels": [16, 24], "kernel_sizes": [3, 5]}
_EFFICIENTNET |= {"strides": [1, 2], "num_block_repeats": [1, 1], "expand_ratios": [1, 6]}
# family: (its module, its rows, the settings of a Head, the targets of LoRA)
FAMILIES = {
    "encoder": (
        lambda: deployed._Encoder(deployed.bert()),
        _tokens("input_ids", "attention_mask", "token_type_ids"),
        {"pooling": "mean"},
        None,
    ),
    "decoder": (_Decoder, _tokens("input_ids", "attention_mask"), {"pooling": "mean"}, None),
    "vit": (lambda: _Logits("ViT", **_VIT), _images(8), {"replace": True}, None),
    "resnet": (lambda: _Logits("ResNet", **_RESNET), _images(24), {"replace": True}, "*"),
    "mobilenet": (vision.mobilenet, _images(10), {"replace": True}, "*"),
    "efficientnet": (
        lambda: _Logits("EfficientNet", **_EFFICIENTNET),
        _images(16),
        {"replace": True},
        "*",
    ),
    "unet": (vision.UNet, _images(8), {"pooling": "average"}, "*"),
    "recurrent": (_Recurrent, _tokens("input_ids"), {"pooling": "mean", "mask": False}, None),
}


def _module(family):
    """Weights are drawn so that no layer starts at 0 or 1, and no signal dies out."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        module = FAMILIES[family][0]().eval()
        for layer in module.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)
            if isinstance(layer, nn.BatchNorm2d):
                layer.weight.fill_(1)
                layer.running_var += torch.rand_like(layer.running_var)
                layer.running_mean += 0.1 * torch.randn_like(layer.running_mean)
        for weight in module.parameters():
            weight += 0.05 * torch.randn_like(weight)
    return module


@cache
def _exported(family, is_fixed, is_folded):
    rows = FAMILIES[family][1]
    free = {k: {0: "batch", 1: "length"} if x.ndim == 2 else {0: "batch"} for k, x in rows.items()}
    file = io.BytesIO()
    with warnings.catch_warnings(), untraced():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            _module(family),
            tuple(torch.from_numpy(x[:FIXED_ROWS]) for x in rows.values()),
            file,
            input_names=list(rows),
            output_names=["y"],
            dynamic_axes=None if is_fixed else free,
            do_constant_folding=is_folded,
            opset_version=17,
            dynamo=False,
        )
    return file.getvalue()


def _float16(model, rows):
    from onnxruntime.transformers.float16 import convert_float_to_float16

    return convert_float_to_float16(model, keep_io_types="x" not in rows)


def _fused(model, rows):
    if "attention_mask" not in rows:
        return quantized.optimized(model)
    from onnxruntime.transformers import optimizer

    kind, heads, width = ("bert", 2, 32) if "token_type_ids" in rows else ("gpt2", 4, 64)
    fused = optimizer.optimize_by_fusion(model, kind, num_heads=heads, hidden_size=width)
    fused.topological_sort()
    return fused.model


def _static(form, **options):
    def quantize(model, rows):
        # The runtime's tool would also quantize the mask, which then hides nothing.
        only = {"op_types_to_quantize": ["MatMul", "Gemm"]} if "attention_mask" in rows else {}
        # Its integer kernel is wrong for a window larger than the image, as EfficientNet's is.
        for node in (node for node in model.graph.node if node.op_type == "AveragePool"):
            node.op_type = "GlobalAveragePool"
            node.ClearField("attribute")
        return quantized.static(model, rows, form, **options | only)

    return quantize


# storage: (what makes it from a float model and rows, its tolerance)
STORAGES = {
    "float": (lambda model, rows: model, EXACT),
    "float16": (_float16, Tolerance(prediction=3e-3, optimized_export=False)),
    "dynamic": (lambda model, rows: quantized.dynamic(model), ROUNDED),
    "qdq": (_static("QDQ", activation_type=QuantType.QInt8), ROUNDED),
    "qoperator": (_static("QOperator"), ROUNDED),
    "4-bit": (lambda model, rows: quantized.nbits(model), EXACT),
    "fused": (_fused, EXACT),
}
RECIPES = ("whole", "head", "frozen", "lora")
"""Under "frozen", only a new head is trained."""


@cache
def _stored(family, storage, is_fixed):
    is_folded = (family, storage) != ("resnet", "float")  # one file keeps its normalisations
    model = onnx.load_from_string(_exported(family, is_fixed, is_folded))
    rows = {k: x[: FIXED_ROWS if is_fixed else ROWS] for k, x in FAMILIES[family][1].items()}
    with warnings.catch_warnings(), untraced():
        warnings.simplefilter("ignore")
        return STORAGES[storage][0](model, rows).SerializeToString()


def job(family, storage, recipe, is_fixed):
    """An estimator, and X and y for it."""
    model, (_, X, head, targets) = _stored(family, storage, is_fixed), FAMILIES[family]
    if recipe == "lora":
        model = LoRA(model, rank=2, targets=targets)
    if recipe in ("head", "frozen") or (family, recipe) == ("encoder", "lora"):
        trainable = {"frozen": "head.*"}.get(recipe)
        return OnnxClassifier(Head(model, **head), trainable=trainable), X, np.arange(ROWS) % 4
    if family == "decoder":
        following = np.where(X["attention_mask"], np.roll(X["input_ids"], -1, 1), -100)
        return OnnxClassifier(model), X, following
    shape = {"encoder": (7, 32), "recurrent": (7, 16), "unet": (3, 8, 8)}.get(family, (3,))
    return OnnxRegressor(model), X, normal(ROWS, *shape)
