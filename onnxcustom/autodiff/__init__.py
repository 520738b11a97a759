"""Reverse-mode differentiation, from ONNX to ONNX."""

from onnxcustom.autodiff import rules
from onnxcustom.autodiff.gradient import gradient
from onnxcustom.autodiff.registry import rule

__all__ = ["gradient", "rule", "rules"]
