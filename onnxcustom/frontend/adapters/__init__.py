"""Low-rank adapters: where a model has room for one, and how it is trained and written out.

The adapter of a float matrix is only a note in the `Source`, since it can be merged. That of a
quantized matrix is a branch of float nodes in the source's own graph.
"""

from onnxcustom.frontend.adapters.adapter import Adapter, Matrix, attach
from onnxcustom.frontend.adapters.branches import scale_of
from onnxcustom.frontend.adapters.export import MODES, swappable, to_onnx
from onnxcustom.frontend.adapters.finding import attached, find_adapters
from onnxcustom.frontend.adapters.floats import with_adapters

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
