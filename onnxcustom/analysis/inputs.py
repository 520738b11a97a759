"""Along which axis each of a model's inputs takes the rows, going by what it declares."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Mapping

from onnxcustom.graph.types import Dim, Shape, Symbol, Type

_STATE = re.compile(r"state|hidden|^[hc]x?_?(\d*|in)$", re.IGNORECASE)
_UNNAMED = re.compile(r"\?|unk__\d|.*DynamicDimension")


def row_axes(types: Mapping[str, Type]) -> dict[str, int | None]:
    """The axis of the rows in each input; None in one that seems to have none, such as a flag."""
    shapes = [known.shape for known in types.values() if known.shape]
    named = [d for shape in shapes for d in shape[:2] if "batch" in str(d).lower()]
    sharing = Counter(dim for shape in shapes for dim in set(shape[:2]))

    def support(shape: Shape) -> tuple[bool, int, bool]:
        return isinstance(shape[0], Symbol), sharing[shape[0]], len(shape) > 1

    rows = named[0] if named else max(shapes, key=support)[0] if shapes else 1
    return {name: _axis(name, known.shape, rows) for name, known in types.items()}


def _axis(name: str, shape: Shape | None, rows: Dim) -> int | None:
    if not shape:
        return 0 if shape is None else None
    if isinstance(rows, Symbol) and rows in shape:
        return shape.index(rows)
    if len(shape) >= 3 and isinstance(shape[0], int):  # a state, as [layers, rows, features]
        could_be_rows = shape[1] == rows or is_unnamed(shape[1])
        if could_be_rows and (shape[0] not in (1, rows) or _STATE.search(name)):
            return 1
    return 0 if shape[0] == rows or isinstance(shape[0], Symbol) else None


def is_unnamed(dim: Dim) -> bool:
    """Whether a size varies, and its name does not tell which other sizes it equals."""
    return isinstance(dim, Symbol) and bool(_UNNAMED.match(str(dim)))


def rows_first(known: Type, axis: int | None) -> Type:
    """An input's type, with this axis moved to the front."""
    if not axis or known.shape is None:
        return known
    return known.with_shape([known.shape[axis], *known.shape[:axis], *known.shape[axis + 1 :]])
