"""The nodes that lie between a stored matrix and the layer that applies it."""

from __future__ import annotations

import numpy as np

from onnxcustom.adapters.editing import Editor, Place
from onnxcustom.graph.traits import BINARY_ARITHMETIC, SCALINGS

_ARITHMETIC = (*BINARY_ARITHMETIC, "Cast")
_ON_THE_WAY = (*_ARITHMETIC, "DequantizeLinear", "Identity", "Reshape", "Transpose")
_LONGEST = 8
"""No more nodes are followed, so that a long chain on the data costs nothing."""


def find_origin(
    place: Place, position: int, editor: Editor, depth: int = _LONGEST
) -> tuple[str, list[tuple[Place, int]]] | None:
    """Find the largest stored tensor that an operand is converted from.

    Each node on the way comes with the position of its operand, from the first one to `place`.
    """
    if editor.stored(name := place.input(position)) is not None:
        return name, [(place, position)]
    if not depth or (maker := place.maker(position, *_ON_THE_WAY)) is None:
        return None
    positions = range(2 if maker.op_type in ("Add", "Mul") else 1)
    found = filter(None, (find_origin(maker, i, editor, depth - 1) for i in positions))
    best = max(found, key=lambda way: editor.bundle.arrays[way[0]].size, default=None)
    return best and (best[0], [*best[1], (place, position)])


def is_scaled(steps: list[Place]) -> bool:
    return any(step.op_type in SCALINGS for step in steps)


def find_scaling(place: Place, editor: Editor) -> list[Place]:
    """List the nodes that make a layer's result real: up to its stored scale, and no further."""
    steps = [place]
    allowed = _ARITHMETIC if place.op_type == "Gather" else ("Cast", *SCALINGS)
    while not is_scaled(steps) and len(steps) < _LONGEST:
        if (reader := steps[-1].only_reader(*allowed)) is None:
            return []
        steps.append(reader)
    makers = [(last := steps[-1]).maker(i, "Gather") for i in range(2)]
    scales = [
        find_origin(m, 0, editor) if m else find_origin(last, i, editor)
        for i, m in enumerate(makers)
    ]
    return steps[1:] if any(scales) else []


def find_view(
    shape: tuple[int, ...], steps: list[Place], editor: Editor
) -> tuple[tuple[int, ...], int] | None:
    """Give a matrix's shape after the last Reshape, and whether a transposition follows that."""
    flips = 0
    for step in steps:
        if step.op_type == "Transpose":
            if len(shape) != 2:
                return None
            flips ^= step.attributes.get("perm") != (0, 1)
        elif step.op_type == "Reshape":
            if flips or (wanted := editor.stored(step.input(1))) is None or not wanted.all():
                return None
            shape = np.empty(shape, "V0").reshape(wanted).shape
    return shape, flips
