"""Which opsets the installed runtime loads. It does not say, so it is tried."""

from __future__ import annotations

from functools import cache

import onnx

from onnxcustom.bundle.validation import opset_of
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.graph import placeholder
from onnxcustom.graph.export import to_model
from onnxcustom.graph.schemas import OPSET
from onnxcustom.runtime import Device, Session


def check_opset(model: onnx.ModelProto) -> None:
    """Refuse a model that the runtime could not load once it is trained."""
    if not _loads(opset := opset_of(model)):
        newest = next(filter(_loads, range(opset, 0, -1)))
        raise UnsupportedModelError(
            f"the model is in opset {opset}, and the installed onnxruntime loads opsets up to "
            f"{newest}. Convert it with "
            f"onnx.version_converter.convert_version(model, {newest}), or upgrade onnxruntime."
        )


@cache
def _loads(opset: int) -> bool:
    if opset <= OPSET:
        return True
    x = placeholder("float32")
    model = to_model({"x": x}, {"y": -x})
    model.opset_import[0].version = opset
    try:
        Session(model.SerializeToString(), Device())
    except UnsupportedModelError:
        return False
    return True
