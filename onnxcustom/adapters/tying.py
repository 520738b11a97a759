"""An output layer that shares its matrix with the embedding, given a copy to be adapted alone."""

from __future__ import annotations

from collections.abc import Collection, Container
from dataclasses import replace

import numpy as np
import onnx

from onnxcustom.adapters.conversions import find_origin
from onnxcustom.adapters.editing import Editor, Place
from onnxcustom.bundle import storage
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.frontend.modules import Module, modules_of

_SUFFIX = ".untied"


def untie(bundle: Bundle, names: Collection[str], adapted: Collection[str] = ()) -> Bundle:
    """Give each dense layer that has one of these module names its own copy of a tied matrix.

    The copy shares its memory. A matrix stays tied if it has an adapter, which serves both uses,
    or if its embedding is among the modules that are about to be `adapted`.
    """
    editor = Editor(bundle)
    modules = modules_of(editor.model)

    def is_among(place: Place, words: Collection[str]) -> bool:
        own = modules.get(place.name, ())
        return any(m.is_called(w) or Module(w).is_called(m.name) for m in own for w in words)

    lookups: dict[str, list[Place]] = {}
    for place in editor.places:
        if place.op_type == "Gather" and (found := find_origin(place, 0, editor)):
            lookups.setdefault(found[0], []).append(place)
    taken, copies = {bundle.place_of(name)[0] for name in bundle.adapted}, set()
    for place in editor.places:
        if place.op_type == "Gather" or not is_among(place, names):
            continue
        for position in range(1, len(place.node.input)):
            matrix, way = find_origin(place, position, editor) or ("", [])
            tied = [] if matrix in taken else lookups.get(matrix, [])
            is_own = all(modules.get(other.name) != modules[place.name] for other in tied)
            is_free = not any(is_among(other, adapted) for other in tied)
            if tied and is_own and is_free and bundle.arrays[matrix].ndim == 2:
                copies.add(copy := editor.store(bundle.arrays[matrix], matrix + _SUFFIX))
                _reroute(way, copy, editor)
    return replace(editor.finish(), frozen=(*bundle.frozen, *sorted(copies))) if copies else bundle


def _reroute(way: list[tuple[Place, int]], name: str, editor: Editor) -> None:
    """Have the last node of `way` read another tensor, through twins of the shared nodes."""
    shared = [i for i, (step, _) in enumerate(way[:-1]) if len(step.readers) > 1]
    first_own = max(shared, default=-1) + 1
    editor.stem = name
    for step, position in way[:first_own]:
        operands = [name if i == position else x for i, x in enumerate(step.node.input)]
        name = editor.add(step.op_type, *operands, domain=step.node.domain, **step.attributes)
        editor.put_after(step)
    step, position = way[first_own]
    step.node.input[position] = name


def tie_again(model: onnx.ModelProto, bundle: Bundle, changed: Container[str]) -> None:
    """Take the copies out of an export in which they still equal their originals."""
    for index, tensor in reversed(list(enumerate(model.graph.initializer))):
        copy, matrix = tensor.name, tensor.name.removesuffix(_SUFFIX)
        is_outermost = copy != matrix and any(t.name == matrix for t in model.graph.initializer)
        is_same = is_outermost and copy not in changed and matrix not in changed
        if is_same and np.array_equal(bundle.arrays[copy], bundle.arrays[matrix]):
            del model.graph.initializer[index]
            for node in (node for scope in storage.scopes(model) for node in scope.node):
                node.input[:] = [matrix if name == copy else name for name in node.input]
