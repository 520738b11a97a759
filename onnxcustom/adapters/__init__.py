"""Low-rank adapters: where a model has room for one, and how it is trained and written out.

The adapter of a float matrix is only a note in the `Bundle`, since it can be merged. That of a
quantized matrix is a branch of float nodes in the bundle's own graph.
"""

from onnxcustom.adapters.adapter import Adapter, Matrix, attach
from onnxcustom.adapters.branches import scale_of
from onnxcustom.adapters.export import MODES, swappable, to_onnx
from onnxcustom.adapters.finding import attached, find_adapters
from onnxcustom.adapters.floats import with_adapters

__all__ = [
    "MODES",
    "Adapter",
    "Matrix",
    "attach",
    "attached",
    "find_adapters",
    "scale_of",
    "swappable",
    "to_onnx",
    "with_adapters",
]
