"""The default model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from onnxcustom.frontend.source import Source
from onnxcustom.graph import Value, constant, op, placeholder
from onnxcustom.graph.export import to_model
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

    Examples
    --------
    >>> from onnxcustom import MLP, OnnxRegressor
    >>> line = OnnxRegressor(MLP(()), learning_rate=0.1, tol=None, random_state=0)
    >>> line.fit([[0.0], [1.0], [2.0]], [1.0, 3.0, 5.0]).weights_["layer0.weight"].round(2)
    array([[2.]])
    """

    hidden_layer_sizes: Sequence[int] | int = (100,)
    activation: str = "relu"

    def build(self, problem: Problem) -> Source:
        hidden = np.atleast_1d(self.hidden_layer_sizes).tolist()
        if not all(type(width) is int and width > 0 for width in hidden):
            raise ValueError(f"hidden_layer_sizes must be positive integers, not {hidden}.")
        if self.activation not in list(_ACTIVATIONS):
            raise ValueError(
                f"activation must be in {list(_ACTIVATIONS)}, not {self.activation!r}."
            )
        (n_features, dtype), last = problem.features(), problem.last_layer(2)
        gain = 2 if self.activation == "logistic" else 6
        z = x = placeholder(dtype, ["N", n_features])
        weights: dict[str, Value] = {}
        for i, fans in enumerate(pairwise([n_features, *hidden, last.width])):
            weight, bias = map(constant, glorot(problem.rng, *fans, dtype, gain))
            weights |= {f"layer{i}.weight": weight, f"layer{i}.bias": bias}
            z = op.Gemm(_ACTIVATIONS[self.activation](z) if i else z, weight, bias)
        return Source.load(to_model({"X": x}, last.outputs(z), names=weights))
