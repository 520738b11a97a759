"""Low-rank adapters: where a model has room for one, and how it is trained and written out.

The adapter of a float matrix is only a note in the `Bundle`, since it can be merged. That of a
quantized matrix is a branch of float nodes in the bundle's own graph.
"""

from onnxcustom.adapters.export import to_onnx
from onnxcustom.adapters.floats import with_adapters

__all__ = ["to_onnx", "with_adapters"]
