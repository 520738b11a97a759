"""The gradient of a model, as a model."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from onnxcustom.analysis.weights import find_weights, select
from onnxcustom.autodiff.sweep import Blocked, backward, lower
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.loading import ModelLike
from onnxcustom.frontend.tracing import Graph, trace
from onnxcustom.graph import Function, Value
from onnxcustom.graph.export import to_model
from onnxcustom.graph.tensors import zeros_like
from onnxcustom.messages import hint
from onnxcustom.passes.compressed import with_late_dequantization

Names = str | Sequence[str] | None


def gradient(model: ModelLike, wrt: Names = None, outputs: Names = None) -> onnx.ModelProto:
    """Differentiate a model in reverse mode.

    Parameters
    ----------
    model : ModelProto, bytes, path or fitted learner
        It is not changed.
    wrt : list of str, optional
        The inputs and stored tensors to differentiate by. By default, the weights.
    outputs : list of str, optional
        The outputs that gradients arrive at. By default, the float ones.

    Returns
    -------
    ModelProto
        Its inputs are the model's, then ``<output>_grad`` for each of `outputs`. Its outputs are
        the model's, then ``<name>_grad`` for each of `wrt`. Symbolic sizes stay symbolic.

    Raises
    ------
    UnsupportedModelError
        If the gradient would have to cross nodes that have none. It lists them all.

    Examples
    --------
    >>> import onnx.parser
    >>> from onnxcustom import gradient
    >>> model = onnx.parser.parse_model('''
    ...     <ir_version: 10, opset_import: ["": 21]>
    ...     line (float[N, 2] x) => (float[N, 1] y) <float[2, 1] w = {1, 2}> { y = MatMul(x, w) }
    ... ''')
    >>> graph = gradient(model).graph
    >>> [i.name for i in graph.input], [o.name for o in graph.output]
    (['x', 'y_grad'], ['y', 'w_grad'])
    """
    bundle = Bundle.load(model)
    graph = trace(bundle)
    by, seeded = choose_names(bundle, graph, wrt, outputs)
    # As inputs, stored tensors give rules no numbers to specialise on: the result stays right
    # when a user overwrites them.
    stored = {name: graph.stored[name] for name in by if name in graph.stored}
    found = derive(graph.opened(stored), by, seeded)
    results, taken = found(stored), {*graph.inputs, *graph.outputs, *graph.stored}
    seeds = _suffixed({name: found.inputs[Seed(name)] for name in seeded}, taken)
    gradients = _suffixed({name: results.pop(GradientBy(name)) for name in by}, taken)
    return to_model(graph.inputs | seeds, results | gradients, names=graph.stored)


@dataclass(frozen=True)
class Seed:
    """Names the input of a derivative at which the gradient of an output arrives."""

    name: Any


@dataclass(frozen=True)
class GradientBy:
    """Names the output of a derivative that holds the gradient by an input."""

    name: Any


def choose_names(
    bundle: Bundle, graph: Graph, wrt: Names, outputs: Names
) -> tuple[list[str], list[str]]:
    """`wrt` and `outputs`, checked, or else their defaults."""
    floats = [name for name, value in graph.outputs.items() if value.type.is_float]
    seeded = _floats(graph.outputs, floats if outputs is None else outputs, "outputs")
    if wrt is None:
        weights = find_weights(graph, seeded.values(), bundle.structure().producer_name)
        wrt = select(weights, None, None)
        if not wrt:
            raise ValueError("the model has no weights. Name the inputs to differentiate in wrt.")
    return list(_floats(graph.inputs | graph.stored, wrt, "wrt")), list(seeded)


def derive(function: Function, wrt: Sequence[str], seeded: Sequence[str]) -> Function:
    """The function, with a `Seed` for each `seeded` output and a `GradientBy` each of `wrt`."""
    by = {name: function.inputs[name] for name in wrt}
    results = function.rewritten(lambda outputs: lower([*outputs], by.values())).outputs
    seeds = {Seed(name): Value(results[name].type) for name in seeded}
    try:
        found = backward([(results[seed.name], g) for seed, g in seeds.items()], [*by.values()])
    except Blocked as blocked:
        raise blocked.explained(by, "Leave {} out of wrt, or register a rule.") from None
    gradients = {
        GradientBy(name): zeros_like(x) if g is None else g
        for (name, x), g in zip(by.items(), found)
    }
    derivative = Function(function.inputs | seeds, results | gradients)
    return derivative.rewritten(with_late_dequantization)


def _floats(known: Mapping[str, Value], names: str | Sequence[str], what: str) -> dict[str, Value]:
    names = [names] if isinstance(names, str) else names
    if not names:
        raise ValueError(f"{what}: there is no float tensor to differentiate.")
    for name in names:
        if name not in known:
            raise ValueError(f"{what}: the model has no {name!r}. {hint(name, known)}")
        if not known[name].type.is_float:
            raise ValueError(f"{what}: {name!r} is {known[name].type}; only floats have gradients.")
    return {name: known[name] for name in names}


def _suffixed(values: Mapping[str, Value], taken: set[str]) -> dict[str, Value]:
    """``<name>_grad``; or, in a model that has that already, ``<name>_grad2`` and so on."""
    named = {}
    for name, value in values.items():
        unique, count = f"{name}_grad", 1
        while unique in taken:
            count += 1
            unique = f"{name}_grad{count}"
        taken.add(unique)
        named[unique] = value
    return named
