"""What a model holds, and whether it can be trained."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import numpy as np

from onnxcustom.analysis.logits import find_scores
from onnxcustom.analysis.outputs import float_tensors
from onnxcustom.analysis.weights import Patterns, find_weights, select
from onnxcustom.autodiff.sweep import Blocked, backward, lower
from onnxcustom.autodiff.tangents import stand_in
from onnxcustom.estimators.tables import Table
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.adapters import with_adapters
from onnxcustom.frontend.loading import ModelLike
from onnxcustom.frontend.source import Source
from onnxcustom.frontend.tracing import Graph, declared_inputs, trace
from onnxcustom.graph import Value
from onnxcustom.graph.rewriting import substitute
from onnxcustom.graph.types import Type, widened
from onnxcustom.models.recipe import Problem, Recipe, source_of
from onnxcustom.passes.modes import for_inference, running_statistics
from onnxcustom.passes.precision import widen


class WeightInfo(NamedTuple):
    shape: tuple[int, ...]
    size: int
    trainable: bool
    nodes: tuple[str, ...]
    """The names of the nodes that use it, which patterns match too."""

    def cells(self) -> tuple[str, ...]:
        shape = " x ".join(map(str, self.shape)) or "scalar"
        nodes = self.nodes if len(self.nodes) <= 2 else (*self.nodes[:2], "...")
        state = "trainable" if self.trainable else "frozen"
        return shape, f"{self.size:,}", state, ", ".join(nodes)


@dataclass(frozen=True, repr=False)
class Description:
    """The result of `describe`. Print it, or leave it as the last line of a notebook's cell."""

    inputs: dict[str, str]
    outputs: dict[str, str]
    weights: dict[str, WeightInfo]
    blockers: list[str]
    """What stops training, and what to do about it. It is empty if nothing does."""

    def _tables(self) -> Iterator[Table]:
        yield Table("Inputs", list(self.inputs.items()))
        yield Table("Outputs", list(self.outputs.items()))
        weights = self.weights.values()
        trained, total = sum(w.size for w in weights if w.trainable), sum(w.size for w in weights)
        yield Table(
            f"Weights: {trained:,} of {total:,} values are trainable",
            [(name, *weight.cells()) for name, weight in self.weights.items()],
        )
        verdict = "Training is blocked" if self.blockers else "Nothing blocks training"
        yield Table(verdict, [(line,) for line in self.blockers])

    def __repr__(self) -> str:
        return "\n".join(table.text() for table in self._tables())

    def _repr_html_(self) -> str:
        tables = "".join(table.html() for table in self._tables())
        # Without these classes, a notebook would typeset what stands between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{tables}</div>'


def describe(
    model: ModelLike | Recipe,
    *,
    output: str | Sequence[str] | None = None,
    trainable: Patterns = None,
    frozen: Patterns = None,
) -> Description:
    """A model's inputs, outputs and weights, and whatever would block training. It needs no data.

    Parameters
    ----------
    model : ModelProto, bytes, path or LoRA
        Other recipes are sized from the data: describe a fitted learner's ``to_onnx()`` instead.
    output, trainable, frozen : optional
        As in `OnnxClassifier`.

    Returns
    -------
    Description
        It reads as a table, in a notebook too. Its attributes are ``inputs`` and ``outputs``, with
        the type of each; ``weights``, each with ``shape``, ``size``, ``trainable`` and ``nodes``;
        and ``blockers``, a list of sentences.

    Examples
    --------
    >>> from onnxcustom import MLP, OnnxRegressor, describe
    >>> line = OnnxRegressor(MLP(()), tol=None).fit([[0.0, 1.0], [1.0, 0.0]], [1.0, 3.0])
    >>> describe(line.to_onnx(), frozen="*.bias")  # doctest: +ELLIPSIS
    Inputs
      X  float64[N, 2]
    Outputs
      prediction  float64[N, 1]
    Weights: 2 of 3 values are trainable
      layer0.weight  2 x 1  2  trainable  Gemm...
      layer0.bias    1      1  frozen     Gemm...
    Nothing blocks training
    """
    source = source_of(model, Problem(_needs_data, _needs_data, np.random.default_rng(0)))
    structure = source.structure()
    inputs = {name: _text(known) for name, known in declared_inputs(structure).items()}
    declared = {info.name: Type.from_proto(info.type) for info in structure.graph.output}
    outputs = {name: _text(known) for name, known in declared.items()}
    try:
        graph = _traced(source)
    except UnsupportedModelError as error:
        return Description(inputs, outputs, {}, str(error).splitlines())
    names = float_tensors(graph, output)
    for name in names:  # a declared shape may be wrong, but the declared element type is not
        known = graph.tensors[name].type
        if name not in declared or (declared[name].is_float and known.shape is not None):
            outputs[name] = _text(declared.get(name, known).with_shape(known.shape))
    results = [find_scores(graph.tensors[name]).logits for name in names]
    found = find_weights(graph, results or graph.outputs.values(), structure.producer_name)
    chosen = select(found, trainable, frozen)
    if trainable is None:
        chosen = [name for name in chosen if name not in source.frozen]
    trained, blockers = _attempt(results, {name: graph.stored[name] for name in chosen})
    weights = {
        name: WeightInfo(array.shape, array.size, name in trained, weight.readers)
        for name, weight in found.items()
        if weight.is_parameter or name in chosen
        for array in [source.arrays[name]]
    }
    return Description(inputs, outputs, weights, blockers)


def _needs_data(*_: Any) -> NoReturn:
    raise ValueError(
        "this recipe is sized from the data. Describe the model that it is given, or the "
        "to_onnx() of a fitted estimator."
    )


def _text(known: Type) -> str:
    """A type as the user may read it, with ``?`` for a size that has no name."""
    if known.dtype is None:
        return "sequence or map" if known.container else "unknown"
    dims = ["?" if "?" in str(d) else str(d) for d in known.shape or ()]
    dtype = "string" if known.dtype == object else known.dtype
    return f"{dtype}[{'...' if known.shape is None else ', '.join(dims)}]"


def _traced(source: Source) -> Graph:
    """The model as it is trained: in float32 or wider, and with its adapters."""
    arrays = {name: a.astype(widened(a.dtype), copy=False) for name, a in source.arrays.items()}
    inputs = {
        name: Value(known if known.dtype is None else replace(known, dtype=widened(known.dtype)))
        for name, known in declared_inputs(source.structure()).items()
    }
    return with_adapters(trace(replace(source, arrays=arrays), inputs, widen), source)


def _attempt(results: list[Value], chosen: dict[str, Value]) -> tuple[list[str], list[str]]:
    """The weights that would be trained, and what stands in the way."""
    if not results:
        return [], ["The model has no float output. Choose an inner tensor with output=."]
    weights = {name: Value(value.type) for name, value in chosen.items()}
    try:
        running_statistics(results)
        opened = substitute(results, {chosen[name]: value for name, value in weights.items()})
        lowered = lower(for_inference(opened), weights.values())
        gradients = backward([(y, stand_in(y)) for y in lowered], list(weights.values()))
    except UnsupportedModelError as error:
        return list(weights), str(error).splitlines()
    except Blocked as blocked:
        advice = "Pass frozen={} to train only what comes after."
        return list(weights), str(blocked.explained(weights, advice)).splitlines()
    trained = [name for name, g in zip(weights, gradients) if g is not None]
    return trained, [] if trained else ["There is no weight to train that a gradient could reach."]
