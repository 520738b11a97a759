"""Types for the nodes that ``onnx`` cannot type, such as those of the runtime's own operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
import onnx

from onnxcustom.frontend.lowerings import Attributes
from onnxcustom.graph.builder import Node, Value, apply
from onnxcustom.graph.export import to_model
from onnxcustom.graph.folding import MAX_CONTENT
from onnxcustom.graph.schemas import MICROSOFT, ML
from onnxcustom.graph.types import Dim, Symbol, Type
from onnxcustom.runtime import output_types


def _classes(attributes: Attributes) -> int:
    return max(len(value) for name, value in attributes.items() if name.startswith("classlabels_"))


def _svm_scores(attributes: Attributes) -> int:
    """Without probabilities, a machine with support vectors scores each pair of classes."""
    count = _classes(attributes)
    by_pairs = sum(attributes.get("vectors_per_class", ())) and not attributes.get("prob_a")
    return max(2, count * (count - 1) // 2) if by_pairs else count


_COLUMNS: dict[tuple[str, str], Callable[[Node], Dim]] = {
    (ML, "FeatureVectorizer"): lambda node: sum(node["inputdimensions"]),
    (ML, "SVMClassifier"): lambda node: _svm_scores(node.attributes),
    (ML, "SVMRegressor"): lambda node: 1,
    (ML, "TreeEnsembleClassifier"): lambda node: _classes(node.attributes),
    (ML, "TreeEnsembleRegressor"): lambda node: node["n_targets"],
    (MICROSOFT, "CDist"): lambda node: node.inputs[1].shape[0],
}
"""Operators that give a row of numbers for each row, with shapes that nobody infers: its length."""


def is_untyped(node: Node) -> bool:
    is_open = any(value.type == Type() for value in node.outputs)
    return is_open or _lacks_rows(node) or _only_changes_case(node)


def _only_changes_case(node: Node) -> bool:
    """``onnx`` leaves the number of texts open even where there is no stop word to drop."""
    return node.kind == "StringNormalizer" and not node.attributes.get("stopwords")


def _lacks_rows(node: Node) -> bool:
    """Whether the node's shapes are open, and `_COLUMNS` can tell them."""
    is_listed = (node.operator.domain, node.op_type) in _COLUMNS
    is_open = node.outputs[-1].type.shape is None
    return is_listed and is_open and all(value.type.shape is not None for value in node.inputs)


def typed(node: Node, declared: Sequence[onnx.TypeProto | None]) -> Sequence[Value]:
    """The node's outputs, typed by the runtime, or else by what the model declares of them.

    A declaration is believed for its element type and rank. Where neither tells, the runtime
    cannot run the node as it is installed. The output is then taken for a float tensor, so that
    a gradient which would have to cross it meets a rule or is refused, and is not dropped.
    """
    floats = [value.dtype for value in node.inputs if value.type.is_float]
    last_resort = Type(floats[0] if floats else np.dtype(np.float32))
    declared = [*declared, *[None] * len(node.outputs)]
    types = []
    for value, answer, proto in zip(node.outputs, _asked(node), declared):
        stated = Type() if proto is None else _without_sizes(Type.from_proto(proto))
        known = next(t for t in (value.type, answer, stated, last_resort) if t != Type())
        types.append(known.with_shape(stated.shape) if known.shape is None else known)
    if _only_changes_case(node):
        types = [node.input.type]
    if _lacks_rows(node):
        rows = node.input.shape[0] if node.input.rank > 1 else 1
        columns = _COLUMNS[node.operator.domain, node.op_type](node)
        is_label = [node.op_type.endswith("Classifier"), False]
        types = [t.with_shape([rows] if it else [rows, columns]) for t, it in zip(types, is_label)]
    return apply(node.operator, node.operands, node.attributes, types, node.name)


def _without_sizes(known: Type) -> Type:
    return known.with_shape(known.shape and [None] * len(known.shape))


def _asked(node: Node) -> list[Type]:
    """What the runtime infers for a model of this node alone."""
    unknown = [Type()] * len(node.outputs)
    if node.bodies or all(value.type != Type() for value in node.outputs):
        return unknown
    # Sizes are numbered, so that like nodes ask the same question, which is answered once.
    numbers: dict[Dim, str] = {}
    inputs: dict[str, Value] = {}

    def stand_in(value: Value | None) -> Value | None:
        if value is None:
            return None
        if value.const is not None and value.const.size <= MAX_CONTENT and not value.type.is_float:
            return value  # it may hold sizes or axes
        shape = value.type.shape and [
            numbers.setdefault(d, f"s{len(numbers)}") if isinstance(d, Symbol) else d
            for d in value.type.shape
        ]
        return inputs.setdefault(f"input{len(inputs)}", Value(value.type.with_shape(shape)))

    results = apply(node.operator, list(map(stand_in, node.operands)), node.attributes, unknown)
    model = to_model(inputs, {f"output{i}": value for i, value in enumerate(results)})
    if (answers := output_types(model.SerializeToString())) is None:
        return unknown
    symbols = {number: symbol for symbol, number in numbers.items()}
    first, *rest = (Type.from_proto(answer, symbols) for answer in answers)
    # Later outputs are caches and statistics. The runtime may give a cache the length that it had
    # before the node added to it.
    return [first, *map(_without_sizes, rest)]
