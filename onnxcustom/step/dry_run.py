"""What ``fit`` would do with a model, as far as that can be told without data.

Each step is taken by the code that ``fit`` runs, so a refusal comes in the same words.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxcustom.adapters import with_adapters
from onnxcustom.analysis.choice import Choice, choose
from onnxcustom.analysis.inputs import row_axes
from onnxcustom.analysis.logits import find_scores
from onnxcustom.analysis.outputs import float_tensors, only_output
from onnxcustom.analysis.weights import Patterns
from onnxcustom.autodiff.sweep import lower
from onnxcustom.autodiff.tangents import stand_in
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.compiler.opsets import check_opset
from onnxcustom.compiler.pipeline import Stage, Target, run_passes
from onnxcustom.compiler.program import Program
from onnxcustom.exceptions import UnsupportedModelError
from onnxcustom.frontend.copies import with_copies
from onnxcustom.frontend.tracing import Graph, declared_inputs, trace
from onnxcustom.graph import Function, Value, constant
from onnxcustom.graph.types import widened
from onnxcustom.passes.modes import running_statistics
from onnxcustom.passes.precision import widen
from onnxcustom.processors.inputs import Inputs
from onnxcustom.step.gradient import weight_gradients
from onnxcustom.step.network import Network
from onnxcustom.step.state import Key

_LARGEST_BLANK = 2**24
"""Elements. No larger row is made up."""


@dataclass
class DryRun:
    """How far training gets. What it does not reach stays empty."""

    graph: Graph | None = None
    outputs: list[str] = field(default_factory=list)
    choice: Choice | None = None
    trained: list[str] = field(default_factory=list)
    """The chosen weights, less those that turned out to get no gradient."""
    blockers: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """Warnings, and refusals that only some estimators would make."""

    def block(self, error: ValueError) -> None:
        if not self.blockers:  # ``fit`` stops at the first
            self.blockers = str(error).splitlines()
            self.notes += getattr(error, "__notes__", ())


def dry_run(
    bundle: Bundle,
    output: str | Sequence[str] | None,
    trainable: Patterns,
    frozen: Patterns,
    constants: Mapping[str, Any] | None,
) -> DryRun:
    """Take the steps of ``fit`` that need no data. Only a mistake in the arguments raises."""
    result, inputs = DryRun(), None
    try:
        inputs = Inputs(bundle, "describe")
        check_opset(bundle.structure())
    except ValueError as error:
        result.block(error)
    try:
        result.graph = graph = _traced(bundle, inputs.constants(constants) if inputs else {})
        result.outputs = names = float_tensors(graph, output)
        results = [find_scores(graph.tensors[name]).logits for name in names]
        behind = results or list(graph.outputs.values())
        result.choice = choice = choose(graph, behind, bundle, trainable, frozen)
        result.trained = choice.names if names else []
        if inputs is None or result.blockers:
            return result
        _check_outputs(bundle, inputs, constants or {}, result)
        choice.check()
        result.trained = _differentiated(graph, results, choice.names)
        result.notes += filter(None, [choice.warning(result.trained)])
    except UnsupportedModelError as error:
        result.block(error)
    return result


def _traced(bundle: Bundle, constants: Mapping[str, np.ndarray]) -> Graph:
    """Trace the model with its declared sizes, in float32 or wider, and with its adapters."""
    arrays = {name: a.astype(widened(a.dtype), copy=False) for name, a in bundle.arrays.items()}
    inputs = {
        name: Value(known if known.dtype is None else replace(known, dtype=widened(known.dtype)))
        for name, known in declared_inputs(bundle.structure()).items()
    }
    # A flag may decide which branch runs, and so which weights are trained.
    flags = (name for name, array in constants.items() if inputs[name].type.shape == array.shape)
    inputs |= {name: constant(constants[name]) for name in flags}
    graph = trace(replace(bundle, arrays=arrays), inputs, widen)
    return with_copies(with_adapters(graph, bundle), bundle)


def _check_outputs(
    bundle: Bundle, inputs: Inputs, constants: Mapping[str, Any], result: DryRun
) -> None:
    """Check that there is one output, with rows. `OnnxLearner` also takes several, or a loss."""
    is_for_a_learner = len(result.outputs) > 1
    try:
        name = only_output(result.outputs)
        if (blank := _blank_row(inputs, constants)) is not None:
            rows, _ = inputs.rows(blank, blank, constants)
            network = Network(bundle, rows.fields, rows)
            is_for_a_learner = network.is_for_whole_batch(value := network.tensor(name))
            network.by_row(value, name)
    except UnsupportedModelError as error:
        if not is_for_a_learner:
            raise
        result.notes.append(f"For OnnxClassifier and OnnxRegressor, {error}")
    except ValueError:
        pass  # the model does not run on zeros, which says nothing of real data


def _blank_row(inputs: Inputs, constants: Mapping[str, Any]) -> dict[str, np.ndarray] | None:
    """Make one row of zeros, if the model leaves no doubt about its shape."""
    blank = {}
    for name, axis in row_axes(inputs.types).items():
        known = inputs.types[name]
        if name not in constants:
            if axis is None or not known.shape or known.dtype == object:
                return None
            shape = [1 if i == axis else d for i, d in enumerate(known.shape)]
            sizes = [d for d in shape if isinstance(d, int)]
            if len(sizes) < len(shape) or np.prod(sizes, dtype=float) > _LARGEST_BLANK:
                return None
            blank[name] = np.zeros(sizes, known.dtype)
    return blank


def _differentiated(graph: Graph, results: Sequence[Value], chosen: Sequence[str]) -> list[str]:
    """List the weights that get a gradient, and check that the runtime loads that gradient."""
    running = set(running_statistics(results))
    keys = {Key(name): graph.stored[name] for name in chosen if graph.stored[name] not in running}
    statistics = {Key(name): value for name, value in graph.stored.items() if value in running}
    variables = {name: value for name, value in graph.inputs.items() if value.const is None}
    forward = Function(variables, dict(enumerate(results))).opened(keys | statistics)
    forward = run_passes(Stage.FORWARD, forward, Target(mode="training"))
    weights = {key.weight: forward.inputs[key] for key in keys}
    lowered = lower([forward.outputs[i] for i in range(len(results))], weights.values())
    seeds = {i: stand_in(y) for i, y in enumerate(lowered)}
    gradients = weight_gradients(zip(lowered, seeds.values()), weights)
    both = Function(forward.inputs | seeds, dict(enumerate([*lowered, *gradients.values()])))
    Program(both, Target(n_threads=1))
    return list(gradients)
