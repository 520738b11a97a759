"""The types that the runtime gives to a model's outputs. It knows operators that ``onnx`` lacks."""

from __future__ import annotations

from functools import lru_cache

import onnx
from onnx import helper

from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.runtime.providers import Device
from onnxcustom.runtime.sessions import Session


@lru_cache(maxsize=256)
def output_types(model: bytes) -> tuple[onnx.TypeProto, ...] | None:
    """The type of each output, or None if the runtime cannot load the model.

    What is no tensor gets an empty type. A scalar gets no shape, since the runtime reports it
    just as it does a tensor of unknown rank.
    """
    try:
        outputs = Session(model, Device(), optimize=False).native.get_outputs()
    except UnsupportedModelError:
        return None
    codes = {f"tensor({name.lower()})": code for name, code in onnx.TensorProto.DataType.items()}
    return tuple(
        helper.make_tensor_type_proto(codes[output.type], output.shape or None)
        if output.type in codes
        else onnx.TypeProto()
        for output in outputs
    )
