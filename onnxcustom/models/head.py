"""A new last layer on a model."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from onnxcustom.adapters.editing import Editor
from onnxcustom.analysis.last_layer import adapter_matrices, last_layer, last_layer_input
from onnxcustom.analysis.logits import find_scores
from onnxcustom.analysis.outputs import feature_axis, float_tensors
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.loading import ModelLike
from onnxcustom.bundle.reuse import traced_once
from onnxcustom.configurable import WHEN_ABSENT, defaults_of
from onnxcustom.data.classes import named_classes
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.tracing import Graph, trace
from onnxcustom.graph import Value, constant, op
from onnxcustom.graph.builder import nodes_of
from onnxcustom.graph.export import to_model
from onnxcustom.graph.tensors import assume, cast, mean, transpose
from onnxcustom.graph.types import Type, widened
from onnxcustom.messages import few, hint
from onnxcustom.models.add_classes import add_classes
from onnxcustom.models.features import ends_in_scores, usual_features, usual_pooling
from onnxcustom.models.graph_surgery import graft
from onnxcustom.models.interface import note_outputs
from onnxcustom.models.recipe import Problem, Recipe, bundle_of, glorot
from onnxcustom.models.saved_head import WEIGHTS, record_head

_POOLINGS = ("auto", None, "mean", "first", "last", "average")
_AROUND_A_LAYER = ("Add", "Cast", "Flatten", "Reshape", "Squeeze")


@dataclass(repr=False, eq=False)
class Head(Recipe):
    """A model with a new last layer, sized from y.

    The layer's weights are ``head.weight`` and ``head.bias``, and its outputs are those of `MLP`.
    What it does not need of the model is removed. The rest is trained with it, unless the
    estimator has ``trainable="head.*"``.

    Parameters
    ----------
    model : ModelProto, bytes, path, fitted learner or recipe
        The pretrained model, in opset 9 or later. It is never changed.
    output : str, optional
        The tensor that the layer reads, which may be an inner one. By default it is the model's
        float output; or, where that holds class probabilities, the input of the old last layer.
    pooling : {"auto", "mean", "first", "last", "average"} or None, default="auto"
        How positions become one vector for each row: the mean of the tokens, the first or the last
        token, or the average of each channel of an image, with the channels on axis 1. With None,
        each position gets its own prediction. "auto" is None if y has a target for each position.
        Otherwise it averages an image, and pools tokens as the model's configuration says, or by
        their mean.
    mask : str or False, optional
        For pooling tokens, the input that is 1 at tokens and 0 at padding. By default it
        is ``attention_mask``, if the model has that. False says that there is no padding.
    replace : bool or "auto", default="auto"
        Whether the layer takes the place of the dense layer that the model ends in. `output` then
        chooses among several endings. "auto" does so if there is one such layer and no `output` is
        given, unless its result is named as an embedding or as features.
    keep_classes : bool or list of labels, default=False
        Whether the model's own last layer stays, and gains a column for each class that y adds.
        The old classes stay too, even where y lacks them, and so do the outputs and all the names.
        For a model that does not name its classes, list them in the order of its columns, unless y
        has their numbers. `output` chooses among several endings.

    Examples
    --------
    >>> from sklearn.datasets import load_digits
    >>> from onnxcustom import Head, OnnxClassifier
    >>> X, y = load_digits(return_X_y=True)
    >>> digits = OnnxClassifier(random_state=0).fit(X, y).to_onnx()
    >>> parity = OnnxClassifier(Head(digits), trainable="head.*")
    >>> parity.fit(X, y % 2).weights_["head.weight"].shape
    (100, 1)

    A model of the digits up to 8 learns the 9:

    >>> old = OnnxClassifier().fit(X[y < 9], y[y < 9]).to_onnx()
    >>> new = OnnxClassifier(Head(old, keep_classes=True), max_iter=1, tol=None)
    >>> new.fit(X[y > 6], y[y > 6]).classes_.tolist()
    [0, 1, 2, 3, 4, 5, 6, 7, 8, 9]
    """

    model: Recipe | ModelLike
    output: str | None = None
    pooling: str | None = "auto"
    mask: str | Literal[False] | None = None
    replace: bool | str = "auto"
    keep_classes: bool | Sequence[Any] = False

    def build(self, problem: Problem) -> Bundle:
        if not isinstance(self.output, str | None):
            raise ValueError(f"Head: output is the name of one tensor, not {self.output!r}.")
        if self.keep_classes is not False and self.keep_classes is not np.False_:
            return self._widened(problem)
        if self.pooling not in _POOLINGS:
            raise ValueError(f"pooling must be in {list(_POOLINGS)}, not {self.pooling!r}.")
        if self.replace not in (True, False, "auto"):
            raise ValueError(f"Head: replace must be True, False or 'auto', not {self.replace!r}.")
        bundle = bundle_of(self.model, dataclasses.replace(problem, is_under_head=True))
        graph, saved = traced_once(bundle, "declared", lambda: trace(bundle)), dict[str, Any]()
        if "weights" in bundle.head:
            saved = defaults_of(self, WHEN_ABSENT) | bundle.head["settings"]
        chosen = {k: saved[k] for k in ("pooling", "replace") if saved and vars(self)[k] == "auto"}
        head = dataclasses.replace(self, **chosen)
        if head.replace == "auto":
            head.replace = head.output is None and ends_in_scores(graph)
            if head.output is None and not head.replace:
                head.output = usual_features(graph, is_by_row=not problem.has_positions((None,)))
        return head._built(bundle, graph, problem)

    def _built(self, bundle: Bundle, graph: Graph, problem: Problem) -> Bundle:
        """Put the layer on the bundle. Only ``pooling`` may still be "auto", and is then set."""
        if self.replace and (opened := _dequantized(bundle, graph, self.output)) is not None:
            bundle, features = opened
            graph = trace(bundle)
        else:
            features = self._features(graph)
        joints = {"features": _unzipped(features, bundle)}
        inputs = {"features": Value(_type_of(joints["features"], graph, bundle))}
        x = cast(inputs["features"], widened(inputs["features"].dtype))
        has_channels = feature_axis(graph.tensors[joints["features"]]) == 1
        if self.pooling == "average" or has_channels:
            x = transpose(x, [0, *range(2, x.rank), 1][: x.rank])
        if self.pooling == "auto":
            positions = x.shape[1:-1]
            is_needless = all(n == 1 for n in positions) or problem.has_positions(positions)
            is_image = has_channels and not self.mask
            self.pooling = None if is_needless else "average" if is_image else usual_pooling(bundle)
        self._check_shape(x, joints["features"], inputs["features"].type)
        is_real = None
        if (mask := self._mask(graph, x)) is not None:
            joints["mask"] = mask
            inputs["mask"], is_real = _read_mask(bundle, graph, mask, x)
        x = self._pooled(x, is_real)
        last, width = problem.last_layer(x.rank), x.shape[-1]
        assert isinstance(width, int)
        weight, bias = map(constant, glorot(problem.rng, width, last.width, x.dtype))
        z = op.Gemm(x, weight, bias) if x.rank == 2 else x @ weight + bias
        layer = to_model(inputs, last.outputs(z), names=dict(zip(WEIGHTS, (weight, bias))))
        settings = self.get_params(deep=False) | {"mask": mask or False}
        del settings["model"], settings["keep_classes"]
        has_scores = bool(self.replace) or ends_in_scores(graph) or _is_classifier(bundle, graph)
        facts = {"has_scores": has_scores, "channels_first": has_channels}
        bundle = note_outputs(bundle, graph, joints["features"], **facts)
        return record_head(graft(bundle, layer, joints, "head"), settings, joints["features"], last)

    def _widened(self, problem: Problem) -> Bundle:
        given = np.asarray(self.keep_classes).tolist()
        if given is not True and (np.ndim(given) != 1 or not given):
            raise ValueError(
                "Head: keep_classes must be True, False or a list of the model's labels, not "
                f"{self.keep_classes!r}."
            )
        if self.pooling not in ("auto", None) or self.mask is not None or self.replace is True:
            raise ValueError(
                "Head: keep_classes keeps the model's own last layer, so it cannot be combined "
                "with pooling, mask or replace, which are for a new one."
            )
        bundle = bundle_of(self.model, problem)
        return add_classes(bundle, problem, self.output, None if given is True else given)

    def _features(self, graph: Graph) -> str:
        """Name the tensor that the layer reads."""
        if self.replace:
            return _replaced_features(graph, float_tensors(graph, self.output))
        if self.output is None:
            return _default_features(graph)
        return float_tensors(graph, self.output)[0]

    def _check_shape(self, x: Value, name: str, known: Type) -> None:
        if self.pooling is not None and x.rank < 3:
            raise ValueError(
                f"Head: {name!r} is {known}, which has no positions to pool. Leave out pooling, "
                "or choose an earlier tensor with output=."
            )
        if x.rank == 0 or (x.rank > 1 and not isinstance(x.shape[-1], int)):
            raise UnsupportedModelError(
                f"Head: {name!r} is {known}, so its number of features is not fixed. Choose "
                "another tensor or pooling, or declare the sizes of the model's inputs."
            )

    def _mask(self, graph: Graph, x: Value) -> str | None:
        """Name the input that marks the padding, if the pooling has to leave some out."""
        name = self.mask
        if name is None and self.pooling == "first" and x.rank == 3:
            usual = graph.inputs.get("attention_mask")
            return "attention_mask" if usual is not None and _covers(usual, x) else None
        if name is None and self.pooling in ("mean", "last", "average"):
            found = [k for k, v in graph.inputs.items() if _is_mask(k, v, x)]
            if self.pooling != "average" and "attention_mask" in found:
                name = "attention_mask"
            elif found:  # by its name alone, a mask may as well be 1 at the padding
                raise ValueError(
                    f"Head: the model has the input {found[0]!r}, so there may be padding. Pass "
                    f"pooling='mean', mask={found[0]!r} if it is 1 at tokens and 0 at padding, "
                    "or mask=False to average all positions."
                )
        if name is None or name is False:
            return None
        if self.pooling not in ("mean", "first", "last"):
            raise ValueError(
                f"Head: mask is only for pooling='mean', 'first' or 'last', not {self.pooling!r}."
            )
        if name not in graph.inputs:
            raise ValueError(f"Head: the model has no input {name!r}. {hint(name, graph.inputs)}")
        if not (_covers(graph.inputs[name], x) or _is_of_samples(graph, name)):
            raise ValueError(
                f"Head: the mask {name!r} is {graph.inputs[name].type}, but it needs one value for "
                f"each position, in the shape {x.shape[:-1]}."
            )
        return name

    def _pooled(self, x: Value, mask: Value | None) -> Value:
        positions = range(1, x.rank - 1)
        if self.pooling is None:
            is_single = x.rank != 2 and all(x.shape[axis] == 1 for axis in positions)
            return op.Flatten(x) if is_single else x
        if self.pooling in ("first", "last") and mask is None:
            for _ in positions:
                x = op.Gather(x, 0 if self.pooling == "first" else -1, axis=1)
            return x
        if mask is None:
            return mean(x, positions)
        if self.pooling == "first":  # whichever side the padding is on
            first = op.ArgMax(cast(mask, np.float32), axis=1, keepdims=0)
            mask = op.OneHot(first, op.Gather(op.Shape(x), 1), np.array([0, 1], np.float32), axis=1)
        shares = op.Reshape(cast(mask, x.dtype), [0] * mask.rank + [1])
        if self.pooling == "last":
            shares = shares * cast(op.CumSum(shares, 1, reverse=1) < 1.5, x.dtype)
        return mean(x * shares, positions) / op.Max(mean(shares, positions), 1e-12)


def keeps_classes(model: Any) -> bool:
    """Tell whether the last layer of an estimator's model is one that `Head` has kept."""
    while isinstance(model, Recipe) and not isinstance(model, Head):
        model = getattr(model, "model", None)
    return isinstance(model, Head) and bool(np.size(model.keep_classes) > 1 or model.keep_classes)


def _is_classifier(bundle: Bundle, graph: Graph) -> bool:
    """Tell whether a model ends in classes, though perhaps not in a dense layer."""
    links = (find_scores(graph.outputs[name]).link for name in float_tensors(graph))
    return any(links) or "logits" in graph.outputs or named_classes(bundle) is not None


def _is_mask(name: str, value: Value, x: Value) -> bool:
    """Tell whether an input looks like a mask of padding, for a tensor of this rank."""
    shape = value.type.shape
    return "mask" in name.lower() and (shape is None or len(shape) >= x.rank - 1)


def _read_mask(bundle: Bundle, graph: Graph, name: str, x: Value) -> tuple[Value, Value]:
    """Make the layer's input for a mask, and from that one value for each position of `x`."""
    known = graph.inputs[name].type
    if not _is_of_samples(graph, name):
        return (mask := Value(known.with_shape(x.shape[:-1]))), mask
    if (frames := bundle.config.frames) is None:
        raise ValueError(
            "Head: config.json does not tell which frames of a waveform are padding, by "
            "conv_kernel and conv_stride with no add_adapter. Pass mask=False, and train with "
            "batch_size=1."
        )
    mask = Value(known.with_shape([x.shape[0], *(known.shape or ())[1:]]))
    ends = op.Slice(mask, [frames.span - 1], [np.iinfo(np.int64).max], [1], [frames.hop])
    return mask, assume(ends, x.shape[:-1])  # a frame is real if its last sample is


def _is_of_samples(graph: Graph, name: str) -> bool:
    """Tell whether an input is the mask of a waveform, as wav2vec2 has."""
    samples = graph.inputs.get("input_values")
    return name == "attention_mask" and samples is not None and len(samples.type.shape or ()) == 2


def _covers(mask: Value, x: Value) -> bool:
    """Tell whether a tensor may have one element for each position of `x`."""
    shape = mask.type.shape
    return shape is None or (
        len(shape) == x.rank - 1
        and all(m == n for m, n in zip(shape, x.shape) if isinstance(m, int) and isinstance(n, int))
    )


def _default_features(graph: Graph) -> str:
    names = {value: name for name, value in graph.tensors.items()}
    found: dict[Value, str] = {}
    for name in float_tensors(graph):
        x = _classified(graph.outputs[name], adapter_matrices(graph, graph.outputs[name]))
        while x not in names and x.node is not None:  # it is inside a function or a restated node
            x = x.node.input
        found.setdefault(x, name if x is graph.outputs[name] else names.get(x, name))
    if len(found) == 1:
        return next(iter(found.values()))
    layers = [n.input for n in nodes_of(graph.outputs.values()) if n.op_type in ("Gemm", "MatMul")]
    choices = list(found.values()) or [names[x] for x in layers[-1:] if x in names]
    raise ValueError(
        f"Head: the model has {len(found)} float outputs. Choose the tensor to read with output="
        + (f", such as one of {few(choices)}." if choices else ".")
    )


def _replaced_features(graph: Graph, outputs: list[str]) -> str:
    """Find what the one dense layer behind these outputs reads."""
    found = {name: x for name in outputs if (x := last_layer_input(graph, name)) is not None}
    if len({*found.values()}) > 1:
        raise ValueError(
            f"Head: the outputs {few(found)} end in different dense layers. Choose the one to "
            "replace with output=."
        )
    if not found:
        raise UnsupportedModelError(
            f"Head: replace=True, but none of {few(outputs)} is the result of a dense layer that "
            "reads floats. Leave out replace to add the layer on top, or to read the tensor that "
            "output= names."
        )
    return next(iter(found.values()))


def _dequantized(bundle: Bundle, graph: Graph, output: str | None) -> tuple[Bundle, str] | None:
    """Add and name the real input of the last layer, if that layer reads only integer codes."""
    outputs = float_tensors(graph, output)
    layers = {layer for name in outputs if (layer := last_layer(graph, name)) is not None}
    if len(layers) != 1 or any(last_layer_input(graph, name) for name in outputs):
        return None
    editor, (layer,) = Editor(bundle), layers
    for place in editor.places:
        if place.name == layer.name and place.op_type in ("QGemm", "QLinearConv", "QLinearMatMul"):
            editor.stem = place.name
            name = editor.add("DequantizeLinear", *place.node.input[:3])
            editor.put_after(place)
            return editor.finish(), name
    return None


def _unzipped(name: str, bundle: Bundle) -> str:
    """Find the tensor behind a ZipMap's list of dicts, which no layer could read."""
    zips = (node for node in bundle.structure().graph.node if node.op_type == "ZipMap")
    return next((node.input[0] for node in zips if node.output[0] == name), name)


def _classified(output: Value, adapters: set[Value]) -> Value:
    """Find what a classifier's last layer reads; or the output itself, if it is no classifier's."""
    scores = find_scores(output)
    if scores.link != "softmax" and scores.probabilities is None:
        return output
    x = scores.logits
    while node := x.made_by(*_AROUND_A_LAYER):
        computed = [value for value in node.inputs if value.const is None and value.type.is_float]
        computed = [x for x in computed if x.node is None or adapters.isdisjoint(x.node.inputs)]
        if len(computed) != 1:
            break
        x = computed[0]
    layer = x.made_by("Gemm", "MatMul")
    return layer.input if layer is not None and layer.input.const is None else scores.logits


def _type_of(name: str, graph: Graph, bundle: Bundle) -> Type:
    """Infer a tensor's type. Only where that leaves sizes open is its declaration believed."""
    known, body = graph.tensors[name].type, bundle.structure().graph
    declared = [Type.from_proto(i.type) for i in (*body.output, *body.value_info) if i.name == name]
    shape = declared[0].shape if declared else None
    if known.shape is None and shape is None:
        raise UnsupportedModelError(
            f"Head: the shape of {name!r} is not known. Declare it, or those of the model's inputs."
        )
    if known.shape is None:
        return known.with_shape(shape)
    if shape is None or len(shape) != len(known.shape):
        return known
    pairs = zip(known.shape[1:], shape[1:])
    filled = [n if isinstance(n, int) and not isinstance(m, int) else m for m, n in pairs]
    return known.with_shape([*known.shape[:1], *filled])
