"""Recipes that give a model once the data is seen."""

from onnxcustom.models.head import Head
from onnxcustom.models.images import Images
from onnxcustom.models.lora import LoRA
from onnxcustom.models.mlp import MLP

__all__ = ["MLP", "Head", "Images", "LoRA"]
