"""Adapters as nodes in a bundle's own graph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import onnx

from onnxcustom.adapters.editing import Editor
from onnxcustom.adapters.layers import MatrixUse, find_layers
from onnxcustom.bundle.bundle import Bundle, factors
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.graph.types import onnx_dtype

_WINDOW = ("auto_pad", "dilations", "kernel_shape", "pads", "strides")


def with_branches(bundle: Bundle, names: Iterable[str]) -> Bundle:
    """Write these of a bundle's adapters out as nodes, and store their factors."""
    groups: dict[str, list[str]] = {}
    for name in names:
        groups.setdefault(bundle.place_of(name)[0], []).append(name)
    if not groups:
        return bundle
    editor = Editor(bundle)
    layers: dict[str, list[MatrixUse]] = {}
    for layer in find_layers(editor):
        layers.setdefault(layer.matrix, []).append(layer)
    for matrix, group in groups.items():
        for name in group:
            for key in factors(name):
                editor.store(bundle.arrays[key], key)
            dtype = bundle.arrays[key].dtype
            editor.store(np.full(1, bundle.adapted[name], dtype), scale_of(name))
        uses = layers.get(matrix, [])
        if bundle.is_quantized(matrix) or _are_all_its_uses(uses, editor):
            for layer in uses:
                editor.stem = f"{layer.place.name}/lora"
                layer.add(
                    partial(_add_branch, editor, group, layer, layer.place.attributes), editor
                )
        else:
            _add_to_matrix(editor, group, matrix)
    written = editor.finish()
    swapped = {key for name in bundle.adapted for key in (*factors(name), scale_of(name))}
    constants = [name for name in written.arrays if not (name in bundle.arrays or name in swapped)]
    return replace(written, frozen=(*bundle.frozen, *constants))


def scale_of(name: str) -> str:
    """Name the tensor that scales an adapter's branch."""
    return f"{name}.lora_scale"


def _are_all_its_uses(layers: Sequence[MatrixUse], editor: Editor) -> bool:
    if not layers:
        return False
    names = {layers[0].matrix, *(layer.place.input(1) for layer in layers)}
    reads = [(p, i) for p in editor.places for i, name in enumerate(p.node.input) if name in names]
    ends = {(p, i) for p, i in reads if p.op_type != "Transpose" or p.node.output[0] not in names}
    return ends == {(layer.place, 1) for layer in layers}


def _join_factors(
    editor: Editor, names: Sequence[str], columns: int, dtype: Any
) -> tuple[str, str]:
    """Add two factors whose product is the scaled update of all these adapters of a matrix."""
    bundle, lefts, rights = editor.bundle, [], []
    for name in names:
        (left, right), first = factors(name), bundle.place_of(name)[1]
        width, own = bundle.arrays[right].shape[1], bundle.arrays[right].dtype
        right = editor.add("Mul", right, scale_of(name))
        if width < columns:
            right = editor.add("Pad", right, editor.store([0, first, 0, columns - first - width]))
        lefts.append(left)
        rights.append(right)

    def whole(parts: list[str], axis: int) -> str:
        x = editor.add("Concat", *parts, axis=axis) if len(parts) > 1 else parts[0]
        return x if own == dtype else editor.add("Cast", x, to=onnx_dtype(dtype))

    return whole(lefts, 1), whole(rights, 0)


def _add_branch(
    editor: Editor, names: Sequence[str], layer: MatrixUse, settings: dict[str, Any], x: str
) -> str:
    add, (rows, *rest) = editor.add, layer.shape
    left, right = _join_factors(editor, names, int(np.prod(rest)), layer.dtype)
    if layer.kind == "embedding":
        return add("MatMul", add("Gather", left, x), right)
    if layer.kind == "convolution":
        window = {key: value for key, value in settings.items() if key in _WINDOW}
        narrow = add("Conv", x, add("Reshape", right, editor.store([-1, *rest])), **window)
        spread = editor.store([rows, -1, *[1] * (len(rest) - 1)])
        return add("Conv", narrow, add("Reshape", left, spread))
    if layer.output_axis == 0:
        left, right = add("Transpose", right), add("Transpose", left)
    if (alpha := settings.get("alpha", 1)) != 1:
        right = add("Mul", right, editor.store(np.array(alpha, layer.dtype)))
    return add("MatMul", add("MatMul", x, left), right)


def _add_to_matrix(editor: Editor, names: Sequence[str], matrix: str) -> None:
    """Have the graph form the sum itself, for a matrix that a fused node or a lookup reads."""
    graph, w = editor.model.graph, editor.bundle.arrays[matrix]
    makers = [p for p in editor.places if p.graph is graph and matrix in p.node.output]
    is_outermost = makers or any(tensor.name == matrix for tensor in graph.initializer)
    is_tensor = isinstance(editor.holders[matrix], onnx.TensorProto)
    if not (is_outermost and is_tensor) or matrix in editor.bundle.mirrored:
        raise UnsupportedModelError(
            f"the adapter of {matrix!r} can only be merged: the matrix is stored in an attribute, "
            "a subgraph or a function, or as two mirrored halves. Pass adapters='merged'."
        )
    editor.stem = f"{matrix}/lora"
    columns = w.size // len(editor.bundle.arrays[factors(names[0])[0]])
    update = editor.add("MatMul", *_join_factors(editor, names, columns, w.dtype))
    summed = editor.add("Add", matrix, editor.add("Reshape", update, editor.store(w.shape)))
    editor.put_after(makers[0] if makers else None)
    for place in editor.places:
        place.node.input[:] = [summed if name == matrix else name for name in place.node.input]
