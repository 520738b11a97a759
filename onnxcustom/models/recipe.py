"""Recipes: models that can only be made once the data has been seen."""

from __future__ import annotations

from collections.abc import Callable
from copy import copy
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.loading import ModelLike
from onnxcustom.bundle.pictures import Preprocessor
from onnxcustom.bundle.reuse import with_known_arrays
from onnxcustom.configurable import Configurable
from onnxcustom.data.moments import Moments
from onnxcustom.frontend.merged import unmerged
from onnxcustom.graph import Value, constant, op
from onnxcustom.graph.tensors import cast


@dataclass(frozen=True)
class LastLayer:
    """What the last layer of a new model has to give.

    Parameters
    ----------
    width : int
        The number of its outputs.
    link : {"identity", "exp", "softmax", "sigmoid", "multilabel"}, default="identity"
        What follows it. "sigmoid" is for two classes.
    labels : array, optional
        The classes, for "softmax" and "sigmoid"; or the tags, for "multilabel".

    Examples
    --------
    >>> from onnxcustom.extending import LastLayer
    >>> LastLayer(3).link
    'identity'
    """

    width: int
    link: str = "identity"
    labels: np.ndarray | None = None

    def outputs(self, z: Value) -> dict[str, Value]:
        """Build the outputs from the last layer, in operators that every opset has alike."""
        if self.labels is not None and len(self.labels) < 2:
            raise ValueError(
                f"y has only one class, {self.labels.tolist()}, and a classifier needs two. With "
                "partial_fit, pass all of them as classes= in the first call."
            )
        axis = z.rank - 1
        if self.link in ("identity", "exp"):
            return {"prediction": op.Exp(z) if self.link == "exp" else z}
        if self.link == "multilabel":
            return {"label": cast(z > 0, np.int64), "probabilities": op.Sigmoid(z)}
        if self.link == "sigmoid":
            p = op.Sigmoid(z)
            probabilities = op.Concat(1 - p, p, axis=axis)
        else:
            probabilities = op.Softmax(z, axis=axis)
        column = op.ArgMax(probabilities, axis=axis, keepdims=0)
        assert self.labels is not None
        label = op.Gather(constant(self.labels.tolist()), column)
        return {"label": label, "probabilities": probabilities}


@dataclass(frozen=True)
class Problem:
    """What a recipe may ask about the data. Asking checks it, so only what is needed is asked."""

    table: Callable[[], Any]
    """X as a matrix of numbers."""
    last_layer: Callable[[int], LastLayer]
    """The last layer that y calls for, if its output has this rank."""
    rng: np.random.Generator
    adapts_output: bool = True
    """Whether `LoRA` adapts the output layer when it has no targets. Not so in a language model."""
    is_under_head: bool = False
    """Whether a `Head` will be put on the model, so that an adapter need not bring its own."""
    usual_preprocessing: Callable[[Bundle], Preprocessor | None] = lambda bundle: None
    """How such a model takes its pictures, if no configuration says."""
    standardizes: Callable[[], tuple[bool, bool]] = lambda: (False, False)
    """Whether X, and y, suit ``standardize="auto"``."""
    has_positions: Callable[[tuple[Any, ...]], bool] = lambda sizes: True
    """Whether y has a target for each position, where a row has positions along these sizes."""
    moments: Callable[[], tuple[Moments, Moments]] | None = None
    """Those of X, and of y. They have no mass for a y that holds no quantities."""
    pictures: Literal["as configured", "whole"] = "as configured"
    """`Images` stretches "whole" ones where a configuration crops, or leaves the size open."""
    restore_classes: Callable[[Bundle, list[Any]], Bundle] | None = None
    """Gives a model the classes that an adapter was saved with, if it is no classifier."""


class Recipe(Configurable):
    """Settings from which a model is built at the start of each ``fit``."""

    def build(self, problem: Problem) -> Bundle:
        raise NotImplementedError


@dataclass
class Built(Recipe):
    """A model that is taken just as it is."""

    bundle: Bundle

    def build(self, problem: Problem) -> Bundle:
        return self.bundle


def bundle_of(model: Recipe | ModelLike, problem: Problem) -> Bundle:
    if isinstance(model, Recipe):
        return model.build(problem)
    return with_known_arrays(unmerged(Bundle.load(model)))


def with_innermost(model: Any, wrap: Callable[[Any], Recipe]) -> Recipe:
    """Return a copy of nested recipes, in which the model that they all stand on is wrapped."""
    if not (isinstance(model, Recipe) and hasattr(model, "model")):
        return wrap(model)
    outer: Any = copy(model)
    outer.model = with_innermost(model.model, wrap)
    return outer


def glorot(
    rng: np.random.Generator, fan_in: int, fan_out: int, dtype: Any, gain: float = 6
) -> tuple[np.ndarray, np.ndarray]:
    """Draw the first weight and bias of a dense layer, as scikit-learn's MLP does."""
    bound = np.sqrt(gain / (fan_in + fan_out))
    weight, bias = (rng.uniform(-bound, bound, shape) for shape in ((fan_in, fan_out), fan_out))
    return weight.astype(dtype), bias.astype(dtype)
