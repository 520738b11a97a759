"""torchvision, which timm and transformers' image processors import."""

import importlib
import sys

import torch


def import_torchvision():
    """Import it even where its compiled operators are for another PyTorch."""
    try:
        importlib.import_module("torchvision")
    except RuntimeError:
        for name in [name for name in sys.modules if name.startswith("torchvision")]:
            del sys.modules[name]
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
        torch.library.impl("torchvision::nms", "CPU", _suppress)
        importlib.import_module("torchvision").ops.boxes._assert_has_ops = lambda: None


def _suppress(boxes, scores, threshold):
    from torchvision.ops import box_iou

    kept, left = [], scores.argsort(descending=True)
    while len(left):
        kept.append(left[0].item())
        left = left[1:][box_iou(boxes[left[:1]], boxes[left[1:]])[0] <= threshold]
    return torch.tensor(kept, dtype=torch.int64)
