"""What a model holds, and whether it can be trained."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

import numpy as np

from onnxcustom.analysis.choice import NO_GRADIENT
from onnxcustom.analysis.last_layer import last_layer_input
from onnxcustom.analysis.weights import Patterns
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.loading import ModelLike
from onnxcustom.estimators.sections import Section
from onnxcustom.frontend.tracing import declared_inputs, trace
from onnxcustom.graph.types import Type
from onnxcustom.models.recipe import Problem, Recipe, bundle_of
from onnxcustom.step.dry_run import DryRun, dry_run

_MOST_LONE_NUMBERS = 3
"""More that have one reason share a line."""


class WeightInfo(NamedTuple):
    shape: tuple[int, ...]
    size: int
    trainable: bool
    nodes: tuple[str, ...]
    """The names of the nodes that use it, which patterns match too."""

    def cells(self, padding: int | None) -> tuple[str, ...]:
        nodes = self.nodes if len(self.nodes) <= 2 else (*self.nodes[:2], "...")
        state = "trainable" if self.trainable else "frozen"
        if self.trainable and padding is not None:
            state += f", but for the padding row {padding}"
        return _shape_text(self.shape), f"{self.size:,}", state, ", ".join(nodes)


class FixedInfo(NamedTuple):
    shape: tuple[int, ...]
    size: int
    """How many values it stands for. A byte may hold several quantized ones."""
    reason: str


@dataclass(frozen=True, repr=False)
class Description:
    """The result of `describe`. Print it, or leave it as the last line of a notebook's cell."""

    inputs: dict[str, str]
    outputs: dict[str, str]
    weights: dict[str, WeightInfo]
    blockers: list[str]
    """What stops training, and what to do about it. It is empty if nothing does."""
    fixed: dict[str, FixedInfo] = field(default_factory=dict)
    """The other tensors that the outputs depend on, each with the reason why it is not trained."""
    notes: list[str] = field(default_factory=list)
    """What ``fit`` would warn of, or refuse in some estimators only."""
    features: dict[str, str] = field(default_factory=dict)
    """What the dense layer that an output ends in reads, with its type."""
    padding: dict[str, int] = field(default_factory=dict)
    """The row that stands for no token, in each table that has one. Lookups do not train it."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        Description.__init__(self, **state)  # which gives a field that is absent its default

    def _tables(self) -> Iterator[Section]:
        yield Section("Inputs", list(self.inputs.items()))
        yield Section("Outputs", list(self.outputs.items()))
        weights, fixed = self.weights.values(), sum(info.size for info in self.fixed.values())
        trained, total = sum(w.size for w in weights if w.trainable), sum(w.size for w in weights)
        yield Section(
            f"Weights: {trained:,} of {total + fixed:,} values are trainable",
            [(name, *w.cells(self.padding.get(name))) for name, w in self.weights.items()],
        )
        if self.fixed:
            yield Section(f"Left fixed: {fixed:,} of those values", list(self._fixed_rows()))
        if inner := [item for item in self.features.items() if item[0] not in self.inputs]:
            yield Section("Input of the last dense layer", [*inner])
        verdict = "Training is blocked" if self.blockers else "Nothing blocks training"
        yield Section(verdict, [(line,) for line in (*self.blockers, *self.notes)])

    def _fixed_rows(self) -> Iterator[tuple[str, ...]]:
        lone: dict[str, list[str]] = {}
        for name, info in self.fixed.items():
            if info.size == 1:
                lone.setdefault(info.reason, []).append(name)
            else:
                yield name, _shape_text(info.shape), f"{info.size:,}", info.reason
        for reason, names in lone.items():
            if len(names) > _MOST_LONE_NUMBERS:
                yield f"{names[0]} and {len(names) - 1:,} more", "", f"{len(names):,}", reason
            else:
                yield from ((k, _shape_text(self.fixed[k].shape), "1", reason) for k in names)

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
    constants: Mapping[str, Any] | None = None,
) -> Description:
    """List a model's inputs, outputs and weights, and what blocks training. It needs no data.

    Parameters
    ----------
    model : ModelProto, bytes, path, fitted learner, LoRA or Images
        Other recipes are sized from the data: describe the fitted learner instead.
    output, trainable, frozen, constants : optional
        As in `OnnxClassifier`.

    Returns
    -------
    Description
        It reads as a table, in a notebook too. Its attributes are ``inputs`` and ``outputs``, with
        the type of each; ``features``, likewise, which is what ``Head(model, replace=True)`` would
        read; ``weights``, each with ``shape``, ``size``, ``trainable`` and ``nodes``;
        ``fixed``, the other tensors, each with ``shape``, ``size`` and ``reason``; ``padding``,
        the row of each table that its lookups do not train; ``blockers``,
        the lines of the error that ``fit`` would raise; and ``notes``, such as its warnings.

    Examples
    --------
    >>> from onnxcustom import MLP, OnnxRegressor, describe
    >>> line = OnnxRegressor(MLP((), standardize=False)).fit([[0.0, 1.0], [1.0, 0.0]], [1.0, 3.0])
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
    bundle = bundle_of(model, Problem(_needs_data, _needs_data, np.random.default_rng(0)))
    structure = bundle.structure()
    inputs = {name: _text(known) for name, known in declared_inputs(structure).items()}
    declared = {info.name: Type.from_proto(info.type) for info in structure.graph.output}
    outputs = {name: _text(known) for name, known in declared.items()}
    found = dry_run(bundle, output, trainable, frozen, constants)
    for name in found.outputs:  # a declared shape may be wrong, but not the element type
        assert found.graph is not None
        known = found.graph.tensors[name].type
        if name not in declared or (declared[name].is_float and known.shape is not None):
            outputs[name] = _text(declared.get(name, known).with_shape(known.shape))
    weights, fixed = _tensors(bundle, found)
    blockers, features = found.blockers, _features(bundle, found)
    rows = found.choice.verdicts.padding if found.choice else {}
    padding = {name: row for name, row in rows.items() if name in weights}
    return Description(inputs, outputs, weights, blockers, fixed, found.notes, features, padding)


def _features(bundle: Bundle, found: DryRun) -> dict[str, str]:
    if found.graph is None:
        return {}
    graph = trace(bundle) if bundle.mergeable else found.graph  # an adapter splits its layer
    names = (last_layer_input(graph, output) for output in found.outputs)
    return {name: _text(graph.tensors[name].type) for name in names if name is not None}


def _tensors(bundle: Bundle, found: DryRun) -> tuple[dict[str, WeightInfo], dict[str, FixedInfo]]:
    if (choice := found.choice) is None:
        return {}, {}
    trained, weights, fixed = set(found.trained), {}, {}
    reasons = choice.reasons | dict.fromkeys({*choice.names} - trained, NO_GRADIENT)
    for name, size in choice.sizes.items():
        shape = bundle.arrays[name].shape
        if name in reasons:
            fixed[name] = FixedInfo(shape, size, reasons[name])
        else:
            weights[name] = WeightInfo(shape, size, name in trained, choice.weights[name].readers)
    return weights, fixed


def _shape_text(shape: tuple[int, ...]) -> str:
    return " x ".join(map(str, shape)) or "scalar"


def _needs_data(*_: Any) -> NoReturn:
    raise ValueError(
        "this recipe is sized from the data. Describe the model that it is given, or the "
        "to_onnx() of a fitted estimator."
    )


def _text(known: Type) -> str:
    """Write a type as the user may read it, with ``?`` for a size that has no name."""
    if known.dtype is None:
        return "sequence or map" if known.container else "unknown"
    dims = ["?" if "?" in str(d) else str(d) for d in known.shape or ()]
    dtype = "string" if known.dtype == object else known.dtype
    return f"{dtype}[{'...' if known.shape is None else ', '.join(dims)}]"
