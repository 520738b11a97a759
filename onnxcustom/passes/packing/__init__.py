"""No work on tokens that no result depends on, such as padding."""

from onnxcustom.passes.packing.rewrite import for_inference, for_training

__all__ = ["for_inference", "for_training"]
