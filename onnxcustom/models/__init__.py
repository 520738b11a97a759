"""Recipes that give a model once the data is seen."""

from onnxcustom.models.head import Head
from onnxcustom.models.lora import LoRA
from onnxcustom.models.mlp import MLP

__all__ = ["MLP", "Head", "LoRA"]
