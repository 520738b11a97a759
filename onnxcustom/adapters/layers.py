"""One class for each way in which a layer stores and applies its matrix.

Each says where the layer's real input and output are, so that a branch can run between them.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from onnx import helper

from onnxcustom.adapters.conversions import find_origin, find_scaling, find_view, is_scaled
from onnxcustom.adapters.editing import Editor, Place
from onnxcustom.bundle.validation import opset_of
from onnxcustom.frontend.lowerings.packed import MATRICES
from onnxcustom.frontend.lowerings.quantized import MICROSOFT
from onnxcustom.frontend.modules import PROJECTION
from onnxcustom.graph.traits import QUANTIZERS
from onnxcustom.graph.types import Type

Update = Callable[[str], str]
"""Writes the nodes of a branch that reads this tensor, and gives the name of their result."""
_HAS_AXIS = 13  # the opset from which DequantizeLinear takes a scale for each channel
_FLOAT = np.dtype(np.float32)


@dataclass(frozen=True)
class MatrixUse:
    """One use of a stored matrix."""

    place: Place
    matrix: str
    shape: tuple[int, ...]
    """Of the matrix or the kernel, unpacked."""
    kind: str = "dense"
    """One of "dense", "embedding" and "convolution"."""
    output_axis: int = 1
    dtype: np.dtype[Any] = _FLOAT
    """That of the layer's real input and output."""

    @classmethod
    def at(cls, place: Place, editor: Editor) -> Self | None:
        """Recognise a node as a layer of this class, or return None."""
        raise NotImplementedError

    @property
    def last(self) -> Place:
        """The node that gives the layer's result."""
        return self.place

    def real_input(self, editor: Editor) -> str:
        return self.place.input(1 if self.kind == "embedding" else 0)

    def add(self, update: Update, editor: Editor) -> None:
        """Add a branch to the result, which keeps its name."""
        name, base = editor.take_output(self.last)
        editor.add("Add", base, update(self.real_input(editor)), output=name)
        editor.put_after(self.last)

    @classmethod
    def _of(cls, place: Place, name: str, editor: Editor, dtype: Any = _FLOAT) -> Self | None:
        """Describe a product or a convolution with the array of this name, as it is stored."""
        array, settings = editor.stored(name), place.attributes
        if array is None or settings.get("transA") or settings.get("channels_last"):
            return None
        if "Conv" in place.op_type:
            is_plain = settings.get("group", 1) == 1
            return cls(place, name, array.shape, "convolution", 0, dtype) if is_plain else None
        axis = 0 if settings.get("transB") else 1
        return cls(place, name, array.shape, "dense", axis, dtype) if array.ndim == 2 else None


class PlainLayer(MatrixUse):
    """MatMul, Gemm or Conv, on floats or on what DequantizeLinear makes of codes."""

    @classmethod
    def at(cls, place: Place, editor: Editor) -> Self | None:
        if place.op_type not in ("MatMul", "Gemm", "Conv") or place.node.domain == MICROSOFT:
            return None
        name, flips, floats = place.input(1), 0, None
        while (maker := place.makers.get(name)) is not None and maker.op_type != "Constant":
            if maker.op_type == "Transpose" and place.op_type != "Conv":
                flips ^= maker.attributes.get("perm") != (0, 1)
            elif maker.op_type == "DequantizeLinear":
                floats = maker.input(1)
            else:
                return None
            name = maker.input(0)
        typed = editor.stored(floats or name)
        layer = None if typed is None else cls._of(place, name, editor, typed.dtype)
        return layer and replace(layer, output_axis=layer.output_axis ^ flips)


@dataclass(frozen=True)
class CastIntegers(MatrixUse):
    """A plain layer or a lookup, on integers that Cast and arithmetic make real.

    The scale may come after the layer, and the branch then joins behind it.
    """

    end: Place | None = None

    @classmethod
    def at(cls, place: Place, editor: Editor) -> Self | None:
        is_lookup, settings = place.op_type == "Gather", place.attributes
        if place.op_type not in ("MatMul", "Gemm", "Conv", "Gather") or settings.get("axis"):
            return None
        if (found := find_origin(place, 0 if is_lookup else 1, editor)) is None:
            return None
        codes, steps = editor.bundle.arrays[name := found[0]], [step for step, _ in found[1]]
        if codes.itemsize > 2 or "int" not in codes.dtype.name:
            return None
        after = [] if is_scaled(steps) else find_scaling(place, editor)
        casts = [step for step in steps + after if step.op_type == "Cast"]
        view = find_view(codes.shape, steps, editor)
        if not (casts and view and is_scaled(steps + after)):
            return None
        (shape, flips), end = view, after[-1] if after else place
        dtype = helper.tensor_dtype_to_np_dtype(casts[-1].attributes["to"])
        if settings.get("transA") or settings.get("group", 1) != 1 or not Type(dtype).is_float:
            return None
        if place.op_type == "Conv":
            is_plain = shape == codes.shape and not flips
            return cls(place, name, shape, "convolution", 0, dtype, end) if is_plain else None
        kind, axis = "embedding" if is_lookup else "dense", flips ^ (not settings.get("transB"))
        return cls(place, name, shape, kind, axis, dtype, end) if len(shape) == 2 else None

    @property
    def last(self) -> Place:
        return self.end or self.place


class BlockQuantizedLayer(MatrixUse):
    """MatMulNBits or MatMulBnb4: blocks of 2, 4 or 8 bits."""

    @classmethod
    def at(cls, place: Place, editor: Editor) -> Self | None:
        if place.op_type not in MATRICES or editor.stored(place.input(1)) is None:
            return None
        scales, settings = editor.stored(place.input(2)), place.attributes
        if scales is None or not settings.get("transB", 1):
            return None
        return cls(place, place.input(1), (settings["K"], settings["N"]), dtype=scales.dtype)


class QuantizedEmbedding(MatrixUse):
    """An embedding: GatherBlockQuantized, or a Gather of codes that are then dequantized."""

    @classmethod
    def at(cls, place: Place, editor: Editor) -> Self | None:
        if place.op_type not in ("Gather", "GatherBlockQuantized"):
            return None
        codes, settings = editor.stored(place.input(0)), place.attributes
        if codes is None or codes.ndim != 2 or settings.get("axis") or settings.get("gather_axis"):
            return None
        rows, width = codes.shape
        if place.op_type == "Gather":
            reader = place.only_reader("DequantizeLinear")
            scales = None if reader is None else editor.stored(reader.input(1))
        else:
            scales = editor.stored(place.input(2))
            width *= 8 // settings.get("bits", 4) if codes.dtype == np.uint8 else 1
        if scales is None:
            return None
        return cls(place, place.input(0), (rows, width), "embedding", dtype=scales.dtype)

    @property
    def last(self) -> Place:
        return self.place.readers[0] if self.place.op_type == "Gather" else self.place


class DynamicQuantizedLayer(MatrixUse):
    """A product of integers that is scaled back to floats, by its own node or by Cast and Mul."""

    @classmethod
    def at(cls, place: Place, editor: Editor) -> Self | None:
        match place.op_type:
            case "DynamicQuantizeMatMul":
                is_whole = True
            case "MatMulIntegerToFloat":
                is_whole = place.maker(0, *QUANTIZERS) is not None
            case "MatMulInteger" | "ConvInteger":
                converted = place.only_reader("Cast")
                scaled = converted and converted.only_reader("Mul")
                is_whole = bool(scaled and (place.maker(0, *QUANTIZERS) or _scale(scaled, editor)))
            case _:
                return None
        return cls._of(place, place.input(1), editor) if is_whole else None

    @property
    def last(self) -> Place:
        place = self.place
        return place.readers[0].readers[0] if place.op_type.endswith("Integer") else place

    def real_input(self, editor: Editor) -> str:
        place = self.place
        if place.op_type.endswith("Integer") and not place.maker(0, *QUANTIZERS):
            scale = _scale(self.last, editor)  # the codes are rows of a quantized table
            return editor.add("DequantizeLinear", place.input(0), scale, place.input(2))
        return (place.maker(0, *QUANTIZERS) or place).input(0)


def _scale(scaled: Place, editor: Editor) -> str:
    """Name the stored scale of an integer product's input, which quantizers list first."""
    scales = scaled.maker(1, "Mul")
    first = None if scales is None else editor.stored(scales.input(0))
    return scales.input(0) if scales and first is not None and first.size == 1 else ""


class StaticQuantizedLayer(MatrixUse):
    """QLinearMatMul, QLinearConv or QGemm, from codes to codes.

    The branch has to be added before the result is rounded and clipped, which often stands for a
    Relu. So the node is spelt out between DequantizeLinear and QuantizeLinear, on the same codes.
    """

    @classmethod
    def at(cls, place: Place, editor: Editor) -> Self | None:
        is_static = place.op_type in ("QLinearMatMul", "QLinearConv", "QGemm")
        return cls._of(place, place.input(3), editor) if is_static else None

    def add(self, update: Update, editor: Editor) -> None:
        place, settings = self.place, self.place.attributes
        op_type, name = place.op_type.removeprefix("QLinear").lstrip("Q"), place.node.output[0]
        inputs = [place.input(i) for i in range(9)]
        bias, *output = inputs[6:] if op_type == "Gemm" else (inputs[8], *inputs[6:8])
        settings.pop("channels_last", None)
        x = editor.become(place, "DequantizeLinear", *inputs[:3])
        operands = [x, _add_dequantize(editor, inputs[3:6], self.output_axis)]
        if bias:
            unit = editor.bundle.arrays[inputs[1]] * editor.bundle.arrays[inputs[4]]
            scale = editor.store((unit * settings.get("alpha", 1)).astype(np.float32))
            operands.append(_add_dequantize(editor, [bias, scale], 0))
        base = editor.add(op_type, *operands, **settings)
        y = editor.add("Add", base, update(x), output="" if output[0] else name)
        if output[0]:
            editor.add("QuantizeLinear", y, *output, output=name)
        editor.put_after(place)


class IntegerAttention(MatrixUse):
    """QAttention. Its projection becomes a node of its own, ahead of MultiHeadAttention."""

    @classmethod
    def at(cls, place: Place, editor: Editor) -> Self | None:
        if place.op_type != "QAttention" or place.maker(0, *QUANTIZERS) is None:
            return None
        settings = place.attributes
        is_plain = not (settings.get("do_rotary") or settings.get("past_present_share_buffer"))
        has_cache = place.input(8) or any(place.node.output[1:])
        return cls._of(place, place.input(1), editor) if is_plain and not has_cache else None

    def add(self, update: Update, editor: Editor) -> None:
        place, name = self.place, self.place.node.output[0]
        codes, w, bias, scale, w_scale, mask, zero, w_zero = map(place.input, range(8))
        kept = ("num_heads", "scale", "unidirectional", "mask_filter_value")
        settings = {key: value for key, value in place.attributes.items() if key in kept}
        branch = update(place.makers[codes].input(0))
        operands = codes, w, scale, w_scale, zero, w_zero, bias
        base = editor.become(
            place, "MatMulIntegerToFloat", *operands, output=name + PROJECTION, domain=MICROSOFT
        )
        count = {"num_outputs": 3} if opset_of(editor.model) >= 18 else {}
        parts = [editor.make_name(word) for word in ("query", "key", "value")]
        editor.add_many("Split", (editor.add("Add", base, branch),), parts, axis=2, **count)
        editor.add(
            "MultiHeadAttention", *parts, "", mask, output=name, domain=MICROSOFT, **settings
        )
        editor.put_after(place)


def _add_dequantize(editor: Editor, inputs: list[str], axis: int) -> str:
    if opset_of(editor.model) >= _HAS_AXIS:
        return editor.add("DequantizeLinear", *inputs, axis=axis)
    if MICROSOFT not in {entry.domain for entry in editor.model.opset_import}:
        editor.model.opset_import.add(domain=MICROSOFT, version=1)
    return editor.add("DequantizeLinear", *inputs, axis=axis, domain=MICROSOFT)


_KINDS = (
    PlainLayer, CastIntegers, BlockQuantizedLayer, QuantizedEmbedding, DynamicQuantizedLayer,
    StaticQuantizedLayer, IntegerAttention,
)  # fmt: skip


def find_layers(editor: Editor) -> Iterator[MatrixUse]:
    """Yield every layer that a branch can be put beside."""
    for place in editor.places:
        for kind in _KINDS:
            if (layer := kind.at(place, editor)) is not None:
                yield layer
