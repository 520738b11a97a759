"""Ways round the kernels that WebGPU has, but gets wrong or fails in."""

from __future__ import annotations

from collections.abc import Iterable

from onnxcustom.graph import Value


def without_faulty_kernels(outputs: Iterable[Value]) -> list[Value]:
    return list(outputs)
