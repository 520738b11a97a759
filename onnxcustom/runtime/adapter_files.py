"""The runtime's own file of values for a model's optional inputs, which it calls a LoRA adapter."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnxruntime as ort

SUFFIX = ".onnx_adapter"


def write_adapter(arrays: Mapping[str, np.ndarray], path: Path) -> None:
    if not hasattr(ort, "AdapterFormat"):
        raise ImportError(f"{SUFFIX} files need onnxruntime 1.20 or later, not {ort.__version__}.")
    plain = {name: np.array(array, order="C") for name, array in arrays.items()}  # and kept alive
    adapter = ort.AdapterFormat()
    adapter.set_parameters({k: ort.OrtValue.ortvalue_from_numpy(x) for k, x in plain.items()})
    adapter.export_adapter(str(path))
