"""Losses. Each is a formula for single rows; weighting and averaging are done for it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from onnxcustom.analysis.logits import find_scores
from onnxcustom.autodiff.rules.arithmetic import nonzero
from onnxcustom.bundle.bundle import Bundle
from onnxcustom.bundle.loading import ModelLike
from onnxcustom.frontend.tracing import declared_inputs, trace
from onnxcustom.graph import Value, op, placeholder
from onnxcustom.graph.tensors import cast, mask, mean, size, softplus, total
from onnxcustom.graph.types import Shape, Type
from onnxcustom.training.base_loss import BaseLearningLoss


def one_hot(labels: Value, like: Value) -> Value:
    """Class numbers as rows of zeros and a one, in the shape of the scores `like`."""
    count = size(like, -1)
    classes = np.arange(count) if isinstance(count, int) else op.Range(0, op.Squeeze(count), 1)
    return mask(op.Equal(op.Unsqueeze(cast(labels, np.int64), [-1]), classes), like)


def two_columns(logits: Value) -> Value:
    """Logits with a column for each class, where a single one is the log-odds of class 1."""
    return op.Concat(-0.5 * logits, 0.5 * logits, axis=-1) if logits.shape[-1] == 1 else logits


def _xlogy(x: Value, y: Value) -> Value:
    return x * op.Log(nonzero(y, beside=x))


@dataclass(repr=False, eq=False)
class SquaredError(BaseLearningLoss):
    """The squared difference, as ``sklearn.metrics.mean_squared_error``.

    Examples
    --------
    >>> from onnxcustom.training import SquaredError
    >>> loss, gradient = SquaredError()([1.0, 4.0], [1.0, 1.0])
    >>> loss.numpy().round(3).item(), gradient.numpy().round(3).tolist()
    (4.5, [0.0, 3.0])
    """

    def loss(self, prediction: Value, target: Value) -> Value:
        error = prediction - target
        return error * error


@dataclass(repr=False, eq=False)
class AbsoluteError(BaseLearningLoss):
    """The absolute difference, as ``sklearn.metrics.mean_absolute_error``.

    Examples
    --------
    >>> from onnxcustom.training import AbsoluteError
    >>> loss, gradient = AbsoluteError()([0.0, 4.0], [1.0, 1.0])
    >>> loss.numpy().round(3).item(), gradient.numpy().round(3).tolist()
    (2.0, [-0.5, 0.5])
    """

    def loss(self, prediction: Value, target: Value) -> Value:
        return abs(prediction - target)


@dataclass(repr=False, eq=False)
class ElasticError(BaseLearningLoss):
    """``l1_ratio`` of the absolute error, plus the rest of the squared error.

    Parameters
    ----------
    l1_ratio : float in [0, 1], default=0.5
        The share of the absolute error.

    Examples
    --------
    >>> from onnxcustom.training import ElasticError
    >>> loss, gradient = ElasticError(l1_ratio=0.5)([4.0], [1.0])
    >>> loss.numpy().round(3).item(), gradient.numpy().round(3).tolist()
    (6.0, [3.5])
    """

    l1_ratio: float = 0.5
    limits: ClassVar = {"l1_ratio": "[0, 1]"}

    def loss(self, prediction: Value, target: Value) -> Value:
        error = prediction - target
        return self.l1_ratio * abs(error) + (1 - self.l1_ratio) * (error * error)


@dataclass(repr=False, eq=False)
class Huber(BaseLearningLoss):
    """Half the squared error up to ``delta``, and linear beyond it.

    Parameters
    ----------
    delta : float, default=1.0
        Positive. It is also the steepest slope.

    Examples
    --------
    >>> from onnxcustom.training import Huber
    >>> loss, gradient = Huber(delta=2.0)([1.0, 10.0], [0.0, 0.0])
    >>> loss.numpy().round(3).item(), gradient.numpy().round(3).tolist()
    (9.25, [0.5, 1.0])
    """

    delta: float = 1.0
    limits: ClassVar = {"delta": "(0, inf)"}

    def loss(self, prediction: Value, target: Value) -> Value:
        error = prediction - target
        clipped = op.Min(op.Max(error, -self.delta), self.delta)
        return clipped * (error - 0.5 * clipped)


@dataclass(repr=False, eq=False)
class Quantile(BaseLearningLoss):
    """The pinball loss, as ``sklearn.metrics.mean_pinball_loss``.

    Parameters
    ----------
    quantile : float in (0, 1), default=0.5
        The quantile of the target that the model learns to predict.

    Examples
    --------
    >>> from onnxcustom.training import Quantile
    >>> loss, gradient = Quantile(0.9)([0.0, 2.0], [1.0, 1.0])
    >>> loss.numpy().round(3).item(), gradient.numpy().round(3).tolist()
    (0.5, [-0.45, 0.05])
    """

    quantile: float = 0.5
    limits: ClassVar = {"quantile": "(0, 1)"}

    def loss(self, prediction: Value, target: Value) -> Value:
        error = target - prediction
        return 0.5 * abs(error) + (self.quantile - 0.5) * error


@dataclass(repr=False, eq=False)
class Poisson(BaseLearningLoss):
    """The deviance of positive predictions, as ``sklearn.metrics.mean_poisson_deviance``.

    A recipe's model ends in ``Exp`` for it. The target must not be negative.

    Examples
    --------
    >>> from onnxcustom.training import Poisson
    >>> loss, gradient = Poisson()([1.0, 3.0], [0.0, 3.0])
    >>> loss.numpy().round(3).item(), gradient.numpy().round(3).tolist()
    (1.0, [1.0, 0.0])
    """

    def loss(self, prediction: Value, target: Value) -> Value:
        return 2 * (_xlogy(target, target) - _xlogy(target, prediction) + prediction - target)

    def check_target(self, target: np.ndarray) -> None:
        if (target < 0).any():
            raise ValueError("the Poisson loss is for counts, but y has negative values.")


@dataclass(repr=False, eq=False)
class LogLoss(BaseLearningLoss):
    """The cross-entropy of logits, as ``sklearn.metrics.log_loss`` of their softmax.

    The target holds class numbers. A single logit is the log-odds of class 1.

    Parameters
    ----------
    label_smoothing : float in [0, 1], default=0.0
        The share of the target that is spread evenly over the classes.

    Examples
    --------
    >>> from onnxcustom.training import LogLoss
    >>> loss, gradient = LogLoss()([[0.0, 0.0]], [1])
    >>> loss.numpy().round(3).item(), gradient.numpy().round(3).tolist()
    (0.693, [[0.5, -0.5]])
    """

    label_smoothing: float = 0.0
    limits: ClassVar = {"label_smoothing": "[0, 1]"}
    takes_labels = True

    def loss(self, prediction: Value, target: Value) -> Value:
        smoothing = self.label_smoothing
        if prediction.shape[-1] == 1:
            z = op.Squeeze(prediction, [-1])
            return softplus(z) - z * (cast(target, z.dtype) * (1 - smoothing) + smoothing / 2)
        log_p = op.LogSoftmax(prediction)
        losses = total(log_p * -one_hot(target, log_p), [-1])
        return (1 - smoothing) * losses - smoothing * mean(log_p, [-1]) if smoothing else losses


@dataclass(repr=False, eq=False)
class Hinge(BaseLearningLoss):
    """The shortfall of the margin from 1, as ``sklearn.metrics.hinge_loss``.

    The target holds class numbers. The margin is over the best other class; a single score is
    the margin of class 1.

    Examples
    --------
    >>> from onnxcustom.training import Hinge
    >>> loss, gradient = Hinge()([[2.0, 1.5, -1.0]], [0])
    >>> loss.numpy().round(3).item(), gradient.numpy().round(3).tolist()
    (0.5, [[-1.0, 1.0, 0.0]])
    """

    takes_labels = True

    def loss(self, prediction: Value, target: Value) -> Value:
        if prediction.shape[-1] == 1:
            z = op.Squeeze(prediction, [-1])
            return op.Relu(1 - z * (2 * cast(target, z.dtype) - 1))
        right = one_hot(target, prediction)
        rival = op.ReduceMax(prediction - 1e30 * right, [-1], keepdims=0)
        return op.Relu(1 + rival - total(prediction * right, [-1]))


@dataclass(repr=False, eq=False)
class KLDivergence(BaseLearningLoss):
    """The divergence of the softmax of the prediction from target probabilities.

    A model that ends in that softmax already does not get a second one.

    Examples
    --------
    >>> from onnxcustom.training import KLDivergence
    >>> loss, gradient = KLDivergence()([[0.0, 0.0]], [[0.75, 0.25]])
    >>> loss.numpy().round(3).item(), gradient.numpy().round(3).tolist()
    (0.131, [[-0.25, 0.25]])
    """

    def loss(self, prediction: Value, target: Value) -> Value:
        scores = find_scores(prediction)
        if scores.link == "softmax" and scores.axis in (None, -1, prediction.rank - 1):
            prediction = scores.logits
        return total(_xlogy(target, target) - target * op.LogSoftmax(prediction), [-1])

    def check_target(self, target: np.ndarray) -> None:
        if (target < 0).any() or not np.allclose(target.sum(axis=-1), 1, atol=1e-3):
            raise ValueError("KLDivergence needs rows of probabilities in y, each adding up to 1.")


@dataclass(repr=False, eq=False)
class Cosine(BaseLearningLoss):
    """One minus the cosine between the prediction and the target, along the last axis.

    Examples
    --------
    >>> from onnxcustom.training import Cosine
    >>> loss, gradient = Cosine()([[3.0, 4.0]], [[1.0, 0.0]])
    >>> loss.numpy().round(3).item(), gradient.numpy().round(3).tolist()
    (0.4, [[-0.128, 0.096]])
    """

    def loss(self, prediction: Value, target: Value) -> Value:
        a, b = (op.Sqrt(nonzero(total(v * v, [-1]))) for v in (prediction, target))
        return 1 - total(prediction * target, [-1]) / (a * b)


@dataclass(repr=False, eq=False)
class OnnxLoss(BaseLearningLoss):
    """A loss of your own, as an ONNX model, whose stored tensors are never trained.

    Its two inputs are the prediction and the target, in that order. Its first output holds the
    loss of each row, or one number for the batch, which rules out sample weights. If it declares
    an integer target, it gets logits and class numbers, as `LogLoss` does. The target has the
    shape of the prediction, unless the model declares another.

    Parameters
    ----------
    model : ModelProto, bytes or path
        The loss. A pickle holds the model itself, not its path.

    Examples
    --------
    >>> import onnx.parser
    >>> from onnxcustom.training import OnnxLoss
    >>> model = onnx.parser.parse_model('''
    ...     <ir_version: 10, opset_import: ["": 21]>
    ...     g (float[N] p, float[N] t) => (float[N] l) { e = Sub(p, t)  l = Mul(e, e) }
    ... ''')
    >>> loss, gradient = OnnxLoss(model)([1.0, 4.0], [1.0, 1.0])
    >>> loss.numpy().item(), gradient.numpy().tolist()
    (4.5, [0.0, 3.0])
    """

    model: ModelLike | None = None

    def check(self) -> None:
        types = [] if self.model is None else self._declared()
        if len(types) != 2 or not types[0].is_float or types[1].dtype is None:
            raise ValueError(
                "OnnxLoss needs a model with two inputs: a float prediction, then a numeric "
                f"target. It got {types}."
            )

    @property
    def takes_labels(self) -> bool:  # type: ignore[override]
        self.check()
        return not self._declared()[1].is_float

    def target_shape(self, prediction: Shape) -> Shape:
        declared = self._declared()[1].shape
        if self.takes_labels or not declared:
            return super().target_shape(prediction)
        row = declared[1:] or (1,) * (len(prediction) > 1)
        return (prediction[0], *row) if all(isinstance(d, int) for d in row) else prediction

    def loss(self, prediction: Value, target: Value) -> Value:
        bundle = self._bundle()
        (first, scores), (second, truth) = declared_inputs(bundle.structure()).items()
        takes_one_logit = scores.shape and (len(scores.shape) == 1 or scores.shape[-1] == 1)
        if self.takes_labels and not takes_one_logit:
            prediction = two_columns(prediction)
        inputs = {
            first: _as_declared(prediction, scores, first),
            second: _as_declared(target, truth, second),
        }
        name, losses = next(iter(trace(bundle, inputs).outputs.items()))
        if not losses.type.is_float:
            raise ValueError(f"OnnxLoss's first output must be a float loss, but {name!r} is not.")
        return cast(losses, prediction.dtype)

    def example_inputs(self, dtype: Any) -> dict[str, Value]:
        inputs = super().example_inputs(dtype)
        for (name, usual), known in zip(inputs.items(), self._declared()):
            if known.shape:
                inputs[name] = placeholder(usual.dtype, ["N", *known.shape[1:]])
        return inputs

    def _declared(self) -> list[Type]:
        return list(declared_inputs(self._bundle().structure()).values())

    def _bundle(self) -> Bundle:
        """The model as it is now; or, if its file has gone, as it last was."""
        assert self.model is not None
        try:
            self._last = self.model, Bundle.load(self.model)
        except FileNotFoundError:
            if not hasattr(self, "_last") or self._last[0] != self.model:
                raise
        return self._last[1]

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        state["settings"].pop("_last", None)
        if self.model is not None and not isinstance(self.model, bytes):  # a file may go away
            state["settings"]["model"] = self._bundle().to_onnx({}).SerializeToString()
        return state


def _as_declared(given: Value, known: Type, name: str) -> Value:
    """A value as an input of a user's loss. Any other shape might be broadcast without a word."""
    if known.shape is not None:
        if len(known.shape) == given.rank - 1 and given.shape[-1] == 1:
            given = op.Squeeze(given, [-1])
        elif len(known.shape) == given.rank + 1 and known.shape[-1] == 1:
            given = op.Unsqueeze(given, [-1])
        pairs = zip(known.shape[1:], given.shape[1:])
        differs = any(isinstance(m, int) and isinstance(n, int) and m != n for m, n in pairs)
        if differs or len(known.shape) != given.rank:
            raise ValueError(
                f"OnnxLoss's input {name!r} is declared as {known}, but gets the shape "
                f"{given.shape}. Declare that shape; for class numbers, declare an integer target."
            )
    return cast(given, known.dtype)
