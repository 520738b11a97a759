"""The default model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from numbers import Real
from typing import Any

import numpy as np

from onnxcustom.analysis.constants import X_MEAN, X_STD, Y_MEAN, Y_STD
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.data.moments import Moments
from onnxcustom.graph import Value, constant, op, placeholder
from onnxcustom.graph.export import to_model
from onnxcustom.graph.types import widened
from onnxcustom.models.recipe import Problem, Recipe, glorot

_ACTIVATIONS = {"relu": op.Relu, "tanh": op.Tanh, "logistic": op.Sigmoid, "identity": op.Identity}


@dataclass(repr=False, eq=False)
class MLP(Recipe):
    """A multi-layer perceptron, sized from the data.

    It is float32 for float32 data, and otherwise float64. Its input is ``X``, and its weights are
    ``layer0.weight``, ``layer0.bias`` and so on. As a classifier it has the outputs ``label`` and
    ``probabilities``; otherwise ``prediction``.

    Parameters
    ----------
    hidden_layer_sizes : tuple of int, default=(100,)
        The width of each hidden layer. ``()`` gives a linear model.
    activation : {"relu", "tanh", "logistic", "identity"}, default="relu"
        What follows each hidden layer.
    dropout : float in [0, 1), default=0
        The share of each hidden layer's units that a step of training leaves out.
    standardize : bool or "auto", default="auto"
        Whether the model itself scales each column of X, and of a regressor's y, to a mean of 0
        and a standard deviation of 1, so that its export takes and gives raw numbers. The
        statistics are those of the first ``fit`` or ``partial_fit``, and are not trained. The
        losses for numbers are then measured in standard deviations of y. "auto" does so unless X is
        sparse or has one row, and leaves y alone for a loss that you have made in its units.

    Examples
    --------
    >>> from onnxcustom import MLP, OnnxRegressor
    >>> line = OnnxRegressor(MLP(())).fit([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0])
    >>> line.predict([[10.0]]).round(2)
    array([21.])
    """

    hidden_layer_sizes: Sequence[int] | int = (100,)
    activation: str = "relu"
    dropout: float = 0
    standardize: bool | str = "auto"

    def build(self, problem: Problem) -> Bundle:
        hidden = np.atleast_1d(self.hidden_layer_sizes).tolist()
        if not all(type(width) is int and width > 0 for width in hidden):
            raise ValueError(f"hidden_layer_sizes must be positive integers, not {hidden}.")
        if self.activation not in list(_ACTIVATIONS):
            raise ValueError(
                f"activation must be in {list(_ACTIVATIONS)}, not {self.activation!r}."
            )
        if not isinstance(self.dropout, Real) or not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be a number in [0, 1), not {self.dropout!r}.")
        if self.standardize not in (True, False, "auto"):
            raise ValueError(
                f"standardize must be True, False or 'auto', not {self.standardize!r}."
            )
        table, last = problem.table(), problem.last_layer(2)
        n_features, dtype = table.shape[1], np.dtype("f" if widened(table.dtype) == "f" else float)
        gain = 2 if self.activation == "logistic" else 6
        z = x = placeholder(dtype, ["N", n_features])
        is_auto = self.standardize == "auto"
        of_x, of_y = problem.standardizes() if is_auto else (bool(self.standardize), True)
        named = _statistics(problem, last.link, dtype, of_y) if of_x else {}
        if named:
            z = (x - named[X_MEAN]) / named[X_STD]
        for i, fans in enumerate(pairwise([n_features, *hidden, last.width])):
            weight, bias = map(constant, glorot(problem.rng, *fans, dtype, gain))
            named |= {f"layer{i}.weight": weight, f"layer{i}.bias": bias}
            z = op.Gemm(self._activated(z) if i else z, weight, bias)
        outputs = last.outputs(z)
        if Y_STD in named:
            scaled = outputs["prediction"] * named[Y_STD]
            outputs["prediction"] = scaled + named[Y_MEAN] if Y_MEAN in named else scaled
        return Bundle.load(to_model({"X": x}, outputs, names=named))

    def _activated(self, z: Value) -> Value:
        z = _ACTIVATIONS[self.activation](z)
        return op.Dropout(z, constant(self.dropout, np.float32)) if self.dropout else z


def _statistics(problem: Problem, link: str, dtype: Any, of_y: bool) -> dict[str, Value]:
    assert problem.moments is not None
    x, y = problem.moments()
    found = {X_MEAN: x.mean, X_STD: x.scale(dtype)}
    if of_y and y.mass and link == "exp":
        # Poisson's variance is its mean, and predictions stay positive.
        found[Y_STD] = Moments(y.mass, 0, y.mean**2).scale(dtype)
    elif of_y and y.mass:
        found |= {Y_MEAN: y.mean, Y_STD: y.scale(dtype)}
    return {name: constant(array.astype(dtype)) for name, array in found.items()}
