"""Putting a fitted estimator into the graph that skl2onnx makes of a pipeline."""

from onnxcustom.estimators.conversion.mixin import ConvertibleMixin

__all__ = ["ConvertibleMixin"]
