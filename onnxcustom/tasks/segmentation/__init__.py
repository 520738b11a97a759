"""Semantic segmentation: a class for each pixel."""

from onnxcustom.tasks.segmentation.task import MASK, Segmentation

__all__ = ["MASK", "Segmentation"]
