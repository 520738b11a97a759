"""Which column of a data frame feeds which of a model's inputs."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.data.frames import column_names, select
from onnxcustom.messages import few, hint

MISSING = "nan"
"""What a missing category is fed as. It is how skl2onnx spells the category NaN."""
_ENCODERS = ("CategoryMapper", "Equal", "LabelEncoder", "OneHotEncoder")
_CARRIERS = (
    "ArrayFeatureExtractor", "Concat", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Where",
)  # fmt: skip


class FrameColumns:
    """What a model says of the columns that it takes."""

    def __init__(self, bundle: Bundle) -> None:
        model, config = bundle.structure(), bundle.config
        self._in_order, self._by_input = config.columns, config.input_columns or {}
        readers = defaultdict(list)
        for node in model.graph.node:
            for name in node.input:
                readers[name].append(node)
        texts = {x.name for x in model.graph.input if _is_text(x)}
        self._blanks = {
            x.name: np.array("" if x.name in texts else 0)
            for x in model.graph.input
            if model.producer_name == "skl2onnx" and x.name not in readers
        }
        """skl2onnx keeps an input for a column that is dropped, whatever that holds."""
        is_ours = config.input_columns is not None
        self.categories = {name for name in texts if _is_categorical(name, readers, is_ours)}
        """The inputs that are only looked up as categories, where a value may be missing."""

    def named(self, frame: Any, widths: Mapping[str, int]) -> dict[str, Any]:
        """Find the column of each input that the frame has one for. `widths` has the inputs.

        It is None for an input that the model does not read.
        """
        columns = column_names(frame)
        if columns is None:
            return {}
        return self._found(columns, widths) | {k: None for k in self._blanks if widths.get(k) == 1}

    def _found(self, columns: list[Any], widths: Mapping[str, int]) -> dict[str, Any]:
        if self._by_input:
            present = set(columns)
            return {k: c for k, c in self._by_input.items() if k in widths and c in present}
        if len(widths) == 1 and set(widths.values()) != {1}:
            return {}
        # skl2onnx makes identifiers of the names.
        names = {re.sub(r"\W+", "_", str(column)): column for column in columns}
        names |= {f"_{name}": column for name, column in names.items() if name[:1].isdigit()}
        names |= {column: column for column in columns}
        return {name: names[name] for name in widths if name in names}

    def deal(self, frame: Any, widths: Mapping[str, int]) -> dict[str, Any]:
        """Give each input the column of its name. One input may take all the other columns."""
        named, columns = self.named(frame, widths), column_names(frame) or []
        parts = {
            name: np.broadcast_to(self._blanks[name], (len(frame), 1))
            if column is None
            else select(frame, [column])
            for name, column in named.items()
        }
        missing = [name for name in widths if name not in named]
        if not missing:
            return parts
        if len(widths) == 1 and not self._by_input:
            self._check_order(columns)
            return {missing[0]: frame}
        taken = set(self._found(columns, widths).values())
        others = [column for column in columns if column not in taken]
        if len(missing) == 1 and len(others) == widths[missing[0]] != 1:
            return parts | {missing[0]: select(frame, others)}
        wanted = [self._by_input.get(name, name) for name in missing]
        raise ValueError(
            f"X has no column for the model's input(s) {few(wanted)}. Name the columns after the "
            f"inputs, or pass a dict of arrays. {hint(wanted[0], map(str, others))}"
        )

    def _check_order(self, columns: list[Any]) -> None:
        wanted = self._in_order
        if wanted and columns != wanted:
            pairs = enumerate(zip(wanted, columns))
            at = next((i for i, (a, b) in pairs if a != b), min(len(wanted), len(columns)))
            raise ValueError(
                f"the model takes the columns {few(wanted)}, in that order. From position {at} on "
                f"it wants {few(wanted[at:], 3)}, but X has {few(columns[at:], 3)}."
            )


def _is_text(declared: onnx.ValueInfoProto) -> bool:
    return declared.type.tensor_type.elem_type == onnx.TensorProto.STRING


def _is_categorical(name: str, readers: Mapping[str, list[onnx.NodeProto]], is_ours: bool) -> bool:
    names, seen = [name], {name}
    while names:
        for node in readers.get(names.pop(), ()):
            if node.op_type in _CARRIERS:
                names += [output for output in node.output if output not in seen]
                seen.update(node.output)
            elif node.op_type not in _ENCODERS or (not is_ours and _knows_none(node)):
                return False
    return True


def _knows_none(encoder: onnx.NodeProto) -> bool:
    """Tell whether an encoder has the category "None": from skl2onnx, a word or no value."""
    return any(b"None" in attribute.strings for attribute in encoder.attribute)
