"""torchvision, which timm and transformers' image processors import."""

import importlib
import sys

import torch


def import_torchvision():
    """Import it even where its compiled operators, which no test uses, are for another PyTorch."""
    try:
        importlib.import_module("torchvision")
    except RuntimeError:
        for name in [name for name in sys.modules if name.startswith("torchvision")]:
            del sys.modules[name]
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
        importlib.import_module("torchvision")
