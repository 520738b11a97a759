"""The inputs and outputs that a model's servers know: noted by the recipes, and restored."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from onnxcustom.analysis.logits import find_scores
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.classifiers import class_labels
from onnxcustom.frontend.tracing import Graph, trace
from onnxcustom.graph import Value, constant, op
from onnxcustom.graph.export import to_model
from onnxcustom.graph.rewriting import dependents
from onnxcustom.graph.schemas import ML
from onnxcustom.graph.tensors import cast, transpose
from onnxcustom.graph.types import Type
from onnxcustom.messages import few, warn
from onnxcustom.models.features import is_called_features
from onnxcustom.models.graph_surgery import cut_front, graft, put_tail
from onnxcustom.models.saved_head import WEIGHTS

Arrays = Mapping[str, np.ndarray]
GIVEN = "images.given"
"""The tensor that the nodes of `Images` give to the model's own."""
UNKNOWN = {"is_unknown": True}
"""A `Bundle.source` that cannot be restored."""
_FEATURES, _OTHER = "features", "other"
_LOGITS, _PROBABILITIES, _LOGS = "logits", "probabilities", "log probabilities"
_COLUMN, _LABEL, _MAP = "column", "label", "map"
_HALVES = (-0.5, 0.5)
"""Turns one logit into two whose softmax is its sigmoid."""


def note_input(bundle: Bundle, name: str) -> Bundle:
    """Remember an input that `Images` is about to put nodes in front of."""
    if bundle.source == UNKNOWN:
        return bundle
    (info,) = (info for info in bundle.structure().graph.input if info.name == name)
    return replace(bundle, source={**bundle.source, "input": info.SerializeToString()})


def note_outputs(bundle: Bundle, graph: Graph, features: str, **facts: bool) -> Bundle:
    """Remember what each output means, before a head on these `features` takes their place.

    The `facts` say if the model `has_scores` of its own, and if they have `channels_first`.
    """
    if "outputs" in bundle.source or bundle.source == UNKNOWN:  # an earlier head has their place
        return bundle
    model, read = bundle.structure(), graph.tensors[features]
    stale = {read, *dependents(graph.outputs.values(), [read])} if facts["has_scores"] else set()
    names_classes = class_labels(model, bundle.arrays) is not None
    outputs = []
    for info in model.graph.output:
        value = graph.outputs.get(info.name)
        role = _FEATURES if value is read else _OTHER
        if not info.type.HasField("tensor_type"):
            role = _MAP if facts["has_scores"] else _OTHER
        elif value in stale and not (value is read and is_called_features(info.name)):
            assert value is not None
            role = _role_of(info.name, value, names_classes)
        outputs.append((role, info.SerializeToString()))
    # The head drops an Identity that gives an output, but perhaps not the tensor behind it.
    copies = {
        node.output[0]: node.input[0] for node in model.graph.node if node.op_type == "Identity"
    }
    behind = {name: copies[name] for name in graph.outputs if name in copies}
    return replace(bundle, source={**bundle.source, "outputs": outputs, "behind": behind, **facts})


def _role_of(name: str, output: Value, names_classes: bool) -> str:
    if not output.type.is_float:
        return _LABEL if names_classes else _COLUMN
    if find_scores(output).link is None:
        return _PROBABILITIES if "prob" in name.lower() else _LOGITS
    return _LOGS if output.made_by("Log", "LogSoftmax") else _PROBABILITIES


def with_source_interface(
    bundle: Bundle, learned: Arrays, *, gives_features: bool, folds: bool
) -> tuple[Bundle, Arrays]:
    """Return the model and its weights, with the inputs and outputs that it came with.

    A head that `gives_features` takes the place of those that it reads. Unless it `folds`, the
    head's weights keep their shapes.
    """
    restored = bundle
    if "input" in bundle.source:
        given = onnx.ValueInfoProto.FromString(bundle.source["input"])
        restored = cut_front(restored, GIVEN, given).with_config(resizing=None)
    if "tail" in bundle.source:
        restored = put_tail(restored, bundle.source["tail"])
    if "outputs" in bundle.source:
        restored, learned = _with_source_outputs(restored, learned, gives_features, folds)
    if lost := learned.keys() - restored.arrays.keys():
        raise ValueError(
            f"{few(sorted(lost))} were trained, but are no part of the model that its servers "
            "read. Freeze them, or pass interface='full'."
        )
    return replace(restored, source={}), learned


def _with_source_outputs(
    bundle: Bundle, learned: Arrays, gives_features: bool, folds: bool
) -> tuple[Bundle, Arrays]:
    model = bundle.structure()
    labels, has_scores = class_labels(model, bundle.arrays), bundle.source["has_scores"]
    noted = [(role, onnx.ValueInfoProto.FromString(x)) for role, x in bundle.source["outputs"]]
    if labels is not None and labels.dtype.kind == "f":
        labels = _as_integers(labels) if {_LABEL, _MAP} & {role for role, _ in noted} else labels
    if gives_features:
        noted = [(_LOGITS if role == _FEATURES else role, info) for role, info in noted]
    elif not has_scores:  # an encoder's servers read its features, and a classifier's the logits
        noted.append((_LOGITS, onnx.ValueInfoProto(name=_LOGITS)))
    is_regression = model.graph.output[-1].name == "prediction"
    is_binary = labels is not None and bundle.arrays[WEIGHTS[1]].size == 1
    # Servers take the softmax of a column for each class, unless the model had one for two.
    widths = {_width(info) for role, info in noted if role in (_LOGITS, _PROBABILITIES, _LOGS)}
    is_paired = is_binary and (widths != {1} or not has_scores)
    logits = next(node.output[0] for node in model.graph.node if WEIGHTS[1] in node.input)
    if is_paired and folds:
        weights = {name: learned.get(name, bundle.arrays[name]) for name in WEIGHTS}
        paired = {name: w * np.array(_HALVES, w.dtype) for name, w in weights.items()}
        bundle, learned = bundle.resized(model, paired), {**learned, **paired}

    types = {name: value.type for name, value in trace(bundle).tensors.items()}
    joints, inputs = dict[str, str](), dict[str, Value]()

    def read(name: str) -> Value:
        joints[joint := f"joint{len(joints)}"] = name
        return inputs.setdefault(joint, Value(types[name]))

    z = read("prediction" if is_regression else logits)
    z = op.Concat(z - z, z, axis=z.rank - 1) if is_paired and not folds else z
    is_alone = labels is None or (is_binary and not is_paired)
    made = {_LOGITS: z}
    if is_regression:
        made |= dict.fromkeys([_PROBABILITIES, _LOGS], z)
    else:
        p = op.Sigmoid(z) if is_alone else op.Softmax(z, axis=z.rank - 1)
        logs = op.Log(p) if is_alone else op.LogSoftmax(z, axis=z.rank - 1)
        column = cast(z > 0, np.int64) if is_alone else op.ArgMax(z, axis=z.rank - 1, keepdims=0)
        made |= {_PROBABILITIES: p, _LOGS: logs, _COLUMN: column}
        if labels is not None:
            chosen = op.Reshape(column, [0] * (z.rank - 1)) if is_alone else column
            made |= {_LABEL: op.Gather(constant(labels.tolist()), chosen), _MAP: p}
    outputs = {}
    for role, info in noted:
        tensor = bundle.source["behind"].get(info.name, info.name)
        if role in made:
            outputs[info.name] = _in_layout(made[role], role, info, bundle.source["channels_first"])
        elif role in (_FEATURES, _OTHER) and tensor in types:
            outputs[info.name] = op.Identity(read(tensor))
    gone = [info.name for _, info in noted if info.name not in outputs]
    if not any(role in made and info.name in outputs for role, info in noted):
        raise ValueError(
            f"none of the model's outputs {few(info.name for _, info in noted)} can hold what the "
            "new head predicts. Pass interface='full'."
        )
    if gone:
        warn(f"The export lacks the model's outputs {few(gone)}, which the new head has cut off.")
    bundle = graft(bundle, to_model(inputs, outputs), joints, "head.source")
    return _declared(bundle, noted, labels), learned


def _as_integers(labels: np.ndarray) -> np.ndarray:
    """Convert float labels to the only numbers that a classifier's label and map can hold."""
    if (labels % 1 != 0).any() or (abs(labels) >= 2**63).any():
        raise ValueError(
            f"the model's outputs can name classes by integers or strings, but not {few(labels)}. "
            "Pass interface='full'."
        )
    return labels.astype(np.int64)


def _width(info: onnx.ValueInfoProto) -> Any:
    shape = Type.from_proto(info.type).shape
    return None if shape is None else shape[-1] if len(shape) > 1 else 1


def _in_layout(x: Value, role: str, info: onnx.ValueInfoProto, channels_first: bool) -> Value:
    """Give a head's result the type and the axes of the output that it stands in for."""
    known = Type.from_proto(info.type)
    if role in (_LABEL, _MAP) or known.dtype is None:
        return x
    if x.rank > 2 and channels_first and role != _COLUMN:
        x = transpose(x, [0, x.rank - 1, *range(1, x.rank - 1)])
    rank = x.rank if known.shape is None else len(known.shape)
    if x.rank < rank and set((known.shape or ())[x.rank :]) == {1}:
        x = op.Reshape(x, [0] * x.rank + [1] * (rank - x.rank))
    elif x.rank == rank + 1 and x.shape[-1] == 1:
        x = op.Reshape(x, [0] * rank)
    return cast(x, known.dtype)


def _declared(
    bundle: Bundle, noted: list[tuple[str, onnx.ValueInfoProto]], labels: np.ndarray | None
) -> Bundle:
    """Declare the outputs as the source did, but for their new sizes, and make its maps again."""
    model = bundle.structure()
    outputs = {info.name: info for info in model.graph.output}
    for role, old in noted:
        if (new := outputs.get(old.name)) is None:
            continue
        if role in (_FEATURES, _OTHER):
            new.CopyFrom(old)
        elif role == _MAP:
            assert labels is not None
            _zip_map(model, new, labels)
        dims = new.type.tensor_type.shape.dim
        for dim, before in zip(dims, old.type.tensor_type.shape.dim):
            if not dim.dim_value and before.dim_param:
                dim.dim_param = before.dim_param
    return replace(bundle, skeleton=model.SerializeToString())


def _zip_map(model: onnx.ModelProto, output: onnx.ValueInfoProto, labels: np.ndarray) -> None:
    """End an output of probabilities in a dict for each row, as skl2onnx does."""
    (maker,) = (node for node in model.graph.node if output.name in node.output)
    maker.output[0], floats, types = "head.source/shares", "head.source/floats", onnx.TensorProto
    are_words = labels.dtype.kind in "OU"
    keys = {"classlabels_strings" if are_words else "classlabels_int64s": labels.tolist()}
    model.graph.node.append(helper.make_node("Cast", maker.output, [floats], to=types.FLOAT))
    model.graph.node.append(helper.make_node("ZipMap", [floats], [output.name], domain=ML, **keys))
    share = helper.make_tensor_type_proto(types.FLOAT, [])
    row = helper.make_map_type_proto(types.STRING if are_words else types.INT64, share)
    output.type.CopyFrom(helper.make_sequence_type_proto(row))
